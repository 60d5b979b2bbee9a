"""Makes a model's int64 inputs and outputs int32, for devices that lack the wider type."""

import onnx

from .graphs import Port, add_function, with_graph
from .port_casts import cast_ports
from .reader import Model

# The rules have a converter for this function, which refuses values that may not fit. Its body is what validation runs.
_TO_INT32 = '<domain: "convkit.ports", opset_import: ["": {opset}]> Int32 (x) => (y) {{ y = Cast <to = 6> (x) }}'
_INT32, _INT64 = onnx.TensorProto.INT32, onnx.TensorProto.INT64


def with_int32_ports(model: Model, ports: list[Port]) -> tuple[Model, list[Port], list[str]]:
    """Casts int64 inputs and outputs. Returns the new model, its input ports, and the names that changed."""
    model = with_graph(model, model.proto.graph)
    graph = model.proto.graph
    inputs = [port.name for port in ports if port.dtype == "i64"]
    outputs = [x.name for x in graph.output if x.type.tensor_type.elem_type == _INT64 and x.name not in inputs]
    cast_back = onnx.NodeProto(op_type="Int32", domain="convkit.ports")
    changed = cast_ports(graph, inputs, outputs, _INT64, _INT32, cast_back)
    add_function(model, _TO_INT32)
    return model, [port._replace(dtype="i32") if port.name in changed else port for port in ports], changed
