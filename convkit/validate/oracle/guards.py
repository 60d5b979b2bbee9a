"""Changes a model so that ONNX Runtime fails with a message where it would hang, or kill the process."""

import contextlib
import re
from collections.abc import Sequence

import numpy as np
import onnx
import onnx.inliner
from onnx import helper

from ...execute.control import MOST_ITERATIONS
from ...frontend.graphs import all_nodes, label, model_nodes, subgraphs, with_graph
from ...frontend.reader import Model

# ONNX Runtime aborts unless these list their last, optional input, if only as absent.
_INPUT_COUNTS = {"QLinearLeakyRelu": 5, "QLinearSigmoid": 5}
_TRAPPING_TYPES: dict[int, type] = {onnx.TensorProto.INT32: np.int32, onnx.TensorProto.INT64: np.int64}


def guarded(model: Model) -> Model:
    nodes = model_nodes(model.proto)
    divides = _may_divide_by_minus_one(model, nodes)
    if not divides and not any(node.op_type in ("Loop", *_INPUT_COUNTS) for node in nodes):
        return model
    model = with_graph(model, model.proto.graph)
    if divides:
        _inline_integer_divisions(model.proto)
        for graph, typed in zip(_graphs(model.proto.graph), _graphs(_with_types(model.proto)), strict=True):
            _guard_divisions(graph, _types([typed]))
    for node in model_nodes(model.proto):
        if node.op_type in _INPUT_COUNTS and node.domain == "com.microsoft":
            node.input.extend([""] * (_INPUT_COUNTS[node.op_type] - len(node.input)))
        elif node.op_type == "Loop":
            _guard_loop(node)
    return model


def tripped_guard(message: str) -> str | None:
    """The cause, if ONNX Runtime's error comes from a guard."""
    found = re.search(r"<guard>(.*?)</guard>", message, re.DOTALL)
    return found[1] if found else None


class _Guard:
    """Nodes that end in a lookup out of range if something is wrong. That node's name tells what."""

    def __init__(self, near: str) -> None:
        self.near, self.nodes = near, list[onnx.NodeProto]()

    def add(self, kind: str, *inputs: str, name: str = "", **attributes: int | onnx.TensorProto) -> str:
        result = f"{self.near} (guard {len(self.nodes)})"
        node = helper.make_node(kind, inputs, [result], name)
        node.attribute.extend(helper.make_attribute(*pair) for pair in attributes.items())
        self.nodes.append(node)
        return result

    def constant(self, value: object, dtype: type) -> str:
        return self.add("Constant", value=onnx.numpy_helper.from_array(np.array(value, dtype)))

    def zeros_unless(self, is_wrong: str, dtype: type, cause: str) -> str:
        index = self.add("Cast", is_wrong, to=onnx.TensorProto.INT64)
        return self.add("Gather", self.constant([0], dtype), index, name=f"<guard>{cause}</guard>{self.near}")


def _guard_loop(node: onnx.NodeProto) -> None:
    for body in (body for body in subgraphs(node) if body.input):
        turn, guard = body.input[0].name, _Guard(body.input[0].name)
        is_late = guard.add("Equal", turn, guard.constant(MOST_ITERATIONS, np.int64))
        guard.zeros_unless(is_late, np.int64, f"{label(node)} is still running after {MOST_ITERATIONS:,} iterations")
        body.node.extend(guard.nodes)


def _inline_integer_divisions(proto: onnx.ModelProto) -> None:
    """A function's types are known only where it is called."""
    if not any(_is_division(node) for function in proto.functions for node in all_nodes(function.node)):
        return
    with contextlib.suppress(RuntimeError, onnx.checker.ValidationError, ValueError):
        inlined = onnx.inliner.inline_local_functions(_without_weights(proto))
        types = _types(_graphs(_with_types(inlined)))
        own = {node.output[0] for node in all_nodes(proto.graph.node) if _is_division(node)}
        quotients = {node.output[0] for node in all_nodes(inlined.graph.node) if _is_division(node)} - own
        if any(types.get(name) in _TRAPPING_TYPES for name in quotients):
            for field, items in ((proto.graph.node, inlined.graph.node), (proto.opset_import, inlined.opset_import)):
                del field[:]
                field.extend(items)


def _types(graphs: Sequence[onnx.GraphProto]) -> dict[str, int]:
    return {x.name: x.type.tensor_type.elem_type for graph in graphs for x in (*graph.output, *graph.value_info)}


def _guard_divisions(graph: onnx.GraphProto, types: dict[str, int]) -> None:
    for place, node in reversed(list(enumerate(graph.node))):
        if _is_division(node) and (dtype := _TRAPPING_TYPES.get(types.get(node.output[0], 0))):
            least, guard = np.iinfo(dtype).min, _Guard(node.output[0])
            tests = [
                guard.add("Equal", x, guard.constant(n, dtype)) for x, n in zip(node.input, (least, -1), strict=True)
            ]
            zeros = guard.zeros_unless(
                guard.add("And", *tests), dtype, f"{label(node)} divides {least} by -1, which overflows"
            )
            node.input[1] = guard.add("Add", node.input[1], zeros)  # so that the guard runs first
            for added in reversed(guard.nodes):
                graph.node.insert(place, added)


def _is_division(node: onnx.NodeProto) -> bool:
    return node.op_type == "Div" and (len(node.input), len(node.output)) == (2, 1)


def _may_divide_by_minus_one(model: Model, nodes: Sequence[onnx.NodeProto]) -> bool:
    """Most divisors are roots or harmless constants, and then no types have to be worked out."""
    divisors = {node.input[1] for node in nodes if _is_division(node)}
    constants = {x.name: x for x in model.proto.graph.initializer if x.name in divisors}
    for node in (node for node in nodes if node.op_type in ("Constant", "Sqrt") and divisors.intersection(node.output)):
        if node.op_type == "Sqrt":
            divisors.discard(node.output[0])
        constants.update((node.output[0], x.t) for x in node.attribute if x.name == "value")
    harmless = {name for name, x in constants.items() if x.data_type not in _TRAPPING_TYPES or -1 not in model.array(x)}
    return bool(divisors - harmless)


def _without_weights(proto: onnx.ModelProto) -> onnx.ModelProto:
    weights = [helper.make_tensor_value_info(x.name, x.data_type, None) for x in proto.graph.initializer]
    graph = onnx.GraphProto(node=proto.graph.node, input=[*weights, *proto.graph.input])
    return onnx.ModelProto(
        ir_version=proto.ir_version, opset_import=proto.opset_import, functions=proto.functions, graph=graph
    )


def _with_types(proto: onnx.ModelProto) -> onnx.GraphProto:
    """The graph without its weights, with the types that ONNX's inference finds."""
    light = _without_weights(proto)
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return onnx.shape_inference.infer_shapes(light).graph
    return light.graph


def _graphs(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    return [graph, *(inner for node in all_nodes(graph.node) for inner in subgraphs(node))]
