"""Dequantizes a constant for passes/legalize/decompose_quantized.py. `Tensor.dequantize` does the same."""

from dataclasses import dataclass

from ...ir import Array, Tensor


@dataclass
class Grid:
    tensor: Tensor

    @classmethod
    def of(cls, tensor: Tensor) -> "Grid":
        return cls(tensor)


@dataclass
class Codes(Grid):
    data: Array

    def real(self) -> Array:
        return self.tensor.dequantize(self.data)
