"""Decomposes a quantized op: into integer ops where the runtime has them, and otherwise into float ops."""

from collections.abc import Callable

import numpy as np

from ...builder.editor import conversion
from ...builder.workspace import Workspace
from ...ir import Graph, Op, Tensor
from ...language import OpTable
from ...language.specs.legality import why_illegal


def decompose_quantized(op: Op, workspace: Workspace, decompose: Callable[[Graph], None]) -> list[Op]:
    """Returns the ops that replace `op` and write its results. `decompose` does the same for a float graph."""

    def dequantized(x: Tensor) -> Tensor:
        if not x.quantization:
            return x if x.is_constant else Tensor(x.dtype, x.shape)
        return Tensor.of(x.quantization.dequantize(x.data)) if x.is_constant else Tensor("f32", x.shape)

    floats = {x: dequantized(x) for x in op.inputs if x}
    results = [Tensor("f32" if x.quantization else x.dtype, x.shape) for x in op.outputs]
    plain = Op(op.kind, [x and floats[x] for x in op.inputs], results, op.options, op.origin)
    inner = Graph([x for x in floats.values() if not x.is_constant], results, [plain])
    decompose(inner)
    inner.prune()
    outer = {new: old for old, new in floats.items()}
    if ops := _as_integer_ops(inner, outer, dict(zip(inner.outputs, op.outputs, strict=True)), workspace.rules.ops):
        return ops
    before = [conversion(workspace, op.origin, outer[x], x) for x in inner.inputs if outer[x].quantization]
    pairs = list(zip(inner.outputs, op.outputs, strict=True))
    same = {x: old for x, old in [*outer.items(), *pairs] if not old.quantization}  # these need no converting
    steps = [step.rewired(same) for step in inner.ops]
    return before + steps + [conversion(workspace, op.origin, x, old) for x, old in pairs if old.quantization]


def _as_integer_ops(
    inner: Graph, given: dict[Tensor, Tensor], results: dict[Tensor, Tensor], table: OpTable
) -> list[Op]:
    """Quantizes a float decomposition. Empty unless the op table fixes each step's scale and has its kernel."""
    outer, ops = dict(given), []
    for op in inner.ops:
        spec, operands = table[op.kind], [x and outer.get(x, x) for x in op.inputs]
        data = spec.data_inputs(operands)
        if not data or not (params := data[0].quantization):
            return []
        if pair := spec.quantized.fixed_scale.get(data[0].dtype):
            params = params._replace(scale=np.array(pair[:1], np.float32), zero_point=np.array(pair[1:], np.int64))
        elif not spec.quantized.shares_scale and not results.keys() >= set(op.outputs):
            return []
        outer |= {x: results.get(x) or Tensor(data[0].dtype, x.shape, quantization=params) for x in op.outputs}
        ops.append(Op(op.kind, operands, [outer[x] for x in op.outputs], op.options, op.origin))
        if why_illegal(spec, ops[-1]):
            return []
    return ops if results.keys().isdisjoint(given) else []
