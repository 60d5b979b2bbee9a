"""Finds the fewest parts of a network to widen, so that it keeps a given fidelity."""

from collections.abc import Callable, Mapping
from typing import TypeVar

from .calibration import Inputs
from .fidelity import Noise, real_tokens
from .network import Change, Network
from .scoring import Scoring

Part = TypeVar("Part")


def harm(
    network: Network, changes: Mapping[Part, Change], scoring: Scoring, samples: list[Inputs]
) -> dict[Part, float]:
    """The SQNR of the worst output with each part alone quantized, lowest first."""
    noises, scored = {part: Noise() for part in changes}, scoring.tensors
    for sample in samples:
        values, tokens = dict(network.run(sample)), real_tokens(network, sample)
        for part, (rounding, stand_ins) in changes.items():
            reached = network.downstream([*rounding, *(x for op in stand_ins for x in op.outputs)])
            ops = sorted({*stand_ins, *reached}, key=network.position.__getitem__)
            run = network.stream(values, ops, {**rounding, **network.following(values)}, stand_ins)
            for tensor, array in {x: array for x, array in run if x in scored}.items():
                noises[part].add(tensor, array, values[tensor], tokens)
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
