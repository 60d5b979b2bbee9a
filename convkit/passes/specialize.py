"""Specialization: a copy of a graph in which some open sizes are fixed. The two share their weights."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

import numpy as np

from ..builder import Workspace
from ..execute import run_op
from ..ir import NUMPY_TYPES, Array, Dim, Graph, Op, Size, Tensor, sizes
from ..ir.sizes import Atom


def specialized(graph: Graph, known: Mapping[Atom, int], workspace: Workspace) -> Graph:
    """What depended only on those sizes becomes a constant."""
    copies: dict[Tensor | None, Tensor] = {}
    ops: list[Op] = []

    @cache
    def size(old: Dim) -> Dim:
        return sizes.substituted(old, known)

    def copy(old: Tensor) -> Tensor:
        elements = (
            None if old.sizes is None else np.array([*map(size, old.sizes.flat)], object).reshape(old.sizes.shape)
        )
        copies[old] = replace(old, shape=tuple(map(size, old.shape)), sizes=elements)
        return copies[old]

    def folded(op: Op) -> list[Array] | None:
        elements = op.outputs[0].sizes
        if elements is not None and Size not in map(type, elements.flat):
            return [elements.astype(NUMPY_TYPES[op.outputs[0].dtype])]
        is_kept = op.is_quantized or op.subgraphs or workspace.rules.ops[op.kind].traits & {"random", "unpacks"}
        if is_kept or not all(x is None or x.is_constant for x in op.inputs):
            return None
        return run_op(op, [x.data if x else None for x in op.inputs])

    inputs = list(map(copy, graph.inputs))
    for old in graph.ops:
        options = {key: x.copy()[0] if isinstance(x, Graph) else x for key, x in old.options.items()}
        op = Op(old.kind, [copies.get(x, x) for x in old.inputs], list(map(copy, old.outputs)), options, old.origin)
        if op.inputs != old.inputs and (arrays := folded(op)):
            copies.update(zip(old.outputs, map(workspace.constant, arrays), strict=True))
        else:
            ops.append(op)
    result = replace(graph, inputs=inputs, outputs=[copies.get(x, x) for x in graph.outputs], ops=ops)
    result.prune()
    return result
