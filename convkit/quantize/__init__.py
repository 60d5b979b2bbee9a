"""Post-training quantization of a simplified float graph.

`auto/`, `integer.py` (int8, int16x8), `weights_only.py` (float16, dynamic, int4) and `qdq_import.py` (models that came
quantized) each go through the same steps: `calibrate/` finds the ranges, `search/` compares candidates, and
`materialize/` builds the graph.
"""

from collections.abc import Callable, Iterator

from ..builder import Workspace
from ..ir import Graph
from ..language import OpTable
from ..language.specs.ops import any_has
from .auto import CostModel, quantize_automatically
from .integer import quantize_to_integers
from .kernels import with_integer_kernels
from .outcome import Dataset, Outcome, Settings, as_fed, name_boundary_ops, old_runtime_notes
from .qdq_import import import_qdq
from .weights_only import quantize_weights

__all__ = ["Dataset", "Outcome", "Settings", "as_fed", "old_runtime_notes", "quantize", "with_integer_kernels"]
_NAMES_SHOWN = 5
_NOTABLY_SLOWER = 1.05


def quantize(
    graph: Graph, workspace: Workspace, settings: Settings, dataset: Dataset, progress: Callable[[str], None]
) -> Outcome | None:
    """Quantizes a graph in the mode of `settings`. Returns None if the float graph is to be kept."""
    name_boundary_ops(graph)
    came_quantized = any_has("marks_grid", graph.ops, workspace.rules.ops)
    if came_quantized:
        outcome = import_qdq(graph, workspace, settings, dataset)
    elif settings.mode == "auto":
        return quantize_automatically(graph, workspace, settings, dataset, progress)
    elif settings.integers:
        costs = workspace.rules.target.costs
        model = costs and CostModel(costs, workspace, graph, next(iter(dataset.read()), ()))
        in_float = model.of_graph(graph) if model else 0
        outcome = quantize_to_integers(graph, workspace, settings, dataset, progress)
        if model and (slowdown := model.of_graph(outcome.graph) / max(in_float, 1)) > _NOTABLY_SLOWER:
            outcome.notes.append(
                f"on a CPU, this file takes about {slowdown:.2g} times as long as the float one, by the target's "
                "cost model; --quantize auto gives the fastest"
            )
    elif settings.mode:
        return quantize_weights(graph, workspace, settings, dataset, progress)
    else:
        return None
    if outcome:
        if came_quantized and settings.mode:
            policy = workspace.rules.target.quantize
            where = " where the target takes them" if policy.symmetric or policy.power_of_two else ""
            outcome.notes.append(f"the model came quantized, and keeps its own scales{where}")
        lacks = [need for _, need in outcome.float_fallbacks]
        outcome.notes += old_runtime_notes(lacks, "those steps run in float")
        outcome.notes += _float_op_notes(outcome, workspace.rules.ops, settings)
    return outcome


def _float_op_notes(outcome: Outcome, table: OpTable, settings: Settings) -> Iterator[str]:
    """Names the float ops that compute something, as opposed to converting or assembling at the boundary."""
    float_fallbacks = {node for node, _ in outcome.float_fallbacks}
    left = {
        f"{op.kind} of {op.origin.main_node}": None
        for op in outcome.graph.all_ops()
        if not op.is_quantized and any(x and x.dtype == "f32" and not x.is_constant for x in op.inputs)
        if not op.subgraphs and "moves_data" not in table[op.kind].traits and not table[op.kind].reads_only_shape
        if settings.widens_to != "f32" or op.origin.main_node not in outcome.widened
        if op.origin.node not in float_fallbacks
    }
    if left:
        more = f" and {len(left) - _NAMES_SHOWN} more" if len(left) > _NAMES_SHOWN else ""
        yield f"no integer kernel suits these, so they run in float: {', '.join(list(left)[:_NAMES_SHOWN])}{more}"
    ports = zip(outcome.graph.output_names, outcome.graph.outputs, strict=True)
    if settings.io_type != "f32" and (names := [name for name, x in ports if x.dtype == "f32"]):
        yield f"no integer op gives these outputs, so they stay float: {', '.join(names)}"
