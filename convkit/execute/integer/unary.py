"""Integer kernels of one operand. Each builds a table of its result for every possible value, and looks it up."""

import math
from functools import lru_cache, partial, wraps

import numpy as np

from ...ir import INTEGER_LIMITS, Array, QParams
from ..elementwise import CLAMPS
from ..registry import ArrayKernel, require
from .fixed_point import Multiplier, halved, inverse_root, rounded, saturated
from .operands import (
    INTEGER_KERNELS,
    QuantizedArray,
    every_centered,
    from_centered,
    integer_kernel,
    quantized_range,
)
from .tables import c_function, tabulated

_MOST_TABLES = 128  # kept for each op, since every sample asks for the same ones
# The runtime's table of logistic(j / 24) in Q16 is one above the rounded value at these places.
_RAISED = (
    4, 8, 12, 14, 15, 16, 17, 19, 20, 21, 22, 25, 27, 28, 29, 30, 31, 33, 34, 35, 37, 39, 40, 41, 43, 44, 45, 46,
    49, 50, 54, 62, 63, 64, 66, 82, 86, 93, 100, 103, 112, 116, 135, 255,
)  # fmt: skip
_SIGMOID = np.rint(65536 / (1 + np.exp(-np.arange(256) / 24))).astype(np.int64) + np.isin(range(256), _RAISED)


def _by_table(make_table: ArrayKernel) -> ArrayKernel:
    @lru_cache(_MOST_TABLES)
    def table(out: QParams, source: QParams, **options: object) -> Array:
        return from_centered(out, np.asarray, make_table(out, source, **options))

    @wraps(make_table)
    def run(out: QParams, x: QuantizedArray, **options: object) -> Array:
        return x.looked_up(table(out, x.qparams, **options))

    return run


def _without_negatives(kernel: ArrayKernel) -> ArrayKernel:
    @wraps(kernel)
    def run(out: QParams, x: QuantizedArray) -> Array:
        zero_point = x.qparams.zero_point
        require(x.data.min(initial=zero_point) >= zero_point, "the runtime fails on a negative quantized operand")
        return kernel(out, x)

    return run


def _clamped(out: QParams, x: QParams, *, bounds: tuple[float, ...] = ()) -> Array:
    low, high = quantized_range(out, *bounds)
    return Multiplier.of(x.scale / out.scale)(every_centered(x)).clip(low - out.zero_point, high - out.zero_point)


_requantized = _by_table(_clamped)
INTEGER_KERNELS.update(
    {kind: partial(_requantized, bounds=bounds) for kind, bounds in (CLAMPS | {"RELU_0_TO_1": (0, 1)}).items()}
)


@integer_kernel
def quantize(out: QParams, x: QuantizedArray | Array, *, to: str) -> Array:
    if isinstance(x, QuantizedArray):
        return _requantized(out, x)

    def centered(values: Array) -> Array:
        nearest = rounded(values / np.float32(out.scale))
        return np.where(np.abs(nearest) < 2**31, nearest, -np.inf)  # as x86 converts what int32 cannot hold

    return from_centered(out, centered, x)


@integer_kernel
def dequantize(out: QParams, x: QuantizedArray) -> Array:
    return x.dequantized()


@integer_kernel
@_by_table
def abs_(out: QParams, x: QParams) -> Array:
    return Multiplier.of(x.scale / out.scale)(np.abs(every_centered(x)))


@integer_kernel
@_by_table
def leaky_relu(out: QParams, x: QParams, *, alpha: float) -> Array:
    centered = every_centered(x)
    rising, leaking = (Multiplier.of(x.scale * slope / out.scale) for slope in (1, float(np.float32(alpha))))
    return np.where(centered >= 0, rising(centered), leaking(centered))


@integer_kernel
@_by_table
def hard_swish(out: QParams, x: QParams) -> Array:
    """Computes in 16-bit arithmetic, with 7 more bits than the operand has."""
    fine, fine_scale = every_centered(x) << 7, np.float32(x.scale) / 128
    to_gate, to_result = (Multiplier.of(fine_scale / np.float32(scale)) for scale in (3 / 32768, out.scale))
    require(to_result.exponent <= 0, "the scale of the result is too small")

    def scaled(values: Array, multiplier: Multiplier) -> Array:
        return np.asarray(values * multiplier.short_fraction + (1 << 14) >> 15)

    if to_gate.exponent > 0:
        gate = saturated(scaled(saturated(fine << to_gate.exponent - 1, 16), to_gate) << 1, 16)
    else:
        gate = halved(scaled(fine, to_gate), -to_gate.exponent)
    product = (gate + 32768 >> 1) * scaled(fine, to_result)
    return halved(np.sign(product) * (np.abs(product) >> 15), -to_result.exponent)


@integer_kernel
@_without_negatives
@_by_table
def sqrt(out: QParams, x: QParams) -> Array:
    values = every_centered(x).clip(0).astype(np.float32) * np.float32(x.scale)
    return np.asarray(np.trunc(np.sqrt(values) / np.float32(out.scale)))


@integer_kernel
@_without_negatives
@_by_table
def rsqrt(out: QParams, x: QParams) -> Array:
    if x.dtype == "i16":
        highest = 32767 * np.float32(out.scale)
        return tabulated(lambda values: np.where(values > 0, 1 / np.sqrt(values), highest), out, x)
    centered = every_centered(x).clip(0)
    root, scale = inverse_root(centered), Multiplier.of(1 / float(np.sqrt(np.float32(x.scale)) * np.float32(out.scale)))
    fine = Multiplier(root.fraction, root.exponent + 20)(np.ones_like(centered))
    return np.where(centered > 0, Multiplier(scale.fraction, scale.exponent - 20)(fine), 255)


@integer_kernel
@_by_table
def exp(out: QParams, x: QParams) -> Array:
    return tabulated(c_function("expf"), out, x)


@integer_kernel
@_by_table
def log(out: QParams, x: QParams) -> Array:
    lowest = (INTEGER_LIMITS[out.dtype][0] - out.zero_point) * np.float32(out.scale)
    return tabulated(lambda values: np.where(values > 0, c_function("logf")(values), lowest), out, x)


@integer_kernel
@_by_table
def elu(out: QParams, x: QParams) -> Array:
    return tabulated(lambda values: np.where(values < 0, c_function("expm1f")(values), values), out, x)


@integer_kernel
@_by_table
def gelu(out: QParams, x: QParams, *, approximate: bool = False) -> Array:
    def curve(v: Array) -> Array:
        if approximate:
            return np.asarray(0.5 * v * (1 + c_function("tanhf")(math.sqrt(2 / math.pi) * (v + 0.044715 * v * v * v))))
        return 0.5 * v * c_function("erfcf")(v * -math.sqrt(0.5))

    return tabulated(curve, out, x)


def _sigmoid(x: QParams, bits: int, highest: int) -> tuple[Array, Array]:
    """For every 16-bit value, whether it is negative, and the table at its magnitude with `bits` more bits."""
    factor, doublings = x.scale * 3 * 4096, 0
    while factor <= 32767 / 2 and doublings <= 30:
        factor, doublings = 2 * factor, doublings + 1
    place = every_centered(x) * int(factor) + (1 << doublings >> 1) >> doublings
    entry, share = np.divmod(np.abs(place), 1 << bits)
    between = (_SIGMOID.take(entry, mode="clip") << bits) + share * np.diff(_SIGMOID).take(entry, mode="clip")
    return place < 0, np.where(entry < 255, between, highest)


@integer_kernel
@_by_table
def logistic(out: QParams, x: QParams) -> Array:
    if x.dtype != "i16":
        return tabulated(lambda values: 1 / (1 + c_function("expf")(-values)), out, x)
    is_negative, value = _sigmoid(x, 9, 32767 << 10)
    return np.where(is_negative, 2**25 - value + 511, value + 512) >> 10


@integer_kernel
@_by_table
def tanh(out: QParams, x: QParams) -> Array:
    if x.dtype != "i16":
        return tabulated(c_function("tanhf"), out, x)
    is_negative, value = _sigmoid(x, 8, 65535 << 8)
    return np.asarray(np.where(is_negative, 2**23 - value + 127, value - 2**23 + 128) >> 8)
