"""Writes and reads .tflite files."""

from collections.abc import Mapping

from ...compilation import Backend, Compilation
from ...options import Options
from ...passes.legalize import Runtime
from .metadata import Metadata
from .writer import RuntimeStamp, write_tflite


class TFLiteBackend(Backend):
    suffixes = (".tflite",)

    @classmethod
    def chosen(cls, options: Options, flags: Mapping[str, object]) -> Backend | None:
        return cls() if "tflite" in options.target.writes else None

    def write(self, compilation: Compilation) -> None:
        graph, workspace, file = compilation.written, compilation.workspace, compilation.files[".tflite"]
        runtime = Runtime(workspace)
        compilation.requirement = needed = runtime.requirement(graph)
        custom = sorted({op.kind for op in graph.all_ops() if workspace.rules.ops[op.kind].custom})
        if custom and not compilation.options.target.is_device:
            workspace.note(f"the app must register these custom ops with its runtime: {', '.join(custom)}")
        stamp = needed and RuntimeStamp(needed.release.number, needed.marker)
        offsets, sizes = compilation.arena.offsets if compilation.arena else None, compilation.placeholder_sizes()
        file.unlink(missing_ok=True)  # an earlier try may still be mapped
        graphs, table = compilation.signatures or compilation.finalized, workspace.rules.ops
        metadata = Metadata(compilation.description, list(compilation.signatures.values()) or [compilation.finalized])
        with file.open("x+b") as stream:
            compilation.sources = write_tflite(
                graphs, stream, table, runtime.version, sizes, offsets, stamp, metadata.entries()
            )
            metadata.append_files(stream)
