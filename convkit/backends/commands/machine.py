"""Runs a command sequence as a device would: every tensor is the bytes at its offset in its memory."""

from collections.abc import Mapping
from functools import cache, partial
from itertools import takewhile

import numpy as np

from ...errors import ExecutionError
from ...execute import prepared
from ...ir import NUMPY_TYPES, Array, Tensor
from .sequence import Command, CommandSequence

_GARBAGE = 0x5A


class Machine:
    def __init__(self, sequence: CommandSequence) -> None:
        self.sequence = sequence
        self.memories = {name: _allocated(name, memory.size) for name, memory in sequence.memories.items()}
        self.device: dict[Tensor, Array] = {
            x: np.ndarray(x.shape, NUMPY_TYPES[x.dtype], self.memories[memory], offset)
            for x, (memory, offset) in sequence.addresses.items()
        }
        self._prepared = cache(partial(prepared, table=None))
        self.reset()

    def reset(self) -> None:
        """Sets all state to zero."""
        for x in (self.sequence.inputs[name] for name in self.sequence.state):
            self.device[x][...] = x.quantization.zero_point.item() if x.quantization else 0

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """Runs the sequence once. A variable that `feeds` lacks keeps what the last run left in it."""
        sequence = self.sequence
        host = {x: feeds[name] for name, x in sequence.inputs.items() if name not in sequence.state}
        for name in sequence.state.keys() & feeds.keys():
            self.device[sequence.inputs[name]][...] = feeds[name]
        for step, part in enumerate(sequence.partitions):
            self._copy(step, host)
            for number, command in enumerate(part.commands):
                if part.device == "npu" and not command.is_fused:
                    self._spoil([command, *takewhile(lambda later: later.is_fused, part.commands[number + 1 :])])
                self._run(command, self.device if part.device == "npu" else host)
        self._copy(len(sequence.partitions), host)
        results = {name: self._read(x, host) for name, x in sequence.outputs.items()}
        for name, update in sequence.state.items():
            self.device[sequence.inputs[name]][...] = results[update]
        return results

    def _copy(self, step: int, host: dict[Tensor, Array]) -> None:
        for x, to in self.sequence.copies[step]:
            if to == "host":
                host[x] = self.device[x].copy()
            else:
                self._write(x, self._read(x, host))

    def _spoil(self, operation: list[Command]) -> None:
        """A device writes while it reads, so a result that overlaps an operand must spoil it here too."""
        for x in (x for command in operation if command.means for x in command.outputs):
            memory, offset = self.sequence.addresses[x]
            self.memories[memory][offset:][: x.nbytes] = _GARBAGE

    def _run(self, command: Command, memory: dict[Tensor, Array]) -> None:
        if command.means is None:
            return
        results = self._prepared(command.means)([self._read(x, memory) for x in command.inputs])
        for x, result in zip(command.outputs, results, strict=True):
            if memory is self.device:
                self._write(x, result)
            else:
                memory[x] = result

    def _read(self, x: Tensor, memory: dict[Tensor, Array]) -> Array:
        if not x.is_constant and x not in memory:
            raise ExecutionError(f"the host reads tensor {self._number(x)} before it is written or copied there")
        return x.data if x.is_constant else memory[x]

    def _write(self, x: Tensor, array: Array) -> None:
        if (array.dtype, array.shape) != (self.device[x].dtype, x.shape):
            raise ExecutionError(f"tensor {self._number(x)} is {x}, and is given {array.dtype}{list(array.shape)}")
        self.device[x][...] = array

    def _number(self, x: Tensor) -> int:
        return list(self.sequence.roles).index(x)


def _allocated(name: str, size: int) -> Array:
    try:
        return np.full(size, _GARBAGE, np.uint8)
    except (MemoryError, ValueError):
        raise ExecutionError(f"there is no room for the {name} of {size} bytes") from None
