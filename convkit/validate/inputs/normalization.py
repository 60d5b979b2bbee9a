"""Finds the values that a model expects in a float input, from the constants that it shifts and scales them by."""

from typing import NamedTuple

import numpy as np

from ...errors import ExecutionError
from ...execute import run_op
from ...ir import Array, Graph, Op, Tensor
from ...language import OpTable

_MOST_OPS = 32
_AFFINE = frozenset({"broadcasts", "fuses_activation"})


class _Step(NamedTuple):
    op: Op  # a copy, since rewrites change the graph while samples are made
    x: Tensor
    results: list[Tensor]
    moves: bool


class Normalization:
    def __init__(self, graph: Graph, start: Tensor, table: OpTable) -> None:
        self.start, self.steps, reached = start, list[_Step](), {start}
        self.feeds_layer = False  # whether a layer with weights reads what the steps give
        for op in graph.ops:
            if reached.isdisjoint(op.inputs) or len(self.steps) == _MOST_OPS:
                continue
            variables = [x for x in op.inputs if x and not x.is_constant]
            traits = table[op.kind].traits
            self.feeds_layer |= "weighted" in traits
            is_cast = "unary" in traits and table[op.kind].sets_result_type and op.outputs[0].dtype == "f32"
            moves = is_cast or ("moves_data" in traits and "repeats" not in traits)
            if len(variables) == 1 and (moves or traits >= _AFFINE):
                step = _Step(Op(op.kind, list(op.inputs), [], op.options), variables[0], list(op.outputs), moves)
                self.steps += [step._replace(op=Op("", [], [], {}))] if is_cast else [step]
                reached.update(op.outputs)

    def __bool__(self) -> bool:
        return not all(step.moves for step in self.steps)

    def undone(self, normalized: Array) -> Array:
        """The input that the model's first ops turn into these values."""
        values = normalized.astype(np.float64).ravel()
        feed, places = values.copy(), np.arange(values.size, dtype=np.float64).reshape(normalized.shape)
        # Each element's place in the input, and what has become of a 0, a 1 and a 2 there.
        traces = {self.start: [places, *(np.full(places.shape, float(n)) for n in range(3))]}
        for op, x, results, moves in (step for step in self.steps if step.x in traces):
            try:
                runs = [_applied(op, x, array) for array in traces[x][not moves :]]
            except ExecutionError:
                continue
            if moves:
                traces |= zip(results, map(list, zip(*runs, strict=True)), strict=True)
                continue
            place, (zero,), (one,), (two,) = traces[x][0], *runs
            with np.errstate(all="ignore"):
                slope = one - zero
                is_affine = place.shape == zero.shape and np.allclose(two - one, slope, 1e-3, 0) and slope.all()
            if is_affine and op.inputs.count(x) == 1 and np.isfinite(slope).all() and (place == np.rint(place)).all():
                traces[results[0]] = [place, zero, one, two]
                indices = place.astype(np.int64) % max(values.size, 1)
                feed[indices] = (values[indices] - zero) / slope
        return feed.reshape(normalized.shape)


def _applied(op: Op, x: Tensor, array: Array) -> list[Array]:
    if not op.kind:
        return [array]
    operands = [None if y is None else array if y is x else y.data for y in op.inputs]
    return run_op(op, [y.astype(np.float64) if y is not None and y.dtype == np.float32 else y for y in operands])
