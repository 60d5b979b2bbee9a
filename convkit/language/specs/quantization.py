"""What an op does on quantized tensors. schemas/rules.schema.json explains each field."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from .parsing import Entry, Expression, parsed


@dataclass(frozen=True)
class Ceiling:
    when: Expression
    at: float
    without: Mapping[str, object]


@dataclass(frozen=True, eq=False)
class QuantizationSpec:
    has_kernel: bool = False
    types: Sequence[str] = ()
    version: Expression | None = None
    converts: bool = False
    reads_codes: bool = False
    picks: bool = False
    terms: Expression | None = None

    # The scale and zero point of its result
    shares_scale: bool = False  # with its operands
    fixed_scale: Mapping[str, tuple[float, int]] = field(default_factory=dict)  # by type
    gain_below: Mapping[str, float] = field(default_factory=dict)

    # Its weights and its bias
    narrow: Sequence[str] = ()
    bias: Mapping[str, str] = field(default_factory=dict)
    other_bias: Mapping[str, Sequence[str]] = field(default_factory=dict)
    int4: Sequence[str] = ()
    filter_bits: int = 8

    # With integer weights and float activations
    hybrid: Mapping[str, Sequence[int]] = field(default_factory=dict)
    hybrid_per_channel: Literal["always", "grouped"] | None = None
    hybrid_max_rank: int | None = None
    transposed_by: str | None = None
    even_int4_rows: bool = False
    block_size: int = 0
    fewest_block_rows: int = 1
    unpack_first: bool = False
    rows_by: str | None = None

    # What calibration should know
    adds: bool = False
    fails_below_zero: bool = False
    saturates: Sequence[float | None] = (None, None)
    homogeneous: Expression | None = None
    ceiling: Ceiling | None = None
    gated_by_x: Expression | None = None
    gated_by_y: Expression | None = None
    delicate: Expression | None = None
    wide_when: Expression | None = None
    too_large_when: Expression | None = None

    @classmethod
    def of(cls, entry: Entry | None) -> "QuantizationSpec":
        if entry is None:
            return cls()
        scale = entry.get("scale")
        fixed = {dtype: tuple(pair) for dtype, pair in scale.items()} if isinstance(scale, dict) else {}
        ceiling = parsed(Ceiling, entry["ceiling"]) if "ceiling" in entry else None
        return parsed(cls, entry, has_kernel=True, shares_scale=scale == "same", fixed_scale=fixed, ceiling=ceiling)
