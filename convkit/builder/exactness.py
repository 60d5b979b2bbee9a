"""Finds the floats whose last bit counts, like the quotient in `floor(i * 7 / 14)`.

Every runtime rounds the sums of a trained layer in its own way, so no model can rely on their last bit. All other
arithmetic gives the same bits everywhere, and must keep them where they reach a threshold or a singularity.
"""

import numpy as np

from ..ir import Array, Graph, Op, Tensor
from ..ir.pages import release_pages
from ..language.evaluation.scope import Function
from .base import AbstractBuilder
from .workspace import Workspace

_KEEPS_ERRORS = frozenset(
    {"broadcasts", "moves_data", "reduces", "pools", "resizes", "weighted", "multiplies_matrices"}
)
_MAY_GIVE_EXACT = frozenset({"jumps", "selects", "only_compares"})  # as a clamp gives its limit
_EXACT_STEP = 2**-12  # multiples of this, as in a filter that counts, add up without rounding
_FIRST_LOOK = 8  # weights of each output, which settle it for nearly all trained layers
_FARTHEST_LAYER = 16  # ops


def needed_exactly(graph: Graph, workspace: Workspace) -> set[Tensor | None]:
    """The floats that lead to a discontinuity or a singularity, unless they carry a trained layer's rounding errors."""
    is_subgraph = not graph.output_names  # whose results may go anywhere
    needed: set[Tensor | None] = set(graph.outputs if is_subgraph else ())
    inexact: set[Tensor | None] = set()
    on_the_way = []
    for op in reversed(graph.ops):
        needed.update(_sensitive_operands(op, workspace))
        if not needed.isdisjoint(op.outputs):
            if _is_trained(op, workspace):
                if not _clamps(op, workspace):
                    inexact.update(op.outputs)
            else:
                needed.update(x for x in op.inputs if x and x.dtype[0] == "f")
                on_the_way.append(op)
    for op in reversed(on_the_way):
        traits = workspace.rules.ops[op.kind].traits
        keeps_errors = traits & _KEEPS_ERRORS and not traits & _MAY_GIVE_EXACT and not _clamps(op, workspace)
        if keeps_errors and not inexact.isdisjoint(op.inputs):
            inexact.update(op.outputs)
    return needed - inexact


def inexact(builder: AbstractBuilder, x: Tensor) -> bool:
    """Whether `x` comes from a trained layer a few ops back, and so has rounding errors of its own."""
    table, tensors = builder.workspace.rules.ops, {x}
    for _ in range(_FARTHEST_LAYER):
        ops = {y.producer for y in tensors if y.producer and "jumps" not in table[y.producer.kind].traits}
        if any(_is_trained(op, builder.workspace) for op in ops):
            return True
        tensors = {y for op in ops for y in op.inputs if y and y.dtype[0] == "f"}
    return False


def _sensitive_operands(op: Op, workspace: Workspace) -> list[Tensor]:
    spec = workspace.rules.ops[op.kind]
    if "jumps" in spec.traits:
        is_to_float = spec.sets_result_type and all(x.dtype[0] == "f" for x in op.outputs)
        is_integer_kernel = workspace.integers and spec.traits & {"encodes", "marks_grid"}
        operands = [] if is_to_float or is_integer_kernel else op.inputs
    elif spec.singular_in and not workspace.integers:
        operands = [x for name, x in spec.named(op.inputs) if name in spec.singular_in]
    elif op.options and any(_sensitive_operands(inner, workspace) for part in op.subgraphs for inner in part.ops):
        operands = op.inputs
    else:
        return []
    return [x for x in operands if x and x.dtype[0] == "f" and not x.is_constant]


def _clamps(op: Op, workspace: Workspace) -> bool:
    return op.options.get("activation") != workspace.rules.ops[op.kind].options.get("activation")


def _is_trained(op: Op, workspace: Workspace) -> bool:
    """Whether each of a layer's outputs sums several products that have to be rounded. Integer kernels always round."""
    spec = workspace.rules.ops[op.kind]
    if "weighted" not in spec.traits:
        return False
    if workspace.integers or workspace.hybrid_source:
        return True
    filter = dict(spec.named(op.inputs)).get("filter")
    if filter is None or not filter.is_constant or not filter.count:
        return False
    if filter not in workspace.cache.is_trained:
        rows = np.moveaxis(filter.data, spec.weight_axis("out_axis"), 0)
        doubtful = rows[~_rounds(rows[..., :_FIRST_LOOK])]
        is_dead = ~doubtful.any(tuple(range(1, rows.ndim)))
        workspace.cache.is_trained[filter] = bool((_rounds(doubtful) | is_dead).all()) and is_dead.sum() < len(rows)
        release_pages(rows)
    return workspace.cache.is_trained[filter]


def _rounds(rows: Array) -> Array:
    with np.errstate(all="ignore"):
        steps = rows / np.float32(_EXACT_STEP)
    return np.asarray(np.count_nonzero(steps != np.rint(steps), tuple(range(1, rows.ndim))) > 1)


FUNCTIONS: dict[str, Function] = {"inexact": inexact}
