"""A mistake in a rule file, shown with its source line, an underline and the likely mend."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from .evaluation.syntax import as_written
from .paths import DATA

_WIDEST = 140  # characters of a source line


class Problem(NamedTuple):
    """The message's first line is `what is wrong; the mend`. Further lines are shown below the source."""

    file: str
    line: int
    message: str
    column: int | None = None  # by default, the last word that the message quotes and the line has is underlined

    @classmethod
    def at(cls, place: str, message: str) -> Problem:
        file, _, line = place.rpartition(":")
        return cls(file, int(line), message)

    def __str__(self) -> str:
        first, *notes = as_written(self.message).split("\n")
        fault, _, mend = first.partition("; ")
        source, gutter = self._source_line(), " " * len(str(self.line))
        if not source.strip():
            return "\n".join([f"{self.file}:{self.line}: {first}", *(f"  {note}" for note in notes)])
        start, end = self._span(source, fault)
        skipped = max(0, start - _WIDEST // 2) if len(source) > _WIDEST else 0
        underline = " " * (start - skipped) + "^" * max(1, min(end, skipped + _WIDEST) - start)
        lines = [f"{self.file}:{self.line}: {fault}", f"{gutter} |", f"{self.line} | {source[skipped:][:_WIDEST]}"]
        lines += [f"{gutter} | {underline} {mend}".rstrip(), *(f"{gutter} = {note}" for note in notes)]
        return "\n".join(lines)

    def _source_line(self) -> str:
        path = Path(self.file) if Path(self.file).exists() else DATA / self.file
        try:
            return path.read_bytes().splitlines()[self.line - 1].decode().replace("\t", " ").rstrip()
        except (OSError, IndexError, UnicodeError):
            return ""

    def _span(self, source: str, fault: str) -> tuple[int, int]:
        if self.column is not None:
            return self.column, self.column + 1
        quoted = re.findall(r"`([^`]+)`", fault)[::-1]
        for word in [*quoted, *(word.partition("(")[0] for word in quoted)]:
            if word and (found := re.search(rf"(?<!\w){re.escape(word)}(?!\w)", source)):
                return found.span()
        return len(source) - len(source.lstrip(" -")), len(source.partition("  #")[0])
