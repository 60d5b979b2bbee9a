"""Writes, reads and runs command sequences."""

from collections.abc import Mapping

from ...compilation import Backend, Compilation
from ...errors import UsageError
from ...options import Options


class CommandSequenceBackend(Backend):
    suffixes = (".npu.json", ".npu.bin")

    @classmethod
    def chosen(cls, options: Options, flags: Mapping[str, object]) -> Backend | None:
        if "commands" in options.target.writes:
            return cls()
        if options.state and not (options.context or options.target.default_context):
            raise UsageError(
                f"--state is kept by a command sequence, and the target `{options.target.name}` writes none"
            )
        return None

    def arena_size(self, compilation: Compilation) -> int:
        from .generation import command_sequence

        assert compilation.placed is not None
        return command_sequence(compilation.placed, compilation.workspace)[0].arena.size

    def write(self, compilation: Compilation) -> None:
        from .checking import check_in_arena
        from .generation import command_sequence
        from .writer import write_sequence

        placed, (listing, constants) = compilation.placed, (compilation.files[suffix] for suffix in self.suffixes)
        assert placed is not None
        sequence, placed.summary.live_peak = command_sequence(placed, compilation.workspace)
        placed.summary.arena = sequence.arena.size
        with listing.open("w", encoding="ascii", newline="\n") as text, constants.open("wb") as binary:
            write_sequence(sequence, text, binary)
        check_in_arena(compilation, listing, constants)
