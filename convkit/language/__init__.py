"""The rule language: loading, checking and evaluating rule packs."""

from .loading import load_rules
from .rules import Rules
from .specs.ops import OpSpec, OpTable

__all__ = ["OpSpec", "OpTable", "Rules", "load_rules"]
