"""How a layer with integer weights rounds its float operand to 8 bits, each time it runs."""

from typing import Any

import numpy as np

from ...ir import Array
from .fixed_point import rounded


def coarsened(x: Array, axes: int | tuple[int, ...], symmetric: bool = False) -> Any:
    """`x` on a grid that spans its range along `axes`, and zero."""
    low, high = (find(x, axes, keepdims=True, initial=0).astype(np.float64) for find in (np.min, np.max))
    if symmetric:
        reach = np.where(low == high, 1, np.maximum(-low, high)).astype(np.float32)
        return rounded(x * (127 / reach)) * (reach / 127)
    scale = np.where(low == high, 1, (high - low) / 255)
    zero, scale = rounded(-128 - low / scale).astype(np.float32), scale.astype(np.float32)
    return (rounded(zero + x * (1 / scale)).clip(-128, 127) - zero) * scale
