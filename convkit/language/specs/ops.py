"""The op table: what each target op is, as its entry and its traits declare it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from ...ir import Op, Tensor
from .layout import LayoutRule
from .parsing import Entry, Expression, one_or_many, parsed
from .quantization import QuantizationSpec

_MERGED_BY_KEY = ("options", "fields", "defaults", "facts")


@dataclass(frozen=True, eq=False)
class TilingRule:
    """How an op runs on a tile. docs/tiling.md explains each field."""

    halo: Mapping[str, Expression] = field(default_factory=dict)
    operands: Mapping[str, Expression] = field(default_factory=dict)
    margins: str | None = None
    unpadded: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class OpSpec:
    """docs/op-table.md explains each field, under the same name."""

    name: str
    traits: frozenset[str]
    facts: Mapping[str, object]

    # Its arguments
    operands: Mapping[str, str]  # name to type: T, index, state, any, or an element type
    variadic: str | None  # the last operand, if it takes any number of tensors
    defaults: Mapping[str, Expression]
    options: Mapping[str, object]  # name to default; None marks an option that must be given
    requires: Sequence[Expression]

    # What the passes and the file need
    layout: LayoutRule
    tiling: TilingRule
    quantized: QuantizationSpec
    fields: Mapping[str, str | list[str]]
    table: str | None = None
    custom: bool = False
    version: Expression | None = None
    types: Sequence[str] | None = None
    max_rank: int | None = None
    multiplications: Expression | None = None

    # Its results
    shape: Expression | None = None
    shapes: Expression | None = None
    dtype: Expression | None = None
    bounds: Expression | None = None
    value: Expression | None = None
    on_sizes: Expression | None = None
    unchanged_when: Expression | None = None
    magnitude: Expression | None = None
    index_limit: Expression | None = None
    singular_in: Sequence[str] = ()

    # Its decompositions
    means: Expression | None = None
    one_by_one: Expression | None = None

    _names_by_count: dict[int, list[str]] = field(default_factory=dict)

    @classmethod
    def of(cls, name: str, own: Entry, traits: Mapping[str, Entry], quantized: Entry | None) -> "OpSpec":
        layers = [*(traits.get(trait, {}) for trait in own.get("traits", [])), own]
        entry = {key: value for layer in layers for key, value in layer.items()}
        for key in _MERGED_BY_KEY:
            entry[key] = {inner: value for layer in layers for inner, value in layer.get(key, {}).items()}
        operands = entry.get("operands", {})
        return parsed(
            cls,
            entry,
            name=name,
            traits=frozenset(entry.get("traits", ())),
            operands={operand: kind.removesuffix("...") for operand, kind in operands.items()},
            variadic=next((operand for operand, kind in operands.items() if "..." in kind), None),
            requires=one_or_many(entry.get("requires")),
            layout=LayoutRule.of(entry.get("layout")),
            tiling=parsed(TilingRule, entry.get("tiling", {})),
            quantized=QuantizationSpec.of(quantized),
        )

    @property
    def followers(self) -> Sequence[str]:
        """The operands that take on the axis order that the op runs in."""
        return list(self.operands)[:1] if self.layout.new_shape else self.layout.follows

    @property
    def is_decomposable(self) -> bool:
        return self.means is not None

    @property
    def is_virtual(self) -> bool:
        """Whether it exists only for patterns to match, so that a file holds its decomposition."""
        return self.means is not None and not self.custom

    @property
    def reads_only_shape(self) -> bool:
        return self.value is not None

    @property
    def sets_result_type(self) -> bool:
        return self.dtype is not None

    def weight_axis(self, fact: str, default: int = -1) -> int:
        """The axis of the filter that the fact `in_axis` or `out_axis` names."""
        axis = self.facts.get(fact)
        return axis if isinstance(axis, int) else default

    def may_lack(self, operand: str) -> bool:
        """Whether the op runs without that operand."""
        return str(self.defaults.get(operand, "")) == "None"

    def without_limits(self) -> "OpSpec":
        return replace(self, types=None, max_rank=None)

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


OpTable: TypeAlias = Mapping[str, OpSpec]


def any_has(trait: str, ops: Iterable[Op], table: OpTable) -> bool:
    return any(trait in table[op.kind].traits for op in ops)
