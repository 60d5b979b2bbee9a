"""Turns a mapping from a rule file into a dataclass. The schema has already checked the types of its values."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias, TypeVar

Entry: TypeAlias = Mapping[str, Any]  # as YAML gave it
Expression: TypeAlias = str | int | float | list["Expression"]
Definition: TypeAlias = Expression | dict[str, Any]  # of a macro or a `let`: an expression, or a body
Parsed = TypeVar("Parsed")
Item = TypeVar("Item")


class Located(str):
    """Text from a user's pack, which knows its file and line."""

    at: str


def place_of(value: object) -> str:
    """The end of a message about an expression: its file and line, if it comes from a user's pack."""
    if isinstance(value, list):
        return next(filter(None, map(place_of, value)), "")
    return f" ({value.at})" if isinstance(value, Located) else ""


def texts_in(value: Any) -> Iterator[tuple[Any, str | int]]:
    """Each text that may be an expression, as the list or mapping that holds it, and its key there."""
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, str):
            yield value, key
        elif isinstance(item, list | dict) and key not in ("examples", "options", "facts"):
            yield from texts_in(item)


def bodies_in(body: object) -> Iterator[dict[str, Any]]:
    """A body, with its cases and the bodies under its `let`, at any depth."""
    if isinstance(body, dict):
        yield body
        for inner in [*body.get("cases", []), *body.get("let", {}).values()]:
            yield from bodies_in(inner)


def parsed(kind: Callable[..., Parsed], entry: Entry, **converted: object) -> Parsed:
    """Each field takes the value of its keyword, or else that of the entry's key with its name."""
    fields = kind.__annotations__
    return kind(**{key: value for key, value in entry.items() if key in fields} | converted)


def one_or_many(value: Item | list[Item] | None) -> tuple[Item, ...]:
    """YAML lets an author leave out the brackets around a single item."""
    return () if value is None else tuple(value) if isinstance(value, list) else (value,)
