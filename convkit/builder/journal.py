"""What the rules did to each node, and what they declined to do. It is kept only when asked for."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from ..ir import Graph, Op
from ..language import Rules

Kind: TypeAlias = Literal["passed over", "converted", "emitted", "layout", "rewritten", "not rewritten"]


class Event(NamedTuple):
    node: str  # as in an op's origin
    kind: Kind
    text: str
    at: str = ""  # the rule's file and line


@dataclass
class Journal:
    events: list[Event] = field(default_factory=list)
    graph: Graph = field(default_factory=Graph)  # as it ended up
    on_cpu: dict[Op, str] = field(default_factory=dict)  # why a device does not take each
    rules: Rules = field(default_factory=lambda: Rules([]))
    source_ops: list[str] = field(default_factory=list)
