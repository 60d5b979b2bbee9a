"""Builds a graph op by op: types each op from the table, folds what it can, and emits equal ops once."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from ..ir import INTEGER_LIMITS, NUMPY_TYPES, Array, Dim, Graph, Op, Size, Tensor, Undecided, sizes
from ..language import OpSpec
from ..language.evaluation.bodies import evaluate
from ..language.evaluation.values import Refusal
from .base import AbstractBuilder
from .folding import fold
from .functions import function_table
from .inference import frozen, has_elements_in_cache_key, infer, op_scope
from .size_tensors import SizeTensors
from .workspace import Workspace

_PLAIN_NUMBERS = set("0123456789.-[], ")


class Builder(AbstractBuilder):
    def __init__(self, workspace: Workspace, parent: Builder | None = None, inputs: Sequence[Tensor] = ()) -> None:
        self.workspace, self.parent = workspace, parent
        if not workspace.cache.functions:
            workspace.cache.functions = function_table(workspace.rules)
        self.budget, self.functions = workspace.budget, workspace.cache.functions
        self.table, self.operators, self.uses = workspace.rules.ops, workspace.rules.operators, {}
        self.ops: list[Op] = []
        self.size_tensors: SizeTensors = SizeTensors(self, parent.size_tensors if parent else None)
        self.captures, self.assumed = {}, dict(parent.assumed) if parent else {}
        self.keeps_idle_ops = False  # whether to emit ops that change nothing
        self._own: set[Tensor] = set()
        self._emitted: dict[object, list[Tensor]] = {}
        for tensor in inputs:
            self._claim(tensor)

    def nested(self, inputs: Sequence[Tensor] = ()) -> Self:
        return type(self)(self.workspace, self, inputs)

    def arm(self) -> Self:
        arm = self.nested()
        arm._emitted = dict(self._emitted)
        return arm

    def emit(self, spec: OpSpec, operands: Sequence[object], keywords: Mapping[str, object]) -> Any:
        self.budget.spend(10)
        options = self._options(spec, keywords)
        inputs = self._operands(spec, operands, keywords, options)
        key = (spec, self.size_tensors.is_building, *map(_identity, inputs), *map(frozen, options.values()))
        outputs = self._emitted.get(key)
        if outputs is None:
            op = Op(spec.name, inputs, [], options, self.workspace.provenance.origin)
            inferred = infer(self, op)
            if inferred.is_unchanged and not self.keeps_idle_ops:
                return spec.data_inputs(inputs)[0]
            if spec.is_virtual and all(x is None or x.is_constant for x in inputs):
                return evaluate(spec.means, op_scope(self, op))
            outputs = fold(self, op, inferred, folds_sizes=not self.size_tensors.is_building)
            if outputs is None:
                outputs = [Tensor(dtype, shape) for dtype, shape in inferred.types]
                for output in outputs:
                    output.bounds = inferred.bounds.get(output.dtype)
                local = [tensor and self.local(tensor) for tensor in inputs]
                self.adopt(Op(spec.name, local, outputs, options, op.origin))
            if "random" not in spec.traits and not self.is_precomputing:  # whose steps would all stay in memory
                self._emitted[key] = outputs
        return list(outputs) if spec.shapes is not None or len(outputs) > 1 else outputs[0]

    def reshape(self, x: Tensor, shape: Iterable[Dim]) -> Tensor:
        return self.tensor(self.call("with_shape", x, list(shape)))

    def transpose(self, x: Tensor, order: Iterable[int]) -> Tensor:
        return self.tensor(self.call("transposed", x, list(order)))

    def adopt(self, op: Op) -> None:
        """Appends an op whose inputs are already tensors of this graph."""
        self.ops.append(op)
        for output in op.outputs:
            self._claim(output)

    def _claim(self, tensor: Tensor) -> None:
        if self.parent:
            self._own.add(tensor)
        self.size_tensors.note(tensor)
        if self.runs_always:
            for size in tensor.shape:
                sizes.assume_is_axis(size)

    def local(self, tensor: Tensor) -> Tensor:
        """`tensor` as an op of this graph can read it."""
        if tensor.sizes is not None:
            return self.size_tensors.build(tensor.dtype, tensor.sizes)
        if self.parent is None or tensor.content is not None or tensor in self._own:
            return tensor
        return self.capture(self.parent.local(tensor))

    def capture(self, outer: Tensor) -> Tensor:
        if outer not in self.captures:
            self.captures[outer] = Tensor(outer.dtype, outer.shape, bounds=outer.bounds, declared=outer.declared)
            self._claim(self.captures[outer])
        return self.captures[outer]

    def can_compute(self, size: Dim) -> bool:
        return self.size_tensors.can_compute(size)

    def _options(self, spec: OpSpec, keywords: Mapping[str, object]) -> dict[str, object]:
        options = dict(spec.options)
        for name, value in keywords.items():
            if name in options:
                if value is not None:
                    options[name] = self._option_value(value)
            elif name not in spec.operands:
                raise Refusal(f"{spec.name} has no option `{name}`")
        if None in options.values():
            raise Refusal(f"{spec.name} needs the option `{next(n for n in options if options[n] is None)}`")
        return options

    def _option_value(self, value: object) -> object:
        value = self.values(value)
        if isinstance(value, Size):
            raise Undecided(f"an option cannot be {value}, which is known only at run time")
        if isinstance(value, dict):
            raise Refusal("an option cannot be a record or a mapping")
        return [self._option_value(item) for item in self._counted(value)] if isinstance(value, list) else value

    def _operands(
        self, spec: OpSpec, operands: Sequence[object], keywords: Mapping[str, object], options: dict[str, object]
    ) -> list[Tensor | None]:
        count, kinds, given = len(spec.operands), spec.operands, list(operands)
        if len(given) < count:
            given += map(keywords.get, spec.operand_names(count)[len(given) :])
        if spec.variadic and len(given) == count and isinstance(given[-1], list):
            given[-1:] = given[-1]
        elif len(given) > count and not spec.variadic:
            raise Refusal(f"{spec.name} takes {count} operands, not {len(given)}")
        named = list(zip(spec.operand_names(len(given)), given, strict=True))
        types = [x.dtype for name, x in named if type(x) is Tensor and kinds[name] == "T"]
        data_type = types[0] if types else spec.types[0] if spec.types and len(spec.types) == 1 else None
        inputs: list[Tensor | None] = []
        for name, value in named:
            kind = kinds[name]
            if value is None:
                if name not in spec.defaults:
                    raise Refusal(f"{spec.name} needs its operand `{name}`")
                value = evaluate(spec.defaults[name], op_scope(self, Op(spec.name, inputs, [], options)))
            if value is None:
                pass
            elif kind in ("T", "state"):
                value = value if type(value) is Tensor else self.tensor(value, data_type, integers="i32")
                if value.dtype != (data_type := data_type or value.dtype):
                    raise Refusal(f"{spec.name} takes one type, and got {data_type} and {value.dtype}")
            elif kind == "any" or (kind == "index" and type(value) is Tensor and value.dtype == "i64"):
                value = self.tensor(value)
            else:
                value = self.tensor(value, "i32" if kind == "index" else kind)
            inputs.append(value)
        return inputs

    def operate(self, symbol: str, *operands: object) -> object:
        operator = self.workspace.rules.operators.get(symbol, {})
        if "emit" not in operator:
            raise Refusal(f"the rules give `{symbol}` no meaning on tensors")
        like = next(operand.dtype for operand in operands if type(operand) is Tensor)
        return self.call(operator["emit"], *(x if type(x) is Tensor else self.tensor(x, like) for x in operands))

    def values(self, value: object) -> Any:
        if type(value) is not Tensor:
            return value
        self.workspace.cache.uncacheable_reads += not has_elements_in_cache_key(value)
        if value.is_constant:
            self.budget.spend(int(value.count))
            return value.data.tolist()
        return self.size_tensors.elements(value).tolist()

    def tensor(self, value: object, dtype: str | None = None, integers: str = "i64") -> Tensor:
        if type(value) is Tensor:
            return value if dtype in (None, value.dtype) else self.call("converted", value, dtype)
        if isinstance(value, np.ndarray):
            return self._tensor_of(value, dtype, integers)
        value = self._unpacked(value)
        # Rules write the same few axes and shapes over and over.
        key = (repr(value), dtype, integers)
        if key not in self.workspace.cache.literals:
            tensor = self._tensor_of(np.array(value, object), dtype, integers)
            if not tensor.is_constant or not set(key[0]) <= _PLAIN_NUMBERS:
                return tensor
            self.workspace.cache.literals[key] = tensor
        return self.workspace.cache.literals[key]

    def _tensor_of(self, elements: Array, dtype: str | None, integers: str) -> Tensor:
        kinds = set(map(type, elements.flat))
        if not kinds <= {bool, int, float, Size}:
            raise Refusal(f"a tensor cannot be made of {str(elements.tolist())[:60]}")
        dtype = dtype or ("f32" if float in kinds else "bool" if kinds == {bool} else integers)
        if Size in kinds:
            carrier = dtype if dtype in ("i32", "bool") else "i64"
            return self.tensor(Tensor(carrier, elements.shape, sizes=elements), dtype)
        if float in kinds and dtype in INTEGER_LIMITS and any(x != int(x) for x in elements.flat):
            raise Refusal(f"{elements.tolist()} is not of type {dtype}")
        with np.errstate(over="ignore"):
            return self.workspace.constant(elements.astype(NUMPY_TYPES[dtype]))

    def _unpacked(self, value: object) -> object:
        if type(value) is not list:
            return self.values(value)
        return [x if type(x) is int else self._unpacked(x) for x in self._counted(value)]

    def _counted(self, items: list[object]) -> list[object]:
        self.budget.spend(len(items))
        return items

    def expect(self, condition: Dim) -> None:
        if isinstance(condition, Size):
            self.workspace.sizes.expectations[condition] = None

    def require(self, condition: Dim) -> None:
        self.expect(condition)
        if self.runs_always:
            sizes.assume_at_least(condition, 1)

    def graph(self, inputs: list[Tensor], outputs: Sequence[Tensor]) -> Graph:
        graph = Graph(inputs, [self.local(output) for output in outputs], self.ops)
        graph.prune()
        return graph


def _identity(x: Tensor | None) -> object:
    """Tensors that hold the same sizes are the same operand."""
    return x if x is None or x.sizes is None else (x.dtype, x.sizes.shape, *x.sizes.flat)
