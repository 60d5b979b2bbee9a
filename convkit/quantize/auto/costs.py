"""Estimates the time of an op from the target's `costs`: its arithmetic, and the bytes that it moves."""

from collections.abc import Sequence
from dataclasses import replace

from ...builder import Builder, Workspace
from ...builder.inference import scope_of
from ...errors import RuleError
from ...ir import Array, Graph, Op, Size, Tensor, Undecided, sizes
from ...language.evaluation.bodies import evaluate
from ...language.evaluation.values import Refusal
from ...language.specs.targets import Costs

_UNKNOWN_SIZE = 64  # of an open axis that no sample shows
_ACTIVATION_BYTES = {"f32": 4, "hybrid": 4, "int4": 4, "i8": 1, "i16": 2}


class CostModel:
    def __init__(self, costs: Costs, workspace: Workspace, graph: Graph, sample: Sequence[Array] = ()) -> None:
        """Open sizes are taken to be those of the sample."""
        self.costs, self._builder = costs, Builder(workspace)
        pairs = (
            pair
            for x, array in zip(graph.inputs, sample, strict=False)
            for pair in zip(x.shape, array.shape, strict=True)
        )
        self._sizes = {size.atom: value for size, value in pairs if isinstance(size, Size) and size.atom}

    def has_kernel(self, op: Op, kernel: str) -> bool:
        return kernel in self.costs.ops.get(op.kind, {})

    def of_op(self, op: Op, kernel: str, weight_bits: int = 32) -> float:
        """`kernel` is f32, hybrid, int4, i8 or i16."""
        spec = self._builder.table[op.kind]
        if spec.reads_only_shape or "aliases" in spec.traits:
            return self.costs.op
        activations = sum(self.elements(x) for x in (*op.inputs, *op.outputs) if x and not x.is_constant)
        weights = sum(int(x.count) for x in spec.data_inputs(op.inputs) if x.is_constant and spec.index_limit is None)
        moved = activations * _ACTIVATION_BYTES[kernel] + weights * weight_bits / 8
        return self.costs.op + self.costs.byte * moved + self._arithmetic(op, kernel)

    def of_conversion(self, tensor: Tensor) -> float:
        """Of quantizing it to int8, or of dequantizing it."""
        return self.costs.op + self.costs.byte * self.elements(tensor) * (_ACTIVATION_BYTES["f32"] + 1)

    def of_graph(self, graph: Graph) -> float:
        """Each op in the form that it has. Ops on constants alone run once, when the file is loaded."""
        total = 0.0
        for op in graph.all_ops():
            if not all(x is None or x.is_constant for x in op.inputs):
                types = {x.dtype for x in (*op.inputs, *op.outputs) if x and x.quantization and not x.is_constant}
                kernel = "i16" if "i16" in types else "i8" if types else "hybrid" if op.is_quantized else "f32"
                total += self.of_op(op, kernel, 8 if op.is_quantized else 32)
        return total

    def elements(self, tensor: Tensor) -> int:
        return sizes.evaluate(tensor.count, self._sizes, _UNKNOWN_SIZE)

    def _arithmetic(self, op: Op, kernel: str) -> float:
        kernels = self.costs.ops.get(op.kind, {})
        if kernel not in kernels and kernel != "f32":  # a slow kernel
            return self._arithmetic(op, "f32") + self.costs.outside * sum(map(self.elements, op.outputs))
        if kernel not in kernels:
            return 0
        sized = Op(op.kind, [x and self._sized(x) for x in op.inputs], [], op.options)
        try:
            cost = evaluate(kernels[kernel], scope_of(self._builder, sized, result=self._sized(op.outputs[0])))
        except (Refusal, Undecided) as refusal:
            raise RuleError(f"the `{kernel}` cost of {op.kind} fails on {op.origin.node}: {refusal}") from None
        if not isinstance(cost, int | float) or not cost >= 0:
            raise RuleError(f"the `{kernel}` cost of {op.kind} must be a number from 0 up, and is {cost}")
        return cost

    def _sized(self, x: Tensor) -> Tensor:
        shape = tuple(sizes.evaluate(size, self._sizes, _UNKNOWN_SIZE) for size in x.shape)
        return x if shape == x.shape else replace(x, shape=shape)
