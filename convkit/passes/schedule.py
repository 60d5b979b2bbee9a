"""The stages of a conversion. Each is a function of a graph and the rules, and none knows an op."""

from collections.abc import Callable

from ..builder.workspace import Workspace
from ..ir import Graph, Op
from ..language import OpTable
from ..language.specs.ops import any_has
from ..language.specs.targets import Target
from .finalize.allocation import compute_shapes_at_allocation
from .finalize.empty_batches import guard_empty_batches
from .finalize.storage import prepare_storage
from .finalize.workarounds import guard_shared_memory, guard_subgraphs, keep_outputs_readable, separate_outputs
from .layout.rebuild import optimise_layout
from .legalize.decompose import expand
from .legalize.legalizer import legalize, suit_oldest_runtime
from .rewrite.backward import BACKWARD_STAGE, rewrite_backward
from .rewrite.rewriter import LATE_STAGES, rewrite

Fit = Callable[[Graph], None]  # brings the main graph into a device's op set
_SMALL_MODEL = 2**21  # bytes; a smaller one may grow as much as one of this size


def optimise(model: Graph, workspace: Workspace, target: Target) -> None:
    """Takes a lowered graph to one that can be written."""
    simplify(model, workspace, target)
    seal(model, workspace)


def simplify(model: Graph, workspace: Workspace, target: Target, fit: Fit | None = None) -> None:
    """Takes a lowered graph to float ops that the runtime has. If integers follow, the source's grids stay marked."""
    table = workspace.rules.ops

    def is_due(op: Op) -> bool:
        return table[op.kind].is_virtual

    def is_due_before_integers(op: Op) -> bool:
        return is_due(op) and "marks_grid" not in table[op.kind].traits

    constants = {x for op in model.all_ops() for x in op.inputs if x and x.is_constant and not x.packed}
    workspace.spare_bytes = workspace.growth * max(sum(x.nbytes for x in constants), _SMALL_MODEL)
    _name_decoded_tensors(model, table)
    integers, came_quantized = workspace.integers, any_has("encodes", model.all_ops(), table)
    for graph in list(model.walk()):
        # The source's own quantization is kept only in the main graph.
        workspace.integers = None if graph is not model and came_quantized else integers
        optimise_layout(graph, workspace)  # first, so that no transpose hides a pattern
        if rewrite(graph, workspace, "simplify") and optimise_layout(graph, workspace):
            rewrite(graph, workspace, "simplify")
        if fit and graph is model:
            fit(graph)
        else:
            expand(graph, workspace, is_due_before_integers if workspace.integers else is_due)
            legalize(graph, workspace, target)
        usual_stages = ["finish"] if integers else LATE_STAGES
        for stage in usual_stages if target.stages is None else target.stages:
            if stage == BACKWARD_STAGE:
                rewrite_backward(graph, workspace)
            else:
                rewrite(graph, workspace, stage)
        suit_oldest_runtime(graph, workspace)
    workspace.integers = integers


def _name_decoded_tensors(model: Graph, table: OpTable) -> None:
    """Codes may vanish between two ops, and validation then goes by what they stand for."""
    for op in model.ops:
        if "decodes" in table[op.kind].traits and op.inputs[0] and op.inputs[0].source and not op.outputs[0].source:
            op.outputs[0].source = op.inputs[0].source._replace(grid=(op.options["scale"], op.options["zero_point"]))


def seal(model: Graph, workspace: Workspace) -> None:
    """The last steps before writing, after which no rewrite may run."""
    for graph in list(model.walk()):
        prepare_storage(graph, workspace)
        guard_empty_batches(graph, workspace)
    if workspace.rules.target.shapes_at_allocation and any(x.has_open_size for x in model.inputs):
        compute_shapes_at_allocation(model, workspace)
    separate_outputs(model, workspace)
    keep_outputs_readable(model, workspace)
    guard_subgraphs(model, workspace)
    guard_shared_memory(model, workspace)
