"""The steps that a device adds to a conversion, in the order in which the pipeline takes them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from ..backends.micro.arena_plan import ArenaPlan, plan_arena
from ..builder import Workspace
from ..errors import UnsupportedError
from ..execute import prepared
from ..ir import Array, Graph, Op, Tensor
from ..language.specs.ops import any_has
from ..passes.finalize.storage import prepare_storage
from ..passes.finalize.workarounds import separate_outputs
from ..passes.legalize import running_meanings
from ..passes.legalize.decompose import expand
from ..passes.rewrite import rewrite
from ..passes.schedule import simplify
from ..samples.reading import Sample
from .axis_order import channels_first
from .device import Device
from .edges import repair_edges
from .fitting import fit
from .numbers import quantizer
from .placement import Placement
from .state import check_state, with_state_on_its_grid

Quantizer = TypeVar("Quantizer")


@dataclass
class Compiler:
    files: Mapping[str, Path]  # by suffix
    state: Mapping[str, str] = field(default_factory=dict)
    allows_fallback: bool = True
    arena: ArenaPlan | None = None  # of the .tflite that was written last

    def simplify(self, graph: Graph, workspace: Workspace) -> None:
        device, workspace.state = Device(workspace), self.state
        if self.state:
            check_state(graph, self.state)
        simplify(graph, workspace, device.target, lambda main: fit(main, device, bool(self.state)))
        entered = [op for op in graph.all_ops() if op.kind in device.accepted or device.target.enters_subgraphs]
        for part in (part for op in entered for part in op.subgraphs):
            fit(part, device)
            rewrite(part, workspace, "finish")
            repair_edges(part, device, is_final=False)
        repair_edges(graph, device, is_final=False)

    def quantizer(self, workspace: Workspace, usual: Quantizer) -> Quantizer:
        name = workspace.rules.target.quantize.format
        return quantizer(name) if name else usual

    def takes(self, workspace: Workspace) -> Callable[[Op], bool]:
        """Whether the device runs an op."""
        device = Device(workspace)
        return lambda op: not device.refusal(op)

    def repair(self, graph: Graph, workspace: Workspace) -> None:
        repair_edges(graph, Device(workspace), is_final=True)

    def for_tflite(self, graph: Graph, workspace: Workspace) -> Graph:
        """A copy in which the device's own ops are spelled out, unless they are custom ops."""
        copy, _ = graph.copy()
        expand(copy, workspace, lambda op: workspace.rules.ops[op.kind].is_virtual)
        return copy

    def plan(self, graph: Graph, workspace: Workspace) -> dict[Tensor, int]:
        """Orders a sealed graph's ops and gives its tensors' offsets, if the target's runtime takes a plan."""
        device = Device(workspace)
        is_planned = device.target.plans_memory and not any(map(device.refusal, graph.ops))
        self.arena = plan_arena(graph, device) if is_planned else None
        return self.arena.offsets if self.arena else {}

    def finish(self, graph: Graph, workspace: Workspace, samples: Sequence[list[Array]]) -> Placement:
        """Places the final graph. If the target has a command sequence, writes it and checks it on the samples."""
        device, stored, images = Device(workspace), graph, dict[Op, Op]()
        if ".npu.json" in self.files:
            stored = with_state_on_its_grid(graph, workspace, self.state)
            if device.target.axis_order in ("NCHW", "WHCN"):
                stored, images = channels_first(stored, device)
        else:  # the device gets what the .tflite holds
            stored = self.for_tflite(graph, workspace)
            prepare_storage(stored, workspace)
            separate_outputs(stored, workspace)
        reasons = {op: reason for op in stored.ops if (reason := device.refusal(images.get(op, op)))}
        placement = Placement.of(stored, reasons)
        if workspace.journal:
            workspace.journal.graph, workspace.journal.on_cpu = stored, reasons
        has_cpu = device.target.fallback
        if reasons and not (has_cpu and self.allows_fallback):
            fault = "leaves these to the CPU, which --no-fallback forbids" if has_cpu else "cannot run these"
            hints = _why_not_narrowed(stored, reasons) if "i64" in device.target.narrow else []
            raise UnsupportedError("\n  ".join([f"{device.name} {fault}:", *placement.reasons(), *hints]))
        if ".npu.json" in self.files:
            from ..backends.commands.files import write_and_check
            from ..backends.commands.generation import command_sequence

            sequence, placement.live_peak = command_sequence(stored, device, reasons, images, self.state)
            placement.arena = sequence.arena_size
            write_and_check(sequence, self.files, self._answers(graph, workspace, samples))
        return placement

    def _answers(self, graph: Graph, workspace: Workspace, samples: Sequence[list[Array]]) -> list[Sample]:
        if any_has("random", graph.all_ops(), workspace.rules.ops):
            return []
        with running_meanings(workspace):
            run = prepared(with_state_on_its_grid(graph, workspace, self.state), None)
            return [
                Sample(dict(zip(graph.input_names, x, strict=True)), dict(zip(graph.output_names, run(x), strict=True)))
                for x in samples
            ]


def _why_not_narrowed(graph: Graph, refused: Iterable[Op]) -> list[str]:
    wide = {x for op in refused for x in (*op.inputs, *op.outputs) if x and x.dtype == "i64" and not x.is_constant}
    if wide.intersection([*graph.inputs, *graph.outputs]):
        return ["pass --int32 to make the model's int64 inputs and outputs int32"]
    return ["int64 is narrowed only where nothing can take a value beyond 32 bits"] * bool(wide)
