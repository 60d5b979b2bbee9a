"""The TFLite schema as data, taken from the generated code of the `tflite` package."""

import importlib.machinery
import importlib.util
import re
from collections.abc import Callable
from functools import cache
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from flatbuffers import number_types

from ...ir import NUMPY_TYPES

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


@cache
def _generated(name: str) -> ModuleType:
    """One module of the `tflite` package. Importing the package would load all of its two hundred."""
    package = importlib.util.find_spec("tflite")
    spec = package and importlib.machinery.PathFinder.find_spec(name, package.submodule_search_locations)
    if not spec or not spec.loader:
        raise ModuleNotFoundError(f"No module named 'tflite.{name}'")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def members(enum: str) -> dict[str, int]:
    return {name: code for name, code in vars(getattr(_generated(enum), enum)).items() if not name.startswith("_")}


def names_by_code(codes: dict[str, int]) -> dict[int, str]:
    return {code: name for name, code in codes.items()}


OPERATORS = members("BuiltinOperator")
TENSOR_TYPES = members("TensorType")
DTYPES = {name: TENSOR_TYPES[dtype.name.upper()] for name, dtype in NUMPY_TYPES.items()}
INT4 = TENSOR_TYPES["INT4"]

# An operator has two unions of options tables, because the first one ran out of codes.
OPTION_UNIONS = {
    "builtin_options": members("BuiltinOptions"),
    "builtin_options2": members("BuiltinOptions2"),
}

# The generated code does not say which enum a field holds.
ENUM_FIELDS = {
    "fused_activation_function": members("ActivationFunctionType"),
    "padding": members("Padding"),
    "mode": members("MirrorPadMode"),
    "weights_format": members("FullyConnectedOptionsWeightsFormat"),
    "kernel_type": members("LSTMKernelType"),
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
    for function_name, add in vars(_generated(table)).items():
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
    read_vector = getattr(getattr(_generated(table), table), f"{field}AsNumpy", None)
    probe = SimpleNamespace(Offset=lambda _: 1, GetVectorAsNumpy=lambda flags, _: _format(flags))
    return read_vector(SimpleNamespace(_tab=probe)) if read_vector else ""


def _format(flags: Any) -> str:
    return "?" if flags is number_types.BoolFlags else str(flags.packer_type.format[-1])
