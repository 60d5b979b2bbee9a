"""Quantized operands and results as the integer kernels see them, and the table of those kernels.

A kernel takes its result's `QParams`, then the op's operands, with a `QuantizedArray` for each quantized one, and then
the options. A centered value is a quantized value minus its zero point.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ...ir import INTEGER_LIMITS, NUMPY_TYPES, TYPE_NAMES, Array, Op, QParams, Quantization, Tensor
from ..elementwise import CLAMPS
from ..registry import CACHED_ELEMENTS, ArrayKernel, Block, KernelTable, blocks, require
from .fixed_point import rounded

INTEGER_KERNELS = KernelTable()
integer_kernel = INTEGER_KERNELS.register


class QuantizedArray(NamedTuple):
    data: Array
    quantization: Quantization  # with float32 scales, as in the file

    @property
    def scale(self) -> float:
        return float(self.quantization.scale.item())

    @property
    def scales(self) -> Array:
        """The one scale, or those of the channels, in float64."""
        return self.quantization.scale.astype(np.float64)

    @property
    def qparams(self) -> QParams:
        return QParams(TYPE_NAMES[self.data.dtype], self.scale, int(self.quantization.zero_point.item()))

    def centered(self, dtype: type[np.generic] = np.int64) -> Array:
        values = self.data.astype(dtype)
        if self.quantization.zero_point.any():
            values -= self.quantization.broadcast(values.ndim)[1].astype(dtype)
        return values

    def dequantized(self) -> Array:
        values = self.centered(np.float32)
        if block := self.quantization.block:
            in_blocks = values.reshape(*self.quantization.scale.shape, block)
            in_blocks *= self.quantization.scale[..., None]
            return in_blocks.reshape(values.shape)
        values *= self.quantization.broadcast(values.ndim)[0]  # in place, which halves a hybrid layer's time
        return values

    def rows(self, index: Array | Block) -> "QuantizedArray":
        """Some rows of symmetric weights, whose scales lie along the first axis."""
        scale = self.quantization.scale
        if self.quantization.block:
            return QuantizedArray(self.data[index], self.quantization._replace(scale=scale[index]))
        return QuantizedArray(self.data[index], Quantization.symmetric(scale[index] if scale.size > 1 else scale))

    def looked_up(self, table: Array) -> Array:
        """Each element's entry in a table that is in the order of `every_centered`."""
        by_bits = np.roll(table, np.iinfo(self.data.dtype).min)
        return np.asarray(by_bits.take(self.data.view(f"u{self.data.itemsize}")))


def every_centered(qparams: QParams) -> Array:
    """Every value of the integer type, centered, lowest first."""
    low, high = INTEGER_LIMITS[qparams.dtype]
    return np.arange(low, high + 1, dtype=np.int64) - qparams.zero_point


def quantized_range(qparams: QParams, low: float = -np.inf, high: float = np.inf) -> list[int]:
    """The ends of a real range, quantized as the runtime does it."""
    ends = rounded(np.array([low, high], np.float32) / np.float32(qparams.scale)) + qparams.zero_point
    return [int(end) for end in ends.clip(*INTEGER_LIMITS[qparams.dtype])]


def activation_range(qparams: QParams, activation: str) -> list[int]:
    require(activation in (*CLAMPS, "NONE"), f"the runtime cannot fuse the activation {activation}")
    return quantized_range(qparams, *CLAMPS.get(activation, ()))


def from_centered(out: QParams, centered: ArrayKernel, *operands: Array, activation: str = "NONE") -> Array:
    """Adds the zero point to `centered(*operands)` and saturates, in blocks that stay in the cache."""
    low, high = (end - out.zero_point for end in activation_range(out, activation))
    spread = np.broadcast_arrays(*map(np.atleast_1d, operands))
    result = np.empty(spread[0].shape, NUMPY_TYPES[out.dtype])
    for block in blocks(result.shape[:-1], CACHED_ELEMENTS // 4 // max(result.shape[-1], 1)):
        found = np.clip(centered(*(operand[block] for operand in spread)), low, high)
        np.add(found, out.zero_point, out=result[block], casting="unsafe")
    return result.reshape(np.broadcast_shapes(*(operand.shape for operand in operands)))


def run_quantized(op: Op, options: Mapping[str, object], *arrays: Array | None) -> Array | list[Array]:
    require(op.outputs, "the scale of the result is not known")
    try:
        return INTEGER_KERNELS[op.kind](_result(op.outputs[0]), *map(_operand, op.inputs, arrays), **options)
    except AttributeError as error:
        raise ValueError("it cannot mix quantized and plain operands in this way") from error


def _operand(tensor: Tensor | None, array: Array | None) -> QuantizedArray | Array | None:
    if array is None or tensor is None or tensor.quantization is None:
        return array
    return QuantizedArray(array, tensor.quantization._replace(scale=np.asarray(tensor.quantization.scale, np.float32)))


def _result(tensor: Tensor) -> QParams:
    if tensor.quantization is None:
        if NUMPY_TYPES[tensor.dtype].kind != "f":
            raise ValueError(f"{tensor} needs a scale and a zero point")
        return QParams(tensor.dtype, 1.0, 0)
    dtype, scale, zero_point = tensor.qparams
    return QParams(dtype, float(np.float32(scale)), int(zero_point))
