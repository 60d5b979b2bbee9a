"""A command sequence as text for people."""

from collections.abc import Iterator

from ...ir import PLAIN, Tensor
from .sequence import ARENA, CommandSequence


def listing(sequence: CommandSequence) -> str:
    return "\n".join(_lines(sequence))


def _lines(sequence: CommandSequence) -> Iterator[str]:
    names = {x: f"{'c' if x.is_constant else 't'}{i}" for i, x in enumerate(sequence.roles)}

    def described(x: Tensor) -> str:
        sizes = [str(size) if isinstance(size, int) else "?" for size in x.shape]
        text = f"{names[x]}: {x.dtype}[{', '.join(sizes[::-1] if sequence.is_reversed else sizes)}]"
        if x.layout != PLAIN:
            text += f" {x.layout.name}"
        if x.quantization and x.quantization.scale.size == 1:
            text += f" scale {x.quantization.scale.item():.4g} zero {x.quantization.zero_point.item()}"
        if x not in sequence.addresses:
            return text
        memory, offset = sequence.addresses[x]
        return f"{text} @{offset}" if memory == ARENA else f"{text} @{memory}+{offset}"

    def copies(step: int) -> Iterator[str]:
        return (f"copy {names[x]} to the {to}" for x, to in sequence.copies[step])

    memories = (f"{name} of {memory.size} bytes" for name, memory in sequence.memories.items())
    yield f"target {sequence.target}, {sequence.axis_order}, {', '.join(memories)}"
    for name, x in sequence.inputs.items():
        yield f"{'variable' if name in sequence.state else 'input'} `{name}` = {described(x)}"
    for step, part in enumerate(sequence.partitions):
        yield from copies(step)
        yield f"partition {step} on the {part.device.upper()}"
        for command in part.commands:
            told = command.dma._asdict() if command.dma else command.attributes
            arguments = [*(names[x] for x in command.inputs), *(f"{k}={v}" for k, v in told.items())]
            note = "a view" if command.is_view else "fused" if command.is_fused else command.reason
            remark = f"  # {note}" if note else ""
            yield f"  {', '.join(map(described, command.outputs))} = {command.op}({', '.join(arguments)}){remark}"
    yield from copies(len(sequence.partitions))
    yield from (f"output `{name}` = {described(x)}" for name, x in sequence.outputs.items())
    yield from (f"then `{name}` = `{update}`" for name, update in sequence.state.items())
