"""Keeps the source's float16 and quantized weights compressed in the file, and gives state its own tensor."""

import math

import numpy as np

from ...builder.builder import Builder
from ...builder.editor import GraphEditor, macro_ops
from ...builder.workspace import Workspace
from ...ir import Array, Deferred, Graph, Op, Quantization, Tensor

_SMALLEST_BLOCK = 4  # elements; with fewer, a scale and a zero point take what quantization saves


def prepare_storage(graph: Graph, workspace: Workspace) -> None:
    table = workspace.rules.ops
    if not any(
        "state" in table[op.kind].operands.values() or any(x and x.packed for x in op.inputs) for op in graph.ops
    ):
        return
    editor = GraphEditor(graph, workspace)
    unpacked: dict[Tensor, Tensor] = {}
    for op in editor.visit():
        spec = table[op.kind]
        if spec.quantized.rows_by and not any(op.options.values()) and (rows := _picked_rows(editor.builder, op)):
            editor.replace(op.outputs[0], rows)
            continue
        for i, (name, tensor) in enumerate(spec.named(op.inputs)):
            if tensor and spec.operands[name] == "state":
                op.inputs[i] = _variable(editor, op, tensor)
            elif tensor and tensor.packed:
                if tensor not in unpacked:
                    unpacked[tensor] = _unpacked(editor.builder, tensor)
                op.inputs[i] = unpacked[tensor]
        editor.keep(op)
    editor.commit()


def _variable(editor: GraphEditor, reader: Op, initial: Tensor) -> Tensor:
    """A variable for an op's state. The runtime keeps it between invokes, so a copy resets it each time."""
    (copy,) = macro_ops(editor.workspace, reader.origin, "copied", initial)
    copy.outputs[0].is_variable = True
    editor.keep(copy)
    return copy.outputs[0]


def _picked_rows(builder: Builder, lookup: Op) -> Tensor | None:
    """Emits a lookup in a table with blocks along its rows, which dequantizes only the rows that it picks."""
    table, *indices = lookup.inputs
    if table is None or len(table.packed) != 3 or len(table.shape) != 2 or not table.count:
        return None
    codes, *parameters = table.packed
    scale, zero_point = one_per_block([part.data for part in parameters])
    if codes.dtype not in ("i8", "u8") or not 1 < scale.shape[1] <= int(table.shape[1]) // _SMALLEST_BLOCK:
        return None
    per_block = (Tensor.of(x.repeat(int(table.shape[0]) // len(x), 0).astype(np.float32)) for x in (scale, zero_point))
    stored = Tensor(codes.dtype, codes.shape, codes.content)
    return builder.tensor(builder.call("scaled_rows", stored, *per_block, *indices))


def _unpacked(builder: Builder, tensor: Tensor) -> Tensor:
    """Emits the ops that dequantize a compressed weight. Returns the float weight where that is no larger."""
    compressed, *parameters = tensor.packed
    if not parameters:
        return builder.tensor(builder.call("unpacked", Tensor(compressed.dtype, compressed.shape, compressed.content)))
    if compressed.dtype not in ("i8", "u8") or not compressed.count:
        return tensor
    scale, zero_point = one_per_block([part.data for part in parameters])
    axes = [axis for axis, size in enumerate(scale.shape) if size > 1]
    is_per_channel = len(axes) <= 1 and all(scale.shape[axis] == compressed.shape[axis] for axis in axes)
    if is_per_channel and (scale >= np.finfo(np.float32).tiny).all() and zero_point.dtype.kind != "f":
        return _dequantized(builder, compressed, scale, zero_point, axes[0] if axes else 0)
    if scale.size * _SMALLEST_BLOCK > int(compressed.count):
        return tensor
    common = np.zeros(1) if zero_point.dtype.kind == "f" else zero_point.ravel()[:1]  # this much comes off for free
    plain = _dequantized(builder, compressed, np.ones(1, np.float32), common, 0)
    per_block = (Tensor.of(part.astype(np.float32)) for part in (scale, zero_point.astype(np.float32) - common))
    return builder.tensor(builder.call("scaled_in_blocks", plain, *per_block))


def _dequantized(builder: Builder, compressed: Tensor, scale: Array, zero_point: Array, axis: int) -> Tensor:
    stored, zero_point = Tensor(compressed.dtype, compressed.shape, compressed.content), zero_point.astype(np.int64)
    if compressed.dtype == "u8":  # the runtime's delegate takes only signed weights
        stored = Tensor("i8", compressed.shape, Deferred(lambda: (compressed.data ^ 128).view(np.int8), 1))
        zero_point -= 128
    stored.quantization = Quantization(scale.ravel(), zero_point.ravel(), axis)
    return builder.tensor(builder.call("unpacked", stored))


def one_per_block(arrays: list[Array]) -> list[Array]:
    """Of arrays of one shape, one element from each of the largest equal blocks in which none of them varies."""
    for axis, size in enumerate(arrays[0].shape):
        run = math.gcd(size, *(place for array in arrays for place in _changes(array, axis)))
        arrays = [array[(slice(None),) * axis + (slice(None, None, run),)] for array in arrays]
    return arrays


def _changes(array: Array, axis: int) -> list[int]:
    """The places along `axis` where the array differs from the place before. Broadcast axes are not read."""
    rows = np.moveaxis(array[tuple(slice(None if stride else 1) for stride in array.strides)], axis, 0)
    differs = (rows[1:] != rows[:-1]).any(tuple(range(1, rows.ndim)))
    return [int(place) + 1 for place in np.flatnonzero(differs)]
