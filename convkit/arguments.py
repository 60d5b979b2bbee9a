"""Checks and normalizes the arguments of the Python interface. A wrong type raises UsageError."""

import operator
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import SupportsIndex, TypeAlias

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from .errors import ModelError, UsageError
from .ir import Array
from .samples.labels import checked_labels, read_labels
from .samples.reading import Pixels

Samples: TypeAlias = Path | list[Mapping[str, Array] | Array]


@contextmanager
def _expecting(name: str, what: str, given: object) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError):
        raise UsageError(f"`{name}` takes {what}, not {given!r:.80}") from None


def path(name: str, given: object) -> Path:
    with _expecting(name, "a path", given):
        if not isinstance(given, str | os.PathLike) or "\0" in os.fspath(given):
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


def models(given: object) -> dict[str, Path | onnx.ModelProto]:
    """By the key of each one's signature. A single model has no key."""
    if not isinstance(given, Mapping):
        return {"": model(given)}
    with _expecting("model", "a mapping from names to at least one model", given):
        if not given or not all(name for name, _ in _items(given)):
            raise ValueError
    return {name: model(own) for name, own in given.items()}


def shapes(given: object) -> dict[str, list[int | str]]:
    def sizes(shape: object) -> list[int | str]:
        if isinstance(shape, str) or not isinstance(shape, Iterable):
            raise TypeError
        return [size if isinstance(size, str) else _size(size) for size in shape]

    with _expecting("shapes", 'a mapping like {"image": [1, 3, 224, 224]}', given):
        return {name: sizes(shape) for name, shape in _items(given)}


def dims(given: object) -> dict[str, int]:
    with _expecting("dims", 'a mapping like {"batch": 1}', given):
        return {name: _size(size) for name, size in _items(given)}


def sizes(given: object) -> dict[str, list[int]]:
    """As `dims`, with one size or several for each name."""

    def listed(own: object) -> list[int]:
        found = list(map(_size, own)) if isinstance(own, Iterable) and np.ndim(own) else [_size(own)]  # type: ignore[arg-type]
        if not found:
            raise ValueError
        return found

    with _expecting("dims", 'a mapping like {"batch": 1} or {"length": [32, 128]}', given):
        return {name: listed(own) for name, own in _items(given)}


def positive(name: str, given: object) -> int | None:
    with _expecting(name, "a whole number from 1 up", given):
        if given is not None and not _size(given):
            raise ValueError
        return None if given is None else _size(given)


def nats(given: object) -> float | None:
    with _expecting("max_kl", "a number from 0 up, or None", given):
        if given is not None and not _array(given).item() >= 0:
            raise ValueError
        return None if given is None else float(_array(given).item())


def state(given: object) -> dict[str, str]:
    with _expecting("state", 'a mapping like {"h": "h_next"}', given):
        return {name: _text(update) for name, update in _items(given)}


def names(name: str, given: object) -> list[str]:
    with _expecting(name, "a list of names", given):
        if isinstance(given, Iterable) and not isinstance(given, str):
            return list(map(_text, given))
        return [] if given is None else [_text(given)]


def text(name: str, given: object) -> str:
    with _expecting(name, "text", given):
        return _text(given)


def numbers(name: str, given: object) -> list[float]:
    with _expecting(name, "one number or several", given):
        return [] if given is None else list(map(float, _array(given).flat))


def decibels(given: object) -> float | None:
    with _expecting("min_sqnr", "decibels, or None", given):
        return None if given is None else float(_array(given).item())


def byte_count(name: str, given: object) -> int:
    """k, M and G are powers of 1000, and Ki, Mi and Gi are powers of 1024."""
    with _expecting(name, "a number of bytes like 800000, 800k, 512KiB or 1.5MB", given):
        text = given if isinstance(given, str) else str(_size(given))
        parts = re.fullmatch(r"(\d[\d_]*(?:\.\d+)?) ?(?:([kmg])(i?))?b?", text.strip().lower())
        if not parts or isinstance(given, bool):
            raise ValueError
        count = int(Fraction(parts[1]) * (1024 if parts[3] else 1000) ** " kmg".index(parts[2] or " "))
        if count < 1:
            raise ValueError
        return count


def samples(given: object) -> Samples:
    """The samples as a path, or as a list of copies that can be read more than once."""

    def sample(item: object) -> Mapping[str, Array] | Array:
        return {name: _array(x) for name, x in _items(item)} if isinstance(item, Mapping) else _array(item)

    if isinstance(given, str | os.PathLike):
        return path("data", given)
    is_single = isinstance(given, Mapping) or hasattr(given, "__array__")
    items = given if isinstance(given, Iterable) and not is_single else [given]
    listed = []
    for item in items:  # an error in the caller's own generator is not ours to rename
        with _expecting("data", "a path, an array, a mapping of arrays, or an iterable of those", item):
            listed.append(sample(item))
    return listed


def pixels(mean: object, std: object, bgr: object) -> Pixels | None:
    return Pixels.checked(numbers("mean", mean), numbers("std", std), bool(bgr))


def softmax(given: object) -> bool | list[str]:
    return bool(given) if isinstance(given, bool | np.bool_) else names("softmax", given)


def labels(given: object) -> list[str]:
    if given is None:
        return []
    if isinstance(given, str | os.PathLike):
        return read_labels(path("labels", given))
    with _expecting("labels", "a path, or a list of names", given):
        if isinstance(given, Mapping | set) or not isinstance(given, Iterable):
            raise TypeError
        return checked_labels(list(map(_text, given)))


def backing_files(data: object) -> list[Path]:
    """The file behind an open .npz or a mapped array, which is read as much as one that is named."""
    name = getattr(getattr(data, "zip", data), "filename", None)
    return [Path(name)] if isinstance(name, str | Path) else []


def _items(given: object) -> list[tuple[str, object]]:
    if given is not None and not isinstance(given, Mapping):
        raise TypeError
    return [(_text(name), value) for name, value in (given or {}).items()]


def _array(given: object) -> Array:
    """A copy, since a generator may fill one buffer again and again."""
    array = np.asarray(given).copy()
    if array.dtype.kind in "OSUMm":
        raise TypeError
    return array


def _size(given: object) -> int:
    if not isinstance(given, SupportsIndex) or (size := operator.index(given)) < 0:
        raise ValueError
    return size


def _text(given: object) -> str:
    if not isinstance(given, str):
        raise TypeError
    return str(given)
