"""Finds the fewest parts of a network to widen, so that it keeps a given fidelity."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from ..graph import Op, Tensor
from .calibration import Inputs
from .fidelity import Noise, real_tokens
from .network import Network, Rounding

Part = TypeVar("Part")


class Change(NamedTuple):
    """What quantizing one part does to the float network."""

    rounding: Rounding
    stand_ins: Mapping[Op, Op]


def harm(
    network: Network, changes: Mapping[Part, Change], scored: Sequence[Tensor], samples: list[Inputs]
) -> dict[Part, float]:
    """The SQNR of the worst output with each part alone quantized, lowest first."""
    noises = {part: Noise() for part in changes}
    for sample in samples:
        values = dict(network.stream(network.feed(sample)))
        for part, change in changes.items():
            starts = [*change.rounding, *(x for op in change.stand_ins for x in op.outputs)]
            ops = sorted(
                {*change.stand_ins, *network.downstream(starts, lambda op, depth: 0)}, key=network.position.__getitem__
            )
            results = {x: array for x, array in network.stream(values, ops, *change) if x in scored}
            for tensor, array in results.items():
                noises[part].add(tensor, array, values[tensor], real_tokens(network, sample))
    return dict(sorted(((part, noise.worst()) for part, noise in noises.items()), key=lambda entry: entry[1]))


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
