"""Integer kernels of one operand. Each works out its result for every code, and then looks the elements up."""

import math
from collections.abc import Callable
from functools import lru_cache, partial, wraps
from typing import Any

import numpy as np

from ...ir import Array
from ..elementwise import CLAMPS
from ..registry import Kernel, extremes, require
from .codes import INTEGER_KERNELS, Codes, Grid, integer_kernel
from .fixed_point import Multiplier, halved, inverse_root, rounded, saturated
from .tables import c_function, tabulated

_MOST_TABLES = 128  # kept for each op, since every sample asks for the same ones
# The runtime's table of logistic(j / 24) in Q16 is one above the rounded value at these places.
_RAISED = (
    4, 8, 12, 14, 15, 16, 17, 19, 20, 21, 22, 25, 27, 28, 29, 30, 31, 33, 34, 35, 37, 39, 40, 41, 43, 44, 45, 46,
    49, 50, 54, 62, 63, 64, 66, 82, 86, 93, 100, 103, 112, 116, 135, 255,
)  # fmt: skip
_SIGMOID = np.rint(65536 / (1 + np.exp(-np.arange(256) / 24))).astype(np.int64) + np.isin(range(256), _RAISED)


def _by_table(steps_of_every_code: Callable[..., Any]) -> Kernel:
    @lru_cache(_MOST_TABLES)
    def table(out: Grid, source: Grid, **options: Any) -> Array:
        return out.fill(np.asarray, steps_of_every_code(out, source, **options))

    @wraps(steps_of_every_code)
    def run(out: Grid, x: Codes, **options: Any) -> Array:
        return x.looked_up(table(out, Grid(x.dtype, x.scale, x.zero), **options))

    return run


def _without_negatives(kernel: Kernel) -> Kernel:
    @wraps(kernel)
    def run(out: Grid, x: Codes) -> Any:
        require(x.data.min(initial=x.zero) >= x.zero, "the runtime fails on a negative quantized operand")
        return kernel(out, x)

    return run


def _clamped(out: Grid, x: Grid, *, bounds: tuple[float, ...] = ()) -> Any:
    low, high = out.limits(*bounds)
    return Multiplier.of(x.scale / out.scale)(x.every_step()).clip(low - out.zero, high - out.zero)


_requantized = _by_table(_clamped)
INTEGER_KERNELS.update(
    {kind: partial(_requantized, bounds=bounds) for kind, bounds in (CLAMPS | {"RELU_0_TO_1": (0, 1)}).items()}
)


@integer_kernel
def quantize(out: Grid, x: Codes | Array, *, to: str) -> Any:
    if isinstance(x, Codes):
        return _requantized(out, x)

    def steps(values: Array) -> Array:
        nearest = rounded(values / np.float32(out.scale))
        return np.where(np.abs(nearest) < 2**31, nearest, -np.inf)  # as x86 converts what int32 cannot hold

    return out.fill(steps, x)


@integer_kernel
def dequantize(out: Grid, x: Codes) -> Array:
    return x.real()


@integer_kernel
@_by_table
def abs_(out: Grid, x: Grid) -> Any:
    return Multiplier.of(x.scale / out.scale)(np.abs(x.every_step()))


@integer_kernel
@_by_table
def leaky_relu(out: Grid, x: Grid, *, alpha: float) -> Any:
    steps = x.every_step()
    rising, leaking = (Multiplier.of(x.scale * slope / out.scale) for slope in (1, float(np.float32(alpha))))
    return np.where(steps >= 0, rising(steps), leaking(steps))


@integer_kernel
@_by_table
def hard_swish(out: Grid, x: Grid) -> Any:
    """In 16-bit arithmetic, with 7 more bits than the operand has."""
    fine, fine_scale = x.every_step() << 7, np.float32(x.scale) / 128
    to_gate, to_result = (Multiplier.of(fine_scale / np.float32(scale)) for scale in (3 / 32768, out.scale))
    require(to_result.exponent <= 0, "the scale of the result is too small")

    def scaled(values: Array, multiplier: Multiplier) -> Any:
        return values * multiplier.short_fraction + (1 << 14) >> 15

    if to_gate.exponent > 0:
        gate = saturated(scaled(saturated(fine << to_gate.exponent - 1, 16), to_gate) << 1, 16)
    else:
        gate = halved(scaled(fine, to_gate), -to_gate.exponent)
    product = (gate + 32768 >> 1) * scaled(fine, to_result)
    return halved(np.sign(product) * (np.abs(product) >> 15), -to_result.exponent)


@integer_kernel
@_without_negatives
@_by_table
def sqrt(out: Grid, x: Grid) -> Any:
    values = x.every_step().clip(0).astype(np.float32) * np.float32(x.scale)
    return np.trunc(np.sqrt(values) / np.float32(out.scale))


@integer_kernel
@_without_negatives
@_by_table
def rsqrt(out: Grid, x: Grid) -> Any:
    if x.is_wide:
        highest = 32767 * np.float32(out.scale)
        return tabulated(lambda values: np.where(values > 0, 1 / np.sqrt(values), highest), out, x)
    steps = x.every_step().clip(0)
    root, scale = inverse_root(steps), Multiplier.of(1 / float(np.sqrt(np.float32(x.scale)) * np.float32(out.scale)))
    fine = Multiplier(root.fraction, root.exponent + 20)(np.ones_like(steps))
    return np.where(steps > 0, Multiplier(scale.fraction, scale.exponent - 20)(fine), 255)


@integer_kernel
@_by_table
def exp(out: Grid, x: Grid) -> Array:
    return tabulated(c_function("expf"), out, x)


@integer_kernel
@_by_table
def log(out: Grid, x: Grid) -> Array:
    lowest = (extremes(out.dtype)[0] - out.zero) * np.float32(out.scale)
    return tabulated(lambda values: np.where(values > 0, c_function("logf")(values), lowest), out, x)


@integer_kernel
@_by_table
def elu(out: Grid, x: Grid) -> Array:
    return tabulated(lambda values: np.where(values < 0, c_function("expm1f")(values), values), out, x)


@integer_kernel
@_by_table
def gelu(out: Grid, x: Grid, *, approximate: bool = False) -> Array:
    def curve(v: Array) -> Any:
        if approximate:
            return 0.5 * v * (1 + c_function("tanhf")(math.sqrt(2 / math.pi) * (v + 0.044715 * v * v * v)))
        return 0.5 * v * c_function("erfcf")(v * -math.sqrt(0.5))

    return tabulated(curve, out, x)


def _sigmoid(x: Grid, bits: int, highest: int) -> tuple[Array, Array]:
    """For every 16-bit code, whether it is negative, and the table at its magnitude with `bits` more bits."""
    factor, doublings = x.scale * 3 * 4096, 0
    while factor <= 32767 / 2 and doublings <= 30:
        factor, doublings = 2 * factor, doublings + 1
    place = x.every_step() * int(factor) + (1 << doublings >> 1) >> doublings
    entry, share = np.divmod(np.abs(place), 1 << bits)
    between = (_SIGMOID.take(entry, mode="clip") << bits) + share * np.diff(_SIGMOID).take(entry, mode="clip")
    return place < 0, np.where(entry < 255, between, highest)


@integer_kernel
@_by_table
def logistic(out: Grid, x: Grid) -> Array:
    if not x.is_wide:
        return tabulated(lambda values: 1 / (1 + c_function("expf")(-values)), out, x)
    is_negative, value = _sigmoid(x, 9, 32767 << 10)
    return np.where(is_negative, 2**25 - value + 511, value + 512) >> 10


@integer_kernel
@_by_table
def tanh(out: Grid, x: Grid) -> Any:
    if not x.is_wide:
        return tabulated(c_function("tanhf"), out, x)
    is_negative, value = _sigmoid(x, 8, 65535 << 8)
    return np.where(is_negative, 2**23 - value + 127, value - 2**23 + 128) >> 8
