"""Reads a `test_data_set_N` folder, in which ONNX's model zoo and its test suite keep one tensor to a file."""

import re
from collections.abc import Iterable
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from ..errors import ModelError
from ..ir import Array

_NAME = re.compile(r"(input|output)_([0-9]+)\.pb")


def is_test_data(file: Path) -> bool:
    return bool(_NAME.fullmatch(file.name))


def read_test_data(files: list[Path], inputs: Iterable[str], outputs: Iterable[str]) -> dict[str, Array]:
    """The arrays by the model's names."""
    return _paired(files, "output", list(outputs)) | _paired(files, "input", list(inputs))


def _paired(files: list[Path], role: str, names: list[str]) -> dict[str, Array]:
    """A tensor goes by its own name if the model knows that, and otherwise by the number of its file."""
    tensors = {file: _read_tensor(file) for file in files if file.name.startswith(role)}
    if role == "output" and {name for name, _ in tensors.values()} >= set(names):  # the others were cut away
        return {name: array for name, array in tensors.values() if name in names}
    arrays = {}
    for file, (name, array) in tensors.items():
        if name not in names:
            if (number := int(file.stem.removeprefix(f"{role}_"))) >= len(names):
                raise ModelError(f"{file.name} fits no {role} by name or by position; the model has {', '.join(names)}")
            name = names[number]
        if name in arrays:
            raise ModelError(f"{file.name} is a second tensor for the {role} {name}")
        arrays[name] = array
    return arrays


def _read_tensor(file: Path) -> tuple[str, Array]:
    try:
        tensor = onnx.load_tensor(file)
        if tensor.data_location == tensor.EXTERNAL:
            raise ModelError(f"{file.name} keeps its data in another file; save it with the data inside")
        if tensor.data_type == tensor.STRING:
            raise ModelError(f"{file.name} holds strings, not numbers")
        return tensor.name, onnx.numpy_helper.to_array(tensor)
    except (DecodeError, TypeError, KeyError, ValueError) as error:
        raise ModelError(f"{file.name} is damaged, or is not an ONNX tensor: {error}") from error
