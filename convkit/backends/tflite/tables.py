"""Writes and reads flatbuffer tables whole.

The generated accessors take a dozen Python calls for each field. Tables that have the same fields have the same
layout, so here each layout is worked out once, and a table then takes one `struct` call.
"""

import struct
from collections.abc import Sequence
from mmap import mmap
from typing import Any, NamedTuple

from .schema import ALIGNMENT, IDENTIFIER, fields_of

_WORD = 4
_UNSIGNED, _SIGNED = struct.Struct("<I"), struct.Struct("<i")


class _WrittenLayout(NamedTuple):
    packer: struct.Struct
    alignment: int
    vtable: int
    pointers: list[tuple[int, int]]  # which of the values, and how far into the table


class TableBuilder:
    """Builds a flatbuffer back to front. Each part is known by its offset: its distance from the end."""

    def __init__(self) -> None:
        self._bytes = bytearray(1 << 16)  # of which the last `size` are used
        self.size = 0
        self._layouts: dict[tuple[str, ...], _WrittenLayout] = {}
        self._vectors: dict[tuple[object, ...], int] = {}

    def table(self, kind: str, /, **fields: int) -> int:
        key = (kind, *fields)
        if key not in self._layouts:
            self._layouts[key] = self._lay_out(kind, list(fields))
        packer, alignment, vtable, pointers = self._layouts[key]
        offset = self._claim(packer.size, alignment)
        values = list(fields.values())
        for index, place in pointers:
            values[index] = offset - place - values[index]
        packer.pack_into(self._bytes, -offset, vtable - offset, *values)
        return offset

    def replace(self, kind: str, table: int, name: str, value: int) -> None:
        """Overwrites a number that a table already holds."""
        field = fields_of(kind)[name]
        vtable = table + _SIGNED.unpack_from(self._bytes, -table)[0]
        (place,) = struct.unpack_from("<H", self._bytes, _WORD + 2 * field.slot - vtable)
        struct.pack_into(f"<{field.format}", self._bytes, place - table, value)

    def numbers(self, values: Sequence[float], element: str = "i") -> int:
        """A vector of numbers. Equal ones are stored once."""
        key = (element, *values)
        if key not in self._vectors:
            payload = struct.pack(f"<{len(values)}{element}", *values)
            self._vectors[key] = self.vector(payload, len(values), max(_WORD, struct.calcsize(element)))
        return self._vectors[key]

    def tables(self, offsets: Sequence[int]) -> int:
        first = self.size + -self.size % _WORD + _WORD * len(offsets)
        distances = [first - _WORD * index - offset for index, offset in enumerate(offsets)]
        return self.vector(struct.pack(f"<{len(offsets)}I", *distances), len(offsets))

    def string(self, text: str) -> int:
        encoded = text.encode()
        return self.vector(encoded + b"\0", len(encoded))

    def vector(self, payload: bytes, length: int, alignment: int = _WORD) -> int:
        offset = self._claim(_WORD + len(payload), alignment, aligned_from=_WORD)
        head = len(self._bytes) - offset
        self._bytes[head : head + _WORD + len(payload)] = _UNSIGNED.pack(length) + payload
        return offset

    def finish(self, root: int, size: int) -> bytes:
        """The flatbuffer, padded at the front to `size` bytes, a multiple of the alignment."""
        padding = size - self.size - _WORD - len(IDENTIFIER)
        assert padding >= 0 and size % ALIGNMENT == 0
        return _UNSIGNED.pack(size - root) + IDENTIFIER + bytes(padding) + self._bytes[-self.size :]

    def _claim(self, size: int, alignment: int, aligned_from: int = 0) -> int:
        self.size += size + (aligned_from - self.size - size) % alignment
        if self.size > len(self._bytes):
            self._bytes[:0] = bytes(self.size)
        return self.size

    def _lay_out(self, kind: str, names: list[str]) -> _WrittenLayout:
        fields = [fields_of(kind)[name] for name in names]
        places = [0] * max((field.slot + 1 for field in fields), default=0)
        layout, alignment = "<i", _WORD
        for field in fields:
            width = struct.calcsize(field.format)
            layout += "x" * (-struct.calcsize(layout) % width)
            places[field.slot] = struct.calcsize(layout)
            layout, alignment = layout + field.format, max(alignment, width)
        packer, vtable_size = struct.Struct(layout), _WORD + 2 * len(places)
        vtable = self._claim(vtable_size, 2)
        words = [vtable_size, packer.size, *places]
        struct.pack_into(f"<{len(words)}H", self._bytes, -vtable, *words)
        pointers = [(index, places[field.slot]) for index, field in enumerate(fields) if field.is_pointer]
        return _WrittenLayout(packer, alignment, vtable, pointers)


class _ReadLayout(NamedTuple):
    packer: struct.Struct
    names: list[str]
    pointers: list[tuple[str, int]]
    defaults: dict[str, int]


class TableReader:
    """Reads by position in the file, with 0 for what is absent. Damage raises ValueError or struct.error."""

    def __init__(self, content: mmap) -> None:
        self.content = content
        self._layouts: dict[tuple[str, int], _ReadLayout] = {}

    def root(self, kind: str) -> dict[str, int]:
        return self.table(kind, _UNSIGNED.unpack_from(self.content)[0])

    def table(self, kind: str, position: int) -> dict[str, int]:
        """Every field's value; only options have floats. A field that is newer than the schema appears as `field N`."""
        key = (kind, position - _SIGNED.unpack_from(self.content, position)[0])
        if key not in self._layouts:
            self._layouts[key] = self._lay_out(*key)
        packer, names, pointers, defaults = self._layouts[key]
        fields = defaults.copy()
        fields.update(zip(names, packer.unpack_from(self.content, position), strict=False))
        for name, place in pointers:
            fields[name] += position + place
        return fields

    def tables(self, kind: str, position: int) -> list[dict[str, int]]:
        distances = enumerate(self.numbers(position, "I"), start=1)
        return [self.table(kind, position + _WORD * index + distance) for index, distance in distances]

    def numbers(self, position: int, element: str = "i") -> tuple[Any, ...]:
        start, length = self.extent(position)
        return struct.unpack_from(f"<{length}{element}", self.content, start)

    def bytes(self, position: int) -> bytes:
        start, length = self.extent(position)
        return self.content[start : start + length]

    def string(self, position: int) -> str:
        return self.bytes(position).decode(errors="replace")

    def extent(self, position: int) -> tuple[int, int]:
        """Where a vector's elements start, and how many there are."""
        if not position:
            return 0, 0
        (length,) = _UNSIGNED.unpack_from(self.content, position)
        if position + _WORD + length > len(self.content):
            raise ValueError(f"the vector at byte {position} runs past the end of the file")
        return position + _WORD, length

    def _lay_out(self, kind: str, vtable: int) -> _ReadLayout:
        if vtable < 0:
            raise ValueError(f"a table of type {kind} points before the start of the file")
        (size,) = struct.unpack_from("<H", self.content, vtable)
        places = struct.unpack_from(f"<{size // 2}H", self.content, vtable)[2:]
        fields = fields_of(kind)
        present = sorted((places[f.slot], name) for name, f in fields.items() if any(places[f.slot : f.slot + 1]))
        layout = "<4x"
        for place, name in present:
            if place < struct.calcsize(layout):
                raise ValueError(f"the fields of a table of type {kind} overlap")
            layout += f"{place - struct.calcsize(layout)}x{fields[name].format}"
        known = max((field.slot + 1 for field in fields.values()), default=0)
        defaults = {name: field.default for name, field in fields.items()}
        defaults |= {f"field {slot}": True for slot in range(known, len(places)) if places[slot]}
        pointers = [(name, place) for place, name in present if fields[name].is_pointer]
        return _ReadLayout(struct.Struct(layout), [name for _, name in present], pointers, defaults)
