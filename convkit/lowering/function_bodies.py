"""Finds the function body of an ONNX node: in the model, or in the op's schema."""

from typing import Any, NamedTuple

import onnx

from ..ir import NUMPY_TYPES, Tensor
from ..language import signatures
from ..language.evaluation.values import Refusal


class Function(NamedTuple):
    """A function body, with the opsets and attributes of one call."""

    body: onnx.FunctionProto
    opsets: dict[str, int]
    attributes: dict[str, onnx.AttributeProto]


class FunctionBodies:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._local = {(body.domain, body.name, body.overload): body for body in model.functions}

    def has_body(self, node: onnx.NodeProto, opsets: dict[str, int]) -> bool:
        return (node.domain, node.op_type, node.overload) in self._local or _schema(node, opsets) is not None

    def function_of(
        self, node: onnx.NodeProto, given: dict[str, onnx.AttributeProto], inputs: list[object], opsets: dict[str, int]
    ) -> Function:
        body = self._local.get((node.domain, node.op_type, node.overload))
        if body is not None:
            defaults = {default.name: default for default in body.attribute_proto}
        else:
            schema = _schema(node, opsets)
            defaults = {name: a.default_value for name, a in schema.attributes.items() if a.default_value.type}
            text = _schema_body(schema, node, given, inputs, signatures.op_of(node, opsets)[1])
            body = onnx.FunctionProto.FromString(text)
        return Function(body, opsets | {opset.domain: opset.version for opset in body.opset_import}, defaults | given)


def _schema(node: onnx.NodeProto, opsets: dict[str, int]) -> Any:
    signature = signatures.signature(*signatures.op_of(node, opsets))
    schema = signature.schema if signature else None
    return (
        schema if any(getattr(schema, kind, 0) for kind in ("has_function", "has_context_dependent_function")) else None
    )


def _schema_body(
    schema: Any, node: onnx.NodeProto, given: dict[str, onnx.AttributeProto], inputs: list[object], opset: int
) -> bytes:
    versions = schema.function_opset_versions or schema.context_dependent_function_opset_versions
    version = max((version for version in versions if version <= opset), default=min(versions))
    if schema.has_function:
        return bytes(schema.get_function_with_opset_version(version))
    resolved = onnx.NodeProto(op_type=node.op_type, domain=node.domain, input=node.input, output=node.output)
    for name, attribute in given.items():
        resolved.attribute.add().CopyFrom(attribute)
        resolved.attribute[-1].name = name
    types = [_type_of(value).SerializeToString() for value in inputs]
    text = schema.get_context_dependent_function_with_opset_version(version, resolved.SerializeToString(), types)
    if not text:
        raise Refusal("it has no converter, and its schema gives no function body for these inputs")
    return bytes(text)


def _type_of(value: object) -> onnx.TypeProto:
    if isinstance(value, list) and value:
        return onnx.helper.make_sequence_type_proto(_type_of(value[0]))
    if not isinstance(value, Tensor):
        return onnx.TypeProto()
    shape = [size if isinstance(size, int) else None for size in value.shape]
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(NUMPY_TYPES[value.dtype]), shape)
