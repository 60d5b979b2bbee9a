"""Works out the arena in which LiteRT keeps a model's tensors, as its own planner does."""

from bisect import insort

from ...ir import Graph, Tensor
from ...language import OpTable
from .arena import Lifetimes, lifetimes

_ALIGNMENT = 64


def litert_arena(model: Graph, table: OpTable) -> int:
    """Each subgraph has an arena of its own."""
    return sum(_best_fit(_buffers(graph, table)) for graph in model.walk())


def _buffers(graph: Graph, table: OpTable) -> Lifetimes:
    """The tensors with bytes of their own, in the order in which they are placed: the inputs, and then by size."""
    ports, uses = [*graph.inputs, *graph.outputs], graph.count_uses()
    lives = dict(lifetimes([(op.inputs, op.outputs) for op in graph.ops], graph.inputs, ports))
    owners: dict[Tensor, Tensor] = {}
    for op in graph.ops:
        traits, result = table[op.kind].traits, op.outputs[0]
        if "unpacks" in traits and op.first_input.is_constant:  # done once, and kept elsewhere
            del lives[result]
            continue
        lone = [x for x in op.inputs if uses[x] == 1] if "overwrites" in traits else []
        for x in op.inputs[:1] if "aliases" in traits else lone:
            owner = x and owners.get(x, x)
            if owner and owner in lives and owner.nbytes == result.nbytes and not {owner, result} & set(ports):
                owners[result], lives[owner] = owner, (lives[owner][0], max(lives[owner][1], lives.pop(result)[1]))
                break
    return {x: lives[x] for x in sorted(lives, key=lambda x: (False, 0) if x in graph.inputs else (True, -x.nbytes))}


def _best_fit(lives: Lifetimes) -> int:
    """Puts each tensor into the smallest gap that holds it, or else on top. Returns the size of it all."""
    placed: list[tuple[int, int, int, int]] = []  # the first byte, the end, and the first and the last step
    for x, (first, last) in lives.items():
        size, top, gaps = x.nbytes, 0, []
        for start, end, born, dies in placed:
            if born <= last and first <= dies:
                if start - top >= size:
                    gaps.append((start - top, top))
                top = max(top, end + -end % _ALIGNMENT)
        offset = min(gaps)[1] if gaps else top
        insort(placed, (offset, offset + size, first, last))
    return max((end for _, end, _, _ in placed), default=0)
