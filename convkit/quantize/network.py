"""A float graph as the quantizer sees it: which tensors share a grid, and runs with some of them rounded."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from ..execute import run_op
from ..graph import Array, Graph, Op, Tensor
from ..language import OpTable

Values: TypeAlias = dict[Tensor, Array]
Rounding: TypeAlias = Mapping[Tensor, Callable[[Array], Array]]


class Network:
    def __init__(self, graph: Graph, table: OpTable) -> None:
        self.graph, self.table = graph, table
        self.position = {op: i for i, op in enumerate(graph.ops)}
        self.readers: dict[Tensor | None, list[Op]] = {}
        self._constants: Values = {}
        for op in graph.ops:
            for tensor in dict.fromkeys(op.inputs):
                self.readers.setdefault(tensor, []).append(op)

    def form(self, op: Op) -> dict[str, Any]:
        """What the op table says of the op on quantized tensors."""
        return dict(self.table[op.kind].entry.get("quantized", {}))

    def operand(self, op: Op, name: str) -> Tensor | None:
        return dict(zip(self.table[op.kind].operands, op.inputs, strict=False)).get(name)

    def with_operands(self, op: Op, **operands: Tensor | None) -> list[Tensor | None]:
        names = self.table[op.kind].operand_names(len(op.inputs))
        return [operands.get(name, tensor) for name, tensor in zip(names, op.inputs, strict=True)]

    def is_weighted(self, op: Op) -> bool:
        parameters = self.operand(op, "filter"), self.operand(op, "bias")
        return "weighted" in self.table[op.kind].traits and all(x is None or x.is_constant for x in parameters)

    def step(self, op: Op, values: Mapping[Tensor, Array], stand_in: Op | None = None) -> list[Array]:
        op = stand_in or op
        return run_op(op, [x and (self._constant(x) if x.is_constant else values[x]) for x in op.inputs])

    def _constant(self, tensor: Tensor) -> Array:
        if not isinstance(tensor.content, tuple):
            return tensor.data
        if tensor not in self._constants:  # each is read once for every sample
            self._constants[tensor] = tensor.data
        return self._constants[tensor]

    def run(
        self,
        values: Values,
        ops: Iterable[Op] | None = None,
        rounding: Rounding | None = None,
        stand_ins: Mapping[Op, Op] | None = None,
    ) -> Values:
        """`values`, with what `ops` make of them. A tensor in `rounding` is rounded as soon as it exists."""
        rounding = rounding or {}
        values = values | {tensor: rounding[tensor](values[tensor]) for tensor in rounding if tensor in values}
        for op in self.graph.ops if ops is None else ops:
            for tensor, array in zip(op.outputs, self.step(op, values, (stand_ins or {}).get(op)), strict=True):
                values[tensor] = rounding[tensor](array) if tensor in rounding else array
        return values

    def feed(self, sample: Sequence[Array]) -> Values:
        return dict(zip(self.graph.inputs, sample, strict=True))

    def downstream(self, tensors: Iterable[Tensor], passes: Callable[[Op, int], int | None]) -> list[Op]:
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
