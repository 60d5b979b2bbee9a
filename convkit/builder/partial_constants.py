"""Partial constant propagation: finds the known elements of a small tensor that is not constant as a whole."""

import numpy as np

from ..errors import ExecutionError
from ..ir import Array, Op, Tensor, Undecided
from ..language.evaluation.values import Refusal
from .base import AbstractBuilder
from .folding import can_carry_sizes, moved_elements

DEEPEST_TRACE = 16


class PartialConstants:
    def __init__(self, builder: AbstractBuilder) -> None:
        self.builder = builder
        self._found: dict[Tensor, Array] = {}

    def of(self, tensor: Tensor, depth: int = 0) -> Array:
        """Each element as a number or a size, or None if only the run can tell."""
        if not can_carry_sizes("i64", tensor.shape):
            raise Undecided(f"a tensor {tensor} is too large to follow")
        if tensor.is_constant:
            return tensor.data.astype(object)
        if tensor.sizes is not None:
            return tensor.sizes
        if tensor not in self._found:
            try:
                found = self._follow(tensor.producer, tensor, depth) if tensor.producer else None
            except (ExecutionError, Refusal, Undecided):
                found = None
            self._found[tensor] = np.full(tuple(map(int, tensor.shape)), None) if found is None else found
        return self._found[tensor]

    def _follow(self, op: Op, result: Tensor, depth: int) -> Array | None:
        spec = self.builder.table[op.kind]
        if depth >= DEEPEST_TRACE:
            return None
        if "moves_data" in spec.traits:
            arrays = moved_elements(spec, op, lambda x: self.of(x, depth + 1))
            return arrays[op.outputs.index(result)] if arrays else None
        if spec.on_sizes is None and not spec.traits & {"unary", "broadcasts"}:
            return None
        inputs = [x for x in op.inputs if x]

        def element(*operands: object) -> object:
            if None in operands:
                return None
            scratch = self.builder.nested()
            scalars = [scratch.tensor(value, x.dtype) for value, x in zip(operands, inputs, strict=True)]
            folded = scratch.emit(spec, scalars, op.options)
            return scratch.values(folded) if folded.is_constant or folded.sizes is not None else None

        return np.asarray(np.vectorize(element, [object])(*(self.of(x, depth + 1) for x in inputs)))
