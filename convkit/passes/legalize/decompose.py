"""Replaces ops by what their entries say that they mean."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ...builder.builder import Builder
from ...builder.inference import op_scope
from ...builder.workspace import Workspace
from ...errors import RuleError
from ...execute.run import runs_on_codes
from ...ir import Graph, Op, Undecided
from ...language.evaluation.bodies import as_list, evaluate
from ...language.evaluation.values import Refusal
from .decompose_quantized import spelled_out

_DEEPEST_MEANING = 16


def expand(graph: Graph, workspace: Workspace, is_due: Callable[[Op], bool]) -> None:
    table = workspace.rules.ops
    if coded := {op for op in graph.ops if is_due(op) and op.is_quantized}:
        in_float = partial(expand, workspace=workspace, is_due=lambda op: table[op.kind].is_decomposable)
        graph.ops = [new for op in graph.ops for new in (spelled_out(op, workspace, in_float) if op in coded else [op])]
    for _ in range(_DEEPEST_MEANING):
        due = set(filter(is_due, graph.ops))
        if not due:
            return
        builder, meant = Builder(workspace, inputs=graph.inputs), dict[Any, Any]()
        for op in graph.ops:
            op.inputs, workspace.origin = [meant.get(x, x) for x in op.inputs], op.origin
            if op not in due:
                builder.adopt(op)
                continue
            builder.budget.renew()
            start = len(builder.ops)
            try:
                meaning = evaluate(table[op.kind].means, op_scope(builder, table[op.kind], op.inputs, op.options))
                meaning = [builder.tensor(result) for result in as_list(meaning)]
            except (Refusal, Undecided) as refusal:
                raise RuleError(f"what {op.kind} `means` fails on {op}: {refusal}") from None
            for old, new in zip(op.outputs, map(builder.local, as_list(meaning)), strict=True):
                if new.producer and new.producer in builder.ops[start:] and new not in meant and new.sizes is None:
                    # The result stays the tensor that it was, so whatever refers to it still can.
                    old.producer, meant[new] = new.producer, old
                    old.producer.outputs = [old if x is new else x for x in old.producer.outputs]
                else:
                    meant[old] = meant.get(new, new)
        for op in builder.ops:
            op.inputs = [meant.get(x, x) for x in op.inputs]
        graph.ops, graph.outputs = builder.ops, [meant.get(x, x) for x in graph.outputs]
    raise RuleError(f"what {', '.join(sorted({op.kind for op in due}))} `means` never ends in other ops")


def expand_meanings(model: Graph, workspace: Workspace) -> None:
    """Replaces each op that has a `means` by that, so that the executor needs no kernel for it."""
    for graph in list(model.walk()):
        expand(graph, workspace, lambda op: workspace.rules.ops[op.kind].is_decomposable and not runs_on_codes(op))
