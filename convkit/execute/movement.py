"""Kernels that copy and arrange elements. They never compute on them, so elements may be any objects."""

import math
from collections.abc import Sequence

import numpy as np

from ..ir import NUMPY_TYPES, Array
from .registry import axis_of, integers, kernel, require


def _per_axis(x: Array, *operands: Array) -> list[tuple[int, ...]]:
    """For each axis of `x`, its size and its element of each operand."""
    require(all(operand.shape == (x.ndim,) for operand in operands), f"it needs one value for each of {x.ndim} axes")
    return list(zip(x.shape, *map(integers, operands), strict=True))


def _part(x: Array, spans: list[slice]) -> Array:
    return x[tuple(spans)] if spans else x  # an empty index would turn an array of no axes into its element


def _pad_pairs(x: Array, pads: Array) -> list[list[int]]:
    require(pads.size == 2 * x.ndim, f"it needs two pads for each of {x.ndim} axes")
    pairs: list[list[int]] = pads.reshape(-1, 2).tolist()
    require((pads >= 0).all(), f"the pads {pairs} include a negative one")
    return pairs


def padded(x: Array, pairs: Sequence[Sequence[int]], value: Array | float) -> Array:
    if not any(map(any, pairs)):
        return x
    inside = [slice(before, before + size) for size, (before, _) in zip(x.shape, pairs, strict=True)]
    result = np.empty([size + sum(pair) for size, pair in zip(x.shape, pairs, strict=True)], x.dtype)
    result[tuple(inside)] = x
    for axis, (before, after) in enumerate(pairs):
        if before:
            result[(*inside[:axis], slice(before))] = value
        if after:
            result[(*inside[:axis], slice(-after, None))] = value
    return result


@kernel
def reshape(x: Array, target: Array) -> Array:
    sizes = integers(target)
    require(min(sizes, default=0) >= -1, f"the shape {sizes} has a size below -1")
    if 0 in sizes and -1 in sizes:  # the runtime works out the free size from the sizes that are not zero
        sizes[sizes.index(-1)] = math.prod(filter(None, x.shape)) // abs(math.prod(filter(None, sizes)))
    return x.reshape(sizes)


@kernel
def expand_dims(x: Array, axis: Array) -> Array:
    return np.expand_dims(x, axis_of(axis, x.ndim + 1))


@kernel
def squeeze(x: Array, *, squeeze_dims: Sequence[int]) -> Array:
    return x.squeeze(tuple({axis_of(axis, x.ndim) for axis in squeeze_dims}) or None)


@kernel
def transpose(x: Array, perm: Array) -> Array:
    return x.transpose(integers(perm))


@kernel
def concatenation(*parts: Array, axis: int = 0) -> Array:
    return np.concatenate(parts, axis)


@kernel
def split(axis: Array, x: Array, *, num_splits: int) -> list[Array]:
    require(num_splits > 0, "it needs at least one part")
    return np.split(x, num_splits, axis_of(axis, x.ndim))


@kernel
def slice_(x: Array, begin: Array, size: Array) -> Array:
    spans = []
    for whole, first, length in _per_axis(x, begin, size):
        stop = whole if length == -1 else first + length
        require(0 <= first <= stop <= whole, f"{length} elements from {first} on overrun an axis of {whole}")
        spans.append(slice(first, stop))
    return _part(x, spans)


@kernel
def strided_slice(
    x: Array, begin: Array, end: Array, strides: Array, *, begin_mask: int = 0, end_mask: int = 0
) -> Array:
    spans = [
        slice(None if begin_mask >> axis & 1 else first, None if end_mask >> axis & 1 else stop, step)
        for axis, (_, first, stop, step) in enumerate(_per_axis(x, begin, end, strides))
    ]
    return _part(x, spans)


@kernel
def pad(x: Array, pads: Array) -> Array:
    return padded(x, _pad_pairs(x, pads), 0)


@kernel
def padv2(x: Array, pads: Array, value: Array) -> Array:
    return padded(x, _pad_pairs(x, pads), value.reshape(()))


@kernel
def mirror_pad(x: Array, pads: Array, *, mode: str = "REFLECT") -> Array:
    for axis, (before, after) in enumerate(_pad_pairs(x, pads)):
        if before or after:
            size = x.shape[axis]
            most = size - (mode == "REFLECT")
            require(max(before, after) <= most, f"{mode} pads an axis of {size} by at most {most}")
            x = x.take(np.pad(np.arange(size), (before, after), "reflect" if mode == "REFLECT" else "symmetric"), axis)
    return x


@kernel
def tile(x: Array, multiples: Array) -> Array:
    return np.tile(x, [times for _, times in _per_axis(x, multiples)])


@kernel
def broadcast_to(x: Array, target: Array) -> Array:
    return np.broadcast_to(x, integers(target))


@kernel
def fill(target: Array, value: Array) -> Array:
    require(value.ndim == 0, "the value must have no axes")
    return np.broadcast_to(value, integers(target))


@kernel
def reverse_v2(x: Array, axes: Array) -> Array:
    return np.flip(x, tuple(axis_of(axis, x.ndim) for axis in integers(axes)))


@kernel
def reverse_sequence(x: Array, lengths: Array, *, seq_dim: int, batch_dim: int) -> Array:
    require(min(seq_dim, batch_dim) >= 0, "seq_dim and batch_dim must not be negative")
    rows = np.moveaxis(x, (batch_dim, seq_dim), (0, 1))
    batch, steps = rows.shape[:2]
    require(lengths.shape == (batch,), f"it needs {batch} lengths")
    require(((lengths >= 0) & (lengths <= steps)).all(), f"a length is outside 0 to {steps}")
    step, length = np.arange(steps), lengths.astype(np.intp)[:, None]
    source = np.where(step < length, length - 1 - step, step)
    return np.moveaxis(rows[np.arange(batch)[:, None], source], (0, 1), (batch_dim, seq_dim))


@kernel
def depth_to_space(x: Array, *, block_size: int) -> Array:
    batch, height, width, channels = x.shape
    depth = channels // block_size**2
    tiles = x.reshape(batch, height, width, block_size, block_size, depth)
    return tiles.swapaxes(2, 3).reshape(batch, height * block_size, width * block_size, depth)


@kernel
def space_to_depth(x: Array, *, block_size: int) -> Array:
    batch, height, width, channels = x.shape
    height, width = height // block_size, width // block_size
    tiles = x.reshape(batch, height, block_size, width, block_size, channels)
    return tiles.swapaxes(2, 3).reshape(batch, height, width, channels * block_size**2)


@kernel
def dynamic_update_slice(x: Array, update: Array, starts: Array) -> Array:
    spans = []
    for (whole, start), length in zip(_per_axis(x, starts), update.shape, strict=True):
        require(length <= whole, f"an update of {update.shape} does not fit into {x.shape}")
        first = min(max(start, 0), whole - length)
        spans.append(slice(first, first + length))
    result = x.copy()
    _part(result, spans)[...] = update
    return result


@kernel
def shape(x: Array, *, out_type: str = "i32") -> Array:
    return np.array(x.shape, NUMPY_TYPES[out_type])
