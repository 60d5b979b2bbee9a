"""The TFLite schema as data. scripts/tflite_schema.py generates schema.json, which holds its tables and enums."""

import json
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ...ir import NUMPY_TYPES

IDENTIFIER = b"TFL3"
SCHEMA_VERSION = 3
SIGNATURE_KEY = "serving_default"
ALIGNMENT = 16
ABSENT = -1  # as a tensor index
FREE = -1  # as a size in a shape signature


class Field(NamedTuple):
    slot: int
    format: str  # for `struct`
    default: int  # or a float, of an option
    is_pointer: bool  # to a table, a string or a vector
    element: str  # the format of a vector's numbers; otherwise empty


_SCHEMA = json.loads(Path(__file__).with_name("schema.json").read_bytes())
_ENUMS: dict[str, dict[str, int]] = _SCHEMA["enums"]


@cache
def fields_of(table: str) -> dict[str, Field]:
    """The fields of a table, under their names in the schema."""
    return {name: Field(*field) for name, field in _SCHEMA["tables"][table].items()}


def names_by_code(codes: dict[str, int]) -> dict[int, str]:
    return {code: name for name, code in codes.items()}


OPERATORS = _ENUMS["BuiltinOperator"]
TENSOR_TYPES = _ENUMS["TensorType"]
DTYPES = {name: TENSOR_TYPES[dtype.name.upper()] for name, dtype in NUMPY_TYPES.items()}
INT4 = TENSOR_TYPES["INT4"]
BLOCKWISE = _ENUMS["QuantizationDetails"]["BlockwiseQuantization"]

# An operator has two unions of options tables, because the first one ran out of codes.
OPTION_UNIONS = {
    "builtin_options": _ENUMS["BuiltinOptions"],
    "builtin_options2": _ENUMS["BuiltinOptions2"],
}

# The generated code does not say which enum a field holds.
ENUM_FIELDS = {
    "fused_activation_function": _ENUMS["ActivationFunctionType"],
    "padding": _ENUMS["Padding"],
    "mode": _ENUMS["MirrorPadMode"],
    "weights_format": _ENUMS["FullyConnectedOptionsWeightsFormat"],
    "kernel_type": _ENUMS["LSTMKernelType"],
    **dict.fromkeys(
        ["idx_out_type", "in_data_type", "out_data_type", "out_type", "output_type", "quantized_bias_type"], DTYPES
    ),
}
