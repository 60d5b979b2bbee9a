"""What is made from a finished .tflite: Vela's compiled file, and source for TFLite Micro."""

from pathlib import Path

from ..builder import Workspace
from ..errors import UnsupportedError
from ..ir import Graph
from ..language import Rules
from ..npu.compiler import Compiler
from ..npu.device import Device
from ..npu.placement import Placement
from .micro.source import write_micro_source


def write_products(
    graph: Graph, compiler: Compiler, placement: Placement, rules: Rules, path: Path, vela: list[str] | None
) -> None:
    """`path` is where the .tflite will lie. What is measured goes into `placement`."""
    files, arena = compiler.files, compiler.arena
    if arena:
        placement.arena, placement.live_peak = arena.size, arena.peak
    if ".h" in files:
        if arena is None:
            raise UnsupportedError("--c-source needs a model that the target runs whole")
        names = map(Device(Workspace(rules)).vendor_name, graph.all_ops())
        write_micro_source(files[".tflite"], files[".h"], path.stem, graph, names, arena.size)
    if vela is not None:
        from .vela import compile_with_vela

        placement.vela = compile_with_vela(files[".tflite"], files["_vela.tflite"], vela)
        if placement.vela.cpu_ops and not compiler.allows_fallback:
            raise UnsupportedError(f"Vela leaves {placement.vela.cpu_ops} ops to the CPU, which --no-fallback forbids")
