"""Orders ops so that few bytes are live at once."""

from collections.abc import Collection, Iterator
from itertools import islice
from typing import NamedTuple

from ...ir import Graph, Op, Tensor

_BEAM, _CHOICES = 24, 8  # orders that are kept at each step, and the waiting ops that each may go on with


class _Order(NamedTuple):
    peak: int
    live: int
    done: int  # a bit for each op
    ready: int  # likewise
    last: int = -1
    before: "_Order | None" = None


def by_peak_memory(graph: Graph, in_place: Collection[Op]) -> list[Op]:
    """Orders the ops for the lowest peak of live bytes, by a beam search.

    Of two orders that have run the same ops, only the one with the lower peak goes on.
    The result of an op that is `in_place` takes no room beside an operand of its size that it is the last to read.
    """
    ops, place = graph.ops, {op: i for i, op in enumerate(graph.ops)}
    operands = [{x for x in op.inputs if x and not x.is_constant} for op in ops]
    readers: dict[Tensor, list[int]] = {}
    for i, tensors in enumerate(operands):
        for x in tensors:
            readers.setdefault(x, []).append(i)
    waits = [sum({1 << place[x.producer] for x in tensors if x.producer}) for tensors in operands]
    kept = set(graph.outputs)
    read_by = {x: sum(1 << i for i in own) for x, own in readers.items()}

    def after(order: _Order, i: int) -> _Order:
        done, live = order.done | 1 << i, order.live + sum(x.nbytes for x in ops[i].outputs)
        spent = [x for x in (*operands[i], *ops[i].outputs) if not read_by.get(x, 0) & ~done and x not in kept]
        size = ops[i].outputs[0].nbytes
        saved = size if ops[i] in in_place and any(x in operands[i] and x.nbytes == size for x in spent) else 0
        woken = {1 << j for x in ops[i].outputs for j in readers.get(x, ()) if not waits[j] & ~done}
        ready = order.ready ^ 1 << i | sum(woken)
        return _Order(max(order.peak, live - saved), live - sum(x.nbytes for x in spent), done, ready, i, order)

    first = sum(1 << i for i, wait in enumerate(waits) if not wait)
    beam = [_Order(0, sum(x.nbytes for x in graph.inputs), 0, first)]
    for _ in ops:
        best: dict[int, _Order] = {}
        trials = (after(order, i) for order in beam for i in islice(_set_bits(order.ready), _CHOICES))
        for trial in sorted(trials, key=lambda order: order[:3]):
            best.setdefault(trial.done, trial)
        beam = list(best.values())[:_BEAM]
    order, backwards = beam[0], []
    while order.before:
        backwards.append(ops[order.last])
        order = order.before
    return backwards[::-1]


def _set_bits(bits: int) -> Iterator[int]:
    while bits:
        yield (lowest := bits & -bits).bit_length() - 1
        bits ^= lowest
