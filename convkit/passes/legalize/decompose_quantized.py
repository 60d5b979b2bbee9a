"""Decomposes a quantized op: into integer ops where the runtime has them, and otherwise into float ops."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ...builder.editor import conversion
from ...builder.workspace import Workspace
from ...errors import RuleError
from ...execute import run_op
from ...ir import Arithmetic, Graph, Op, Tensor
from ...language import OpTable
from ...language.specs.legality import why_illegal


def decompose_quantized(op: Op, workspace: Workspace, decompose: Callable[[Graph], None]) -> list[Op]:
    """Returns the ops that replace `op` and write its results. `decompose` does the same for a float graph."""
    arithmetic, meaning = op.outputs[0].arithmetic, None
    has_weights = any(x and x.is_constant and x.quantization for x in op.inputs)
    if has_weights:
        with contextlib.suppress(RuleError):  # a meaning may need their values
            meaning = _in_float(op, decompose, hides_weights=True)
    inner, outer = meaning or _in_float(op, decompose)
    if ops := _as_integer_ops(inner, outer, dict(zip(inner.outputs, op.outputs, strict=True)), workspace.rules.ops):
        return _without_constant_steps(ops, op.outputs)
    if meaning and not arithmetic:  # a runtime is better off with float constants
        inner, outer = _in_float(op, decompose)
    pairs = list(zip(inner.outputs, op.outputs, strict=True))
    same = {x: old for x, old in [*outer.items(), *pairs] if not old.quantization}  # these need no converting
    if arithmetic and all(x.quantization or x.dtype != "f32" for x in same.values()):
        same = _as_doubles(inner, arithmetic) | same
    before = [conversion(workspace, op.origin, outer[x], same.get(x, x)) for x in inner.inputs if outer[x].quantization]
    steps = [step.rewired(same) for step in inner.ops]
    after = [conversion(workspace, op.origin, same.get(x, x), old) for x, old in pairs if old.quantization]
    return before + steps + after


def _in_float(
    op: Op, decompose: Callable[[Graph], None], hides_weights: bool = False
) -> tuple[Graph, dict[Tensor, Tensor]]:
    """What the op means on real values, and the operand that each of those stands for."""

    def dequantized(x: Tensor) -> Tensor:
        if not x.quantization:
            return x if x.is_constant else Tensor(x.dtype, x.shape)
        is_shown = x.is_constant and not hides_weights
        return Tensor.of(x.quantization.dequantize(x.data)) if is_shown else Tensor("f32", x.shape)

    floats = {x: dequantized(x) for x in op.inputs if x}
    results = [Tensor("f32" if x.quantization else x.dtype, x.shape) for x in op.outputs]
    plain = Op(op.kind, [x and floats[x] for x in op.inputs], results, op.options, op.origin)
    inner = Graph([x for x in floats.values() if not x.is_constant], results, [plain])
    decompose(inner)
    inner.prune()
    return inner, {new: old for old, new in floats.items()}


def _as_doubles(inner: Graph, arithmetic: Arithmetic) -> dict[Tensor, Tensor]:
    """A double for each float of the graph, so that only the device's own rounding shows in the result."""
    if any(op.subgraphs or "f32" in op.options.values() for op in inner.ops):
        return {}
    floats = [x for x in (*inner.inputs, *(x for op in inner.ops for x in (*op.inputs, *op.outputs))) if x]
    return {
        x: Tensor.of(x.data.astype(np.float64)) if x.is_constant else Tensor("f64", x.shape, arithmetic=arithmetic)
        for x in floats
        if x.dtype == "f32"
    }


def _as_integer_ops(
    inner: Graph, given: dict[Tensor, Tensor], results: dict[Tensor, Tensor], table: OpTable
) -> list[Op]:
    """Quantizes a float decomposition. Empty unless the op table fixes each step's scale and has its kernel."""
    outer, ops, ends = dict(given), [], _rounded_as_results(inner, results, table)
    arithmetic = next(iter(results.values())).arithmetic
    for op in inner.ops:
        spec, operands = table[op.kind], [x and outer.get(x, x) for x in op.inputs]
        data = spec.data_inputs(operands)
        if not data or not (params := data[0].quantization):
            return []
        if pair := spec.quantized.fixed_scale.get(data[0].dtype):
            if arithmetic and not results.keys() >= set(op.outputs):  # such a device rounds only once
                return []
            params = params._replace(scale=np.array(pair[:1], np.float32), zero_point=np.array(pair[1:], np.int64))
        elif arithmetic and spec.quantized.terms is not None and not ends.keys() >= set(op.outputs):
            return []
        elif not spec.quantized.shares_scale:
            if not ends.keys() >= set(op.outputs):
                return []
            params = ends[op.outputs[0]].quantization
        inside = {x: Tensor(data[0].dtype, x.shape, quantization=params, arithmetic=arithmetic) for x in op.outputs}
        outer |= {x: results.get(x, own) for x, own in inside.items()}
        ops.append(Op(op.kind, operands, [outer[x] for x in op.outputs], op.options, op.origin))
        if why_illegal(spec, ops[-1]):
            return []
    return ops if results.keys().isdisjoint(given) else []


def _rounded_as_results(inner: Graph, results: dict[Tensor, Tensor], table: OpTable) -> dict[Tensor, Tensor]:
    """The tensors whose values are only moved or picked on their way to a result, each with that result."""
    ends, uses = dict(results), inner.count_uses()
    for op in reversed(inner.ops):
        spec = table[op.kind]
        if (spec.quantized.picks or "moves_data" in spec.traits) and op.outputs[0] in ends and len(op.outputs) == 1:
            ends |= {x: ends[op.outputs[0]] for x in spec.data_inputs(op.inputs) if uses[x] == 1}
    return ends


def _without_constant_steps(ops: list[Op], results: list[Tensor]) -> list[Op]:
    """Computes now what only rearranges weights."""
    kept, folded = [], dict[Tensor, Tensor]()
    for op in (op.rewired(folded) for op in ops):
        if all(x is None or x.is_constant for x in op.inputs) and not set(op.outputs) & set(results):
            arrays = run_op(op, [x.data if x else None for x in op.inputs])
            folded |= {x: replace(x, content=a, producer=None) for x, a in zip(op.outputs, arrays, strict=True)}
        else:
            kept.append(op)
    return kept
