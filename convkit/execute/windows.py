"""Where the windows of a convolution or a pool lie in a channels-last image, and views of them."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from ..ir import Array
from .movement import padded
from .registry import require

_Sizes = tuple[int, ...]


def placement(size: int, reach: int, stride: int, padding: str) -> tuple[int, tuple[int, int]]:
    """How many windows fit along an axis, and the padding before and after it that they need."""
    require(stride > 0 and reach > 0, "strides, dilations and windows must be positive")
    count = -(-(size if padding == "SAME" else size - reach + 1) // stride)
    require(count >= 0, f"a window of {reach} does not fit into an axis of {size}")
    missing = max((count - 1) * stride + reach - size, 0)
    return count, (missing // 2, missing - missing // 2)


def windows_of(
    x: Array, window: Sequence[int], stride: Sequence[int], dilation: Sequence[int], padding: str, fill: float = 0
) -> Array:
    """A view of `x` as [batch, *positions, *window, channels]."""
    pads, shape, steps = _geometry(x.shape, x.itemsize, tuple(window), tuple(stride), tuple(dilation), padding)
    x = np.ascontiguousarray(padded(x, pads, fill))
    return np.ndarray(shape, x.dtype, x, 0, steps) if all(shape) else np.empty(shape, x.dtype)


def gathered(windows: Array) -> Array:
    """A contiguous copy. Each run of adjacent elements is copied as one, since numpy starts a loop for every run."""
    if windows.flags.c_contiguous:
        return windows
    kept, run = windows.ndim, windows.itemsize
    while windows.strides[kept - 1] == run or windows.shape[kept - 1] == 1:
        kept -= 1
        run *= windows.shape[kept]
    runs = windows.reshape(*windows.shape[:kept], -1).view(f"V{run}")
    return runs.copy().view(windows.dtype).reshape(windows.shape)


@lru_cache(1024)
def _geometry(
    shape: _Sizes, itemsize: int, window: _Sizes, stride: _Sizes, dilation: _Sizes, padding: str
) -> tuple[list[tuple[int, int]], _Sizes, _Sizes]:
    """The padding of each axis, and the view's shape and its strides in bytes."""
    require(len(shape) == len(window) + 2, f"the operand must have {len(window) + 2} axes")
    axes = zip(shape[1:-1], window, stride, dilation, strict=True)
    placements = [placement(size, (taps - 1) * gap + 1, step, padding) for size, taps, step, gap in axes]
    pads = [(0, 0), *(pair for _, pair in placements), (0, 0)]
    sizes = [size + sum(pair) for size, pair in zip(shape, pads, strict=True)]
    image, *pixels = (itemsize * math.prod(sizes[axis:]) for axis in range(1, len(shape)))
    steps = [step * factor for factors in (stride, dilation) for step, factor in zip(pixels, factors, strict=True)]
    return pads, (shape[0], *(count for count, _ in placements), *window, shape[-1]), (image, *steps, itemsize)
