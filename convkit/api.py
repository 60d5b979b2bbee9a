"""`convert`, the Python interface to a conversion. The command line is a thin layer over it."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import onnx

from . import arguments
from .backends import chosen_backends
from .builder import Journal
from .compilation import Compilation
from .compiler.driver import Driver
from .compiler.source import SourceModel
from .destinations import check_apart, folder_made, output_paths, staged_files
from .frontend.graphs import Port, all_nodes
from .frontend.reader import read_model
from .ir.pages import unmapping
from .language.signatures import op_name
from .options import (
    Options,
    Packs,
    PathLike,
    for_runtime,
    for_target,
    is_channels_last,
    least_sqnr,
    loaded,
    quantization,
)
from .passes.legalize import Requirement
from .programs import Data, files_of
from .validate import Validation

if TYPE_CHECKING:
    from .fidelity import Decisions
    from .npu.summary import Placement
    from .npu.tiling.summary import Tiling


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
    tiling: "Tiling | None"  # with `max_arena`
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
    min_sqnr: float | Literal["default"] | None = "default",
    io_type: str | None = None,
    data: Data | None = None,
    mean: Sequence[float] = (),
    std: Sequence[float] = (),
    trust_data: bool = False,
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
    state: Mapping[str, str] | None = None,
    fallback: bool = True,
    max_arena: int | str | None = None,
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
    rules, quantize = for_target(loaded(rules), target, quantize)
    min_sqnr = least_sqnr(min_sqnr, quantize)
    settings = quantization(rules.target, quantize, min_sqnr, io_type)
    model, samples = arguments.model(model), None if data is None else arguments.samples(data)
    options = Options(
        rules=for_runtime(rules, oldest_runtime, settings.mode if settings else None),
        inputs=arguments.names("inputs", inputs),
        outputs=arguments.names("outputs", outputs),
        shapes=arguments.shapes(shapes),
        dims=arguments.dims(dims),
        channels_last=is_channels_last(io_layout),
        fixed_nms=fixed_nms,
        int32=int32,
        float32=float32,
        quantization=settings,
        min_sqnr=min_sqnr,
        validate=validate,
        data=samples,
        pixels=arguments.pixels(mean, std, samples),
        trust_data=trust_data,
        state=arguments.state(state),
        fallback=fallback,
        max_arena=None if max_arena is None else arguments.byte_count("max_arena", max_arena),
    )
    backends = chosen_backends(options, {"compile": compile, "vela": vela, "c_source": c_source})
    suffixes = [suffix for backend in backends for suffix in backend.suffixes]
    paths = output_paths(model if isinstance(model, Path) else None, output, suffixes)
    progress("reading")
    whole = read_model(model)
    files_read = [*whole.files, *files_of(samples), *arguments.backing_files(data), *rules.files]
    check_apart(paths, files_read)
    with folder_made(output), staged_files(paths, suffixes) as files:
        source, stem = SourceModel.prepared(whole, options), paths[0].stem if paths else ""
        driver = Driver(source, options, backends, files, stem, progress, journal)
        conversion = _conversion(
            driver, driver.run(), {suffix: files[suffix] for suffix in suffixes}, paths, files_read
        )
        on_ready(conversion)  # before the files get their names, so that its failure leaves none
        return conversion


def _conversion(
    driver: Driver, result: Compilation, files: dict[str, Path], paths: list[Path], files_read: list[Path]
) -> Conversion:
    rules, fidelity, outcome = driver.options.rules, driver.fidelity, result.outcome
    source_ops = [op_name(node.domain, node.op_type) for node in all_nodes(driver.source.model.proto.graph.node)]
    if driver.journal:
        driver.journal.rules, driver.journal.source_ops = rules, source_ops
    contents = {} if paths else {suffix: file.read_bytes() for suffix, file in files.items()}
    graph = result.finalized if result.writes_tflite else result.graph
    main_suffix, kinds = next(iter(files)), Counter(op.kind for op in graph.all_ops())
    notes = [*driver.notes, *result.workspace.notes, *(driver.validation.notes if driver.validation else ())]
    if fidelity and rules.target.in_float16:
        notes.append("the SQNR is that of a simulation of the device's float16")
    return Conversion(
        path=paths[0] if paths else None,
        content=contents.get(main_suffix),
        size=files[main_suffix].stat().st_size,
        inputs=list(map(Port.of, graph.input_names, graph.inputs)),
        outputs=list(map(Port.of, graph.output_names, graph.outputs)),
        source_ops=len(source_ops),
        ops=kinds,
        transposes=sum(count for kind, count in kinds.items() if rules.ops[kind].layout.permutation),
        validation=driver.validation,
        notes=list(dict.fromkeys(notes)),
        sqnr=fidelity.sqnr if fidelity else {},
        decisions=fidelity.decisions if fidelity else {},
        layer_sqnr=outcome.layers if outcome else {},
        widened=outcome.widened if outcome else [],
        placement=result.placed.summary if result.placed else None,
        tiling=result.tiling,
        runtime=result.requirement,
        files=paths,
        contents=contents,
        files_read=files_read,
    )
