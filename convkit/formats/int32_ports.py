"""Makes a model's int64 inputs and outputs int32, for devices that lack the wider type."""

import onnx

from .onnx_graphs import Port, all_nodes, subgraphs, with_graph
from .onnx_reader import Model

# The rules have a converter for this function, which refuses values that may not fit. Its body is what validation runs.
_NARROWED = '<domain: "convkit.ports", opset_import: ["": {opset}]> Int32 (x) => (y) {{ y = Cast <to = 6> (x) }}'
_NARROW, _WIDE = onnx.TensorProto.INT32, onnx.TensorProto.INT64


def with_int32_ports(model: Model, ports: list[Port]) -> tuple[Model, list[Port], list[str]]:
    """Also gives the names of those that changed."""
    model = with_graph(model, model.proto.graph)
    graph, make = model.proto.graph, onnx.helper.make_node
    inputs = [port.name for port in ports if port.dtype == "i64"]
    outputs = [x.name for x in graph.output if x.type.tensor_type.elem_type == _WIDE and x.name not in inputs]
    outputs = [name for name in dict.fromkeys(outputs) if any(name in node.output for node in graph.node)]
    nodes, ending = list(all_nodes(graph.node)), ":int64"
    while any(name.endswith(ending) for node in nodes for name in (*node.input, *node.output)):
        ending += "_"
    wide = {name: name + ending for name in (*inputs, *outputs)}
    for names in (names for node in nodes for names in (node.input, node.output)):
        names[:] = [wide.get(name, name) for name in names]
    for value in (x for node in nodes for part in subgraphs(node) for x in (*part.input, *part.output)):
        value.name = wide.get(value.name, value.name)
    for name in inputs:
        graph.node.insert(0, make("Cast", [name], [wide[name]], to=_WIDE))
    graph.node.extend(make("Int32", [wide[name]], [name], domain="convkit.ports") for name in outputs)
    for value in (x for x in (*graph.input, *graph.output, *graph.value_info) if x.name in wide):
        value.type.tensor_type.elem_type = _NARROW
    opset = max((x.version for x in model.proto.opset_import if x.domain in ("", "ai.onnx")), default=0)
    model.proto.functions.append(onnx.parser.parse_function(_NARROWED.format(opset=opset)))
    model.proto.opset_import.add(domain="convkit.ports", version=1)
    model.proto.ir_version = max(model.proto.ir_version, 8)
    return model, [port._replace(dtype="i32") if port.name in wide else port for port in ports], list(wide)
