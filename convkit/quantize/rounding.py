"""Rounds a layer's weights so that its results, and not the weights themselves, change least."""

from typing import NamedTuple

import numpy as np

from ..graph import Array

_BLOCK = 64
_DAMPING = 0.01
_SMALLEST_SCALE = 1e-9


class Moments(NamedTuple):
    """Of the vectors that a filter is multiplied with, in the quantized network. The first axis is the group."""

    second: Array  # [groups, depth, depth]
    mean: Array  # [groups, depth]
    drift: Array  # [groups, depth, outputs]: their products with what the float network's results are ahead by
    mean_drift: Array  # [groups, outputs]
    rows: int


def scales(weights: Array, bits: int) -> Array:
    """One for each row along the last axis. Few steps are better spent on the bulk than on the largest weight."""
    most = 2 ** (bits - 1) - 1
    full = np.maximum(np.abs(weights).max(-1, keepdims=True, initial=0) / most, _SMALLEST_SCALE).astype(np.float32)
    if bits >= 8:
        return np.asarray(full)
    candidates = np.stack([full * np.float32(share) for share in (1, 0.9, 0.8, 0.7, 0.6, 0.5)])
    errors = [np.square(nearest(weights, s, bits) * s - weights).sum(-1, keepdims=True) for s in candidates]
    return np.asarray(np.take_along_axis(candidates, np.argmin(errors, 0)[None], 0)[0])


def nearest(weights: Array, scale: Array, bits: int) -> Array:
    most = 2 ** (bits - 1) - 1
    return np.rint(weights / scale).clip(-most, most)


def refitted(weights: Array, moments: Moments, caution: float) -> Array:
    """The weights that best make up for the errors of the layers before, by ridge regression."""
    mean = moments.mean[..., None]
    spread = moments.second - mean * mean.swapaxes(1, 2)
    drift = moments.drift - mean * moments.mean_drift[:, None]
    damped = _damped(spread, caution * (1 + 10 * spread.shape[-1] / moments.rows))
    return weights + np.linalg.solve(damped, drift).swapaxes(1, 2)


def compensating(weights: Array, scale: Array, bits: int, moments: Moments) -> Array:
    """Rounds one input at a time, strongest first, and lets the others make up for its error (as in GPTQ)."""
    depth = weights.shape[-1]
    order = np.argsort(np.einsum("gii->i", moments.second), kind="stable")
    second = _damped(moments.second[:, order][:, :, order], _DAMPING * (1 + 10 * depth / moments.rows))
    factor = np.linalg.cholesky(second)
    factor /= np.einsum("gii->gi", factor)[:, None].copy()
    steps = np.ascontiguousarray((weights / scale)[..., order].swapaxes(1, 2))  # [groups, depth, outputs]
    codes, errors = np.empty_like(steps), np.zeros_like(steps)
    for stop in range(depth, 0, -_BLOCK):
        start = max(stop - _BLOCK, 0)
        wanted = steps[:, start:stop] + factor[:, stop:, start:stop].swapaxes(1, 2) @ errors[:, stop:]
        for i in reversed(range(start, stop)):
            owed = factor[:, None, i + 1 : stop, i] @ errors[:, i + 1 : stop]
            codes[:, i] = nearest(wanted[:, i - start] + owed[:, 0], np.ones(1, np.float32), bits)
            errors[:, i] = steps[:, i] - codes[:, i]
    return codes[:, np.argsort(order)].swapaxes(1, 2)


def _damped(second: Array, share: float) -> Array:
    diagonal = np.einsum("gii->gi", second)
    damped = second.copy()
    np.einsum("gii->gi", damped)[...] += share * np.abs(diagonal).mean(-1, keepdims=True) + 1e-12
    return damped
