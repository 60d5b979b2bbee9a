"""Grids: the evenly spaced values that a quantized activation can take."""

from typing import NamedTuple

import numpy as np

from ..graph import INTEGER_LIMITS, Array, Quantization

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

    @property
    def ends(self) -> tuple[float, float]:
        least, most = INTEGER_LIMITS[self.dtype]
        return (least - self.zero_point) * self.scale, (most - self.zero_point) * self.scale

    @property
    def quantization(self) -> Quantization:
        return Quantization(np.array([self.scale], np.float32), np.array([self.zero_point], np.int64))

    def steps(self, x: Array) -> Array:
        """How many steps from zero the nearest value of the grid is."""
        least, most = INTEGER_LIMITS[self.dtype]
        with np.errstate(over="ignore"):
            steps: Array = np.asarray(x * np.float32(1 / self.scale))
        np.rint(steps, out=steps)
        return steps.clip(least - self.zero_point, most - self.zero_point, out=steps)

    def rounded(self, x: Array) -> Array:
        steps = self.steps(x)
        steps *= np.float32(self.scale)
        return steps
