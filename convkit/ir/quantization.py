"""Affine quantization: real = scale * (quantized - zero_point).

A tensor carries a `Quantization`, which is per tensor, per channel or per block. `QParams` is the per-tensor case in
plain numbers, which can be compared and hashed. Both convert values with the functions at the end of this file.
"""

import math
from typing import NamedTuple, TypeAlias

import numpy as np

from .dtypes import INTEGER_LIMITS, NUMPY_TYPES, Array

Range: TypeAlias = tuple[float, float]
UNBOUNDED: Range = (-math.inf, math.inf)
_SMALLEST_RANGE = 1e-12
BLOCK_SCALE_LIMITS = 2.0**-24, 65280.0  # the positive numbers that both float16 and bfloat16 hold lie between these


class Quantization(NamedTuple):
    """A tensor's scales and zero points: one pair in all, or one per index of `axis`.

    With a `block`, it is a symmetric 4-bit matrix, and `scale` is [rows, blocks in a row].
    """

    scale: Array
    zero_point: Array
    axis: int = 0
    bits: int = 8  # 4 for an i8 constant whose values the file packs two to a byte
    block: int = 0  # how many neighbours in a row share a scale

    @classmethod
    def symmetric(cls, scale: Array, axis: int = 0, bits: int = 8) -> "Quantization":
        return cls(scale.astype(np.float32).ravel(), np.zeros(scale.size, np.int64), axis, bits)

    @classmethod
    def in_blocks(cls, scale: Array, block: int) -> "Quantization":
        return cls(np.asarray(scale, np.float32), np.zeros(1, np.int64), 0, 4, block)

    def broadcast(self, rank: int) -> tuple[Array, Array]:
        """The scales and zero points, shaped to broadcast against a tensor of that rank."""
        if self.block:
            return self.scale.repeat(self.block, -1), self.zero_point
        shape = [-1 if i == self.axis % rank else 1 for i in range(rank)] if self.scale.size > 1 else []
        return self.scale.reshape(shape), self.zero_point.reshape(shape)

    def quantize(self, real: Array, dtype: str) -> Array:
        scale, zero_point = self.broadcast(real.ndim)
        return quantize(real, scale.astype(np.float64), zero_point, dtype)

    def dequantize(self, quantized: Array) -> Array:
        return dequantize(quantized, *self.broadcast(quantized.ndim))


class Arithmetic(NamedTuple):
    """How a device computes a quantized result: exactly, and then rounded once."""

    rounding: str  # half_up, half_away, half_even or floor
    accumulator: int | None = None  # the bits that a layer's sums have


class QParams(NamedTuple):
    """Per-tensor quantization parameters, with the integer type that they are for."""

    dtype: str
    scale: float
    zero_point: int

    @classmethod
    def from_range(cls, low: float, high: float, dtype: str) -> "QParams":
        """The smallest scale that covers the range and represents zero exactly. 16 bits are symmetric."""
        low, high = min(low, 0.0), max(high, 0.0)
        least, most = INTEGER_LIMITS[dtype]
        if high - low < _SMALLEST_RANGE:
            high = 1.0
        if dtype == "i16":
            return cls(dtype, float(np.float32(max(-low, high) / most)), 0)
        scale = float(np.float32((high - low) / (most - least)))
        return cls(dtype, scale, min(least + round(-low / scale), most))

    @classmethod
    def symmetric_int8(cls, magnitude: float) -> "QParams":
        """The smallest scale that covers plus and minus `magnitude` with a zero point of 0."""
        magnitude = magnitude if magnitude >= _SMALLEST_RANGE else 1
        return cls("i8", float(np.float32(magnitude / INTEGER_LIMITS["i8"][1])), 0)

    @classmethod
    def power_of_two(cls, low: float, high: float, dtype: str) -> "QParams":
        """Covers the range with a scale that is a power of two, so that small whole numbers stay exact."""
        scale = 2.0 ** math.ceil(math.log2(cls.from_range(low, high, dtype).scale))
        return cls(dtype, scale, 0 if dtype == "i16" else INTEGER_LIMITS[dtype][0] + round(-low / scale))

    def in_type(self, dtype: str) -> "QParams":
        """The parameters for the same range in another integer type, or as near as that allows."""
        if "i16" in (self.dtype, dtype) and self.dtype != dtype:
            return QParams.from_range(*self.range, dtype)
        return QParams(dtype, self.scale, self.zero_point - INTEGER_LIMITS[self.dtype][0] + INTEGER_LIMITS[dtype][0])

    def conformed(self, symmetric: bool, power_of_two: bool) -> "QParams":
        """Parameters that cover the same range, with a zero point in the middle or a power of two as the scale."""
        (least, most), (low, high), own = INTEGER_LIMITS[self.dtype], self.range, self
        middle = (least + most + 1) // 2
        if symmetric and self.zero_point != middle:
            scale = max(low / (least - middle), high / (most - middle))
            own = QParams(self.dtype, float(np.float32(scale)), middle)
            power_of_two |= math.frexp(self.scale)[0] == 0.5  # which keeps whole numbers exact
        return own._replace(scale=float(next_power_of_two(own.scale))) if power_of_two else own

    def with_min_scale(self, scale: float) -> "QParams":
        return self._replace(scale=max(self.scale, float(np.float32(scale))))

    @property
    def range(self) -> Range:
        """The least and the largest real value that can be represented."""
        least, most = INTEGER_LIMITS[self.dtype]
        return (least - self.zero_point) * self.scale, (most - self.zero_point) * self.scale

    @property
    def quantization(self) -> Quantization:
        return Quantization(np.array([self.scale], np.float32), np.array([self.zero_point], np.int64))

    def quantize(self, real: Array) -> Array:
        return quantize(real, self.scale, self.zero_point, self.dtype)

    def dequantize(self, quantized: Array) -> Array:
        return dequantize(quantized, self.scale, self.zero_point)

    def fake_quantize(self, real: Array, clip: Range = UNBOUNDED) -> Array:
        """Clips, quantizes and dequantizes again, without leaving float."""
        least, most = (limit - self.zero_point for limit in INTEGER_LIMITS[self.dtype])
        steps = _steps(real, self.scale, max(least, clip[0] / self.scale), min(most, clip[1] / self.scale))
        steps *= np.float32(self.scale)
        return steps


def next_power_of_two(scale: Array | float) -> Array:
    """The least power of two that is not below each scale."""
    fraction, exponent = np.frexp(scale)
    return np.asarray(np.ldexp(np.float32(1), exponent - (fraction == 0.5)))


def quantize(real: Array, scale: Array | float, zero_point: Array | int, dtype: str) -> Array:
    """Rounds to the nearest quantized value, ties to even, and saturates at the limits of `dtype`."""
    least, most = (limit - np.asarray(zero_point, np.int64) for limit in INTEGER_LIMITS[dtype])
    return np.asarray(_steps(real, scale, least, most) + zero_point).astype(NUMPY_TYPES[dtype])


def dequantize(quantized: Array, scale: Array | float, zero_point: Array | int) -> Array:
    """The real values, in float32."""
    return np.asarray(np.subtract(quantized, zero_point, dtype=np.float32) * scale, np.float32)


def as_bfloat16(x: Array) -> Array:
    """Rounds finite float32 numbers to 8 significant bits, ties to even, as XNNPACK does to the scales of blocks."""
    bits = np.asarray(x, np.float32).view(np.uint32)
    return np.asarray((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)


def as_block_scales(scale: Array) -> Array:
    """The nearest positive scales that the file's float16 and XNNPACK's bfloat16 both hold exactly."""
    least, most = BLOCK_SCALE_LIMITS
    whole = np.rint(as_bfloat16(np.clip(scale, least, most)) / np.float32(least))  # float16 has no finer steps
    return np.asarray(whole * np.float32(least))


def _steps(real: Array, scale: Array | float, least: Array | float, most: Array | float) -> Array:
    """The nearest whole multiples of the scale, as floats."""
    with np.errstate(over="ignore"):
        steps: Array = np.asarray(real * np.asarray(1 / scale, np.float32))
    steps.clip(np.asarray(least, steps.dtype), np.asarray(most, steps.dtype), out=steps)
    return np.rint(steps, out=steps)
