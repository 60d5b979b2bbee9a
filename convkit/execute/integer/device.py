"""The arithmetic of a device that declares its rounding: each result is computed exactly, and rounded once.

Doubles hold every sum of a layer exactly. With scales that are powers of two, so they do every step after it.
"""

from collections.abc import Mapping

import numpy as np

from ...ir import INTEGER_LIMITS, NUMPY_TYPES, Array, Op, Tensor
from ..elementwise import CLAMPS
from ..registry import KERNELS, ArrayKernel, require
from .fixed_point import rounded

ROUNDINGS: dict[str, ArrayKernel] = {
    "half_up": lambda steps: np.floor(steps + 0.5),
    "half_away": rounded,
    "half_even": np.rint,
    "floor": np.floor,
}
# The operands whose products a layer adds up.
_FACTORS = dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "BATCH_MATMUL"), (0, 1))
_FACTORS["TRANSPOSE_CONV"] = (2, 1)
_CONVERSIONS = ("QUANTIZE", "DEQUANTIZE")
_FINEST = 2.0**-32  # of a step; what is less comes from dividing doubles, and must not break a tie


def has_device_kernel(op: Op) -> bool:
    return bool(op.outputs and op.outputs[0].arithmetic) and (op.kind in KERNELS or op.kind in _CONVERSIONS)


def run_on_device(op: Op, options: Mapping[str, object], *arrays: Array | None) -> Array:
    result = op.outputs[0]
    assert result.arithmetic is not None
    if op.kind in _FACTORS:
        steps = _layer_steps(op, options, arrays)
    else:
        reals = list(map(_real, op.inputs, arrays))
        exact = np.asarray(reals[0] if op.kind in _CONVERSIONS else KERNELS[op.kind](*reals, **options), np.float64)
        if not result.quantization:
            return exact.astype(NUMPY_TYPES[result.dtype])
        steps = np.rint(exact / _scales(result).item() / _FINEST) * _FINEST
    codes = ROUNDINGS[result.arithmetic.rounding](np.nan_to_num(steps)) + result.qparams.zero_point
    return np.asarray(np.clip(codes, *INTEGER_LIMITS[result.dtype])).astype(NUMPY_TYPES[result.dtype])


def _layer_steps(op: Op, options: Mapping[str, object], arrays: tuple[Array | None, ...]) -> Array:
    """The sums with their bias, times the ratio of the scales, and clamped by the fused activation."""
    result, activation = op.outputs[0], str(options.get("activation", "NONE"))
    require(activation in (*CLAMPS, "NONE"), f"the device cannot fuse the activation {activation}")
    linear = {name: value for name, value in options.items() if name != "activation"}
    sums = np.asarray(KERNELS[op.kind](*map(_centered, op.inputs, arrays), **linear))
    if bits := result.arithmetic and result.arithmetic.accumulator:
        fits = -(2 ** (bits - 1)) <= sums.min(initial=0) and sums.max(initial=0) < 2 ** (bits - 1)
        require(fits, f"a sum overflows the accumulator of {bits} bits")
    x, weights = (_scales(op.inputs[i]) for i in _FACTORS[op.kind])
    step = _scales(result).item()
    low, high = CLAMPS.get(activation, (-np.inf, np.inf))
    return np.asarray(np.clip(sums * (x * weights / step), low / step, high / step))


def _scales(x: Tensor | None) -> Array:
    if x is None or x.quantization is None:
        raise ValueError("it cannot mix quantized and plain operands in this way")
    return x.quantization.scale.astype(np.float32).astype(np.float64)


def _centered(x: Tensor | None, array: Array | None) -> Array | None:
    if x is None or array is None or x.quantization is None:
        return array
    return np.asarray(array.astype(np.float64) - x.quantization.broadcast(array.ndim)[1])


def _real(x: Tensor | None, array: Array | None) -> Array | None:
    centered = _centered(x, array)
    if x is None or centered is None or x.quantization is None:
        return array
    return np.asarray(centered * x.quantization.broadcast(centered.ndim)[0].astype(np.float32))
