"""Decomposes an integer kernel that the oldest runtime lacks into a lookup in a table of its results."""

from typing import Any

import numpy as np

from ...builder import Builder
from ...execute import run_op
from ...ir import INTEGER_LIMITS, NUMPY_TYPES, Array, Op, Tensor
from ...language.specs.legality import why_illegal
from ..network import Network

_SEGMENT_BITS = 7  # a line serves 2 ** 7 inputs
_SINGLE_INPUTS = 512  # where lines are too coarse, this many inputs from zero on each get their own
_MOST_STEPS_OFF, _MOST_SHARE_OFF = 3, 0.002


def as_lookup(network: Network, op: Op) -> list[Op] | None:
    """Integer ops with the same result as a unary op, or None if the oldest runtime lacks those too."""
    # A device computes on real values, and so cannot index by quantized ones.
    if not network.has(op, "unary") or network.workspace.rules.target.is_device:
        return None
    (x,), (result,) = op.inputs, op.outputs
    assert x is not None
    is_unsigned = network.form(op).fails_below_zero
    table = _result_table(op, x, is_unsigned)
    by_byte = "looked_up_by_code", Tensor.of(np.roll(table, len(table) // 2))
    call = _interpolation(table, is_unsigned) if x.dtype == "i16" else by_byte
    if call is None:
        return None
    builder, blank = Builder(network.workspace), Tensor(x.dtype, x.shape)
    builder.keeps_idle_ops = builder.size_tensors.is_building = True
    builder.budget.renew()
    builder.call(call[0], blank, *call[1:])
    *ops, last = builder.ops
    ops[0].inputs = [x]
    for constant in (operand for operand in last.inputs if operand and operand.is_constant):
        constant.quantization = result.quantization
    if any(why_illegal(network.table[step.kind], step) or network.runtime.lack(step) for step in ops):
        return None
    return [*ops, Op(last.kind, last.inputs, [result], last.options, op.origin)]


def _result_table(op: Op, x: Tensor, is_unsigned: bool) -> Array:
    """The op's result for every quantized input, from the lowest up."""
    low, high = INTEGER_LIMITS[x.dtype]
    inputs = np.arange(low, high + 1, dtype=NUMPY_TYPES[x.dtype])
    if is_unsigned:
        inputs = inputs.clip(x.qparams.zero_point)
    operand, result = (Tensor(y.dtype, inputs.shape, quantization=y.quantization) for y in (x, *op.outputs))
    return run_op(Op(op.kind, [operand], [result], op.options, op.origin), [inputs])[0]


def _interpolation(table: Array, is_unsigned: bool) -> tuple[Any, ...] | None:
    """The macro and its operands. Most 16-bit kernels are straight lines themselves; a root needs more near zero."""
    inputs = np.arange(len(table)) - len(table) // 2
    inputs, wanted = (inputs[inputs >= 0], table[inputs >= 0]) if is_unsigned else (inputs, table)
    first = -int(inputs[0] >> _SEGMENT_BITS)
    if lines := _lines(inputs, wanted, (inputs >> _SEGMENT_BITS) + first, 0):
        return "interpolated_by_code", *lines, _SEGMENT_BITS, first, False
    first = _SINGLE_INPUTS - (_SINGLE_INPUTS >> _SEGMENT_BITS)
    segments = np.minimum(inputs, (inputs >> _SEGMENT_BITS) + first)
    if is_unsigned and (lines := _lines(inputs, wanted, segments, _MOST_SHARE_OFF)):
        return "interpolated_by_code", *lines, _SEGMENT_BITS, first, True
    return None


def _lines(inputs: Array, wanted: Array, segments: Array, share: float) -> list[Tensor] | None:
    """Each segment's slope and offset in fixed point, if they come close enough and 32 bits hold the terms."""
    one, values = 2**_SEGMENT_BITS, wanted.astype(np.int64)
    starts = np.flatnonzero(np.diff(segments, prepend=-1))
    ends = np.append(starts[1:], len(inputs)) - 1
    slopes = np.trunc((values[ends] - values[starts]) * one / np.maximum(ends - starts, 1)).astype(np.int64)
    offsets = values[starts] * one + one // 2 - slopes * inputs[starts]
    products = slopes[segments] * inputs
    errors = np.abs((products + offsets[segments] >> _SEGMENT_BITS) - values)
    if max(np.abs(products).max(), np.abs(offsets).max()) >= 2**31:
        return None
    is_close = (errors <= _MOST_STEPS_OFF + share * np.abs(values)).all()
    return [Tensor.of(part.astype(np.int32)) for part in (slopes, offsets)] if is_close else None
