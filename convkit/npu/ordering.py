"""Orders ops so that few bytes are live at once."""

from collections.abc import Collection
from typing import NamedTuple

from ..graph import Graph, Op, Tensor

_BEAM, _CHOICES = 24, 8  # orders that are kept at each step, and the waiting ops that each may go on with


class _Order(NamedTuple):
    peak: int
    live: int
    done: int  # a bit for each op
    ready: tuple[int, ...]
    steps: tuple[int, ...]


def by_peak_memory(graph: Graph, in_place: Collection[Op]) -> list[Op]:
    """A beam search. Of two orders that have run the same ops, only the one with the lower peak goes on.

    The result of an op that is `in_place` takes no room beside an operand of its size that it is the last to read.
    """
    ops, place = graph.ops, {op: i for i, op in enumerate(graph.ops)}
    operands = [{x for x in op.inputs if x and not x.is_constant} for op in ops]
    readers: dict[Tensor, list[int]] = {}
    for i, tensors in enumerate(operands):
        for x in tensors:
            readers.setdefault(x, []).append(i)
    waits = [sum({1 << place[x.producer] for x in tensors if x.producer}) for tensors in operands]
    read_by = {x: sum(1 << i for i in own) for x, own in readers.items()}

    def after(order: _Order, i: int) -> _Order:
        done, live = order.done | 1 << i, order.live + sum(x.nbytes for x in ops[i].outputs)
        spent = [x for x in (*operands[i], *ops[i].outputs) if not read_by.get(x, 0) & ~done and x not in graph.outputs]
        size = ops[i].outputs[0].nbytes
        saved = size * (ops[i] in in_place and any(x in operands[i] and x.nbytes == size for x in spent))
        woken = {j for x in ops[i].outputs for j in readers.get(x, ()) if not waits[j] & ~done}
        ready = tuple(sorted({*order.ready, *woken} - {i}))
        return _Order(
            max(order.peak, live - saved), live - sum(x.nbytes for x in spent), done, ready, (*order.steps, i)
        )

    first = tuple(i for i, wait in enumerate(waits) if not wait)
    beam = [_Order(0, sum(x.nbytes for x in graph.inputs), 0, first, ())]
    for _ in ops:
        trials = sorted((after(order, i) for order in beam for i in order.ready[:_CHOICES]), reverse=True)
        beam = sorted({order.done: order for order in trials}.values())[:_BEAM]
    return [ops[i] for i in beam[0].steps]
