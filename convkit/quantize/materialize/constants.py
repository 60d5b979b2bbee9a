"""Quantizes the constant operands of integer kernels."""

import numpy as np

from ...ir import NUMPY_TYPES, Array, QParams, Quantization, Tensor
from ...ir.quantization import next_power_of_two
from ...language.specs.quantization import QuantizationSpec
from ...language.specs.targets import QuantizationPolicy
from ..calibrate.observer import MASK_MAGNITUDE
from .weights import QuantizedWeights

_MOST_OVERSHOOT = 64  # times its range; further out, a product overflows before it is clamped
_LARGEST_BIAS = {"i32": 2.0**30, "i64": 2.0**38}  # leaves the accumulator room for the products
_LARGEST_SUM = {"i32": 2.0**30, "i64": 2.0**46}  # a 64-bit sum is multiplied by 15 more bits
_LEAST_GROWTH = 1.02  # of a scale whose sums do not fit yet


def quantize_layer(
    weights: QuantizedWeights, axis: int, x: QParams, form: QuantizationSpec, policy: QuantizationPolicy
) -> dict[str, Tensor]:
    """The quantized filter and bias of a layer whose input has the parameters `x`."""
    dtype = form.bias[x.dtype]
    bias = (
        np.zeros(weights.scale.size, np.float32) if weights.bias is None else weights.bias
    )  # none would sum in 32 bits
    # A channel with tiny weights would need a bias beyond the accumulator.
    largest_bias = np.abs(bias) if bias.size == weights.scale.size else np.full(weights.scale.size, np.abs(bias).max())
    weights = _with_min_scale(weights, largest_bias.ravel() / (x.scale * _LARGEST_BIAS[dtype]))
    weights = _in_format(_without_overflow(weights, axis, x, dtype), axis, x, largest_bias.ravel(), policy)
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
    return _with_min_scale(weights, weights.scale.reshape(-1) * _largest_sums(weights, axis, x) / _LARGEST_SUM[dtype])


def _largest_sums(weights: QuantizedWeights, axis: int, x: QParams) -> Array:
    """For each channel, what no input can take the magnitude of a sum beyond, nor that of any part of it."""
    low, high = (round(abs(end) / x.scale) for end in x.range)
    rows = np.moveaxis(weights.values, axis, 0).reshape(weights.scale.size, -1)
    ups, downs = rows.clip(min=0).sum(1, dtype=np.int64), -rows.clip(max=0).sum(1, dtype=np.int64)
    return np.asarray(np.maximum(ups * high + downs * low, ups * low + downs * high))


def _in_format(
    weights: QuantizedWeights, axis: int, x: QParams, bias: Array, policy: QuantizationPolicy
) -> QuantizedWeights:
    """Raises the scales until they are of the target's kind, and its accumulator holds every sum with its bias."""
    floor = weights.scale.reshape(-1)
    while True:
        raised = _with_min_scale(weights, next_power_of_two(floor) if policy.power_of_two else floor)
        if not policy.accumulator:
            return raised
        scale = raised.scale.reshape(-1).astype(np.float64)
        reach = _largest_sums(raised, axis, x) + np.ceil(bias / (x.scale * scale))
        excess = reach / (2 ** (policy.accumulator - 1) - 1)
        if not (excess > 1).any():
            return raised
        floor = np.where(excess > 1, scale * np.maximum(excess, _LEAST_GROWTH), scale)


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
