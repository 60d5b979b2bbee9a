"""Finds the ops that have an integer kernel, and decomposes those that lack one into ops that do."""

from collections.abc import Callable

from ..builder import Builder, Workspace
from ..builder.inference import scope_of
from ..ir import Graph, Op, QParams, Tensor
from ..language import OpTable
from ..language.evaluation.bodies import holds
from ..language.specs.stages import INTEGER
from ..passes.legalize import Runtime, replace_too_new_ops
from ..passes.rewrite import Rewriter


def has_kernel(table: OpTable, op: Op, width: str) -> bool:
    """Whether `op` works on floats, and the runtime can do the same on integers of that width."""
    spec = table[op.kind]
    form, data = spec.quantized, spec.data_inputs(op.inputs)
    if width not in form.types or form.converts or not data or data[0].dtype != "f32":
        return False
    named = spec.named(op.inputs)
    return all(x is None or x.is_constant for name, x in named if name in (*form.narrow, "bias"))


def is_too_large(workspace: Workspace, op: Op, width: str) -> bool:
    """Whether the op's integer kernel overflows or fails at a size that the op may have."""
    guard = workspace.rules.ops[op.kind].quantized.too_large_when
    return guard is not None and holds(guard, scope_of(Builder(workspace), op, T=width, result=op.outputs[0]))


def with_integer_kernels(
    graph: Graph, workspace: Workspace, width_of: Callable[[Op], str | None]
) -> dict[Tensor, Tensor]:
    """Applies the `integer` rewrites to the ops that lack a kernel. Returns what replaces each old tensor."""
    successors = dict[Tensor, Tensor]()
    for part in list(graph.walk()):
        rewriter = _Decomposer(part, workspace, width_of)
        rewriter.sweep()
        later = replace_too_new_ops(part, workspace)
        successors |= later | {old: later.get(new, new) for old, new in rewriter.successors().items()}
    return successors


class _Decomposer(Rewriter):
    def __init__(self, graph: Graph, workspace: Workspace, width_of: Callable[[Op], str | None]) -> None:
        super().__init__(graph, workspace, INTEGER)
        self.widths = {op: width_of(op) for op in graph.ops}
        self.width: str | None = None
        self.runtime = Runtime(workspace)

    def replacement(self, op: Op) -> list[Tensor] | None:
        self.width = self.widths.get(op, self.width)  # what a rewrite emitted has the width of what it replaces
        is_slow = op.kind in self.workspace.rules.target.quantize.rebuilds
        if self.width is None or op.kind not in self.index:
            return None
        is_fine = has_kernel(self.workspace.rules.ops, op, self.width) and not self._is_too_new(op, self.width)
        is_fine = is_fine and not is_too_large(self.workspace, op, self.width)
        return None if is_fine and not is_slow else super().replacement(op)

    def _is_too_new(self, op: Op, width: str) -> bool:
        """Whether the oldest runtime lacks the kernel, whatever the scales."""
        qparams = QParams(width, 1.0, 0)
        inputs = [x.with_qparams(qparams) if x and x.dtype == "f32" else x for x in op.inputs]
        outputs = [x.with_qparams(qparams if x.dtype == "f32" else None) for x in op.outputs]
        return self.runtime.lack(Op(op.kind, inputs, outputs, op.options)) is not None
