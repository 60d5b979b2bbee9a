"""Turns a planned graph into a command sequence."""

from collections.abc import Iterator

from ...ir import Graph, Op, Tensor
from ...npu.dma.staging import Launch, Transfer
from .meaning import meaning_of
from .operands import Operands
from .planning import Plan, Planner
from .sequence import ARENA, CONSTANTS, Address, Command, CommandSequence, Context, Memory, Partition


def command_sequence(planner: Planner, plan: Plan) -> CommandSequence:
    graph, device, target = planner.placed.graph, planner.device, planner.target
    partitions = []
    for part, sides, actions in zip(planner.parts, planner.boundaries, plan.actions, strict=True):
        if part.is_npu:
            commands = [command for action in actions for command in _commands(action, planner, plan)]
        else:
            commands = [_on_cpu(op, planner) for op in part.ops]
        partitions.append(Partition("npu" if part.is_npu else "cpu", *sides, commands))
    return CommandSequence(
        device.name,
        target.axis_order,
        {name: Memory(own.size, planner.alignment(name)) for name, own in plan.memories.items()},
        graph.named_inputs,
        graph.named_outputs,
        dict(device.workspace.state),
        _roles(graph, partitions, planner.variables),
        {x: Address(name, offset) for name, own in plan.memories.items() for x, offset in own.offsets.items()},
        partitions,
        planner.copies,
        target.memory(CONSTANTS).alignment or planner.alignment(ARENA),
    )


def _on_cpu(op: Op, planner: Planner) -> Command:
    operands, placed = Operands.on_cpu(op), planner.placed
    means = meaning_of(op, operands, placed.channels_last_ops.get(op), planner.device)
    return Command(op.kind, operands.read, op.outputs, {}, means, op.origin.node, placed.on_cpu[op])


def _commands(action: Launch | Transfer, planner: Planner, plan: Plan) -> Iterator[Command]:
    device = planner.device
    if isinstance(action, Transfer):
        assert device.target.dma is not None
        command = Command(device.target.dma.name, [action.source], [action.target], {}, None, action.origin.node)
        yield from [command] if action.target in plan.views else (command._replace(dma=x) for x in action.descriptors)
        return
    for op in action.ops:
        image = planner.placed.channels_last_ops.get(op)
        logical, operands = image or op, planner.operands.of(op)
        name, attributes = device.vendor_name(logical), device.attributes(logical)
        inputs, outputs = action.tensors(op, operands.read), action.tensors(op, op.outputs)
        if op in plan.views:
            yield Command(name, inputs, outputs, attributes, None, op.origin.node)
            continue
        stored = [*zip(logical.inputs, operands.stored, strict=True), *zip(logical.outputs, op.outputs, strict=True)]
        stored += [(x, x) for x in operands.tables.values()]
        buffers = {x: action.tensors(op, [own])[0] for x, own in stored if x and own}
        means, context = meaning_of(op, operands, image, device), Context(logical, operands.tables, buffers)
        is_fused = op is not action.ops[0]
        yield Command(name, inputs, outputs, attributes, means, op.origin.node, is_fused=is_fused, context=context)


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
