"""What the float network does on samples: the extremes of its tensors, and which samples to keep and hold out."""

import itertools
import operator
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from ..errors import ModelError
from ..graph import Array, Tensor
from .network import Network

Inputs: TypeAlias = list[Array]
Sources: TypeAlias = dict[Tensor, tuple[Tensor, Array | int]]  # each is that tensor, divided channel by channel
_MOST_KEPT, _MOST_KEPT_BYTES = 64, 2**28
_MOST_CHANNELS = 2**14  # a longer last axis is a signal or a flat image, and each sample would leave a copy of it
_HELD_OUT_SHARE = 0.25
_FAINT_CONTRAST, _SMALLEST_PICTURE = 0.5, 32
_LARGEST = float(np.finfo(np.float32).max)


@dataclass
class Extremes:
    """Of each float tensor, by channel where the last axis has a fixed size."""

    lows: dict[Tensor, Array] = field(default_factory=dict)
    highs: dict[Tensor, Array] = field(default_factory=dict)
    fractional: set[Tensor] = field(default_factory=set)  # the others held only whole numbers, as masks do

    @classmethod
    def of(cls, network: Network, samples: Iterable[Inputs]) -> "Extremes":
        result = cls()
        for tensor, array in itertools.chain.from_iterable(map(network.run, samples)):
            result.add(network, tensor, array)
        return result

    def add(self, network: Network, tensor: Tensor, array: Array) -> None:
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

    def _reach(self, tensor: Tensor, lows: Array, highs: Array) -> None:
        self.lows[tensor] = np.minimum(self.lows.get(tensor, 0), lows)
        self.highs[tensor] = np.maximum(self.highs.get(tensor, 0), highs)

    def joined(self, others: Iterable["Extremes"]) -> "Extremes":
        result = Extremes(dict(self.lows), dict(self.highs), set(self.fractional))
        for other in others:
            result.fractional |= other.fractional
            for tensor, lows in other.lows.items():
                result._reach(tensor, lows, other.highs[tensor])
        return result

    def carried_over(self, sources: Sources) -> "Extremes":
        """For the tensors of another network."""
        known = [(new, old, divisors) for new, (old, divisors) in sources.items() if old in self.lows]
        lows, highs = ({new: ends[old] / by for new, old, by in known} for ends in (self.lows, self.highs))
        return Extremes(lows, highs, {new for new, old, by in known if old in self.fractional or np.ndim(by)})

    def span(self, *tensors: Tensor) -> tuple[float, float]:
        low, high = min(self.lows[x].min() for x in tensors), max(self.highs[x].max() for x in tensors)
        return max(float(low), -_LARGEST), min(float(high), _LARGEST)


class Calibration(NamedTuple):
    """A single sample is both fitted on and held out."""

    fitting: list[Inputs]
    held_out: list[Inputs]
    extremes: Extremes  # of all but the held-out samples
    all_extremes: Extremes

    def carried_over(self, sources: Sources) -> "Calibration":
        return self._replace(
            extremes=self.extremes.carried_over(sources), all_extremes=self.all_extremes.carried_over(sources)
        )


def calibrate(network: Network, samples: Iterable[Inputs]) -> Calibration:
    """Runs each sample once."""
    kept = list[Inputs]()
    passed = Extremes.of(network, _overflow(samples, kept))
    own, features = zip(*(_survey(network, sample) for sample in kept), strict=True)
    held_out = _neighbourhoods(np.nan_to_num(features))
    fitting = [i for i in range(len(kept)) if i not in held_out] or held_out
    extremes = passed.joined(own[i] for i in fitting)
    everything = extremes.joined(own[i] for i in held_out)
    return Calibration([kept[i] for i in fitting], [kept[i] for i in held_out], extremes, everything)


def _reduced(extreme: np.ufunc, rows: Array) -> Array:
    """numpy is slow along a short last axis, so rows are first laid side by side."""
    if len(rows) % 16 == 0 and len(rows):
        rows = extreme.reduce(rows.reshape(-1, 16 * rows.shape[1])).reshape(16, -1)
    return np.asarray(extreme.reduce(rows, initial=0))


def kept_of(samples: Iterable[Inputs]) -> list[Inputs]:
    kept = list[Inputs]()
    deque(_overflow(samples, kept), 0)
    return kept


def _overflow(samples: Iterable[Inputs], kept: list[Inputs]) -> Iterator[Inputs]:
    """Leaves a bounded, even draw of the samples in `kept`, and hands all others on."""
    random = np.random.default_rng(0)
    for number, sample in enumerate(samples, 1):
        if any(array.dtype.kind == "f" and not (array < np.inf).all() for array in sample):  # a mask may hold -inf
            raise ModelError(f"calibration sample {number} holds NaN or an infinite value")
        if len(kept) < min(_MOST_KEPT, max(_MOST_KEPT_BYTES // max(sum(array.nbytes for array in sample), 1), 4)):
            kept.append(sample)
        elif (place := random.integers(number)) < len(kept):
            yield kept[place]
            kept[place] = sample
        else:
            yield sample


def _survey(network: Network, sample: Inputs) -> tuple[Extremes, Array]:
    """Also how the network sees the sample: the mean of each channel that goes into its last few layers."""
    layers = [op for op in network.graph.ops if network.is_weighted(op)]
    wanted, extremes, means = {network.operand(op, "x") for op in layers[-3:]}, Extremes(), []
    for tensor, array in network.run(sample):
        extremes.add(network, tensor, array)
        if tensor in wanted and array.size:
            means.append(array.reshape(-1, array.shape[-1]).mean(0))
    return extremes, np.concatenate(means, dtype=np.float64) if means else np.zeros(1)


def _neighbourhoods(features: Array) -> list[int]:
    """Which samples to hold out.

    Samples often come in near copies, such as crops of one picture. Whole neighbourhoods are held out, so that
    the judge is not flattered by a twin of what was fitted.
    """
    features = features - features.mean(0)
    features /= np.linalg.norm(features, axis=1, keepdims=True) + 1e-30
    likeness = features @ features.T
    nearest = np.argsort(-likeness[[0, np.argmin(likeness[0])]], kind="stable")
    return list(dict.fromkeys(nearest.T.ravel().tolist()))[: max(round(len(features) * _HELD_OUT_SHARE), 1)]


def with_faint_copies(samples: list[Inputs]) -> list[Inputs]:
    """Adds a low-contrast copy of every third picture.

    Rounding noise is as large in a dim or foggy picture as in a vivid one, so that is where 8 bits give way first,
    and a few dozen samples seldom hold one.
    """

    def faint(array: Array) -> Array:
        is_picture = array.dtype.kind == "f" and array.ndim == 4 and sorted(array.shape[1:])[1] >= _SMALLEST_PICTURE
        axes = (2, 3) if array.shape[1:2] == (3,) else (1, 2) if array.shape[-1:] == (3,) else None
        if not is_picture or axes is None:
            return array
        mean = array.mean(axes, keepdims=True)
        return np.asarray(mean + _FAINT_CONTRAST * (array - mean), array.dtype)

    copies = [(sample, list(map(faint, sample))) for sample in samples[2::3]]
    return samples + [copy for sample, copy in copies if any(map(operator.is_not, sample, copy))]


def shuffled(samples: list[Inputs]) -> list[Inputs]:
    """So that the first few are a fair draw."""
    return [samples[i] for i in np.random.default_rng(0).permutation(len(samples))]
