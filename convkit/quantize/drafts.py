"""A draft: one choice of ranges, widths and weights for an all-integer network."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial

from ..ir import Op, QParams, Tensor
from .headroom import Headroom
from .layers import Layer
from .network import Change, Network, Rounding
from .ranges import Spans
from .sharing import Group


@dataclass(frozen=True, eq=False)
class Draft:
    seen: dict[str, Spans]  # by type, the ranges that all the samples call for
    expected: dict[str, Spans]  # the same without the held-out ones
    cut: Spans  # beyond which nothing is worth keeping in 8 bits
    layers: dict[Op, Layer]  # the others keep their float weights
    wide: frozenset[Group]
    centred: frozenset[Group]  # whose zero point must be 0
    is_fitted: bool = False
    headroom: Headroom | None = None

    @cached_property
    def _stretch(self) -> dict[Group, float]:
        return self.headroom.factors(self.wide) if self.headroom else {}

    @property
    def groups(self) -> list[Group]:
        return list(self.seen["i8"])

    def grid(self, group: Group) -> QParams:
        return self._grid(group, self.seen)

    def narrow_grid(self, group: Group) -> QParams:
        """For an 8-bit kernel or port beside a 16-bit tensor, whose range has more room than 8 bits can spare."""
        return QParams.from_range(*self.seen["i8"][group], "i8")

    def _grid(self, group: Group, ranges: dict[str, Spans]) -> QParams:
        dtype = "i16" if group in self.wide else "i8"
        low, high = ranges[dtype][group]
        if group.fixed and dtype in group.fixed:
            return QParams(dtype, group.fixed[dtype][0], int(group.fixed[dtype][1]))
        if group in self.cut and group not in self.wide:
            low, high = max(low, self.cut[group][0]), min(high, self.cut[group][1])
        if self.headroom and group in self._stretch:
            low, high = self.headroom.stretched(group, (low, high), self._stretch[group])
        if group in self.centred and dtype == "i8":
            return QParams.symmetric_int8(max(-low, high))
        if group.is_whole:
            return QParams.power_of_two(low, high, dtype)
        return QParams.from_range(low, high, dtype)

    def change(self, group: Group) -> Change:
        """Also clips where the grid would end without the held-out samples, so that they stand for unseen ones."""
        rounded = partial(self.grid(group).fake_quantize, clip=self._grid(group, self.expected).range)
        return Change(dict.fromkeys(group.entries, rounded), {})

    @property
    def rounding(self) -> Rounding:
        return {tensor: rounded for group in self.groups for tensor, rounded in self.change(group).rounding.items()}

    def widened(self, more: Iterable[Group]) -> "Draft":
        return replace(self, wide=self.wide.union(more))


def delicate(network: Network, ops: list[Op]) -> set[Tensor]:
    """A norm's statistics, and the running sum that it reads, where outliers leave 8 bits too few steps."""
    tensors: set[Tensor] = set()
    for op in reversed(ops):
        inputs = network.activations(op)
        is_affine = network.form(op).adds or (network.has(op, "broadcasts") and len(inputs) == 1)
        is_second_step = network.has(op, "reduces") and any(x.producer and x.producer.kind == op.kind for x in inputs)
        if network.says(op, "delicate") or ((is_affine or is_second_step) and op.outputs[0] in tensors):
            tensors.update(inputs, op.outputs)
    return tensors
