"""Finds the floats whose last bit counts, like the quotient in `floor(i * 7 / 14)`."""

from ..graph import Graph, Op, Tensor
from ..language import OpTable

_BY_ELEMENT = frozenset({"unary", "broadcasts", "moves_data"})


def needed_exactly(graph: Graph, table: OpTable) -> set[Tensor | None]:
    """What reaches an op that `jumps` element by element, unless weights have blurred it already."""

    def jumps(op: Op) -> bool:
        if "jumps" not in table[op.kind].traits:
            return any(jumps(inner) for part in op.subgraphs for inner in part.ops)
        return not ("dtype" in table[op.kind].entry and all(x.dtype[0] == "f" for x in op.outputs))  # to another float

    blurred: set[Tensor | None] = set()
    for op in graph.ops:
        if "weighted" in table[op.kind].traits or not blurred.isdisjoint(op.inputs):
            blurred.update(x for x in op.outputs if x.dtype[0] == "f" and "jumps" not in table[op.kind].traits)
    exact: set[Tensor | None] = set()
    for op in reversed(graph.ops):
        if jumps(op) or (not exact.isdisjoint(op.outputs) and not _BY_ELEMENT.isdisjoint(table[op.kind].traits)):
            exact.update(x for x in op.inputs if x and x.dtype[0] == "f" and x not in blurred)
    return exact
