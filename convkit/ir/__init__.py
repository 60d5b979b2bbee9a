"""Tensors, ops, graphs and sizes. This package imports nothing else of convkit."""

from .dtypes import INTEGER_LIMITS, NUMPY_TYPES, TYPE_NAMES, Array
from .graph import Deferred, Graph, Op, Origin, Quantization, Source, Tensor
from .sizes import Dim, Shape, Size, Undecided

__all__ = [
    "INTEGER_LIMITS", "NUMPY_TYPES", "TYPE_NAMES", "Array", "Deferred", "Dim", "Graph", "Op", "Origin",
    "Quantization", "Shape", "Size", "Source", "Tensor", "Undecided",
]  # fmt: skip
