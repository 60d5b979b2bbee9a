"""Kernels that combine or transform the elements along an axis."""

import math
from collections.abc import Callable
from functools import partial, wraps

import numpy as np

from ..ir import NUMPY_TYPES, Array
from .elementwise import divide
from .registry import CACHED_ELEMENTS, KERNELS, ArrayKernel, axis_of, blocks, extremes, integers, kernel, require
from .threads import for_each

_SMALLEST_NORM = 1e-6
_MOST_FLOAT32_TERMS = 256


def _axes(x: Array, axes: Array) -> tuple[int, ...]:
    return tuple({axis_of(axis, x.ndim) for axis in integers(axes)}) if x.ndim else ()


def _reduce(combine: np.ufunc, x: Array, axes: Array, *, keep_dims: bool = False) -> Array:
    initial = combine.identity
    if initial is None:
        lowest, highest = extremes(x.dtype)
        initial = lowest if combine is np.fmax else highest
    return np.asarray(combine.reduce(x, _axes(x, axes), x.dtype, keepdims=keep_dims, initial=initial))


def _wide_sum(x: Array, axes: tuple[int, ...], keep_dims: bool) -> Array:
    # numpy sums pairwise only along the last axis; along the others, float32 would drift.
    wide = {"f": "float64", "u": "uint64"}.get(x.dtype.kind, "int64")
    if x.dtype == np.float32 and len(axes) > 1 and x.shape[min(axes)] <= _MOST_FLOAT32_TERMS:
        x = x.sum(min(axes), keepdims=True)  # widening every element takes four times as long
    return np.asarray(x.sum(axes, wide, keepdims=keep_dims))


@kernel
def sum_(x: Array, axes: Array, *, keep_dims: bool = False) -> Array:
    return _wide_sum(x, _axes(x, axes), keep_dims).astype(x.dtype)


@kernel
def mean(x: Array, axes: Array, *, keep_dims: bool = False) -> Array:
    gone = _axes(x, axes)
    total = _wide_sum(x, gone, keep_dims)
    count = math.prod(x.shape[axis] for axis in gone)
    return divide(total, np.array(count if x.dtype.kind == "f" else max(count, 1), total.dtype)).astype(x.dtype)


def _find(search: Callable[[Array, int], Array], x: Array, axis: Array, *, output_type: str = "i64") -> Array:
    return search(x, axis_of(axis, x.ndim)).astype(NUMPY_TYPES[output_type])


KERNELS.update(
    REDUCE_MAX=partial(_reduce, np.fmax),
    REDUCE_MIN=partial(_reduce, np.fmin),
    REDUCE_PROD=partial(_reduce, np.multiply),
    REDUCE_ANY=partial(_reduce, np.logical_or),
    REDUCE_ALL=partial(_reduce, np.logical_and),
    ARG_MAX=partial(_find, np.argmax),
    ARG_MIN=partial(_find, np.argmin),
)


@kernel
def cumsum(x: Array, axis: Array, *, exclusive: bool = False, reverse: bool = False) -> Array:
    along, step = axis_of(axis, x.ndim), -1 if reverse else 1
    result = np.zeros(x.shape, x.dtype)
    terms, sums = (np.moveaxis(array, along, 0)[::step] for array in (x, result))
    np.cumsum(terms[:-1] if exclusive else terms, 0, x.dtype, out=sums[1:] if exclusive else sums)
    return result


def _by_rows(function: Callable[..., None]) -> ArrayKernel:
    """Makes a kernel of `function(rows, result)`, which it calls on as many rows as stay in the cache."""

    @wraps(function)
    def run(x: Array, **options: object) -> Array:
        require(x.ndim, "the operand needs at least one axis")
        result = np.empty(x.shape, x.dtype)
        if x.size:
            rows = blocks(x.shape[:-1], 2 * CACHED_ELEMENTS // x.shape[-1])
            for_each(lambda block: function(x[block], result[block], **options), rows, x.size)
        return result

    return run


@kernel
@_by_rows
def softmax(rows: Array, result: Array, *, beta: float = 1.0) -> None:
    np.subtract(rows, rows.max(-1, keepdims=True), out=result)
    if beta != 1:
        result *= beta
    np.exp(result, out=result)
    result *= 1 / result.sum(-1, keepdims=True)


@kernel
@_by_rows
def log_softmax(rows: Array, result: Array) -> None:
    np.subtract(rows, rows.max(-1, keepdims=True), out=result)
    result -= np.log(np.exp(result).sum(-1, keepdims=True))


@kernel
@_by_rows
def l2_normalization(rows: Array, result: Array) -> None:
    norm = np.sqrt(np.square(rows).sum(-1, keepdims=True))
    np.divide(rows, np.maximum(norm, _SMALLEST_NORM), out=result)


@kernel
def rfft2d(x: Array, lengths: Array) -> Array:
    sizes = integers(lengths)
    require(len(sizes) == 2 <= x.ndim, "it needs two lengths, and an operand of at least two axes")
    require(all(size > 0 and size.bit_count() == 1 for size in sizes), f"the lengths {sizes} are not powers of two")
    return np.fft.rfft2(x.astype(np.float64), sizes).astype(np.complex64)
