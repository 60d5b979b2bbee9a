"""Writes the files of a command sequence, and notes what it takes of its device."""

from collections.abc import Mapping
from itertools import combinations
from pathlib import Path

from ...compilation import Compilation
from ...errors import UnsupportedError
from ...language.specs.targets import Target
from .encoding import Encoder
from .expressions import Expressions
from .generation import command_sequence
from .planning import Planner
from .reader import Document
from .sequence import ARENA, CONSTANTS, Address
from .usage import usage_of
from .writer import write_constants, write_sequence


def write_files(compilation: Compilation) -> None:
    placed, files, target = compilation.placed, compilation.files, compilation.options.target
    assert placed is not None
    planner = Planner(placed, compilation.workspace)
    sequence = command_sequence(planner, plan := planner.plan())
    with files[".npu.bin"].open("wb") as constants:
        document = write_constants(sequence, constants)
    entries = zip(sequence.roles, document["tensors"], strict=True)
    stored = {x: Address(CONSTANTS, entry["offset"]) for x, entry in entries if x.is_constant}
    used = {name: memory.size for name, memory in sequence.memories.items()}
    used[CONSTANTS] = max((offset + x.nbytes for x, (_, offset) in stored.items()), default=0)
    _check_memories(target, used)

    expressions, summary = Expressions(planner.device, sequence.addresses | stored), placed.summary
    summary.arena, summary.live_peak = sequence.arena.size, plan.memories[ARENA].peak
    if target.memories or target.dma or any(terms.cycles is not None for terms in target.accepts.values()):
        summary.usage = usage_of(sequence, expressions, used)
    if ".npu.stream" in files:
        _write_stream(Encoder(sequence, expressions, used), document, files[".npu.stream"])
    with files[".npu.json"].open("w", encoding="ascii", newline="\n") as text:
        write_sequence(document, text)


def _check_memories(target: Target, used: Mapping[str, int]) -> None:
    """The simulator keeps each memory apart, and so would not notice that one overwrites another."""
    for name, size in used.items():
        if size > (capacity := target.memory(name).size or size):
            raise UnsupportedError(f"the model needs {size} bytes of {name}, and {target.name} has {capacity}")
    addressed = sorted((own.base, name) for name, own in target.memories.items() if own.space is not None)
    for (low, first), (high, second) in combinations(addressed, 2):
        if target.memory(first).space == target.memory(second).space and used[second] and high < low + used[first]:
            raise UnsupportedError(
                f"the memories {first} and {second} of {target.name} overlap: the model needs {used[first]} bytes of "
                f"{first} from address {low}, and {second} starts at {high}\n"
                "move a `base`, or give each memory its own `space` if the device addresses them separately"
            )


def _write_stream(encoder: Encoder, document: Document, file: Path) -> None:
    with file.open("wb") as stream:
        for part, entry in zip(encoder.sequence.partitions, document["partitions"], strict=True):
            if part.device == "npu":
                entry["stream"] = {"offset": stream.tell(), "size": stream.write(encoder.partition(part))}
