"""Kernels that work element by element."""

import math
from collections.abc import Callable
from functools import partial, wraps

import numpy as np

from ..ir import NUMPY_TYPES, Array
from .registry import CACHED_ELEMENTS, KERNELS, ArrayKernel, Block, blocks, extremes, kernel, require
from .threads import for_each

CLAMPS = {"RELU": (0, math.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1)}

# erfc(z) = t * exp(P(t) - z * z) with t = 1 / (1 + z / 2), to 1.2e-7 of its value for every z >= 0.
_ERFC_EXPONENT = (
    0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807,
    -0.18628806, 0.09678418, 0.37409196, 1.00002368, -1.26551223,
)  # fmt: skip


def _clamp(x: Array, low: float, high: float, out: Array | None = None) -> Array:
    # With both bounds given, `clip` is three times as fast as `maximum`.
    if x.dtype.kind != "f":
        lowest, highest = extremes(x.dtype)
        low, high = max(low, lowest), min(high, highest)
    return x.clip(low, high, out)


def _negative_part(x: Array) -> Array:
    return _clamp(x, -math.inf, 0)


@kernel
def relu(x: Array) -> Array:
    return _clamp(x, 0, math.inf)


def activate(fresh: Array, activation: str) -> Array:
    """Applies a fused activation in place, so `fresh` must be the caller's own."""
    if activation == "NONE":
        return fresh
    require(activation in CLAMPS, f"the runtime cannot fuse the activation {activation}")
    fresh = np.asarray(fresh)
    return _clamp(fresh, *CLAMPS[activation], out=fresh)


def _fusing(function: Callable[[Array, Array], Array]) -> ArrayKernel:
    return lambda x, y, activation="NONE": activate(function(x, y), activation)


def _extreme(pick: np.ufunc, x: Array, y: Array) -> Array:
    """The elementwise maximum or minimum. Where either operand is NaN, the runtime gives the second."""
    result = np.empty(np.broadcast(x, y).shape, x.dtype)
    result[...] = y  # numpy compares with a broadcast operand five times as slowly
    pick(x, result, out=result)
    if (is_nan := y != y).any():
        np.copyto(result, y, where=is_nan)
    return result


def _in_blocks(function: Callable[..., None]) -> ArrayKernel:
    """Makes a kernel of `function(x, result)`, which it calls on blocks whose temporaries stay in the cache."""

    @wraps(function)
    def run(x: Array, **options: object) -> Array:
        flat, working_type = x.reshape(-1), np.promote_types(x.dtype, np.float32)
        result = np.empty(x.size, working_type)

        def fill(block: Block) -> None:
            function(flat[block].astype(working_type, copy=False), result[block], **options)

        for_each(fill, blocks(flat.shape, CACHED_ELEMENTS), x.size)
        return result.astype(x.dtype, copy=False).reshape(x.shape)

    return run


def divide(x: Array, y: Array) -> Array:
    """Divides, and rounds integers toward zero."""
    if x.dtype.kind not in "iu":
        return np.divide(x, y)
    require(y.all(), "division by zero")
    return np.asarray(np.floor_divide(x - np.fmod(x, y), y))


@kernel
def floor_div(x: Array, y: Array) -> Array:
    require(y.all(), "division by zero")
    if x.dtype.kind == "f":
        return np.floor(np.divide(x, y, dtype=np.float64)).astype(x.dtype)
    return np.floor_divide(x, y)


@kernel
def floor_mod(x: Array, y: Array) -> Array:
    require(y.dtype.kind == "f" or y.all(), "division by zero")
    return np.mod(x, y)


@kernel
def pow_(x: Array, y: Array) -> Array:
    if x.dtype.kind != "f":
        return np.power(x, y)
    # numpy is a hundred times slower on a negative base, so the sign is put back afterwards.
    result = np.asarray(np.power(np.abs(x), y))
    odd, fractional = np.abs(np.fmod(y, 2)) == 1, np.floor(y) != y
    if odd.any():
        np.copysign(result, x, out=result, where=odd)
    if fractional.any():
        np.copyto(result, np.nan, where=fractional & (x < 0) & (x > -np.inf))
    return result


@kernel
def right_shift(x: Array, y: Array) -> Array:
    return np.asarray(np.right_shift(x, y.clip(0, 8 * x.itemsize - 1)))


@kernel
def prelu(x: Array, y: Array) -> Array:
    slope = np.broadcast_to(y, x.shape)
    return np.asarray(_negative_part(x) * slope + relu(x))


@kernel
def atan2(x: Array, y: Array) -> Array:
    require(x.shape == y.shape, f"the shapes {x.shape} and {y.shape} differ, and nothing is broadcast")
    return np.arctan2(x, y)


@kernel
@_in_blocks
def leaky_relu(x: Array, result: Array, *, alpha: float) -> None:
    _clamp(x, -math.inf, 0, result)
    result *= alpha
    result += relu(x)


@kernel
@_in_blocks
def elu(x: Array, result: Array) -> None:
    np.add(np.expm1(_negative_part(x)), relu(x), out=result)


@kernel
@_in_blocks
def hard_swish(x: Array, result: Array) -> None:
    np.multiply(x, 1 / 6, out=result)
    result += 0.5
    result.clip(0, 1, out=result)
    result *= x


@kernel
@_in_blocks
def logistic(x: Array, result: Array) -> None:
    np.negative(x, out=result)
    np.exp(result, out=result)
    result += 1
    np.divide(1, result, out=result)


@kernel
@_in_blocks
def gelu(x: Array, result: Array, *, approximate: bool = False) -> None:
    np.multiply(x, _nearly_normal(x) if approximate else _normal(x), out=result)


def _nearly_normal(x: Array) -> Array:
    return np.asarray(0.5 * (1 + np.tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x))))


def _normal(x: Array) -> Array:
    """The normal distribution, by its tail erfc(|x| / sqrt(2)) / 2, which is precise where 1 + erf is not."""
    t = math.sqrt(8) / (np.abs(x) + math.sqrt(8))
    tail = t * _ERFC_EXPONENT[0]
    for coefficient in _ERFC_EXPONENT[1:-1]:
        tail += coefficient
        tail *= t
    tail += _ERFC_EXPONENT[-1] - math.log(2)
    tail -= 0.5 * x * x
    np.exp(tail, out=tail)
    tail *= t
    return np.abs((x > 0) - tail, out=tail)


@kernel
def cast(x: Array, *, to: str) -> Array:
    dtype = NUMPY_TYPES[to]
    if x.dtype.kind == "c" and dtype.kind not in "cb":
        x = x.real
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.astype(dtype, copy=False)
    # Floats saturate, and NaN gives the maximum. The bounds are powers of two, which float64 holds exactly.
    limits = np.iinfo(dtype)
    fits = x < np.float64(limits.max + 1)
    raised = np.maximum(x, np.float64(limits.min))
    return np.where(fits, raised.astype(dtype), dtype.type(limits.max))


@kernel
def bitcast(x: Array, *, to: str) -> Array:
    dtype = NUMPY_TYPES[to]
    shape = x.shape
    if dtype.itemsize < x.itemsize:
        shape = (*shape, x.itemsize // dtype.itemsize)
    elif dtype.itemsize > x.itemsize:
        parts = dtype.itemsize // x.itemsize
        require(shape[-1:] == (parts,), f"the last axis must hold the {parts} parts of one {to}")
        shape = shape[:-1]
    return x.ravel().view(dtype).reshape(shape)


@kernel
def dequantize(x: Array) -> Array:
    require(x.dtype.kind == "f", "an integer operand needs a scale and a zero point")
    return x.astype(np.float32)


KERNELS.update(
    ADD=_fusing(np.add),
    SUB=_fusing(np.subtract),
    MUL=_fusing(np.multiply),
    DIV=_fusing(divide),
    MAXIMUM=partial(_extreme, np.fmax),
    MINIMUM=partial(_extreme, np.fmin),
    SQUARED_DIFFERENCE=lambda x, y: (x - y) ** 2,
    EQUAL=np.equal,
    NOT_EQUAL=np.not_equal,
    LESS=np.less,
    LESS_EQUAL=np.less_equal,
    GREATER=np.greater,
    GREATER_EQUAL=np.greater_equal,
    LOGICAL_AND=np.logical_and,
    LOGICAL_OR=np.logical_or,
    LOGICAL_NOT=np.logical_not,
    BITWISE_XOR=np.bitwise_xor,
    SELECT_V2=np.where,
    ABS=np.abs,
    NEG=np.negative,
    SIGN=np.sign,
    SQUARE=np.square,
    SQRT=np.sqrt,
    RSQRT=lambda x: 1 / np.sqrt(x),
    EXP=np.exp,
    LOG=np.log,
    SIN=np.sin,
    COS=np.cos,
    TANH=np.tanh,
    FLOOR=np.floor,
    CEIL=np.ceil,
    ROUND=np.round,
    RELU6=lambda x: _clamp(x, 0, 6),
    RELU_N1_TO_1=lambda x: _clamp(x, -1, 1),
    RELU_0_TO_1=lambda x: _clamp(x, 0, 1),
    REAL=np.real,
    IMAG=np.imag,
)
