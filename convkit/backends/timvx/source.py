"""Writes C++ for the TIM-VX API that builds the device partitions of a command sequence."""

from pathlib import Path

import jinja2

from ...errors import RuleError
from ..commands.reader import scales_of
from ..templates.names import string_literal


def timvx_source(document: dict[str, object], constants: bytes) -> str:
    """The C++ source for a command sequence, given as its parsed JSON and its constants."""
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True)
    environment.filters |= {"text": string_literal, "word": _word, "literal": _literal}
    environment.filters["scales"] = lambda quantization: scales_of(quantization, constants).tolist()
    return environment.from_string(Path(__file__).with_name("timvx.cc.j2").read_text("ascii")).render(document)


def _word(name: object) -> str:
    if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
        raise RuleError(f"`{name}` is not a name in the TIM-VX API")
    return name


def _literal(value: object) -> str:
    if isinstance(value, list):
        return "{" + ", ".join(map(_literal, value)) + "}"
    if not isinstance(value, int | float):
        raise RuleError(f"`{value}` cannot be an argument in the TIM-VX API")
    return f"{value:.8e}f" if isinstance(value, float) else str(value).lower()
