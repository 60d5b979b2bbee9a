"""Refuses operands that the runtime fails on or gets wrong, though they have a plain answer that folding may use."""

from collections.abc import Callable

from ..ir import Array, Op
from .registry import integers, require


def _needs_an_axis(op: Op, x: Array, *_: Array) -> None:
    require(x.ndim, "the runtime needs an operand with at least one axis")


def _needs_a_flat_target(target: Array) -> None:
    require(target.ndim == 1, "the runtime needs the shape as an operand of one axis")


def _empty_product(op: Op, x: Array, y: Array) -> None:
    require(0 not in x.shape[-2:] + y.shape[-2:], "XNNPACK fails on an empty operand")


def _empty_pool(op: Op, x: Array) -> None:
    spare = [size - taps for size, taps in zip(x.shape[1:], op.options["window"], strict=False)]
    fits = op.options.get("padding") == "SAME" or min(spare, default=0) >= 0
    require(fits and 0 not in x.shape[1:], "XNNPACK gives an empty result the wrong shape")


def _empty_rows(op: Op, x: Array) -> None:
    require(0 not in x.shape[-1:], "the runtime fails on rows without elements")


def _slice_to_zero(op: Op, x: Array, begin: Array, end: Array, strides: Array) -> None:
    if x.dtype == "float32" and (strides == 1).all() and all(tensor and tensor.is_constant for tensor in op.inputs[1:]):
        ends = [stop for axis, stop in enumerate(integers(end)) if not op.options.get("end_mask", 0) >> axis & 1]
        require(all(ends) or not x.size, "XNNPACK reads an end of 0 as the end of the axis")


# Each takes the op and its operands, and refuses as a kernel does.
QUIRKS: dict[str, Callable[..., None]] = {
    "TRANSPOSE": _needs_an_axis,  # a scalar comes out as garbage
    "WHERE": _needs_an_axis,
    "RESHAPE": lambda op, x, target: _needs_a_flat_target(target),
    "BROADCAST_TO": lambda op, x, target: _needs_a_flat_target(target),
    "FILL": lambda op, target, value: _needs_a_flat_target(target),
    "BATCH_MATMUL": _empty_product,
    "MAX_POOL_2D": _empty_pool,
    "AVERAGE_POOL_2D": _empty_pool,
    "SOFTMAX": _empty_rows,
    "LOG_SOFTMAX": _empty_rows,
    "STRIDED_SLICE": _slice_to_zero,
}
