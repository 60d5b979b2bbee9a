"""What all the builders and passes of one compilation share."""

import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

from ..ir import Array, Origin, Size, Tensor
from ..ir.sizes import Atom
from ..language import Rules
from ..language.evaluation.scope import Function
from ..language.evaluation.values import Budget
from .journal import Event, Journal, Kind
from .provenance import Provenance

SMALL = 64  # elements: up to here, equal constants are one tensor, and integer tensors may carry sizes


class Cache:
    """What was computed once and may be needed again. Nothing in here changes a result."""

    def __init__(self) -> None:
        self.functions: dict[str, Function] = {}  # all that rules can call
        self.answers: dict[object, Any] = {}  # of the op table's expressions, and compiled rewrites
        self.uncacheable_reads = 0  # of tensors' elements; an answer that needed one is not kept
        self.constants: dict[object, Tensor] = {}  # small ones, by their bytes
        self.literals: dict[object, Tensor] = {}  # constants, by the numbers that a rule wrote
        self.is_trained = WeakKeyDictionary[Tensor, bool]()  # for a filter, whether its sums have to be rounded
        self.recently_computed = lru_cache(4)(operator.call)  # weights that come from one tensor are read in a row


@dataclass
class SizeFacts:
    """What lowering learns about the sizes that the source runs at."""

    expectations: dict[Size, None] = field(default_factory=dict)  # each is non-zero at those sizes
    usual: dict[tuple[str, int], tuple[Atom, int]] = field(default_factory=dict)  # by node and axis: a size, its value
    declared: set[tuple[str, int]] = field(default_factory=set)  # those that the outputs' declared shapes confirm
    follows_declared_ranks: bool = False  # whether a branch was dropped because its outputs would have others


@dataclass
class Growth:
    """The bytes of weights that rewrites may still add for speed."""

    bytes_left: float = 0


@dataclass(frozen=True, eq=False)
class Workspace:
    """The rules, settings and caches of a compilation. `dataclasses.replace` changes settings and shares the rest."""

    rules: Rules
    journal: Journal | None = None
    integers: str | None = None  # the type that activations will be quantized to
    integer_weights: bool = False  # whether layers will get them
    mixes_types: bool = False  # whether the quantizer will choose between int8 and float for each activation
    will_be_quantized: bool = False  # known from the start, unlike those, and also for the float reference
    will_be_tiled: bool = False
    hybrid_source: bool = False  # whether hybrid kernels will stand in for the source's dynamic quantization
    state: Mapping[str, str] = field(default_factory=dict)  # for an input that a device keeps, its next value's output
    batch: int | None = None  # the size that a device wants on the first axis of every tensor
    disabled_rewrites: frozenset[tuple[str, str]] = frozenset()  # each as its file and line, and a node

    provenance: Provenance = field(default_factory=Provenance)
    budget: Budget = field(default_factory=Budget)
    growth: Growth = field(default_factory=Growth)
    sizes: SizeFacts = field(default_factory=SizeFacts)
    cache: Cache = field(default_factory=Cache)
    notes: dict[str, None] = field(default_factory=dict)  # for the summary

    def begin(self, origin: Origin) -> None:
        """Starts the work on one op. What is emitted next has its origin, and rules get a new budget of steps."""
        self.provenance.origin = origin
        self.budget.renew()

    def constant(self, array: Array) -> Tensor:
        if array.size > SMALL:
            return Tensor.of(array)
        key, constants = (array.dtype, array.shape, array.tobytes()), self.cache.constants
        if key not in constants:
            constants[key] = Tensor.of(array)
        return constants[key]

    def note(self, text: str) -> None:
        self.notes[text] = None

    def log(self, nodes: Iterable[str], kind: Kind, text: str, at: str = "") -> None:
        if self.journal:
            self.journal.events += [Event(node, kind, text, at) for node in dict.fromkeys(nodes)]
