"""What the float network does on samples: the extremes of its tensors, and which samples to keep and hold out."""

import copy
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias

import numpy as np

from ..errors import ModelError
from ..graph import Array, Tensor
from .network import Network

Inputs: TypeAlias = list[Array]
_MOST_KEPT, _MOST_KEPT_BYTES = 64, 2**28
_HELD_OUT_SHARE = 0.25
_FAINT_CONTRAST, _SMALLEST_PICTURE = 0.5, 32
_LARGEST = float(np.finfo(np.float32).max)


class Extremes:
    """Of each float tensor, by channel where the last axis has a fixed size. Samples are streamed through."""

    def __init__(self, network: Network, samples: Iterable[Inputs]) -> None:
        self.network = network
        self.lows: dict[Tensor, Array] = {}
        self.highs: dict[Tensor, Array] = {}
        self.fractional: set[Tensor] = set()  # the others held only whole numbers, as masks do
        self._add(samples)

    def including(self, samples: Iterable[Inputs]) -> "Extremes":
        result = self.divided({})
        result._add(samples)
        return result

    def _add(self, samples: Iterable[Inputs]) -> None:
        for tensor, array in (pair for sample in samples for pair in self.network.run(sample)):
            if tensor.dtype != "f32":
                continue
            by_channel = array.size and tensor.shape and isinstance(tensor.shape[-1], int)
            rows = array.reshape(-1, array.shape[-1] if by_channel else 1)
            self.lows[tensor] = np.minimum(self.lows.get(tensor, 0), _reduced(np.minimum, rows))
            self.highs[tensor] = np.maximum(self.highs.get(tensor, 0), _reduced(np.maximum, rows))
            if tensor not in self.fractional and (np.rint(array) != array).any():
                self.fractional.add(tensor)
            if np.isnan(self.lows[tensor]).any():
                raise ModelError(f"a calibration sample gives NaN in {self.network.name(tensor)}")

    def divided(self, divisors: Mapping[Tensor, Array]) -> "Extremes":
        result = copy.copy(self)
        result.fractional = set(self.fractional)
        result.lows = {tensor: lows / divisors.get(tensor, 1) for tensor, lows in self.lows.items()}
        result.highs = {tensor: highs / divisors.get(tensor, 1) for tensor, highs in self.highs.items()}
        return result

    def span(self, *tensors: Tensor) -> tuple[float, float]:
        low, high = min(self.lows[x].min() for x in tensors), max(self.highs[x].max() for x in tensors)
        return max(float(low), -_LARGEST), min(float(high), _LARGEST)


def _reduced(extreme: np.ufunc, rows: Array) -> Array:
    """numpy is slow along a short last axis, so rows are first laid side by side."""
    if len(rows) % 16 == 0 and len(rows):
        rows = extreme.reduce(rows.reshape(-1, 16 * rows.shape[1])).reshape(16, -1)
    return np.asarray(extreme.reduce(rows, initial=0))


def overflow(samples: Iterable[Inputs], kept: list[Inputs]) -> Iterator[Inputs]:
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


def split(network: Network, samples: list[Inputs]) -> tuple[list[Inputs], list[Inputs]]:
    """The samples to fit on, and those to judge by. With a single sample, it is both.

    Samples often come in near copies, such as crops of one picture. Whole neighbourhoods are held out, so that
    the judge is not flattered by a twin of what was fitted.
    """
    if len(samples) < 2:
        return samples, samples
    wanted = max(round(len(samples) * _HELD_OUT_SHARE), 1)
    features = np.nan_to_num([_features(network, sample) for sample in samples])
    features -= features.mean(0)
    features /= np.linalg.norm(features, axis=1, keepdims=True) + 1e-30
    likeness = features @ features.T
    anchors = [0, int(np.argmin(likeness[0]))]
    held_out: dict[int, None] = {}
    for neighbours in zip(*(np.argsort(-likeness[anchor], kind="stable") for anchor in anchors), strict=True):
        held_out |= dict.fromkeys(map(int, neighbours))
    chosen = list(held_out)[:wanted]
    return [x for i, x in enumerate(samples) if i not in chosen], [samples[i] for i in chosen]


def _features(network: Network, sample: Inputs) -> Array:
    """How the network sees a sample: the mean of each channel that goes into its last few layers."""
    layers = [op for op in network.graph.ops if network.is_weighted(op)]
    wanted = {network.operand(op, "x") for op in layers[-3:]}
    means = [x.reshape(-1, x.shape[-1]).mean(0) for t, x in network.run(sample) if t in wanted and x.size]
    return np.concatenate(means, dtype=np.float64) if means else np.zeros(1)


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


def spread(samples: list[Inputs], most: int) -> list[Inputs]:
    """At most `most` of the samples, drawn without regard to their order."""
    return [samples[i] for i in sorted(np.random.default_rng(0).permutation(len(samples))[:most])]
