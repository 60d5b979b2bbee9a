"""Kernels with weights or windows. Activations are channels-last."""

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import TypedDict, Unpack

import numpy as np

from ..ir import Array, Op
from .elementwise import activate, logistic
from .registry import Block, blocks, extremes, integers, kernel, require
from .threads import PRODUCTS_PER_ELEMENT, for_each
from .windows import gathered, placement, windows_of

_PRODUCT_ROWS = 256  # with fewer at a time, BLAS spends too long arranging the other operand
_PATCH_ELEMENTS = 1 << 18  # how much of a convolution's input is unfolded at a time
_CACHED_WEIGHTS = 1 << 17
_CACHED_TAPS = 1 << 20  # how many products a depthwise convolution forms at a time


class _TransposedOptions(TypedDict, total=False):
    padding: str
    stride: Sequence[int]
    activation: str


class _Options(_TransposedOptions, total=False):
    dilation: Sequence[int]


def _require_fit(fits: object, filter: Array, x: Array) -> None:
    if not fits:
        raise ValueError(f"a filter of {filter.shape} does not match {x.shape[-1]} channels")


def finish(fresh: Array, bias: Array | None, activation: str = "NONE") -> Array:
    """Adds the bias and applies the activation, in place."""
    if bias is not None and bias.size != fresh.shape[-1]:
        raise ValueError(f"a bias of {bias.size} does not match {fresh.shape[-1]} channels")
    if bias is not None and np.count_nonzero(bias):
        # numpy is fast only along a long axis, and with a bias for each of a row's pixels it merges the two.
        fresh += bias.reshape(1, -1).repeat(fresh.shape[-2] if fresh.ndim > 2 else 1, 0)
    return activate(fresh, activation)


def _product(x: Array, y: Array) -> Array:
    """`x @ y`, some rows at a time."""
    batch = np.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    x, y = (z if z.shape[:-2] == batch else np.broadcast_to(z, (*batch, *z.shape[-2:])) for z in (x, y))
    result = np.empty((*x.shape[:-1], y.shape[-1]), np.result_type(x, y))
    rows = max(_PATCH_ELEMENTS // max(*y.shape[-2:], 1), _PRODUCT_ROWS)

    def fill(block: Block) -> None:
        np.matmul(x[block], y[block[: len(batch)]], out=result[block])

    for_each(fill, blocks(x.shape[:-1], rows), result.size * x.shape[-1] // PRODUCTS_PER_ELEMENT)
    return result


@kernel
def conv_2d(
    x: Array,
    filter: Array,
    bias: Array | None = None,
    *,
    padding: str = "VALID",
    stride: Sequence[int] = (1, 1),
    dilation: Sequence[int] = (1, 1),
    activation: str = "NONE",
) -> Array:
    """Convolves over any number of spatial axes, with a filter of [out, *window, in / groups]."""
    outputs, *window, inputs = filter.shape
    groups = x.shape[-1] // max(inputs, 1)
    _require_fit(groups and groups * inputs == x.shape[-1] and outputs % groups == 0, filter, x)
    windows = windows_of(x, window, stride, dilation, padding)
    positions, depth = windows.shape[: x.ndim - 1], math.prod(window) * inputs
    by_group = windows.reshape(*windows.shape[:-1], groups, inputs)
    patches = by_group.transpose(*range(len(positions)), -2, *range(len(positions), windows.ndim - 1), -1)
    weights = np.ascontiguousarray(filter).reshape(groups, outputs // groups, depth).swapaxes(1, 2)
    result = np.empty((*positions, outputs), x.dtype)

    def fill(block: Block) -> None:
        rows = gathered(patches[block]).reshape(-1, groups, depth)
        products = result[block].reshape(len(rows), groups, outputs // groups)
        np.matmul(rows.swapaxes(0, 1), weights, out=products.swapaxes(0, 1))
        finish(result[block], bias, activation)

    pixels = max(_PATCH_ELEMENTS // max(groups * depth, outputs), _PRODUCT_ROWS // groups)
    for_each(fill, blocks(positions, pixels), result.size * depth // PRODUCTS_PER_ELEMENT)
    return result


@kernel
def conv_3d(x: Array, filter: Array, bias: Array | None = None, **options: Unpack[_Options]) -> Array:
    _require_fit(filter.shape[3:4] == x.shape[4:], filter, x)
    options.setdefault("stride", (1, 1, 1))
    options.setdefault("dilation", (1, 1, 1))
    return conv_2d(x, np.moveaxis(filter, -1, 0), bias, **options)


@kernel
def depthwise_conv_2d(
    x: Array,
    filter: Array,
    bias: Array | None = None,
    *,
    padding: str = "VALID",
    stride: Sequence[int] = (1, 1),
    dilation: Sequence[int] = (1, 1),
    depth_multiplier: int = 1,
    activation: str = "NONE",
) -> Array:
    one, *window, channels = filter.shape
    depth_multiplier = channels // max(x.shape[-1], 1)  # the runtime goes by the shapes, whatever the option says
    _require_fit(one == 1 and channels == x.shape[-1] * depth_multiplier, filter, x)
    if depth_multiplier > 1:
        x = x.repeat(depth_multiplier, -1)
    windows = windows_of(x, window, stride, dilation, padding)
    result = np.empty((*windows.shape[:3], channels), x.dtype)
    # einsum is fast only along a long axis, so a row's pixels and channels are merged into one.
    # The weights are repeated for as many pixels, so the image goes in strips that let them stay in the cache.
    strips = max(-(-result.shape[2] * filter.size // _CACHED_WEIGHTS), 1)
    width = max(-(-result.shape[2] // strips), 1)
    weights = filter.reshape(*window, 1, channels).repeat(width, 2).reshape(*window, -1)

    def fill(block: Block) -> None:
        part = result[block]
        batch, rows, length = len(part), part.shape[1], part.shape[2] * channels
        taps = windows[block].transpose(0, 1, 3, 4, 2, 5)
        taps = (taps if stride[1] == 1 else gathered(taps)).reshape(batch, rows, *window, length)
        np.einsum("nhijx,ijx->nhx", taps, weights[..., :length], out=part.reshape(batch, rows, length))
        finish(part, bias, activation)

    for_each(fill, _tiles(result.shape, max(_CACHED_TAPS // max(weights.size, 1), 1), width), result.size)
    return result


@lru_cache(256)
def _tiles(shape: tuple[int, ...], rows: int, width: int) -> list[Block]:
    tile = max(rows // max(shape[1], 1), 1), rows, width
    spans = ([slice(at, at + n) for at in range(0, size, n)] for size, n in zip(shape, tile, strict=False))
    return list(itertools.product(*spans))


@kernel
def transpose_conv(
    target: Array,
    filter: Array,
    x: Array,
    bias: Array | None = None,
    *,
    padding: str = "VALID",
    stride: Sequence[int] = (1, 1),
    activation: str = "NONE",
) -> Array:
    """A transposed convolution over any number of spatial axes, with a filter of [out, *window, in]."""
    batch, *sizes, channels = shape = integers(target)
    _, *window, inputs = filter.shape
    counts, pads = zip(*(placement(*axis, padding) for axis in zip(sizes, window, stride, strict=True)), strict=True)
    require(
        x.shape == (batch, *counts, inputs) and channels == len(filter),
        f"convolving {shape} with a filter of {filter.shape} does not lead back to {x.shape}",
    )
    canvas = np.zeros((batch, *(size + sum(pair) for size, pair in zip(sizes, pads, strict=True)), channels), x.dtype)
    pixels = np.ascontiguousarray(x).reshape(math.prod(x.shape[:-1]), inputs)
    for tap in np.ndindex(*window):
        products = pixels @ np.ascontiguousarray(filter[:, *tap]).T
        reached = (slice(i, i + count * step, step) for i, count, step in zip(tap, counts, stride, strict=True))
        canvas[:, *reached] += products.reshape(*x.shape[:-1], channels)
    kept = (slice(before, before + size) for size, (before, _) in zip(sizes, pads, strict=True))
    return finish(canvas[:, *kept], bias, activation)


@kernel
def conv_3d_transpose(
    target: Array, filter: Array, x: Array, bias: Array | None = None, **options: Unpack[_TransposedOptions]
) -> Array:
    options.setdefault("stride", (1, 1, 1))
    return transpose_conv(target, np.moveaxis(filter, 3, 0), x, bias, **options)


@kernel
def fully_connected(
    x: Array, filter: Array, bias: Array | None = None, *, keep_num_dims: bool = True, activation: str = "NONE"
) -> Array:
    outputs, inputs = filter.shape
    _require_fit(not keep_num_dims or x.shape[-1] == inputs, filter, x)
    leading = x.shape[:-1] if keep_num_dims else (x.size // max(inputs, 1),)
    rows = np.ascontiguousarray(x).reshape(math.prod(leading), inputs)
    return finish(_product(rows, filter.T), bias, activation).reshape(*leading, outputs)


@kernel
def batch_matmul(x: Array, y: Array, *, adj_x: bool = False, adj_y: bool = False) -> Array:
    require(min(x.ndim, y.ndim) >= 2, "each operand needs at least two axes")
    x, y = np.ascontiguousarray(x), np.ascontiguousarray(y)  # other strides can keep numpy from using BLAS
    return _product(x.mT if adj_x else x, y.mT if adj_y else y)


def pool(combine: np.ufunc, x: Array, window: Sequence[int], stride: Sequence[int], padding: str, fill: float) -> Array:
    """Pools a window with `combine`: down the height first, and then along the width."""
    for taps, steps in (((window[0], 1), (stride[0], 1)), ((1, window[1]), (1, stride[1]))):
        windows = windows_of(x, taps, steps, (1, 1), padding, fill)
        first, *others = (windows[:, :, :, i, j] for i, j in np.ndindex(*taps))
        x = combine(first, others[0]) if others else first.copy()
        for tap in others[1:]:
            combine(x, tap, out=x)
    return x


@kernel
def max_pool_2d(
    x: Array, *, window: Sequence[int], padding: str = "VALID", stride: Sequence[int] = (1, 1), activation: str = "NONE"
) -> Array:
    return activate(pool(np.maximum, x, window, stride, padding, extremes(x.dtype)[0]), activation)


@kernel
def average_pool_2d(
    x: Array, *, window: Sequence[int], padding: str = "VALID", stride: Sequence[int] = (1, 1), activation: str = "NONE"
) -> Array:
    sums = pool(np.add, x, window, stride, padding, 0)
    sums /= pool(np.add, np.ones((1, *x.shape[1:3], 1), x.dtype), window, stride, padding, 0)
    return activate(sums, activation)


def _source_positions(x: Array, size: Array, axis: int, align_corners: bool, half_pixel_centers: bool) -> Array:
    """Where each output pixel lies in `x`. The runtime works in float32, and its rounding picks the pixels."""
    require(x.ndim == 4 and size.shape == (2,), "it needs an operand of 4 axes and a size of 2 values")
    old, new = x.shape[axis], int(size[axis - 1])
    require(new > 0, f"the size {integers(size)} is not positive")
    corners = align_corners and new > 1
    scale = np.float32(old - corners) / np.float32(new - corners)
    return (np.arange(new, dtype=np.float32) + np.float32(0.5 * half_pixel_centers)) * scale


@kernel
def resize_bilinear(x: Array, size: Array, *, align_corners: bool = False, half_pixel_centers: bool = False) -> Array:
    require(not (align_corners and half_pixel_centers), "align_corners and half_pixel_centers exclude each other")
    for axis in (2, 1):
        position = _source_positions(x, size, axis, align_corners, half_pixel_centers) - 0.5 * half_pixel_centers
        below = np.floor(position)
        share = (position - below).reshape(-1, *[1] * (3 - axis))
        lower, upper = (x.take(index.astype(np.intp), axis, mode="clip") for index in (below, np.ceil(position)))
        lower *= 1 - share
        upper *= share
        x = np.add(lower, upper, out=lower)
    return x


@kernel
def resize_nearest_neighbor(
    x: Array, size: Array, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Array:
    for axis in (2, 1):
        position = _source_positions(x, size, axis, align_corners, half_pixel_centers).astype(np.float64)
        x = x.take((position + 0.5 * align_corners).astype(np.intp), axis, mode="clip")
    return x


def _recur(steps: Array, weights: Array, recurrence: Array, bias: Array, state: Array, activation: str) -> Array:
    require(state.shape == (steps.shape[1], len(weights)), f"a state of {state.shape} is not [batch, units]")
    sequence = fully_connected(steps, weights, bias)
    for current in sequence:
        current += state @ recurrence.T
        state = np.tanh(current, out=current) if activation == "TANH" else activate(current, activation)
    return sequence


@kernel
def bidirectional_sequence_rnn(
    x: Array, *operands: Array, time_major: bool = True, activation: str = "TANH"
) -> list[Array]:
    forward, backward, auxiliary = operands[:4], operands[4:8], operands[8:]
    require(x.ndim == 3, "the operand must have 3 axes")
    require(all(operand is None for operand in auxiliary), "the executor takes no auxiliary input")
    steps = x if time_major else x.swapaxes(0, 1)
    sequences = [
        _recur(steps[::order], weights, recurrence, bias, state, activation)[::order]
        for order, (weights, recurrence, bias, state) in ((1, forward), (-1, backward))
    ]
    return [sequence if time_major else sequence.swapaxes(0, 1) for sequence in sequences]


@kernel
def unidirectional_sequence_lstm(
    x: Array, *operands: Array, time_major: bool = True, activation: str = "TANH", cell_clip: float = 0.0
) -> Array:
    require(x.ndim == 3 and activation == "TANH", "the executor takes 3 axes, and TANH as the activation")
    extras = (*operands[8:11], *operands[15:17], *operands[19:])
    require(all(operand is None for operand in extras), "the executor takes no peepholes, projection or layer norm")
    weights, recurrence, bias = (np.concatenate(operands[first : first + 4]) for first in (0, 4, 11))
    sums = fully_connected(x if time_major else x.swapaxes(0, 1), weights, bias)
    sequence = np.empty((*sums.shape[:2], recurrence.shape[1]), x.dtype)
    hidden, cell = (state.reshape(sequence.shape[1:]) for state in operands[17:19])
    for time, row in enumerate(sums):
        admit, keep, candidate, show = np.split(row + hidden @ recurrence.T, 4, axis=1)
        cell = logistic(keep) * cell + logistic(admit) * np.tanh(candidate)
        cell = cell.clip(-cell_clip, cell_clip) if cell_clip > 0 else cell
        sequence[time] = hidden = logistic(show) * np.tanh(cell)
    return sequence if time_major else sequence.swapaxes(0, 1)


def linear_view(op: Op, x: Array, most_rows: int) -> Array | None:
    """Some of the vectors that a weighted op multiplies its filter with, as [groups, rows, depth].

    The filter, with its output axis first, flattens to [groups, outputs / groups, depth]. None for other ops.
    """
    shape = [int(size) for size in op.inputs[1].shape] if op.inputs[1] else []
    if op.kind == "FULLY_CONNECTED":
        windows, window, inputs = x.reshape(-1, shape[1]), [], shape[1]
    elif op.kind in ("CONV_2D", "DEPTHWISE_CONV_2D"):
        window, inputs = shape[1:3], shape[3] if op.kind == "CONV_2D" else 1
        windows = windows_of(x, window, op.options["stride"], op.options["dilation"], op.options["padding"])
    else:
        return None
    positions = windows.shape[: windows.ndim - len(window) - 1]
    count = math.prod(positions)
    picked = np.random.default_rng(count).permutation(count)[:most_rows]
    rows = windows[np.unravel_index(picked, positions)].reshape(len(picked), math.prod(window), -1, inputs)
    return rows.transpose(2, 0, 1, 3).reshape(-1, len(picked), math.prod(window) * inputs)
