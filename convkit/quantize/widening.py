"""Finds the fewest parts of a network to widen, so that it keeps a given fidelity."""

import math
from collections.abc import Callable, Mapping
from typing import TypeVar

from ..graph import Op
from .calibration import Inputs
from .fidelity import Noise, real_tokens
from .network import Change, Network
from .scoring import Scoring
from .sharing import Group

Part = TypeVar("Part")
_FEWEST_SUSPECTS = 16
_PRODUCTS_PER_ELEMENT = 8  # what a 16-bit layer multiplies while another 16-bit op gives one element
_OVERHEAD = 0.02  # of widening all; for the conversions, and for one more layer that an NPU may not take


def harm(
    network: Network, changes: Mapping[Part, Change], scoring: Scoring, samples: list[Inputs]
) -> dict[Part, float]:
    """The SQNR of the worst output with each part alone quantized, lowest first.

    After each sample, only the worse half of the parts is tried further.
    """
    noises, suspects, scored = {part: Noise() for part in changes}, list(changes), scoring.tensors
    for sample in samples:
        values, tokens = dict(network.run(sample)), real_tokens(network, sample)
        for part in suspects:
            rounding, stand_ins = changes[part]
            reached = network.downstream([*rounding, *(x for op in stand_ins for x in op.outputs)])
            ops = sorted({*stand_ins, *reached}, key=network.position.__getitem__)
            for tensor, array in network.stream(values, ops, {**rounding, **network.following(values)}, stand_ins):
                if tensor in scored:
                    noises[part].add(tensor, array, values[tensor], tokens)
        suspects = sorted(suspects, key=lambda part: noises[part].worst())[: max(len(suspects) // 2, _FEWEST_SUSPECTS)]
    return dict(sorted(((part, noise.worst()) for part, noise in noises.items()), key=lambda entry: entry[1]))


def by_worth(network: Network, harms: Mapping[Group, float], sample: Inputs) -> list[Group]:
    """Orders groups by the error that widening takes away, for the work that it moves to slower kernels."""
    sizes = {tensor: array.size for tensor, array in network.run(sample)}

    def work(op: Op) -> float:
        filter = network.operand(op, "filter") if network.is_weighted(op) else None
        depth = int(filter.count) // int(filter.shape[network.axis(op, "out")]) if filter else 0
        return sum(sizes[x] for x in op.outputs) * (1 + depth / _PRODUCTS_PER_ELEMENT)

    def cost(group: Group) -> float:
        ops = (op for x in group.members for op in (x.producer, *network.readers.get(x, ())) if op)
        return 10 * math.log10(sum(map(work, dict.fromkeys(ops))) + overhead)

    overhead = _OVERHEAD * sum(map(work, network.graph.ops)) + 1
    return sorted(harms, key=lambda group: harms[group] + cost(group))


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
