"""Finds the fewest parts of a network to widen, so that it keeps a given fidelity."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from ..fidelity import worst
from ..ir import Op
from .calibration import Inputs
from .judge import Errors, Judge
from .network import Change, Network
from .sharing import Group

Part = TypeVar("Part")
_FEWEST_SUSPECTS = 16
_MOST_BLOCKS, _MOST_SINGLES = 64, 96
_PRODUCTS_PER_ELEMENT = 8  # what a 16-bit layer multiplies while another 16-bit op gives one element
_LARGE_TABLE = 2**16  # elements; such a one is widened last, since that doubles its share of the file
_OVERHEAD = 0.02  # of widening all; for the conversions, and for one more layer that an NPU may not take


def harm(judge: Judge, changes: Mapping[Part, Change], samples: list[Inputs]) -> dict[Part, float]:
    """The SQNR of the worst output with each part alone quantized, lowest first.

    Each trial runs the rest of the network, so their number is bounded: many parts are tried in blocks of neighbours,
    and only those of the worst blocks one by one. The others share their block's noise evenly.
    """
    parts, harms = list(changes), dict[Part, float]()
    if len(parts) > _MOST_BLOCKS + _MOST_SINGLES:
        size = -(-len(parts) // _MOST_BLOCKS)
        blocks = [parts[start : start + size] for start in range(0, len(parts), size)]
        figures = _tried(judge, [Change.of_all([changes[x] for x in block]) for block in blocks], samples)
        harms = {
            x: own + 10 * math.log10(len(block)) for block, own in zip(blocks, figures, strict=True) for x in block
        }
        parts = sorted(harms, key=harms.__getitem__)[:_MOST_SINGLES]
    harms |= zip(parts, _tried(judge, [changes[x] for x in parts], samples), strict=True)
    return dict(sorted(harms.items(), key=lambda entry: entry[1]))


def _tried(judge: Judge, changes: Sequence[Change], samples: list[Inputs]) -> list[float]:
    """After each sample, only the worse half of the changes is tried further."""
    network, errors, suspects = judge.network, [Errors() for _ in changes], list(range(len(changes)))
    figures = [math.inf] * len(changes)
    for sample in samples:
        values, exact = dict(network.run(sample)), network.history(sample, set(judge.signals))
        for i in suspects:
            followed = changes[i]._replace(rounding={**changes[i].rounding, **network.following(exact)})
            judge.add(errors[i], sample, exact, network.stream(values, network.affected(changes[i]), followed))
            figures[i] = worst(judge.decibels(errors[i]))
        untried = [i for i in suspects if figures[i] == math.inf]  # it may lie in a branch that another sample takes
        kept = sorted(suspects, key=figures.__getitem__)[: max((len(suspects) - len(untried)) // 2, _FEWEST_SUSPECTS)]
        suspects = list(dict.fromkeys(kept + untried))
    return figures


def by_worth(network: Network, harms: Mapping[Group, float], sample: Inputs) -> list[Group]:
    """Orders groups by the error that widening takes away, for the work that it moves to slower kernels."""
    sizes = {tensor: array.size for tensor, array in network.run(sample)}

    def work(op: Op) -> float:
        filter = network.operand(op, "filter") if network.is_weighted(op) else None
        depth = int(filter.count) // int(filter.shape[network.axis(op, "out")]) if filter else 0
        return sum(sizes.get(x, 0) for x in op.outputs) * (1 + depth / _PRODUCTS_PER_ELEMENT)

    def cost(group: Group) -> float:
        ops = (op for x in group.members for op in (x.producer, *network.readers.get(x, ())) if op)
        return 10 * math.log10(sum(map(work, dict.fromkeys(ops))) + overhead)

    overhead = _OVERHEAD * sum(map(work, network.ops)) + 1
    tables = {group: sum(int(x.count) for x in group.constants) >= _LARGE_TABLE for group in harms}
    return sorted(harms, key=lambda group: (tables[group], harms[group] + cost(group)))


def fewest(is_enough: Callable[[int], bool], most: int) -> int | None:
    """The least count from 1 to `most` that is enough. A few usually are, so the search starts low."""
    low, high = 0, 1
    while not is_enough(min(high, most)):
        if high >= most:
            return None
        low, high = high, 2 * high
    high = min(high, most)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if is_enough(middle) else (middle, high)
    return high
