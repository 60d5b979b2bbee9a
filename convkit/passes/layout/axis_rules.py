"""Interprets an op's layout rule, for every pass that runs an op on reordered, merged or added axes."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ...builder.builder import Builder
from ...builder.inference import cached_answer, scope_of
from ...errors import RuleError
from ...ir import Dim, Op, Shape, Tensor
from ...language.evaluation.bodies import as_list, holds
from ...language.evaluation.values import Refusal
from ...language.specs.layout import LayoutRule
from .orders import Order, identity


def keeps_last_axes(rule: LayoutRule, order: Order) -> bool:
    """Whether the order leaves in place the trailing axes that the op works on."""
    start = len(order) - rule.keeps_last
    return order[start:] == identity(len(order))[start:]


class OpLayout:
    """A layout rule together with the op that it is applied to."""

    def __init__(self, builder: Builder, op: Op) -> None:
        self.builder, self.op, self.spec = builder, op, builder.table[op.kind]
        self.rule = rule = self.spec.layout
        self.operands = list(self.spec.named(op.inputs))
        self.follower_names = [self.operands[0][0]] if rule.permutation else self.spec.followers

    @property
    def followers(self) -> list[Tensor]:
        """The operands whose axes change along with those of the results."""
        return [x for name, x in self.operands if x and name in self.follower_names]

    def applies(self) -> bool:
        """Whether the rule's `when` holds for this op."""
        op, when = self.op, self.rule.when

        def ask() -> bool:
            try:
                return holds(when, scope_of(self.builder, op))
            except Refusal as refusal:
                raise RuleError(f"the `layout` of {op.kind} in the op table fails: {refusal}") from None

        return when is None or cached_answer(self.builder, "layout", op, ask)

    def has_known_axes(self, allows_sizes: bool = False) -> bool:
        """Whether the operands that describe axes are constant. `allows_sizes` lets `per_axis` ones be symbolic."""
        rule = self.rule
        return all(
            allows_sizes and name in rule.per_axis and x.sizes is not None
            for name, x in self.operands
            if x and not x.is_constant and name in (*rule.axis, *rule.per_axis, rule.permutation)
        )

    def argument(self, name: str) -> Any:
        """The value of an operand or an option, as a number or a list."""
        return self.builder.values((dict(self.operands) | self.op.options)[name])

    def working_axes(self, rank: int) -> set[int]:
        """The axes that the op works along, as a sum does along those that it reduces."""
        named = {axis % rank for name in self.rule.axis for axis in np.ravel(self.argument(name)).tolist()}
        return named | set(range(rank - self.rule.keeps_last, rank))

    def axes_kept_apart(self, shapes: Sequence[Shape]) -> set[int]:
        """The axes that cannot be merged with a neighbour, given the shapes of the followers and results."""
        columns = list(enumerate(map(set, zip(*shapes, strict=False))))
        apart = self.working_axes(len(shapes[0]))
        if self.rule.per_axis:
            apart |= {axis for axis, sizes in columns if len(sizes) > 1}
            for name in self.rule.per_axis:  # a reversed axis keeps its size too
                entries = enumerate(self.argument(name))
                apart |= {axis for axis, entry in entries if entry not in (0, 1, [0, 0], shapes[0][axis])}
        elif not self.rule.axis:  # of two open sizes, either may turn out to be 1 and be broadcast
            apart |= {axis for axis, sizes in columns if len(sizes - {1}) > 1}
        return apart

    def leaves_alone(self, axis: int, shape: Shape) -> bool:
        """Whether the op treats all indices of an axis alike. The axis -1 is a new one, before the first."""
        rule = self.rule
        if (rule.axis and not shape) or axis in self.working_axes(len(shape)):
            return False
        return all(
            name in rule.idle and (axis < 0 or self.argument(name)[axis] == self._idle_entry(name, shape[axis]))
            for name in rule.per_axis
        )

    def _remapped(self, groups: Sequence[Sequence[int]], idle: Mapping[int, Dim]) -> dict[str, object]:
        """The new values of the operands and options that describe axes."""
        rule = self.rule
        places = np.array([new for _, new in sorted((old, i) for i, group in enumerate(groups) for old in group)])
        given = {name for name, x in self.operands if x} | self.op.options.keys()
        arguments = {name: places[self.argument(name)].tolist() for name in rule.axis if name in given}
        for name in given.intersection([*rule.per_axis, *as_list(rule.new_shape)]):
            entries = self.argument(name)
            arguments[name] = [
                self._idle_entry(name, idle[i]) if i in idle else _merged_entry([entries[axis] for axis in group])
                for i, group in enumerate(groups)
            ]
        if rule.permutation:
            added = [i for i, group in enumerate(groups) if not group]
            arguments[rule.permutation] = added + places[self.argument(rule.permutation)].tolist()
        return arguments

    def on_new_axes(
        self,
        groups: Sequence[Sequence[int]],
        following: Callable[[Tensor], Tensor],
        staying: Callable[[Tensor], Tensor] = lambda x: x,
        idle: Mapping[int, Dim] | None = None,
    ) -> tuple[list[Tensor | None], dict[str, object]]:
        """The op's operands and options for new axes, each of which merges a group of the old ones.

        An empty group adds an axis in front. `following` converts the followers, and `staying` the other operands.
        `idle` gives the sizes of new axes that the op is to leave alone.
        """
        arguments = self._remapped(groups, idle or {})

        def operand(name: str, x: Tensor) -> Tensor:
            if name in self.follower_names:
                return following(x)
            if name in arguments:
                return self.builder.local(self.builder.tensor(arguments[name], x.dtype))
            return staying(x)

        inputs = [x and operand(name, x) for name, x in self.operands]
        return inputs, {name: arguments.get(name, value) for name, value in self.op.options.items()}

    def _idle_entry(self, name: str, size: Dim) -> object:
        return size if self.rule.idle[name] == "size" else self.rule.idle[name]


def _merged_entry(entries: list[Dim]) -> object:
    """Sizes and repeats multiply. Pads are pairs, and only axes without any are merged."""
    return entries[0] if isinstance(entries[0], list) else math.prod(entries)
