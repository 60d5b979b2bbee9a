"""The TFLite schema as data, taken from the generated code of the `tflite` package."""

import importlib
import re
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import tflite
from flatbuffers import number_types

from ..graph import NUMPY_TYPES

IDENTIFIER = b"TFL3"
SCHEMA_VERSION = 3
SIGNATURE_KEY = "serving_default"
ALIGNMENT = 16
ABSENT = -1  # as a tensor index
FREE = -1  # as a size in a shape signature


class Field(NamedTuple):
    slot: int
    format: str  # as `struct` spells it
    default: Any
    is_pointer: bool  # to a table, a string or a vector
    element: str  # the format of a vector's numbers; otherwise empty


def members(enum: type) -> dict[str, int]:
    return {name: code for name, code in vars(enum).items() if not name.startswith("_")}


def names_by_code(codes: dict[str, int]) -> dict[int, str]:
    return {code: name for name, code in codes.items()}


OPERATORS = members(tflite.BuiltinOperator)
TENSOR_TYPES = members(tflite.TensorType)
DTYPES = {name: TENSOR_TYPES[dtype.name.upper()] for name, dtype in NUMPY_TYPES.items()}
INT4 = TENSOR_TYPES["INT4"]

# An operator has two unions of options tables, because the first one ran out of codes.
OPTION_UNIONS = {
    "builtin_options": members(tflite.BuiltinOptions),
    "builtin_options2": members(tflite.BuiltinOptions2),
}

# The generated code does not say which enum a field holds.
ENUM_FIELDS = {
    "fused_activation_function": members(tflite.ActivationFunctionType),
    "padding": members(tflite.Padding),
    "mode": members(tflite.MirrorPadMode),
    "weights_format": members(tflite.FullyConnectedOptionsWeightsFormat),
    "kernel_type": members(tflite.LSTMKernelType),
    **dict.fromkeys(
        ["idx_out_type", "in_data_type", "out_data_type", "out_type", "output_type", "quantized_bias_type"], DTYPES
    ),
}


class _CallRecorder:
    """Stands in for a builder, and keeps the one call that a generated function makes."""

    def __getattr__(self, method: str) -> Callable[..., None]:
        return lambda *arguments: vars(self).update(method=method, arguments=arguments)


@cache
def fields_of(table: str) -> dict[str, Field]:
    """The fields of a table, under their names in the schema."""
    fields = {}
    for function_name, add in vars(importlib.import_module(f"tflite.{table}")).items():
        if (name := function_name.removeprefix(f"{table}Add")) == function_name:
            continue
        call: Any = _CallRecorder()
        add(call, 0)
        slot, _, default = call.arguments
        number = call.method.removeprefix("Prepend").removesuffix("Slot")
        flags = getattr(number_types, f"{number.removesuffix('Relative')}Flags")
        fields[re.sub("(?<=.)(?=[A-Z])", "_", name).lower()] = Field(
            slot, _format(flags), flags.py_type(default or 0), number.endswith("Relative"), _element(table, name)
        )
    return fields


def _element(table: str, field: str) -> str:
    read_vector = getattr(getattr(tflite, table), f"{field}AsNumpy", None)
    probe = SimpleNamespace(Offset=lambda _: 1, GetVectorAsNumpy=lambda flags, _: _format(flags))
    return read_vector(SimpleNamespace(_tab=probe)) if read_vector else ""


def _format(flags: Any) -> str:
    return "?" if flags is number_types.BoolFlags else str(flags.packer_type.format[-1])
