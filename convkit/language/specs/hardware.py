"""A device's memories, its DMA engine and the bits of its commands. docs/hardware.md explains each field."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .parsing import Entry, Expression, one_or_many, parsed

ARENA, CONSTANTS = "arena", "constants"  # the memories that every device has
_HEADING = re.compile(r"(?:([ui])([1-9]|[1-5][0-9]|6[0-4])|(f)(16|32|64))(\[([0-9]{0,6})\])? +(\w+)")


class Field(NamedTuple):
    """A bit field, from a line like `u16[2] stride: stride`."""

    name: str
    kind: str  # u, i or f
    bits: int
    value: Expression
    is_list: bool = False
    length: int | None = None  # of a list, unless it may have any length

    @classmethod
    def of(cls, heading: str, value: Expression) -> "Field | None":
        if not (parts := _HEADING.fullmatch(heading)):
            return None
        kind, bits = parts[1] or parts[3], int(parts[2] or parts[4])
        return cls(parts[7], kind, bits, value, bool(parts[5]), int(parts[6]) if parts[6] else None)


def fields_of(encoding: Entry | list[Entry] | None) -> list[Field] | None:
    """An encoding may be a list of mappings, so that commands can share a part by a YAML alias."""
    if encoding is None:
        return None
    return list(filter(None, (Field.of(*line) for part in one_or_many(encoding) for line in part.items())))


@dataclass(frozen=True)
class MemorySpec:
    size: int | None = None
    alignment: int | None = None
    base: int = 0
    holds: Sequence[str] = ()
    space: str | None = None  # None if it shares its addresses with no other memory

    @classmethod
    def of(cls, name: str, entry: Entry) -> "MemorySpec":
        usual = None if name in (ARENA, CONSTANTS) else "activations"
        space = entry.get("space", "" if "base" in entry else None)
        return parsed(cls, entry, holds=one_or_many(entry.get("holds", usual)), space=space)


@dataclass(frozen=True)
class Dma:
    name: str = "dma"
    loops: int = 3
    max_count: int | None = None
    transposes: bool = False
    cycles: Expression | None = None
    encoding: Sequence[Field] | None = None

    @classmethod
    def of(cls, entry: Entry) -> "Dma":
        return parsed(cls, entry, name=entry.get("as", cls.name), encoding=fields_of(entry.get("encoding")))

    def runs(self, traits: frozenset[str], permutes: bool) -> bool:
        """Whether an op with these traits is only a copy that the engine can make."""
        is_copy = not traits.isdisjoint({"crops", "joins", "aliases"}) or (self.transposes and permutes)
        return is_copy and "moves_data" in traits


@dataclass(frozen=True)
class Stream:
    word: int = 8
    byte_order: str = "little"
    header: Sequence[Field] | None = None
    footer: Sequence[Field] | None = None

    @classmethod
    def of(cls, entry: Entry) -> "Stream":
        return parsed(cls, entry, header=fields_of(entry.get("header")), footer=fields_of(entry.get("footer")))


def holder(memories: Mapping[str, MemorySpec], content: str) -> str | None:
    """The memory in which commands need their `activations` or their `weights`."""
    return next((name for name, memory in memories.items() if content in memory.holds), None)
