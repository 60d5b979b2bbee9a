"""Turns the copy of a box between two tensors, each in its own layout, into what a DMA engine is told."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise, product
from operator import mul
from typing import NamedTuple

from ...errors import UnsupportedError
from ...ir import NUMPY_TYPES, Tensor
from ...ir.layouts import Stride

_MOST_DESCRIPTORS = 4096  # of one copy


class Descriptor(NamedTuple):
    """Copies `length` bytes at each turn of some nested loops, of which the outermost is listed first."""

    source_offset: int  # in bytes, from the start of its tensor
    target_offset: int
    length: int
    counts: tuple[int, ...]
    source_strides: tuple[int, ...]  # in bytes
    target_strides: tuple[int, ...]

    @property
    def bytes(self) -> int:
        return self.length * math.prod(self.counts)


class Box(NamedTuple):
    """A part of a tensor. Its axis i is the tensor's axis `order[i]`."""

    tensor: Tensor
    start: tuple[int, ...]  # along the tensor's own axes
    order: tuple[int, ...]

    @classmethod
    def of(cls, x: Tensor, start: tuple[int, ...] | None = None) -> "Box":
        return cls(x, start or (0,) * len(x.shape), tuple(range(len(x.shape))))


class _Loop(NamedTuple):
    turns: int
    source: int  # strides
    target: int


class _Nest(NamedTuple):
    source: int  # offsets
    target: int
    loops: Sequence[_Loop]


class _Axis(NamedTuple):
    stride: Stride
    start: int
    rest: int  # of the tensor, from there on

    def offset(self, index: int) -> int:
        return self.stride.offset(self.start + index)


def descriptors(
    source: Box, target: Box, sizes: Sequence[int], loops: int, max_count: int | None = None
) -> list[Descriptor]:
    """Each has just that many `loops`. Where the copy has more, those with the fewest turns are unrolled."""
    if not all(sizes):
        return []
    width, found = NUMPY_TYPES[source.tensor.dtype].itemsize, list[Descriptor]()
    for parts in product(*map(_along, _axes(source), _axes(target), sizes)):
        in_bytes = (_Loop(turns, a * width, b * width) for part in parts for turns, a, b in part.loops)
        *outer, run = _merged([*sorted(in_bytes, key=lambda loop: -loop.target), _Loop(width, 1, 1)])
        unrolled = sorted(outer, key=lambda loop: loop.turns)[: max(len(outer) - loops, 0)]
        if len(found) + (count := math.prod(loop.turns for loop in unrolled)) > _MOST_DESCRIPTORS:
            fault = f"a copy of {list(sizes)} would take {len(found) + count} DMA commands or more"
            raise UnsupportedError(f"{fault}, since it has {len(outer)} loops and the engine has {loops}")
        kept = [*[_Loop(1, 0, 0)] * (loops - len(outer)), *(loop for loop in outer if loop not in unrolled)]
        counts, source_strides, target_strides = (tuple(loop[i] for loop in kept) for i in range(3))
        for turns in product(*(range(loop.turns) for loop in unrolled)):
            first = width * sum(part.source for part in parts) + sum(map(mul, turns, (x.source for x in unrolled)))
            second = width * sum(part.target for part in parts) + sum(map(mul, turns, (x.target for x in unrolled)))
            found.append(Descriptor(first, second, run.turns, counts, source_strides, target_strides))
    if max_count is None:
        return found
    if (count := sum(math.prod(-(-n // max_count) for n in own.counts) for own in found)) > _MOST_DESCRIPTORS:
        raise UnsupportedError(
            f"a copy of {list(sizes)} would take {count} DMA commands, at a `max_count` of {max_count}"
        )
    return [piece for own in found for piece in _in_shorter_loops(own, max_count)]


def _in_shorter_loops(whole: Descriptor, most: int) -> Iterator[Descriptor]:
    for starts in product(*(range(0, count, most) for count in whole.counts)):
        yield whole._replace(
            source_offset=whole.source_offset + sum(map(mul, starts, whole.source_strides)),
            target_offset=whole.target_offset + sum(map(mul, starts, whole.target_strides)),
            counts=tuple(min(most, count - start) for count, start in zip(whole.counts, starts, strict=True)),
        )


def _axes(box: Box) -> list[_Axis]:
    shape = box.tensor.fixed_shape
    strides = box.tensor.layout.strides(shape)
    return [_Axis(strides[axis], box.start[axis], shape[axis] - box.start[axis]) for axis in box.order]


def _along(source: _Axis, target: _Axis, size: int) -> Iterator[_Nest]:
    """Cuts an axis wherever a block ends on either side. The pieces that repeat with the blocks form one loop."""
    sides = source, target
    block = source.stride.block
    if all(side.stride.block == block and side.start % block == 0 and side.rest == size for side in sides):
        size += -size % block  # the filling goes along, which makes the runs longer and fewer
    blocked = [side for side in sides if side.stride.block > 1]
    cuts = {i for side in blocked for i in range(-side.start % side.stride.block, size, side.stride.block)}
    period = math.lcm(*(side.stride.block for side in sides))
    alike: dict[tuple[int, int], list[int]] = {}
    for start, stop in pairwise(sorted({0, size, *cuts})):
        alike.setdefault((start % period, stop - start), []).append(start)
    for (_, length), starts in alike.items():
        repeats = _Loop(len(starts), *(side.stride.offset(period) for side in sides))
        inside = _Loop(length, *(side.stride.inner for side in sides))
        yield _Nest(source.offset(starts[0]), target.offset(starts[0]), [repeats, inside])


def _merged(loops: Sequence[_Loop]) -> list[_Loop]:
    """Joins each loop with the one inside it, if it goes on where that ends on both sides."""
    merged = [loops[-1]]
    for loop in (loop for loop in reversed(loops[:-1]) if loop.turns > 1):
        turns, source, target = merged[-1]
        if (loop.source, loop.target) == (turns * source, turns * target):
            merged[-1] = _Loop(loop.turns * turns, source, target)
        else:
            merged.append(loop)
    return merged[::-1]
