"""Checks a converted file against its source model."""

from .inputs import InputMaker
from .large_sizes import check_large_sizes
from .onnx_runtime import NoAnswer
from .oracle import Oracle
from .validator import RewriteFault, Validation, Validator, answered_samples

__all__ = [
    "InputMaker",
    "NoAnswer",
    "Oracle",
    "RewriteFault",
    "Validation",
    "Validator",
    "answered_samples",
    "check_large_sizes",
]
