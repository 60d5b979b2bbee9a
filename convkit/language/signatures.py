"""What an ONNX op takes and gives: from onnx, from ONNX Runtime, or as its converter declares."""

from __future__ import annotations

import json
from functools import cache
from typing import Any, NamedTuple

import onnx

from .specs.parsing import Entry

NEWEST = 2**31 - 1
_SHORT_TYPES = {"tensor(bool)": "bool", "tensor(int64)": "i64", "tensor(int32)": "i32", "tensor(float)": "f32"}


class Parameter(NamedTuple):
    name: str
    type_variable: str = ""
    is_optional: bool = True
    is_variadic: bool = False
    types: tuple[str, ...] = ()  # as ONNX spells them, like tensor(int64)

    @property
    def only_type(self) -> str | None:
        return _SHORT_TYPES.get(self.types[0]) if len(self.types) == 1 else None


class Signature(NamedTuple):
    since: int
    inputs: list[Parameter]
    outputs: list[Parameter]
    attributes: dict[str, Any]  # name to default, or to None
    schema: Any = None

    @property
    def usual_output_count(self) -> int:
        return sum(not output.is_optional for output in self.outputs) or len(self.outputs)

    def first_outputs(self, count: int) -> list[Parameter]:
        return (self.outputs + self.outputs[-1:] * count)[:count]


def op_name(domain: str, op_type: str) -> str:
    return op_type if domain in ("", "ai.onnx") else f"{domain}.{op_type}"


def op_of(node: onnx.NodeProto, opsets: dict[str, int]) -> tuple[str, int]:
    """A node's op, and the opset of its domain."""
    domain = "" if node.domain == "ai.onnx" else node.domain
    return op_name(domain, node.op_type), opsets.get(domain) or opsets.get(domain or "ai.onnx", 1)


def plain_attribute(attribute: onnx.AttributeProto) -> Any:
    """An attribute as a Python value. Tensors and graphs stay protos."""
    value = onnx.helper.get_attribute_value(attribute) if attribute.type else None
    if attribute.type == onnx.AttributeProto.STRINGS:
        return [text.decode(errors="replace") for text in attribute.strings]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


@cache
def signature(op: str, opset: int = NEWEST) -> Signature | None:
    domain, _, op_type = op.rpartition(".")
    if onnx.defs.has(op_type, opset, domain):
        schema = onnx.defs.get_schema(op_type, opset, domain)
        attributes = {name: plain_attribute(a.default_value) for name, a in schema.attributes.items()}
        return _from_schema(schema, attributes, "type_str")
    older = [schema for schema in _runtime_schemas().get(op, []) if schema.since_version <= opset]
    if not older:
        return None
    schema = max(older, key=lambda schema: schema.since_version)
    defaults = {name: onnx.AttributeProto.FromString(a._default_value) for name, a in schema.attributes.items()}
    return _from_schema(schema, {name: plain_attribute(default) for name, default in defaults.items()}, "typeStr")


def versions(op: str, first: int, last: int) -> list[Signature]:
    """The signatures that `op` has in the opsets from `first` to `last`, newest first."""
    found = []
    while last >= max(first, 1) and (current := signature(op, last)):
        found.append(current)
        last = current.since - 1
        if isinstance(current.schema, onnx.defs.OpSchema) and not onnx.defs.has(
            current.schema.name, last, current.schema.domain
        ):
            break  # ONNX's first version, so ONNX Runtime's schemas, which are slow to load, are not needed
    return found


def to_json(signatures: list[Signature]) -> str:
    """As text for the cache of checked rules, so that a conversion need not load all of ONNX's schemas."""
    return json.dumps([signature._replace(schema=None) for signature in signatures])


def from_json(text: str) -> list[Signature]:
    def parameters(rows: list[list[Any]]) -> list[Parameter]:
        return [Parameter._make([*fields, tuple(types)]) for *fields, types in rows]

    return [
        Signature(since, parameters(ins), parameters(outs), named) for since, ins, outs, named, _ in json.loads(text)
    ]


def declared(entry: Entry) -> Signature:
    def parameters(names: list[str]) -> list[Parameter]:
        return [Parameter(name.removesuffix("..."), is_variadic=name.endswith("...")) for name in names]

    outputs = [output._replace(is_optional=False) for output in parameters(entry.get("outputs", ["Y"]))]
    attributes = entry.get("attributes", {})
    defaults = dict.fromkeys(attributes) if isinstance(attributes, list) else attributes
    stored = {name: _as_stored(default) for name, default in defaults.items()}
    return Signature(1, parameters(entry.get("inputs", [])), outputs, stored)


def _as_stored(default: object) -> object:
    """A model holds float attributes in 32 bits, and one that states its default must equal it."""
    if isinstance(default, list):
        return [_as_stored(item) for item in default]
    return onnx.AttributeProto(f=default).f if isinstance(default, float) else default


def describe(signature: Signature) -> list[str]:
    """The names that a converter reads and gives, for its author."""

    def listed(formals: list[Parameter]) -> str:
        return ", ".join(p.name + ("..." if p.is_variadic else " (optional)" if p.is_optional else "") for p in formals)

    def default(value: object) -> str:
        if isinstance(value, float):
            return f"={value:.7g}"
        return f"={value!r}" if isinstance(value, int | str | list) else ""

    attributes = ", ".join(name + default(value) for name, value in sorted(signature.attributes.items()))
    parts = {"inputs": listed(signature.inputs), "attributes": attributes, "outputs": listed(signature.outputs)}
    return [f"{heading}: {names}" for heading, names in parts.items() if names]


def known_ops() -> list[str]:
    return [*(op_name(schema.domain, schema.name) for schema in onnx.defs.get_all_schemas()), *_runtime_schemas()]


@cache
def _runtime_schemas() -> dict[str, list[Any]]:
    from onnxruntime.capi import _pybind_state

    schemas: dict[str, list[Any]] = {}
    for schema in _pybind_state.get_all_operator_schema():
        schemas.setdefault(op_name(schema.domain, schema.name), []).append(schema)
    return schemas


def _from_schema(schema: Any, attributes: dict[str, object], type_field: str) -> Signature:
    def parameters(formals: list[Any]) -> list[Parameter]:
        return [
            Parameter(p.name, getattr(p, type_field), kind == "Optional", kind == "Variadic", tuple(sorted(p.types)))
            for p, kind in ((p, p.option.name) for p in formals)
        ]

    return Signature(schema.since_version, parameters(schema.inputs), parameters(schema.outputs), attributes, schema)
