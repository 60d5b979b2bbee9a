"""`--c-source`: the .tflite as a C++ header for TFLite Micro."""

from collections.abc import Mapping

from ...compilation import Backend, Compilation
from ...errors import UnsupportedError, UsageError
from ...options import Options


class MicroHeaderBackend(Backend):
    suffixes = (".h",)

    @classmethod
    def chosen(cls, options: Options, flags: Mapping[str, object]) -> Backend | None:
        if not flags["c_source"]:
            return None
        if not options.target.plans_memory:
            name = options.target.name
            raise UsageError(f"--c-source is for TFLite Micro, and the target is `{name}`; pass --target micro")
        return cls()

    def write(self, compilation: Compilation) -> None:
        from ...npu.device import Device
        from .source import write_micro_source

        if compilation.arena is None:
            raise UnsupportedError("--c-source needs a model that the target runs whole")
        files, graph = compilation.files, compilation.finalized
        ops = map(Device(compilation.workspace).vendor_name, graph.all_ops())
        stem, arena = compilation.stem, compilation.arena.size
        write_micro_source(files[".tflite"], files[".h"], stem, graph, ops, arena, compilation.description)
