"""Decides for each op of a finished graph whether the device or the CPU runs it."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ..builder import Workspace
from ..errors import UnsupportedError
from ..ir import Graph, Op
from ..passes.finalize import prepare_storage, separate_outputs
from ..passes.legalize import without_virtual_ops
from .axis_order import channels_first
from .device import Device
from .partition import partition
from .state import with_state_requantized
from .summary import CpuOp, Placement


class PlacedGraph(NamedTuple):
    graph: Graph  # as the device stores it
    on_cpu: Mapping[Op, str]  # with the reason
    channels_last_ops: Mapping[Op, Op]  # for each op that is stored channels-first, the one that it stands for
    summary: Placement


def place(graph: Graph, workspace: Workspace, allows_fallback: bool, shortfall: str | None = None) -> PlacedGraph:
    """`shortfall` is the reason why layers were widened, if any were."""
    device = Device(workspace)
    stored, originals = _as_device_gets_it(graph, device)
    on_cpu = {op: reason for op in stored.ops if (reason := device.refusal(originals.get(op, op)))}
    on_cpu = _within_partitions(stored, on_cpu, device)
    cpu_ops = [CpuOp(op.kind, op.origin.node, reason) for op, reason in on_cpu.items()]
    summary = Placement(len(stored.ops) - len(on_cpu), sum(part.is_npu for part in partition(stored, on_cpu)), cpu_ops)
    if workspace.journal:
        workspace.journal.graph, workspace.journal.on_cpu = stored, on_cpu
    widening = _widening_hints(on_cpu, device, shortfall) if shortfall else []
    if on_cpu and not (device.target.fallback and allows_fallback):
        fault = "leaves these to the CPU, which --no-fallback forbids" if device.target.fallback else "cannot run these"
        hints = _int64_hints(stored, on_cpu) if "i64" in device.target.narrow else []
        raise UnsupportedError("\n  ".join([f"{device.name} {fault}:", *summary.reasons(), *hints, *widening]))
    for hint in widening:
        workspace.note(hint)
    return PlacedGraph(stored, on_cpu, originals, summary)


def use_device_arithmetic(graph: Graph, workspace: Workspace) -> None:
    """Marks the quantized results that the device computes, so that the executor rounds them as it does."""
    device = Device(workspace)
    for op in (op for op in graph.ops if not device.refusal(op)):
        for x in (x for inner in Graph(ops=[op]).all_ops() for x in inner.outputs if x.quantization):
            x.arithmetic = device.target.quantize.arithmetic


def _within_partitions(graph: Graph, on_cpu: dict[Op, str], device: Device) -> dict[Op, str]:
    """Leaves the partitions beyond `max_partitions` to the CPU.

    A vendor's compiler takes the first ones. In a command sequence the choice is ours, and goes to the largest.
    """
    most, parts = device.target.max_partitions, [part.ops for part in partition(graph, on_cpu) if part.is_npu]
    if most is None or len(parts) <= most:
        return on_cpu
    if "commands" in device.target.writes:
        parts.sort(key=lambda ops: -sum(x.nbytes for op in ops for x in (*op.inputs, *op.outputs) if x))
    reason = f"{device.name} runs only {most} partition{'s' * (most > 1)}"
    return on_cpu | {op: reason for ops in parts[most:] for op in ops}


def _as_device_gets_it(graph: Graph, device: Device) -> tuple[Graph, dict[Op, Op]]:
    """The graph as the command sequence holds it, or as the .tflite does if the target writes none."""
    if "commands" in device.target.writes:
        stored = with_state_requantized(graph, device.workspace)
        return channels_first(stored, device) if device.target.is_channels_first else (stored, {})
    stored = without_virtual_ops(graph, device.workspace)
    prepare_storage(stored, device.workspace)
    separate_outputs(stored, device.workspace)
    return stored, {}


def _widening_hints(refused: Iterable[Op], device: Device, shortfall: str) -> list[str]:
    wide = device.target.quantize.widens_to
    if not any(device.missed_type(op, is_final=True) == wide for op in refused):
        return []
    return [
        f"layers were widened to {wide}, which {device.name} does not run, since without that {shortfall}",
        "to keep those layers on the device, lower --min-sqnr, or calibrate with more typical --data",
    ]


def _int64_hints(graph: Graph, refused: Iterable[Op]) -> list[str]:
    wide = {x for op in refused for x in (*op.inputs, *op.outputs) if x and x.dtype == "i64" and not x.is_constant}
    if wide.intersection([*graph.inputs, *graph.outputs]):
        return ["pass --int32 to make the model's int64 inputs and outputs int32"]
    return ["convkit turns int64 into int32 only where no value can exceed 32 bits"] if wide else []
