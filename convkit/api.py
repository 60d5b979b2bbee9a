"""The Python interface. The command line is a thin layer over it."""

import gc
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import onnx

from .errors import ExecutionError, UsageError, nearest
from .execute import execute
from .formats.atomic import staged
from .formats.onnx_graphs import Port, all_nodes
from .formats.samples import Pixels, Sample, checked_samples, read_samples
from .graph import NUMPY_TYPES, Array, Graph
from .language import Rules, load_rules
from .passes import Journal
from .pipeline import Pipeline, runnable
from .source import open_source
from .validate import Validation

if TYPE_CHECKING:
    from .quantize import Settings

PathLike: TypeAlias = str | os.PathLike[str]
Packs: TypeAlias = Rules | PathLike | Sequence[PathLike]
Data: TypeAlias = PathLike | Mapping[str, Any] | Iterable[Mapping[str, Any]]
QUANTIZATION_MODES = ("float16", "dynamic", "int4", "int8", "int16x8")
IO_TYPES = {"float": "f32", "int8": "i8", "uint8": "u8", "int16": "i16"}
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
    sqnr: dict[str, float]  # of a quantized model, in dB, by output or by part of one
    layer_sqnr: dict[str, float]  # the same after each node
    widened: list[str]


def convert(
    model: PathLike | onnx.ModelProto,
    output: PathLike | None = None,
    *,
    rules: Packs = (),
    target: str = "tflite",
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    dims: Mapping[str, int] | None = None,
    io_layout: str = "onnx",
    quantize: str | None = None,
    min_sqnr: float | None = 12.0,
    io_type: str = "float",
    data: Data | None = None,
    mean: Sequence[float] = (),
    std: Sequence[float] = (),
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
    validate: bool = True,
    progress: Callable[[str], None] = lambda stage: None,
    journal: Journal | None = None,
) -> Conversion:
    """Converts an ONNX model, validates the result and writes it. Raises a ConvkitError, and writes nothing, if not."""
    rules = _loaded(rules)
    if target not in rules.targets:
        hint = nearest(target, rules.targets) or "; a pack that adds to the packaged rules says `extends: builtin`"
        raise UsageError(f"the rules declare no target `{target}`{hint}")
    if io_layout not in ("onnx", "nhwc"):
        raise UsageError(f"the I/O layout is `onnx` or `nhwc`, not `{io_layout}`")
    settings = _quantization(quantize, min_sqnr, io_type, rules.targets[target])
    data = data if data is None or isinstance(data, str | os.PathLike | Mapping | Sequence) else list(data)
    if (mean or std) and not isinstance(data, str | os.PathLike):
        raise UsageError("--mean and --std apply to images, and --data names none")
    path = _destination(model, output)
    with _roomy(), staged(path) if path else _scratch_file() as file:
        progress("reading")
        source, ports = open_source(model, rules, shapes or {}, dims or {}, inputs, outputs)
        read = None if data is None else partial(_samples, data, pixels=Pixels.checked(mean, std))
        pipeline = Pipeline(source, ports, rules, target, io_layout, read, progress, journal)
        graph = pipeline.run(file, validate, settings)
        kinds = Counter(op.kind for op in graph.all_ops())
        return Conversion(
            path=path,
            content=None if path else file.read_bytes(),
            size=file.stat().st_size,
            inputs=[Port.of(name, x) for name, x in zip(graph.input_names, graph.inputs, strict=True)],
            outputs=[Port.of(name, x) for name, x in zip(graph.output_names, graph.outputs, strict=True)],
            source_ops=sum(1 for _ in all_nodes(source.proto.graph.node)),
            ops=kinds,
            transposes=sum(count for kind, count in kinds.items() if "permutes" in rules.ops[kind].layout),
            validation=pipeline.validation,
            notes=pipeline.notes,
            sqnr=pipeline.outcome.sqnr if pipeline.outcome else {},
            layer_sqnr=pipeline.outcome.layers if pipeline.outcome else {},
            widened=pipeline.outcome.widened if pipeline.outcome else [],
        )


def run_program(program: PathLike, data: Data, *, rules: Packs = ()) -> list[dict[str, Array]]:
    """Runs a converted file on numpy, and gives the outputs for each sample."""
    rules = _loaded(rules)
    graph = runnable(Path(program), rules)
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


def _quantization(mode: str | None, min_sqnr: float | None, io_type: str, target: dict[str, Any]) -> "Settings | None":
    if mode not in (None, *QUANTIZATION_MODES):
        raise UsageError(f"there is no quantization `{mode}`; there are {', '.join(QUANTIZATION_MODES)}")
    if io_type not in IO_TYPES:
        raise UsageError(f"there is no I/O type `{io_type}`; there are {', '.join(IO_TYPES)}")
    if io_type != "float" and mode not in ("int8", "int16x8"):
        raise UsageError(f"--io-type {io_type} needs --quantize int8 or int16x8")
    if mode is None:
        return None
    from .quantize import Settings

    return Settings(mode, min_sqnr, IO_TYPES[io_type], target.get("quantize", {}).get("per_channel", True))


def _samples(data: Data, graph: Graph, pixels: Pixels | None = None) -> Iterator[Sample]:
    inputs = {name: (NUMPY_TYPES[x.dtype], x.shape) for name, x in zip(graph.input_names, graph.inputs, strict=True)}
    outputs = {name: len(x.shape) for name, x in zip(graph.output_names, graph.outputs, strict=True)}
    if isinstance(data, str | os.PathLike):
        return read_samples(Path(data), inputs, outputs, pixels)
    return checked_samples([data] if isinstance(data, Mapping) else data, inputs, outputs)


@contextmanager
def _scratch_file() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        Path(folder, "model.tflite").touch()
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
