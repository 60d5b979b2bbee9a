"""Works around how the runtime treats tensors whose shape it learns only while it runs."""

from ..graph import Graph, Size, Tensor, sizes
from ..language import OpTable
from .builder import Builder
from .workspace import Workspace


def keep_outputs_readable(graph: Graph, workspace: Workspace) -> None:
    """An empty result that was sized while its op ran has no buffer, and cannot be read. A copy of it can."""
    builder = Builder(workspace, inputs=graph.inputs)
    builder.keeps_idle_ops = True
    for i, output in enumerate(graph.outputs):
        if output.producer and sizes.bounds(output.count)[0] <= 0 and _is_sized_late(output, workspace.rules.ops):
            workspace.origin = output.producer.origin
            workspace.budget.renew()
            graph.outputs[i] = builder.call("readable", output)
            graph.outputs[i].source = output.source
    graph.ops += builder.ops


def _is_sized_late(result: Tensor, table: OpTable) -> bool:
    op = result.producer
    assert op is not None
    spec, symbols = table[op.kind], set(sizes.symbols_in(result.shape))
    if "cheap" in spec.traits or result.sizes is not None:
        return False
    operands = [(spec.operands[n], x) for n, x in zip(spec.operand_names(len(op.inputs)), op.inputs, strict=True) if x]
    inherited = sizes.symbols_in(size for _, x in operands for size in x.shape)
    takes_sizes = any(not x.is_constant and (kind == "i32" or x.sizes is not None) for kind, x in operands)
    return bool(op.subgraphs) or takes_sizes or not symbols <= set(inherited)


def defer_arms(graph: Graph, workspace: Workspace) -> None:
    """The runtime checks the shapes in every arm, although one that is not taken may not fit them.

    It stops at the first op that is sized late, and goes on only when that has run. So each arm starts with one.
    """
    for op in graph.all_ops():
        for arm in op.subgraphs if "branches" in workspace.rules.ops[op.kind].traits else ():
            open_sized = [x for x in arm.inputs if Size in map(type, x.shape)]
            if open_sized and arm.ops:
                workspace.origin, builder = op.origin, Builder(workspace, inputs=arm.inputs)
                workspace.budget.renew()
                builder.size_tensors.is_building = True
                builder.call("sized_late", open_sized[0])
                arm.ops[:0] = builder.ops
