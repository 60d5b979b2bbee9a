"""Replaces the ops that the runtime lacks by ones that it has."""

from .decompose import decompose_virtual_ops, expand_meanings, without_virtual_ops
from .fallback_kernels import running_meanings
from .legalizer import legalize, suit_oldest_runtime
from .runtime import Need, Requirement, Runtime

__all__ = [
    "Need",
    "Requirement",
    "Runtime",
    "decompose_virtual_ops",
    "expand_meanings",
    "legalize",
    "running_meanings",
    "suit_oldest_runtime",
    "without_virtual_ops",
]
