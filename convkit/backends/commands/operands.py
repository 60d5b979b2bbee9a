"""The constants of each command, as the device stores them."""

import hashlib
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from ...ir import Op, Tensor
from ...npu.device import Device
from ...npu.packing import packed


class Operands(NamedTuple):
    stored: list[Tensor | None]  # in the op's order
    packings: dict[int, str]  # the names of those that are packed, by position
    tables: dict[str, Tensor]
    read: list[Tensor]  # by the command, in its order

    @classmethod
    def on_cpu(cls, op: Op) -> "Operands":
        return cls(op.inputs, {}, {}, [x for x in op.inputs if x])


class OperandStore:
    """`images` has the channels-last op that each channels-first one stands for."""

    def __init__(self, device: Device, images: Mapping[Op, Op]) -> None:
        self.device, self.images = device, images
        self._equal: dict[tuple[str, bytes], Tensor] = {}
        self.of = cache(self._operands)

    def constants(self, op: Op) -> list[Tensor]:
        return [x for x in self.of(op).read if x.is_constant]

    def _operands(self, op: Op) -> Operands:
        device, logical = self.device, self.images.get(op, op)
        stored, packings = list(op.inputs), dict[int, str]()
        for i, (name, x) in enumerate(device.table[op.kind].named(logical.inputs)):
            if x and name in device.accepted[op.kind].packs:
                stored[i], packings[i] = self._shared(packed(logical, name, x, device)), name
        tables = {name: self._shared(x) for name, x in device.tables(logical).items()}
        return Operands(
            stored, packings, tables, [*device.bound(Op(op.kind, stored, [], op.options)), *tables.values()]
        )

    def _shared(self, x: Tensor) -> Tensor:
        """One tensor for equal constants, so that the tiles of a layer can find theirs loaded already."""
        return self._equal.setdefault((repr(x), hashlib.sha256(x.data.tobytes()).digest()), x)
