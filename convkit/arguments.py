"""Brings the arguments of the Python interface into one form, and raises UsageError for what has none."""

import operator
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from .errors import ModelError, UsageError
from .ir import Array
from .samples.reading import Pixels

Samples: TypeAlias = Path | list[Mapping[str, Array] | Array]


@contextmanager
def _expecting(name: str, what: str, given: object) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, AttributeError):
        raise UsageError(f"`{name}` takes {what}, not {given!r:.80}") from None


def path(name: str, given: Any) -> Path:
    with _expecting(name, "a path", given):
        if "\0" in os.fspath(given):
            raise ValueError
        return Path(given)


def model(given: object) -> Path | onnx.ModelProto:
    if isinstance(given, bytes | bytearray | memoryview):
        try:
            return onnx.load_model_from_string(bytes(given))
        except DecodeError:
            raise ModelError("the bytes are cut short, or are not an ONNX model") from None
    if not isinstance(given, onnx.ModelProto | str | os.PathLike):
        raise UsageError(f"`model` takes a path, bytes or an onnx.ModelProto, not {given!r:.80}")
    return given if isinstance(given, onnx.ModelProto) else path("model", given)


def shapes(given: Any) -> dict[str, list[int | str]]:
    def sizes(shape: Any) -> list[int | str]:
        if isinstance(shape, str):
            raise TypeError
        return [size if isinstance(size, str) else _size(size) for size in shape]

    with _expecting("shapes", 'a mapping like {"image": [1, 3, 224, 224]}', given):
        return {} if given is None else {_text(name): sizes(shape) for name, shape in given.items()}


def dims(given: Any) -> dict[str, int]:
    with _expecting("dims", 'a mapping like {"batch": 1}', given):
        return {} if given is None else {_text(name): _size(size) for name, size in given.items()}


def state(given: Any) -> dict[str, str]:
    with _expecting("state", 'a mapping like {"h": "h_next"}', given):
        return {} if given is None else {_text(name): _text(update) for name, update in given.items()}


def names(name: str, given: Any) -> list[str]:
    with _expecting(name, "a list of names", given):
        return [] if given is None else [given] if isinstance(given, str) else list(map(_text, given))


def text(name: str, given: Any) -> str:
    with _expecting(name, "text", given):
        return _text(given)


def numbers(name: str, given: Any) -> list[float]:
    with _expecting(name, "one number or several", given):
        return [] if given is None else list(map(float, _array(given).flat))


def decibels(given: Any) -> float | None:
    with _expecting("min_sqnr", "decibels, or None", given):
        return None if given is None else float(_array(given).item())


def samples(given: Any) -> Samples:
    """In memory they are listed, so that they can be read more than once."""

    def sample(item: Any) -> Mapping[str, Array] | Array:
        return {_text(name): _array(x) for name, x in item.items()} if isinstance(item, Mapping) else _array(item)

    if isinstance(given, str | os.PathLike):
        return path("data", given)
    is_single = isinstance(given, Mapping) or hasattr(given, "__array__") or not isinstance(given, Iterable)
    items = [given] if is_single else given
    listed = []
    for item in items:  # an error in the caller's own generator is not ours to rename
        with _expecting("data", "a path, an array, a mapping of arrays, or an iterable of those", item):
            listed.append(sample(item))
    return listed


def pixels(mean: Any, std: Any, data: Samples | None) -> Pixels | None:
    mean, std = numbers("mean", mean), numbers("std", std)
    if (mean or std) and not isinstance(data, Path):
        raise UsageError("--mean and --std apply to images, and --data names none")
    return Pixels.checked(mean, std)


def backing_files(data: Any) -> list[Path]:
    """The file behind an open .npz or a mapped array, which is read as much as one that is named."""
    name = getattr(getattr(data, "zip", data), "filename", None)
    return [Path(name)] if isinstance(name, str | Path) else []


def _array(given: Any) -> Array:
    """A copy, since a generator may fill one buffer again and again."""
    array = np.asarray(given).copy()
    if array.dtype.kind in "OSUMm":
        raise TypeError
    return array


def _size(given: Any) -> int:
    if (size := operator.index(given)) < 0:
        raise ValueError
    return size


def _text(given: Any) -> str:
    if not isinstance(given, str):
        raise TypeError
    return str(given)
