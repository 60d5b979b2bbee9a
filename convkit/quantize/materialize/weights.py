"""Symmetric quantized weights, and rounding to nearest."""

from collections.abc import Iterator
from types import EllipsisType
from typing import NamedTuple

import numpy as np

from ...execute.registry import CACHED_ELEMENTS, blocks
from ...ir import Array, Deferred, Op, Quantization, Tensor
from ...ir.pages import release_pages
from ...ir.quantization import next_power_of_two
from ..network import Network
from .block_scales import BLOCK, CODES, block_scales

_SMALLEST_SCALE = 1e-9
_FEWEST_BLOCK_ROWS = 32
_SHARES = np.array([1, 0.9, 0.8, 0.7, 0.6, 0.5], np.float32)  # of the largest weight, that 4 bits may clip at


class QuantizedWeights(NamedTuple):
    values: Array  # integers, in the filter's shape
    scale: Array  # broadcasts against the values, or is [rows, blocks in a row]
    bias: Array | None  # in float; None leaves the layer its own
    bits: int
    block: int = 0  # how many neighbours in a row share a scale

    def dequantized(self) -> Array:
        if self.block:
            return Quantization.in_blocks(self.scale, self.block).dequantize(self.values)
        return np.multiply(self.values, self.scale, dtype=np.float32)

    def quantized(self, axis: int) -> Tensor:
        """The filter of an integer or hybrid kernel."""
        tensor = Tensor.of(self.values.astype(np.int8, copy=False))
        if self.block:
            tensor.quantization = Quantization.in_blocks(self.scale, self.block)
            return tensor
        scale = self.scale.ravel().astype(np.float32)
        tensor.quantization = Quantization.symmetric(
            scale if np.ptp(scale) else scale[:1], axis % self.values.ndim, self.bits
        )
        return tensor

    def packed(self) -> Tensor:
        """The filter of a float kernel, which the file stores quantized."""
        shape = self.values.shape
        parts = self.values, np.broadcast_to(self.scale, shape), np.broadcast_to(np.int8(0), shape)
        return Tensor("f32", shape, Deferred(self.dequantized, 1), packed=tuple(map(Tensor.of, parts)))

    def operands(self, network: Network, op: Op, filter: Tensor) -> list[Tensor | None]:
        """The layer's operands, with that form of these weights and their float bias."""
        bias = network.operand(op, "bias") if self.bias is None else Tensor.of(self.bias)
        return network.with_operands(op, filter=filter, bias=bias)

    def replacement(self, network: Network, op: Op) -> Op:
        """The float op that simulates the layer with these weights."""
        return Op(op.kind, self.operands(network, op, Tensor.of(self.dequantized())), [], op.options)


class WeightMatrix:
    """A filter or a table as a matrix, with one row for each index of `axis`."""

    def __init__(self, tensor: Tensor, axis: int, bias: Tensor | None = None) -> None:
        self.axis, self._moved = axis, np.moveaxis(tensor.data, axis, 0)
        self.matrix, self.bias = self._moved.reshape(len(self._moved), -1), bias.data if bias else None
        self.takes_channel_scales, self.needs_powers_of_two = True, False

    @classmethod
    def of(cls, network: Network, layer: Op) -> "WeightMatrix":
        matrix = cls(network.filter(layer), network.axis(layer, "out"), network.operand(layer, "bias"))
        if network.workspace.integers:  # the target's number format is that of its integer kernels
            matrix.takes_channel_scales = network.takes_channel_scales(layer)
            matrix.needs_powers_of_two = network.policy.power_of_two
        return matrix

    def scales(self, rows: Array, bits: int, per_channel: bool) -> Array:
        """A scale for each row of this matrix, or of one that was fitted in its place."""
        scale = weight_scales(rows, bits, per_channel and self.takes_channel_scales)
        return next_power_of_two(scale) if self.needs_powers_of_two else scale

    def weights(self, values: Array, scale: Array, bias: Array | None, bits: int) -> QuantizedWeights:
        """Takes a quantized matrix and its scales back to the tensor's shape."""
        values = values.astype(np.int8, copy=False).reshape(self._moved.shape)
        scale = np.broadcast_to(scale.reshape(-1), len(values)).reshape(-1, *[1] * (values.ndim - 1))
        return QuantizedWeights(np.moveaxis(values, 0, self.axis), np.moveaxis(scale, 0, self.axis), bias, bits)

    def rounded(self, bits: int, per_channel: bool) -> QuantizedWeights:
        """Rounds to nearest, in blocks that stay in the cache."""
        values, scale = np.empty(self.matrix.shape, np.int8), self.scales(self.matrix, bits, per_channel)
        for rows in _row_blocks(self.matrix):
            values[rows] = _steps(self.matrix[rows], scale[rows], bits)
        release_pages(self.matrix)
        return self.weights(values, scale, self.bias, bits)


def round_in_blocks(matrix: Array) -> QuantizedWeights:
    """Rounds [rows, depth] to the nearest 4-bit values, with a scale for each block of a row."""
    values, scale = np.empty(matrix.shape, np.int8), block_scales(matrix)
    for rows in _row_blocks(matrix):
        steps = matrix[rows] / scale[rows].repeat(BLOCK, -1)
        values[rows] = np.rint(steps, out=steps).clip(*CODES, out=steps)
    release_pages(matrix)
    return QuantizedWeights(values, scale, None, 4, BLOCK)


def round_to_nearest(network: Network, layer: Op, bits: int, per_channel: bool = True) -> QuantizedWeights:
    return WeightMatrix.of(network, layer).rounded(bits, per_channel)


def weight_scales(weights: Array, bits: int, per_channel: bool = True) -> Array:
    """A scale for each row. Below 8 bits, it clips the largest weights where that lessens the squared error."""
    reach = np.maximum(weights.max(-1, keepdims=True, initial=0), -weights.min(-1, keepdims=True, initial=0))
    scale = np.maximum(reach / (2 ** (bits - 1) - 1), _SMALLEST_SCALE).astype(np.float32)
    if bits < 8:
        for rows in _row_blocks(weights):
            steps = np.ascontiguousarray(weights[rows]) / scale[rows]
            errors = (_steps(steps, share, bits) * share - steps for share in _SHARES)
            scale[rows] *= _SHARES[np.argmin([np.vecdot(error, error) for error in errors], 0), None]
    return np.asarray(scale if per_channel else np.full_like(scale, scale.max()))


def _row_blocks(weights: Array) -> Iterator[tuple[slice | EllipsisType, ...]]:
    return blocks(weights.shape[:-1], max(CACHED_ELEMENTS // max(weights.shape[-1], 1), _FEWEST_BLOCK_ROWS))


def _steps(weights: Array, scale: Array | np.float32, bits: int) -> Array:
    steps, most = weights / scale, 2 ** (bits - 1) - 1
    return np.asarray(np.rint(steps, out=steps).clip(-most, most, out=steps))
