"""`convert`, the Python interface to a conversion. The command line is a thin layer over it."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import onnx

from . import arguments, options
from .builder import Journal
from .compiler.pipeline import Pipeline
from .compiler.source import selected
from .destinations import check_apart, folder_made, output_paths, staged_files
from .frontend.graphs import Port, all_nodes
from .frontend.reader import read_model
from .ir import Graph
from .ir.pages import unmapping
from .language.signatures import op_name
from .options import Packs, PathLike
from .passes.legalize import Requirement
from .programs import Data, files_of, samples_of
from .validate import Validation

if TYPE_CHECKING:
    from .fidelity import Decisions
    from .npu.placement import Placement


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
    sqnr: dict[str, float]  # of a file that loses precision, in dB, by output or by part of one
    decisions: dict[str, "Decisions"]  # of the same, by output
    layer_sqnr: dict[str, float]  # of a quantized model, each node's own
    widened: list[str]
    placement: "Placement | None"  # for a target that takes only some ops
    runtime: Requirement | None  # the oldest that runs the file, unless the target has a runtime of its own
    files: list[Path]  # all that were written, `path` first
    contents: dict[str, bytes]  # of the same by suffix, if they were given no path
    files_read: list[Path]  # the model, its external data, the samples and the rules

    @property
    def min_runtime_version(self) -> str | None:
        """As in the file's metadata, like 2.14.0."""
        return ".".join(map(str, self.runtime.release.number)) if self.runtime else None


@unmapping
def convert(
    model: PathLike | bytes | onnx.ModelProto,
    output: PathLike | None = None,
    *,
    rules: Packs = (),
    target: str = "tflite",
    oldest_runtime: str | None = None,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    dims: Mapping[str, int] | None = None,
    io_layout: str = "onnx",
    quantize: str | None = None,
    min_sqnr: float | None = 12.0,
    io_type: str | None = None,
    data: Data | None = None,
    mean: Sequence[float] = (),
    std: Sequence[float] = (),
    trust_data: bool = False,
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
    state: Mapping[str, str] | None = None,
    fallback: bool = True,
    fixed_nms: bool = False,
    int32: bool = False,
    float32: bool = False,
    compile: bool = False,
    vela: str = "",
    c_source: bool = False,
    validate: bool = True,
    progress: Callable[[str], None] = lambda stage: None,
    journal: Journal | None = None,
    on_ready: Callable[[Conversion], None] = lambda conversion: None,
) -> Conversion:
    """Converts an ONNX model, validates the result and writes it. Raises a ConvkitError, and writes nothing, if not."""
    rules, quantize = options.for_target(options.loaded(rules), target, quantize)
    channels_last = options.is_channels_last(io_layout)
    settings = options.quantization(rules.target, quantize, min_sqnr, io_type)
    rules = options.for_runtime(rules, oldest_runtime, settings.mode if settings else None)
    model, state = arguments.model(model), arguments.state(state)
    samples = None if data is None else arguments.samples(data)
    pixels = arguments.pixels(mean, std, samples)
    read = None if samples is None else partial(samples_of, samples, pixels=pixels, mixed=not state)
    vela_arguments = options.vela_arguments(rules.target, vela) if compile or vela else None
    suffixes = options.suffixes_of(rules.target, bool(state), c_source, vela_arguments is not None)
    paths = output_paths(model if isinstance(model, Path) else None, output, suffixes)
    progress("reading")
    whole = read_model(model)
    files_read = [*whole.files, *files_of(samples), *arguments.backing_files(data), *rules.files]
    check_apart(paths, files_read)
    with folder_made(output), staged_files(paths, suffixes) as files:
        ends = arguments.names("inputs", inputs), arguments.names("outputs", outputs)
        source, ports = selected(whole, rules, arguments.shapes(shapes), arguments.dims(dims), *ends)
        pipeline = Pipeline(source, ports, rules, channels_last, read, progress, journal)
        pipeline.min_sqnr, pipeline.trusts_data = arguments.decibels(min_sqnr), trust_data
        if rules.target.fixed_sizes:
            pipeline.fix_sizes()
        if fixed_nms:
            pipeline.pad_selections()
        if float32:
            pipeline.narrow_doubles()
        if int32:
            pipeline.narrow_ports()
        if rules.target.is_device:
            from .npu.compiler import Compiler

            pipeline.compiler = Compiler(files, state, fallback)
        graph = pipeline.run(files[".tflite"], validate, settings)
        if pipeline.compiler and pipeline.placement:
            from .backends.products import write_products

            path = paths[0] if paths else Path()
            write_products(graph, pipeline.compiler, pipeline.placement, rules, path, vela_arguments)
        conversion = _conversion(pipeline, graph, {suffix: files[suffix] for suffix in suffixes}, paths, files_read)
        on_ready(conversion)  # before the files get their names, so that its failure leaves none
        return conversion


def _conversion(
    pipeline: Pipeline, graph: Graph, files: dict[str, Path], paths: list[Path], files_read: list[Path]
) -> Conversion:
    source_ops = [op_name(node.domain, node.op_type) for node in all_nodes(pipeline.source.proto.graph.node)]
    if pipeline.journal:
        pipeline.journal.rules, pipeline.journal.source_ops = pipeline.rules, source_ops
    contents = {} if paths else {suffix: file.read_bytes() for suffix, file in files.items()}
    main_suffix, kinds, outcome = next(iter(files)), Counter(op.kind for op in graph.all_ops()), pipeline.outcome
    return Conversion(
        path=paths[0] if paths else None,
        content=contents.get(main_suffix),
        size=files[main_suffix].stat().st_size,
        inputs=list(map(Port.of, graph.input_names, graph.inputs)),
        outputs=list(map(Port.of, graph.output_names, graph.outputs)),
        source_ops=len(source_ops),
        ops=kinds,
        transposes=sum(count for kind, count in kinds.items() if pipeline.rules.ops[kind].layout.permutation),
        validation=pipeline.validation,
        notes=list(dict.fromkeys(pipeline.notes)),
        sqnr=pipeline.fidelity.sqnr if pipeline.fidelity else {},
        decisions=pipeline.fidelity.decisions if pipeline.fidelity else {},
        layer_sqnr=outcome.layers if outcome else {},
        widened=outcome.widened if outcome else [],
        placement=pipeline.placement,
        runtime=pipeline.requirement,
        files=paths,
        contents=contents,
        files_read=files_read,
    )
