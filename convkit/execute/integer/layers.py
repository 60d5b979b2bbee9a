"""Integer kernels with weights or windows. The float kernels do the sums, in a type that holds them exactly."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from ...ir import NUMPY_TYPES, Array, QParams
from ...ir.quantization import as_bfloat16, dequantize
from .. import indexing, layers, movement
from ..registry import ArrayKernel, blocks, integers, require
from .fixed_point import Multiplier, halved, quotient, rounded, wrapped
from .operands import (
    QuantizedArray,
    activation_range,
    from_centered,
    integer_kernel,
)

Bias: TypeAlias = QuantizedArray | Array | None  # float in a hybrid layer, whose operand is float too

_IMAGE_AXES = (1, 2, 3)
_UNPACKED_ELEMENTS = 1 << 18  # of a matrix at a time, so that its floats never leave the cache
_FEW_ROWS = 8  # up to here it is less work to scale the sum of each block than each weight


def _dynamically_quantized(x: Array, axes: int | tuple[int, ...], symmetric: bool = False) -> Array:
    """`x` rounded to 8 bits over its range along `axes`, as a hybrid layer does to its float operand on each run."""
    low, high = (find(x, axes, keepdims=True, initial=0).astype(np.float64) for find in (np.min, np.max))
    if symmetric:
        reach = np.where(low == high, 1, np.maximum(-low, high)).astype(np.float32)
        return rounded(x * (127 / reach)) * (reach / 127)
    scale = np.where(low == high, 1, (high - low) / 255)
    zero_point, scale = rounded(-128 - low / scale).astype(np.float32), scale.astype(np.float32)
    return np.asarray((rounded(zero_point + x * (1 / scale)).clip(-128, 127) - zero_point) * scale)


def _exact_sums(
    linear: ArrayKernel, x: QuantizedArray, weights: QuantizedArray, summed: int | tuple[int, ...]
) -> Array:
    """Runs a float kernel on the centered values, in a float type that holds every partial sum exactly."""
    centered, factors = x.centered(np.float32), weights.centered(np.float32)
    largest = max(centered.max(initial=0), -centered.min(initial=0))
    bound = float(largest) * float(np.abs(factors).sum(summed).max(initial=0))  # exact, wherever it matters below
    dtype = np.float32 if bound < 2**24 else np.float64
    return np.asarray(linear(centered.astype(dtype, copy=False), factors.astype(dtype, copy=False)))


def _requantized(
    out: QParams,
    sums: Array,
    gain: Array,
    bias: Bias,
    activation: str,
    in_float: bool = False,
) -> Array:
    """Adds the bias and moves to the result's scale. The type of the bias is that of the runtime's sums."""
    if isinstance(bias, np.ndarray):
        raise ValueError("it cannot mix quantized and plain operands in this way")
    is_long = out.dtype == "i16" if bias is None else bias.data.dtype == np.int64
    offset = 0 if bias is None else bias.data.reshape(-1).astype(np.int64)
    require(bias is None or bias.data.size == sums.shape[-1], f"the bias does not match {sums.shape[-1]} channels")
    factor = np.ravel(gain / out.scale)
    multiplier = None if in_float else Multiplier.of(factor)

    def centered(part: Array) -> Array:
        total = part.astype(np.int64)
        total += offset
        total = total if is_long else wrapped(total)
        if multiplier is None:
            return rounded(total * factor)
        return multiplier.wide(total) if is_long else multiplier(total)

    return from_centered(out, centered, sums, activation=activation)


def _convolve(
    convolve: ArrayKernel,
    summed: tuple[int, ...],
    out: QParams,
    x: QuantizedArray | Array,
    filter: QuantizedArray,
    bias: Bias,
    options: Mapping[str, object],
    symmetric: bool = False,
) -> Array:
    if not isinstance(x, QuantizedArray):
        return convolve(_dynamically_quantized(x, _IMAGE_AXES, symmetric), filter.dequantized(), bias, **options)
    sums = _exact_sums(partial(convolve, **{**options, "activation": "NONE"}), x, filter, summed)
    return _requantized(out, sums, x.scale * filter.scales, bias, str(options.get("activation", "NONE")))


@integer_kernel
def conv_2d(out: QParams, x: QuantizedArray | Array, filter: QuantizedArray, bias: Bias, **options: object) -> Array:
    is_plain = not isinstance(x, QuantizedArray) and x.shape[-1] == filter.data.shape[-1] and not np.ptp(filter.scales)
    return _convolve(layers.conv_2d, _IMAGE_AXES, out, x, filter, bias, options, symmetric=is_plain)


@integer_kernel
def depthwise_conv_2d(
    out: QParams, x: QuantizedArray | Array, filter: QuantizedArray, bias: Bias, **options: object
) -> Array:
    return _convolve(layers.depthwise_conv_2d, (1, 2), out, x, filter, bias, options)


@integer_kernel
def transpose_conv(
    out: QParams, target: Array, filter: QuantizedArray, x: QuantizedArray | Array, bias: Bias = None, **options: object
) -> Array:
    def convolve(image: Array, weights: Array, offset: Array | None = None, **settings: object) -> Array:
        transposed: ArrayKernel = layers.transpose_conv
        return transposed(target, weights, image, offset, **settings)

    return _convolve(convolve, _IMAGE_AXES, out, x, filter, bias, options)


def _hybrid_product(rows: Array, filter: QuantizedArray) -> Array:
    """`rows` times the transpose of the filter. The scales of blocks count as XNNPACK rounds them."""
    if not (block := filter.quantization.block):
        return layers.fully_connected(rows, filter.dequantized())
    scale = as_bfloat16(filter.quantization.scale)
    if len(rows) > _FEW_ROWS:
        scaled = filter._replace(quantization=filter.quantization._replace(scale=scale))
        return layers.fully_connected(rows, scaled.dequantized())
    codes = filter.data.astype(np.float32).reshape(*scale.shape, block)
    sums = rows.reshape(len(rows), scale.shape[1], block).swapaxes(0, 1) @ codes.transpose(1, 2, 0)
    return np.asarray(np.einsum("bro,bo->ro", sums, np.ascontiguousarray(scale.T)))


@integer_kernel
def fully_connected(
    out: QParams,
    x: QuantizedArray | Array,
    filter: QuantizedArray,
    bias: Bias = None,
    *,
    activation: str = "NONE",
    keep_num_dims: bool = True,
) -> Array:
    product = partial(layers.fully_connected, keep_num_dims=keep_num_dims)
    if not isinstance(x, QuantizedArray):
        rows = _dynamically_quantized(x.reshape(-1, filter.data.shape[1]), 1)
        require(not keep_num_dims or x.shape[-1] == rows.shape[1], "the filter does not fit the operand")
        require(not isinstance(bias, QuantizedArray), "it cannot mix quantized and plain operands in this way")
        pieces = blocks(filter.data.shape[:1], max(_UNPACKED_ELEMENTS // max(filter.data.shape[1], 1), 256))
        result = np.concatenate([_hybrid_product(rows, filter.rows(piece)) for piece in pieces], -1)
        result = layers.finish(result, bias if isinstance(bias, np.ndarray) else None, activation)
        return result.reshape(*x.shape[:-1], len(filter.data)) if keep_num_dims else result
    sums = _exact_sums(product, x, filter, 1)
    fits = bias is not None or np.abs(sums).max(initial=0) < 2**31
    require(fits, "without a 64-bit bias, the sums of the optimized kernel overflow")
    return _requantized(out, sums, x.scale * filter.scales, bias, activation, in_float=True)


@integer_kernel
def batch_matmul(
    out: QParams, x: QuantizedArray | Array, y: QuantizedArray, *, adj_x: bool = False, adj_y: bool = False
) -> Array:
    multiply = partial(layers.batch_matmul, adj_x=adj_x, adj_y=adj_y)
    if not isinstance(x, QuantizedArray):
        return multiply(_dynamically_quantized(x, -2 if adj_x else -1), y.dequantized())
    return _requantized(out, _exact_sums(multiply, x, y, -1 if adj_y else -2), x.scale * y.scales, None, "NONE")


@integer_kernel
def embedding_lookup(out: QParams, indices: Array, table: QuantizedArray) -> Array:
    if table.quantization.block:
        scale = indexing.gather(table.quantization.scale, indices)
        return table.quantization._replace(scale=scale).dequantize(indexing.gather(table.data, indices))
    rows, scale = indexing.gather(table.data, indices), table.quantization.broadcast(table.data.ndim)[0]
    return dequantize(rows, scale[indices] if scale.ndim else scale, 0)


@integer_kernel
def pad(out: QParams, x: QuantizedArray, pads: Array) -> Array:
    return movement.padv2(x.data, pads, np.array(out.zero_point, NUMPY_TYPES[out.dtype]))


@integer_kernel
def max_pool_2d(out: QParams, x: QuantizedArray, *, activation: str = "NONE", **options: object) -> Array:
    pool: ArrayKernel = layers.max_pool_2d
    low, high = activation_range(out, activation)
    return pool(x.data, **options).clip(low, high)


@integer_kernel
def average_pool_2d(
    out: QParams,
    x: QuantizedArray,
    *,
    window: Sequence[int],
    padding: str = "VALID",
    stride: Sequence[int] = (1, 1),
    activation: str = "NONE",
) -> Array:
    """Averages the quantized values themselves, so ties go away from 0 and not from the zero point."""
    images = x.data.astype(np.int32), np.ones((1, *x.data.shape[1:3], 1), np.int32)
    sums, counts = (layers.pool(np.add, image, window, stride, padding, 0) for image in images)
    return from_centered(
        out, lambda total, count: quotient(total, count) - out.zero_point, sums, counts, activation=activation
    )


@integer_kernel
def resize_bilinear(
    out: QParams, x: QuantizedArray, size: Array, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Array:
    """Resizes in fixed point, with 10 fraction bits for positions and weights."""
    require(x.data.ndim == 4 and size.shape == (2,) and size.min() > 0, "it needs 4 axes and 2 positive sizes")
    image = x.data.astype(np.int64)
    for axis, new in enumerate(integers(size), 1):
        old, corners = image.shape[axis], align_corners and new > 1
        step = (1024 * (old - corners) + (new - corners) // 2) // (new - corners)
        position = np.arange(new) * step + (step // 2 - 512 if half_pixel_centers else 0)
        lower, upper = np.maximum(position >> 10, 0), np.clip(position + 1023 >> 10, 0, old - 1)
        require(lower[-1] < old, "the runtime's rounded positions run past the end of the operand")
        share = (position - 1024 * lower).reshape(-1, *[1] * (3 - axis))
        image = image.take(lower, axis) * (1024 - share) + image.take(upper, axis) * share
    return halved(image, 20).astype(NUMPY_TYPES[out.dtype])
