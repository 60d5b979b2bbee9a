"""Tiles a graph until what its target plans for it fits: the device's local memories, or else the arena."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from ..compilation import Compilation
from ..errors import UnsupportedError, UsageError
from ..ir import Graph
from ..language.specs.hardware import ARENA
from ..npu.device import Device
from ..npu.dma.layouts import choose_layouts
from ..npu.memory.litert import litert_arena
from ..npu.memory.micro import KEPT_FOR_AN_OP, is_in_place
from ..npu.tiling.checking import check_tiles
from ..npu.tiling.choice import Chain, Plan, plans, within
from ..npu.tiling.estimates import Memory, estimate
from ..npu.tiling.halos import Halos
from ..npu.tiling.local_memory import LocalPlan, LocalSearch
from ..npu.tiling.rewriting import tile_graph
from ..npu.tiling.summary import TiledChain, Tiling
from ..passes.layout import as_stored
from ..quantize import as_fed

_CHECKED_SAMPLES = 2


def tile(compilation: Compilation, plan_memory: Callable[[Compilation], None]) -> None:
    """`plan_memory` runs the passes that lie between tiling and writing."""
    compilation.progress("tiling")
    graph, target = compilation.graph, compilation.options.target
    if compilation.options.max_arena:
        _require_fixed_sizes(graph)
    trials = _Trials(compilation, plan_memory)
    chains, memory, size = _for_local_memories(trials) if target.local_memories else _for_arena(trials)
    if chains:
        _apply(compilation, chains)
    halos = trials.halos
    before, after = (_multiplications(each, halos) for each in (graph, compilation.graph))
    summaries = [_summary(chain, halos) for chain in chains]
    compilation.tiling = Tiling(summaries, size, trials.untiled[memory], after, before, memory)


class _Trials:
    """Gives tiled graphs to the target's own planner."""

    def __init__(self, compilation: Compilation, plan_memory: Callable[[Compilation], None]) -> None:
        self.compilation, self.plan_memory = compilation, plan_memory
        self.refusals: list[str] = []
        self.halos = Halos(compilation.graph, compilation.workspace)
        self._as_it_is = self._planned(compilation.graph.copy()[0])
        self.untiled = _sizes(self._as_it_is)

    def sizes(self, chains: Sequence[Chain]) -> Mapping[str, int] | None:
        """None if the target cannot run those tiles."""
        compilation, untiled = self.compilation, self._as_it_is.placed
        try:
            trial = self._planned(tile_graph(compilation.graph, chains, compilation.workspace).graph)
            if trial.placed and untiled and len(trial.placed.on_cpu) > len(untiled.on_cpu):
                reasons = trial.placed.summary.reasons()
                raise UnsupportedError("\n  ".join(["tiles would leave more ops to the CPU:", *reasons]))
            return _sizes(trial)
        except UnsupportedError as error:
            self.refusals.append(str(error))
            return None

    @property
    def obstacle(self) -> str:
        return self.refusals[0] if self.refusals else self.halos.obstacle or "tiles do not make it smaller"

    def _planned(self, graph: Graph) -> Compilation:
        workspace = replace(self.compilation.workspace, journal=None, notes={})
        copy = replace(self.compilation, graph=graph, workspace=workspace)
        self.plan_memory(copy)
        return copy


def _for_arena(trials: _Trials) -> tuple[Sequence[Chain], str, int]:
    compilation, halos = trials.compilation, trials.halos
    asked, capacity = compilation.options.max_arena, compilation.options.target.memory(ARENA).size
    budget = min(filter(None, (asked, capacity)))

    def measure(plan: Plan) -> int | None:
        return sizes[ARENA] if (sizes := trials.sizes(plan.chains)) else None

    plan = Plan((), trials.untiled[ARENA])
    if plan.size > budget and halos.ops and _has_fixed_sizes(compilation.graph):
        found = within(budget, plans(estimate(compilation.graph, halos, _memory(compilation))), measure)
        plan = found if found and found.size < plan.size else plan
    if plan.size > budget:
        least = f"--max-arena {plan.size}" if budget == asked else f"{plan.size} bytes"
        fault = f"the model does not fit an arena of {budget} bytes; it needs at least {least}"
        raise UnsupportedError(f"{fault}\n{_why(plan.chains, plan.fullest, ARENA, trials)}")
    return plan.chains, ARENA, plan.size


def _for_local_memories(trials: _Trials) -> tuple[Sequence[Chain], str, int]:
    compilation = trials.compilation
    target, capacities = compilation.options.target, compilation.options.target.local_memories
    plan = LocalPlan((), trials.untiled, {})
    if any(plan.sizes[name] > size for name, size in capacities.items()) and _has_fixed_sizes(compilation.graph):
        plan = _local_search(compilation).best(trials.sizes) or plan
    for name in (name for name, size in capacities.items() if plan.sizes[name] > size):
        fault = f"the model does not fit the {capacities[name]} bytes of {name} that {target.name} has"
        fullest = plan.fullest.get(name, 0)
        if name != target.activation_memory and plan.chains:
            fullest = _with_most_weights(plan.chains, fullest, trials.halos)
        why = _why(plan.chains, fullest, name, trials)
        raise UnsupportedError(f"{fault}; it needs at least {plan.sizes[name]}\n{why}")
    if plan.sizes[ARENA] > (asked := compilation.options.max_arena or math.inf):
        fault = f"the model does not fit an arena of {asked} bytes"
        raise UnsupportedError(f"{fault}; in the tiles for {target.name}, it needs --max-arena {plan.sizes[ARENA]}")
    memory = target.activation_memory if target.activation_memory in capacities else target.weight_memory
    return plan.chains, memory, plan.sizes[memory]


def _with_most_weights(chains: Sequence[Chain], last: int, halos: Halos) -> int:
    """Of the chain that ends at an op, the op that reads the most constant bytes."""
    ops = range(next((chain.first for chain in chains if chain.last == last), last), last + 1)
    return max(ops, key=lambda i: sum(x.nbytes for x in halos.ops[i].inputs if x and x.is_constant))


def _local_search(compilation: Compilation) -> LocalSearch:
    device, graph = Device(compilation.workspace), compilation.graph.copy()[0]
    target, on_device = device.target, [op for op in graph.ops if not device.refusal(op)]
    for (_, x), layout in choose_layouts(on_device, (), device).items():  # so that whole blocks are counted
        x.layout = max(x.layout, layout, key=lambda own: replace(x, layout=own).nbytes)
    memory = Memory(
        is_outside=lambda op: device.is_copy(op) or bool(device.refusal(op)),
        is_local=True,
        holds_weights=target.weight_memory == target.activation_memory,
    )
    estimates = estimate(graph, Halos(graph, compilation.workspace), memory)
    needs = {
        name: estimates.tile_peak if name == target.activation_memory else estimates.weight_peak
        for name in target.local_memories
    }
    return LocalSearch(estimates, needs, target.local_memories)


def _apply(compilation: Compilation, chains: Sequence[Chain]) -> None:
    graph, workspace = compilation.graph, compilation.workspace
    tiled = tile_graph(graph, chains, workspace)
    for sample in compilation.samples()[:_CHECKED_SAMPLES]:
        check_tiles(graph, tiled, as_fed(graph, as_stored(graph, sample.feeds, compilation.channels_last)), workspace)
    compilation.graph = tiled.graph
    if workspace.journal:
        workspace.journal.graph = tiled.graph


def _require_fixed_sizes(graph: Graph) -> None:
    for name, x in graph.named_inputs.items():
        if x.has_open_size:
            raise UsageError(f"--max-arena needs fixed sizes, and the input `{name}` is {x}: pass --dim or --shape")
    for op in graph.all_ops():
        if any(x.has_open_size for x in op.outputs):
            fault = f"the output size of {op.kind} is known only at run time"
            raise UnsupportedError(f"--max-arena needs fixed sizes, and {fault}{op.origin.place}")


def _has_fixed_sizes(graph: Graph) -> bool:
    return not any(x.has_open_size for x in (*graph.inputs, *(x for op in graph.ops for x in op.outputs)))


def _multiplications(graph: Graph, halos: Halos) -> int:
    return sum(halos.multiplications(op) for op in graph.all_ops() if not any(x.has_open_size for x in op.outputs))


def _memory(compilation: Compilation) -> Memory:
    device = Device(compilation.workspace)
    if "commands" in device.target.writes:
        return Memory(lambda op: "aliases" in device.table[op.kind].traits, lambda op: bool(device.refusal(op)))
    if device.target.plans_memory:
        return Memory(
            lambda op: is_in_place(op, device),
            op_bytes=KEPT_FOR_AN_OP,
            channel_bytes=lambda op: device.trait(op, "keeps") or 0,
        )
    return Memory(lambda op: bool(device.table[op.kind].traits & {"aliases", "overwrites"}), keeps_inputs=True)


def _sizes(planned: Compilation) -> Mapping[str, int]:
    for backend in planned.backends:
        if sizes := backend.memory_sizes(planned):
            return sizes
    return {
        ARENA: planned.arena.size if planned.arena else litert_arena(planned.finalized, planned.workspace.rules.ops)
    }


def _summary(chain: Chain, halos: Halos) -> TiledChain:
    ops = halos.ops[chain.first : chain.last + 1]
    nodes = dict.fromkeys(node for op in ops for node in (op.origin.layer, op.origin.node) if node)
    return TiledChain(list(nodes), len(ops), tuple(map(int, ops[-1].outputs[0].shape)), chain.grid)


def _why(chains: Sequence[Chain], fullest: int, memory: str, trials: _Trials) -> str:
    """What keeps the smallest plan from being smaller."""
    if not chains:
        return trials.obstacle
    tiles, op = sum(math.prod(chain.grid) for chain in chains), trials.halos.ops[fullest]
    where = f"memory use peaks at the {op.kind} of {op.origin.node or 'the boundary'}, which gives {op.outputs[0]}"
    return f"that takes {tiles} tiles, and {where}; without tiles it needs {trials.untiled[memory]} bytes"
