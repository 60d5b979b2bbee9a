"""The runtime's 32-bit fixed-point arithmetic, on int64 arrays. Qn is a number with n fraction bits."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...ir import Array

ONE = 2**31 - 1  # as near as Q31 comes


def rounded(x: Array) -> Array:
    """Rounds ties away from zero. Adding the largest number below a half never rounds a smaller fraction up."""
    return np.asarray(np.trunc(x + np.copysign(np.nextafter(x.dtype.type(0.5), x.dtype.type(0)), x)))


def _q31(value: float) -> int:
    return round(value * 2**31)


def saturated(x: Array, bits: int = 32) -> Array:
    return np.clip(x, -(1 << bits - 1), (1 << bits - 1) - 1)


def wrapped(x: Array, dtype: type[np.integer] = np.int32) -> Array:
    return x.astype(dtype).astype(np.int64)


def times(a: Array, b: Array | int) -> Array:
    """A product that keeps the fraction bits of `a` if `b` is Q31. Ties go up."""
    product: Array = a * b
    product += 1 << 30
    product >>= 31
    return product


def halved(x: Array, count: Array | int) -> Array:
    """x / 2**count, with ties away from zero."""
    result = (x >> 63) * (count > 0)
    result += x
    result += 1 << count >> 1
    result >>= count
    return result


def quotient(x: Array, divisor: Array) -> Array:
    """x / divisor for a positive divisor, with ties away from zero."""
    return np.asarray(np.sign(x) * ((np.abs(x) + divisor // 2) // divisor))


def bit_length(x: Array) -> Array:
    return np.frexp(x)[1].astype(np.int64)


@dataclass
class Multiplier:
    """A real factor, or an array of them, as a Q31 fraction times a power of two."""

    fraction: Array
    exponent: Array

    @classmethod
    def of(cls, factor: Array | float | np.floating) -> "Multiplier":
        mantissa, exponent = np.frexp(np.asarray(factor, np.float64))
        fraction = rounded(mantissa * 2**31).astype(np.int64)
        carry = (fraction == 2**31).astype(np.int64)
        counts = exponent + carry >= -31
        return cls((fraction >> carry) * counts, (exponent + carry) * counts)

    def __call__(self, x: Array) -> Array:
        """Multiplies as the runtime does, rounding twice: after the fraction, and after the power of two."""
        if np.any(self.exponent > 0):
            x = wrapped(x << np.maximum(self.exponent, 0))
        sign_mask, halves, shift = self._one_shift
        product = x * self.fraction
        product += product >> 63 & sign_mask
        product += halves
        product >>= shift
        return product

    @cached_property
    def _one_shift(self) -> tuple[Array, Array, Array]:
        """What `halved(times(x, fraction), count)` adds and shifts by, when both are done at once."""
        count = np.maximum(-self.exponent, 0).astype(np.int64)
        return -(1 << 31) * (count > 0), (1 << 30) + (1 << count >> 1 << 31), 31 + count

    @property
    def short_fraction(self) -> Array:
        """The fraction as Q15."""
        return np.asarray(np.minimum(self.fraction + (1 << 15) >> 16, 2**15 - 1))

    def wide(self, x: Array) -> Array:
        """Multiplies 64-bit sums, which leave room for only a short fraction."""
        return np.asarray(x * self.short_fraction + (1 << 14 - self.exponent) >> 15 - self.exponent)


def exp(x: Array) -> Array:
    """e**x from Q26, at most 0, to Q31: a series around -1/8, and a factor for each higher bit."""
    rest = x % 2**24 - 2**24
    t = (rest << 5) + 2**28
    square = times(t, t)
    series = t + halved(times(halved(times(square, square), 2) + times(square, t), _q31(1 / 3)) + square, 1)
    result = _q31(math.exp(-1 / 8)) + times(series, _q31(math.exp(-1 / 8)))
    for power in range(-2, 5):
        result = np.where(rest - x >> 26 + power & 1, times(result, _q31(math.exp(-(2**power)))), result)
    return np.where(x == 0, ONE, result)


def reciprocal(x: Array) -> Array:
    """1 / x from Q31 between 1 and 2 to Q31, by Newton's method."""
    half = x >> 1
    guess = round(2**29 * 48 / 17) + times(half, round(-(2**29) * 32 / 17))
    for _ in range(3):
        guess = guess + saturated(times(guess, 2**29 - times(half, guess)) << 2)
    return saturated(guess << 1)


def inverse_root(x: Array) -> Multiplier:
    """1 / sqrt(x) of integers, by Newton's method in Q28. 0 counts as 1."""
    pairs = (29 - bit_length(np.maximum(x, 2))) >> 1
    half = halved(np.where(pairs < 0, x >> -2 * pairs, x << 2 * pairs) >> 1, 1)
    guess: Array = np.full_like(x, 2**28)
    for _ in range(5):
        cube = saturated(times(times(guess, guess), guess) << 6)
        guess = saturated(times(guess, 3 << 27) - times(half, cube) << 3)
    fraction = times(guess, _q31(math.sqrt(0.5))) << np.maximum(pairs - 11, 0)
    return Multiplier(np.where(x > 1, fraction, ONE), np.where(x > 1, np.minimum(pairs - 11, 0), 0))


def log(x: Array) -> Array:
    """ln(x) from Q19, at least 1, to Q26: whole half-octaves, and a rational function of what is left."""
    root, quarter = 2**0.25, 1 << 23
    lowered = times(x, _q31(math.sqrt(0.5)))
    length, lowered_length = bit_length(x), bit_length(lowered)
    rest = np.minimum(
        saturated(times(x << 31 - length, _q31(math.sqrt(0.5))) << 1), saturated(x << 31 - lowered_length)
    )
    octaves = np.maximum((length - 20 << 25) + quarter, (lowered_length - 19 << 25) - quarter)
    middle, t = rest + _q31(1 / root) + 1 >> 1, 2 * (rest - _q31(1 / root))
    square = times(t, t)
    above = times(t, rest) + times(times(t, square), _q31(11 / 240 * root))
    below = times(middle, _q31(2 / root - root) + t + times(square, _q31(root / 20))) + times(t, _q31(root / 4))
    return saturated(times(octaves, _q31(math.log(2))) + times(halved(above, 6), reciprocal(below + 2**31)) << 1)
