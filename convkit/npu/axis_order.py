"""Stores images channels-first for a device that wants that, with a transpose only where an op needs one."""

from dataclasses import replace

from ..builder import Builder, Workspace
from ..builder.editor import macro_ops
from ..ir import Graph, Op, Origin, Quantization, Shape, Tensor
from ..passes.layout.axis_rules import OpLayout, keeps_last_axes
from ..passes.layout.orders import Order, compose, identity, inverse, padded, permuted
from ..passes.layout.rebuild import Rebuilder
from .device import Device

CHANNELS_FIRST: Order = (0, 3, 1, 2)


def channels_first(graph: Graph, device: Device) -> tuple[Graph, dict[Op, Op]]:
    """Returns a channels-first copy of the graph, and the channels-last original of each image op in it."""
    rebuilder = _ChannelsFirst(device)
    return rebuilder.rebuild(graph, graph.ops), rebuilder.originals


def transposed(x: Tensor, order: Order, workspace: Workspace, origin: Origin, ops: list[Op]) -> Tensor:
    """Appends a transpose of `x` to `ops`, and returns its result."""
    ops += macro_ops(workspace, origin, "transposed", x, list(order))
    ops[-1].outputs[0].quantization = _transposed_quantization(x, order)
    return ops[-1].outputs[0]


class _ChannelsFirst(Rebuilder):
    """The device's image ops run channels-first, and every other op follows its largest operand if it can."""

    def __init__(self, device: Device) -> None:
        super().__init__(Builder(device.workspace))
        self.device, self.originals = device, dict[Op, Op]()

    def visit(self, op: Op) -> None:
        layout = OpLayout(self.builder, op)
        is_sized = not any(x and x.has_open_size for x in (*op.inputs, *op.outputs))
        if layout.rule.permutation and is_sized and not op.first_input.is_constant:
            own, stored = self._as_produced(op.first_input)
            step = tuple(layout.argument(layout.rule.permutation))
            self.copies[op.outputs[0]] = {compose(inverse(step), own): stored}
        elif layout.rule.is_fixed and len(op.outputs[0].shape) == 4 and not self.device.refusal(op):
            images = [x and (self.in_order(x, CHANNELS_FIRST) if len(x.shape) == 4 else x) for x in op.inputs]
            self.originals[self.append(op, images, op.options, CHANNELS_FIRST)] = op
        elif is_sized and (order := self._followed_order(layout)):
            self._follow(layout, order)
        else:
            operand = self._with_same_bytes if layout.rule.new_shape else self.as_written
            self.append(op, [x and operand(x) for x in op.inputs], op.options, None)

    def new_copy(self, x: Tensor, order: Order) -> Tensor:
        """The order may have more axes than `x`, which then gets unit axes in front."""
        own, stored = self._as_produced(x)
        added, shape = len(order) - len(own), padded(stored.shape, len(order))
        step = compose(inverse((*range(added), *(axis + added for axis in own))), order)
        if x.is_constant:
            quantization = _transposed_quantization(x, step, added)
            return replace(Tensor.of(x.data.reshape(shape).transpose(step)), quantization=quantization)
        if _keeps_bytes(shape, step):
            return self._reshaped(stored, permuted(shape, step))
        origin = self.workspace.provenance.origin
        return transposed(self._reshaped(stored, shape), step, self.workspace, origin, self.builder.ops)

    def _as_produced(self, x: Tensor) -> tuple[Order, Tensor]:
        return next(iter(self.copies_of(x).items()))

    def _reshaped(self, x: Tensor, shape: Shape) -> Tensor:
        if shape == x.shape:
            return x
        self.builder.ops += macro_ops(self.workspace, self.workspace.provenance.origin, "with_shape", x, list(shape))
        return self.builder.ops[-1].outputs[0]

    def _with_same_bytes(self, x: Tensor) -> Tensor:
        own, stored = self._as_produced(x)
        return stored if _keeps_bytes(x.shape, own) else self.as_written(x)

    def _followed_order(self, layout: OpLayout) -> Order | None:
        """The order of the op's largest operand, if the op can run in it."""
        leaders = [x for x in layout.followers if not x.is_constant]
        if not layout.rule.follows or not leaders or not layout.has_known_axes():
            return None
        order = self._as_produced(max(leaders, key=lambda x: (len(x.shape), x.nbytes)))[0]
        applies = "reduces" in layout.spec.traits or layout.applies()
        fits = len(layout.op.outputs[0].shape) <= len(order) and keeps_last_axes(layout.rule, order)
        return order if applies and fits and order != identity(len(order)) else None

    def _follow(self, layout: OpLayout, order: Order) -> None:
        def following(x: Tensor) -> Tensor:
            return x if x.is_constant and not x.shape else self.in_order(x, order)

        inputs, options = layout.on_new_axes([[axis] for axis in order], following, self.as_written)
        kept = list(order)
        if len(layout.op.outputs[0].shape) < len(order):  # a reduction that drops its axes
            kept = [axis for axis in order if axis not in layout.working_axes(len(order))]
        self.append(layout.op, inputs, options, tuple(map(sorted(kept).index, kept)))


def _transposed_quantization(x: Tensor, order: Order, added: int = 0) -> Quantization | None:
    """Moves the axis of per-channel parameters. `added` counts the unit axes that were put in front of `x`."""
    own = x.quantization
    return own._replace(axis=order.index(own.axis + added)) if own and own.scale.size > 1 else own


def _keeps_bytes(shape: Shape, order: Order) -> bool:
    moving = [axis for axis in order if shape[axis] != 1]
    return moving == sorted(moving)
