"""A command sequence in memory. docs/command-sequence.md describes the two files that hold it."""

from dataclasses import dataclass
from typing import NamedTuple

from ...ir import Graph, Op, Tensor
from ...language.specs.hardware import ARENA as ARENA
from ...language.specs.hardware import CONSTANTS as CONSTANTS
from ...npu.dma.descriptors import Descriptor

FORMAT, VERSION = "convkit-npu", 2


class Context(NamedTuple):
    """What the target's expressions about a command read. The files do not hold it."""

    op: Op
    tables: dict[str, Tensor]
    buffers: dict[Tensor, Tensor]  # the tensor of the sequence for each of the op's, and for each table


class Command(NamedTuple):
    op: str  # the vendor's name on the device, and the builtin's on the CPU
    inputs: list[Tensor]
    outputs: list[Tensor]
    attributes: dict[str, object]
    means: Graph | None  # from those inputs to those outputs, in builtins; None for a DMA and for a view
    node: str
    reason: str | None = None  # why it runs on the CPU
    is_fused: bool = False  # the hardware runs it as one operation with the command before it
    dma: Descriptor | None = None  # from its input to its output
    context: Context | None = None

    @property
    def is_view(self) -> bool:
        """Whether it does nothing, since the plan has put its outputs where its inputs are."""
        return self.means is None and self.dma is None


class Partition(NamedTuple):
    device: str  # npu or cpu
    inputs: list[Tensor]
    outputs: list[Tensor]
    commands: list[Command]


class Copy(NamedTuple):
    tensor: Tensor
    to: str  # device or host


class Memory(NamedTuple):
    size: int
    alignment: int


class Address(NamedTuple):
    memory: str
    offset: int


@dataclass
class CommandSequence:
    target: str
    axis_order: str
    memories: dict[str, Memory]  # those that the device writes to
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    state: dict[str, str]  # for an input that is a variable, the output that is its next value
    roles: dict[Tensor, str]  # of every tensor, in the order of their numbers
    addresses: dict[Tensor, Address]  # of those in one of the memories
    partitions: list[Partition]
    copies: list[list[Copy]]  # before each partition, and after the last
    constant_alignment: int = 1

    @property
    def arena(self) -> Memory:
        return self.memories[ARENA]

    @property
    def is_reversed(self) -> bool:
        return lists_fastest_first(self.axis_order)


def lists_fastest_first(axis_order: str) -> bool:
    return axis_order.endswith("N")
