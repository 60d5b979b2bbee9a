"""Which tensors of a float graph depend on which, through its branches and loops too."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import product

import numpy as np

from ..ir import Graph, Op, Tensor
from ..language import OpTable
from ..language.specs.quantization import QuantizationSpec


class Dataflow:
    def __init__(self, graph: Graph, table: OpTable) -> None:
        self.graph, self.table = graph, table
        self.ops = list(_in_order(graph))
        self.position = {op: i for i, op in enumerate(self.ops)}
        self.results = {x for part in graph.walk() for x in part.outputs}
        self.readers: dict[Tensor | None, list[Op]] = {}
        self.outermost: dict[Op | Tensor, Op] = {}  # for all that is in a subgraph, the main graph's op that runs it
        self._handed_on: dict[Tensor, list[Tensor]] = {}  # into a subgraph, or out of one
        for op in self.ops:
            for tensor in dict.fromkeys(op.inputs):
                self.readers.setdefault(tensor, []).append(op)
            for part in op.subgraphs:
                self._connect(op, part)

    def _connect(self, op: Op, part: Graph) -> None:
        for inner in part.walk():
            made = [x for step in inner.ops for x in step.outputs]
            self.outermost.update(dict.fromkeys([*inner.inputs, *inner.ops, *made], op))
        first = len(op.inputs) - len(part.inputs)
        pairs = [*zip(op.inputs[first:], part.inputs, strict=True), *product(op.inputs[:first], op.outputs)]
        if self.has(op, "loops") and part is not op.subgraphs[-1]:  # its condition
            pairs += product(part.outputs, op.outputs)
        else:
            pairs += zip(part.outputs, op.outputs, strict=True)
            for other in op.subgraphs if self.has(op, "loops") else ():
                pairs += zip(part.outputs, other.inputs, strict=True)
        for source, destination in pairs:
            if source:
                self._handed_on.setdefault(source, []).append(destination)

    def form(self, op: Op) -> QuantizationSpec:
        """What the op table says of the op on quantized tensors."""
        return self.table[op.kind].quantized

    def has(self, op: Op, *traits: str) -> bool:
        return not self.table[op.kind].traits.isdisjoint(traits)

    def reads_sizes(self, op: Op) -> bool:
        return self.table[op.kind].reads_only_shape

    def is_bounded(self, op: Op) -> bool:
        """Whether its results have a range of their own, as probabilities do."""
        return bool(self.form(op).fixed_scale)

    def activations(self, op: Op) -> list[Tensor]:
        """The op's float operands that are not constant."""
        return [x for x in op.inputs if x and x.dtype == "f32" and not x.is_constant]

    def computed_from(
        self, tensors: Iterable[Tensor], passes: Callable[[Tensor], bool] = lambda tensor: True
    ) -> set[Tensor]:
        """The tensors that depend on the values of these, and not just on their sizes, by way of those that pass."""
        reached, pending = set[Tensor](), list(tensors)
        for tensor in pending:
            ops = (op for op in self.readers.get(tensor, ()) if not op.subgraphs and not self.reads_sizes(op))
            for x in (*self._handed_on.get(tensor, ()), *(x for op in ops for x in op.outputs)):
                if x not in reached and passes(x):
                    reached.add(x)
                    pending.append(x)
        return reached

    @cached_property
    def data(self) -> set[Tensor]:
        """The inputs, and all that depends on their values."""
        return self.computed_from(self.graph.inputs).union(self.graph.inputs)

    @cached_property
    def signal(self) -> set[Tensor]:
        """The floats that come from a float input or from weights. The rest is arithmetic on sizes, flags or labels."""
        weighed = [op for op in self.ops if any(x and self.is_weight(x, op) for x in op.inputs)]
        starts = [*self.graph.inputs, *(x for op in weighed for x in op.outputs if x in self.data)]
        starts = list(filter(_is_float, starts))
        return self.computed_from(starts, _is_float).union(starts)

    def is_weight(self, tensor: Tensor, reader: Op) -> bool:
        """A list that is only looked up in, or a table of whole numbers, holds labels and must stay exact."""
        if not tensor.is_constant or tensor.dtype != "f32" or tensor.count == 1:
            return False
        if self.has(reader, "compares"):  # thresholds
            return False
        if self.has(reader, "weighted") or tensor.packed:
            return True
        if len(tensor.shape) == 1 and (
            self.has(reader, "moves_data") or self.table[reader.kind].index_limit is not None
        ):
            return False
        data = tensor.data
        return any((np.rint(part) != part).any() for part in (data.flat[-1024:], data))

    @cached_property
    def choices(self) -> set[Tensor]:
        """The indices and counts that the network picks by floats, and the flags and roundings that lead to them.

        A comparison that only picks between elements is no such choice.
        """
        choices, counts = set[Tensor](), set[Tensor | None]()
        for op in reversed(self.ops):
            computed = [x for x in (*op.inputs, *op.outputs) if x and x in self.from_floats]
            if self.ranks(op) or self._sets_a_size(op) or not choices.isdisjoint(op.outputs):
                choices.update(x for x in computed if not _is_float(x))
            if self._sets_a_size(op):
                counts.update(x for x in op.inputs if x in choices)
            if not counts.isdisjoint(op.outputs) and not self.has(op, "weighted") and not self.reads_sizes(op):
                rounds = self.has(op, "jumps") and self.has(op, "unary") and all(map(_is_float, computed))
                choices.update(op.outputs if rounds and computed else ())
                counts.update(() if rounds else op.inputs)
        return choices

    def _sets_a_size(self, op: Op) -> bool:
        known = {size for x in op.inputs if x for size in x.shape}
        is_new = any(type(size) is not int and size not in known for x in op.outputs for size in x.shape)
        return is_new and not op.subgraphs and self.table[op.kind].index_limit is None

    @cached_property
    def from_floats(self) -> set[Tensor]:
        return self.computed_from(filter(_is_float, self.data))

    def ranks(self, op: Op) -> bool:
        return self.has(op, "jumps") and not self.has(op, "unary", "broadcasts")

    @cached_property
    def probabilities(self) -> set[Tensor]:
        """The results of bounded ops, and what is made of them without weights or units."""

        def keeps_unit(x: Tensor) -> bool:
            return not x.producer or not any(y and self.is_weight(y, x.producer) for y in x.producer.inputs)

        starts = [x for op in self.ops if self.is_bounded(op) for x in op.outputs]
        return self.computed_from(starts, keeps_unit).union(starts)


def _is_float(tensor: Tensor) -> bool:
    return tensor.dtype[0] == "f"


def _in_order(graph: Graph) -> Iterator[Op]:
    """The ops of a subgraph come before the op that runs it."""
    for op in graph.ops:
        for part in op.subgraphs:
            yield from _in_order(part)
        yield op
