"""Runs a command sequence as a device would: every tensor is the bytes at its offset, in its layout."""

from collections.abc import Mapping
from functools import cache, partial
from itertools import takewhile

import numpy as np

from ...errors import ExecutionError
from ...execute import prepared
from ...ir import NUMPY_TYPES, PLAIN, Array, Tensor
from ...npu.dma.descriptors import Descriptor
from .sequence import Command, CommandSequence

_GARBAGE = 0x5A


class Machine:
    def __init__(self, sequence: CommandSequence) -> None:
        self.sequence = sequence
        self.memories = {name: _allocated(name, memory.size) for name, memory in sequence.memories.items()}
        self._prepared = cache(partial(prepared, table=None))
        self.reset()

    def reset(self) -> None:
        """Sets all state to zero."""
        for x in (self.sequence.inputs[name] for name in self.sequence.state):
            zero = x.quantization.zero_point.item() if x.quantization else 0
            self._store(x, np.full(x.fixed_shape, zero, NUMPY_TYPES[x.dtype]))

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """Runs the sequence once. A variable that `feeds` lacks keeps what the last run left in it."""
        sequence = self.sequence
        host = {x: feeds[name] for name, x in sequence.inputs.items() if name not in sequence.state}
        for name in sequence.state.keys() & feeds.keys():
            self._store(sequence.inputs[name], feeds[name])
        for step, part in enumerate(sequence.partitions):
            self._copy(step, host)
            for number, command in enumerate(part.commands):
                if part.device == "npu" and not command.is_fused:
                    self._spoil([command, *takewhile(lambda later: later.is_fused, part.commands[number + 1 :])])
                self._run(command, None if part.device == "npu" else host)
        self._copy(len(sequence.partitions), host)
        results = {name: self._read(x, host) for name, x in sequence.outputs.items()}
        for name, update in sequence.state.items():
            self._store(sequence.inputs[name], results[update])
        return results

    def _copy(self, step: int, host: dict[Tensor, Array]) -> None:
        for x, to in self.sequence.copies[step]:
            if to == "host":
                host[x] = self._load(x).copy()
            else:
                self._write(x, self._read(x, host))

    def _spoil(self, operation: list[Command]) -> None:
        """A device writes while it reads, so a result that overlaps an operand must spoil it here too."""
        for x in (x for command in operation if command.means for x in command.outputs):
            self._bytes(x)[...] = _GARBAGE

    def _run(self, command: Command, host: dict[Tensor, Array] | None) -> None:
        """Runs it on the device if there is no `host`."""
        if command.dma:
            self._transfer(command.dma, command.inputs[0], command.outputs[0])
        if command.means is None:
            return
        results = self._prepared(command.means)([self._read(x, host) for x in command.inputs])
        for x, result in zip(command.outputs, results, strict=True):
            if host is None:
                self._write(x, result)
            else:
                host[x] = result

    def _transfer(self, dma: Descriptor, source: Tensor, target: Tensor) -> None:
        shape = (*dma.counts, dma.length)
        read = np.ndarray(shape, np.uint8, self._bytes(source), dma.source_offset, (*dma.source_strides, 1))
        written = np.ndarray(shape, np.uint8, self._bytes(target), dma.target_offset, (*dma.target_strides, 1))
        written[...] = _GARBAGE  # as in `_spoil`
        written[...] = read

    def _read(self, x: Tensor, host: dict[Tensor, Array] | None) -> Array:
        if x.is_constant:
            return x.data
        if host is not None and x not in host:
            raise ExecutionError(f"the host reads tensor {self._number(x)} before it is written or copied there")
        return self._load(x) if host is None else host[x]

    def _write(self, x: Tensor, array: Array) -> None:
        if (array.dtype, array.shape) != (NUMPY_TYPES[x.dtype], x.shape):
            raise ExecutionError(f"tensor {self._number(x)} is {x}, and is given {array.dtype}{list(array.shape)}")
        self._store(x, array)

    def _bytes(self, x: Tensor) -> Array:
        if x.is_constant:
            return np.frombuffer(x.data.tobytes(), np.uint8)
        memory, offset = self.sequence.addresses[x]
        return self.memories[memory][offset:][: x.nbytes]

    def _load(self, x: Tensor) -> Array:
        elements = self._bytes(x).view(NUMPY_TYPES[x.dtype])
        return elements.reshape(x.fixed_shape) if x.layout == PLAIN else elements[x.layout.positions(x.fixed_shape)]

    def _store(self, x: Tensor, array: Array) -> None:
        if x.layout == PLAIN:
            self._load(x)[...] = array
        else:
            self._bytes(x).view(NUMPY_TYPES[x.dtype])[x.layout.positions(x.fixed_shape)] = array

    def _number(self, x: Tensor) -> int:
        return list(self.sequence.roles).index(x)


def _allocated(name: str, size: int) -> Array:
    try:
        return np.full(size, _GARBAGE, np.uint8)
    except (MemoryError, ValueError):
        raise ExecutionError(f"there is no room for the {name} of {size} bytes") from None
