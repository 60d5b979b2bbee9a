"""Keeps a macro or a constant whose name starts with an underscore to its file, by giving the name a suffix."""

import re
import zlib

from .documents import Text
from .evaluation.syntax import heading_name
from .specs.parsing import Entry

_TEXT_OR_NAME = re.compile(r"""'[^'\n]*'|"[^"\n]*"|\b_\w+""")


def suffix_of(file: str) -> str:
    """`syntax.as_written` takes it off again for messages."""
    return f"__{zlib.crc32(file.encode(errors='replace')):08x}"


def resolve_private_names(document: Entry, file: str) -> None:
    defined = map(heading_name, [*document.get("macros", ()), *document.get("constants", ())])
    new_names = {name: name + suffix_of(file) for name in defined if name.startswith("_")}

    def renamed(value: object) -> object:
        if isinstance(value, Text) and "_" in value:
            text = Text(_TEXT_OR_NAME.sub(lambda found: new_names.get(found[0], found[0]), value))
            text.line = value.line
            return text
        if isinstance(value, list):
            value[:] = map(renamed, value)
        elif isinstance(value, dict):  # in place, to keep its line
            entries = [(renamed(key), renamed(item)) for key, item in value.items()]
            value.clear()
            value.update(entries)
        return value

    if new_names:
        renamed(document)
