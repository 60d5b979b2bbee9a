"""Turns a placed graph into a command sequence: roles, copies and the memory plan."""

import math
from itertools import chain

from ...builder import Workspace
from ...ir import Graph, Op, Tensor
from ...npu.device import Device
from ...npu.memory.arena import Step, lifetimes, plan_memory
from ...npu.memory.views import find_views
from ...npu.partition import Part, fused_groups, partition
from ...npu.placement import PlacedGraph
from .meaning import operands_and_meaning
from .sequence import ARENA, Address, Command, CommandSequence, Copy, Memory, Partition


def command_sequence(placed_graph: PlacedGraph, workspace: Workspace) -> tuple[CommandSequence, int]:
    """The command sequence of a graph, and the most bytes that are live in it at once."""
    graph, reasons, images, _ = placed_graph
    device, state = Device(workspace), workspace.state
    inputs, outputs = graph.named_inputs, graph.named_outputs
    variables, parts = [inputs[name] for name in state], partition(graph, reasons)
    uses = graph.count_uses()
    groups = [
        fused_groups(ops, uses, lambda op: device.trait(images.get(op, op), "fused")) if is_npu else []
        for is_npu, ops in parts
    ]
    parts = [Part(True, list(chain(*own))) if own else part for part, own in zip(parts, groups, strict=True)]
    fused = {op for own in groups for group in own for op in group[1:]}
    boundaries = _boundaries(parts, graph.outputs)
    copies = _copies(parts, boundaries, graph.outputs, variables)

    least: int = device.target.alignment
    placed, wanted = [op for part in parts if part.is_npu for op in part.ops], dict[Tensor | None, int]()
    for op in placed:
        own = device.trait(images.get(op, op), "alignment") or 1
        wanted |= {x: math.lcm(wanted.get(x, least), own) for x in (*op.inputs, *op.outputs)}
    views, blocks = find_views(placed, device.table, wanted.__getitem__, variables)
    steps: list[Step] = []
    for operations, crossing in zip([*groups, []], copies, strict=True):
        steps.append(([], [copy.tensor for copy in crossing]))
        steps += [([x for op in ops for x in op.inputs], [x for op in ops for x in op.outputs]) for ops in operations]
    plan = plan_memory(lifetimes(steps, variables, variables), lambda x: wanted.get(x, least), blocks)

    def command(op: Op) -> Command:
        logical, reason = images.get(op, op), reasons.get(op)
        name, attributes = (op.kind, {}) if reason else (device.vendor_name(logical), device.attributes(logical))
        if op in views:
            return Command(name, device.bound(op), op.outputs, attributes, None, op.origin.node)
        operands, means = operands_and_meaning(op, images.get(op), device, on_cpu=op in reasons)
        return Command(name, operands, op.outputs, attributes, means, op.origin.node, reason, op in fused)

    partitions = [
        Partition("npu" if part.is_npu else "cpu", *sides, [command(op) for op in part.ops])
        for part, sides in zip(parts, boundaries, strict=True)
    ]
    order = device.target.axis_order
    roles = _roles(graph, partitions, variables)
    memories = {ARENA: Memory(plan.size, least)}
    addresses = {x: Address(ARENA, offset) for x, offset in plan.offsets.items()}
    sequence = CommandSequence(
        device.name, order, memories, inputs, outputs, dict(state), roles, addresses, partitions, copies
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
