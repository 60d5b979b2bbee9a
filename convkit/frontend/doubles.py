"""Finds float64 in a model, and gives the same model in float32."""

import numpy as np
import onnx

from .graphs import Port, model_nodes, subgraphs, with_graph
from .port_casts import cast_ports
from .reader import Model, stored_tensors

_DOUBLE, _FLOAT = onnx.TensorProto.DOUBLE, onnx.TensorProto.FLOAT
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


def has_doubles(model: Model) -> bool:
    return any(_double_types(model.proto)) or any(_double_attributes(model.proto)) or any(_doubles(model.proto))


def double_constants(model: Model) -> list[np.typing.NDArray[np.float64]]:
    return [model.array(tensor) for tensor in _doubles(model.proto)]


def with_float32(model: Model) -> Model:
    """A copy of the model that computes in float32. Its inputs and outputs keep their types."""
    model = with_graph(model, model.proto.graph)
    proto, graph = model.proto, model.proto.graph
    weights = {x.name for x in graph.initializer}
    inputs = [x for x in graph.input if x.type.tensor_type.elem_type == _DOUBLE and x.name not in weights]
    outputs = [x for x in graph.output if x.type.tensor_type.elem_type == _DOUBLE]
    for tensor in _doubles(proto):
        with np.errstate(over="ignore"):
            tensor.CopyFrom(onnx.numpy_helper.from_array(model.array(tensor).astype(np.float32), tensor.name))
    for attribute in _double_attributes(proto):
        attribute.i = _FLOAT
    for kind in _double_types(proto):
        kind.elem_type = _FLOAT
    cast_back = onnx.helper.make_node("Cast", [], [], to=_DOUBLE)
    cast_ports(graph, [x.name for x in inputs], [x.name for x in outputs], _FLOAT, _DOUBLE, cast_back)
    return model


def with_float32_ports(model: Model, ports: list[Port]) -> tuple[Model, list[Port], list[str]]:
    """Casts float64 inputs and outputs. Returns the new model, its input ports, and the names that changed."""
    model = with_graph(model, model.proto.graph)
    graph = model.proto.graph
    inputs = [port.name for port in ports if port.dtype == "f64"]
    outputs = [x.name for x in graph.output if x.type.tensor_type.elem_type == _DOUBLE and x.name not in inputs]
    changed = cast_ports(graph, inputs, outputs, _DOUBLE, _FLOAT, onnx.helper.make_node("Cast", [], [], to=_FLOAT))
    return model, [port._replace(dtype="f32") if port.name in changed else port for port in ports], changed


def _doubles(proto: onnx.ModelProto) -> list[onnx.TensorProto]:
    return [x for body in (proto.graph, *proto.functions) for x in stored_tensors(body) if x.data_type == _DOUBLE]


def _double_attributes(proto: onnx.ModelProto) -> list[onnx.AttributeProto]:
    return [x for node in model_nodes(proto) for x in node.attribute if x.i == _DOUBLE and x.name in _TYPE_ATTRIBUTES]


def _double_types(proto: onnx.ModelProto) -> list[onnx.TypeProto.Tensor]:
    graphs = [proto.graph, *(graph for node in model_nodes(proto) for graph in subgraphs(node))]
    kinds = (x.type.tensor_type for graph in graphs for x in (*graph.input, *graph.output, *graph.value_info))
    return [kind for kind in kinds if kind.elem_type == _DOUBLE]
