"""Counts what a command sequence takes of its device: memory, traffic and cycles."""

import math
import operator
from collections import Counter
from collections.abc import Mapping

from ...errors import RuleError
from ...language.specs.parsing import place_of
from ...npu.summary import MemoryUse, NodeUse, Usage
from .expressions import Expressions
from .sequence import Command, CommandSequence


def usage_of(sequence: CommandSequence, expressions: Expressions, used: Mapping[str, int]) -> Usage:
    target = expressions.device.target
    commands = [own for part in sequence.partitions if part.device == "npu" for own in part.commands if not own.is_view]
    traffic = Counter[str]()
    for command in commands:
        for x in (*dict.fromkeys(command.inputs), *command.outputs):
            traffic[expressions.addresses[x].memory] += command.dma.bytes if command.dma else x.nbytes
    cycles = [_cycles(command, expressions) for command in commands]
    transfers = [own for own in commands if own.dma]
    return Usage(
        [MemoryUse(name, size, target.memory(name).size, traffic[name]) for name, size in used.items()],
        len(transfers),
        sum(own.dma.bytes for own in transfers if own.dma),
        sum(filter(None, cycles)) if any(own is not None for own in cycles) else None,
        sum(filter(None, (own for own, command in zip(cycles, commands, strict=True) if command.dma))),
        list(dict.fromkeys(command.op for own, command in zip(cycles, commands, strict=True) if own is None)),
        _by_node(commands, cycles),
    )


def _by_node(commands: list[Command], cycles: list[int | None]) -> dict[str, NodeUse]:
    nodes: dict[str, NodeUse] = {}
    for command, own in zip(commands, cycles, strict=True):
        use = NodeUse(own or 0, own or 0, command.dma.bytes) if command.dma else NodeUse(own or 0)
        nodes[command.node] = NodeUse(*map(operator.add, nodes.get(command.node, NodeUse()), use))
    return nodes


def _cycles(command: Command, expressions: Expressions) -> int | None:
    target = expressions.device.target
    terms = target.accepts[command.context.op.kind] if command.context else target.dma
    if terms is None or terms.cycles is None:
        return None
    [value] = expressions.of_command([terms.cycles], command)
    if not isinstance(value, int | float) or not 0 <= value < math.inf:
        fault = f"the `cycles` of {command.op} of {command.node} must be a number that is not negative"
        raise RuleError(f"{fault}, not {value!r:.80}{place_of(terms.cycles)}")
    return math.ceil(value)
