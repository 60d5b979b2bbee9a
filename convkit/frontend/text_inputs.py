"""Refuses inputs of strings or maps, and says where to cut the model so that it starts from numbers."""

import shlex
from collections.abc import Sequence
from contextlib import suppress

import onnx

from ..errors import UnsupportedError
from .graphs import constant_names, cut, needed_nodes, reads, with_graph
from .reader import Model

_STRING = onnx.TensorProto.STRING


def with_inner_types(model: Model) -> Model:
    """Lets a model with such inputs be cut. The part before the cut cannot be lowered, so ONNX infers the types."""
    if not _text_inputs(model):
        return model
    model = with_graph(model, model.proto.graph)
    graph = model.proto.graph
    with suppress(onnx.shape_inference.InferenceError):
        inferred = onnx.shape_inference.infer_shapes(model.proto).graph.value_info
        del graph.value_info[:]
        graph.value_info.extend(inferred)
    for value in (x for x in graph.input if x.type.HasField("map_type")):
        value.type.CopyFrom(onnx.helper.make_tensor_type_proto(_STRING, None))
    return model


def refuse_text_inputs(model: Model, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Refuses the part between these tensors, if it has such an input."""
    if _text_inputs(model) and (names := _text_inputs(part := cut(model, inputs, outputs))):
        advice = _advice(model, set(names), inputs, [x.name for x in part.proto.graph.output])
        raise UnsupportedError(
            f"the input `{names[0]}` holds strings or a map, and a TFLite file takes tensors of numbers\n  {advice}"
        )


def _advice(model: Model, texts: set[str], given: Sequence[str], outputs: list[str]) -> str:
    graph, starts = model.proto.graph, []
    types = {x.name: x.type.tensor_type for x in (*graph.value_info, *graph.output)}
    for node in needed_nodes(graph.node, given, outputs)[0]:
        if not texts.isdisjoint(reads(node)):
            numeric = [name for name in node.output if name in types and types[name].elem_type not in (0, _STRING)]
            starts += numeric
            texts.update(set(node.output) - set(numeric))
    kept = [name for name in outputs if name not in texts and name not in starts]
    if not kept:
        return "encode them as numbers outside the model, and export the rest"
    needed = needed_nodes(graph.node, [*given, *starts], kept)[1]
    starts = [name for name in starts if name in needed]
    inputs = [*(name for name in given if name in needed), *starts]
    flags = ["--inputs", ",".join(inputs)] if inputs else []
    flags += ["--outputs", ",".join(kept)] if kept != outputs else []
    for name in (name for name in starts if not types[name].HasField("shape")):
        flags += ["--shape", f"{name}=rows,columns"]
    verb = "encode" if starts else "handle"
    return f"{verb} them in the app, and convert the rest of the model with {shlex.join(flags)}"


def _text_inputs(model: Model) -> list[str]:
    graph = model.proto.graph
    texts = [x.name for x in graph.input if x.type.tensor_type.elem_type == _STRING or x.type.HasField("map_type")]
    return [name for name in texts if name not in constant_names(graph)]
