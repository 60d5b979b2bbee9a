"""Each pass of the schedule: hands a compilation's graph to the code that does the work, and keeps what that finds.

The code for devices and for quantization is imported when it is needed, so that a plain conversion starts quickly.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from ..compilation import Compilation
from ..ir import Op, QParams
from ..language.specs.ops import any_has
from ..language.specs.stages import CACHE, SIMPLIFY, Stage
from ..passes import boundary
from ..passes.finalize import finalize
from ..passes.layout import make_images_channels_last, optimise_layout
from ..passes.legalize import (
    decompose_virtual_ops,
    decompositions_as_kernels,
    legalize,
    replace_too_new_ops,
    without_virtual_ops,
)
from ..passes.normalization import is_picture
from ..passes.rewrite import rewrite

_SMALL_MODEL = 2**21  # bytes; a smaller one may grow as much as one of this size


class NothingToQuantize(Exception):
    """The model came quantized, and none of its ops can run on integers."""


def each_graph(compilation: Compilation) -> Iterator[Compilation]:
    """The compilation itself, and then one for each of its subgraphs."""
    _, *subgraphs = compilation.graph.walk()
    came_quantized = any_has("encodes", compilation.graph.all_ops(), compilation.workspace.rules.ops)
    yield compilation
    # The source's own quantization is kept only in the main graph.
    workspace = replace(compilation.workspace, integers=None) if came_quantized else compilation.workspace
    for subgraph in subgraphs:
        yield replace(compilation, graph=subgraph, workspace=workspace, is_subgraph=True)


def make_ports_float32(compilation: Compilation) -> None:
    if names := boundary.make_ports_float32(compilation.graph, compilation.workspace):
        compilation.workspace.note(f"float32, where the source has another float type: {', '.join(names)}")


def make_channels_last(compilation: Compilation) -> None:
    pixels = compilation.description.pixel_inputs
    compilation.channels_last = make_images_channels_last(compilation.graph, compilation.workspace, pixels)
    names = ", ".join([*pixels, *compilation.channels_last])
    compilation.workspace.note(f"channels-last: {names or 'nothing is image-like'}")


def treat_bytes_as_floats(compilation: Compilation) -> None:
    """For `--pixels`, and for a source's own uint8 input where its cast would be in the way."""
    graph, workspace, target = compilation.graph, compilation.workspace, compilation.options.target

    def is_wanted(name: str, cast: Op) -> bool:
        is_frame = is_picture(graph.named_inputs[name])
        if name in compilation.description.pixel_inputs or (is_frame and compilation.gets_integers):
            return True
        if not target.is_device or name in compilation.options.state:
            return False
        from ..npu.device import Device

        return (is_frame or not target.fallback) and bool(Device(workspace).refusal(cast, False, any_batch=True))

    compilation.byte_inputs = boundary.bytes_as_floats(graph, workspace, is_wanted)


def restore_byte_inputs(compilation: Compilation) -> None:
    boundary.floats_as_bytes(compilation.graph, compilation.workspace, compilation.byte_inputs)


def prepare_optimisation(compilation: Compilation) -> None:
    compilation.progress("optimising")
    graph, workspace = compilation.graph, compilation.workspace
    if not compilation.quantization:  # who quantizes wants a small file
        constants = {x for op in graph.all_ops() for x in op.inputs if x and x.is_constant and not x.packed}
        size = max(sum(x.nbytes for x in constants), _SMALL_MODEL)
        workspace.growth.bytes_left = compilation.options.target.growth * size
    # A quantized tensor may vanish between two ops, and validation then goes by its dequantized values.
    for op in graph.ops:
        is_dequantize = "decodes" in workspace.rules.ops[op.kind].traits
        if is_dequantize and op.inputs[0] and op.inputs[0].source and not op.outputs[0].source:
            qparams = QParams(op.inputs[0].dtype, op.options["scale"], op.options["zero_point"])
            op.outputs[0].source = op.inputs[0].source._replace(qparams=qparams)


def simplify(compilation: Compilation) -> None:
    graph, workspace = compilation.graph, compilation.workspace
    optimise_layout(graph, workspace)  # first, so that no transpose hides a pattern
    if rewrite(graph, workspace, SIMPLIFY) and optimise_layout(graph, workspace):
        rewrite(graph, workspace, SIMPLIFY)


def update_cache_in_place(compilation: Compilation) -> None:
    rewrite(compilation.graph, compilation.workspace, CACHE)


def attend_in_blocks(compilation: Compilation) -> None:
    from ..passes.causal_masks import recognise_causal_masks

    graph, workspace = compilation.graph, compilation.workspace
    recognise_causal_masks(graph, workspace)
    rewrite(graph, workspace, CACHE)
    if any_has("reads_cache", graph.ops, workspace.rules.ops):
        workspace.note(
            "no rewrite fits this model's attention, so LiteRT plans it again for each token, which is slower"
        )


def fit_to_device(compilation: Compilation) -> None:
    from ..npu.fitting import fit

    compilation.workspace = fit(compilation.graph, compilation.workspace, has_state=bool(compilation.options.state))


def legalize_for_runtime(compilation: Compilation) -> None:
    decompose_virtual_ops(compilation.graph, compilation.workspace)
    legalize(compilation.graph, compilation.workspace)


def late_rewrites(stage: Stage, with_integers: bool = False) -> Callable[[Compilation], None]:
    """The target's `stages` decide. Without them, stages that serve float kernels are skipped ahead of integers."""

    def run(compilation: Compilation) -> None:
        listed = compilation.options.target.stages
        if (with_integers or not compilation.gets_integers) if listed is None else stage.name in listed:
            rewrite(compilation.graph, compilation.workspace, stage)

    return run


def legalize_for_oldest_runtime(compilation: Compilation) -> None:
    replace_too_new_ops(compilation.graph, compilation.workspace)


def fit_subgraphs_and_edges(compilation: Compilation) -> None:
    from ..npu.edges import repair_edges
    from ..npu.fitting import fit_subgraphs

    fit_subgraphs(compilation.graph, compilation.workspace)
    repair_edges(compilation.graph, compilation.workspace, is_final=False)


def quantize(compilation: Compilation) -> None:
    from ..npu.numbers import quantizer

    graph, workspace, settings = compilation.graph, compilation.workspace, compilation.quantization
    assert settings is not None and compilation.dataset is not None
    may_fall_back = compilation.options.fallback and compilation.options.target.fallback
    settings = replace(settings, byte_inputs=compilation.byte_inputs, may_fall_back=may_fall_back)
    run = quantizer(compilation.options.target.quantize.format)
    with decompositions_as_kernels(workspace):
        outcome = run(graph, workspace, settings, compilation.dataset(compilation), compilation.progress)
    if outcome is None:
        raise NothingToQuantize
    compilation.graph, compilation.outcome = outcome.graph, outcome
    if workspace.journal:
        workspace.journal.graph = outcome.graph


def repair_final_edges(compilation: Compilation) -> None:
    from ..npu.edges import repair_edges

    repair_edges(compilation.graph, compilation.workspace, is_final=True)


def use_device_arithmetic(compilation: Compilation) -> None:
    from ..npu.placement import use_device_arithmetic

    use_device_arithmetic(compilation.graph, compilation.workspace)


def place(compilation: Compilation) -> None:
    from ..npu.placement import place

    shortfall = compilation.outcome.before_widening if compilation.outcome else None
    compilation.placed = place(compilation.graph, compilation.workspace, compilation.options.fallback, shortfall)


def finalize_for_tflite(compilation: Compilation) -> None:
    graph, workspace = compilation.graph, compilation.workspace
    compilation.finalized = without_virtual_ops(graph, workspace) if compilation.options.target.is_device else graph
    finalize(compilation.finalized, workspace)


def plan_micro_arena(compilation: Compilation) -> None:
    from ..npu.memory.micro import plan_arena

    compilation.arena = arena = plan_arena(compilation.finalized, compilation.workspace)
    if arena and compilation.placed:
        compilation.placed.summary.arena, compilation.placed.summary.live_peak = arena.size, arena.peak


def write_files(compilation: Compilation) -> None:
    compilation.progress("writing")
    for backend in compilation.backends:
        backend.write(compilation)
