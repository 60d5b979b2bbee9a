"""The Python interface. The command line is a thin layer over it."""

import gc
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import onnx

from .destinations import output_paths, staged_files, suffixes_of
from .errors import ExecutionError, ModelError, UsageError, nearest
from .execute import prepared
from .formats.onnx_graphs import Port, all_nodes
from .formats.samples import Pixels, Sample, checked_samples, read_samples
from .graph import NUMPY_TYPES, Array, Graph
from .language import Rules, load_rules
from .language.signatures import op_name
from .passes import Journal
from .pipeline import Pipeline, runnable
from .source import open_source
from .validate import Validation

if TYPE_CHECKING:
    from .npu.placement import Placement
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
    placement: "Placement | None"  # for a target that takes only some ops
    files: list[Path]  # all that were written, `path` first
    contents: dict[str, bytes]  # of the same by suffix, if they were given no path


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
    io_type: str | None = None,
    data: Data | None = None,
    mean: Sequence[float] = (),
    std: Sequence[float] = (),
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
    state: Mapping[str, str] | None = None,
    fallback: bool = True,
    fixed_nms: bool = False,
    compile: bool = False,
    vela: str = "",
    c_source: bool = False,
    validate: bool = True,
    progress: Callable[[str], None] = lambda stage: None,
    journal: Journal | None = None,
    on_ready: Callable[[Conversion], None] = lambda conversion: None,
) -> Conversion:
    """Converts an ONNX model, validates the result and writes it. Raises a ConvkitError, and writes nothing, if not."""
    rules, target, quantize = _for_target(loaded(rules), target, quantize)
    if io_layout not in ("onnx", "nhwc"):
        raise UsageError(f"the I/O layout is `onnx` or `nhwc`, not `{io_layout}`")
    settings = _quantization(quantize, min_sqnr, io_type, rules.target)
    data = data if data is None or isinstance(data, str | os.PathLike | Mapping | Sequence) else list(data)
    if (mean or std) and not isinstance(data, str | os.PathLike):
        raise UsageError("--mean and --std apply to images, and --data names none")
    suffixes = suffixes_of(rules.target)
    if state and ".npu.json" not in suffixes:
        raise UsageError(f"--state is kept by a command sequence, and the target `{target}` writes none")
    if c_source and not rules.target.get("plans_memory"):
        raise UsageError(f"--c-source is for TFLite Micro, and the target is `{target}`; pass --target micro")
    options = _vela_options(rules.target, vela) if compile or vela else None
    suffixes += [".h"] * c_source + ["_vela.tflite"] * (options is not None)
    paths = output_paths(model, output, suffixes)
    with room_to_work(), staged_files(paths, suffixes) as files:
        progress("reading")
        source, ports = open_source(model, rules, shapes or {}, dims or {}, inputs, outputs)
        read = None if data is None else partial(samples_of, data, pixels=Pixels.checked(mean, std))
        notes, compiler = list[str](), None
        if rules.target.get("fixed_sizes"):
            from .npu.fixed_sizes import with_batch_explained, with_fixed_sizes

            open_ports, (ports, notes) = ports, with_fixed_sizes(ports, target)
            if read and notes:
                read = partial(with_batch_explained, read, open_ports, notes[0])
        if fixed_nms:
            from .formats.onnx_selections import with_padded_selections

            source, counts = with_padded_selections(source)
            notes += [f"`{name}` counts the selected boxes, and the rows after those only pad" for name in counts]
        if "accepts" in rules.target:
            from .npu.compiler import Compiler

            compiler = Compiler(files, state or {}, fallback)
        pipeline = Pipeline(source, ports, rules, compiler, io_layout, read, progress, journal, notes=notes)
        graph = pipeline.run(files[".tflite"], validate, settings)
        if compiler and pipeline.placement:
            from .npu.products import write_products

            write_products(graph, compiler, pipeline.placement, rules, paths[0] if paths else Path(), options)
        contents = {} if paths else {suffix: files[suffix].read_bytes() for suffix in suffixes}
        source_ops = [op_name(node.domain, node.op_type) for node in all_nodes(source.proto.graph.node)]
        if journal:
            journal.rules, journal.source_ops = rules, source_ops
        kinds = Counter(op.kind for op in graph.all_ops())
        conversion = Conversion(
            path=paths[0] if paths else None,
            content=contents.get(suffixes[0]),
            size=files[suffixes[0]].stat().st_size,
            inputs=[Port.of(name, x) for name, x in zip(graph.input_names, graph.inputs, strict=True)],
            outputs=[Port.of(name, x) for name, x in zip(graph.output_names, graph.outputs, strict=True)],
            source_ops=len(source_ops),
            ops=kinds,
            transposes=sum(count for kind, count in kinds.items() if "permutes" in rules.ops[kind].layout),
            validation=pipeline.validation,
            notes=pipeline.notes,
            sqnr=pipeline.outcome.sqnr if pipeline.outcome else {},
            layer_sqnr=pipeline.outcome.layers if pipeline.outcome else {},
            widened=pipeline.outcome.widened if pipeline.outcome else [],
            placement=pipeline.placement,
            files=paths,
            contents=contents,
        )
        on_ready(conversion)  # before the files get their names, so that its failure leaves none
        return conversion


def run_program(
    program: PathLike, data: Data, *, rules: Packs = (), reset_every: int | None = None
) -> list[dict[str, Array]]:
    """Runs a converted file on numpy, and gives the outputs for each sample.

    A command sequence carries its state from one sample to the next, and zeroes it after every `reset_every` samples.
    """
    if os.fspath(program).endswith(".json"):
        return _run_sequence(Path(program), data, reset_every)
    rules = loaded(rules)
    graph = runnable(Path(program), rules)
    execute, results = prepared(graph, rules.ops), []
    for sample in samples_of(data, graph):
        try:
            arrays = execute([sample.feeds[name] for name in graph.input_names])
        except MemoryError:
            raise ExecutionError("the program needs more memory than there is") from None
        results.append(dict(zip(graph.output_names, arrays, strict=True)))
    return results


def list_program(program: PathLike) -> str:
    """A command sequence as text."""
    from .formats.npu_reader import read_sequence
    from .npu.listing import listing

    if not os.fspath(program).endswith(".json"):
        raise UsageError(f"only a command sequence can be listed, and {program} is not an .npu.json file")
    return listing(read_sequence(Path(program)))


def _run_sequence(program: Path, data: Data, reset_every: int | None) -> list[dict[str, Array]]:
    from .formats.npu_reader import read_sequence
    from .npu.arena import Machine

    sequence = read_sequence(program)
    data = data if isinstance(data, str | os.PathLike | Mapping) else list(data)

    def read(names: list[str]) -> list[Sample]:
        inputs, outputs = [sequence.inputs[name] for name in names], sequence.outputs
        return list(samples_of(data, Graph(inputs, list(outputs.values()), [], names, list(outputs))))

    try:
        samples = read([name for name in sequence.inputs if name not in sequence.state])
    except ModelError as error:
        try:
            samples = read(list(sequence.inputs))  # they may set the state themselves
        except ModelError:
            raise error from None
    machine, results = Machine(sequence), []
    for number, sample in enumerate(samples):
        if reset_every and number % reset_every == 0:
            machine.reset()
        results.append(machine.run(sample.feeds))
    return results


def loaded(rules: Packs) -> Rules:
    return rules if isinstance(rules, Rules) else load_rules([rules] if isinstance(rules, str | os.PathLike) else rules)


def _vela_options(target: dict[str, Any], given: str) -> list[str]:
    from .npu.vela import vela_options

    if "vela" not in target:
        raise UsageError(f"--compile runs Vela, which is for the ethos targets, and the target is `{target['name']}`")
    return vela_options(target["vela"], given)


def _for_target(rules: Rules, target: str, quantize: str | None) -> tuple[Rules, str, str | None]:
    """Also gives the target and the quantization that are left, since a quantization may stand for another target."""
    if target not in rules.targets:
        hint = nearest(target, rules.targets) or "; a pack that adds to the packaged rules says `extends: builtin`"
        raise UsageError(f"the rules declare no target `{target}`{hint}")
    if variant := rules.targets[target].get("quantize", {}).get("variants", {}).get(quantize):
        target, quantize = variant, None
    rules = rules.for_target(target)
    if rules.target.get("abstract"):
        raise UsageError(f"the target `{target}` exists only for others to extend")
    return rules, target, quantize


def _quantization(
    mode: str | None, min_sqnr: float | None, io_type: str | None, target: dict[str, Any]
) -> "Settings | None":
    wishes = target.get("quantize", {})
    mode = mode or wishes.get("implied")
    usual = wishes.get("io_type", "float") if mode in ("int8", "int16x8") else "float"
    io_type = io_type or ("int16" if (usual, mode) == ("int8", "int16x8") else usual)
    if mode not in (None, *QUANTIZATION_MODES):
        raise UsageError(f"there is no quantization `{mode}`; there are {', '.join(QUANTIZATION_MODES)}")
    if io_type not in IO_TYPES:
        raise UsageError(f"there is no I/O type `{io_type}`; there are {', '.join(IO_TYPES)}")
    if io_type != "float" and mode not in ("int8", "int16x8"):
        raise UsageError(f"--io-type {io_type} needs --quantize int8 or int16x8")
    if mode is None:
        return None
    from .quantize import Settings

    return Settings(mode, min_sqnr, IO_TYPES[io_type], wishes.get("per_channel", True), wishes.get("widens_to", "i16"))


def samples_of(data: Data, graph: Graph, pixels: Pixels | None = None) -> Iterator[Sample]:
    inputs = {name: (NUMPY_TYPES[x.dtype], x.shape) for name, x in zip(graph.input_names, graph.inputs, strict=True)}
    outputs = {name: len(x.shape) for name, x in zip(graph.output_names, graph.outputs, strict=True)}
    if isinstance(data, str | os.PathLike):
        return read_samples(Path(data), inputs, outputs, pixels)
    return checked_samples([data] if isinstance(data, Mapping) else data, inputs, outputs)


@contextmanager
def room_to_work() -> Iterator[None]:
    """Allows deep rules, and collects no cycles: a conversion builds many objects that stay."""
    limit, was_collecting = sys.getrecursionlimit(), gc.isenabled()
    sys.setrecursionlimit(max(limit, _DEEPEST_RECURSION))
    gc.disable()
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
        if was_collecting:
            gc.enable()
