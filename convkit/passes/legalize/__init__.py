"""Replaces the ops that the runtime lacks by ones that it has."""

from .decompose import decompose_all, decompose_virtual_ops, without_virtual_ops
from .fallback_kernels import decompositions_as_kernels
from .legalizer import legalize, replace_too_new_ops
from .runtime import Need, Requirement, Runtime

__all__ = [
    "Need",
    "Requirement",
    "Runtime",
    "decompose_all",
    "decompose_virtual_ops",
    "decompositions_as_kernels",
    "legalize",
    "replace_too_new_ops",
    "without_virtual_ops",
]
