"""Writes, reads and runs command sequences."""

from collections.abc import Mapping

from ...compilation import Backend, Compilation
from ...errors import UsageError
from ...options import Options


class CommandSequenceBackend(Backend):
    def __init__(self, has_stream: bool) -> None:
        self.suffixes = (".npu.json", ".npu.bin", *[".npu.stream"] * has_stream)

    @classmethod
    def chosen(cls, options: Options, flags: Mapping[str, object]) -> Backend | None:
        if "commands" in options.target.writes:
            return cls("stream" in options.target.writes)
        if options.state and not (options.context or options.target.default_context):
            raise UsageError(f"--state needs a command sequence, and the target `{options.target.name}` writes none")
        return None

    def memory_sizes(self, compilation: Compilation) -> Mapping[str, int]:
        from .planning import Planner

        assert compilation.placed is not None
        plan = Planner(compilation.placed, compilation.workspace).plan()
        return {name: memory.size for name, memory in plan.memories.items()}

    def write(self, compilation: Compilation) -> None:
        from .checking import check_in_arena
        from .files import write_files

        write_files(compilation)
        check_in_arena(compilation, compilation.files[".npu.json"], compilation.files[".npu.bin"])
