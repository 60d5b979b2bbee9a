"""Quantizes the constant operands of integer kernels."""

import numpy as np

from ...ir import NUMPY_TYPES, Array, QParams, Quantization, Tensor
from ...language.specs.quantization import QuantizationSpec
from ..calibrate.observer import MASK_MAGNITUDE
from .weights import QuantizedWeights

_MOST_OVERSHOOT = 64  # times its range; further out, a product overflows before it is clamped
_LARGEST_BIAS = {"i32": 2.0**30, "i64": 2.0**38}  # leaves the accumulator room for the products
_LARGEST_SUM = {"i32": 2.0**30, "i64": 2.0**46}  # a 64-bit sum is multiplied by 15 more bits


def quantize_layer(weights: QuantizedWeights, axis: int, x: QParams, form: QuantizationSpec) -> dict[str, Tensor]:
    """The quantized filter and bias of a layer whose input has the parameters `x`."""
    dtype = form.bias[x.dtype]
    bias = (
        np.zeros(weights.scale.size, np.float32) if weights.bias is None else weights.bias
    )  # none would sum in 32 bits
    # A channel with tiny weights would need a bias beyond the accumulator.
    weights = _with_min_scale(weights, np.abs(bias) / (x.scale * _LARGEST_BIAS[dtype]))
    weights = _without_overflow(weights, axis, x, dtype)
    filter = weights.quantized(axis)
    assert filter.quantization is not None
    steps = filter.quantization.scale.astype(np.float64) * x.scale
    values = np.rint(bias / steps)
    if "i32" in form.other_bias.get(x.dtype, ()):  # several times faster, where no sum can wrap
        magnitudes = np.abs(np.moveaxis(weights.values, axis, 0).reshape(len(bias), -1)).sum(1, dtype=np.int64)
        dtype = "i32" if (magnitudes * 2**15 + np.abs(values)).max() < 2**31 else dtype
    stored = Tensor.of(values.astype(NUMPY_TYPES[dtype]))
    stored.quantization = Quantization.symmetric(steps)
    return {"filter": filter, "bias": stored}


def _without_overflow(weights: QuantizedWeights, axis: int, x: QParams, dtype: str) -> QuantizedWeights:
    """Raises the scales until no input can overflow the accumulator, as some 30,000 products can."""
    low, high = (abs(end) / x.scale for end in x.range)
    if weights.values.size // weights.scale.size * 2 ** (weights.bits - 1) * max(low, high) <= _LARGEST_SUM[dtype]:
        return weights
    rows = np.moveaxis(weights.values, axis, 0).reshape(weights.scale.size, -1)
    ups, downs = rows.clip(min=0).sum(1, dtype=np.int64), -rows.clip(max=0).sum(1, dtype=np.int64)
    reach = np.maximum(ups * high + downs * low, ups * low + downs * high)
    return _with_min_scale(weights, weights.scale.reshape(-1) * reach / _LARGEST_SUM[dtype])


def _with_min_scale(weights: QuantizedWeights, floor: Array) -> QuantizedWeights:
    """Requantizes the channels whose scale is below `floor`."""
    floor = floor.reshape(weights.scale.shape)
    if (floor <= weights.scale).all():
        return weights
    scale = np.maximum(weights.scale, floor if np.ptp(weights.scale) else floor.max()).astype(np.float32)
    return weights._replace(values=np.rint(weights.values * weights.scale / scale), scale=scale)


def constant_qparams(data: Array, dtype: str, adds: bool, result: QParams, operands: list[QParams]) -> QParams:
    """The parameters of a constant. A mask's huge values are clipped to what can still change the result."""
    low, high = float(np.min(data, initial=0)), float(np.max(data, initial=0))
    if max(-low, high) > MASK_MAGNITUDE:
        spans = [qparams.range[1] - qparams.range[0] for qparams in (result, *operands)]
        reach = sum(spans) if adds else _MOST_OVERSHOOT * spans[0] / spans[-1]
        low, high = max(low, -reach), min(high, reach)
    return QParams.from_range(low, high, dtype)


def quantize_constant(data: Array, qparams: QParams) -> Tensor:
    return Tensor(qparams.dtype, data.shape, qparams.quantize(data), quantization=qparams.quantization)
