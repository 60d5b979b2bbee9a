"""Rounds a layer's weights so that its results change least: ridge regression, then GPTQ."""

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


def gptq_round(steps: Array, bits: int, moments: Moments) -> Array:
    """Rounds one input at a time, strongest first, and lets the others make up for its error (as in GPTQ)."""
    depth, most = steps.shape[-1], 2 ** (bits - 1) - 1
    order = np.argsort(np.einsum("gii->gi", moments.second), kind="stable")
    group = np.arange(len(order))[:, None]
    second = np.stack([whole.take(own, 0).take(own, 1) for whole, own in zip(moments.second, order, strict=True)])
    factor = np.linalg.cholesky(_damped(second, _DAMPING, moments.rows))
    shares = np.ascontiguousarray(factor.swapaxes(1, 2)) / np.einsum("gii->gi", factor)[..., None]
    steps = steps.swapaxes(1, 2)[group, order]  # [groups, depth, outputs]
    values, errors = np.empty_like(steps), np.zeros_like(steps)
    for stop in range(depth, 0, -_BLOCK):
        start = max(stop - _BLOCK, 0)
        wanted = steps[:, start:stop] + shares[:, start:stop, stop:] @ errors[:, stop:]
        for i in reversed(range(start, stop)):
            owed = shares[:, i, None, i + 1 : stop] @ errors[:, i + 1 : stop]
            values[:, i] = np.rint(wanted[:, i - start] + owed[:, 0]).clip(-most, most)
            errors[:, i] = steps[:, i] - values[:, i]
    return values[group, np.argsort(order)].swapaxes(1, 2)


def _damped(second: Array, share: float, rows: int) -> Array:
    """Changes `second` in place. The fewer rows there were for each input, the less it is trusted."""
    diagonal = np.einsum("gii->gi", second)
    diagonal += share * (1 + 10 * second.shape[-1] / rows) * np.abs(diagonal).mean(-1, keepdims=True) + 1e-12
    return second
