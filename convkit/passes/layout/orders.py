"""Axis orders. A tensor in order `o` is stored as `transpose(tensor, o)`."""

import math
from functools import cache, lru_cache
from typing import TypeAlias

from ...ir import Dim, Shape, Tensor, sizes

Order: TypeAlias = tuple[int, ...]
Groups: TypeAlias = list[tuple[list[int], list[int]]]
_TYPICAL_SIZE = 64


@cache
def identity(rank: int) -> Order:
    return tuple(range(rank))


@cache
def compose(first: Order, then: Order) -> Order:
    return tuple(first[axis] for axis in then)


@cache
def inverse(order: Order) -> Order:
    return tuple(order.index(axis) for axis in range(len(order)))


@cache
def trailing(order: Order, rank: int) -> Order:
    """The order that the last `rank` axes have among themselves."""
    return tuple(axis - (len(order) - rank) for axis in order if axis >= len(order) - rank)


def permuted(shape: Shape, order: Order) -> Shape:
    return tuple(shape[axis] for axis in order)


def padded(shape: Shape, rank: int) -> Shape:
    """The shape with unit axes in front, as broadcasting adds them."""
    return (1,) * (rank - len(shape)) + shape


def moving_axes(tensor: Tensor, order: Order) -> Order:
    """The order without unit axes. Two orders that agree in this differ by a reshape, which moves nothing."""
    return tuple(axis for axis in order if tensor.shape[axis] != 1)


def typical(size: Dim) -> int:
    """An estimate of a size that may be symbolic, for comparing costs."""
    return size if isinstance(size, int) else max(sizes.evaluate(size, {}, _TYPICAL_SIZE), 2)


@lru_cache(4096)
def reshape_groups(before: Shape, after: Shape) -> Groups | None:
    """Pairs the runs of axes that hold the same elements before and after a reshape. Unit axes are in none."""
    pending = [[axis for axis, size in enumerate(shape) if size != 1][::-1] for shape in (before, after)]
    groups: Groups = []
    while pending[0] and pending[1]:
        group = [pending[0].pop()], [pending[1].pop()]
        while True:
            counts = [math.prod(shape[a] for a in axes) for shape, axes in zip((before, after), group, strict=True)]
            side = int(typical(counts[0]) > typical(counts[1]))
            if counts[0] == counts[1] or not pending[side]:
                break
            group[side].append(pending[side].pop())
        if counts[0] != counts[1]:
            return None
        groups.append(group)
    return None if pending[0] or pending[1] or 0 in before else groups


@lru_cache(4096)
def through_reshape(before: Shape, after: Shape, order: Order) -> Order | None:
    """The order of a reshape's result if its operand is in `order`; None if that would tear a group apart."""
    groups = reshape_groups(before, after)
    if order == identity(len(before)):
        return identity(len(after))
    if groups is None:
        return None
    moving = [axis for axis in order if before[axis] != 1]
    groups = sorted(groups, key=lambda group: moving.index(group[0][0]))
    if [axis for group in groups for axis in group[0]] != moving:
        return None
    result = [axis for group in groups for axis in group[1]]
    for axis in (axis for axis, size in enumerate(after) if size == 1):
        # A unit axis is free to go anywhere. Beside its neighbour, it is most often where the next op wants it.
        later = next((other for other in range(axis + 1, len(after)) if other in result), None)
        result.insert(0 if axis == 0 else len(result) if later is None else result.index(later), axis)
    return tuple(result)
