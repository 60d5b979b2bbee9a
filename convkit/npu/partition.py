"""Cuts a graph into runs of ops for the device and for the CPU."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from ..ir import Graph, Op, Tensor


class Part(NamedTuple):
    is_npu: bool
    ops: list[Op]


def partition(graph: Graph, on_cpu: Collection[Op]) -> list[Part]:
    """Splits the ops into the fewest device partitions.

    The CPU and the device take turns, the CPU first, and each does all that it can by then.
    No order has fewer turns of the device, and since an op only waits for earlier turns there is no cycle.
    """
    turn_of: dict[Op, int] = {}
    for op in graph.ops:
        earliest = max((turn_of[x.producer] for x in op.inputs if x and x.producer), default=0)
        turn_of[op] = earliest + (earliest % 2 == (op in on_cpu))
    parts = {turn: Part(turn % 2 == 1, []) for turn in sorted(set(turn_of.values()))}
    for op, turn in turn_of.items():
        parts[turn].ops.append(op)
    return list(parts.values())


def fused_groups(ops: list[Op], uses: Mapping[Tensor | None, int], is_fused: Callable[[Op], object]) -> list[list[Op]]:
    """The ops of a partition in running order, in the groups that the hardware runs as one operation.

    A fused op joins the op that writes its first operand, if nothing else reads what that writes.
    """
    groups: dict[Op | None, list[Op]] = {}  # by their last op
    for op in ops:
        before = op.inputs[0].producer if op.inputs and op.inputs[0] else None
        joins = before and before in groups and sum(uses[x] for x in before.outputs) == 1 and is_fused(op)
        groups[op] = [*groups.pop(before), op] if joins else [op]
    return list(groups.values())
