"""Where each op runs, as the user is told it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from ..ir import Graph, Op
from .partition import partition

if TYPE_CHECKING:
    from ..backends.vela import Estimate


class CpuOp(NamedTuple):
    op: str
    node: str
    reason: str


@dataclass
class Placement:
    device_ops: int
    partitions: int  # on the device
    cpu_ops: list[CpuOp]
    arena: int | None = None  # bytes, if the target plans its memory
    live_peak: int | None = None  # the most bytes that are live at once, which no arena can go below
    vela: "Estimate | None" = None

    @classmethod
    def of(cls, graph: Graph, reasons: Mapping[Op, str]) -> "Placement":
        cpu_ops = [CpuOp(op.kind, op.origin.node, reason) for op, reason in reasons.items()]
        return cls(len(graph.ops) - len(reasons), sum(part.is_npu for part in partition(graph, reasons)), cpu_ops)

    def reasons(self) -> list[str]:
        """A line for each op and reason."""
        grouped: dict[tuple[str, str], list[str]] = {}
        for op, node, reason in self.cpu_ops:
            grouped.setdefault((op, reason), []).append(node or "the boundary")
        return [
            f"{op} of {nodes[0]}{f' and {len(nodes) - 1} more' * (len(nodes) > 1)}: {reason}"
            for (op, reason), nodes in grouped.items()
        ]
