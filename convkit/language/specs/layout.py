"""An op's layout rule: the axis orders that it can run in, and what must change for each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from .parsing import Entry, Expression, one_or_many, parsed


@dataclass(frozen=True, eq=False)
class LayoutRule:
    is_barrier: bool = True  # the op runs only in the order in which it was written
    is_fixed: bool = False  # a barrier that works on channels-last images
    follows: Sequence[str] = ()  # the operands that are permuted along with the results
    axis: Sequence[str] = ()  # the operands and options that hold axis numbers
    per_axis: Sequence[str] = ()  # the operands that hold one entry for each axis
    idle: Mapping[str, Expression] = field(default_factory=dict)  # their entry for an axis that is left alone
    keeps_last: int = 0  # how many trailing axes must stay in place
    new_shape: str | None = None  # of a reshape, the operand that holds it
    permutation: str | None = None  # of a transpose, the operand that holds it
    when: Expression | None = None  # the op is a barrier unless this holds

    @classmethod
    def of(cls, entry: Entry | str | None) -> "LayoutRule":
        if not entry or isinstance(entry, str):
            return cls(is_fixed=entry == "fixed")
        names = {role: one_or_many(entry.get(role)) for role in ("follows", "axis", "per_axis")}
        operands = {"new_shape": entry.get("regroups"), "permutation": entry.get("permutes")}
        return parsed(cls, entry, is_barrier=False, **names, **operands)
