"""Writes a command sequence as JSON, with its constants in a file of their own."""

import hashlib
import json
import math
from typing import IO

import numpy as np

from ...ir import PLAIN, Array, Graph, Quantization, Tensor
from .reader import Document
from .sequence import ARENA, FORMAT, VERSION, Command, CommandSequence

_MOST_LISTED_SCALES = 32  # longer lists go into the constants, since as text they would be most of the file
_SPREAD_LEVELS = {"tensors": 1, "copies": 1, "partitions": 3}  # so that each tensor and each command has a line


def write_constants(sequence: CommandSequence, constants: IO[bytes]) -> Document:
    """Returns the document that describes the sequence, with the place of each constant."""
    return _Writer(sequence, constants).document()


def write_sequence(document: Document, text: IO[str]) -> None:
    entries = (
        f" {json.dumps(key)}: {_spread(value, _SPREAD_LEVELS.get(key, 0), 2)}" for key, value in document.items()
    )
    text.write("{\n" + ",\n".join(entries) + "\n}\n")


def _spread(value: object, levels: int, indent: int) -> str:
    if levels and isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(k)}: {_spread(v, levels - 1, indent)}" for k, v in value.items()) + "}"
    if levels and isinstance(value, list) and value and isinstance(value[0], dict):
        return "[" + ",".join(f"\n{' ' * indent}{_spread(item, levels - 1, indent + 1)}" for item in value) + "]"
    return json.dumps(value, allow_nan=False)


class _Writer:
    def __init__(self, sequence: CommandSequence, constants: IO[bytes]) -> None:
        self.sequence, self.stream, self.digest = sequence, constants, hashlib.sha256()
        self.numbers = {x: i for i, x in enumerate(sequence.roles)}
        self.stored: dict[bytes, int] = {}  # equal bytes are written once

    def document(self) -> Document:
        sequence, numbers = self.sequence, self.numbers
        for x in sequence.roles:  # first, so that what only the simulator needs comes last
            if x.is_constant:
                self._store(x.data)
        tensors = [self._placed(x, role) for x, role in sequence.roles.items()]
        partitions = [
            {
                "device": part.device,
                "inputs": [numbers[x] for x in part.inputs],
                "outputs": [numbers[x] for x in part.outputs],
                "commands": [self._command(command) for command in part.commands],
            }
            for part in sequence.partitions
        ]
        return {
            "format": FORMAT,
            "version": VERSION,
            "target": sequence.target,
            "axis_order": sequence.axis_order,
            "arena": sequence.arena._asdict(),
            "memories": {name: memory._asdict() for name, memory in sequence.memories.items() if name != ARENA},
            "constants": {"size": self.stream.tell(), "sha256": self.digest.hexdigest()},
            "inputs": [{"name": name, "tensor": numbers[x]} for name, x in sequence.inputs.items()],
            "outputs": [{"name": name, "tensor": numbers[x]} for name, x in sequence.outputs.items()],
            "state": [{"input": name, "output": update} for name, update in sequence.state.items()],
            "tensors": tensors,
            "copies": [
                {"tensor": numbers[x], "to": to, "before": step}
                for step, own in enumerate(sequence.copies)
                for x, to in own
            ],
            "partitions": partitions,
        }

    def _placed(self, x: Tensor, role: str) -> Document:
        entry = {"id": self.numbers[x], "role": role} | self._tensor(x, self.sequence.is_reversed)
        if x in self.sequence.addresses:
            entry |= self.sequence.addresses[x]._asdict() | {"size": x.nbytes}
        if x.layout != PLAIN:
            entry["layout"] = x.layout.name
        return entry | ({"name": x.source.name} if x.source else {})

    def _tensor(self, x: Tensor, is_reversed: bool = False) -> Document:
        shape = [size if isinstance(size, int) else None for size in x.shape]
        entry: Document = {"type": x.dtype, "shape": shape[::-1] if is_reversed else shape, "memory": "host"}
        if x.is_constant:
            entry |= {"memory": "constants", "offset": self._store(x.data), "size": x.nbytes}
        if x.quantization:
            entry["quantization"] = self._quantization(x.quantization, len(shape), is_reversed)
        if x.arithmetic:
            entry["arithmetic"] = {key: value for key, value in x.arithmetic._asdict().items() if value}
        return entry

    def _quantization(self, quantization: Quantization, rank: int, is_reversed: bool) -> Document:
        scale, zero_point = np.asarray(quantization.scale, "<f4").ravel(), quantization.zero_point
        axis, bits = quantization.axis, quantization.bits
        entry: Document = {"scale": scale.tolist(), "zero_point": zero_point.tolist()}
        if scale.size > _MOST_LISTED_SCALES:
            entry["scale"] = {"offset": self._store(scale), "count": scale.size}
            entry["zero_point"] = (zero_point if np.ptp(zero_point) else zero_point[:1]).tolist()
        if scale.size > 1:
            entry["axis"] = rank - 1 - axis % rank if is_reversed else axis
        return (
            entry
            | ({"bits": bits} if bits != 8 else {})
            | ({"block": quantization.block} if quantization.block else {})
        )

    def _store(self, array: Array) -> int:
        data = array.tobytes()
        key = hashlib.sha256(data).digest()
        if key not in self.stored:
            gap = bytes(-self.stream.tell() % math.lcm(self.sequence.constant_alignment, 8))
            self.stored[key] = self.stream.tell() + len(gap)
            for chunk in (gap, data):
                self.stream.write(chunk)
                self.digest.update(chunk)
        return self.stored[key]

    def _command(self, command: Command) -> Document:
        return (
            {
                "op": command.op,
                "inputs": [self.numbers[x] for x in command.inputs],
                "outputs": [self.numbers[x] for x in command.outputs],
                "attributes": self._value(command.attributes),
                "node": command.node,
            }
            | ({"reason": command.reason} if command.reason else {})
            | ({"fused": True} if command.is_fused else {})
            | ({"means": self._graph(command.means, command)} if command.means else {})
            | ({"dma": command.dma._asdict()} if command.dma else {})
            | ({"view": True} if command.is_view else {})
        )

    def _graph(self, graph: Graph, command: Command | None = None) -> Document:
        """The inputs and outputs of what a command means refer to its tensors, and do not describe them again."""
        ports = (
            dict(zip(graph.inputs + graph.outputs, command.inputs + command.outputs, strict=True)) if command else {}
        )
        used = [*graph.inputs, *(x for op in graph.ops for x in (*op.inputs, *op.outputs) if x), *graph.outputs]
        numbers = {x: i for i, x in enumerate(dict.fromkeys(used))}
        return {
            "inputs": [numbers[x] for x in graph.inputs],
            "outputs": [numbers[x] for x in graph.outputs],
            "ops": [
                {
                    "op": op.kind,
                    "inputs": [x and numbers[x] for x in op.inputs],
                    "outputs": [numbers[x] for x in op.outputs],
                    "options": self._value(op.options),
                }
                for op in graph.ops
            ],
            "tensors": [{"tensor": self.numbers[ports[x]]} if x in ports else self._tensor(x) for x in numbers],
        }

    def _value(self, value: object) -> object:
        if isinstance(value, Graph):
            return {"graph": self._graph(value)}
        if isinstance(value, dict):
            return {key: self._value(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._value(item) for item in value]
        return {"float": str(value)} if isinstance(value, float) and not math.isfinite(value) else value
