"""Releases of the runtime: their numbers, and the oldest one that a conversion is for."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .parsing import Entry, Expression, one_or_many, parsed

_NUMBER = re.compile(r"\d{1,4}(\.\d{1,4}){1,2}", re.ASCII)


def numbered(text: str) -> tuple[int, ...] | None:
    """Three numbers, from text like 2.14 or 2.14.1."""
    return (*map(int, text.split(".")), 0)[:3] if _NUMBER.fullmatch(text) else None


class Gain(NamedTuple):
    """Something that older releases load, and then get wrong."""

    words: str  # these follow an op's name
    ops: Sequence[str]
    when: Sequence[Expression]
    quantized: bool | None = None
    max_rank: int | None = None
    centres: Sequence[str] = ()


class Release(NamedTuple):
    number: tuple[int, ...]
    name: str  # like 2.14
    litert: str | None  # the first LiteRT package that has all of it
    packages: Sequence[str]  # those of LiteRT that have all of it, and not all of the next
    versions: Mapping[str, int]  # by op, the lowest version that older releases decline to load
    marker: tuple[str, int] | None  # one such op and version
    gains: Sequence[Gain]

    def __str__(self) -> str:
        return f"TensorFlow Lite {self.name}"


def in_order(entries: Mapping[str, Entry]) -> list[Release]:
    releases: list[Release] = []
    for name in sorted(entries, key=lambda name: numbered(name) or (), reverse=True):
        entry = entries[name]
        packages, marker = entry.get("litert", []), next(iter(entry.get("marker", {}).items()), None)
        litert = packages[0] if packages else releases[-1].litert if releases else None
        gains = [
            parsed(Gain, gain, words=words, when=one_or_many(gain.get("when")))
            for words, gain in entry.get("gains", {}).items()
        ]
        releases.append(Release(numbered(name) or (), name, litert, packages, entry.get("versions", {}), marker, gains))
    return releases[::-1]


class Oldest(NamedTuple):
    """The oldest runtime that forms are picked for."""

    release: Release
    is_required: bool = False  # the user named it, so a file that needs more is refused
    binds_quantized: bool = True  # or else quantized ops take their best form, whichever release that needs
