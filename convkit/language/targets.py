"""Targets as data: each one on top of the one that it extends, and what it says of each op."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

Target: TypeAlias = dict[str, Any]
_WHOLE = ("as",)  # its keys are alternatives in order, which merging would mix up


def overlaid(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """Mappings merge by key, at any depth. Anything else is replaced."""
    merged = dict(below)
    for key, value in above.items():
        merges = isinstance(value, dict) and isinstance(below.get(key), dict) and key not in _WHOLE
        merged[key] = overlaid(below[key], value) if merges else value
    return merged


def listed(key: str) -> list[str]:
    """The names in a key like `ADD, SUB`."""
    return [name.strip() for name in key.split(",")]


def resolved(name: str, entries: Iterable[tuple[str, Target]], ops: Iterable[str]) -> Target:
    """A target with all that it inherits. `accepts` has one entry for each op, and `lineage` names its ancestors."""
    entries, spelling = list(entries), {op.lower(): op for op in ops}
    parents = {own: entry["extends"] for own, entry in entries if "extends" in entry}
    lineage = [name]
    while lineage[-1] in parents and parents[lineage[-1]] not in lineage:
        lineage.append(parents[lineage[-1]])
    target: Target = {}
    for ancestor in reversed(lineage):
        target.pop("abstract", None)
        for entry in (entry for own, entry in entries if own == ancestor):
            target = overlaid(target, entry | ({"accepts": {}} if "accepts" in entry else {}))
            for key, terms in entry.get("accepts", {}).items():
                named = {spelling.get(op.lower(), op): terms for op in listed(key)}
                target["accepts"] = overlaid(target["accepts"], named)
    return target | {"name": name, "lineage": lineage}
