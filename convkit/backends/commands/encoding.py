"""Encodes a command sequence as the bytes that the device reads, by the target's bit fields."""

import struct
from collections.abc import Sequence

from ...errors import RuleError, UnsupportedError
from ...language.specs.hardware import Field
from ...language.specs.parsing import place_of
from .expressions import Expressions
from .sequence import Command, CommandSequence, Partition

_FLOAT_FORMATS = {16: ">e", 32: ">f", 64: ">d"}
_MOST_ROUNDING = 1e-3  # relative; twice that of a normal f16, so only a subnormal can exceed it


class Encoder:
    def __init__(self, sequence: CommandSequence, expressions: Expressions, used: dict[str, int]) -> None:
        """`used` has the bytes that the sequence takes of each memory."""
        self.sequence, self.expressions, self.used = sequence, expressions, used
        self.target = expressions.device.target

    def partition(self, part: Partition) -> bytes:
        commands = [self._command(command) for command in part.commands if not command.is_view]
        body, stream = b"".join(commands), self.target.stream
        names: dict[str, object] = {"inputs": part.inputs, "outputs": part.outputs}
        names |= {"commands": len(commands), "bytes": len(body), "used": dict(self.used)}

        def around(fields: Sequence[Field] | None, subject: str) -> bytes:
            values = self.expressions.of_partition([field.value for field in fields or ()], names)
            return self._packed(fields or (), values, subject)

        return around(stream.header, "the stream's header") + body + around(stream.footer, "the stream's footer")

    def _command(self, command: Command) -> bytes:
        kind = command.context.op.kind if command.context else command.op
        subject = f"{command.op}{f' ({kind})' * (kind != command.op)} of {command.node or 'the boundary'}"
        terms = self.target.accepts[kind] if command.context else self.target.dma
        if terms is None or terms.encoding is None:
            raise RuleError(f"{self.target.name} writes a stream, and has no `encoding` for {subject}")
        values = self.expressions.of_command([field.value for field in terms.encoding], command)
        return self._packed(terms.encoding, values, subject)

    def _packed(self, fields: Sequence[Field], values: Sequence[object], subject: str) -> bytes:
        is_little, number, length = self.target.stream.byte_order == "little", 0, 0
        for field, value in zip(fields, values, strict=True):
            for item in _items(field, value, subject):
                bits = _bits(field, item, subject)
                number, length = (
                    number | bits << length if is_little else number << field.bits | bits,
                    length + field.bits,
                )
        filling = -length % self.target.stream.word
        size = (length + filling) // 8
        return number.to_bytes(size, "little") if is_little else (number << filling).to_bytes(size, "big")


def _items(field: Field, value: object, subject: str) -> list[object]:
    if not field.is_list:
        return [value]
    if not isinstance(value, list) or field.length not in (None, len(value)):
        wanted = "a list" if field.length is None else f"a list of {field.length}"
        raise RuleError(
            f"the field `{field.name}` of {subject} must be {wanted}, not {value!r:.80}{place_of(field.value)}"
        )
    return value


def _bits(field: Field, value: object, subject: str) -> int:
    name, place = f"the field `{field.name}` of {subject}", place_of(field.value)
    if not isinstance(value, int | float) or (field.kind != "f" and value % 1 != 0):
        raise RuleError(f"{name} must be a {'whole ' * (field.kind != 'f')}number, not {value!r:.80}{place}")
    if field.kind == "f":
        try:
            packed = struct.pack(_FLOAT_FORMATS[field.bits], value)
        except OverflowError:
            raise UnsupportedError(f"{name} overflows: it is {value}, which no f{field.bits} holds{place}") from None
        [stored] = struct.unpack(_FLOAT_FORMATS[field.bits], packed)
        if abs(stored - value) > _MOST_ROUNDING * abs(value):
            rounded = f"f{field.bits} rounds to {stored:.4g}"
            raise UnsupportedError(f"{name} underflows: it is {value:.4g}, which {rounded}{place}")
        return int.from_bytes(packed, "big")
    least = -(1 << field.bits - 1) if field.kind == "i" else 0
    most = least + (1 << field.bits) - 1
    if not least <= value <= most:
        limits = f"{field.kind}{field.bits} holds {least} to {most}"
        raise UnsupportedError(f"{name} overflows: it is {int(value)}, and {limits}{place}")
    return int(value) % (1 << field.bits)
