"""Plans the arena of TFLite Micro ahead of time, and bounds how large that arena must be."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ...builder import Workspace
from ...ir import Graph, Op, Tensor
from ..device import Device
from .arena import Lifetimes, MemoryPlan, first_fit, lifetimes, plan_memory
from .ordering import by_peak_memory

_ALIGNMENT = 16
# What the interpreter keeps beside the tensors, and needs while it prepares. These hold for 64-bit pointers.
_FIXED_BYTES, _TENSOR_BYTES, _OP_BYTES, _PORT_BYTES = 2048, 32, 320, 128
_PLANNING_BYTES, _PREPARING_BYTES = 96, 16  # for each buffer, and for each scale of the op with the most
KEPT_FOR_AN_OP = _OP_BYTES + 2 * _TENSOR_BYTES  # with its result, and a constant


class ArenaPlan(NamedTuple):
    offsets: dict[Tensor, int]
    size: int  # of all that the interpreter needs
    peak: int  # of the tensors that are live at once


class _Step(NamedTuple):
    op: Op | None  # None where values are only copied
    reads: Sequence[Tensor | None]
    writes: Sequence[Tensor]


def plan_arena(graph: Graph, workspace: Workspace) -> ArenaPlan | None:
    """Orders a finalized graph's ops for little memory, and plans for that order. None if the target refuses an op."""
    device = Device(workspace)
    if any(map(device.refusal, graph.ops)):
        return None
    scratch = {op: [Tensor("u8", (size,)) for size in device.trait(op, "scratch") or ()] for op in graph.all_ops()}
    tensors = {x for op in scratch for x in (*op.inputs, *op.outputs, *scratch[op]) if x}
    tensors |= {x for part in graph.walk() for x in (*part.inputs, *part.outputs)}
    in_place = {op for op in scratch if is_in_place(op, device)}
    trials = [
        {part: part.ops for part in graph.walk()},
        {part: by_peak_memory(part, in_place) for part in graph.walk()},
    ]
    plans = [(order, _planned(graph, list(_steps(graph, order)), scratch, device)) for order in trials]
    order, plan = min(plans, key=lambda pair: pair[1].size)
    for part, ops in order.items():
        part.ops = ops
    scales = max((x.quantization.scale.size for x in tensors if x.quantization), default=0)
    passing = _PLANNING_BYTES * len(tensors) + _PREPARING_BYTES * scales
    kept = _TENSOR_BYTES * len(tensors) + sum(_OP_BYTES + (device.trait(op, "keeps") or 0) for op in scratch)
    kept += _FIXED_BYTES + _PORT_BYTES * (len(graph.inputs) + len(graph.outputs))
    return ArenaPlan(plan.offsets, _aligned(max(plan.size, passing) + kept), plan.peak)


def is_in_place(op: Op, device: Device) -> bool:
    return bool(device.trait(op, "overwrites") or device.trait(op, "aliases"))


def _steps(graph: Graph, order: Mapping[Graph, list[Op]]) -> Iterator[_Step]:
    """The steps of a run. The runtime copies into and out of a subgraph, and meanwhile holds the op's tensors."""
    for op in order[graph]:
        yield _Step(op, op.inputs, op.outputs)
        for part in op.subgraphs:
            yield _Step(None, [], part.inputs)
            *steps, last = [*_steps(part, order)] or [_Step(None, [], [])]
            yield from (*steps, last._replace(reads=[*last.reads, *part.outputs]))
        if op.subgraphs:
            yield _Step(None, op.inputs, op.outputs)


def _planned(graph: Graph, steps: list[_Step], scratch: dict[Op, list[Tensor]], device: Device) -> MemoryPlan:
    """Plans the offsets, with room for the scratch buffers that the runtime puts into the gaps."""
    lives = lifetimes([(step.reads, step.writes) for step in steps], graph.inputs, graph.outputs)
    ops = [(i, step.op) for i, step in enumerate(steps) if step.op]
    own = {x: (step, step) for step, op in ops for x in scratch[op]}
    # As the runtime would plan: largest first, and among equals the one that it lists last.
    order = sorted([*lives, *own], key=lambda x: _aligned(x.nbytes))[::-1]
    usual = first_fit({x: own.get(x) or lives[x] for x in order}, _ALIGNMENT)

    owners, joint = _shared_buffers(graph, ops, lives, device)
    rooms = {Tensor("u8", (sum(_aligned(x.nbytes) for x in scratch[op]),)): (i, i) for i, op in ops}
    plan = plan_memory({**joint, **{x: life for x, life in rooms.items() if x.nbytes}}, lambda x: _ALIGNMENT)
    plan = plan._replace(offsets={x: plan.offsets[owner] for x, owner in owners.items()})
    return min(usual, plan, key=lambda trial: _aligned(trial.size))


def _shared_buffers(
    graph: Graph, ops: list[tuple[int, Op]], lives: Lifetimes, device: Device
) -> tuple[dict[Tensor, Tensor], Lifetimes]:
    """Maps each tensor to the first one that uses its buffer, and gives the lifetime of each buffer."""
    owners, joint = {x: x for x in lives}, dict(lives)
    kept = [x for part in graph.walk() for x in part.outputs]
    for step, op in ops:
        result, aliases = op.outputs[0], device.trait(op, "aliases")
        if not aliases and not device.trait(op, "overwrites"):
            continue
        for x in op.inputs[:1] if aliases else op.inputs:
            if not x or x.is_constant or (x.dtype, x.count) != (result.dtype, result.count):
                continue
            owner = owners[x]
            if aliases or (joint[owner][1] == step and not any(owners.get(y) is owner for y in kept)):
                owners[result], joint[owner] = owner, (joint[owner][0], max(joint[owner][1], joint.pop(result)[1]))
                break
    return owners, joint


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
