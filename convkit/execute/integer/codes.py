"""Quantized operands and results as the integer kernels see them.

An integer kernel takes the `Grid` of its result, then the op's operands, with `Codes` for the quantized ones, and
then the options. An op that only copies or compares codes has none, and runs its plain kernel.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from ...ir import NUMPY_TYPES, Array, Op, Tensor
from ..elementwise import CLAMPS
from ..registry import CACHED_ELEMENTS, Kernel, blocks, extremes, require
from .fixed_point import rounded

_Function = TypeVar("_Function", bound=Kernel)

INTEGER_KERNELS: dict[str, Kernel] = {}


def integer_kernel(function: _Function) -> _Function:
    INTEGER_KERNELS[function.__name__.rstrip("_").upper()] = function
    return function


@dataclass(frozen=True)
class Grid:
    """The values that a tensor can hold. Scales are rounded to float32, as in the file, and widened again."""

    dtype: np.dtype[Any]
    scale: Any  # a float, or an array that broadcasts to the tensor
    zero: Any

    @classmethod
    def of(cls, tensor: Tensor) -> "Grid":
        dtype = NUMPY_TYPES[tensor.dtype]
        if tensor.quantization is None:
            if dtype.kind != "f":
                raise ValueError(f"{tensor} needs a scale and a zero point")
            return cls(dtype, 1.0, 0)
        scale, zero_point, axis, _ = tensor.quantization
        scale = np.asarray(scale, np.float32).astype(np.float64)
        if scale.size == 1:
            return cls(dtype, scale.item(), int(zero_point.item()))
        along = np.roll([-1] + [1] * (len(tensor.shape) - 1), axis)
        return cls(dtype, scale.reshape(along), zero_point.reshape(along))

    @property
    def is_wide(self) -> bool:
        return self.dtype.itemsize == 2

    def every_step(self) -> Array:
        """The steps of all codes of this type, lowest first."""
        low, high = extremes(self.dtype)
        return np.asarray(np.arange(low, high + 1, dtype=np.int64) - self.zero)

    def limits(self, low: float = -np.inf, high: float = np.inf) -> list[int]:
        """The codes of a range of real values."""
        codes = rounded(np.array([low, high], np.float32) / np.float32(self.scale)) + self.zero
        return [int(code) for code in codes.clip(*extremes(self.dtype))]

    def clamp(self, activation: str) -> list[int]:
        require(activation in (*CLAMPS, "NONE"), f"the runtime cannot fuse the activation {activation}")
        return self.limits(*CLAMPS.get(activation, ()))

    def fill(self, steps: Callable[..., Array], *operands: Array, activation: str = "NONE") -> Array:
        """The codes that lie `steps(*operands)` from zero, worked out in pieces that stay in the cache."""
        low, high = self.clamp(activation)
        spread = np.broadcast_arrays(*map(np.atleast_1d, operands))
        result = np.empty(spread[0].shape, self.dtype)
        for block in blocks(result.shape[:-1], CACHED_ELEMENTS // 4 // max(result.shape[-1], 1)):
            found = np.clip(steps(*(operand[block] for operand in spread)), low - self.zero, high - self.zero)
            np.add(found, self.zero, out=result[block], casting="unsafe")
        return result.reshape(np.broadcast_shapes(*(operand.shape for operand in operands)))


@dataclass(frozen=True)
class Codes(Grid):
    data: Array

    def steps(self, dtype: Any = np.int64) -> Array:
        """How far each element is from zero."""
        steps = self.data.astype(dtype)
        if np.any(self.zero):
            steps -= np.asarray(self.zero, dtype)
        return steps

    def real(self) -> Array:
        values = self.steps(np.float32)
        values *= np.asarray(self.scale, np.float32)
        return values

    def rows(self, index: Any) -> "Codes":
        """Of weights whose scales lie along the first axis."""
        return Codes(self.dtype, self.scale[index] if np.ndim(self.scale) else self.scale, 0, self.data[index])

    def looked_up(self, table: Array) -> Array:
        """The entries of a table that is in the order of `every_step`."""
        by_bits = np.roll(table, int(extremes(self.dtype)[0]))
        return np.asarray(by_bits.take(self.data.view(f"u{self.dtype.itemsize}")))


def run_quantized(op: Op, arrays: list[Array | None], options: dict[str, Any]) -> Any:
    require(op.outputs, "the scale of the result is not known")
    operands = [
        Codes(**vars(Grid.of(tensor)), data=array) if tensor and tensor.quantization and array is not None else array
        for tensor, array in zip(op.inputs, arrays, strict=True)
    ]
    try:
        return INTEGER_KERNELS[op.kind](Grid.of(op.outputs[0]), *operands, **options)
    except AttributeError as error:
        raise ValueError("it cannot mix quantized and plain operands in this way") from error
