"""The layers of Intel's GNA: 16-bit operands, and sums that saturate at 32 bits once they are complete."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ...ir import INTEGER_LIMITS, Array, QParams
from ..registry import require
from .operands import (
    QuantizedArray,
    integer_kernel,
)

MOST_SEGMENTS = 128
# The low two bits of `x` are a number k, and the slope is shifted right by 8 * (k + 1).
SEGMENT = np.dtype([("x", "<i4"), ("y", "<i2"), ("slope", "<i2")])


def along_segments(segments: Array, x: Array) -> Array:
    """Evaluates a piecewise linear function, as the device does."""
    starts, shifts = segments["x"].astype(np.int64) & ~3, 8 * ((segments["x"] & 3) + 1)
    require(2 <= len(segments) <= MOST_SEGMENTS, f"it takes 2 to {MOST_SEGMENTS} segments, not {len(segments)}")
    require((np.diff(starts) > 0).all(), "its segments must be in rising order")
    x = np.maximum(x.astype(np.int64), starts[0])
    i = np.searchsorted(starts, x, side="right") - 1
    y = ((x - starts[i]) * segments["slope"][i] >> shifts[i]) + segments["y"][i]
    return np.asarray(y.clip(-(2**15), 2**15 - 1), np.int16)


def _wide(x: QuantizedArray, bits: int) -> Array:
    """The values in float64, which holds every sum of 65528 products exactly and has fast matrix products."""
    require(x.data.itemsize * 8 == bits, f"it takes {bits} bits where it is given {x.data.dtype}")
    return x.data.astype(np.float64)


def _saturated(out: QParams, sums: Array) -> Array:
    require(out.dtype == "i32", f"it gives int32, not {out.dtype}")
    return sums.clip(*INTEGER_LIMITS[out.dtype]).astype(np.int32)


def _rows(filter: QuantizedArray, length: int) -> Array:
    rows = _wide(filter, 16)
    require(rows.shape[1] == length + -length % 8, "its rows of weights must be padded to a multiple of 8")
    require(not rows[:, length:].any(), "the padding of its weights must be zero")
    return rows[:, :length]


@integer_kernel
def gna_affine(
    out: QParams, x: QuantizedArray, filter: QuantizedArray, bias: QuantizedArray, *, sizes: list[int]
) -> Array:
    columns = _wide(x, 16).reshape(-1, math.prod(sizes) // len(filter.data))
    require(columns.shape[1] <= 8, "it takes a batch of at most 8")
    return _saturated(out, _rows(filter, len(columns)) @ columns + _wide(bias, 32).reshape(-1, 1)).reshape(sizes)


@integer_kernel
def gna_diagonal(
    out: QParams, x: QuantizedArray, filter: QuantizedArray, bias: QuantizedArray, *, sizes: list[int]
) -> Array:
    products = _wide(x, 16).reshape(sizes) * _wide(filter, 16).reshape(sizes)
    return _saturated(out, products + _wide(bias, 32).reshape(sizes))


def _windows(image: Array, window: list[int], stride: list[int]) -> Array:
    """[rows, columns, channels, height, width]"""
    return sliding_window_view(image, (*window, 1))[:: stride[0], :: stride[1], ..., 0]


@integer_kernel
def gna_convolution(
    out: QParams, x: QuantizedArray, filter: QuantizedArray, bias: QuantizedArray, **options: list[int]
) -> Array:
    (image,) = _wide(x, 16)
    padded = np.pad(image, [(pad, pad) for pad in (*options["pads"], 0)])
    patches = np.moveaxis(_windows(padded, options["window"], options["stride"]), 2, -1)
    patches = patches.reshape(*patches.shape[:2], -1)
    sums = _saturated(out, patches @ _rows(filter, patches.shape[2]).T + _wide(bias, 32))
    return np.asarray(_windows(sums, options["pool"], options["pool_stride"]).max((3, 4))[None])


@integer_kernel
def gna_pwl(out: QParams, x: QuantizedArray, segments: Array, **_: object) -> Array:
    require(segments is not None, "it has no segments")
    return along_segments(np.ascontiguousarray(segments, "<i4").view(SEGMENT).ravel(), _wide(x, 32))


@integer_kernel
def gna_copy(out: QParams, x: QuantizedArray) -> Array:
    return _wide(x, 16).astype(np.int16)
