"""Kernels that read, write or produce indices."""

import math
from functools import partial

import numpy as np

from ..ir import NUMPY_TYPES, Array
from .registry import KERNELS, axis_of, extremes, integers, kernel, require

_BOXES_AT_A_TIME = 128


def _checked(indices: Array, size: int) -> Array:
    if indices.size:
        for extreme in (int(indices.min()), int(indices.max())):
            require(0 <= extreme < size, f"index {extreme} is out of range for an axis of {size}")
    return indices.astype(np.intp, copy=False)


def _coordinates(indices: Array, shape: tuple[int, ...]) -> tuple[Array, ...]:
    """An index into an array of `shape` that has been given a new first axis, so that it is never empty."""
    require(indices.ndim and indices.shape[-1] <= len(shape), f"indices of {indices.shape} cannot address {shape}")
    rows = indices.reshape(math.prod(indices.shape[:-1]), indices.shape[-1])
    return np.zeros(len(rows), np.intp), *map(_checked, rows.T, shape)


@kernel
def gather(x: Array, indices: Array, *, axis: int = 0, batch_dims: int = 0) -> Array:
    axis = axis_of(axis, x.ndim)
    batch_dims += indices.ndim if batch_dims < 0 else 0
    batch, picked = indices.shape[:batch_dims], indices.shape[batch_dims:]
    require(0 <= batch_dims <= axis and x.shape[:batch_dims] == batch, "the batch axes of the operands differ")
    rows = _checked(indices, x.shape[axis]).reshape(*batch, math.prod(picked))
    # Unlike `take`, indexing does not first copy a strided or unaligned table.
    leading = np.indices((*batch, 1), np.intp, sparse=True)[:-1]
    found: Array = np.moveaxis(x, axis, batch_dims)[(*leading, rows)]
    return np.moveaxis(found, batch_dims, axis).reshape(x.shape[:axis] + picked + x.shape[axis + 1 :])


@kernel
def gather_nd(x: Array, indices: Array) -> Array:
    found = x[None][_coordinates(indices, x.shape)]
    return found.reshape(indices.shape[:-1] + found.shape[1:])


@kernel
def scatter_nd(indices: Array, updates: Array, target: Array) -> Array:
    result = np.zeros(integers(target), updates.dtype)
    places = _coordinates(indices, result.shape)
    piece = result.shape[indices.shape[-1] :]
    require(updates.shape == indices.shape[:-1] + piece, f"updates of {updates.shape} do not match the indices")
    np.add.at(result[None], places, updates.reshape(len(places[0]), *piece))
    return result


def _segments(combine: np.ufunc, x: Array, indices: Array, segment_count: Array) -> Array:
    require(x.shape[: indices.ndim] == indices.shape, f"indices of {indices.shape} do not lead {x.shape}")
    lowest, highest = extremes(x.dtype, finite=True)
    start = lowest if combine is np.maximum else highest if combine is np.minimum else combine.identity
    result = np.full((segment_count.item(), *x.shape[indices.ndim :]), start, x.dtype)
    kept = indices >= 0
    combine.at(result, _checked(indices[kept], len(result)), x[kept])
    return result


KERNELS.update(
    UNSORTED_SEGMENT_SUM=partial(_segments, np.add),
    UNSORTED_SEGMENT_PROD=partial(_segments, np.multiply),
    UNSORTED_SEGMENT_MAX=partial(_segments, np.maximum),
    UNSORTED_SEGMENT_MIN=partial(_segments, np.minimum),
)


@kernel
def one_hot(indices: Array, depth: Array, on_value: Array, off_value: Array, *, axis: int = -1) -> Array:
    require(depth.item() >= 0, "the depth is negative")
    require(axis >= -1, f"axis {axis} is negative, which only -1 may be")
    hot = np.moveaxis(indices[..., None] == np.arange(depth.item()), -1, axis)
    return np.where(hot, on_value.reshape(()), off_value.reshape(()))


@kernel
def where(x: Array) -> Array:
    return np.argwhere(x).astype(np.int64, copy=False)


@kernel
def unique(x: Array, *, idx_out_type: str = "i32") -> list[Array]:
    require(x.ndim == 1, "the operand must have one axis")
    _, first, inverse = np.unique(x, return_index=True, return_inverse=True)
    appearance = np.argsort(first)
    return [x[first[appearance]], np.argsort(appearance)[inverse].astype(NUMPY_TYPES[idx_out_type])]


@kernel
def range_(start: Array, limit: Array, delta: Array) -> Array:
    require(start.ndim == limit.ndim == delta.ndim == 0, "the operands must have no axes")
    require(delta != 0, "delta is zero")
    require(start <= limit if delta > 0 else start >= limit, f"delta {delta} points from {start} away from {limit}")
    if start.dtype.kind == "f":
        count = math.ceil(abs((limit - start) / delta))
    else:
        count = -((int(start) - int(limit)) // int(delta))
    # The runtime adds delta again and again, and in float the rounding adds up.
    steps = np.full(count, delta)
    steps[:1] = start
    return steps.cumsum(dtype=start.dtype)


@kernel
def topk_v2(x: Array, k: Array) -> list[Array]:
    size = x.shape[-1]
    require(0 <= k.item() <= size, f"k is {k.item()} for an axis of {size}")
    keys = np.fmax(x, -np.inf) if x.dtype.kind == "f" else x  # the runtime ranks NaN last
    # Sorting the reversed row needs no negation, which would wrap integers.
    order = size - 1 - np.argsort(keys[..., ::-1], kind="stable")[..., ::-1][..., : k.item()]
    return [np.take_along_axis(x, order, -1), order.astype(np.int32)]


@kernel
def non_max_suppression_v4(
    boxes: Array, scores: Array, limit: Array, iou_threshold: Array, score_threshold: Array
) -> list[Array]:
    require(scores.ndim == 1 and boxes.shape == (len(scores), 4), "it needs boxes of [n, 4] and scores of [n]")
    require(limit.ndim == iou_threshold.ndim == score_threshold.ndim == 0, "limit and thresholds must have no axes")
    low, high = np.minimum(boxes[:, :2], boxes[:, 2:]).T, np.maximum(boxes[:, :2], boxes[:, 2:]).T
    areas = (high - low).prod(axis=0)
    waiting = np.flatnonzero(scores > score_threshold)
    # The runtime takes equal scores in the order of its C++ library's heap, which is not imitated here.
    waiting = waiting[np.argsort(-scores[waiting], kind="stable")]
    selected, count = np.zeros(limit.item(), np.int32), 0
    most = min(len(selected), len(waiting))

    def suppresses(some: Array, others: Array) -> Array:
        width, height = (
            (np.minimum(end[some, None], end[others]) - np.maximum(start[some, None], start[others])).clip(0, np.inf)
            for start, end in zip(low, high, strict=True)
        )
        shared = width * height
        overlap = np.where(shared > 0, shared / (areas[some, None] + areas[others] - shared), 0)
        return np.asarray(overlap >= iou_threshold)

    # A few boxes at a time, since most are never reached.
    while count < most and len(waiting):
        batch, waiting = waiting[:_BOXES_AT_A_TIME], waiting[_BOXES_AT_A_TIME:]
        batch = batch[~suppresses(selected[:count], batch).any(axis=0)]
        spares, is_left = ~suppresses(batch, batch), np.ones(len(batch), bool)
        # As in the runtime, a box leaves only by overlapping itself, so one of no area is selected again and again.
        while count < most and len(batch) and is_left[best := is_left.argmax()]:
            selected[count] = batch[best]
            count += 1
            is_left &= spares[best]
    return [selected, np.array(count, np.int32)]
