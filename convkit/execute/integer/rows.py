"""Integer kernels that normalize each row along the last axis."""

import numpy as np

from ...ir import Array, QParams
from ..registry import require
from . import fixed_point
from .fixed_point import Multiplier, bit_length, halved, inverse_root, reciprocal, saturated, times
from .operands import QuantizedArray, from_centered, integer_kernel
from .tables import interpolated, knots

_UNIT = QParams("i16", float(np.float32(2 / 65535)), 0)
_EXP = knots(np.exp, QParams("i16", float(np.float32(10 / 65535)), 32767), _UNIT, np.float64)
_INVERSE = knots(lambda x: 1 / (1 + x), QParams("i16", float(np.float32(1 / 65535)), -32768), _UNIT, np.float64)


def _gaps(rows: Array) -> Array:
    """How far each value lies below the largest of its row."""
    return np.asarray(np.subtract(rows.max(-1, keepdims=True, initial=np.iinfo(rows.dtype).min), rows, dtype=np.intp))


def _exponents(scale: float) -> tuple[Multiplier, Array, Array]:
    """For 8-bit gaps: what makes them Q26, those that still fit as Q26, and the exponential of each as Q31."""
    require(scale * 2**26 > 1, "the runtime aborts on so small a scale")
    to_q26 = Multiplier.of(min(scale * 2**26, fixed_point.ONE))
    exponents = to_q26(-np.arange(min((31 << 26) >> int(to_q26.exponent), 255) + 1))
    return to_q26, exponents, np.pad(fixed_point.exp(exponents), (0, 256 - len(exponents)))


@integer_kernel
def softmax(out: QParams, x: QuantizedArray, *, beta: float = 1.0) -> Array:
    require(x.data.ndim, "the operand needs at least one axis")
    scale = x.scale * float(np.float32(beta))
    return _softmax_16_bit(out, x, scale) if x.data.itemsize == 2 else _softmax_8_bit(out, x, scale)


def _softmax_8_bit(out: QParams, x: QuantizedArray, scale: float) -> Array:
    *_, powers = _exponents(scale)

    def centered(rows: Array) -> Array:
        gaps = _gaps(rows)
        total = halved(powers, 12)[gaps].sum(-1, keepdims=True)
        require((total < 512 << 19).all(), "the reference kernel aborts when a row's exponentials sum to 512")
        length = bit_length(total)
        return halved(times(powers[gaps], reciprocal(total << 32 - length)), length + 3)

    return from_centered(out, centered, x.data)


def _softmax_16_bit(out: QParams, x: QuantizedArray, scale: float) -> Array:
    powers = interpolated(_EXP, saturated(Multiplier.of(scale / (10 / 65535))(-np.arange(65536)) + 32767, 16))

    def centered(rows: Array) -> Array:
        terms = powers[_gaps(rows)]
        total = terms.sum(-1, keepdims=True)
        require((total < 2**31).all(), "the sum of a row's exponentials overflows")
        length = bit_length(total)
        inverse = interpolated(_INVERSE, saturated(((total << 31 - length) + 2**13 >> 14) - 98304, 16))
        return np.asarray(terms * inverse + (1 << length - 2) >> length - 1)

    return from_centered(out, centered, x.data)


@integer_kernel
def log_softmax(out: QParams, x: QuantizedArray) -> Array:
    to_q26, exponents, powers = _exponents(x.scale)
    from_q26 = Multiplier.of(2.0 ** (31 - to_q26.exponent) / to_q26.fraction)

    def centered(rows: Array) -> Array:
        gaps = _gaps(rows)
        total = halved(powers, 12)[gaps].sum(-1, keepdims=True)
        require((total < 2**31).all(), "the sum of a row's exponentials overflows")
        logarithm = fixed_point.log(total)
        fits = gaps < np.minimum(len(exponents), -from_q26(logarithm - 2**31))
        return np.where(fits, halved(exponents.take(gaps, mode="clip") - logarithm, 22), -255)

    return from_centered(out, centered, x.data)


@integer_kernel
def l2_normalization(out: QParams, x: QuantizedArray) -> Array:
    def centered(rows: Array) -> Array:
        total = np.square(rows).sum(-1, keepdims=True)
        require((total < 2**31).all(), "the sum of a row's squares overflows")
        root = inverse_root(total)
        return Multiplier(root.fraction, root.exponent + 7)(rows)

    return from_centered(out, centered, x.centered())
