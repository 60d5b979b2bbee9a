"""Applies an op's layout rule: gives its operands and options for running it on reordered or merged axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...builder.builder import Builder
from ...ir import Op, Tensor


def on_new_axes(
    builder: Builder,
    op: Op,
    groups: Sequence[Sequence[int]],
    following: Callable[[Tensor], Tensor],
    staying: Callable[[Tensor], Tensor] = lambda x: x,
) -> tuple[list[Tensor | None], dict[str, Any]]:
    """Each new axis is a group of the old ones. The functions give the operands that follow, and all that do not."""
    spec = builder.table[op.kind]
    hold_axes = spec.layout.axis
    per_axis = [*spec.layout.per_axis, spec.layout.new_shape]
    places = np.array([place for _, place in sorted((axis, i) for i, group in enumerate(groups) for axis in group)])

    def remapped(name: str, value: Any) -> Any:
        if name in hold_axes:
            return places[value].tolist()
        if name in per_axis:  # pads are pairs, and only axes without any are merged
            return [value[g[0]] if isinstance(value[0], list) else math.prod(value[a] for a in g) for g in groups]
        return value

    def operand(name: str, x: Tensor) -> Tensor:
        if name in spec.followers:
            return following(x)
        if name in hold_axes or name in per_axis:
            return builder.local(builder.tensor(remapped(name, builder.values(x)), x.dtype))
        return staying(x)

    inputs = [x and operand(name, x) for name, x in spec.named(op.inputs)]
    return inputs, {name: remapped(name, value) for name, value in op.options.items()}
