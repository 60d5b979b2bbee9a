"""Spells out a quantized op that has a `means`: on codes where the runtime can, and otherwise in float."""

from collections.abc import Callable

import numpy as np

from ...builder.editor import conversion
from ...builder.workspace import Workspace
from ...ir import Graph, Op, Tensor
from ...language import OpTable
from ...language.specs.legality import why_illegal


def spelled_out(op: Op, workspace: Workspace, expand: Callable[[Graph], None]) -> list[Op]:
    """Ops that write the results of `op`. `expand` replaces the ops of a float graph by their meanings."""
    from ...execute.integer.codes import Codes, Grid

    def real(x: Tensor) -> Tensor:
        if not x.quantization:
            return x if x.is_constant else Tensor(x.dtype, x.shape)
        return Tensor.of(Codes(**vars(Grid.of(x)), data=x.data).real()) if x.is_constant else Tensor("f32", x.shape)

    reals = {x: real(x) for x in op.inputs if x}
    results = [Tensor("f32" if x.quantization else x.dtype, x.shape) for x in op.outputs]
    plain = Op(op.kind, [x and reals[x] for x in op.inputs], results, op.options, op.origin)
    inner = Graph([x for x in reals.values() if not x.is_constant], results, [plain])
    expand(inner)
    inner.prune()
    coded = {new: old for old, new in reals.items()}
    if ops := _on_codes(inner, coded, dict(zip(inner.outputs, op.outputs, strict=True)), workspace.rules.ops):
        return ops
    before = [conversion(workspace, op.origin, coded[x], x) for x in inner.inputs if coded[x].quantization]
    pairs = list(zip(inner.outputs, op.outputs, strict=True))
    same = {x: old for x, old in [*coded.items(), *pairs] if not old.quantization}  # these need no converting
    steps = [step.rewired(same) for step in inner.ops]
    return before + steps + [conversion(workspace, op.origin, x, old) for x, old in pairs if old.quantization]


def _on_codes(inner: Graph, given: dict[Tensor, Tensor], results: dict[Tensor, Tensor], table: OpTable) -> list[Op]:
    """None of them, unless the op table dictates the scale of every step and has a kernel for it."""
    coded, ops = dict(given), []
    for op in inner.ops:
        spec, operands = table[op.kind], [x and coded.get(x, x) for x in op.inputs]
        data = spec.data_inputs(operands)
        if not data or not (grid := data[0].quantization):
            return []
        if pair := spec.quantized.fixed_scale.get(data[0].dtype):
            grid = grid._replace(scale=np.array(pair[:1], np.float32), zero_point=np.array(pair[1:], np.int64))
        elif not spec.quantized.shares_scale and not results.keys() >= set(op.outputs):
            return []
        coded |= {x: results.get(x) or Tensor(data[0].dtype, x.shape, quantization=grid) for x in op.outputs}
        ops.append(Op(op.kind, operands, [coded[x] for x in op.outputs], op.options, op.origin))
        if why_illegal(spec, ops[-1]):
            return []
    return ops if results.keys().isdisjoint(given) else []
