"""Finds the ops that need not run, because their results can be the very bytes of their operands."""

from collections.abc import Callable, Collection, Iterable
from itertools import accumulate

import numpy as np

from ...execute import run_op
from ...ir import Op, Tensor
from ...language import OpTable
from .arena import Block


def find_views(
    ops: Iterable[Op], table: OpTable, alignment: Callable[[Tensor], int], apart: Collection[Tensor] = ()
) -> tuple[set[Op], list[Block]]:
    """The ops that are views, and the blocks of tensors that share bytes. Tensors in `apart` share none."""
    views, block_of = set[Op](), dict[Tensor, Block]()
    for op in ops:
        found = _containment(op, table)
        if found is None or any(x in apart for x in (*op.inputs, *op.outputs)):
            continue
        whole, parts = found
        joined, blocks = dict(block_of.get(whole, {whole: 0})), [block_of.get(part, {part: 0}) for part, _ in parts]
        for (part, start), block in zip(parts, blocks, strict=True):
            # A part that lies in something larger would bring bytes along that belong to its neighbours.
            if part in joined or max(at + x.nbytes for x, at in block.items()) > part.nbytes:
                break
            joined |= {x: joined[whole] + start + at for x, at in block.items()}
        else:
            if all(at % alignment(x) == 0 for x, at in joined.items()):
                views.add(op)
                block_of |= dict.fromkeys(joined, joined)
    return views, list({id(block): block for block in block_of.values()}.values())


def _containment(op: Op, table: OpTable) -> tuple[Tensor, list[tuple[Tensor, int]]] | None:
    """Finds a tensor of the op that contains the others, and their offsets, by running it on numbered elements."""
    spec = table[op.kind]
    data = spec.data_inputs(op.inputs)
    if "moves_data" not in spec.traits or "repeats" in spec.traits or spec.is_decomposable:
        return None
    if len(set(data)) < len(data) or any(x and x.is_constant == (x in data) for x in op.inputs):
        return None
    if not all(x.count for x in (*data, *op.outputs)) or spec.layout.is_fixed:
        return None
    starts = dict(zip(data, accumulate((int(x.count) for x in data), initial=0), strict=False))
    numbered = {x: np.arange(at, at + int(x.count), dtype=np.int32).reshape(x.shape) for x, at in starts.items()}
    plain = Op(op.kind, [], [], op.options)
    results = run_op(plain, [(x.data if x.is_constant else numbered[x]) if x else None for x in op.inputs])
    if any((np.diff(result.ravel()) != 1).any() for result in results):
        return None
    width = data[0].nbytes // int(data[0].count)
    if len(data) == 1:
        return data[0], [(x, int(result.flat[0]) * width) for x, result in zip(op.outputs, results, strict=True)]
    is_whole = len(results) == 1 and results[0].size == sum(x.count for x in data)
    return (op.outputs[0], [(x, at * width) for x, at in starts.items()]) if is_whole else None
