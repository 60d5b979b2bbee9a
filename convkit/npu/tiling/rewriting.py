"""Builds the graph in which the chosen chains run tile by tile. Each new op has its tile in `origin.tile`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from ...builder import Builder, Workspace
from ...builder.editor import macro_ops
from ...builder.inference import infer, scope_of
from ...errors import RuleError
from ...ir import Array, Graph, Op, Origin, Tensor, Tile, Undecided
from ...language.evaluation.bodies import evaluate
from ...language.evaluation.values import Refusal
from .choice import Chain
from .halos import Halos
from .regions import Grid, Region, Step, steps_backward, tiles_of

Box: TypeAlias = tuple[tuple[int, int], ...]  # where a tile starts and stops on each axis


class Piece(NamedTuple):
    """What a tensor of the tiled graph holds of a tensor of the untiled one."""

    whole: Tensor
    box: Box
    valid: Box  # the part of `box` with the right values


class TiledGraph(NamedTuple):
    graph: Graph
    pieces: dict[Tensor, Piece]  # for each result of a chain's own ops, and each joined result


def tile_graph(untiled: Graph, chains: Sequence[Chain], workspace: Workspace) -> TiledGraph:
    """`untiled` is left as it is."""
    graph, copies = untiled.copy()
    halos, pieces = Halos(graph, workspace), dict[Tensor, Piece]()
    replacements: dict[Op, list[Op]] = {}
    for number, chain in enumerate(chains):
        ops = halos.ops[chain.first : chain.last + 1]
        replacements |= {op: [] for op in ops}
        replacements[ops[-1]] = _ChainWriter(halos, number, pieces).write(ops, chain.grid)
    graph.ops = [new for op in graph.ops for new in replacements.get(op, [op])]
    originals = {copy: x for x, copy in copies.items()}
    return TiledGraph(graph, {x: piece._replace(whole=originals[piece.whole]) for x, piece in pieces.items()})


def slices(box: Box, outer: Box | None = None) -> tuple[slice, ...]:
    """The index of `box` in an array that holds `outer`, or else the whole tensor."""
    bases = [start for start, _ in outer] if outer else [0] * len(box)
    return tuple(slice(start - base, stop - base) for (start, stop), base in zip(box, bases, strict=True))


class _ChainWriter:
    def __init__(self, halos: Halos, number: int, pieces: dict[Tensor, Piece]) -> None:
        self.halos, self.workspace, self.number, self.pieces = halos, halos.workspace, number, pieces
        self.builder, self.ops = Builder(self.workspace), list[Op]()
        self.weights: dict[tuple[Tensor, Box], Tensor] = {}  # which all tiles share
        # Of the tile at hand:
        self.held: dict[Tensor, tuple[Tensor, Box]] = {}
        self.cuts: dict[tuple[Tensor, Box], Tensor] = {}

    def write(self, ops: Sequence[Op], grid: Grid) -> list[Op]:
        result, backward = ops[-1].outputs[0], [tiled for op in reversed(ops) if (tiled := self.halos.of(op))]
        steps = list(steps_backward(backward, result, tiles_of(result, [grid])))[::-1]
        assert len(steps) == len(ops)
        parts = []
        for tile in range(math.prod(grid)):
            self.held, self.cuts = {}, {}
            for step in steps:
                origin = step.tiled.op.origin._replace(tile=Tile(self.number, tile))
                self._run(step, tile, origin)
            parts.append(self._cut(result, _box(steps[-1].needed, tile), origin))
        origin = origin._replace(tile=Tile(self.number, None))
        for axis, count in reversed(list(enumerate(grid))):
            parts = [self._joined(parts[i : i + count], axis, origin) for i in range(0, len(parts), count)]
        self.ops[-1] = self.ops[-1].rewired({parts[0]: result})
        self.pieces.pop(parts[0], None)
        self.pieces[result] = Piece(result, _all_of(result), _all_of(result))
        return self.ops

    def _run(self, step: Step, tile: int, origin: Origin) -> None:
        op, box = step.tiled.op, _box(step.computed, tile)
        spec, sizes = self.halos.table[op.kind], [stop - start for start, stop in box]
        inputs: list[Tensor | None] = []
        given: dict[str, object] = {}
        for position, x in enumerate(op.inputs):
            read = step.reads.get(position)
            operand = x and self._cut(x, _box(read.inside, tile) if read else _all_of(x), origin)
            if read and operand:
                margins = np.stack([read.inside.start - read.padded.start, read.padded.stop - read.inside.stop], -1)
                if spec.tiling.margins:
                    given[spec.tiling.margins] = margins[tile].tolist()
                elif margins[tile].any():
                    operand = self._copied(origin, "tile_padded", operand, margins[tile].tolist())
            inputs.append(operand)
        options = op.options | dict(spec.tiling.unpadded) if step.is_unpadded[tile] else op.options
        try:
            scope = scope_of(self.builder, op, sizes=sizes)
            given |= {name: evaluate(value, scope) for name, value in spec.tiling.operands.items()}
            inputs = [self.builder.tensor(given[n], x.dtype) if x and n in given else x for n, x in spec.named(inputs)]
            inferred = infer(self.builder, Op(op.kind, inputs, [], options))
            if any(list(shape) != sizes for _, shape in inferred.types):
                raise Refusal(f"a tile has the shape {list(inferred.types[0][1])}, where its halo makes it {sizes}")
        except (Refusal, Undecided) as refusal:
            raise RuleError(f"the `tiling` of {op.kind} does not fit {op}: {refusal}{op.origin.place}") from None
        first = spec.data_inputs(inputs)[0] if inferred.is_unchanged and box != _all_of(op.outputs[0]) else None
        if first and not first.is_constant and _has_same_scale(first, op.outputs[0]):
            self.held[op.outputs[0]] = first, box  # as a pad does, away from the edges
            return
        outputs = [replace(x, shape=tuple(sizes), source=None, sizes=None) for x in op.outputs]
        self.ops.append(Op(op.kind, inputs, outputs, options, origin))
        for x, part in zip(op.outputs, outputs, strict=True):
            self.held[x], self.pieces[part] = (part, box), Piece(x, box, _box(step.needed, tile))

    def _cut(self, x: Tensor, box: Box, origin: Origin) -> Tensor:
        source, outer = self.held.get(x, (x, _all_of(x)))
        if box == outer:
            return source
        if x.is_constant:
            if (x, box) not in self.weights:
                self.weights[x, box] = _constant_part(x, slices(box))
            return self.weights[x, box]
        if (x, box) not in self.cuts:
            starts, sizes = [part.start for part in slices(box, outer)], [stop - start for start, stop in box]
            self.cuts[x, box] = self._copied(origin, "tile_of", source, starts, sizes)
        return self.cuts[x, box]

    def _joined(self, parts: list[Tensor], axis: int, origin: Origin) -> Tensor:
        if len(parts) == 1:
            return parts[0]
        ops = macro_ops(self.workspace, origin, "tiles_joined", parts[0], parts[1:], axis)
        if len(parts) > 2 and any(map(self.halos.refusal, ops)):  # a target may take only so many parts at once
            halves = parts[: len(parts) // 2], parts[len(parts) // 2 :]
            return self._joined([self._joined(half, axis, origin) for half in halves], axis, origin)
        self.ops += ops
        return ops[-1].outputs[0]

    def _copied(self, origin: Origin, hook: str, x: Tensor, *arguments: object) -> Tensor:
        self.ops += macro_ops(self.workspace, origin, hook, x, *arguments)
        return self.ops[-1].outputs[0]


def _box(region: Region, tile: int) -> Box:
    return tuple(zip(region.start[tile].tolist(), region.stop[tile].tolist(), strict=True))


def _all_of(x: Tensor) -> Box:
    return tuple((0, int(size)) for size in x.shape)


def _has_same_scale(x: Tensor, y: Tensor) -> bool:
    return (x.qparams if x.quantization else x.dtype) == (y.qparams if y.quantization else y.dtype)


def _constant_part(x: Tensor, index: tuple[slice, ...]) -> Tensor:
    part = Tensor.of(x.data[index])
    if own := x.quantization:

        def cut(values: Array) -> Array:
            return values[index[own.axis]] if values.size > 1 else values

        part.quantization = own._replace(scale=cut(own.scale), zero_point=cut(own.zero_point))
    return part
