"""Hands the 4-bit blocks of the source's weights to the runtime's own kernels for blocks.

Those take only positive scales and no zero points. So a weight is written as scale * code + offset, with one offset for
each block, and the offsets are applied apart: a layer multiplies them with the sums of the blocks of its input.
"""

from collections.abc import Container
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from ..builder import Builder, Workspace
from ..builder.editor import GraphEditor
from ..ir import Array, Graph, Op, Tensor
from ..ir.quantization import as_block_scales
from ..passes.finalize.storage import one_per_block
from ..passes.legalize import Need, Runtime
from .materialize.block_scales import BLOCK, CODES
from .materialize.weight_formats import as_float16, first_lack, ops_on_blocks
from .materialize.weights import QuantizedWeights

_SMALLEST_WEIGHT = 1024  # elements; no kernel would speed up a smaller layer
_LARGEST_SCALE_ERROR = 2**-8  # over a whole matrix; rounding to bfloat16 stays below it


class _Blocks(NamedTuple):
    weights: Tensor
    block: int
    offsets: Tensor | None  # [rows, blocks in a row]; None if all are 0


def keep_source_blocks(graph: Graph, workspace: Workspace, skipped: Container[str] = ()) -> None:
    """Gives each layer and lookup whose weights came in 4-bit blocks the kernel for those, if the runtime has one.

    It needs no samples. Call it after other weights are quantized, since the layers that it adds must stay in float.
    The `skipped` nodes keep the exact form, which unpacks their weights for a float kernel.
    """
    for part in list(graph.walk()):
        editor = GraphEditor(part, workspace)
        block_sums = cache(partial(editor.builder.call, "block_sums"))  # layers that read one tensor share them
        for op in editor.visit():
            found = None if op.origin.node in skipped else _blocks_of(op, graph, workspace)
            if found is None or lack_for_source_blocks(op, graph, workspace):
                editor.keep(op)
            elif workspace.rules.ops[op.kind].quantized.rows_by:
                editor.replace(op.outputs[0], _looked_up(editor.builder, op, found))
            else:
                weights, x = _weights(op, workspace), op.first_input
                result = Tensor("f32", op.outputs[0].shape)
                inputs = [found.weights if operand is weights else operand for operand in op.inputs]
                editor.keep(Op(op.kind, inputs, [result], op.options | {"activation": "NONE"}, op.origin))
                if found.offsets:
                    sums = block_sums(x, result.shape[:-1], found.weights.shape[1], found.block)
                    result = editor.builder.call("plus_block_offsets", result, sums, found.offsets)
                if (activation := op.options["activation"]) != "NONE":
                    result = editor.builder.call(activation, result)
                editor.replace(op.outputs[0], result)
        editor.commit()


def has_source_blocks(op: Op, graph: Graph, workspace: Workspace) -> bool:
    """Whether an op of that graph has weights that the newest runtime can keep in their blocks."""
    return _blocks_of(op, graph, workspace) is not None


def lack_for_source_blocks(op: Op, graph: Graph, workspace: Workspace) -> Need | None:
    """What the oldest runtime lacks for such an op."""
    weights = _weights(op, workspace)
    return first_lack(Runtime(workspace), ops_on_blocks(workspace, graph, op, weights, BLOCK)) if weights else None


def _looked_up(builder: Builder, op: Op, found: _Blocks) -> Tensor:
    indices = op.inputs[1:]
    rows = builder.call(str(builder.table[op.kind].quantized.rows_by), found.weights, *indices)
    if found.offsets:
        stored = found.offsets.packed[0] if found.offsets.packed else found.offsets
        rows = builder.call("plus_offsets_of_rows", rows, stored, *indices)
    return builder.tensor(rows)


def _weights(op: Op, workspace: Workspace) -> Tensor | None:
    """The filter of a layer or the table of a lookup, if the source stores it as integers."""
    spec = workspace.rules.ops[op.kind]
    is_lookup = spec.quantized.rows_by and not any(op.options.values())
    weights = op.first_input if is_lookup else dict(spec.named(op.inputs)).get("filter")
    if weights is None or len(weights.packed) != 3 or weights.packed[0].dtype not in ("i8", "u8"):
        return None
    return weights if int(weights.count) >= _SMALLEST_WEIGHT else None


def _blocks_of(op: Op, graph: Graph, workspace: Workspace) -> _Blocks | None:
    weights, known = _weights(op, workspace), workspace.cache.answers
    if weights is None or not ops_on_blocks(workspace, graph, op, weights, BLOCK):
        return None
    if (_Blocks, weights) not in known:
        known[_Blocks, weights] = _converted(*weights.packed)
    found: _Blocks | None = known[_Blocks, weights]
    return found


def _converted(stored: Tensor, *parameters: Tensor) -> _Blocks | None:
    """None unless the codes fit 4 bits, the blocks suit the kernel, and it can hold the scales."""
    codes = stored.data
    least, most = int(codes.min()), int(codes.max())
    if most - least > CODES[1] - CODES[0]:
        return None
    scale, zero_point = one_per_block([part.data for part in parameters])
    block = codes.shape[1] // scale.shape[1]
    if block % BLOCK or scale.min() == scale.max():  # one scale for all may stand for whole numbers, which stay exact
        return None
    scale, zero_point = (x.repeat(len(codes) // len(x), 0).astype(np.float32) for x in (scale, zero_point))
    if not (np.isfinite(scale).all() and np.isfinite(zero_point).all()):
        return None
    size = as_block_scales(np.abs(scale))
    if np.linalg.norm(size - np.abs(scale, dtype=np.float64)) > _LARGEST_SCALE_ERROR * np.linalg.norm(size):
        return None

    # Codes that lie off their zero point would amplify the rounding of the input.
    middle = min(max(round(float(zero_point.mean())), most - CODES[1]), least - CODES[0])
    # -8 has no negation, so under a negative scale a code c becomes -1 - c, and the offset makes up for the 1.
    is_negative, shift = scale < 0, middle - zero_point
    values = (
        np.subtract(codes.view(np.uint8), np.uint8(middle % 256), order="C").view(np.int8).reshape(*scale.shape, block)
    )
    values ^= -is_negative.astype(np.int8)[..., None]
    values[scale == 0] = 0
    offsets: Array = np.where(scale == 0, 0, size * np.where(is_negative, 1 - shift, shift))
    weights = QuantizedWeights(values.reshape(codes.shape), size, None, 4, block).quantized(0)
    if not offsets.any():
        return _Blocks(weights, block, None)
    # Float16 has three bits more than the scales, which is what a whole zero point takes.
    return _Blocks(weights, block, as_float16(Tensor.of(offsets)))
