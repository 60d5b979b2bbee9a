"""Turns float constants into codes that an integer kernel can take."""

import numpy as np

from ..ir import NUMPY_TYPES, Array, Deferred, QParams, Quantization, Tensor
from ..language.specs.quantization import QuantizationSpec
from .grids import HUGE
from .layers import Layer

_MOST_OVERSHOOT = 64  # times its range; further out, a product overflows before it is clamped
_LARGEST_BIAS = {"i32": 2.0**30, "i64": 2.0**38}  # leaves the accumulator room for the products
_LARGEST_SUM = {"i32": 2.0**30, "i64": 2.0**46}  # a 64-bit sum is multiplied by 15 more bits


def coded_filter(layer: Layer, axis: int) -> Tensor:
    scale = layer.scale.reshape(-1).astype(np.float32)
    scale = scale if np.ptp(scale) else scale[:1]
    tensor = Tensor.of(layer.codes.astype(np.int8, copy=False))
    tensor.quantization = Quantization(scale, np.zeros(scale.size, np.int64), axis % layer.codes.ndim, layer.bits)
    return tensor


def packed_filter(layer: Layer) -> Tensor:
    """A float filter that is stored as the layer's codes."""
    shape = layer.codes.shape
    parts = layer.codes, np.broadcast_to(layer.scale, shape), np.broadcast_to(np.int8(0), shape)
    return Tensor("f32", shape, Deferred(lambda: layer.filter, 1), packed=tuple(map(Tensor.of, parts)))


def coded_layer(layer: Layer, axis: int, x: QParams, form: QuantizationSpec) -> dict[str, Tensor]:
    """The filter and the bias for an input on the grid `x`."""
    dtype = form.bias[x.dtype]
    bias = np.zeros(layer.scale.size, np.float32) if layer.bias is None else layer.bias  # none would sum in 32 bits
    layer = _no_finer_than(layer, np.abs(bias) / (x.scale * _LARGEST_BIAS[dtype]))
    layer = _with_room_for_sums(layer, axis, x, dtype)
    filter = coded_filter(layer, axis)
    assert filter.quantization is not None
    steps = filter.quantization.scale.astype(np.float64) * x.scale
    codes = np.rint(bias / steps)
    if "i32" in form.other_bias.get(x.dtype, ()):  # several times faster, where no sum can wrap
        weights = np.abs(np.moveaxis(layer.codes, axis, 0).reshape(len(bias), -1)).sum(1, dtype=np.int64)
        dtype = "i32" if (weights * 2**15 + np.abs(codes)).max() < 2**31 else dtype
    stored = Tensor.of(codes.astype(NUMPY_TYPES[dtype]))
    stored.quantization = Quantization(steps.astype(np.float32), np.zeros(steps.size, np.int64))
    return {"filter": filter, "bias": stored}


def _with_room_for_sums(layer: Layer, axis: int, x: QParams, dtype: str) -> Layer:
    """Over some 30,000 products, an accumulator can wrap. Coarser weights keep it from that on any input."""
    low, high = (abs(end) / x.scale for end in x.range)
    if layer.codes.size // layer.scale.size * 2 ** (layer.bits - 1) * max(low, high) <= _LARGEST_SUM[dtype]:
        return layer
    rows = np.moveaxis(layer.codes, axis, 0).reshape(layer.scale.size, -1)
    ups, downs = rows.clip(min=0).sum(1, dtype=np.int64), -rows.clip(max=0).sum(1, dtype=np.int64)
    reach = np.maximum(ups * high + downs * low, ups * low + downs * high)
    return _no_finer_than(layer, layer.scale.reshape(-1) * reach / _LARGEST_SUM[dtype])


def _no_finer_than(layer: Layer, floor: Array) -> Layer:
    """A channel with tiny weights would need a bias beyond the accumulator, so its steps are made coarser."""
    floor = floor.reshape(layer.scale.shape)
    if (floor <= layer.scale).all():
        return layer
    scale = np.maximum(layer.scale, floor if np.ptp(layer.scale) else floor.max()).astype(np.float32)
    return layer._replace(codes=np.rint(layer.codes * layer.scale / scale), scale=scale)


def constant_grid(data: Array, dtype: str, adds: bool, result: QParams, operands: list[QParams]) -> QParams:
    """A mask's huge values are cut to what can still make a difference to the result."""
    low, high = float(np.min(data, initial=0)), float(np.max(data, initial=0))
    if max(-low, high) > HUGE:
        spans = [grid.range[1] - grid.range[0] for grid in (result, *operands)]
        reach = sum(spans) if adds else _MOST_OVERSHOOT * spans[0] / spans[-1]
        low, high = max(low, -reach), min(high, reach)
    return QParams.from_range(low, high, dtype)


def coded_constant(data: Array, grid: QParams) -> Tensor:
    tensor = Tensor.of(grid.quantize(data))
    tensor.quantization = grid.quantization
    return tensor
