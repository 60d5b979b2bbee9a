"""Measures what a lossy program keeps of its source: the SQNR of its outputs, and the share of its decisions."""

from .decisions import Decisions
from .evaluator import Evaluator, Fidelity, Runner
from .sqnr import Error, Signal, decibels, worst

__all__ = ["Decisions", "Error", "Evaluator", "Fidelity", "Runner", "Signal", "decibels", "worst"]
