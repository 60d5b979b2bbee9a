"""Replaces the ops that the runtime lacks by ones that it has."""

from .decompose import expand_meanings
from .fallback_kernels import running_meanings
from .legalizer import legalize, suit_oldest_runtime
from .runtime import Need, Requirement, Runtime

__all__ = ["Need", "Requirement", "Runtime", "expand_meanings", "legalize", "running_meanings", "suit_oldest_runtime"]
