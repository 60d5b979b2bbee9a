"""Converts ONNX models to TFLite by YAML rules, and validates every result."""

from .api import Conversion, convert
from .errors import ConvkitError, ExecutionError, ModelError, RuleError, UnsupportedError, UsageError, ValidationError
from .language import load_rules
from .programs import list_program, run_program

__all__ = [
    "Conversion",
    "ConvkitError",
    "ExecutionError",
    "ModelError",
    "RuleError",
    "UnsupportedError",
    "UsageError",
    "ValidationError",
    "convert",
    "list_program",
    "load_rules",
    "run_program",
]
