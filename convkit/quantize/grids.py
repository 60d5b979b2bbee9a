"""Grids: the evenly spaced values that a quantized activation can take."""

import math
from typing import NamedTuple, TypeAlias

import numpy as np

from ..ir import INTEGER_LIMITS, NUMPY_TYPES, Array, Quantization, Tensor

Span: TypeAlias = tuple[float, float]
HEADROOM = {"i8": 1, "i16": 2}  # 16 bits can spare one for what the samples did not reach
HUGE = 4096  # a value beyond this may be a mask's, which only has to be large
_SMALLEST_SPAN = 1e-12


class Grid(NamedTuple):
    dtype: str
    scale: float
    zero_point: int

    @classmethod
    def spanning(cls, low: float, high: float, dtype: str) -> "Grid":
        """The finest grid that reaches both ends and holds zero exactly. A 16-bit one is symmetric."""
        low, high = min(low, 0.0), max(high, 0.0)
        least, most = INTEGER_LIMITS[dtype]
        if high - low < _SMALLEST_SPAN:
            high = 1.0
        if dtype == "i16":
            return cls(dtype, float(np.float32(max(-low, high) / most)), 0)
        scale = float(np.float32((high - low) / (most - least)))
        return cls(dtype, scale, min(least + round(-low / scale), most))

    @classmethod
    def centred(cls, reach: float) -> "Grid":
        """The finest 8-bit grid with a zero point of 0 that reaches this far both ways."""
        return cls("i8", float(np.float32((reach if reach >= _SMALLEST_SPAN else 1) / INTEGER_LIMITS["i8"][1])), 0)

    @classmethod
    def holding_whole_numbers(cls, low: float, high: float, dtype: str) -> "Grid":
        scale = 2.0 ** math.ceil(math.log2(cls.spanning(low, high, dtype).scale))
        return cls(dtype, scale, 0 if dtype == "i16" else INTEGER_LIMITS[dtype][0] + round(-low / scale))

    @classmethod
    def of(cls, tensor: Tensor) -> "Grid":
        assert tensor.quantization is not None
        return cls(tensor.dtype, tensor.quantization.scale.item(), tensor.quantization.zero_point.item())

    def in_type(self, dtype: str) -> "Grid":
        """The same values in another type, or as near as that allows."""
        if "i16" in (self.dtype, dtype) and self.dtype != dtype:
            return Grid.spanning(*self.ends, dtype)
        return Grid(dtype, self.scale, self.zero_point - INTEGER_LIMITS[self.dtype][0] + INTEGER_LIMITS[dtype][0])

    def no_finer_than(self, scale: float) -> "Grid":
        return self._replace(scale=max(self.scale, float(np.float32(scale))))

    @property
    def ends(self) -> Span:
        least, most = INTEGER_LIMITS[self.dtype]
        return (least - self.zero_point) * self.scale, (most - self.zero_point) * self.scale

    @property
    def quantization(self) -> Quantization:
        return Quantization(np.array([self.scale], np.float32), np.array([self.zero_point], np.int64))

    def steps(self, x: Array, within: Span = (-math.inf, math.inf)) -> Array:
        """How many steps from zero the nearest value of the grid is."""
        (least, most), (low, high) = INTEGER_LIMITS[self.dtype], (end / self.scale for end in within)
        with np.errstate(over="ignore"):
            steps: Array = np.asarray(x * np.float32(1 / self.scale))
        steps.clip(max(least - self.zero_point, low), min(most - self.zero_point, high), out=steps)
        return np.rint(steps, out=steps)

    def codes(self, x: Array) -> Array:
        return np.asarray(self.steps(x) + self.zero_point).astype(NUMPY_TYPES[self.dtype])

    def rounded(self, x: Array, within: Span = (-math.inf, math.inf)) -> Array:
        steps = self.steps(x, within)
        steps *= np.float32(self.scale)
        return steps


def real_values(tensor: Tensor, array: Array) -> Array:
    if tensor.quantization is None:
        return array
    scale, zero_point, axis, _ = tensor.quantization
    shape = [-1 if i == axis else 1 for i in range(array.ndim)] if scale.size > 1 else []
    steps = np.subtract(array, zero_point.reshape(shape), dtype=np.float32)
    return np.asarray(steps * scale.reshape(shape), np.float32)
