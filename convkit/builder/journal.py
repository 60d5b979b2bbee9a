"""What the rules did to each node, and what they declined to do. It is kept only when asked for."""

from collections.abc import Mapping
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


class Record(NamedTuple):
    """What is kept of a model at one size once it is converted. Only a decoder gives more than one graph."""

    model: str | None  # the name of its file
    source_ops: list[str]
    events: list[Event]
    graphs: Mapping[str, Graph]  # by the key of the signature, which is empty if the file has only one
    on_cpu: Mapping[Op, str]
    max_errors: Mapping[str, float]  # by output, of a validated float model
    layer_sqnr: Mapping[str, float]
    widened: list[str]


@dataclass
class Journal:
    # Of the latest compilation
    events: list[Event] = field(default_factory=list)
    graph: Graph = field(default_factory=Graph)  # as it ended up
    on_cpu: dict[Op, str] = field(default_factory=dict)  # why a device does not take each

    # Of the whole conversion
    rules: Rules = field(default_factory=lambda: Rules([]))
    mode: str | None = None  # of quantization
    source_ops: list[str] = field(default_factory=list)  # a model at several sizes counts once
    records: list[Record] = field(default_factory=list)
