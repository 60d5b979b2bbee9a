"""Integer kernels with weights or windows. The float kernels do the sums, in a type that holds them exactly."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...ir import Array
from .. import layers, movement
from ..registry import KERNELS, Kernel, blocks, integers, require
from .codes import Codes, Grid, integer_kernel
from .fixed_point import Multiplier, halved, quotient, rounded, wrapped
from .hybrid import coarsened

_IMAGE_AXES = (1, 2, 3)
_UNPACKED_ELEMENTS = 1 << 18  # of a matrix at a time, so that its floats never leave the cache


def _exact_sums(linear: Kernel, x: Codes, weights: Codes, summed: int | tuple[int, ...]) -> Array:
    """No partial sum exceeds the largest step times the weights' magnitudes, added up along the `summed` axes."""
    steps, factors = x.steps(np.float32), weights.steps(np.float32)
    largest = max(steps.max(initial=0), -steps.min(initial=0))
    bound = float(largest) * float(np.abs(factors).sum(summed).max(initial=0))  # exact, wherever it matters below
    dtype = np.float32 if bound < 2**24 else np.float64
    return np.asarray(linear(steps.astype(dtype, copy=False), factors.astype(dtype, copy=False)))


def _layer(
    out: Grid,
    sums: Array,
    gain: Any,
    bias: Codes | None,
    activation: str,
    rescaler: Callable[[Any], Callable[[Array], Any]] | None = None,
) -> Array:
    """Adds the bias and moves to the result's scale. The type of the bias is that of the runtime's sums."""
    is_long = out.is_wide if bias is None else bias.dtype == np.int64
    offset = 0 if bias is None else bias.data.reshape(-1).astype(np.int64)
    require(bias is None or bias.data.size == sums.shape[-1], f"the bias does not match {sums.shape[-1]} channels")
    factor = np.ravel(gain / out.scale)
    rescale = rescaler(factor) if rescaler else Multiplier.of(factor).wide if is_long else Multiplier.of(factor)

    def steps(part: Array) -> Any:
        total = part.astype(np.int64)
        total += offset
        return rescale(total if is_long else wrapped(total))

    return out.fill(steps, sums, activation=activation)


def _convolve(
    convolve: Kernel,
    summed: tuple[int, ...],
    out: Grid,
    x: Codes | Array,
    filter: Codes,
    bias: Any,
    activation: str = "NONE",
    symmetric: bool = False,
    **options: Any,
) -> Any:
    if not isinstance(x, Codes):
        return convolve(coarsened(x, _IMAGE_AXES, symmetric), filter.real(), bias, activation=activation, **options)
    sums = _exact_sums(partial(convolve, **options), x, filter, summed)
    return _layer(out, sums, x.scale * filter.scale, bias, activation)


@integer_kernel
def conv_2d(out: Grid, x: Codes | Array, filter: Codes, bias: Any, **options: Any) -> Any:
    is_plain = not isinstance(x, Codes) and x.shape[-1] == filter.data.shape[-1] and not np.ptp(filter.scale)
    return _convolve(layers.conv_2d, _IMAGE_AXES, out, x, filter, bias, symmetric=is_plain, **options)


@integer_kernel
def depthwise_conv_2d(out: Grid, x: Codes | Array, filter: Codes, bias: Any, **options: Any) -> Any:
    return _convolve(layers.depthwise_conv_2d, (1, 2), out, x, filter, bias, **options)


@integer_kernel
def transpose_conv(out: Grid, target: Array, filter: Codes, x: Codes | Array, bias: Any = None, **options: Any) -> Any:
    def convolve(image: Array, weights: Array, offset: Array | None = None, **settings: Any) -> Array:
        return layers.transpose_conv(target, weights, image, offset, **settings)

    return _convolve(convolve, _IMAGE_AXES, out, x, filter, bias, **options)


@integer_kernel
def fully_connected(
    out: Grid, x: Codes | Array, filter: Codes, bias: Any = None, *, activation: str = "NONE", **options: Any
) -> Array:
    if not isinstance(x, Codes):
        rows = coarsened(x.reshape(-1, filter.data.shape[1]), 1).reshape(x.shape)
        multiply: Kernel = partial(layers.fully_connected, rows, activation=activation, **options)
        pieces = blocks(filter.data.shape[:1], max(_UNPACKED_ELEMENTS // max(filter.data.shape[1], 1), 256))
        return np.concatenate([multiply(filter.rows(i).real(), bias if bias is None else bias[i]) for i in pieces], -1)
    sums = _exact_sums(partial(layers.fully_connected, **options), x, filter, 1)
    fits = bias is not None or np.abs(sums).max(initial=0) < 2**31
    require(fits, "without a 64-bit bias, the sums of the optimized kernel overflow")
    return _layer(out, sums, x.scale * filter.scale, bias, activation, lambda gain: lambda total: rounded(total * gain))


@integer_kernel
def batch_matmul(out: Grid, x: Codes | Array, y: Codes, *, adj_x: bool = False, adj_y: bool = False) -> Any:
    multiply = partial(layers.batch_matmul, adj_x=adj_x, adj_y=adj_y)
    if not isinstance(x, Codes):
        return multiply(coarsened(x, -2 if adj_x else -1), y.real())
    return _layer(out, _exact_sums(multiply, x, y, -1 if adj_y else -2), x.scale * y.scale, None, "NONE")


@integer_kernel
def embedding_lookup(out: Grid, indices: Array, table: Codes) -> Array:
    rows = KERNELS["GATHER"](table.data, indices)
    return Codes(table.dtype, table.scale[indices] if np.ndim(table.scale) else table.scale, 0, rows).real()


@integer_kernel
def pad(out: Grid, x: Codes, pads: Array) -> Array:
    return movement.padv2(x.data, pads, np.array(out.zero, out.dtype))


@integer_kernel
def max_pool_2d(out: Grid, x: Codes, *, activation: str = "NONE", **options: Any) -> Any:
    low, high = out.clamp(activation)
    return layers.max_pool_2d(x.data, **options).clip(low, high)


@integer_kernel
def average_pool_2d(
    out: Grid,
    x: Codes,
    *,
    window: Sequence[int],
    padding: str = "VALID",
    stride: Sequence[int] = (1, 1),
    activation: str = "NONE",
) -> Array:
    """Rounds the codes themselves, so ties go away from code 0 and not from the zero point."""
    images = x.data.astype(np.int32), np.ones((1, *x.data.shape[1:3], 1), np.int32)
    sums, counts = (layers.pool(np.add, image, window, stride, padding, 0) for image in images)
    return out.fill(lambda total, count: quotient(total, count) - out.zero, sums, counts, activation=activation)


@integer_kernel
def resize_bilinear(
    out: Grid, x: Codes, size: Array, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Any:
    """Positions and shares have 10 fraction bits."""
    require(x.data.ndim == 4 and size.shape == (2,) and size.min() > 0, "it needs 4 axes and 2 positive sizes")
    image = x.data.astype(np.int64)
    for axis, new in enumerate(integers(size), 1):
        old, corners = image.shape[axis], align_corners and new > 1
        step = (1024 * (old - corners) + (new - corners) // 2) // (new - corners)
        position = np.arange(new) * step + (step // 2 - 512) * half_pixel_centers
        lower, upper = np.maximum(position >> 10, 0), np.clip(position + 1023 >> 10, 0, old - 1)
        require(lower[-1] < old, "the runtime's rounded positions run past the end of the operand")
        share = (position - 1024 * lower).reshape(-1, *[1] * (3 - axis))
        image = image.take(lower, axis) * (1024 - share) + image.take(upper, axis) * share
    return halved(image, 20).astype(out.dtype)
