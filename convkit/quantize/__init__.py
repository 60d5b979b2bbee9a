"""Quantization: takes a simplified float graph to one with smaller weights, or on integers."""

from collections.abc import Callable, Iterable

from ..graph import Graph, Op
from ..passes import Workspace
from .calibration import Inputs, keeping
from .given import keep_given_grids
from .integer import IntegerQuantizer
from .outcome import Outcome, Settings, as_fed
from .weights_only import quantize_weights

__all__ = ["Outcome", "Settings", "as_fed", "quantize"]
_SAMPLES_FOR_GIVEN_GRIDS = 4
_NAMES_SHOWN = 5


def quantize(
    graph: Graph,
    workspace: Workspace,
    settings: Settings,
    samples: Iterable[Inputs],
    are_real: bool,
    progress: Callable[[str], None],
) -> Outcome | None:
    """None if the model came quantized, and no op of it can run on integers."""
    if any("marks_grid" in workspace.rules.ops[op.kind].traits for op in graph.ops):
        outcome = keep_given_grids(graph, workspace, settings, _some(samples)[:_SAMPLES_FOR_GIVEN_GRIDS])
        if outcome and settings.mode:
            outcome.notes.append("the model came quantized, and keeps its own scales")
    elif settings.integers:
        outcome = IntegerQuantizer(graph, workspace, settings, progress).run(samples)
    else:
        return (
            quantize_weights(graph, workspace, settings, _some(samples), are_real, progress) if settings.mode else None
        )
    floats = [op for op in _in_float(outcome.graph) if op.origin.node not in outcome.widened] if outcome else []
    if outcome and (left := list(dict.fromkeys(f"{op.kind} of {op.origin.node}" for op in floats))):
        more = f" and {len(left) - _NAMES_SHOWN} more" if len(left) > _NAMES_SHOWN else ""
        outcome.notes.append(f"these have no integer form, and run in float: {', '.join(left[:_NAMES_SHOWN])}{more}")
    return outcome


def _some(samples: Iterable[Inputs]) -> list[Inputs]:
    kept: list[Inputs] = []
    for _ in keeping(samples, kept):
        pass
    return kept


def _in_float(graph: Graph) -> list[Op]:
    """The float ops that compute something, as opposed to converting or assembling at the boundary."""
    return [
        op
        for op in graph.all_ops()
        if not op.is_quantized and any(x and x.dtype == "f32" for x in op.inputs) and op.outputs[0] not in graph.outputs
    ]
