"""Gives the random ops of two forms of one model the same numbers, so that their results can be compared."""

import numpy as np

from ..ir import Array, Graph, Op
from ..language import OpTable
from .run import Watch, run_op


class Draws:
    """Seeds each random op by its place among the graph's random ops, whose order the passes keep."""

    def __init__(self, graph: Graph, table: OpTable) -> None:
        random = (op for op in graph.all_ops() if op.kind in table and "draws" in table[op.kind].traits)
        self.places = {op: place for place, op in enumerate(random, 1)}

    def of(self, op: Op, results: list[Array], seed: int) -> list[Array]:
        """The results of `op` for this seed. Those of an op that is not random stay as they are."""
        if op not in self.places:
            return results
        seeded = Op(op.kind, op.inputs, [], {"seed": seed, "seed2": self.places[op]})
        return run_op(seeded, [np.array(results[0].shape, np.int32)])

    def watch(self, seed: int) -> Watch | None:
        return (lambda op, results: self.of(op, results, seed)) if self.places else None
