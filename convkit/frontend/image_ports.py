"""Puts what a camera app needs around a model: the steps from pixels to its input, and a softmax on its scores."""

from collections.abc import Sequence

import numpy as np
import onnx

from ..ir import Array
from .graphs import Port, add_function, default_opset
from .port_casts import rename_inside
from .reader import Model

# The rules have a converter for this function, which leaves out the rounding. Its body is what validation runs.
_TO_HALF = '<domain: "convkit.pixels", opset_import: ["": {opset}]> Half (x) => (y) {{ y = Cast <to = 10> (x) }}'
_NUMPY_BROADCASTING = 7  # the opset that brought it


class _Chain:
    """Nodes that each read the one before."""

    def __init__(self, model: Model, start: str, stem: str) -> None:
        self.nodes, self._graph, self._last, self._stem = list[onnx.NodeProto](), model.proto.graph, start, stem

    def add(self, op: str, *constants: Array, domain: str = "", **attributes: int | Sequence[int]) -> None:
        name = f"{self._stem}/{op}_{len(self.nodes)}"
        weights = [onnx.numpy_helper.from_array(x, f"{name}_{i}") for i, x in enumerate(constants)]
        self._graph.initializer.extend(weights)
        inputs, self._last = [self._last, *(x.name for x in weights)], name
        self.nodes.append(onnx.helper.make_node(op, inputs, [name], name, None, domain, None, **attributes))

    def ending_in(self, name: str) -> list[onnx.NodeProto]:
        self.nodes[-1].output[0] = name
        return self.nodes


def take_pixels(model: Model, port: Port, channel_axis: int, mean: Array, std: Array, order: Sequence[int]) -> Port:
    """Makes an input take bytes with the channels last, in place. Returns its new port.

    The model's channel `i` is then `(pixels[order[i]] - mean[i]) / std[i]`.
    """
    graph, shape = model.proto.graph, port.shape or ()
    axes = [*(axis for axis in range(len(shape)) if axis != channel_axis), channel_axis]
    inner = rename_inside(graph, [port.name], "normalised")[port.name]
    chain, places = _Chain(model, port.name, inner), np.argsort(order)
    broadcast = {"broadcast": 1} if default_opset(model) < _NUMPY_BROADCASTING else {}
    if port.dtype != "u8":
        chain.add("Cast", to=onnx.TensorProto.FLOAT)
    for op, vector, idle in ("Sub", mean, 0), ("Mul", 1 / std, 1):
        if (vector != idle).any():
            chain.add(op, (vector[places] if np.ptp(vector) else vector[:1]).astype(np.float32), domain="", **broadcast)
    if list(order) != sorted(order):
        chain.add("Gather", np.array(order, np.int64), axis=len(shape) - 1)
    chain.add("Transpose", perm=np.argsort(axes).tolist())
    if port.dtype == "f64":
        chain.add("Cast", to=onnx.TensorProto.DOUBLE)
    elif port.dtype == "f16":
        chain.add("Half", domain="convkit.pixels")
        if not any(x.domain == "convkit.pixels" for x in model.proto.functions):
            add_function(model, _TO_HALF)
    for node in reversed(chain.ending_in(inner)):
        graph.node.insert(0, node)
    stored = tuple(shape[axis] for axis in axes)
    declared = [size if isinstance(size, int) else str(size) for size in stored]
    for value in (x for x in (*graph.input, *graph.value_info) if x.name == port.name):
        value.type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.UINT8, declared))
    return Port(port.name, "u8", stored)


def add_softmax(model: Model, output: str, rank: int, axis: int) -> None:
    """In place. Only along the last axis does Softmax mean the same in every opset."""
    graph = model.proto.graph
    inner = rename_inside(graph, [output], "logits")[output]
    chain, axes = _Chain(model, inner, inner), [*(x for x in range(rank) if x != axis), axis]
    if axis != rank - 1:
        chain.add("Transpose", perm=axes)
    chain.add("Softmax", axis=rank - 1)
    if axis != rank - 1:
        chain.add("Transpose", perm=np.argsort(axes).tolist())
    graph.node.extend(chain.ending_in(output))
