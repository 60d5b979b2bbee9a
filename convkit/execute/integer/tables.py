"""Builds the tables by which the runtime computes nonlinear functions of quantized values."""

import ctypes
import os
from collections.abc import Callable
from functools import cache
from typing import TypeAlias

import numpy as np

from ...ir import Array, QParams
from .fixed_point import rounded, saturated, wrapped
from .operands import (
    every_centered,
)

Curve: TypeAlias = Callable[[Array], Array]

_SEGMENTS = 512


@cache
def c_function(name: str) -> Curve:
    """A float32 function of the C library. The runtime's tables inherit its rounding, which is not numpy's."""
    function = getattr(ctypes.CDLL("ucrtbase" if os.name == "nt" else None), name)
    function.argtypes, function.restype = [ctypes.c_float], ctypes.c_float
    return lambda x: np.array([function(value) for value in x.tolist()], np.float32)


def knots(curve: Curve, source: QParams, result: QParams, real: type[np.floating] = np.float32) -> Array:
    """The ends of 512 straight segments, each moved by half of the error at its segment's middle."""
    first, last, low, high = (
        real(qparams.scale) * real(end - qparams.zero_point) for qparams in (source, result) for end in (-32768, 32767)
    )
    width, gain = (last - first) / _SEGMENTS, 65536 / (high - low)
    places = first + np.arange(_SEGMENTS + 1, dtype=real) * width
    ends, middles = curve(places) * gain, rounded(curve(places[:-1] + width / 2) * gain)
    starts = rounded(ends[:-1])
    starts -= rounded((rounded((ends[1:] + starts) / 2) - middles) / 2)
    values = np.append(starts, rounded(curve(np.array([last])) * gain))
    return np.asarray(saturated(np.nan_to_num(values), 16), np.int64)


def interpolated(table: Array, x: Array) -> Array:
    segment = _SEGMENTS // 2 + (x >> 7)
    slope = wrapped(np.diff(table), np.int16)[segment]
    return wrapped(table[segment] + (slope * (x & 127) + 64 >> 7), np.int16)


def tabulated(curve: Curve, out: QParams, x: QParams) -> Array:
    """A float32 function's centered result for every operand value: sampled for 8 bits, and interpolated for 16."""
    if x.dtype == "i16":
        return interpolated(knots(curve, x, out), every_centered(x))
    values = curve(every_centered(x).astype(np.float32) * np.float32(x.scale))
    return np.asarray(rounded(values * (1 / np.float32(out.scale))))
