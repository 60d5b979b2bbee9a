"""Stores images channels-first for a device that wants that, with a transpose only where an op needs one."""

from dataclasses import replace
from typing import Any

from ..builder import Workspace
from ..builder.editor import macro_ops
from ..ir import Graph, Op, Origin, Quantization, Shape, Tensor
from ..language.evaluation.bodies import holds
from ..passes.layout.axis_rules import on_new_axes
from ..passes.layout.orders import Order, compose, identity, inverse, permuted
from .device import Device

CHANNELS_FIRST: Order = (0, 3, 1, 2)


def channels_first(graph: Graph, device: Device) -> tuple[Graph, dict[Op, Op]]:
    """The graph as it is stored. Also, for each image op in it, the channels-last op that it stands for."""
    sweep = _Sweep(device)
    for op in graph.ops:
        sweep.visit(op)
    outputs = [sweep.stored(x, identity(len(x.shape))) for x in graph.outputs]
    stored = replace(graph, outputs=outputs, ops=sweep.ops)
    stored.prune()
    return stored, sweep.images


def transposed(x: Tensor, order: Order, workspace: Workspace, origin: Origin, ops: list[Op]) -> Tensor:
    """Appends the op that gives it to `ops`."""
    ops += macro_ops(workspace, origin, "transposed", x, list(order))
    ops[-1].outputs[0].quantization = _moved_grid(x, order)
    return ops[-1].outputs[0]


class _Sweep:
    def __init__(self, device: Device) -> None:
        self.device, self.workspace = device, device.workspace
        self.ops: list[Op] = []
        self.images: dict[Op, Op] = {}
        self._origin = Origin()
        self._copies: dict[Tensor, dict[Order, Tensor]] = {}  # as it was produced first

    def _own(self, x: Tensor) -> tuple[Order, Tensor]:
        return next(iter(self._copies.setdefault(x, {identity(len(x.shape)): x}).items()))

    def stored(self, x: Tensor, order: Order) -> Tensor:
        """`x` in an order, which may have more axes than it has."""
        (own, made), copies = self._own(x), self._copies[x]
        if order not in copies:
            added = len(order) - len(own)
            padded = (1,) * added + made.shape
            step = compose(inverse((*range(added), *(axis + added for axis in own))), order)
            if x.is_constant:
                grid = _moved_grid(x, step, added)
                copies[order] = replace(Tensor.of(x.data.reshape(padded).transpose(step)), quantization=grid)
            elif _keeps_bytes(padded, step):
                copies[order] = self._reshaped(made, permuted(padded, step))
            else:
                copies[order] = transposed(self._reshaped(made, padded), step, self.workspace, self._origin, self.ops)
        return copies[order]

    def _reshaped(self, x: Tensor, shape: Shape) -> Tensor:
        if shape == x.shape:
            return x
        self.ops += macro_ops(self.workspace, self._origin, "with_shape", x, list(shape))
        return self.ops[-1].outputs[0]

    def visit(self, op: Op) -> None:
        spec, self._origin = self.device.table[op.kind], op.origin
        self.workspace.begin(op.origin)
        rule, data = spec.layout, spec.data_inputs(op.inputs)
        constants = {name: x for name, x in spec.named(op.inputs) if x and x.is_constant}
        is_sized = not any(x and x.has_open_size for x in (*op.inputs, *op.outputs))
        is_image_op = spec.layout.is_fixed and len(op.outputs[0].shape) == 4
        if rule.permutation and is_sized and not data[0].is_constant:
            own, made = self._own(data[0])
            step = tuple(constants[rule.permutation].data.tolist())
            self._copies[op.outputs[0]] = {compose(inverse(step), own): made}
        elif is_image_op and not self.device.refusal(op):
            images = [x and (self.stored(x, CHANNELS_FIRST) if len(x.shape) == 4 else x) for x in op.inputs]
            self.images[self._append(op, images, op.options, CHANNELS_FIRST)] = op
        elif is_sized and (order := self._followed_order(op)):
            inputs, options = self._following(op, order)
            if len(op.outputs[0].shape) < len(order):  # a reduction that drops its axes
                gone = constants[rule.axis[0]].data % len(order)
                kept = [axis for axis in order if axis not in gone]
                order = tuple(map(sorted(kept).index, kept))
            self._append(op, inputs, options, order)
        else:
            self._append(op, [x and self._as_written(x, bool(rule.new_shape)) for x in op.inputs], op.options, None)

    def _as_written(self, x: Tensor, only_bytes_count: bool = False) -> Tensor:
        own, made = self._own(x)
        return made if only_bytes_count and _keeps_bytes(x.shape, own) else self.stored(x, identity(len(own)))

    def _followed_order(self, op: Op) -> Order | None:
        """The order of the op's largest operand, if the op can run in it."""
        spec = self.device.table[op.kind]
        rule, named = spec.layout, list(spec.named(op.inputs))
        leaders = [x for name, x in named if x and name in rule.follows and not x.is_constant]
        remapped = [*rule.axis, *rule.per_axis]
        if not leaders or not all(x.is_constant for name, x in named if x and name in remapped):
            return None
        order = self._own(max(leaders, key=lambda x: (len(x.shape), x.nbytes)))[0]
        rank, last = len(order), rule.keeps_last
        applies = "reduces" in spec.traits or rule.when is None or self.device.ask(holds, rule.when, op)
        fits = len(op.outputs[0].shape) <= rank and order[rank - last :] == identity(rank)[rank - last :]
        return order if applies and fits and order != identity(rank) else None

    def _following(self, op: Op, order: Order) -> tuple[list[Tensor | None], dict[str, Any]]:
        def in_order(x: Tensor) -> Tensor:
            return x if x.is_constant and not x.shape else self.stored(x, order)

        return on_new_axes(self.device.builder, op, [[axis] for axis in order], in_order, self._as_written)

    def _append(self, op: Op, inputs: list[Tensor | None], options: dict[str, Any], order: Order | None) -> Op:
        outputs = []
        for x in op.outputs:
            own = identity(len(x.shape)) if order is None else order
            outputs.append(replace(x, shape=permuted(x.shape, own)))
            self._copies[x] = {own: outputs[-1]}
        self.ops.append(Op(op.kind, inputs, outputs, options, op.origin))
        return self.ops[-1]


def _moved_grid(x: Tensor, order: Order, added: int = 0) -> Quantization | None:
    grid = x.quantization
    return grid._replace(axis=order.index(grid.axis + added)) if grid and grid.scale.size > 1 else grid


def _keeps_bytes(shape: Shape, order: Order) -> bool:
    moving = [axis for axis in order if shape[axis] != 1]
    return moving == sorted(moving)
