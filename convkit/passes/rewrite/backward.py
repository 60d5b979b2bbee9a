"""Applies rewrites from the outputs back, for those that move an op toward the inputs."""

from collections import defaultdict

from ...builder.workspace import Workspace
from ...ir import Graph, Op, Tensor
from ...language.specs.stages import Stage
from .rewriter import Rewriter


def rewrite_backward(graph: Graph, workspace: Workspace, stage: Stage) -> bool:
    """Applies a stage's rewrites in one walk from the outputs. Returns whether any fitted."""
    walk = _Walk(graph, workspace, stage)
    walk.run()
    return walk.has_changed


class _Walk(Rewriter):
    """An op is tried when the walk reaches what makes its first operand, whose other readers are settled by then.

    So an op passes a fork as soon as it has come along both of its arms, and any number of forks take one walk.
    """

    def __init__(self, graph: Graph, workspace: Workspace, stage: Stage) -> None:
        super().__init__(graph, workspace, stage)
        self._places: dict[Op, int] = {}  # a new op follows the old op that has the same place
        self._due: defaultdict[int, list[Op]] = defaultdict(list)

    def run(self) -> None:
        for place, op in enumerate(self.graph.ops):
            self._enter(op, place)
        for place in reversed(range(len(self.graph.ops))):
            while self._due.get(place):
                self._try(self._due[place].pop())
        if self.has_changed:
            for op in self._places:
                op.inputs = [self._current(x) for x in op.inputs]
            self.graph.ops = sorted(self._places, key=self._places.__getitem__)
            self.graph.outputs = [self._current(x) for x in self.graph.outputs]
            self.graph.prune()

    def _place_of(self, tensor: Tensor | None) -> int:
        return self._places.get(tensor.producer, -1) if tensor and tensor.producer else -1

    def _enter(self, op: Op, place: int) -> None:
        self._places[op] = place
        if op.kind in self.index and op.inputs and op.outputs:
            self._due[self._place_of(op.inputs[0])].append(op)

    def _try(self, op: Op) -> None:
        self.workspace.begin(op.origin)
        op.inputs = [self._current(x) for x in op.inputs]
        results = self.replacement(op)
        for new_op in self._commit(op, results):
            self._enter(new_op, max(map(self._place_of, new_op.inputs), default=-1))
