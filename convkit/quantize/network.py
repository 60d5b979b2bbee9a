"""A float graph as the quantizer sees it, which it runs with some tensors rounded and some ops replaced."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from ..execute import run_op
from ..graph import Array, Graph, Op, Tensor
from ..graph.pages import release_pages
from ..passes import Builder, Runtime, Workspace, quantized_form_says
from .grids import Grid

Values: TypeAlias = dict[Tensor, Array]
Rounding: TypeAlias = Mapping[Tensor, Callable[[Array], Array]]


class Change(NamedTuple):
    """What quantizing one part does to the float network."""

    rounding: Rounding
    stand_ins: Mapping[Op, Op]


class Network:
    def __init__(self, graph: Graph, workspace: Workspace) -> None:
        self.graph, self.workspace, self.table = graph, workspace, workspace.rules.ops
        self.position = {op: i for i, op in enumerate(graph.ops)}
        self.readers: dict[Tensor | None, list[Op]] = {}
        self._constants = WeakKeyDictionary[Tensor, Array]()
        for op in graph.ops:
            for tensor in dict.fromkeys(op.inputs):
                self.readers.setdefault(tensor, []).append(op)

    @cached_property
    def runtime(self) -> Runtime:
        return Runtime(self.workspace)

    def form(self, op: Op) -> dict[str, Any]:
        """What the op table says of the op on quantized tensors."""
        return self.table[op.kind].entry.get("quantized", {})  # type: ignore[no-any-return]

    def says(self, op: Op, condition: str) -> bool:
        """Whether a condition in the op's form holds."""
        return condition in self.form(op) and quantized_form_says(Builder(self.workspace), op, condition)

    def has(self, op: Op, *traits: str) -> bool:
        return not self.table[op.kind].traits.isdisjoint(traits)

    @cached_property
    def data(self) -> set[Tensor]:
        """The inputs, and all that depends on their values."""
        return self.computed_from(self.graph.inputs).union(self.graph.inputs)

    @cached_property
    def signal(self) -> set[Tensor]:
        """The data that depends on a float input or on weights. The rest is arithmetic on whole numbers."""
        weighed = [op for op in self.graph.ops if any(x and x.is_constant and _is_weight(x) for x in op.inputs)]
        starts = [x for x in self.graph.inputs if x.dtype == "f32"]
        starts += [x for op in weighed for x in op.outputs if x in self.data]
        return self.computed_from(starts).union(starts)

    @cached_property
    def choices(self) -> set[Tensor]:
        """The indices and counts that the network picks by floats, and the flags that lead to them.

        One close call reorders all that follows, so a quantized run is given the float run's choices. A comparison
        that only picks between elements is no such choice, and its errors count.
        """
        computed = self.computed_from(x for x in self.data if x.dtype == "f32")
        choices = set[Tensor]()
        for op in reversed(self.graph.ops):
            ranks = self.has(op, "jumps") and not self.has(op, "unary", "broadcasts")
            if ranks or not choices.isdisjoint(op.outputs):
                tensors = (*op.inputs, *op.outputs)
                choices.update(x for x in tensors if x and x in computed and x.dtype != "f32")
        return choices

    def computed_from(self, tensors: Iterable[Tensor]) -> set[Tensor]:
        """The tensors that depend on the values of these, and not just on their sizes."""
        ops = self.downstream(tensors, lambda op, depth: None if self.reads_sizes(op) else 0)
        return {x for op in ops if not self.reads_sizes(op) for x in op.outputs}

    def reads_sizes(self, op: Op) -> bool:
        return "value" in self.table[op.kind].entry

    def following(self, exact: Mapping[Tensor, Array]) -> Rounding:
        """Replaces each choice by that of the float run."""
        return {x: partial(_first, exact[x]) for x in self.choices if x in exact}

    def run(self, sample: Sequence[Array]) -> Iterator[tuple[Tensor, Array]]:
        """Every tensor of the float network."""
        return self.stream(self.feed(sample))

    def marked_grid(self, op: Op) -> Grid | None:
        """The grid that `op` rounds to, if it stands for a quantization in the source model."""
        if not self.has(op, "marks_grid"):
            return None
        return Grid(op.options["to"], op.options["scale"], op.options["zero_point"])

    def operand(self, op: Op, name: str) -> Tensor | None:
        return dict(zip(self.table[op.kind].operands, op.inputs, strict=False)).get(name)

    def with_operands(self, op: Op, **operands: Tensor | None) -> list[Tensor | None]:
        return [operands.get(name, tensor) for name, tensor in self.table[op.kind].named(op.inputs)]

    def is_weighted(self, op: Op) -> bool:
        parameters = self.operand(op, "filter"), self.operand(op, "bias")
        return self.has(op, "weighted") and all(x is None or x.is_constant for x in parameters)

    def axis(self, layer: Op, side: Literal["in", "out"]) -> int:
        """That of a layer's filter along which the channels of that side lie."""
        return int(self.table[layer.kind].entry["facts"][f"{side}_axis"])

    def mixes_channels(self, op: Op) -> bool:
        return self.is_weighted(op) and self.axis(op, "in") != self.axis(op, "out")

    def is_clamp(self, op: Op) -> bool:
        """Whether `op` only limits one activation to a number."""
        sizes = [x.count for x in op.inputs if x and x.is_constant]
        return self.has(op, "broadcasts") and self.form(op).get("scale") == "same" and sizes == [1]

    def step(self, op: Op, values: Mapping[Tensor, Array], stand_in: Op | None = None) -> list[Array]:
        op = stand_in or op
        if (grid := self.marked_grid(op)) and op.inputs[0]:
            return [grid.rounded(values[op.inputs[0]])]
        return run_op(op, [None if x is None else self._constant(x) if x.is_constant else values[x] for x in op.inputs])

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
        self,
        given: Values,
        ops: Sequence[Op] | None = None,
        rounding: Rounding | None = None,
        stand_ins: Mapping[Op, Op] | None = None,
    ) -> Iterator[tuple[Tensor, Array]]:
        """The tensors that `ops` make of the given ones, or with no `ops` every tensor of the graph.

        A tensor in `rounding` is rounded as soon as it exists, and `stand_ins` run in place of their ops.
        """
        rounding, stand_ins = rounding or {}, stand_ins or {}
        own = {tensor: rounding[tensor](given[tensor]) for tensor in rounding if tensor in given}
        values = ChainMap(own, given)
        yield from (values if ops is None else own).items()
        for op in self.graph.ops if ops is None else ops:
            for tensor, array in zip(op.outputs, self.step(op, values, stand_ins.get(op)), strict=True):
                own[tensor] = rounding[tensor](array) if tensor in rounding else array
                yield tensor, own[tensor]
            self.drop_spent(op, own)

    def drop_spent(self, op: Op, values: Values) -> None:
        for tensor in op.inputs:
            if tensor and not tensor.is_constant and self.readers[tensor][-1] is op:
                values.pop(tensor, None)

    def activations(self, op: Op) -> list[Tensor]:
        """The op's float operands that are not constant."""
        return [x for x in op.inputs if x and x.dtype == "f32" and not x.is_constant]

    def name(self, tensor: Tensor) -> str:
        names = dict(zip(self.graph.inputs, self.graph.input_names, strict=False))
        return tensor.producer.origin.node if tensor.producer else f"the input `{names.get(tensor, '')}`"

    def feed(self, sample: Sequence[Array]) -> Values:
        return dict(zip(self.graph.inputs, sample, strict=True))

    def downstream(
        self, tensors: Iterable[Tensor], passes: Callable[[Op, int], int | None] = lambda op, depth: 0
    ) -> list[Op]:
        """The ops that `tensors` reach, in order. `passes` gives the depth after an op, or None to stop there."""
        reached: dict[Op, None] = {}
        pending = [(tensor, 0) for tensor in tensors]
        for tensor, depth in pending:
            for op in self.readers.get(tensor, ()):
                if op not in reached:
                    reached[op] = None
                    if (deeper := passes(op, depth)) is not None:
                        pending += [(output, deeper) for output in op.outputs]
        return sorted(reached, key=self.position.__getitem__)


def _is_weight(constant: Tensor) -> bool:
    return constant.dtype == "f32" and constant.count != 1


def _first(kept: Array, _: Array) -> Array:
    return kept
