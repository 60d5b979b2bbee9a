"""Where each op runs and what that costs, as the user is told it."""

from dataclasses import dataclass
from typing import NamedTuple


class VelaEstimate(NamedTuple):
    accelerator: str
    cycles: int  # in which an op on the CPU counts for nothing
    sram: int  # bytes
    cpu_ops: int


class MemoryUse(NamedTuple):
    name: str  # `arena`, `constants`, or that of a local memory
    used: int  # bytes
    capacity: int | None
    traffic: int  # the bytes that one run reads from it and writes to it, by DMA or by other commands


class NodeUse(NamedTuple):
    """What the commands of one ONNX node add up to, in all its tiles."""

    cycles: int = 0
    dma_cycles: int = 0  # of those
    dma_bytes: int = 0


class Usage(NamedTuple):
    """What one run of a command sequence takes of its device."""

    memories: list[MemoryUse]
    dma_commands: int
    dma_bytes: int
    cycles: int | None  # of all commands, one after another; None if the target gives no `cycles`
    dma_cycles: int  # of those
    without_cycles: list[str]  # the commands that count for nothing in them
    nodes: dict[str, NodeUse]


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
    vela: VelaEstimate | None = None
    usage: Usage | None = None  # if the target declares memories, a DMA engine or cycles

    def reasons(self) -> list[str]:
        """A line for each op and reason."""
        grouped: dict[tuple[str, str], list[str]] = {}
        for op, node, reason in self.cpu_ops:
            grouped.setdefault((op, reason), []).append(node or "the boundary")
        lines = []
        for (op, reason), (first, *others) in grouped.items():
            more = f" and {len(others)} more" if others else ""
            lines.append(f"{op} of {first}{more}: {reason}")
        return lines
