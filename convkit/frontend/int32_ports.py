"""Makes a model's int64 inputs and outputs int32, for devices that lack the wider type."""

import onnx

from .graphs import Port, with_graph
from .port_casts import cast_ports
from .reader import Model

# The rules have a converter for this function, which refuses values that may not fit. Its body is what validation runs.
_NARROWED = '<domain: "convkit.ports", opset_import: ["": {opset}]> Int32 (x) => (y) {{ y = Cast <to = 6> (x) }}'
_NARROW, _WIDE = onnx.TensorProto.INT32, onnx.TensorProto.INT64


def with_int32_ports(model: Model, ports: list[Port]) -> tuple[Model, list[Port], list[str]]:
    """Also gives the names of those that changed."""
    model = with_graph(model, model.proto.graph)
    graph = model.proto.graph
    inputs = [port.name for port in ports if port.dtype == "i64"]
    outputs = [x.name for x in graph.output if x.type.tensor_type.elem_type == _WIDE and x.name not in inputs]
    wide = cast_ports(graph, inputs, outputs, _WIDE, "Int32", domain="convkit.ports")
    for value in (x for x in (*graph.input, *graph.output, *graph.value_info) if x.name in wide):
        value.type.tensor_type.elem_type = _NARROW
    opset = max((x.version for x in model.proto.opset_import if x.domain in ("", "ai.onnx")), default=0)
    model.proto.functions.append(onnx.parser.parse_function(_NARROWED.format(opset=opset)))
    model.proto.opset_import.add(domain="convkit.ports", version=1)
    model.proto.ir_version = max(model.proto.ir_version, 8)
    return model, [port._replace(dtype="i32") if port.name in wide else port for port in ports], wide
