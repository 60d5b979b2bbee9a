"""Compares a tiled graph with the untiled one."""

import numpy as np

from ...builder import Workspace
from ...errors import ValidationError
from ...execute import Draws, execute
from ...ir import Array, Graph, Op, Tensor
from ...passes.legalize import decompositions_as_kernels
from ...validate.compare import ONE_STEP, compare
from .rewriting import TiledGraph, slices


def check_tiles(untiled: Graph, tiled: TiledGraph, inputs: list[Array], workspace: Workspace) -> None:
    """Holds each tile of each op to its part of the untiled result: integers exactly, and floats within rounding.

    numpy orders a float sum by the shape of its operands. So each tile goes on with the untiled values, or a last bit
    might become a whole step in a later op that rounds.
    """
    wanted = {piece.whole for piece in tiled.pieces.values()}
    values: dict[Tensor, Array] = {}
    first_draws, second_draws = (Draws(graph, workspace.rules.ops) for graph in (untiled, tiled.graph))

    def record(op: Op, results: list[Array]) -> list[Array]:
        results = first_draws.of(op, results, 0)
        values.update({x: array for x, array in zip(op.outputs, results, strict=True) if x in wanted})
        return results

    def checked(op: Op, x: Tensor, array: Array) -> Array:
        whole, box, valid = tiled.pieces[x]
        got, want = array[slices(valid, box)], values[whole][slices(valid)]
        if np.array_equal(got, want):
            return array
        # A tile may hold only values that nearly cancel, and the rest of the tensor tells how large their terms are.
        largest = float(np.abs(np.nan_to_num(values[whole], posinf=0, neginf=0)).max())
        difference = compare(got, want, ONE_STEP, noise=ONE_STEP.of_tensor * largest)
        if difference.share_outside:
            fault = f"a tile of {op.kind} differs from the untiled result, so check that op's `tiling`"
            raise ValidationError(f"{fault}: {difference}{op.origin.place}")
        return values[whole][slices(box)]

    def hold(op: Op, results: list[Array]) -> list[Array]:
        pairs = zip(op.outputs, second_draws.of(op, results, 0), strict=True)
        return [checked(op, x, array) if x in tiled.pieces else array for x, array in pairs]

    with decompositions_as_kernels(workspace):
        execute(untiled, inputs, None, record)
        execute(tiled.graph, inputs, None, hold)
