"""Kernels for quantized tensors, which give the same bits as LiteRT's reference kernels.

Each is decorated with `@integer_kernel`; see operands.py. An op that only copies or compares runs its plain kernel.
"""

from . import arithmetic, gna, layers, rows, unary  # noqa: F401  (they fill INTEGER_KERNELS)
from .operands import INTEGER_KERNELS, run_quantized

__all__ = ["INTEGER_KERNELS", "run_quantized"]
