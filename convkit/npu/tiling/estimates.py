"""Estimates the memory and the work of each op on its own, and of each chain on each grid of tiles.

A chain is a run of ops that can all be tiled, and of which later ops read only the last result.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from itertools import pairwise, takewhile
from typing import NamedTuple

import numpy as np

from ...ir import NUMPY_TYPES, Array, Graph, Op, Tensor
from ..memory.arena import lifetimes
from .halos import Halos
from .regions import Grid, Region, Step, steps_backward, tiles_of, whole

_LONGEST_CHAIN = 40  # ops
_MOST_TILED_OPS = 512  # of one chain, in all its tiles
_STRIPS = (2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 28, 32, 64)  # tiles along one axis
_SQUARES = ((2, 2), (3, 2), (3, 3), (4, 3), (4, 4), (5, 5), (6, 6), (8, 8))  # along two neighbouring axes


class Memory(NamedTuple):
    """How a runtime uses its arena."""

    is_in_place: Callable[[Op], bool] = lambda op: False  # whether a result takes the place of a spent operand
    is_outside: Callable[[Op], bool] = lambda op: False  # whether the op runs in another memory
    keeps_inputs: bool = False  # to the end of the run
    op_bytes: int = 0  # that it keeps for each op
    channel_bytes: Callable[[Op], int] = lambda op: 0  # and beyond those, for all the channels of this op
    is_local: bool = False  # a tile's operands are copied into it, and whole tensors may lie elsewhere
    holds_weights: bool = False  # of the op that is running


@dataclass
class Estimates:
    """Each array has an element for each candidate, in the order of `last`."""

    first: Array  # its ops, as positions in `Halos.ops`
    last: Array
    grid: Array  # of tuples; empty for an op that is left as it is
    tiles: Array  # likewise 0
    peak: Array  # bytes of all the model's tensors that are live at once
    tile_peak: Array  # bytes of one tile's tensors that are live at once
    kept: Array  # bytes that the runtime keeps for its ops
    multiplications: Array
    computed: Array  # bytes that its ops write, copies included
    traffic: Array  # bytes that it reads from whole tensors, and writes to them; weights do not count
    ops: Array
    weights: Array  # bytes that its ops read, in all tiles
    weight_peak: Array  # the most that one of them reads


def estimate(graph: Graph, halos: Halos, memory: Memory) -> Estimates:
    estimator = _Estimator(graph, halos, memory)
    parts = [part for last in range(len(halos.ops)) for part in (estimator.untiled(last), *estimator.chains(last))]
    return Estimates(*(np.concatenate([getattr(part, own.name) for part in parts]) for own in fields(Estimates)))


class _Estimator:
    def __init__(self, graph: Graph, halos: Halos, memory: Memory) -> None:
        self.ops, self.memory = halos.ops, memory
        self.tiled = [halos.of(op) for op in self.ops]
        self.multiplications = [halos.multiplications(op) for op in self.ops]
        self.channel_bytes = [memory.channel_bytes(op) for op in self.ops]
        self.is_in_place = [memory.is_in_place(op) for op in self.ops]
        late = [*graph.outputs, *(graph.inputs if memory.keeps_inputs else ())]
        lives = lifetimes([*((op.inputs, op.outputs) for op in self.ops), ([], [])], graph.inputs, late)
        self.last_use = {x: last for x, (_, last) in lives.items() if x not in halos.weights}
        self.live = np.zeros(len(self.ops) + 1, np.int64)  # bytes, ahead of each op
        for x, last in self.last_use.items():
            self.live[lives[x][0] + bool(x.producer) : last + 1] += x.nbytes

    def untiled(self, i: int) -> Estimates:
        op = self.ops[i]
        operands = {x for x in op.inputs if x and x in self.last_use}
        read, written = (sum(x.nbytes for x in tensors) for tensors in (operands, op.outputs))
        reuses = self.is_in_place[i] and any(x.nbytes == written and self.last_use[x] == i for x in operands)
        added, kept = 0 if reuses else written, self.memory.op_bytes + self.channel_bytes[i]
        weights = sum(x.nbytes for x in op.inputs if x and x not in self.last_use)
        peak, own_peak, weight_peak = self.live[i] + added, read + added + weights * self.memory.holds_weights, weights
        if self.memory.is_outside(op):
            peak = own_peak = weight_peak = 0
        figures = (0, peak, own_peak, kept, self.multiplications[i], written, read + written, 1, weights, weight_peak)
        return Estimates(np.array([i]), np.array([i]), _objects([()]), *(np.array([n], np.int64) for n in figures))

    def chains(self, last: int) -> Iterator[Estimates]:
        """Those that end with this op, each an op longer than the one before."""
        end, result = self.tiled[last], self.ops[last].outputs[0]
        if end is None or len(end.op.outputs) > 1:
            return
        grids = _grids(result, end.whole_axes)
        counts, tiles = np.array([math.prod(grid) for grid in grids]), tiles_of(result, grids)
        starts, written = np.cumsum(counts) - counts, _bytes(result, tiles)
        finished = np.cumsum(written) - written  # by the earlier tiles of the same grid
        finished -= np.repeat(finished[starts], counts)
        joins = np.array([sum(count > 1 for count in grid) for grid in grids])  # copies of the result

        def is_inner(i: int) -> bool:
            return i == last or all(self.last_use[x] <= last for x in self.ops[i].outputs)

        reach = takewhile(lambda i: self.tiled[i] and is_inner(i), range(last, max(last - _LONGEST_CHAIN, -1), -1))
        ops = [tiled for i in reach if (tiled := self.tiled[i])]
        chain, is_possible = _Chain(self, last, len(written)), np.ones(len(grids), bool)
        for length, step in enumerate(steps_backward(ops, result, tiles), 1):
            is_possible &= np.logical_and.reduceat(step.is_possible, starts) & (counts * length <= _MOST_TILED_OPS)
            chain.prepend(step)
            tile_peak, first = chain.peak(), last + 1 - length
            running = self.live[first] + np.maximum.reduceat(finished + tile_peak, starts)
            peak = np.maximum(running, self.live[last + 1] + result.nbytes * (joins > 0))
            multiplications, channel_bytes, computed, read, count, weights = np.add.reduceat(chain.totals(), starts, 1)
            figures = (
                *(np.full(len(grids), i) for i in (first, last)),
                _objects(grids),
                counts,
                peak,
                np.maximum.reduceat(tile_peak, starts),
                channel_bytes + (count + joins) * self.memory.op_bytes,
                multiplications,
                computed + joins * result.nbytes,
                read + result.nbytes,
                count + joins,
                weights,
                np.maximum.reduceat(chain.weight_peak(), starts),
            )
            yield Estimates(*(array[is_possible] for array in figures))


class _Chain:
    """The figures of each tile of a chain that grows toward the inputs. Row i is for the i-th op from its end."""

    def __init__(self, estimator: _Estimator, last: int, tiles: int) -> None:
        self.estimator, self.last, self.tiles = estimator, last, tiles
        self.steps: list[Step] = []
        self.inner: dict[Tensor, Region] = {}  # what the chain computes of each
        self.passing = np.zeros((_LONGEST_CHAIN, tiles), np.int64)  # bytes that wait for a later op
        self.own = np.zeros((_LONGEST_CHAIN, tiles), np.int64)  # the peak of the op's own operands and results
        self.sums = np.zeros((_LONGEST_CHAIN, 6, tiles), np.int64)

    def prepend(self, step: Step) -> None:
        row, results = len(self.steps), step.tiled.op.outputs
        self.steps.append(step)
        for x in results if row else ():
            self.inner[x] = step.computed
            self.passing[self.last - self.estimator.last_use[x] + 1 : row] += _bytes(x, step.computed)
        for i, other in enumerate(self.steps):
            if i == row or any(x in results for x in other.tiled.op.inputs):
                self._count(i, other)

    def peak(self) -> Array:
        return np.asarray((self.passing[: len(self.steps)] + self.own[: len(self.steps)]).max(0))

    def weight_peak(self) -> Array:
        return np.asarray(self.sums[: len(self.steps), -1].max(0))

    def totals(self) -> Array:
        """Multiplications, bytes kept for channels, computed and read from whole tensors, ops, and bytes of weights."""
        return np.asarray(self.sums[: len(self.steps)].sum(0))

    def _count(self, row: int, step: Step) -> None:
        estimator, i, op = self.estimator, self.last - row, step.tiled.op
        zeros = np.zeros(self.tiles, np.int64)
        spent = {x: _bytes(x, self.inner[x]) for x in op.inputs if x and x in self.inner and estimator.last_use[x] == i}
        live = peak = sum(spent.values(), zeros)
        computed = read = reusable = weights = zeros
        ops, written = zeros + 1, sum((_bytes(x, step.computed) for x in op.outputs), zeros)
        for position, x in enumerate(op.inputs):
            if x is None:
                continue
            inside, padded = step.reads.get(position) or (whole(x, self.tiles),) * 2
            if x not in estimator.last_use:
                weights = weights + _bytes(x, inside)
                continue
            if position not in step.reads and not estimator.memory.is_local:
                continue
            held, size = spent.pop(x, zeros), _bytes(x, inside)
            read = read + size * (x not in self.inner)
            is_loaded = estimator.memory.is_local and x not in self.inner
            copies = [size * (is_loaded | inside.differs(self.inner.get(x) or whole(x, 1)))]
            if step.tiled.is_padded_ahead:
                copies.append(_bytes(x, padded) * padded.differs(inside))
            for copy in copies:  # each frees the one before
                peak = np.maximum(peak, live + copy)
                live, held = np.where(copy, live + copy - held, live), np.where(copy, copy, held)
                computed, ops = computed + copy, ops + (copy > 0)
            reusable = np.maximum(reusable, held * (held == written) * estimator.is_in_place[i])
        peak = np.maximum(peak, live + written - reusable + weights * estimator.memory.holds_weights)
        result, sizes = op.outputs[0], step.computed.sizes
        if row == 0:  # the rim is cut off before the tiles are joined
            copy = _bytes(result, step.needed) * step.needed.differs(step.computed)
            peak, computed, ops = np.maximum(peak, written + copy), computed + copy, ops + (copy > 0)
        multiplications = sizes.prod(1) * (estimator.multiplications[i] // int(result.count))
        channel_bytes = estimator.channel_bytes[i] * sizes[:, -1] // int(result.shape[-1])
        self.own[row], self.sums[row] = peak, (multiplications, channel_bytes, computed + written, read, ops, weights)


def _grids(result: Tensor, whole_axes: Sequence[int]) -> list[Grid]:
    sizes = {axis: int(size) for axis, size in enumerate(result.shape) if size != 1 and axis not in whole_axes}
    splits = [{}, *({axis: count} for axis in sizes for count in _STRIPS)]
    splits += [dict(zip(axes, counts, strict=True)) for axes in pairwise(sizes) for counts in _SQUARES]
    fitting = (split for split in splits if all(count <= sizes[axis] for axis, count in split.items()))
    return [tuple(split.get(axis, 1) for axis in range(len(result.shape))) for split in fitting]


def _bytes(x: Tensor, region: Region) -> Array:
    sizes = region.sizes
    if x.layout.blocks:
        sizes = sizes + -sizes % x.layout.block_sizes(len(x.shape))
    return np.asarray(sizes.prod(1) * NUMPY_TYPES[x.dtype].itemsize)


def _objects(grids: Sequence[Grid]) -> Array:
    return np.fromiter(grids, object, len(grids))
