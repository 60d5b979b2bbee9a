"""Gives ONNX Runtime unsigned weights. On x86 without VNNI, its products of uint8 and int8 saturate at 16 bits."""

import numpy as np
import onnx
from onnx import helper

from ...frontend.graphs import all_nodes, subgraphs, with_graph
from ...frontend.reader import Model

_INT8, _UINT8, _INT32 = onnx.TensorProto.INT8, onnx.TensorProto.UINT8, onnx.TensorProto.INT32
# The places among an op's inputs of a quantized operand and its zero point: the activations', and then each weight's.
_OPERANDS = {
    "MatMulInteger": [(0, 2), (1, 3)],
    "ConvInteger": [(0, 2), (1, 3)],
    "QLinearMatMul": [(0, 2), (3, 5)],
    "QLinearConv": [(0, 2), (3, 5)],
    "QGemm": [(0, 2), (3, 5)],
    "MatMulIntegerToFloat": [(0, 4), (1, 5)],
    "DynamicQuantizeMatMul": [(0, 0), (1, 3)],
    "QAttention": [(0, 6), (1, 7)],
    "DynamicQuantizeLSTM": [(0, 0), (1, 9), (2, 11)],
}


def with_unsigned_weights(model: Model) -> Model:
    if not any(node.op_type in _OPERANDS for node in all_nodes(model.proto.graph.node)):
        return model
    model = with_graph(model, model.proto.graph)
    _shift_weights(model.proto.graph, set())
    return model


def _shift_weights(graph: onnx.GraphProto, outer: set[str]) -> None:
    signed = outer | {x.name for x in graph.initializer if x.data_type == _INT8}
    signed |= {x.name for x in graph.input if x.type.tensor_type.elem_type == _INT8}
    signed |= {n.output[0] for n in graph.node if n.op_type == "Constant" and n.attribute[0].t.data_type == _INT8}
    for place, node in reversed(list(enumerate(graph.node))):
        for inner in subgraphs(node):
            _shift_weights(inner, signed)
        pairs = _OPERANDS.get(node.op_type, [])
        is_signed = [any(name in signed for i, name in enumerate(node.input) if i in pair) for pair in pairs]
        if pairs and not is_signed[0] and all(is_signed[1:]):
            node.input.extend([""] * (pairs[-1][1] + 1 - len(node.input)))
            for added in reversed([x for pair in pairs[1:] for position in pair for x in _shifted(node, position)]):
                graph.node.insert(place, added)


def _shifted(node: onnx.NodeProto, position: int) -> list[onnx.NodeProto]:
    """The nodes that add 128 to one of the node's inputs, which then reads their result. An absent one is 0."""
    given, stem = node.input[position], f"{next(filter(None, node.output), '')} (unsigned {position})"
    node.input[position] = stem
    offset = helper.make_node(
        "Constant", [], [f"{stem} offset"], value=onnx.numpy_helper.from_array(np.array(128, np.int32))
    )
    steps = [
        helper.make_node("Cast", [given], [f"{stem} wide"], to=_INT32),
        helper.make_node("Add", [f"{stem} wide", *offset.output], [f"{stem} sum"]),
    ]
    nodes = [offset, *steps] if given else [offset]
    return [*nodes, helper.make_node("Cast", nodes[-1].output, [stem], to=_UINT8)]
