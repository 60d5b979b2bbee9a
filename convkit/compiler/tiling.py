"""`--max-arena`: tiles a graph until the arena that its target plans for it is small enough."""

import math
from collections.abc import Callable
from dataclasses import replace

from ..compilation import Compilation
from ..errors import UnsupportedError, UsageError
from ..ir import Graph
from ..npu.device import Device
from ..npu.memory.litert import litert_arena
from ..npu.memory.micro import KEPT_FOR_AN_OP, is_in_place
from ..npu.tiling.checking import check_tiles
from ..npu.tiling.choice import Chain, Plan, plans, within
from ..npu.tiling.estimates import Memory, estimate
from ..npu.tiling.halos import Halos
from ..npu.tiling.rewriting import tile_graph
from ..npu.tiling.summary import TiledChain, Tiling
from ..passes.layout import as_stored
from ..quantize import as_fed

_CHECKED_SAMPLES = 2


def tile_for_arena(compilation: Compilation, plan_memory: Callable[[Compilation], None]) -> None:
    """`plan_memory` runs the passes that lie between tiling and writing."""
    compilation.progress("tiling")
    graph, workspace, budget = compilation.graph, compilation.workspace, compilation.options.max_arena
    assert budget is not None
    _require_fixed_sizes(graph)
    halos, refusals = Halos(graph, workspace), list[str]()

    def planned(trial: Graph) -> Compilation:
        copy = replace(compilation, graph=trial, workspace=replace(workspace, journal=None, notes={}))
        plan_memory(copy)
        return copy

    def measure(plan: Plan) -> int | None:
        try:
            trial = planned(tile_graph(graph, plan.chains, workspace).graph)
        except UnsupportedError as error:
            refusals.append(str(error))
            return None
        if trial.placed and untiled.placed and len(trial.placed.on_cpu) > len(untiled.placed.on_cpu):
            refusals.append("\n  ".join(["tiles would leave more ops to the CPU:", *trial.placed.summary.reasons()]))
            return None
        return _arena(trial)

    untiled = planned(graph.copy()[0])
    plan = as_it_is = Plan((), _arena(untiled))
    if plan.size > budget and halos.ops:
        found = within(budget, plans(estimate(graph, halos, _memory(compilation))), measure)
        plan = found if found and found.size < plan.size else plan
    if plan.size > budget:
        raise UnsupportedError(_too_small(budget, plan, as_it_is, halos, refusals))
    if plan.chains:
        _apply(compilation, plan)
    before, after = (sum(map(halos.multiplications, each.all_ops())) for each in (graph, compilation.graph))
    chains = [_summary(chain, halos) for chain in plan.chains]
    compilation.tiling = Tiling(chains, plan.size, as_it_is.size, after, before)


def _apply(compilation: Compilation, plan: Plan) -> None:
    graph, workspace = compilation.graph, compilation.workspace
    tiled = tile_graph(graph, plan.chains, workspace)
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
            fault = f"only the run can tell the size of what {op.kind} gives"
            raise UnsupportedError(f"--max-arena needs fixed sizes, and {fault}{op.origin.place}")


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


def _arena(planned: Compilation) -> int:
    for backend in planned.backends:
        if (size := backend.arena_size(planned)) is not None:
            return size
    return planned.arena.size if planned.arena else litert_arena(planned.finalized, planned.workspace.rules.ops)


def _summary(chain: Chain, halos: Halos) -> TiledChain:
    ops = halos.ops[chain.first : chain.last + 1]
    nodes = dict.fromkeys(node for op in ops for node in (op.origin.layer, op.origin.node) if node)
    return TiledChain(list(nodes), len(ops), tuple(map(int, ops[-1].outputs[0].shape)), chain.grid)


def _too_small(budget: int, smallest: Plan, untiled: Plan, halos: Halos, refusals: list[str]) -> str:
    fault = f"the model does not fit an arena of {budget} bytes; the least that it fits is --max-arena {smallest.size}"
    if not smallest.chains:
        return f"{fault}\n{refusals[0] if refusals else halos.obstacle or 'tiles do not make it smaller'}"
    tiles, op = sum(math.prod(chain.grid) for chain in smallest.chains), halos.ops[smallest.fullest]
    fullest = f"is fullest around the {op.kind} of {op.origin.node or 'the boundary'}, which gives {op.outputs[0]}"
    return f"{fault}\nthat takes {tiles} tiles, and {fullest}; without tiles it needs {untiled.size} bytes"
