"""A float graph as the quantizer sees it, which it runs with some tensors rounded and some ops replaced."""

import zlib
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Literal, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from ..builder import Builder, Workspace, holds_for
from ..execute import Draws, run_op
from ..ir import Array, Graph, Op, QParams, Tensor
from ..ir.pages import release_pages
from ..passes.dataflow import Dataflow
from ..passes.legalize import Runtime

Values: TypeAlias = dict[Tensor, Array]
History: TypeAlias = dict[Tensor, list[Array]]  # a loop gives a tensor once at each turn
Rounding: TypeAlias = Mapping[Tensor, Callable[[Array], Array]]
SEED = Tensor("i64", ())  # of the random ops; it goes along with a sample's values


class Change(NamedTuple):
    """What quantizing one part does to the float network."""

    rounding: Rounding
    stand_ins: Mapping[Op, Op]

    @classmethod
    def of_all(cls, changes: Sequence["Change"]) -> "Change":
        rounding = {tensor: rounded for change in changes for tensor, rounded in change.rounding.items()}
        return cls(rounding, {op: other for change in changes for op, other in change.stand_ins.items()})


_NO_CHANGE = Change({}, {})


class Network(Dataflow):
    def __init__(self, graph: Graph, workspace: Workspace) -> None:
        super().__init__(graph, workspace.rules.ops)
        self.workspace, self.draws = workspace, Draws(graph, workspace.rules.ops)
        self._constants = WeakKeyDictionary[Tensor, Array]()

    @cached_property
    def runtime(self) -> Runtime:
        return Runtime(self.workspace)

    def says(self, op: Op, condition: str) -> bool:
        """Whether a condition in the op's form holds."""
        guard = getattr(self.form(op), condition)
        return guard is not None and holds_for(Builder(self.workspace), op, guard)

    def following(self, exact: History) -> Rounding:
        """Replaces each choice by that of the float run, since one close call would reorder all that follows."""
        return {x: partial(_next_of, iter(exact[x])) for x in self.choices if x in exact}

    def run(self, sample: Sequence[Array], change: Change = _NO_CHANGE) -> Iterator[tuple[Tensor, Array]]:
        """Every tensor of the network. Those of a loop come as its last turn left them."""
        return self.stream(self.feed(sample), None, change)

    def observe(self, sample: Sequence[Array], observer: Callable[[Tensor, Array], object]) -> None:
        """Shows every tensor of the float network, and those of a loop at each turn."""

        def seen(tensor: Tensor, array: Array) -> Array:
            observer(tensor, array)
            return array

        inner = {x: partial(seen, x) for x in self.outermost if isinstance(x, Tensor)}
        for tensor, array in self.run(sample, Change(inner, {})):
            if tensor not in inner:
                observer(tensor, array)

    def history(self, sample: Sequence[Array], scored: set[Tensor]) -> History:
        """All the choices of the float network, and the last value of each scored tensor."""
        found = History()

        def note(tensor: Tensor, array: Array) -> None:
            if tensor in self.choices:
                found.setdefault(tensor, []).append(array)
            elif tensor in scored:
                found[tensor] = [array]

        self.observe(sample, note)
        return found

    def marked_grid(self, op: Op) -> QParams | None:
        """The grid that `op` rounds to, if it stands for a quantization in the source model."""
        if not self.has(op, "marks_grid"):
            return None
        return QParams(op.options["to"], op.options["scale"], op.options["zero_point"])

    def operand(self, op: Op, name: str) -> Tensor | None:
        return dict(zip(self.table[op.kind].operands, op.inputs, strict=False)).get(name)

    def with_operands(self, op: Op, **operands: Tensor | None) -> list[Tensor | None]:
        return [operands.get(name, tensor) for name, tensor in self.table[op.kind].named(op.inputs)]

    def is_weighted(self, op: Op) -> bool:
        parameters = self.operand(op, "filter"), self.operand(op, "bias")
        return self.has(op, "weighted") and all(x is None or x.is_constant for x in parameters)

    def axis(self, layer: Op, side: Literal["in", "out"]) -> int:
        """That of a layer's filter along which the channels of that side lie."""
        return self.table[layer.kind].weight_axis(f"{side}_axis")

    def mixes_channels(self, op: Op) -> bool:
        return self.is_weighted(op) and self.axis(op, "in") != self.axis(op, "out")

    def is_clamp(self, op: Op) -> bool:
        """Whether `op` only limits one activation to a number."""
        sizes = [x.count for x in op.inputs if x and x.is_constant]
        return self.has(op, "broadcasts") and self.form(op).shares_scale and sizes == [1]

    def step(
        self, op: Op, values: Mapping[Tensor, Array], change: Change = _NO_CHANGE, inner: Values | None = None
    ) -> list[Array]:
        """The results of `op`, not yet rounded. The tensors of its subgraphs are left in `inner`."""
        run = change.stand_ins.get(op, op)
        if (grid := self.marked_grid(run)) and run.inputs[0]:
            return [grid.fake_quantize(values[run.inputs[0]])]
        if run.subgraphs:
            call = partial(self._call, values[SEED], change, {} if inner is None else inner)
            parts = {name: partial(call, x) for name, x in run.options.items() if isinstance(x, Graph)}
            run = Op(run.kind, run.inputs, [], run.options | parts, run.origin)
        results = run_op(run, [None if x is None else self._value(x, values) for x in run.inputs])
        return self.draws.of(op, results, int(values[SEED])) if op in self.draws.places else results

    def _call(self, seed: Array, change: Change, inner: Values, graph: Graph, arguments: list[Array]) -> list[Array]:
        values = {
            x: change.rounding[x](a) if x in change.rounding else a
            for x, a in zip(graph.inputs, arguments, strict=True)
        }
        inner |= values
        values[SEED] = seed
        inner.update(self._steps(values, values, graph.ops, change))
        return [self._value(x, values) for x in graph.outputs]

    def _value(self, tensor: Tensor, values: Mapping[Tensor, Array]) -> Array:
        return self._constant(tensor) if tensor.is_constant else values[tensor]

    def _constant(self, tensor: Tensor) -> Array:
        """Each is read for every sample, so it is laid out well once."""
        if tensor not in self._constants:
            data = tensor.data
            if data.flags.aligned and data.ndim == 2 and data.flags.f_contiguous:  # BLAS reads that as it is
                return data
            self._constants[tensor] = np.require(data, requirements=["C", "A"])
            release_pages(data)
        return self._constants[tensor]

    def stream(
        self, given: Values, ops: Sequence[Op] | None = None, change: Change = _NO_CHANGE
    ) -> Iterator[tuple[Tensor, Array]]:
        """The tensors that `ops` make of the given ones, or with no `ops` every tensor of the graph.

        A tensor that the change rounds is rounded as soon as it exists.
        """
        running = set(ops or ())
        ready = (x for x in change.rounding if x in given and running.isdisjoint([x.producer, self.outermost.get(x)]))
        own = {tensor: change.rounding[tensor](given[tensor]) for tensor in ready}
        values = ChainMap(own, given)
        yield from (values if ops is None else own).items()
        yield from self._steps(values, own, self.graph.ops if ops is None else ops, change)

    def _steps(
        self, values: Mapping[Tensor, Array], own: Values, ops: Sequence[Op], change: Change
    ) -> Iterator[tuple[Tensor, Array]]:
        for op in ops:
            results = self.step(op, values, change, inner := Values())
            yield from inner.items()
            for tensor, array in zip(op.outputs, results, strict=True):
                own[tensor] = change.rounding[tensor](array) if tensor in change.rounding else array
                yield tensor, own[tensor]
            self.drop_spent(op, own)

    def drop_spent(self, op: Op, values: Values) -> None:
        for tensor in op.inputs:
            if tensor and not tensor.is_constant and self.readers[tensor][-1] is op and tensor not in self.results:
                values.pop(tensor, None)

    def name(self, tensor: Tensor) -> str:
        if op := tensor.producer or self.outermost.get(tensor):
            return op.origin.node
        return f"the input `{dict(zip(self.graph.inputs, self.graph.input_names, strict=False)).get(tensor, '')}`"

    def feed(self, sample: Sequence[Array]) -> Values:
        return dict(zip(self.graph.inputs, sample, strict=True)) | {SEED: np.array(self.seed(sample))}

    def seed(self, sample: Sequence[Array]) -> int:
        """Each sample has its own draws, and the same ones in every run."""
        return zlib.crc32(b"".join(x.tobytes() for x in sample)) if self.draws.places else 0

    def downstream(
        self, tensors: Iterable[Tensor], passes: Callable[[Op, int], int | None] = lambda op, depth: 0
    ) -> list[Op]:
        """The ops of their own graph that `tensors` reach. `passes` gives the depth after an op, or None to stop."""
        reached: dict[Op, None] = {}
        pending = [(tensor, 0) for tensor in tensors]
        for tensor, depth in pending:
            for op in self.readers.get(tensor, ()):
                if op not in reached:
                    reached[op] = None
                    if (deeper := passes(op, depth)) is not None:
                        pending += [(output, deeper) for output in op.outputs]
        return sorted(reached, key=self.position.__getitem__)

    def affected(self, change: Change) -> list[Op]:
        """The ops of the main graph that have to run again with the change."""
        ops = {self.outermost.get(op, op) for op in change.stand_ins}
        ops |= {self.outermost[x] for x in change.rounding if x in self.outermost}
        starts = [*(x for x in change.rounding if x not in self.outermost), *(x for op in ops for x in op.outputs)]
        return sorted(ops.union(self.downstream(starts)), key=self.position.__getitem__)


def _next_of(kept: Iterator[Array], own: Array) -> Array:
    return next(kept, own)
