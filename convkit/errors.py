"""The errors that convkit reports to its user. Anything else that is raised is a fault in convkit."""

import difflib
import shlex
from collections.abc import Iterable

_LONGEST_LINE, _LONGEST_MESSAGE = 2_000, 16_000  # characters


def _shortened(text: str, most: int) -> str:
    kept = most // 2
    return (
        f"{text[:kept]} [... {len(text) - most:,} more characters ...] {text[-kept:]}"
        if len(text) > most + 99
        else text
    )


def nearest(word: str, candidates: Iterable[str]) -> str:
    """The end of a message that suggests the likely mend for a misspelt word."""
    spellings = {candidate.lower(): candidate for candidate in candidates}
    matches = difflib.get_close_matches(word.lower(), spellings, n=1, cutoff=0.55)
    return f"; did you mean `{spellings[matches[0]]}`?" if matches else ""


def flag(option: str, value: str) -> str:
    """An option with its value, as a shell takes it."""
    return f"{option}{'=' if value.startswith('-') else ' '}{shlex.quote(value)}"


class ConvkitError(Exception):
    """Something stopped the work, and the message says what. The command line exits with 1."""

    def __str__(self) -> str:
        """The message without the middle of a long line or a long list."""
        lines = (_shortened(line, _LONGEST_LINE) for line in super().__str__().split("\n"))
        return _shortened("\n".join(lines), _LONGEST_MESSAGE)


class UsageError(ConvkitError):
    """An argument makes no sense for this model. The command line exits with 2."""


class RuleError(ConvkitError):
    """A rule pack has mistakes."""


class ModelError(ConvkitError):
    """A model, a converted file or a data file cannot be read."""


class UnsupportedError(ConvkitError):
    """The rules cannot convert part of the model."""


class ExecutionError(ConvkitError):
    """An op refuses its operands, as it would in the real runtime."""


class ValidationError(ConvkitError):
    """The converted model differs from its source, or could not be compared with it."""
