"""Spells out ops apart from any graph, for a pass that puts them into one that is built already."""

from collections.abc import Callable
from typing import Any

from ..ir import Op, Origin, Tensor
from .builder import Builder
from .workspace import Workspace


def spelled_on(x: Tensor, workspace: Workspace, spell: Callable[[Builder, Tensor], Any]) -> tuple[Tensor, list[Op]]:
    """What `spell` makes of `x`, and its ops, none of them folded or left out. Results of its type keep its grid."""
    builder, blank = Builder(workspace), Tensor(x.dtype, x.shape)
    builder.keeps_idle_ops = builder.size_tensors.is_building = True
    builder.budget.renew()
    result = builder.tensor(spell(builder, blank))
    for op in builder.ops:
        op.inputs = [x if operand is blank else operand for operand in op.inputs]
        for output in op.outputs:
            output.quantization = x.quantization if output.dtype == x.dtype else None
    return result, builder.ops


def macro_ops(macro: str, x: Tensor, workspace: Workspace, *arguments: Any) -> list[Op]:
    return spelled_on(x, workspace, lambda builder, blank: builder.call(macro, blank, *arguments))[1]


def conversion(x: Tensor, result: Tensor, workspace: Workspace, origin: Origin) -> Op:
    """The op that takes `x` to the grid of `result`, or to floats if that has none."""
    macro, *arguments = ("requantized", result.dtype) if result.quantization else ("unpacked",)
    like = macro_ops(macro, x, workspace, *arguments)[-1]
    return Op(like.kind, [x], [result], like.options, origin)
