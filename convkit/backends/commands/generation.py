"""Turns a placed graph into a command sequence: roles, copies, the memory plan, and each command's decomposition."""

import math
from dataclasses import replace

from ...builder import Workspace
from ...ir import Graph, Op, Tensor
from ...npu.axis_order import CHANNELS_FIRST, transposed
from ...npu.device import Device
from ...npu.memory.arena import Step, lifetimes, plan_memory
from ...npu.memory.views import find_views
from ...npu.partition import Part, partition
from ...npu.placement import PlacedGraph
from ...passes.layout import CHANNELS_LAST
from ...passes.legalize import decompose_all
from .sequence import Command, CommandSequence, Copy, Partition


def command_sequence(placed_graph: PlacedGraph, workspace: Workspace) -> tuple[CommandSequence, int]:
    """The command sequence of a graph, and the most bytes that are live in it at once."""
    graph, reasons, images, _ = placed_graph
    device, state = Device(workspace), workspace.state
    inputs, outputs = graph.named_inputs, graph.named_outputs
    variables, parts = [inputs[name] for name in state], partition(graph, reasons)
    boundaries = _boundaries(parts, graph.outputs)
    copies = _copies(parts, boundaries, graph.outputs, variables)

    least: int = device.target.alignment
    placed, wanted = [op for part in parts if part.is_npu for op in part.ops], dict[Tensor | None, int]()
    for op in placed:
        own = device.trait(images.get(op, op), "alignment") or 1
        wanted |= {x: math.lcm(wanted.get(x, least), own) for x in (*op.inputs, *op.outputs)}
    views, blocks = find_views(placed, device.table, wanted.__getitem__, variables)
    steps: list[Step] = []
    for part, crossing in zip([*parts, Part(False, [])], copies, strict=True):
        steps.append(([], [copy.tensor for copy in crossing]))
        steps += [(op.inputs, op.outputs) for op in part.ops if part.is_npu]
    plan = plan_memory(lifetimes(steps, variables, variables), lambda x: wanted.get(x, least), blocks)

    def command(op: Op) -> Command:
        logical, bound = images.get(op, op), [x for x in op.inputs if x] if op in reasons else device.bound(op)
        name, attributes = (op.kind, {}) if op in reasons else (device.vendor_name(logical), device.attributes(logical))
        means = None if op in views else _decomposition(op, bound, images.get(op), device)
        return Command(name, bound, op.outputs, attributes, means, op.origin.node, reasons.get(op))

    partitions = [
        Partition("npu" if part.is_npu else "cpu", *sides, [command(op) for op in part.ops])
        for part, sides in zip(parts, boundaries, strict=True)
    ]
    order = device.target.axis_order
    roles = _roles(graph, partitions, variables)
    sequence = CommandSequence(
        device.name, order, least, plan.size, inputs, outputs, dict(state), roles, plan.offsets, partitions, copies
    )
    return sequence, plan.peak


def _roles(graph: Graph, partitions: list[Partition], variables: list[Tensor]) -> dict[Tensor, str]:
    used = [
        *graph.inputs,
        *(x for part in partitions for c in part.commands for x in c.inputs + c.outputs),
        *graph.outputs,
    ]
    roles = {x: "constant" if x.is_constant else "transient" for x in used}
    results = set(graph.outputs)
    for side, given, made, _ in partitions:
        roles |= {x: "input" for x in given if side == "npu" and roles[x] != "output"}
        roles |= {x: "output" for x in made if side == "npu" or x in results}
    return roles | dict.fromkeys(graph.inputs, "input") | dict.fromkeys(variables, "variable")


def _boundaries(parts: list[Part], outputs: list[Tensor]) -> list[tuple[list[Tensor], list[Tensor]]]:
    """The inputs and outputs of each partition."""
    given, made = [], [[x for op in part.ops for x in op.outputs] for part in parts]
    for part, own in zip(parts, map(set, made), strict=True):
        given.append(list({x: None for op in part.ops for x in op.inputs if x and not x.is_constant and x not in own}))
    wanted = {*outputs, *(x for tensors in given for x in tensors)}
    return [(tensors, [x for x in own if x in wanted]) for tensors, own in zip(given, made, strict=True)]


def _copies(
    parts: list[Part],
    boundaries: list[tuple[list[Tensor], list[Tensor]]],
    outputs: list[Tensor],
    variables: list[Tensor],
) -> list[list[Copy]]:
    """The copies between host and device, before each partition and after the last. No tensor crosses twice."""
    for_host = {
        *outputs,
        *(x for part, (given, _) in zip(parts, boundaries, strict=True) if not part.is_npu for x in given),
    }
    copies, resident = [[Copy(x, "host") for x in variables if x in for_host]], set(variables)
    for part, (given, made) in zip(parts, boundaries, strict=True):
        copies.append([])
        if part.is_npu:
            copies[-2] += [Copy(x, "device") for x in given if x not in resident]
            copies[-1] += [Copy(x, "host") for x in made if x in for_host]
            resident.update(given, made)
    return copies


def _decomposition(op: Op, bound: list[Tensor], image: Op | None, device: Device) -> Graph:
    """The op as a graph of builtins, which reads the bound tensors where the device would."""
    workspace, graph = device.workspace, Graph()
    graph.inputs = [Tensor(x.dtype, x.shape, quantization=x.quantization) for x in bound]
    operands = [x and dict(zip(bound, graph.inputs, strict=True)).get(x, x) for x in op.inputs]
    if device.table[op.kind].is_decomposable:  # which may read the values of its constants
        operands = [x if x and x.is_constant else stand_in for x, stand_in in zip(op.inputs, operands, strict=True)]
    for i, x in enumerate(operands):
        if image and x and len(x.shape) == 4:
            operands[i] = (
                image.inputs[i] if x.is_constant else transposed(x, CHANNELS_LAST, workspace, op.origin, graph.ops)
            )
    graph.outputs = [replace(x, source=None) for x in (image or op).outputs]
    graph.ops.append(Op(op.kind, operands, graph.outputs, op.options, op.origin))
    if image:
        graph.outputs = [transposed(x, CHANNELS_FIRST, workspace, op.origin, graph.ops) for x in graph.outputs]
    decompose_all(graph, workspace)
    return graph
