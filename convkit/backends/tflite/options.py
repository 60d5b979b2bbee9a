"""Turns an op's options into the fields of its options table and back, as the op table maps them."""

import struct
from collections.abc import Callable
from typing import Any

import numpy as np
from flatbuffers import flexbuffers

from ...errors import ModelError, RuleError, UnsupportedError
from ...ir import Graph, Op
from ...language.specs.ops import OpSpec
from .schema import ENUM_FIELDS, OPTION_UNIONS, Field, fields_of, names_by_code
from .tables import TableBuilder, TableReader

_FROM_RESULT = "result"
_SUBGRAPH_FIELD = "subgraph_index"
_TABLE_NAMES = {union: names_by_code(codes) for union, codes in OPTION_UNIONS.items()}
_ENUM_NAMES = {field: names_by_code(codes) for field, codes in ENUM_FIELDS.items()}
# Other tools fill in these fields, which only repeat what the op's tensors say.
_REDUNDANT_FIELDS = {"new_shape", "in_data_type", "out_data_type", "quantized_bias_type"}


def _stored_as(spec: OpSpec) -> dict[str, str | list[str]]:
    """The field, or the fields, of each option."""
    return {option: spec.fields.get(option, option) for option in spec.options}


def _implied_fields(op: Op, spec: OpSpec) -> dict[str, object]:
    """The fields that follow from the types of a quantized op's tensors."""
    if not op.is_quantized or spec.table is None:
        return {}
    bias = dict(zip(spec.operands, op.inputs, strict=False)).get("bias")
    implied: dict[str, object] = {}
    if op.outputs[0].dtype == "f32":
        implied["asymmetric_quantize_inputs"] = True  # as XNNPACK does in any case
    elif op.outputs[0].dtype == "i16":
        implied["pot_scale_int16"] = False  # or scales that are powers of two would select another kernel
        if bias and bias.dtype == "i32":
            implied["quantized_bias_type"] = "i32"
    return {name: value for name, value in implied.items() if name in fields_of(spec.table)}


class OptionsWriter:
    def __init__(self, builder: TableBuilder, add_subgraph: Callable[[Graph], int]) -> None:
        self._builder, self._add_subgraph = builder, add_subgraph
        self._written: dict[tuple[str, str], dict[str, int]] = {}

    def write(self, op: Op, spec: OpSpec) -> dict[str, int]:
        """The fields of the Operator table that lead to `op`'s options. Equal options are stored once."""
        options = {name: self._plain(op.options.get(name, default)) for name, default in spec.options.items()}
        implied = _implied_fields(op, spec)
        key = (op.kind, repr(options | implied))
        if key not in self._written:
            try:
                self._written[key] = self._write_fields(spec, _spread(spec, options) | implied)
            except (struct.error, OverflowError, TypeError, ValueError) as error:
                problem = f"{op.kind} cannot be written with the options {options}: {error}"
                raise UnsupportedError(problem + op.origin.place) from error
        return self._written[key]

    def _plain(self, value: object) -> object:
        if isinstance(value, (list, tuple)):
            return [self._plain(element) for element in value]
        if isinstance(value, (np.ndarray, np.generic)):
            return value.tolist()
        return self._add_subgraph(value) if isinstance(value, Graph) else value

    def _write_fields(self, spec: OpSpec, fields: dict[str, object]) -> dict[str, int]:
        if spec.custom:
            payload = bytes(flexbuffers.Dumps(fields))
            return {"custom_options": self._builder.vector(payload, len(payload), alignment=8)}
        table = spec.table
        if table is None and not fields:
            return {}
        union = next((union for union, codes in OPTION_UNIONS.items() if table in codes and table != "NONE"), None)
        if table is None or union is None:
            raise RuleError(f"{spec.name} needs a `table` that names one of TFLite's options tables, not {table}")
        schema = fields_of(table)
        if unknown := [name for name in fields if name not in schema]:
            raise RuleError(f"{spec.name}: {table} has no field {unknown[0]}; it has {', '.join(schema) or 'none'}")
        stored = {name: self._encode(name, schema[name], value) for name, value in fields.items()}
        return {union: self._builder.table(table, **stored), f"{union}_type": OPTION_UNIONS[union][table]}

    def _encode(self, name: str, field: Field, value: Any) -> Any:
        if field.is_pointer:
            return self._builder.numbers(value, field.element) if field.element else self._builder.string(str(value))
        if name not in ENUM_FIELDS:
            return value
        if value not in ENUM_FIELDS[name]:
            raise ValueError(f"{name} must be one of {', '.join(ENUM_FIELDS[name])}")
        return ENUM_FIELDS[name][value]


def _spread(spec: OpSpec, options: dict[str, Any]) -> dict[str, object]:
    """The fields that hold the options. One option may fill several, as strides do."""
    fields: dict[str, object] = {}
    for option, target in _stored_as(spec).items():
        if not isinstance(target, str):
            if len(options[option]) != len(target):
                raise ValueError(f"{option} must have {len(target)} elements")
            fields.update(zip(target, options[option], strict=True))
        elif target != _FROM_RESULT:
            fields[target] = options[option]
    return fields


class OptionsReader:
    def __init__(self, reader: TableReader, read_subgraph: Callable[[int], Graph]) -> None:
        self._reader, self._read_subgraph = reader, read_subgraph
        self._known: dict[tuple[object, ...], dict[str, object]] = {}

    def read(self, operator: dict[str, int], spec: OpSpec, op: Op) -> dict[str, object]:
        """All options of an Operator table, given the tensors of its op."""
        result, implied = op.outputs[0], _implied_fields(op, spec)
        union = "builtin_options2" if operator["builtin_options2_type"] else "builtin_options"
        code, position, custom = operator[f"{union}_type"], operator[union], operator["custom_options"]
        has_blocks = any(x and x.quantization and x.quantization.block for x in op.inputs)  # always asymmetric
        key = (spec.name, result.dtype, has_blocks, *implied, code, position, custom)
        if key not in self._known:
            if spec.custom:
                fields, off_default = self._custom_fields(spec, custom)
            else:
                fields, off_default = self._builtin_fields(spec, _TABLE_NAMES[union].get(code), code and position)
            if result.dtype != "i16":
                off_default.discard("pot_scale_int16")
            if "asymmetric_quantize_inputs" in implied.keys() - off_default and not has_blocks:
                raise ModelError(f"{spec.name} quantizes its input symmetrically, which the op table cannot express")
            off_default -= implied.keys()
            self._known[key] = _gather(spec, fields | {_FROM_RESULT: result.dtype}, off_default)
        return self._known[key].copy()

    def _custom_fields(self, spec: OpSpec, position: int) -> tuple[dict[str, object], set[str]]:
        payload = self._reader.bytes(position)
        try:
            fields = dict(flexbuffers.Loads(payload)) if payload else {}
        except Exception as error:  # the decoder checks nothing, so it can fail in any way
            raise ModelError(f"the options of {spec.name} are not a flexbuffer map") from error
        return fields, set(fields)

    def _builtin_fields(self, spec: OpSpec, table: str | None, position: int) -> tuple[dict[str, object], set[str]]:
        expected = spec.table
        schema = fields_of(expected) if expected else {}
        stored = {name: field.default for name, field in schema.items()}
        off_default = set()
        if position:
            if table is None or expected not in (None, table):
                raise ModelError(f"{spec.name} has options of the wrong type, {table or 'an unknown one'}")
            schema, stored = fields_of(table), self._reader.table(table, position)
            off_default = {name for name in stored if name not in schema or stored[name] != schema[name].default}
        wanted = _field_names(spec)
        fields = {name: self._decode(spec, name, schema[name], stored[name]) for name in schema if name in wanted}
        return fields, off_default - _REDUNDANT_FIELDS

    def _decode(self, spec: OpSpec, name: str, field: Field, value: int) -> object:
        if field.is_pointer:
            return list(self._reader.numbers(value, field.element)) if field.element else self._reader.string(value)
        if name.endswith(_SUBGRAPH_FIELD):
            return self._read_subgraph(value)
        if name not in _ENUM_NAMES:
            return value
        if value not in _ENUM_NAMES[name]:
            raise ModelError(f"{spec.name} has the unknown {name} {value}")
        return _ENUM_NAMES[name][value]


def _field_names(spec: OpSpec) -> set[str]:
    return {name for target in _stored_as(spec).values() for name in ([target] if isinstance(target, str) else target)}


def _gather(spec: OpSpec, fields: dict[str, object], off_default: set[str]) -> dict[str, object]:
    """The options that the fields hold: the inverse of `_spread`."""
    if lost := sorted(off_default - _field_names(spec)):
        raise ModelError(f"{spec.name} sets {', '.join(lost)}, which the op table cannot express")
    options = {}
    for option, target in _stored_as(spec).items():
        try:
            options[option] = fields[target] if isinstance(target, str) else [fields[name] for name in target]
        except KeyError:
            if spec.options[option] is None:
                raise ModelError(f"{spec.name} lacks its option {option}") from None
            options[option] = spec.options[option]
    return options
