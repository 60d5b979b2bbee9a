"""Evaluates the target's expressions about a command that has its addresses: its cycles and its bit fields."""

from collections.abc import Mapping, Sequence

from ...errors import RuleError
from ...ir import NUMPY_TYPES, Tensor, Undecided
from ...language.evaluation.bodies import evaluate
from ...language.evaluation.scope import Scope
from ...language.evaluation.values import Refusal
from ...language.specs.parsing import Expression, place_of
from ...npu.device import Device
from .sequence import Address, Command


class Expressions:
    """`addresses` has those of the constants too."""

    def __init__(self, device: Device, addresses: Mapping[Tensor, Address]) -> None:
        self.device, self.addresses = device, addresses

    def of_command(self, expressions: Sequence[Expression], command: Command) -> list[object]:
        if context := command.context:
            op, read = context.op, {*command.inputs, *command.outputs}
            names = self._places({x: own for x, own in context.buffers.items() if own in read}) | context.tables
            names["multiplications"] = self.device.multiplications(op)
            return [self.device.builder.values(self.device.ask(evaluate, own, op, **names)) for own in expressions]
        assert command.dma is not None
        dma, (source,), (target,) = command.dma, command.inputs, command.outputs
        names = {
            "source": self._address(source) + dma.source_offset,
            "target": self._address(target) + dma.target_offset,
            "source_memory": self.addresses[source].memory,
            "target_memory": self.addresses[target].memory,
            "length": dma.length,
            "counts": list(dma.counts),
            "source_strides": list(dma.source_strides),
            "target_strides": list(dma.target_strides),
            "bytes": dma.bytes,
        }
        return [self._evaluated(own, names) for own in expressions]

    def of_partition(self, expressions: Sequence[Expression], names: dict[str, object]) -> list[object]:
        places = self._places({x: x for x in self.addresses})
        return [self._evaluated(own, names | places) for own in expressions]

    def _evaluated(self, expression: Expression, names: dict[str, object]) -> object:
        builder = self.device.builder
        builder.budget.renew()
        try:
            return builder.values(evaluate(expression, Scope(builder, dict(names))))
        except (Refusal, Undecided) as refusal:
            raise RuleError(f"the target {self.device.name} fails: {refusal}{place_of(expression)}") from None

    def _address(self, x: Tensor) -> int:
        memory, offset = self.addresses[x]
        return self.device.target.memory(memory).base + offset

    def _places(self, buffers: Mapping[Tensor, Tensor]) -> dict[str, object]:
        def buffer(x: object) -> Tensor:
            if not isinstance(x, Tensor) or x not in buffers:
                raise Refusal(f"{x!r} has no place, since it is not a tensor that the command reads or writes")
            return buffers[x]

        def strides(x: Tensor) -> list[int]:
            return [step * NUMPY_TYPES[x.dtype].itemsize for step in x.layout.stored_strides(x.fixed_shape)]

        return {
            "address": lambda _, x: self._address(buffer(x)),
            "memory": lambda _, x: self.addresses[buffer(x)].memory,
            "layout": lambda _, x: buffer(x).layout.name,
            "strides": lambda _, x: strides(buffer(x)),
        }
