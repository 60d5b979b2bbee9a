"""Plans a placed graph: the order of its commands, the copies between them, and the address of every tensor."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from ...builder import Workspace
from ...ir import Op, Tensor
from ...npu.device import Device
from ...npu.dma.residency import Residency
from ...npu.dma.staging import Launch, Staging, Transfer
from ...npu.dma.steps import Schedule
from ...npu.memory.arena import Block, MemoryPlan, Step, lifetimes, plan_memory
from ...npu.memory.views import find_views
from ...npu.partition import Part, fused_groups, partition
from ...npu.placement import PlacedGraph
from .operands import OperandStore
from .sequence import ARENA, Copy

_MOST_LOWERED_LIMITS = 4


class Plan(NamedTuple):
    actions: list[list[Launch | Transfer]]  # of each partition; none for one on the CPU
    views: set[Op | Tensor]  # the ops that need not run, and the targets of the transfers that need not
    memories: dict[str, MemoryPlan]


class Planner:
    def __init__(self, placed: PlacedGraph, workspace: Workspace) -> None:
        self.placed, self.device = placed, Device(workspace)
        graph, self.target = placed.graph, self.device.target
        self.operands = OperandStore(self.device, placed.channels_last_ops)
        self.variables = [graph.named_inputs[name] for name in workspace.state]
        parts, uses = partition(graph, placed.on_cpu), graph.count_uses()
        self.groups = [
            fused_groups(ops, uses, lambda op: self._trait(op, "fused")) if own else [] for own, ops in parts
        ]
        self.parts = [Part(True, [*chain(*own)]) if own else part for part, own in zip(parts, self.groups, strict=True)]
        self.boundaries = _boundaries(self.parts, graph.outputs)
        self.copies = _copies(self.parts, self.boundaries, graph.outputs, self.variables)

    def alignment(self, memory: str) -> int:
        return self.target.memory(memory).alignment or self.target.alignment

    def plan(self) -> Plan:
        """A local memory comes out too large only if nothing that could leave it stays in it."""
        if not self.target.dma:
            ops = [op for groups in self.groups for group in groups for op in group]
            actions: list[list[Launch | Transfer]] = [[Launch(group, {}) for group in own] for own in self.groups]
            views, blocks = find_views(
                ops, self.device.table, self._alignments(actions, {}).__getitem__, self.variables
            )
            return Plan(actions, {*views}, self._memories(actions, {}, blocks))
        schedules = [
            Schedule(groups, given, made if groups else (), self.device, self.operands.constants)
            for groups, (given, made) in zip(self.groups, self.boundaries, strict=True)
        ]
        capacities = self.target.local_memories
        residencies = [{name: Residency(own, name) for name in capacities} for own in schedules]
        attempts = {name: _Attempts(size, [own[name] for own in residencies]) for name, size in capacities.items()}
        while True:
            limits = {name: own.limit for name, own in attempts.items()}
            plan = self._staged(schedules, residencies, limits)
            if not [name for name, own in attempts.items() if own.goes_on(plan.memories[name].size)]:
                return plan

    def _staged(
        self, schedules: list[Schedule], residencies: list[dict[str, Residency]], limits: Mapping[str, int]
    ) -> Plan:
        stagings = [
            Staging(schedule, {x: last for name in own for x, last in own[name].staying(limits[name]).items()})
            for schedule, own in zip(schedules, residencies, strict=True)
        ]
        actions = [staging.actions for staging in stagings]
        memory_of = {x: name for staging in stagings for x, name in staging.memory_of.items()}
        block_of: dict[Tensor, Block] = {}
        views = set[Op | Tensor]()
        for source, target in self._views(actions, memory_of):
            block_of[target] = block_of.setdefault(source, {source: 0})
            block_of[target][target] = 0
            views.add(target)
        blocks = list({id(block): block for block in block_of.values()}.values())
        return Plan(actions, views, self._memories(actions, memory_of, blocks))

    def _views(
        self, actions: list[list[Launch | Transfer]], memory_of: Mapping[Tensor, str]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """The source and the target of each transfer that would only repeat bytes in the same memory."""
        for source, target, *_ in (own for own in chain(*actions) if isinstance(own, Transfer) and own.keeps_bytes):
            is_movable = not source.is_constant and source not in self.variables
            if is_movable and memory_of.get(source) == memory_of.get(target):
                yield source, target

    def _memories(
        self, actions: list[list[Launch | Transfer]], memory_of: Mapping[Tensor, str], blocks: Sequence[Block]
    ) -> dict[str, MemoryPlan]:
        steps: list[Step] = []
        for own, crossing in zip([*actions, []], self.copies, strict=True):
            steps += [([], [copy.tensor for copy in crossing]), *map(_touched, own)]
        lives, wanted = lifetimes(steps, self.variables, self.variables), self._alignments(actions, memory_of)
        return {
            name: plan_memory(
                {x: life for x, life in lives.items() if memory_of.get(x, ARENA) == name},
                lambda x: wanted.get(x, self.alignment(ARENA)),
                [block for block in blocks if memory_of.get(next(iter(block)), ARENA) == name],
            )
            for name in (ARENA, *self.target.local_memories)
        }

    def _alignments(
        self, actions: list[list[Launch | Transfer]], memory_of: Mapping[Tensor, str]
    ) -> dict[Tensor | None, int]:
        wanted: dict[Tensor | None, int] = {}
        for action in chain(*actions):
            for x in filter(None, chain(*_touched(action))):
                wanted.setdefault(x, self.alignment(memory_of.get(x, ARENA)))
        for launch in (action for action in chain(*actions) if isinstance(action, Launch)):
            for op in launch.ops:
                own = self._trait(op, "alignment") or 1
                wanted |= {x: math.lcm(wanted[x], own) for x in launch.tensors(op, _tensors_of(op))}
        return wanted

    def _trait(self, op: Op, name: str) -> int | None:
        value: int | None = self.device.trait(self.placed.channels_last_ops.get(op, op), name)
        return value


class _Attempts:
    """The limits on the live bytes of a local memory. Its plan has gaps, and so may be larger than the limit.

    The last two do not depend on the capacity. So if the smaller of their plans is made the capacity, it is met.
    """

    def __init__(self, capacity: int, residencies: Sequence[Residency]) -> None:
        self.capacity, self.least = capacity, max((int(own.needed_bytes.max()) for own in residencies), default=0)
        self.limit, self._lowered, self._size_at_least = max(capacity, self.least), 0, 0

    def goes_on(self, size: int) -> bool:
        """Takes the size of the plan with the present limit, and returns whether there is another limit to try."""
        if size <= self.capacity:
            return False
        if self.limit > self.least:
            self._lowered += 1
            lower = self.limit - (size - self.capacity) * self._lowered
            self.limit = max(lower if self._lowered <= _MOST_LOWERED_LIMITS else 0, self.least)
            return True
        if self.limit and not self._size_at_least:
            self.limit, self._size_at_least = 0, size
            return True
        if self.limit == 0 and self._size_at_least < size:
            self.limit = self.least
            return True
        return False


def _tensors_of(op: Op) -> list[Tensor]:
    return [x for x in (*op.inputs, *op.outputs) if x]


def _touched(action: Launch | Transfer) -> Step:
    if isinstance(action, Transfer):
        return [action.source], [action.target]
    own = [x for op in action.ops for x in action.tensors(op, _tensors_of(op))]
    return own, action.buffers.values()  # which has its packed weights and its tables too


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
