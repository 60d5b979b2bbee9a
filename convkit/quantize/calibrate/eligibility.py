"""Chooses the ops that may run on integers."""

from ...ir import Graph, Op, Tensor
from ..kernels import has_kernel
from ..network import Network
from .calibration import Calibration
from .loops import state_updates
from .open_sizes import float_for_sizes


def integer_ops(network: Network, calibration: Calibration, width: str) -> list[Op]:
    """The ops that have an integer kernel and observed ranges, except where values must stay exact or have no bound."""
    barred = {op for loop in network.ops if network.has(loop, "loops") for op in state_updates(network, loop)}
    barred.update(op for part in unreached(network, calibration) for op in part.all_ops())
    barred |= float_for_sizes(network.graph, network.workspace, calibration.full_observer)
    # What a converter puts around a ranking op without an integer kernel, such as the geometry of boxes, decides ranks.
    ranking = {op.origin.node for op in network.ops if network.ranks(op) and not network.form(op).has_kernel}
    ranking |= {op.origin.node for op in network.ops if _compares_with_table(network, op)}
    barred.update(op for op in network.ops if op.origin.node in ranking)
    # Arithmetic on sizes, flags and labels stays in float, unless only integer layers read it.
    ops, exact = [], set[Tensor | None](network.results)
    for op in reversed(network.ops):
        tensors = (*op.inputs, *op.outputs)
        is_whole = network.signal.isdisjoint(tensors)
        is_free = op not in barred and calibration.floats.isdisjoint(tensors)
        if is_free and has_kernel(network.table, op, width) and not (is_whole and exact.intersection(op.outputs)):
            ops.append(op)
        elif is_whole or op.subgraphs:
            exact.update(op.inputs)
    return ops[::-1]


def _compares_with_table(network: Network, op: Op) -> bool:
    """Whether it tests against thresholds that are looked up, as in a tree. Rounded ones would pick other leaves."""
    lookups = (x.producer for x in op.inputs if x and x.dtype == "f32" and x.producer)
    return network.has(op, "compares") and any(
        network.table[lookup.kind].index_limit is not None and lookup.first_input.is_constant for lookup in lookups
    )


def only_for_decisions(network: Network) -> set[Tensor]:
    """The floats that come straight from the inputs, and go only into comparisons. Rounding would flip close calls."""
    layers = {x for op in network.ops if network.has(op, "weighted") or op.subgraphs for x in op.outputs}
    deep, useful = network.computed_from(layers) | layers, set[Tensor | None](network.results | network.choices)
    for op in reversed(network.graph.ops):
        if network.ranks(op) or any(x in deep or (x in useful and x in network.signal) for x in op.outputs):
            useful.update(op.inputs)
    return {x for op in network.graph.ops for x in op.outputs} & network.signal - deep - useful


def unreached(network: Network, calibration: Calibration) -> dict[Graph, Op]:
    """The branches and loop bodies that no sample ran, with the op that would run each."""
    seen = calibration.full_observer.lows
    return {
        part: op
        for op in network.ops
        for part in op.subgraphs
        if any(x.dtype == "f32" and x not in seen for step in part.ops for x in step.outputs)
    }
