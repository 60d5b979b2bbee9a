"""Examples near a given one: random ones to try, and simpler ones to shrink a failure to."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from random import Random
from typing import Any, NamedTuple

import onnx

from ..ir import NUMPY_TYPES
from ..language.signatures import Signature
from ..language.specs.parsing import Entry
from .building import ARRAY

_SIZES = (1, 1, 2, 3, 4, 5, 7, 8, 13)
_RANGES = ("", " in -100..100", " in -8..8", " in 0..1", " in 1..3")
_FLOATS = (0.0, 0.01, 0.5, 1.0, 2.5, -0.5, -3.0)
_TYPES = {f"tensor({name})": short for short, dtype in NUMPY_TYPES.items() if (name := dtype.name)[0] in "iub"}
_TYPES |= {"tensor(float)": "f32", "tensor(double)": "f64"}


class _TensorText(NamedTuple):
    """A tensor as an example writes it."""

    const: str
    dtype: str
    axes: list[str]
    values: str

    def __str__(self) -> str:
        return f"{self.const}{self.dtype}[{', '.join(self.axes)}]{self.values}"

    def resized(self, old: int, new: str) -> _TensorText:
        return self._replace(axes=[new if _size(axis) == old else axis for axis in self.axes])


def _size(axis: str) -> int:
    return int(axis.rpartition("=")[2])


def _changed(entry: Entry, change: Callable[[_TensorText], _TensorText], only: list[str] | None = None) -> Entry:
    """Changes each tensor that does not list its values."""

    def changed(value: object) -> object:
        if isinstance(value, list):
            return [changed(item) for item in value]
        if not isinstance(value, str) or not (parts := ARRAY.fullmatch(value)) or parts[6]:
            return value
        axes = [axis.strip() for axis in parts[3].split(",") if axis.strip()]
        if not all(axis.rpartition("=")[2].strip().isdecimal() for axis in axes):
            return value
        return str(change(_TensorText(parts[1] or "", parts[2], axes, value[parts.end(3) + 1 :])))

    return dict(entry) | {name: changed(entry[name]) for name in only or entry if name in entry and name != "graph"}


def _tensors(entry: Entry) -> list[_TensorText]:
    found: list[_TensorText] = []

    def note(tensor: _TensorText) -> _TensorText:
        found.append(tensor)
        return tensor

    _changed(entry, note)
    return found


def varied(entry: Entry, signature: Signature | None, random: Random) -> Entry:
    """One random change. It may well give an invalid node, which the caller weeds out."""
    tensors = _tensors(entry) or [_TensorText("", "f32", ["2", "3"], "")]
    some, one = random.choice(tensors), [random.choice([*entry] or [""])]
    old, new, values = _size(random.choice(some.axes or ["1"])), random.choice(_SIZES), random.choice(_RANGES)
    changes = [
        _changed(entry, lambda x: x.resized(old, str(new))),  # in every tensor, since sizes often must agree
        _changed(entry, lambda x: x.resized(old, str(new)), one),
        _changed(entry, lambda x: x if x.const else x.resized(old, f"n{old}={old}")),
        _changed(entry, lambda x: x._replace(axes=[str(new), *x.axes]) if len(x.axes) == len(some.axes) else x),
        _changed(entry, lambda x: x._replace(axes=x.axes[1:]), random.choice([one, None])),
        _changed(entry, lambda x: x._replace(const="" if x.const else "const "), one),
        _changed(entry, lambda x: x._replace(values=values) if x.dtype[0] == "f" else x),
    ]
    if signature is None:
        return random.choice(changes)
    changes.append({name: value for name, value in entry.items() if name not in one})
    changes.append(dict(entry) | {"opset": random.randint(max(1, signature.since - 8), max(signature.since, 21))})
    if signature.inputs:
        formal = random.choice(signature.inputs)
        dtype = random.choice([_TYPES[name] for name in formal.types if name in _TYPES] or ["f32"])
        tied = [other.name for other in signature.inputs if other.type_variable == formal.type_variable]
        changes.append(_changed(entry, lambda x: x._replace(dtype=dtype), tied))
        added = str(_TensorText("", some.dtype, random.choice([some.axes, some.axes[-1:], some.axes[:1], []]), ""))
        changes.append({formal.name: [added] if formal.is_variadic else added} | dict(entry))
    for name in random.choices(sorted(signature.attributes), k=5) if signature.attributes else ():
        value = _attribute(signature.schema.attributes[name], entry.get(name), len(some.axes), random)
        changes += [] if value is None else [dict(entry) | {name: value}]
    return random.choice(changes)


def _attribute(formal: Any, old: Any, rank: int, random: Random) -> Any:
    kinds = onnx.AttributeProto
    match int(formal.type):
        case kinds.INT:
            return random.choice([0, 1, random.randint(-rank, rank)])
        case kinds.FLOAT:
            return random.choice(_FLOATS)
        case kinds.STRING:  # a schema names the choices only in its prose
            words = re.findall(r"""(?<=['"`])\w+(?=['"`])|\b[A-Z][A-Z_]{3,}\b""", formal.description)
            return random.choice(words or [old])
        case kinds.INTS:
            length = len(old) if old else random.choice([1, rank, abs(rank - 2), abs(2 * rank - 4)])
            return [random.choice([1, 1, 2, 3, random.randint(-1, rank)]) for _ in range(length)] or None
    return None


def simpler(entry: Entry) -> Iterator[Entry]:
    """Examples with one thing less, the boldest first."""
    yield from ({key: value for key, value in entry.items() if key != name} for name in entry if name != "graph")
    yield _changed(entry, lambda x: x._replace(axes=[str(_size(axis)) for axis in x.axes]))
    for only in [None, *([name] for name in entry)]:
        yield _changed(entry, lambda x: x._replace(axes=x.axes[1:]), only)
        yield _changed(entry, lambda x: x._replace(values=""), only)
        yield _changed(entry, lambda x: x._replace(const=""), only)
        for old in sorted({_size(axis) for x in _tensors(entry) for axis in x.axes}, reverse=True):
            for new in (size for size in (1, 2, old // 2) if 0 < size < old):
                yield _changed(entry, lambda x: x.resized(old, str(new)), only)  # noqa: B023
