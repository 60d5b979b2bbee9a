"""Runs ops with the model's batch on the first axis of every tensor, wherever the source has moved it.

In memory, any tensor is [outer, batch, stride]. An op that treats all samples alike can run on [batch, outer, stride]
instead, and its layout rule says how. Ops that restore the old order follow, and are pruned if nothing reads them.
"""

import math
from typing import NamedTuple

from ..builder import Builder
from ..ir import Op, Tensor
from ..language.evaluation.bodies import as_list
from ..passes.layout.axis_rules import OpLayout
from ..passes.layout.orders import padded


class _Place(NamedTuple):
    """Where the batch lies in a shape. A batch of 1 lies before the first axis."""

    axis: int  # counted from the end, as in broadcasting
    step: int  # between samples, along that axis


class BatchAxis:
    def __init__(self, builder: Builder, batch: int) -> None:
        self.builder, self.batch = builder, batch
        self._restoring_ops: set[Op | None] = set()

    def moved_first(self, op: Op) -> list[Tensor] | None:
        """Emits the op with the batch first, and returns its results. None if it is first already, or cannot be."""
        layout, rank = OpLayout(self.builder, op), len(op.outputs[0].shape)
        rule, data = layout.rule, [x for x in layout.followers if not x.is_constant]
        if not data or rule.new_shape or op in self._restoring_ops or not layout.has_known_axes():
            return None
        is_sized = all(x.sizes is None and isinstance(x.count, int) and x.count for x in (*data, *op.outputs))
        if not is_sized or not layout.applies():
            return None
        place, *others = {self._place(x, rank) for x in data}
        order = layout.argument(rule.permutation) if rule.permutation else range(rank)
        if place is None or others:
            return None
        axis = rank + place.axis
        after = place._replace(axis=order.index(axis) - rank) if axis >= 0 else place
        is_first = all(len(x.shape) == rank and x.shape[:1] == (self.batch,) for x in (*data, *op.outputs))
        shape = padded(data[0].shape, rank)
        if (is_first and axis <= 0 and order[0] == 0) or not layout.leaves_alone(axis, shape):
            return None
        groups = [[], *([old] for old in range(len(shape)))]
        idle = {0: self.batch, axis + 1: shape[axis] // self.batch} if axis >= 0 else {0: self.batch}
        arguments = layout.on_new_axes(groups, lambda x: self._with_batch_first(x, place, rank), idle=idle)
        results = as_list(self.builder.emit(layout.spec, *arguments))
        results = [self._restored(x, old, after) for x, old in zip(results, op.outputs, strict=True)]
        return None if results == op.outputs else results

    def _stored(self, x: Tensor) -> tuple[Tensor, int]:
        """What holds the elements of `x` with the batch first, and the stride of the batch in `x`."""
        while x.producer and self.builder.table[x.producer.kind].layout.new_shape:
            x = x.producer.first_input
        if x.producer and x.producer in self._restoring_ops:
            return x.producer.first_input, int(x.shape[-1])
        return x, int(x.count) // self.batch

    def _place(self, x: Tensor, rank: int) -> _Place | None:
        if self.batch == 1:
            return _Place(-rank - 1, 1)
        stride, inner = self._stored(x)[1], 1
        for axis in range(-1, -len(x.shape) - 1, -1):
            if stride and stride % inner == 0 and inner * x.shape[axis] % (stride * self.batch) == 0:
                return _Place(axis, stride // inner)
            inner *= int(x.shape[axis])
        return None

    def _with_batch_first(self, x: Tensor, place: _Place, rank: int) -> Tensor:
        shape = [int(size) for size in padded(x.shape, rank)]
        if self.batch > 1 and shape[place.axis] > 1:
            stored = self._swapped(x, -1, self.batch, _stride(x, place)) if x.is_constant else self._stored(x)[0]
            shape[place.axis] //= self.batch
            return self.builder.reshape(stored, [self.batch, *shape])
        return x if x.is_constant and len(x.shape) < rank else self.builder.reshape(x, [1, *shape])

    def _restored(self, x: Tensor, old: Tensor, place: _Place) -> Tensor:
        if self.batch > 1 and _stride(old, place) * self.batch < int(old.count):
            x = self._swapped(x, self.batch, -1, _stride(old, place))
            self._restoring_ops.add(x.producer)
        return self.builder.reshape(x, old.shape)

    def _swapped(self, x: Tensor, *sizes: int) -> Tensor:
        return self.builder.transpose(self.builder.reshape(x, sizes), [1, 0, 2])


def _stride(x: Tensor, place: _Place) -> int:
    return place.step * int(math.prod(x.shape[len(x.shape) + place.axis + 1 :]))
