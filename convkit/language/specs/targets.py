"""Targets, each on top of the one that it extends. docs/targets.md explains each field, under the same name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ...ir import Arithmetic, QParams
from .hardware import ARENA, CONSTANTS, Dma, Field, MemorySpec, Stream, fields_of, holder
from .ops import OpTable
from .parsing import Entry, Expression, one_or_many, parsed

ENGINE_TRAITS = ("max_batch", "pad_input_to", "alignment", "fused")
ALL_IMAGES = "*"  # the key of layouts of which all of an op's images take the same one
_WHOLE = ("as", "layouts", "encoding", "header", "footer")  # their keys have an order, or belong together
_FOR_EVERY_OP = ("types", "max_rank", "needs", "needs_quantized", "layouts", "cycles")


@dataclass(frozen=True)
class AcceptedOp:
    """The terms on which a device takes an op, with those that the target sets for every op."""

    vendor_names: Mapping[str, Expression] = field(default_factory=dict)  # each with its guard
    operands: Sequence[str] | None = None
    attributes: Mapping[str, Expression] | None = None
    types: Sequence[str] = ()
    max_rank: int | None = None
    needs: Mapping[str, Expression] = field(default_factory=dict)
    needs_quantized: Mapping[str, Expression] = field(default_factory=dict)
    traits: Mapping[str, Expression] = field(default_factory=dict)
    packs: Mapping[str, Mapping[str, Expression]] = field(default_factory=dict)  # by operand: `pack` and `unpack`
    tables: Mapping[str, Expression] = field(default_factory=dict)
    layouts: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by operand or `result`, or under ALL_IMAGES
    cycles: Expression | None = None
    encoding: Sequence[Field] | None = None


@dataclass(frozen=True)
class EdgeRule:
    name: str
    when: Sequence[Expression]
    insert: Expression | None = None
    on_cpu: bool = False
    shared: bool = True
    all_outputs: bool = False


@dataclass(frozen=True)
class QuantizationPolicy:
    """The target's `quantize` section."""

    implied: str | None = None
    io_type: str = "float"
    per_channel: bool | Sequence[str] = True
    symmetric: bool = False
    power_of_two: bool = False
    accumulator: int | None = None
    rounding: str | None = None
    variants: Mapping[str, str] = field(default_factory=dict)
    outgrows_runtime: Sequence[str] = ()
    widens_to: str = "i16"
    rebuilds: Sequence[str] = ()
    restores: str = "restored"
    format: str | None = None

    @property
    def arithmetic(self) -> Arithmetic | None:
        return Arithmetic(self.rounding, self.accumulator) if self.rounding else None

    def is_per_channel(self, kind: str) -> bool:
        return self.per_channel if isinstance(self.per_channel, bool) else kind in self.per_channel

    def conformed(self, qparams: QParams) -> QParams:
        """The nearest parameters that the device takes, for at least the same range."""
        return qparams.conformed(self.symmetric, self.power_of_two)


@dataclass(frozen=True)
class Costs:
    ops: Mapping[str, Mapping[str, Expression]]  # by op, and by kernel: f32, hybrid, int4, i8 or i16
    op: float = 0
    byte: float = 0
    file_byte: float = 0
    outside: float = 0

    @classmethod
    def of(cls, entry: Entry) -> "Costs":
        ops: Entry = {}
        for key, kernels in entry.get("ops", {}).items():
            ops = _overlaid(ops, dict.fromkeys(listed(key), kernels))
        return parsed(cls, entry, ops=ops)


@dataclass(frozen=True)
class Target:
    name: str = ""
    lineage: Sequence[str] = ()  # itself and the targets that it extends, nearest first
    abstract: bool = False

    # Passes
    stages: Sequence[str] | None = None
    skips: Sequence[str] = ()
    rewrites_of: Sequence[str] = ()
    growth: float = 0
    finite_math: bool = False
    largest_constant: int | None = None
    widen: Mapping[str, Sequence[str]] = field(default_factory=dict)
    oldest_runtime: str | None = None
    shapes_at_allocation: bool = False

    # Numbers
    computes_in: str = "f32"
    quantize: QuantizationPolicy = field(default_factory=QuantizationPolicy)
    quantization: Mapping[str, Entry] = field(default_factory=dict)  # laid over the op table's section
    costs: Costs | None = None

    # The device
    is_device: bool = False  # it takes only the ops in `accepts`
    device_name: str = "NPU"
    accepts: Mapping[str, AcceptedOp] = field(default_factory=dict)
    every_op: AcceptedOp = field(default_factory=AcceptedOp)
    traits: Mapping[str, Expression] = field(default_factory=dict)
    edges: Sequence[EdgeRule] = ()
    narrow: Mapping[str, str] = field(default_factory=dict)
    fallback: bool = True
    max_partitions: int | None = None
    fixed_sizes: bool = False
    batch_first: bool = False
    enters_subgraphs: bool = False
    memories: Mapping[str, MemorySpec] = field(default_factory=dict)
    dma: Dma | None = None

    # Decoders
    prefill_lengths: Sequence[int] = ()
    default_context: int | None = None  # if it takes only decoders

    # Files
    writes: Sequence[str] = ("tflite",)
    axis_order: str = "NHWC"
    alignment: int = 16
    plans_memory: bool = False
    vela: str | None = None
    stream: Stream = field(default_factory=Stream)
    templates: Mapping[str, str] = field(default_factory=dict)  # by the suffix of the file that each gives
    template_folders: Mapping[str, str] = field(default_factory=dict)  # of the YAML files that name them

    @property
    def in_float16(self) -> bool:
        return self.computes_in == "f16"

    @property
    def is_channels_first(self) -> bool:
        return "commands" in self.writes and self.axis_order in ("NCHW", "WHCN")

    @property
    def activation_memory(self) -> str:
        """Where commands read and write."""
        return holder(self.memories, "activations") or ARENA

    @property
    def weight_memory(self) -> str:
        """Where commands read their constants."""
        return holder(self.memories, "weights") or CONSTANTS

    @property
    def local_memories(self) -> dict[str, int]:
        """The capacity of each memory that only the DMA engine fills."""
        return {name: own.size or 0 for name, own in self.memories.items() if name not in (ARENA, CONSTANTS)}

    def memory(self, name: str) -> MemorySpec:
        return self.memories.get(name, MemorySpec())

    @classmethod
    def of(cls, name: str, entries: Sequence[tuple[str, Entry]], ops: OpTable) -> "Target":
        """`entries` has those of all targets, in the order of their packs."""
        lineage = _lineage(name, entries)
        entry = _inherited(lineage, entries, {op.lower(): op for op in ops})
        shared = {key: entry[key] for key in _FOR_EVERY_OP if key in entry}
        dma = Dma.of(entry["dma"]) if isinstance(entry.get("dma"), dict) else None
        listed_ops = _overlaid(_copies(dma, ops), entry.get("accepts", {}))
        accepts = {op: terms for op, terms in listed_ops.items() if terms is not False}
        memories = {name: MemorySpec.of(name, own) for name, own in entry.get("memories", {}).items() if own}
        edges = {words: rule for words, rule in entry.get("edges", {}).items() if rule}
        return parsed(
            cls,
            entry,
            name=name,
            lineage=lineage,
            quantize=parsed(QuantizationPolicy, entry.get("quantize", {})),
            costs=Costs.of(entry["costs"]) if entry.get("costs") else None,
            is_device="accepts" in entry,
            accepts={op: _accepted(op, _overlaid(shared, terms)) for op, terms in accepts.items()},
            every_op=_accepted("", shared),
            memories=memories,
            dma=dma,
            stream=Stream.of(entry.get("stream", {})),
            edges=[parsed(EdgeRule, rule, name=words, when=one_or_many(rule["when"])) for words, rule in edges.items()],
        )


def listed(key: str) -> list[str]:
    """The names in a key like `ADD, SUB`."""
    return [name.strip() for name in key.split(",")]


def _accepted(op: str, terms: Entry) -> AcceptedOp:
    names, layouts = terms.get("as", op), terms.get("layouts", {})
    by_operand = layouts if isinstance(layouts, dict) else {ALL_IMAGES: layouts}
    return parsed(
        AcceptedOp,
        terms,
        vendor_names={names: True} if isinstance(names, str) else names,
        layouts={name: one_or_many(own) for name, own in by_operand.items()},
        encoding=fields_of(terms.get("encoding")),
    )


def _copies(dma: Dma | None, ops: OpTable) -> Entry:
    """The entries of `accepts` that a DMA engine brings."""
    return {
        name: {"needs": {"a constant start": "fixed(begin)"}} if "crops" in spec.traits else {}
        for name, spec in ops.items()
        if dma and dma.runs(spec.traits, bool(spec.layout.permutation))
    }


def _lineage(name: str, entries: Sequence[tuple[str, Entry]]) -> list[str]:
    parents = {own: entry["extends"] for own, entry in entries if "extends" in entry}
    lineage = [name]
    while lineage[-1] in parents and parents[lineage[-1]] not in lineage:
        lineage.append(parents[lineage[-1]])
    return lineage


def _inherited(lineage: Sequence[str], entries: Sequence[tuple[str, Entry]], spelling: Mapping[str, str]) -> Entry:
    """One entry for a target and its ancestors, in which `accepts` has a key for each op."""
    merged: Entry = {}
    for ancestor in reversed(lineage):
        merged = {**merged, "abstract": False}
        for entry in (entry for own, entry in entries if own == ancestor):
            merged = _overlaid(merged, {**entry, "accepts": {}} if "accepts" in entry else entry)
            for key, terms in entry.get("accepts", {}).items():
                merged = _overlaid(merged, {"accepts": {spelling.get(op.lower(), op): terms for op in listed(key)}})
    return merged


def _overlaid(below: Entry, above: Entry) -> Entry:
    """Mappings merge by key, at any depth. Anything else is replaced."""
    merged = dict(below)
    for key, value in above.items():
        merges = isinstance(value, dict) and isinstance(below.get(key), dict) and key not in _WHOLE
        merged[key] = _overlaid(below[key], value) if merges else value
    return merged
