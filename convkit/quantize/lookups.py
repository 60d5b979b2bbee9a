"""Spells out an integer kernel that the oldest runtime lacks as a lookup, in a table of what that kernel gives."""

from typing import Any

import numpy as np

from ..builder import Builder
from ..execute import run_op
from ..ir import INTEGER_LIMITS, NUMPY_TYPES, Array, Op, Tensor
from ..language.specs.legality import why_illegal
from .network import Network

_SEGMENT_BITS = 7  # a line serves 2 ** 7 codes
_SINGLE_CODES = 512  # where lines are too coarse, this many codes from zero on each get their own
_MOST_STEPS_OFF, _MOST_SHARE_OFF = 3, 0.002


def as_lookup(network: Network, op: Op) -> list[Op] | None:
    """Integer ops that give the op's own result, if it works on each code alone and the oldest runtime has them."""
    # A device computes on what codes stand for, and so cannot index by them.
    if not network.has(op, "unary") or network.workspace.rules.target.is_device:
        return None
    (x,), (result,) = op.inputs, op.outputs
    assert x is not None
    is_unsigned = network.form(op).fails_below_zero
    table = _results_by_code(op, x, is_unsigned)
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


def _results_by_code(op: Op, x: Tensor, is_unsigned: bool) -> Array:
    """From the lowest code up."""
    low, high = INTEGER_LIMITS[x.dtype]
    codes = np.arange(low, high + 1, dtype=NUMPY_TYPES[x.dtype])
    if is_unsigned:
        codes = codes.clip(x.qparams.zero_point)
    operand, result = (Tensor(y.dtype, codes.shape, quantization=y.quantization) for y in (x, *op.outputs))
    return run_op(Op(op.kind, [operand], [result], op.options, op.origin), [codes])[0]


def _interpolation(table: Array, is_unsigned: bool) -> tuple[Any, ...] | None:
    """The macro and its operands. Most 16-bit kernels are straight lines themselves; a root needs more near zero."""
    codes = np.arange(len(table)) - len(table) // 2
    codes, wanted = (codes[codes >= 0], table[codes >= 0]) if is_unsigned else (codes, table)
    first = -int(codes[0] >> _SEGMENT_BITS)
    if lines := _lines(codes, wanted, (codes >> _SEGMENT_BITS) + first, 0):
        return "interpolated_by_code", *lines, _SEGMENT_BITS, first, False
    first = _SINGLE_CODES - (_SINGLE_CODES >> _SEGMENT_BITS)
    segments = np.minimum(codes, (codes >> _SEGMENT_BITS) + first)
    if is_unsigned and (lines := _lines(codes, wanted, segments, _MOST_SHARE_OFF)):
        return "interpolated_by_code", *lines, _SEGMENT_BITS, first, True
    return None


def _lines(codes: Array, wanted: Array, segments: Array, share: float) -> list[Tensor] | None:
    """Each segment's slope and offset in fixed point, if they come close enough and 32 bits hold the terms."""
    one, values = 2**_SEGMENT_BITS, wanted.astype(np.int64)
    starts = np.flatnonzero(np.diff(segments, prepend=-1))
    ends = np.append(starts[1:], len(codes)) - 1
    slopes = np.trunc((values[ends] - values[starts]) * one / np.maximum(ends - starts, 1)).astype(np.int64)
    offsets = values[starts] * one + one // 2 - slopes * codes[starts]
    products = slopes[segments] * codes
    errors = np.abs((products + offsets[segments] >> _SEGMENT_BITS) - values)
    if max(np.abs(products).max(), np.abs(offsets).max()) >= 2**31:
        return None
    is_close = (errors <= _MOST_STEPS_OFF + share * np.abs(values)).all()
    return [Tensor.of(part.astype(np.int32)) for part in (slopes, offsets)] if is_close else None
