"""Releases of the runtime: their numbers, and the oldest one that a conversion is for."""

import re
from typing import Any, NamedTuple

_NUMBER = re.compile(r"\d{1,4}(\.\d{1,4}){1,2}", re.ASCII)


def numbered(text: str) -> tuple[int, ...] | None:
    """Three numbers, from text like 2.14 or 2.14.1."""
    return (*map(int, text.split(".")), 0)[:3] if _NUMBER.fullmatch(text) else None


class Release(NamedTuple):
    number: tuple[int, ...]
    name: str  # like 2.14
    litert: str | None  # the first LiteRT package that has all of it
    entry: dict[str, Any]

    def __str__(self) -> str:
        return f"TensorFlow Lite {self.name}"


def in_order(entries: dict[str, dict[str, Any]]) -> list[Release]:
    releases: list[Release] = []
    for name in sorted(entries, key=lambda name: numbered(name) or (), reverse=True):
        later = releases[-1].litert if releases else None
        releases.append(
            Release(numbered(name) or (), name, [*entries[name].get("litert", []), later][0], entries[name])
        )
    return releases[::-1]


class Oldest(NamedTuple):
    """The oldest runtime that forms are picked for."""

    release: Release
    is_required: bool = False  # the user named it, so a file that needs more is refused
    binds_quantized: bool = True  # or else quantized ops take their best form, whichever release that needs
