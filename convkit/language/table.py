"""The op table: what each target op is, as its entry and its traits declare it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

from ..graph import Op, Tensor
from .quantized import objections

_MERGED_BY_KEY = ("options", "fields", "defaults", "facts")


@dataclass(eq=False)
class OpSpec:
    name: str
    entry: dict[str, Any]  # the op's YAML mapping, with its traits' fields merged in
    _names_by_count: dict[int, list[str]] = field(default_factory=dict)

    @classmethod
    def build(cls, name: str, own: Mapping[str, Any], traits: Mapping[str, Mapping[str, Any]]) -> "OpSpec":
        entry: dict[str, Any] = {key: {} for key in _MERGED_BY_KEY}
        for layer in [*(traits.get(trait, {}) for trait in own.get("traits", [])), own]:
            entry |= {key: entry[key] | v if key in _MERGED_BY_KEY else v for key, v in layer.items()}
        return cls(name, entry)

    @cached_property
    def traits(self) -> frozenset[str]:
        return frozenset(self.entry.get("traits", ()))

    @cached_property
    def operands(self) -> dict[str, str]:
        """Name to type: T, index, state, any, or an element type."""
        return {name: kind.removesuffix("...") for name, kind in self.entry.get("operands", {}).items()}

    @cached_property
    def variadic(self) -> str | None:
        """The last operand, if it takes any number of tensors."""
        return next((name for name, kind in self.entry.get("operands", {}).items() if "..." in kind), None)

    @cached_property
    def options(self) -> dict[str, Any]:
        """Name to default; None marks an option that must be given."""
        return dict(self.entry["options"])

    @cached_property
    def layout(self) -> dict[str, Any]:
        """The layout rule; empty for an op that runs only in the order in which it was written."""
        rule = self.entry.get("layout")
        return rule if isinstance(rule, dict) else {}

    @cached_property
    def followers(self) -> list[str]:
        """The operands that take on the axis order that the op runs in."""
        follows = list(self.operands)[:1] if "regroups" in self.layout else self.layout.get("follows", [])
        return follows if isinstance(follows, list) else [follows]

    @property
    def has_fixed_layout(self) -> bool:
        """Whether it works on images, and only on channels-last ones."""
        return self.entry.get("layout") == "fixed"

    @property
    def is_virtual(self) -> bool:
        """Whether it exists only for patterns to match, and is written out as what it `means`."""
        return "means" in self.entry and not self.entry.get("custom")

    def without_limits(self) -> "OpSpec":
        return OpSpec(self.name, {key: value for key, value in self.entry.items() if key not in ("types", "max_rank")})

    def operand_names(self, count: int) -> list[str]:
        """The operand that each of an op's `count` inputs belongs to."""
        if count not in self._names_by_count:
            names = list(self.operands)
            self._names_by_count[count] = (names + names[-1:] * count)[:count]
        return self._names_by_count[count]

    def named(self, inputs: Sequence[Tensor | None]) -> Iterator[tuple[str, Tensor | None]]:
        return zip(self.operand_names(len(inputs)), inputs, strict=True)

    def data_inputs(self, inputs: Sequence[Tensor | None]) -> list[Tensor]:
        """The inputs of type T."""
        return [tensor for name, tensor in self.named(inputs) if tensor is not None and self.operands[name] == "T"]

    def entry_for(self, op: Op) -> dict[str, Any]:
        """The entry, with the version of the op's quantized form if that is the one in use."""
        form = self.entry.get("quantized", {})
        return self.entry | {"version": form["version"]} if "version" in form and op.is_quantized else self.entry

    def lacks_type(self, op: Op) -> str | None:
        """The op's data type, if that is a plain one and the runtime has no kernel for it."""
        if op.is_quantized:
            return None
        data = self.data_inputs(op.inputs)
        return data[0].dtype if data and data[0].dtype not in self.entry.get("types", [data[0].dtype]) else None

    def exceeds_rank(self, op: Op) -> bool:
        limit = self.entry.get("max_rank")
        return limit is not None and any(len(t.shape) > limit for t in (*op.inputs, *op.outputs) if t)

    def objection(self, op: Op) -> str | None:
        """Why the runtime would refuse `op`, if it would."""
        if dtype := self.lacks_type(op):
            return f"{self.name} has no kernel for {dtype}"
        if self.exceeds_rank(op):
            return f"{self.name} takes at most {self.entry['max_rank']} axes"
        if op.is_quantized and (complaint := next(objections(self, op), None)):
            return f"{self.name} {complaint}"
        return None


OpTable: TypeAlias = Mapping[str, OpSpec]


def any_has(trait: str, ops: Iterable[Op], table: OpTable) -> bool:
    return any(trait in table[op.kind].traits for op in ops)
