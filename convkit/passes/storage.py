"""The last steps before writing: weights that were stored small are so again, and state gets its own tensor."""

import numpy as np

from ..graph import Array, Graph, Op, Quantization, Tensor
from .builder import Builder
from .workspace import Workspace


def prepare_storage(graph: Graph, workspace: Workspace) -> None:
    table = workspace.rules.ops
    if not any(
        "state" in table[op.kind].operands.values() or any(x and x.packed for x in op.inputs) for op in graph.ops
    ):
        return
    builder = Builder(workspace, inputs=graph.inputs)
    unpacked: dict[Tensor, Tensor] = {}
    for op in graph.ops:
        workspace.origin = op.origin
        workspace.budget.renew()
        spec = table[op.kind]
        for i, (name, tensor) in enumerate(zip(spec.operand_names(len(op.inputs)), op.inputs, strict=True)):
            if tensor and spec.operands[name] == "state":
                op.inputs[i] = _variable(builder, tensor)
            elif tensor and tensor.packed:
                if tensor not in unpacked:
                    unpacked[tensor] = _unpacked(builder, tensor)
                op.inputs[i] = unpacked[tensor]
        builder.adopt(op)
    graph.ops = builder.ops


def _variable(builder: Builder, initial: Tensor) -> Tensor:
    """The runtime keeps a variable between invokes, so an op writes the initial state into it each time."""
    scratch = Builder(builder.workspace)
    placeholder = Tensor(initial.dtype, initial.shape)
    copy = scratch.call("copied", placeholder).producer
    variable = Tensor(initial.dtype, initial.shape, is_variable=True)
    inputs = [initial if x is placeholder else x for x in copy.inputs]
    builder.adopt(Op(copy.kind, inputs, [variable], copy.options, copy.origin))
    return variable


def _unpacked(builder: Builder, tensor: Tensor) -> Tensor:
    codes, *parameters = tensor.packed
    stored = Tensor(codes.dtype, codes.shape, codes.content)
    if parameters:
        scale, zero_point = (_shrunk(part.data) for part in parameters)
        scale, zero_point = np.broadcast_arrays(scale, zero_point)
        axes = [axis for axis, size in enumerate(scale.shape) if size > 1]
        if len(axes) > 1 or not (scale >= np.finfo(np.float32).tiny).all() or codes.dtype not in ("i8", "u8"):
            return tensor
        # The runtime's delegate takes only signed weights, and only symmetric ones per channel.
        if codes.dtype == "u8":
            stored, zero_point = Tensor.of((codes.data ^ 128).view(np.int8)), zero_point.astype(np.int64) - 128
        stored.quantization = Quantization(scale.ravel(), zero_point.astype(np.int64).ravel(), axes[0] if axes else 0)
    return builder.call("unpacked", stored)  # type: ignore[no-any-return]


def _shrunk(array: Array) -> Array:
    """The array with each axis that it does not vary along cut to one element."""
    for axis in range(array.ndim):
        first = array.take([0], axis) if array.strides[axis] else array[(slice(None),) * axis + (slice(1),)]
        if not array.strides[axis] or (array == first).all():
            array = first
    return array
