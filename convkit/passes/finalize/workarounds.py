"""Works around how the runtime treats subgraphs, shared memory, and tensors that it sizes only while it runs."""

from collections import Counter
from dataclasses import replace

from ...builder.editor import GraphEditor, macro_ops
from ...builder.workspace import Workspace
from ...ir import Graph, Origin, Tensor, sizes
from ...language import OpTable


def separate_outputs(graph: Graph, workspace: Workspace) -> None:
    """Copies each output that is also an input or another output, which the runtime would leave zero."""
    taken = set(graph.inputs)
    for i, output in enumerate(graph.outputs):
        if output in taken and output.is_constant:
            graph.outputs[i] = replace(output)
        elif output in taken:
            _copy_output(graph, i, workspace, output.producer.origin if output.producer else Origin(), "duplicated")
        taken.add(output)


def keep_outputs_readable(graph: Graph, workspace: Workspace) -> None:
    """Copies each output that is sized while its op runs and may be empty, since it then has no buffer."""
    for i, output in enumerate(graph.outputs):
        if output.producer and sizes.bounds(output.count)[0] <= 0 and _is_sized_late(output, workspace.rules.ops):
            _copy_output(graph, i, workspace, output.producer.origin)


def _is_sized_late(result: Tensor, table: OpTable) -> bool:
    op = result.producer
    assert op is not None
    spec, symbols = table[op.kind], set(sizes.symbols_in(result.shape))
    operands = [(spec.operands[n], x) for n, x in spec.named(op.inputs) if x]
    inherited = sizes.symbols_in(size for _, x in operands for size in x.shape)
    takes_sizes = any(not x.is_constant and (kind == "i32" or x.sizes is not None) for kind, x in operands)
    return bool(op.subgraphs) or takes_sizes or not symbols <= set(inherited)


def guard_shared_memory(model: Graph, workspace: Workspace) -> None:
    """Gives a second reader to each operand that the runtime would overwrite although it is still needed.

    Where several tensors share memory, the runtime counts the readers of only the first and the last.
    """

    def made_by(tensor: Tensor, *traits: str) -> bool:
        return bool(tensor.producer and set(traits) & set(workspace.rules.ops[tensor.producer.kind].traits))

    def hides_a_reader(tensor: Tensor, readers: Counter[Tensor | None]) -> bool:
        while made_by(tensor, "aliases") and tensor.producer and (viewed := tensor.producer.inputs[0]):
            if readers[viewed] > 1 and made_by(viewed, "aliases", "overwrites"):
                return True
            tensor = viewed
        return False

    for graph in model.walk():
        readers = graph.count_uses()
        editor = GraphEditor(graph, workspace)
        for op in editor.visit():
            if "overwrites" in workspace.rules.ops[op.kind].traits:
                lone = (x for x in op.inputs if x and readers[x] == 1 and hides_a_reader(x, readers))
                for x in (x for x in lone if sizes.equal(x.count, op.outputs[0].count) != 0):
                    editor.builder.ops += macro_ops(workspace, op.origin, "idle_reader", x)
            editor.keep(op)
        editor.commit()


def guard_subgraphs(model: Graph, workspace: Workspace) -> None:
    for op in model.all_ops():
        traits = workspace.rules.ops[op.kind].traits
        for graph in op.subgraphs:
            is_body = "loops" in traits and graph is op.subgraphs[-1]
            if is_body:
                _separate_results(graph, workspace, op.origin)
            # The runtime checks the shapes in an arm that is not taken, and which may not fit them. It also overlooks
            # a loop's state that grows from 0 rows to 1. It does neither past an op that is sized late.
            grows = is_body and any(a.shape != b.shape for a, b in zip(graph.inputs, graph.outputs, strict=True))
            open_sized = [x for x in graph.inputs if x.has_open_size]
            if open_sized and graph.ops and (grows or "branches" in traits):
                graph.ops[:0] = macro_ops(workspace, op.origin, "sized_late", open_sized[0])


def _separate_results(graph: Graph, workspace: Workspace, origin: Origin) -> None:
    """Copies each loop result that is another position's input, which would be overwritten before it is read."""
    for i, result in enumerate(graph.outputs):
        if result in graph.inputs and result is not graph.inputs[i]:
            _copy_output(graph, i, workspace, origin)


def _copy_output(graph: Graph, position: int, workspace: Workspace, origin: Origin, macro: str = "readable") -> None:
    original = graph.outputs[position]
    graph.ops += macro_ops(workspace, origin, "duplicated" if original.quantization else macro, original)
    graph.outputs[position] = graph.ops[-1].outputs[0]
    graph.outputs[position].source = original.source
