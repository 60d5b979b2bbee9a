"""Rounds a layer's weights so that its results change least: ridge regression, then GPTQ."""

import math
from typing import NamedTuple

import numpy as np

from ...ir import Array

_BLOCK = 32
_DAMPING = 0.01
_CAUTION = 0.3  # how strongly refitted weights are drawn to the trained ones


class Moments(NamedTuple):
    """Statistics of the vectors that a filter is multiplied with in the quantized network, for each group."""

    second: Array  # [groups, depth, depth]
    mean: Array  # [groups, depth]
    drift: Array  # [groups, depth, outputs]: their products with what the float network's results are ahead by
    mean_drift: Array  # [groups, outputs]
    rows: int

    @classmethod
    def of(cls, vectors: Array, lag: Array, weights: Array) -> "Moments":
        """`vectors` is [groups, rows, depth], and `lag` is how far the float network's are ahead."""
        rows, columns, drift = vectors.shape[1], vectors.swapaxes(1, 2), lag @ weights.swapaxes(1, 2)
        evenly = np.full(rows, 1 / rows, np.float32)  # BLAS takes a mean over rows several times faster than numpy
        return cls(columns @ vectors / rows, evenly @ vectors, columns @ drift / rows, evenly @ drift, rows)


def ridge_refit(weights: Array, moments: Moments) -> Array:
    """The weights that best make up for the errors of the layers before, by ridge regression."""
    mean = moments.mean[..., None]
    spread = moments.second - mean * mean.swapaxes(1, 2)
    drift = moments.drift - mean * moments.mean_drift[:, None]
    damped = _damped(spread, _CAUTION, moments.rows)
    return weights + np.linalg.solve(damped, drift).swapaxes(1, 2)


class Gptq:
    """Rounds one input at a time, strongest first, and lets the others make up for its error."""

    def __init__(self, second: Array, rows: float = math.inf) -> None:
        """`second` is [groups, depth, depth], from that many rows."""
        self._order = order = np.argsort(np.einsum("gii->gi", second), kind="stable")
        self._group, self._places = np.arange(len(order))[:, None], np.argsort(order)
        ordered = np.stack([whole.take(own, 0).take(own, 1) for whole, own in zip(second, order, strict=True)])
        factor = np.linalg.cholesky(_damped(ordered, _DAMPING, rows))
        pivots = np.einsum("gii->gi", factor)
        self._shares = (factor / pivots[:, None]).swapaxes(1, 2)
        # What a squared error in each input still costs, once the others have made up for it.
        self.importance: Array = np.square(pivots)[self._group, self._places]

    def round(self, weights: Array, scale: Array, codes: tuple[int, int]) -> Array:
        """`weights` is [groups, outputs, depth]. `scale` broadcasts against it, and `codes` are the least and most."""
        shares, least, most = self._shares, np.float32(codes[0]), np.float32(codes[1])
        # Both become [groups, depth, outputs].
        weights, scale = (x.swapaxes(1, 2)[self._group, self._order] for x in np.broadcast_arrays(weights, scale))
        values, errors = np.empty(weights.shape, np.int8), np.empty(weights.shape, weights.dtype)
        for stop in range(weights.shape[1], 0, -_BLOCK):
            start = max(stop - _BLOCK, 0)
            wanted = weights[:, start:stop] + shares[:, start:stop, stop:] @ errors[:, stop:]
            near = np.ascontiguousarray(shares[:, start:stop, start:stop])
            for i in reversed(range(start, stop)):
                steps, own = wanted[:, i - start], scale[:, i]
                steps += (near[:, i - start, None, i + 1 - start :] @ errors[:, i + 1 : stop])[:, 0]
                steps /= own
                np.minimum(np.maximum(np.rint(steps, out=steps), least, out=steps), most, out=steps)
                np.subtract(weights[:, i], steps * own, out=errors[:, i])
            values[:, start:stop] = wanted
        return values[self._group, self._places].swapaxes(1, 2)


def _damped(second: Array, share: float, rows: float) -> Array:
    """Changes `second` in place. The fewer rows there were for each input, the less it is trusted."""
    diagonal = np.einsum("gii->gi", second)
    diagonal += share * (1 + 10 * second.shape[-1] / rows) * np.abs(diagonal).mean(-1, keepdims=True) + 1e-12
    return second
