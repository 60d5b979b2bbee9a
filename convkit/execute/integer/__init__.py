"""Kernels for quantized tensors, which give the same bits as LiteRT's reference kernels."""

from . import arithmetic, gna, layers, rows, unary  # noqa: F401  (they fill INTEGER_KERNELS)
from .codes import INTEGER_KERNELS, run_quantized

__all__ = ["INTEGER_KERNELS", "run_quantized"]
