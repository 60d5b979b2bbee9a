"""Refuses a model that no later stage could make sense of."""

from collections import Counter
from collections.abc import Iterator, Sequence
from graphlib import CycleError, TopologicalSorter

import onnx

from ..errors import ModelError
from .graphs import all_nodes, subgraphs

MOST_NODES = 2_000_000  # with each call of a function replaced by its body


def check_model(model: onnx.ModelProto) -> None:
    bodies = [model.graph, *model.functions]
    for text in (*(x.domain for x in model.opset_import), *(text for body in bodies for text in _names(body))):
        if isinstance(text, bytes):  # as protobuf hands over what it cannot decode
            raise ModelError(f"the model is damaged: the name {text[:80]!r} is not UTF-8 text")
    if model.functions and _count_inlined(model) > MOST_NODES:
        raise ModelError(f"with its functions written out, the model has more than {MOST_NODES:,} nodes")


def _names(body: onnx.GraphProto | onnx.FunctionProto) -> Iterator[str]:
    """The names in a graph and its subgraphs. On the way, each tensor must be given only once."""
    given = [name for node in body.node for name in node.output if name]
    if isinstance(body, onnx.GraphProto):
        given += [value.name for value in body.input]
        yield from (value.name for value in body.output)
        yield from (dim.dim_param for value in body.input for dim in value.type.tensor_type.shape.dim)
    for name, count in Counter(given).most_common(1):
        if count > 1:
            raise ModelError(f"the model has {count} tensors that are named `{name}`")
    yield from given
    for node in body.node:
        yield from (node.op_type, node.domain, *(attribute.name for attribute in node.attribute))
        for graph in subgraphs(node):
            yield from _names(graph)


def _count_inlined(model: onnx.ModelProto) -> int:
    def ops(nodes: Sequence[onnx.NodeProto]) -> list[tuple[str, str, str]]:
        return [(node.domain, node.op_type, node.overload) for node in all_nodes(nodes)]

    calls = {(body.domain, body.name, body.overload): ops(body.node) for body in model.functions}
    counts: dict[tuple[str, str, str], int] = {}
    try:
        for op in TopologicalSorter(calls).static_order():
            counts[op] = 1 + sum(counts[inner] for inner in calls.get(op, ()))
    except CycleError as error:
        raise ModelError(f"the model's function `{error.args[1][0][1]}` calls itself") from None
    return sum(counts.get(op, 1) for op in ops(model.graph.node))
