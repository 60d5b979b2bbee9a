"""Replaces the ops that the runtime lacks by ones that it has."""

from .decompose import decompose_all, decompose_virtual_ops, without_virtual_ops
from .fallback_kernels import running_meanings
from .legalizer import legalize, legalize_for_oldest_runtime
from .runtime import Need, Requirement, Runtime

__all__ = [
    "Need",
    "Requirement",
    "Runtime",
    "decompose_all",
    "decompose_virtual_ops",
    "legalize",
    "legalize_for_oldest_runtime",
    "running_meanings",
    "without_virtual_ops",
]
