"""Turns a mapping from a rule file into a dataclass. The schema has already checked the types of its values."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

Entry: TypeAlias = Mapping[str, Any]  # as YAML gave it
Expression: TypeAlias = str | int | float | list["Expression"]
Definition: TypeAlias = Expression | dict[str, Any]  # of a macro or a `let`: an expression, or a body
Parsed = TypeVar("Parsed")
Item = TypeVar("Item")


def parsed(kind: Callable[..., Parsed], entry: Entry, **converted: object) -> Parsed:
    """Each field takes the value of its keyword, or else that of the entry's key with its name."""
    fields = kind.__annotations__
    return kind(**{key: value for key, value in entry.items() if key in fields} | converted)


def one_or_many(value: Item | list[Item] | None) -> tuple[Item, ...]:
    """YAML lets an author leave out the brackets around a single item."""
    return () if value is None else tuple(value) if isinstance(value, list) else (value,)
