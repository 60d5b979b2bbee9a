"""Quantizes the weights of a network's layers: each on its own, or fitted to samples from the first to the last."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..execute import linear_view
from ..graph import Array, Op, Tensor
from . import rounding
from .calibration import Inputs, spread
from .network import Change, Network, Rounding, Values
from .rounding import Moments

_MOST_LIVE_BYTES = 2**30  # of all samples' activations at one layer, float and quantized
_MOST_ROW_ELEMENTS, _FEWEST_ROWS, _ROWS_PER_INPUT = 2**26, 3000, 10
_DEEPEST_FITTED = 2**13  # inputs to one output; the work grows with their cube
_CAUTION = 0.3  # how strongly refitted weights are drawn to the trained ones


class Layer(NamedTuple):
    codes: Array  # in the filter's shape
    scale: Array  # broadcasts against the codes
    bias: Array | None
    bits: int

    @property
    def filter(self) -> Array:
        return np.multiply(self.codes, self.scale, dtype=np.float32)

    def stand_in(self, network: Network, op: Op) -> Op:
        """The float op that computes what this layer does."""
        bias = None if self.bias is None else Tensor.of(self.bias)
        return Op(op.kind, network.with_operands(op, filter=Tensor.of(self.filter), bias=bias), [], op.options)

    def change(self, network: Network, op: Op) -> Change:
        return Change({}, {op: self.stand_in(network, op)})


class _Filter:
    """A layer's filter as a matrix with one row for each output."""

    def __init__(self, network: Network, op: Op) -> None:
        filter, bias = network.operand(op, "filter"), network.operand(op, "bias")
        assert filter is not None
        self.axis = network.table[op.kind].entry["facts"]["out_axis"]
        self._moved = np.moveaxis(filter.data, self.axis, 0)
        self.matrix, self.bias = self._moved.reshape(len(self._moved), -1), bias.data if bias else None

    def layer(self, codes: Array, scale: Array, bias: Array | None, bits: int) -> Layer:
        codes = codes.astype(np.int8).reshape(self._moved.shape)
        scale = np.broadcast_to(scale.reshape(-1), len(codes)).reshape(-1, *[1] * (codes.ndim - 1))
        return Layer(np.moveaxis(codes, 0, self.axis), np.moveaxis(scale, 0, self.axis), bias, bits)


def rounded(network: Network, op: Op, bits: int, per_channel: bool = True) -> Layer:
    filter = _Filter(network, op)
    scale = _scales(filter.matrix, bits, per_channel)
    return filter.layer(rounding.nearest(filter.matrix, scale, bits), scale, filter.bias, bits)


def _scales(weights: Array, bits: int, per_channel: bool) -> Array:
    scale = rounding.scales(weights, bits)
    return scale if per_channel else np.full_like(scale, scale.max())


def fitted(
    network: Network, bits: Mapping[Op, int], grids: Rounding, samples: list[Inputs], per_channel: bool = True
) -> dict[Op, Layer]:
    """Each layer gets the inputs of the quantized network so far, and aims at the results of the float one."""
    samples = spread(samples, max(_MOST_LIVE_BYTES // (2 * _live_bytes(network, samples[0])), 2))
    exact = [network.feed(sample) for sample in samples]
    rough = [{x: grids[x](array) if x in grids else array for x, array in values.items()} for values in exact]
    layers = {}
    for op in network.graph.ops:
        stand_in = None
        if op in bits:
            layers[op] = _fit(network, op, bits[op], exact, rough, per_channel)
            stand_in = layers[op].stand_in(network, op)
        for exact_values, rough_values in zip(exact, rough, strict=True):
            exact_values.update(zip(op.outputs, network.step(op, exact_values), strict=True))
            for x, array in zip(op.outputs, network.step(op, rough_values, stand_in), strict=True):
                rough_values[x] = exact_values[x] if x in network.choices else grids[x](array) if x in grids else array
            network.drop_spent(op, exact_values)
            network.drop_spent(op, rough_values)
    return layers


def _live_bytes(network: Network, sample: Inputs) -> int:
    values, peak = network.feed(sample), 1
    for op in network.graph.ops:
        values.update(zip(op.outputs, network.step(op, values), strict=True))
        peak = max(peak, sum(array.nbytes for array in values.values()))
        network.drop_spent(op, values)
    return peak


def _fit(network: Network, op: Op, bits: int, exact: list[Values], rough: list[Values], per_channel: bool) -> Layer:
    filter, x = _Filter(network, op), network.operand(op, "x")
    assert x is not None
    depth = filter.matrix.shape[1]
    is_comparable = not x.is_constant and all(
        a[x].size and a[x].shape == b[x].shape for a, b in zip(exact, rough, strict=True)
    )
    probe = linear_view(op, exact[0][x], 1) if is_comparable and depth <= _DEEPEST_FITTED else None
    if probe is None:
        return rounded(network, op, bits, per_channel)
    rows = min(max(_ROWS_PER_INPUT * depth, _FEWEST_ROWS), _MOST_ROW_ELEMENTS // probe.size) // len(exact) + 1
    views = (
        [view for values in run if (view := linear_view(op, values[x], rows)) is not None] for run in (exact, rough)
    )
    wanted, got = (np.ascontiguousarray(np.hstack(parts)) for parts in views)  # other strides keep numpy from BLAS
    weights, count = filter.matrix.reshape(len(got), -1, depth), got.shape[1]
    wanted -= got
    drift, columns = wanted @ weights.swapaxes(1, 2), got.swapaxes(1, 2)
    moments = Moments(columns @ got / count, got.mean(1), columns @ drift / count, drift.mean(1), count)
    if not np.isfinite(moments.second).all() or not np.isfinite(moments.drift).all():
        return rounded(network, op, bits, per_channel)

    aim = rounding.refitted(weights, moments, _CAUTION)
    scale = _scales(aim, bits, per_channel)
    codes = rounding.compensating(aim, scale, bits, moments)
    correction = moments.mean_drift + ((weights - codes * scale) @ moments.mean[..., None])[..., 0]
    bias = correction.reshape(-1) + (0 if filter.bias is None else filter.bias)
    return filter.layer(codes, scale, bias.astype(np.float32), bits)
