"""Tensors, ops, graphs and sizes. This package imports nothing else of convkit."""

from .dtypes import INTEGER_LIMITS, NUMPY_TYPES, TYPE_NAMES, Array
from .graph import Deferred, Graph, Op, Origin, Source, Tensor, Tile
from .layouts import PLAIN, Layout
from .quantization import Arithmetic, QParams, Quantization, Range
from .sizes import Dim, Shape, Size, Undecided

__all__ = [
    "INTEGER_LIMITS", "NUMPY_TYPES", "PLAIN", "TYPE_NAMES", "Arithmetic", "Array", "Deferred", "Dim", "Graph", "Layout",
    "Op", "Origin", "QParams", "Quantization", "Range", "Shape", "Size", "Source", "Tensor", "Tile", "Undecided",
]  # fmt: skip
