"""Runs graphs on numpy, with the results and the refusals of the real runtime."""

from . import control, elementwise, indexing, layers, movement, reductions  # noqa: F401  (they fill KERNELS)
from .half import execute_in_half
from .layers import linear_view
from .registry import KERNELS
from .run import Watch, check_sizes, execute, prepared, run_op

__all__ = ["KERNELS", "Watch", "check_sizes", "execute", "execute_in_half", "linear_view", "prepared", "run_op"]
