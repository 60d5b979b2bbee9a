"""What the rules did to each node, and what they declined to do. It is kept only when asked for."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from ..graph import Graph

Kind: TypeAlias = Literal["passed over", "converted", "emitted", "rewritten", "not rewritten"]


class Event(NamedTuple):
    node: str  # as in an op's origin
    kind: Kind
    text: str
    at: str = ""  # the rule's file and line


@dataclass
class Journal:
    events: list[Event] = field(default_factory=list)
    graph: Graph = field(default_factory=Graph)  # as it was written
