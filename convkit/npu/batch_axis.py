"""Runs ops with the model's batch on the first axis of every tensor, wherever the source has moved it.

In memory, any tensor is [outer, batch, stride]. An op that treats all samples alike can run on [batch, outer, stride]
instead, and its layout rule says how. The way back is emitted too, and is pruned once all readers have moved.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ..builder import Builder
from ..builder.inference import op_scope
from ..ir import Op, Tensor
from ..language.evaluation.bodies import as_list, holds
from ..language.specs.layout import LayoutRule


class _Place(NamedTuple):
    """Where the batch lies in a shape. A batch of 1 lies before the first axis."""

    axis: int  # counted from the end, as in broadcasting
    step: int  # between samples, along that axis


class BatchAxis:
    def __init__(self, builder: Builder, batch: int) -> None:
        self.builder, self.batch = builder, batch
        self._ways_back: set[Op | None] = set()

    def moved_first(self, op: Op) -> list[Tensor] | None:
        """The op's results, worked out with the batch first. None if it is there already, or cannot be brought."""
        spec, builder = self.builder.table[op.kind], self.builder
        rule, named = spec.layout, list(spec.named(op.inputs))
        follows = [named[0][0]] if rule.permutation else rule.follows
        data = [x for name, x in named if x and name in follows and not x.is_constant]
        remapped = [*rule.axis, *rule.per_axis, *as_list(rule.permutation)]
        if (
            not data
            or op in self._ways_back
            or any(x and not x.is_constant for name, x in named if name in remapped)
            or not all(x.sizes is None and isinstance(x.count, int) and x.count for x in (*data, *op.outputs))
            or not (rule.when is None or holds(rule.when, op_scope(builder, spec, op.inputs, op.options)))
        ):
            return None
        given = {name: builder.values((dict(named) | op.options)[name]) for name in remapped}
        rank = len(op.outputs[0].shape)
        (place, *others), order = (
            {self._place(x, rank) for x in data},
            given[rule.permutation] if rule.permutation else range(rank),
        )
        if place is None or others:
            return None
        axis = rank + place.axis
        after = place._replace(axis=order.index(axis) - rank) if axis >= 0 else place
        is_first = all(len(x.shape) == rank and x.shape[:1] == (self.batch,) for x in (*data, *op.outputs))
        if is_first and axis <= 0 and order[0] == 0:
            return None
        if (new := self._remapped(rule, given, axis, _padded(data[0], rank))) is None:
            return None
        operands = [self._view(x, place, rank) if x and name in follows else new.get(name, x) for name, x in named]
        results = as_list(builder.emit(spec, operands, {name: new.get(name, x) for name, x in op.options.items()}))
        results = [self._put_back(x, old, after) for x, old in zip(results, op.outputs, strict=True)]
        return None if results == op.outputs else results

    def _stored(self, x: Tensor) -> tuple[Tensor, int]:
        """What holds the elements of `x` with the batch first, and the stride of the batch in `x`."""
        while x.producer and self.builder.table[x.producer.kind].layout.new_shape:
            x = x.producer.first_input
        if x.producer and x.producer in self._ways_back:
            return x.producer.first_input, int(x.shape[-1])
        return x, int(x.count) // self.batch

    def _place(self, x: Tensor, rank: int) -> _Place | None:
        if self.batch == 1:
            return _Place(-rank - 1, 1)
        stride, inner = self._stored(x)[1], 1
        for axis in range(-1, -len(x.shape) - 1, -1) if stride else ():
            if stride % inner == 0 and inner * x.shape[axis] % (stride * self.batch) == 0:
                return _Place(axis, stride // inner)
            inner *= int(x.shape[axis])
        return None

    def _remapped(self, rule: LayoutRule, given: dict[str, Any], axis: int, shape: list[int]) -> dict[str, Any] | None:
        """The op's arguments for one more axis in front. None if it works along the axis that holds the batch."""
        rank, new = len(shape), dict[str, Any]()
        if axis >= rank - rule.keeps_last:
            return None
        for name in rule.axis:
            axes = [a % max(rank, 1) + 1 for a in as_list(given[name])]
            if axis + 1 in axes or not rank:
                return None
            new[name] = axes if isinstance(given[name], list) else axes[0]
        for name in rule.per_axis:
            if name not in rule.idle:
                return None
            idle, entries = _idle_entry(rule.idle[name]), list(given[name])
            if axis >= 0:
                if entries[axis] != idle(shape[axis]):
                    return None
                entries[axis] = idle(shape[axis] // self.batch)
            new[name] = [idle(self.batch), *entries]
        for name in as_list(rule.permutation):
            new[name] = [0, *(a + 1 for a in given[name])]
        return new

    def _view(self, x: Tensor, place: _Place, rank: int) -> Any:
        shape = _padded(x, rank)
        if self.batch > 1 and shape[place.axis] > 1:
            stored = self._swapped(x, -1, self.batch, _stride(x, place)) if x.is_constant else self._stored(x)[0]
            shape[place.axis] //= self.batch
            return self.builder.call("with_shape", stored, [self.batch, *shape])
        return x if x.is_constant and len(x.shape) < rank else self.builder.call("with_shape", x, [1, *shape])

    def _put_back(self, x: Tensor, old: Tensor, place: _Place) -> Any:
        if self.batch > 1 and _stride(old, place) * self.batch < int(old.count):
            x = self._swapped(x, self.batch, -1, _stride(old, place))
            self._ways_back.add(x.producer)
        return self.builder.call("with_shape", x, list(old.shape))

    def _swapped(self, x: Tensor, *sizes: int) -> Any:
        return self.builder.call("transposed", self.builder.call("with_shape", x, list(sizes)), [1, 0, 2])


def _padded(x: Tensor, rank: int) -> list[int]:
    return [1] * (rank - len(x.shape)) + [int(size) for size in x.shape]


def _stride(x: Tensor, place: _Place) -> int:
    return place.step * int(math.prod(x.shape[len(x.shape) + place.axis + 1 :]))


def _idle_entry(entry: Any) -> Callable[[int], Any]:
    return lambda size: size if entry == "size" else entry
