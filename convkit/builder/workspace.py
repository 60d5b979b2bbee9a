"""What all the graphs of one conversion share: the callable rules, small constants, and what was learnt."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

from ..ir import Array, Origin, Size, Tensor
from ..ir.sizes import Atom
from ..language import OpSpec, Rules, converters
from ..language.evaluation.bodies import Body, function_of
from ..language.evaluation.functions import FUNCTIONS
from ..language.evaluation.scope import Function
from ..language.evaluation.values import Budget, Refusal
from ..language.signatures import NEWEST
from . import control_flow, declared_sizes, exactness
from .journal import Event, Journal, Kind

if TYPE_CHECKING:
    from ..passes.rewrite.rewriter import Rewrite
    from .builder import Builder

SMALL = 64  # elements: up to here, equal constants are one tensor, and integer tensors may carry sizes


class Applied(NamedTuple):
    """One use of a rewrite: the node that its ops now count under, and the nodes of those that it matched."""

    rule: Body
    node: str
    matched: list[str]


class Workspace:
    def __init__(self, rules: Rules, journal: Journal | None = None) -> None:
        self.journal = journal
        self.rules, self.budget, self.origin = rules, Budget(), Origin()
        self.rules_used: dict[str, None] = {}  # in order, since the last node of the main graph began
        self.applied: list[Applied] = []
        self.faulty: set[tuple[str, str]] = set()  # a rewrite's file and line, and a node where it must not fire
        self.expectations: dict[Size, None] = {}  # each is non-zero at the sizes that the source accepts
        self.usual_sizes: dict[tuple[str, int], tuple[Atom, int]] = {}  # by node and axis: a size, and its usual value
        self.declared_sizes: set[tuple[str, int]] = set()  # those that the outputs' declared shapes confirm
        self.integers: str | None = None  # the type that activations will be quantized to, for rewrites to read
        self.growth: float = rules.target.growth  # the share of the weights that rewrites may add
        self.spare_bytes = 0.0  # what is left of that
        self.state: Mapping[str, str] = {}  # for an input that a device keeps, the output that is its next value
        self.batch: int | None = None  # the size that a device wants on the first axis of every tensor
        self.notes: dict[str, None] = {}
        self.memo: dict[object, Any] = {}
        self.rewrites: dict[str, dict[str, list[Rewrite]]] = {}  # by stage and root op, compiled on first use
        self.spelled: dict[object, Tensor] = {}  # constants by the numbers that a rule wrote
        self.trained = WeakKeyDictionary[Tensor, bool]()  # for a filter, whether its sums have to be rounded
        self.uncacheable_reads = 0
        self.recently_computed = lru_cache(4)(operator.call)  # weights that come from one tensor are read in a row
        self._constants: dict[object, Tensor] = {}
        self.functions: dict[str, Function] = (
            FUNCTIONS | control_flow.FUNCTIONS | declared_sizes.FUNCTIONS | exactness.FUNCTIONS
        )
        self.functions |= {name: partial(_emit, spec) for name, spec in rules.ops.items()}
        self.functions |= {op if "." in op else f"onnx.{op}": partial(_convert, op) for op in rules.converters}
        self.functions |= {name: _macro(name, *macro) for name, macro in rules.macros.items()}

    def constant(self, array: Array) -> Tensor:
        if array.size > SMALL:
            return Tensor.of(array)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = Tensor.of(array)
        return self._constants[key]

    def log(self, nodes: Iterable[str], kind: Kind, text: str, at: str = "") -> None:
        if self.journal:
            self.journal.events += [Event(node, kind, text, at) for node in dict.fromkeys(nodes)]

    @contextmanager
    def applying(self, rule: str) -> Iterator[None]:
        """Adds a rule to the origin of the ops that are emitted meanwhile."""
        outer = self.origin
        self.origin, self.rules_used[rule] = Origin(outer.node, (*outer.rules, rule)), None
        try:
            yield
        finally:
            self.origin = outer


def _macro(name: str, heading: str, definition: Any) -> Function:
    """Compiles a macro when it is first called, and then takes its place."""

    def first_call(builder: Builder, /, *arguments: Any, **keywords: Any) -> Any:
        functions = builder.workspace.functions
        if functions[name] is first_call:
            functions[name] = function_of(heading, definition)(None)
        return functions[name](builder, *arguments, **keywords)

    return first_call


def _emit(spec: OpSpec, builder: Builder, /, *operands: Any, **options: Any) -> Any:
    return builder.emit(spec, operands, options)


def _convert(op: str, builder: Builder, /, *operands: Any, **keywords: Any) -> Any:
    """`onnx.X(...)`: gives the op's required outputs, or the first `output_count`."""
    candidates = builder.workspace.rules.converters_for(op)
    signature = candidates[0].newest
    count = keywords.pop(converters.OUTPUT_COUNT, signature.usual_output_count)
    builder.budget.spend(10 + count)
    inputs = [*operands, *(keywords.pop(formal.name, None) for formal in signature.inputs[len(operands) :])]
    while inputs and inputs[-1] is None:
        inputs.pop()
    try:
        choice = converters.choose(candidates, builder, NEWEST, inputs, keywords, count)
    except Refusal as refusal:
        raise type(refusal)(f"through {op}: {refusal}") from None
    with builder.workspace.applying(choice.case.at):
        outputs = choice.outputs([True] * count)
    return outputs[0] if count == 1 and not signature.outputs[-1].is_variadic else outputs
