"""Rewrites and macros, parsed from their entries."""

from collections.abc import Sequence
from typing import NamedTuple

from .evaluation.bodies import Body
from .evaluation.syntax import heading_name
from .hooks import HOOKS
from .specs.parsing import Definition, Entry, Expression, one_or_many
from .specs.stages import SIMPLIFY, STAGES


class Rewrite(Body):
    def __init__(self, entry: Entry) -> None:
        super().__init__(entry)
        self.patterns: Sequence[str] = one_or_many(entry["match"])
        self.stages = [STAGES[name] for name in one_or_many(entry.get("stage", SIMPLIFY.name))]
        self.targets: Sequence[str] | None = entry.get("targets")
        self.regroups: bool = entry.get("regroups", False)
        self.shared: bool = entry.get("shared", False)
        self.grows: Expression = entry.get("grows", 0)

    @property
    def is_optional(self) -> bool:
        """Whether it only makes the model better, and does not stand in for an op that the target lacks."""
        return all(stage.is_optional for stage in self.stages)


class Macro(NamedTuple):
    heading: str
    definition: Definition  # parsed at its first call, which most macros never get
    at: str  # the file and the line of its heading
    replaced: "Macro | None" = None  # that of an earlier pack

    @property
    def about(self) -> str:
        if hook := HOOKS.get(heading_name(self.heading)):
            return hook[1]
        return str(self.definition.get("about", "")) if isinstance(self.definition, dict) else ""
