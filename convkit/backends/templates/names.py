"""Text from the model, in a form that a template cannot turn into code."""

import json
import re

_PLAIN = frozenset(b" `.,:/_-+=()[]0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz")


class Name:
    """It prints as an identifier. The sandbox hides its text, which only a filter that quotes it can reach."""

    def __init__(self, text: str, identifier: str) -> None:
        self._text, self._identifier = text, identifier

    def __repr__(self) -> str:
        return self._identifier

    def __eq__(self, other: object) -> bool:
        return self._text == _text_of(other)

    def __hash__(self) -> int:
        return hash(self._text)


class Names:
    """Gives different texts different identifiers, in any letter case."""

    def __init__(self) -> None:
        self._known: dict[str, Name] = {}
        self._taken: set[str] = set()

    def of(self, text: str) -> Name:
        if text not in self._known:
            stem = re.sub(r"[^A-Za-z0-9_]+", "_", text)
            identifier = stem = stem if re.match(r"[A-Za-z_]", stem) else f"_{stem}"
            number = 1
            while identifier.lower() in self._taken:
                identifier = f"{stem}_{(number := number + 1)}"
            self._taken.add(identifier.lower())
            self._known[text] = Name(text, identifier)
        return self._known[text]


def string_literal(name: object) -> str:
    """A C or C++ string literal, escaped so that a name from the model can never become code."""
    text = str(_text_of(name)).encode(errors="replace")
    return '"' + "".join(chr(byte) if byte in _PLAIN else f"\\{byte:03o}" for byte in text) + '"'


def as_json(value: object) -> str:
    """JSON in ASCII, whose strings can end neither a comment nor an HTML element."""

    def text(other: object) -> object:
        return other._text if isinstance(other, Name) else str(other)

    return re.sub(r"[<>&'*]", lambda found: f"\\u{ord(found[0]):04x}", json.dumps(value, default=text))


def _text_of(value: object) -> object:
    return value._text if isinstance(value, Name) else value
