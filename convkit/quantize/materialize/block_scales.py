"""Searches the scale of each block of 4-bit weights."""

import numpy as np

from ...execute.registry import CACHED_ELEMENTS
from ...ir import Array
from ...ir.quantization import BLOCK_SCALE_LIMITS, as_block_scales

BLOCK = 32  # the smallest that XNNPACK takes
CODES = -8, 7
# Of the scale that just reaches a block's ends. With so few weights, a larger one often fits them better too.
_SHARES = np.array([0.82, 0.86, 0.9, 0.93, 0.96, 0.99, 1.02, 1.06, 1.11], np.float32)[:, None]
_LEAST_REACH = 2.0**-12  # of a matrix; the scales of a smaller one would have few bits in float16


def suits_block_scales(weights: Array) -> bool:
    """Whether the weights are of a size that scales in float16 can serve."""
    return bool(_LEAST_REACH <= max(weights.max(), -weights.min()) <= CODES[1] * BLOCK_SCALE_LIMITS[1])


def block_scales(weights: Array, importance: Array | None = None) -> Array:
    """For [rows, depth], the [rows, blocks] scales with the least squared error, weighted by `importance`."""
    rows, blocks = len(weights), weights.shape[1] // BLOCK
    scales, step = np.empty((rows, blocks), np.float32), max(CACHED_ELEMENTS // weights.shape[1], 1)
    # The places in a block go first, since numpy is fast only along a long last axis.
    emphasis = None if importance is None else np.tile(np.sqrt(importance).reshape(blocks, BLOCK).T, step)
    for start in range(0, rows, step):
        part = np.ascontiguousarray(weights[start : start + step].reshape(-1, BLOCK).T)
        best = _best_scales(part, None if emphasis is None else emphasis[:, : part.shape[1]])
        scales[start : start + step] = best.reshape(-1, blocks)
    return scales


def _best_scales(columns: Array, emphasis: Array | None) -> Array:
    """Each column is a block."""
    tried = as_block_scales(_SHARES * np.maximum(columns.min(0) / CODES[0], columns.max(0) / CODES[1]))
    steps, error, losses = np.empty_like(columns), np.empty_like(columns), np.empty_like(tried)
    for scale, loss in zip(tried, losses, strict=True):
        np.multiply(columns, 1 / scale, out=steps)
        np.rint(steps, out=error).clip(*CODES, out=error)
        error -= steps
        if emphasis is not None:
            error *= emphasis
        np.einsum("ij,ij->j", error, error, out=loss)
    return np.asarray(np.take_along_axis(tried, (losses * tried**2).argmin(0)[None], 0)[0])
