"""Which ONNX node and which rules are at work, so that each emitted op can remember them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from ..ir import Origin
from ..language.definitions import Rewrite
from ..language.evaluation.bodies import Body


class Applied(NamedTuple):
    """One use of a rewrite: the node that its ops now count under, and the nodes of those that it matched."""

    rule: Rewrite
    node: str
    matched: list[str]


@dataclass
class Provenance:
    origin: Origin = field(default=Origin())  # of the ops that are emitted now
    rules_used: dict[str, None] = field(default_factory=dict)  # in order, since it was last cleared
    rewrites_applied: list[Applied] = field(default_factory=list)
    quantizes_dynamically: bool = False  # whether the source does
    approximations: dict[str, dict[str, None]] = field(default_factory=dict)  # each with its nodes

    def note_approximation(self, case: Body, nodes: Iterable[str]) -> None:
        if case.approximates:
            self.approximations.setdefault(f"{case.approximates} ({case.at})", {}).update(dict.fromkeys(nodes))

    @contextmanager
    def within(self, origin: Origin) -> Iterator[None]:
        outer, self.origin = self.origin, origin
        try:
            yield
        finally:
            self.origin = outer

    @contextmanager
    def applying(self, rule: str) -> Iterator[None]:
        """Adds a rule to the origin of the ops that are emitted meanwhile."""
        self.rules_used[rule] = None
        with self.within(self.origin._replace(rules=(*self.origin.rules, rule))):
            yield
