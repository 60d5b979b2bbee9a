"""The Python interface. The command line is a thin layer over it."""

import gc
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import onnx

from . import passes
from .errors import ExecutionError, UsageError, ValidationError, nearest
from .execute import execute
from .formats.atomic import staged
from .formats.onnx_graphs import Port, all_nodes
from .formats.onnx_reader import Model
from .formats.samples import Sample, checked_samples, read_samples
from .formats.tflite_reader import read_tflite
from .formats.tflite_writer import write_tflite
from .graph import NUMPY_TYPES, Array, Graph
from .language import Rules, load_rules
from .source import open_source
from .validate import WAYS_OUT, InputMaker, NoAnswer, Oracle, Validation, Validator

PathLike: TypeAlias = str | os.PathLike[str]
Packs: TypeAlias = Rules | PathLike | Sequence[PathLike]
Data: TypeAlias = PathLike | Mapping[str, Any] | Iterable[Mapping[str, Any]]
_DEEPEST_RECURSION = 4000  # Python frames; rules nest, graphs never do


@dataclass
class Conversion:
    path: Path | None
    content: bytes | None  # the file itself, if it was given no path
    size: int
    inputs: list[Port]
    outputs: list[Port]
    source_ops: int
    ops: Counter[str]
    transposes: int
    validation: Validation | None
    notes: list[str]


def convert(
    model: PathLike | onnx.ModelProto,
    output: PathLike | None = None,
    *,
    rules: Packs = (),
    target: str = "tflite",
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    dims: Mapping[str, int] | None = None,
    io_layout: str = "onnx",
    data: Data | None = None,
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
    validate: bool = True,
    progress: Callable[[str], None] = lambda stage: None,
) -> Conversion:
    """Converts an ONNX model, validates the result and writes it. Raises a ConvkitError, and writes nothing, if not."""
    rules = _loaded(rules)
    if target not in rules.targets:
        hint = nearest(target, rules.targets) or "; a pack that adds to the packaged rules says `extends: builtin`"
        raise UsageError(f"the rules declare no target `{target}`{hint}")
    if io_layout not in ("onnx", "nhwc"):
        raise UsageError(f"the I/O layout is `onnx` or `nhwc`, not `{io_layout}`")
    path = _destination(model, output)
    with _roomy(), staged(path) if path else _scratch_file() as file:
        progress("reading")
        source, ports = open_source(model, rules, shapes or {}, dims or {}, inputs, outputs)
        progress("lowering")
        workspace = passes.Workspace(rules)
        graph = passes.lower(source, ports, workspace).graph
        maker, oracle = InputMaker(graph, workspace), Oracle(source)
        if validate:
            progress("running the source")
            samples = _answered(_samples(data, graph) if data is not None else None, maker, oracle)

        progress("optimising")
        channels_last = passes.make_images_channels_last(graph, workspace) if io_layout == "nhwc" else []
        passes.optimise(graph, workspace, rules.targets[target])
        progress("writing")
        with file.open("w+b") as stream:
            sources = write_tflite(graph, stream, rules.ops, passes.versions(workspace), maker.search.smallest())

        def lower_again(part: Model = source, its_ports: list[Port] = ports) -> passes.Lowered:
            lowered = passes.lower(part, its_ports, again := passes.Workspace(rules))
            passes.expand_meanings(lowered.graph, again)
            return lowered

        validation = None
        if validate:
            progress("validating")
            validator = Validator(_runnable(file, rules), graph, sources, channels_last, rules.ops, oracle, lower_again)
            validation = validator.validate(samples)
            del validator  # its map of the file would keep Windows from renaming it
        kinds = Counter(op.kind for op in graph.all_ops())
        notes = [*workspace.notes, *(validation.notes if validation else ())]
        notes += [f"channels-last: {', '.join(channels_last) or 'nothing is image-like'}"] * (io_layout == "nhwc")
        return Conversion(
            path=path,
            content=None if path else file.read_bytes(),
            size=file.stat().st_size,
            inputs=[Port(name, x.dtype, x.shape) for name, x in zip(graph.input_names, graph.inputs, strict=True)],
            outputs=[Port(name, x.dtype, x.shape) for name, x in zip(graph.output_names, graph.outputs, strict=True)],
            source_ops=sum(1 for _ in all_nodes(source.proto.graph.node)),
            ops=kinds,
            transposes=sum(count for kind, count in kinds.items() if "permutes" in rules.ops[kind].layout),
            validation=validation,
            notes=notes,
        )


def run_program(program: PathLike, data: Data, *, rules: Packs = ()) -> list[dict[str, Array]]:
    """Runs a converted file on numpy, and gives the outputs for each sample."""
    rules = _loaded(rules)
    graph = _runnable(Path(program), rules)
    results = []
    for sample in _samples(data, graph):
        try:
            arrays = execute(graph, [sample.feeds[name] for name in graph.input_names], rules.ops)
        except MemoryError:
            raise ExecutionError("the program needs more memory than there is") from None
        results.append(dict(zip(graph.output_names, arrays, strict=True)))
    return results


def _loaded(rules: Packs) -> Rules:
    return rules if isinstance(rules, Rules) else load_rules([rules] if isinstance(rules, str | os.PathLike) else rules)


def _destination(model: PathLike | onnx.ModelProto, output: PathLike | None) -> Path | None:
    if isinstance(model, onnx.ModelProto):
        return None if output is None else Path(output)
    path = Path(output if output is not None else f"{os.path.splitext(model)[0]}.tflite")
    if path.exists() and os.path.exists(model) and path.samefile(model):
        raise UsageError(f"the output {path} is the model itself")
    return path


def _runnable(file: Path, rules: Rules) -> Graph:
    graph = read_tflite(file, rules.ops)
    passes.expand_meanings(graph, passes.Workspace(rules))
    return graph


def _samples(data: Data, graph: Graph) -> Iterator[Sample]:
    inputs = {name: (NUMPY_TYPES[x.dtype], x.shape) for name, x in zip(graph.input_names, graph.inputs, strict=True)}
    outputs = {name: len(x.shape) for name, x in zip(graph.output_names, graph.outputs, strict=True)}
    if isinstance(data, str | os.PathLike):
        return read_samples(Path(data), inputs, outputs)
    return checked_samples([data] if isinstance(data, Mapping) else data, inputs, outputs)


def _answered(given: Iterator[Sample] | None, maker: InputMaker, oracle: Oracle) -> list[Sample]:
    """Samples with every expected result. ONNX Runtime's session is gone before the rest runs."""
    try:
        return maker.samples(oracle) if given is None else [oracle.completed(sample) for sample in given]
    except NoAnswer as error:
        what = "found no inputs that the source model runs on" if given is None else "cannot run the source model"
        raise ValidationError(f"validation {what}: {error}\n  {WAYS_OUT}") from None
    finally:
        oracle.release()


@contextmanager
def _scratch_file() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield Path(folder, "model.tflite")


@contextmanager
def _roomy() -> Iterator[None]:
    """A conversion builds many objects that stay, so collecting cycles meanwhile would only cost time."""
    limit, was_collecting = sys.getrecursionlimit(), gc.isenabled()
    sys.setrecursionlimit(max(limit, _DEEPEST_RECURSION))
    gc.disable()
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
        if was_collecting:
            gc.enable()
