"""Works out, from the end of a chain backward, which part of each tensor every tile needs.

All tiles are handled at once: each array has a row for each tile, and a column for each axis.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise, product
from typing import NamedTuple, TypeAlias

import numpy as np

from ...ir import Array, Tensor
from .halos import TiledOp

Grid: TypeAlias = tuple[int, ...]  # the number of tiles along each axis of a chain's result


class Region(NamedTuple):
    start: Array
    stop: Array

    @property
    def sizes(self) -> Array:
        return np.asarray(self.stop - self.start)

    def differs(self, other: "Region") -> Array:
        return np.asarray(((self.start != other.start) | (self.stop != other.stop)).any(1))

    def around(self, other: "Region") -> "Region":
        return Region(np.minimum(self.start, other.start), np.maximum(self.stop, other.stop))


class Read(NamedTuple):
    inside: Region  # of the operand
    padded: Region  # with the margins that are put around the tile, beyond the operand's edges


class Step(NamedTuple):
    """One op of a chain, on every tile."""

    tiled: TiledOp
    needed: Region  # of its results, by the ops that follow
    computed: Region  # more than that where the op pads for itself, which spoils a rim that nothing reads
    reads: Mapping[int, Read]  # by the operand's position
    is_unpadded: Array  # whether its own padding is turned off
    is_possible: Array


def shape_of(x: Tensor) -> Array:
    return np.array(x.shape, np.int64)


def whole(x: Tensor, tiles: int) -> Region:
    return Region(np.zeros((tiles, len(x.shape)), np.int64), np.repeat(shape_of(x)[None], tiles, 0))


def tiles_of(x: Tensor, grids: Iterable[Grid]) -> Region:
    """The tiles of each grid in turn, row by row, and as equal as can be."""
    tiles: list[Sequence[tuple[int, int]]] = []
    for grid in grids:
        edges = ([int(size) * i // count for i in range(count + 1)] for size, count in zip(x.shape, grid, strict=True))
        tiles += product(*map(pairwise, edges))
    ranges = np.array(tiles, np.int64)
    return Region(ranges[..., 0], ranges[..., 1])


def steps_backward(ops: Iterable[TiledOp], result: Tensor, tiles: Region) -> Iterator[Step]:
    """`ops` come last first. Stops at one that `result` does not depend on."""
    needs = {result: tiles}
    for tiled in ops:
        regions = [needs[x] for x in tiled.op.outputs if x in needs]
        if not regions:
            return
        needed = regions[0]
        for region in regions[1:]:
            needed = needed.around(region)
        yield (step := _step(tiled, needed))
        for position, x in enumerate(tiled.op.inputs):
            if x and not x.is_constant:
                region = step.reads[position].inside if position in step.reads else whole(x, len(tiles.start))
                needs[x] = needs[x].around(region) if x in needs else region


def _step(tiled: TiledOp, needed: Region) -> Step:
    op, tiles, lengths = tiled.op, len(needed.start), shape_of(tiled.op.outputs[0])
    is_split = needed.sizes < lengths
    is_possible = np.asarray(~is_split[:, tiled.whole_axes].any(1))
    windowed = [axis for own in tiled.halos.values() for axis, halo in enumerate(own) if halo and halo.window > 1]
    is_unpadded = np.asarray(is_split[:, windowed].any(1) & tiled.is_padded_ahead)
    has_margins = is_unpadded | tiled.takes_margins
    computed, reads = Region(needed.start.copy(), needed.stop.copy()), {}
    for position, halos in tiled.halos.items():
        x = op.inputs[position]
        assert x is not None
        padded, sizes = whole(x, tiles), shape_of(x)
        for axis, halo in enumerate(halos):
            if halo is None or halo.axis is None:
                continue
            own, window, stride, before, repeats = halo.axis, *halo[1:]
            start, stop = needed.start[:, axis], needed.stop[:, axis]
            if (window, stride, before, repeats, sizes[own]) != (1, 1, 0, 1, lengths[axis]):
                start, stop = start // repeats * stride - before, (stop - 1) // repeats * stride + window - before
                # An op pads a tile as it pads the whole, if whole strides are missing from both ends.
                ahead, behind = np.maximum(start, 0) // stride, np.maximum(sizes[own] - stop, 0) // stride
                start = np.where(has_margins, start, ahead * stride)
                stop = np.where(has_margins, stop, sizes[own] - behind * stride)
                computed.start[~has_margins, axis] = ahead[~has_margins] * repeats
                computed.stop[~has_margins, axis] = lengths[axis] - behind[~has_margins] * repeats
            padded.start[:, own], padded.stop[:, own] = start, stop
        reads[position] = Read(Region(np.maximum(padded.start, 0), np.minimum(padded.stop, sizes)), padded)
        is_possible &= (reads[position].inside.sizes > 0).all(1)  # a tile may lie wholly in a pad's margin
    return Step(tiled, needed, computed, reads, is_unpadded, is_possible)
