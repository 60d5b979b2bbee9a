"""The last changes before a .tflite is written. No rewrite may run after them."""

from ...builder import Workspace
from ...ir import Graph
from .allocation import compute_shapes_at_allocation
from .empty_batches import guard_empty_batches
from .storage import prepare_storage
from .workarounds import guard_shared_memory, guard_subgraphs, keep_outputs_readable, separate_outputs

__all__ = ["finalize", "prepare_storage", "separate_outputs"]


def finalize(model: Graph, workspace: Workspace) -> None:
    for graph in list(model.walk()):
        prepare_storage(graph, workspace)
        guard_empty_batches(graph, workspace)
    if workspace.rules.target.shapes_at_allocation and any(x.has_open_size for x in model.inputs):
        compute_shapes_at_allocation(model, workspace)
    separate_outputs(model, workspace)
    keep_outputs_readable(model, workspace)
    guard_subgraphs(model, workspace)
    guard_shared_memory(model, workspace)
