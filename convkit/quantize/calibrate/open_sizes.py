"""Finds the ops that integers cannot serve at every size: a kernel overflows, or a range follows an open size.

The magnitude of each tensor is followed as a product of powers of the open sizes. A sum along an axis has one more
power of its length, as has a total over the turns of a loop, and a quotient by that length one less. No calibrated
range holds for a tensor with any power left.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeAlias

import numpy as np

from ...builder import Builder, Workspace
from ...builder.inference import scope_of
from ...ir import Dim, Graph, Op, Size, Tensor
from ...ir.sizes import Atom, symbols_in
from ...language import OpTable
from ...language.evaluation.bodies import evaluate
from ...language.specs.ops import any_has
from ...passes.dataflow import Dataflow
from ..kernels import is_too_large
from .loops import has_open_trip_count, totals
from .observer import MASK_MAGNITUDE, MinMaxObserver

# By the name of an open axis, or by a tensor that follows the sizes in no known way. A norm still cancels the latter.
Powers: TypeAlias = dict[object, float]
_PROPORTIONAL = ("proportional", "moves_data", "selects", "adds")
_NEGLIGIBLE = 1e-4  # as the epsilon of a norm is
_FAR_BEYOND = 2  # times what the samples picked from a table


def float_for_sizes(graph: Graph, workspace: Workspace, observer: MinMaxObserver | None = None) -> set[Op]:
    """The ops that read or give a float whose range follows an open size.

    With an observer, which exists once all ops are decomposed that can be, also those whose kernel overflows at some
    open size, and those after a table that the samples saw too little of.
    """
    opened = [op for op in graph.all_ops() if any(x and x.has_open_size for x in (*op.inputs, *op.outputs))]
    has_loops = any_has("loops", graph.all_ops(), workspace.rules.ops)
    if not (opened or has_loops) or not any(spec.magnitude is not None for spec in workspace.rules.ops.values()):
        return set()
    powers = _Magnitudes(graph, workspace, observer).powers
    unbounded = {x for x, own in powers.items() if own and x.dtype == "f32"}
    ops = {op for op in graph.all_ops() if not unbounded.isdisjoint((*op.inputs, *op.outputs))}
    ops |= _terms(graph, workspace.rules.ops, ops) | _scores(graph, workspace.rules.ops)
    return ops | {op for op in opened if observer and is_too_large(workspace, op, workspace.integers or "i8")}


def _terms(graph: Graph, table: OpTable, floats: set[Op]) -> set[Op]:
    """The ops that give only the terms of a float sum. Quantized, a few small squares would add up to a norm of 0."""
    uses = graph.count_uses()
    uses.subtract(x for op in graph.ops if op in floats for x in op.inputs)
    terms = (op.first_input for op in floats if "reduces" in table[op.kind].traits)
    makers = (x.producer for x in terms if x.producer and uses[x] == 0)
    return {op for op in makers if not table[op.kind].traits.isdisjoint(("unary", "broadcasts"))}


def _scores(graph: Graph, table: OpTable) -> set[Op]:
    """The ops that compute attention's scores along an open axis, from the product on. A range would cut the peaks."""
    ops, uses = set[Op](), graph.count_uses()
    for op in reversed(graph.ops):
        traits = table[op.kind].traits
        is_score = all(uses[x] == 0 and x.has_open_size for x in op.outputs)  # no other op reads it
        is_last = "weighs_peaks" in traits and isinstance(op.first_input.shape[-1], Size)
        if is_last or (is_score and not traits.isdisjoint(("broadcasts", *_PROPORTIONAL))):
            uses.subtract(table[op.kind].data_inputs(op.inputs))
            ops.add(op)
        elif is_score and "multiplies_matrices" in traits:
            ops.add(op)
    return ops


class _Magnitudes:
    def __init__(self, graph: Graph, workspace: Workspace, observer: MinMaxObserver | None) -> None:
        self.table, self.observer, builder = workspace.rules.ops, observer, Builder(workspace)
        self.factors = {
            x: evaluate(self.table[op.kind].magnitude, scope_of(builder, op, result=x))
            for op in graph.all_ops()
            if self.table[op.kind].magnitude is not None
            for x in op.outputs
        }
        self.flow = Dataflow(graph, self.table)
        self.powers = defaultdict[Tensor, Powers](dict)
        self._aliases: dict[object, object] = {}
        self._of_atoms: dict[Atom, Powers] = {}
        for alike in self._equal_sizes(graph):
            self._unite(alike)
        self._follow(graph)

    def _equal_sizes(self, graph: Graph) -> Iterator[Iterable[Dim]]:
        for size in {size for op in graph.all_ops() for x in op.outputs for size in x.shape}:
            if isinstance(size, Size) and size.atom and size.atom.kind == "broadcast":
                yield size.atom.arguments
        yield from (base for factors in self.factors.values() for base, _ in factors or () if isinstance(base, list))

    def _unite(self, alike: Iterable[Dim]) -> None:
        """Each input has symbols of its own, so the length of a mask must be made to cancel that of its tokens."""
        axes = [list(dict.fromkeys(map(self._axis, symbols_in([size])))) for size in alike]
        shared = set(axes[0]).intersection(*axes)
        own = [axis for found in axes for axis in found if axis not in shared]
        self._aliases |= {axis: own[0] for axis in own if axis != own[0]}

    def _axis(self, symbol: Atom) -> object:
        axis: object = symbol if symbol.name in ("", "?") else symbol.name
        while axis in self._aliases:
            axis = self._aliases[axis]
        return axis

    def _follow(self, graph: Graph) -> None:
        for op in graph.ops:
            for body in op.subgraphs:
                passed = zip(reversed(body.inputs), reversed(op.inputs), strict=False)
                self.powers.update({inner: self.powers[outer] for inner, outer in passed if outer})
                if self.flow.has(op, "loops") and body is op.subgraphs[-1] and has_open_trip_count(self.flow, op):
                    self._follow_turns(op, body)
                else:
                    self._follow(body)
            self.powers.update({x: self._of_result(op, x) for x in op.outputs if x.dtype != "bool"})

    def _follow_turns(self, loop: Op, body: Graph) -> None:
        """Follows a loop with an open count of turns. What it accumulates has one power of that count."""
        at_entry = {x: self.powers[x] for x in body.inputs}
        tested = [x for op in loop.subgraphs[0].ops for x in op.inputs if x and x.dtype != "f32"]
        turns = _highest(self.powers[x] for x in tested) or {loop: 1}
        self.powers.update({x: _highest([at_entry[x], turns]) for x in totals(self.flow, loop)})
        self._follow(body)
        # A turn starts as the one before ended: a norm may have bounded a total, and another state may hold a copy.
        states = zip(body.inputs, body.outputs, strict=True)
        carried = {old: at_entry[old] or self.powers[new] for old, new in states}
        if any(self.powers[x] != powers for x, powers in carried.items()):
            self.powers.update(carried)
            self._follow(body)

    def _of_result(self, op: Op, result: Tensor) -> Powers:
        spec = self.table[op.kind]
        data = spec.data_inputs(op.inputs)
        if result.sizes is not None:
            return _highest(map(self._of_size, result.sizes.flat))
        if (factors := self.factors.get(result)) is not None:
            return _product(({result: 1} if base is result else self._of_base(base), power) for base, power in factors)
        if op.subgraphs:
            bodies = [body for body in op.subgraphs if len(body.outputs) == len(op.outputs)]
            return self._of_largest([body.outputs[op.outputs.index(result)] for body in bodies], result)
        if ("slices" in spec.traits or spec.index_limit is not None) and len(data) == 1 and data[0].is_constant:
            reaches_on = any(x and self.powers[x] for x in op.inputs)
            return {result: 1} if reaches_on and self._holds_more(data[0], result) else {}
        if not any(self.powers[x] for x in data):
            return {}
        return {result: 1} if spec.traits.isdisjoint(_PROPORTIONAL) else self._of_largest(data, result)

    def _holds_more(self, table: Tensor, picked: Tensor) -> bool:
        """Whether the rest of a table may lie far beyond the part that the samples reached."""
        low, high = float(table.data.min(initial=0)), float(table.data.max(initial=0))
        if table.dtype != "f32":
            return low < high
        if self.observer is None or picked not in self.observer.lows:
            return False
        return bool(min(high - low, MASK_MAGNITUDE) > _FAR_BEYOND * np.ptp(self.observer.min_max(picked)))

    def _of_largest(self, tensors: list[Tensor], result: Tensor) -> Powers:
        terms = [self.powers[x] for x in tensors if not _is_filler(x)]
        highest = _highest(terms)
        # Beside a term that shrinks, no single power describes both small and large sizes.
        is_mixed = any(power < 0 and highest.get(axis) != power for term in terms for axis, power in term.items())
        return {result: 1} if is_mixed else highest

    def _of_base(self, base: Tensor | Dim | list[Dim]) -> Powers:
        if isinstance(base, list):
            return _highest(map(self._of_size, base)) if all(isinstance(size, Size) for size in base) else {}
        return self.powers[base] if isinstance(base, Tensor) else self._of_size(base)

    def _of_size(self, size: Dim) -> Powers:
        if not isinstance(size, Size) or size.high - size.low <= 1:  # a flag, or what pads to an even length
            return {}
        return _highest(_product((self._of_atom(atom), 1) for atom in monomial) for monomial in size.terms)

    def _of_atom(self, atom: Atom) -> Powers:
        if atom not in self._of_atoms:
            parts = [self._of_size(size) for size in atom.arguments]
            found = _product(zip(parts, (1, -1), strict=True)) if atom.kind == "floordiv" else _highest(parts)
            found = {self._axis(atom): 1} if atom.kind == "symbol" else found
            self._of_atoms[atom] = found if atom.high - atom.low > 1 else {}
        return self._of_atoms[atom]


def _is_filler(x: Tensor) -> bool:
    """Whether it is an epsilon, a zero, or a mask's huge value."""
    return x.is_constant and x.count == 1 and not _NEGLIGIBLE < abs(float(x.data.item())) < MASK_MAGNITUDE


def _product(factors: Iterable[tuple[Powers, float]]) -> Powers:
    total = defaultdict[object, float](float)
    for powers, times in factors:
        for axis, power in powers.items():
            total[axis] += power * times
    return {axis: power for axis, power in total.items() if not math.isclose(power, 0, abs_tol=1e-4)}


def _highest(terms: Iterable[Powers]) -> Powers:
    terms = list(terms)
    return {axis: power for term in terms for axis in term if (power := max(x.get(axis, 0) for x in terms))}
