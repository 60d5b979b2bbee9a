"""The min/max observer: the range that each tensor took, and how far unseen inputs may go beyond it."""

import heapq
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from ...errors import ModelError
from ...ir import INTEGER_LIMITS, Array, Range, Tensor
from ..network import Network

Sources: TypeAlias = dict[Tensor, tuple[Tensor, Array | int]]  # each is that tensor, divided channel by channel
HEADROOM = {"i8": 1, "i16": 2}  # 16 bits can spare one for what the samples did not reach
MASK_MAGNITUDE = 4096  # a value beyond this may be a mask's, which only has to be large
_MOST_CHANNELS = 2**14  # a longer last axis is a signal or a flat image, and each sample would leave a copy of it
_LARGEST = float(np.finfo(np.float32).max)
_FEWEST_PEAKS, _PEAKS = 3, 9
_CLIPPING_WEIGHT = 8  # so few peaks tell the decay roughly, and a clipped result is worse than a noisy one


class _Tails(NamedTuple):
    """The largest magnitudes below and above zero that single samples gave one tensor."""

    below: list[float]
    above: list[float]
    elements: int  # of all samples
    samples: int = 1

    def merged(self, other: "_Tails") -> "_Tails":
        below, above = (heapq.nlargest(_PEAKS, a + b) for a, b in zip(self[:2], other[:2], strict=True))
        return _Tails(below, above, self.elements + other.elements, self.samples + other.samples)

    def factors(self, dtype: str) -> list[float]:
        """How far to extend each end: along an exponential tail, until clipping costs less than rounding.

        So a tensor whose many values have shown its tail gets no more room. Nor does a limit that two samples reached.
        """
        low, high = INTEGER_LIMITS[dtype]
        factors, width = [], self.below[0] + self.above[0]
        count = max(self.samples // 3, _FEWEST_PEAKS)  # the others are no tail
        for peaks in (self.below[:count], self.above[:count]):
            decay = sum(peaks[:-1]) / (len(peaks) - 1) - peaks[-1] if len(peaks) > 1 and peaks[0] > peaks[1] else 0
            gain = _CLIPPING_WEIGHT * 12 * (high - low) ** 2 * decay / (self.elements * width) if decay > 0 else 0
            factors.append(max(1 + decay * math.log(gain) / peaks[0] if gain > 1 else 1, HEADROOM[dtype]))
        return factors


@dataclass
class MinMaxObserver:
    """The least and largest value of each float tensor, by channel where the last axis has a fixed size."""

    lows: dict[Tensor, Array] = field(default_factory=dict)
    highs: dict[Tensor, Array] = field(default_factory=dict)
    fractional: set[Tensor] = field(default_factory=set)  # the others held only whole numbers, as masks do
    tails: dict[Tensor, _Tails] = field(default_factory=dict)

    @classmethod
    def of(cls, network: Network, samples: Iterable[Sequence[Array]]) -> "MinMaxObserver":
        def of_one(sample: Sequence[Array]) -> MinMaxObserver:
            network.observe(sample, partial((own := cls()).add, network))
            return own

        return cls().merged(map(of_one, samples))

    def add(self, network: Network, tensor: Tensor, array: Array) -> None:
        """Observes one value of a tensor. All that is added to one observer counts as one sample."""
        if tensor.dtype != "f32":
            return
        by_channel = (
            array.size and tensor.shape and isinstance(tensor.shape[-1], int) and array.shape[-1] <= _MOST_CHANNELS
        )
        rows = array.reshape(-1, array.shape[-1] if by_channel else 1)
        self._reach(tensor, _reduced(np.minimum, rows), highs := _reduced(np.maximum, rows))
        if np.isnan(highs).any():
            raise ModelError(f"a calibration sample gives NaN in {network.name(tensor)}")
        if tensor not in self.fractional and any((np.rint(x) != x).any() for x in (highs, array)):
            self.fractional.add(tensor)
        (low, high), before = self.min_max(tensor), self.tails[tensor].elements if tensor in self.tails else 0
        self.tails[tensor] = _Tails([-low], [high], before + array.size)

    def _reach(self, tensor: Tensor, lows: Array, highs: Array) -> None:
        self.lows[tensor] = np.minimum(self.lows.get(tensor, 0), lows)
        self.highs[tensor] = np.maximum(self.highs.get(tensor, 0), highs)

    def merged(self, others: Iterable["MinMaxObserver"]) -> "MinMaxObserver":
        result = MinMaxObserver(dict(self.lows), dict(self.highs), set(self.fractional), dict(self.tails))
        for other in others:
            result.fractional |= other.fractional
            for tensor, tails in other.tails.items():
                result._reach(tensor, other.lows[tensor], other.highs[tensor])
                result.tails[tensor] = tails.merged(result.tails[tensor]) if tensor in result.tails else tails
        return result

    def transferred(self, sources: Sources) -> "MinMaxObserver":
        """The same observations for the tensors of another network."""
        known = [(new, old, divisors) for new, (old, divisors) in sources.items() if old in self.lows]
        lows, highs = ({new: ends[old] / by for new, old, by in known} for ends in (self.lows, self.highs))
        fractional = {new for new, old, by in known if old in self.fractional or np.ndim(by)}
        return MinMaxObserver(lows, highs, fractional, {new: self.tails[old] for new, old, _ in known})

    def min_max(self, *tensors: Tensor) -> Range:
        low, high = min(self.lows[x].min() for x in tensors), max(self.highs[x].max() for x in tensors)
        return max(float(low), -_LARGEST), min(float(high), _LARGEST)

    def hard_limits(self, tensor: Tensor) -> Range:
        """The ends that several samples stopped at. The others are infinite."""
        low, high = self.min_max(tensor)
        is_low, is_high = (len(peaks) > 1 and peaks[0] == peaks[1] for peaks in self.tails[tensor][:2])
        return low if is_low else -math.inf, high if is_high else math.inf

    def padded_range(self, tensors: Iterable[Tensor], dtype: str) -> Range:
        """The observed range, with the room that this type had best leave for unseen inputs."""
        lows, highs = zip(*(np.multiply(self.min_max(x), self.tails[x].factors(dtype)) for x in tensors), strict=True)
        return max(float(min(lows)), -_LARGEST), min(float(max(highs)), _LARGEST)


def _reduced(extreme: np.ufunc, rows: Array) -> Array:
    """numpy is slow along a short last axis, so rows are first laid side by side."""
    if len(rows) % 16 == 0 and len(rows):
        rows = extreme.reduce(rows.reshape(-1, 16 * rows.shape[1])).reshape(16, -1)
    return np.asarray(extreme.reduce(rows, initial=0))
