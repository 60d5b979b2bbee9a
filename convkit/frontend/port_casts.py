"""Puts casts between a graph and some of its inputs and outputs, which keep their names."""

from collections.abc import Sequence

import onnx

from .graphs import all_nodes, subgraphs


def cast_ports(
    graph: onnx.GraphProto,
    inputs: Sequence[str],
    outputs: Sequence[str],
    inside: int,
    outside: int,
    cast_back: onnx.NodeProto,
) -> list[str]:
    """Gives ports the type `outside`, while the graph computes in `inside`. Returns the names of those that changed.

    `cast_back` is the node for each output, without its input and output.
    """
    outputs = [name for name in dict.fromkeys(outputs) if any(name in node.output for node in graph.node)]
    inner = rename_inside(graph, [*inputs, *outputs], onnx.TensorProto.DataType.Name(inside).lower())
    for name in inputs:
        graph.node.insert(0, onnx.helper.make_node("Cast", [name], [inner[name]], to=inside))
    for name in outputs:
        graph.node.append(cast_back)
        graph.node[-1].input.append(inner[name])
        graph.node[-1].output.append(name)
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.name in inner:
            value.type.tensor_type.elem_type = outside
    return list(inner)


def rename_inside(graph: onnx.GraphProto, ports: Sequence[str], suffix: str) -> dict[str, str]:
    """Makes the nodes read and write new names in place of these ports. Returns the new name of each."""
    nodes, ending = list(all_nodes(graph.node)), f":{suffix}"
    while any(name.startswith(port + ending) for x in nodes for name in (*x.input, *x.output) for port in ports):
        ending += "_"
    inner = {name: name + ending for name in ports}
    for names in (names for node in nodes for names in (node.input, node.output)):
        names[:] = [inner.get(name, name) for name in names]
    for value in (x for node in nodes for part in subgraphs(node) for x in (*part.input, *part.output)):
        value.name = inner.get(value.name, value.name)
    return inner
