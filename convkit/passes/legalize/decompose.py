"""Decomposition: replaces ops by the expressions that the op table gives as their `means`."""

from collections.abc import Callable
from functools import partial

from ...builder.builder import Builder
from ...builder.editor import GraphEditor
from ...builder.inference import scope_of
from ...builder.workspace import Workspace
from ...errors import RuleError
from ...execute.run import has_integer_kernel
from ...ir import Graph, Op, Tensor, Undecided
from ...language.evaluation.bodies import as_list, evaluate
from ...language.evaluation.values import Refusal
from .decompose_quantized import decompose_quantized

_DEEPEST_DECOMPOSITION = 16


def decompose(graph: Graph, workspace: Workspace, is_due: Callable[[Op], bool]) -> None:
    """Decomposes the ops that `is_due` selects, and then those of their decompositions that it selects."""
    table = workspace.rules.ops
    if quantized := {op for op in graph.ops if is_due(op) and op.is_quantized}:
        in_float = partial(decompose, workspace=workspace, is_due=lambda op: table[op.kind].is_decomposable)
        parts = {op: decompose_quantized(op, workspace, in_float) for op in graph.ops if op in quantized}
        graph.ops = [new for op in graph.ops for new in parts.get(op, [op])]
    for _ in range(_DEEPEST_DECOMPOSITION):
        due = set(filter(is_due, graph.ops))
        if not due:
            return
        editor = GraphEditor(graph, workspace)
        for op in editor.visit():
            if op in due:
                for old, new in zip(op.outputs, _decomposition(editor.builder, op), strict=True):
                    editor.replace(old, new)
            else:
                editor.keep(op)
        editor.commit()
    raise RuleError(f"what {', '.join(sorted({op.kind for op in due}))} `means` never ends in other ops")


def _decomposition(builder: Builder, op: Op) -> list[Tensor]:
    try:
        results = as_list(evaluate(builder.table[op.kind].means, scope_of(builder, op)))
        tensors = [builder.local(builder.tensor(result)) for result in results]
        if [(x.dtype, len(x.shape)) for x in tensors] != [(x.dtype, len(x.shape)) for x in op.outputs]:
            raise Refusal(f"it gives {tensors}")
        return tensors
    except (Refusal, Undecided) as refusal:
        raise RuleError(f"what {op.kind} `means` fails on {op}: {refusal}") from None


def decompose_all(model: Graph, workspace: Workspace) -> None:
    """Decomposes every op that can be, also in subgraphs, so that the executor needs no kernel for it."""
    table = workspace.rules.ops
    for graph in list(model.walk()):
        decompose(graph, workspace, lambda op: table[op.kind].is_decomposable and not has_integer_kernel(op))


def decompose_virtual_ops(graph: Graph, workspace: Workspace) -> None:
    """Decomposes the ops that no file may hold. Fake-quant ops stay for the quantizer, if one follows."""

    def is_due(op: Op) -> bool:
        spec = workspace.rules.ops[op.kind]
        return spec.is_virtual and not (workspace.integers and "marks_grid" in spec.traits)

    decompose(graph, workspace, is_due)


def without_virtual_ops(graph: Graph, workspace: Workspace) -> Graph:
    """A copy in which a device's own ops are decomposed, unless they are custom ops."""
    copy, _ = graph.copy()
    decompose(copy, workspace, lambda op: workspace.rules.ops[op.kind].is_virtual)
    return copy
