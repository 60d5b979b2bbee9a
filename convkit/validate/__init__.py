"""Checks a converted file against its source model."""

from .inputs import InputMaker
from .large_sizes import check_large_sizes
from .onnx_runtime import NoAnswer
from .oracle import Oracle
from .reference import Reference
from .validator import RewriteFault, Validation, Validator, answered_samples

__all__ = [
    "InputMaker",
    "NoAnswer",
    "Oracle",
    "Reference",
    "RewriteFault",
    "Validation",
    "Validator",
    "answered_samples",
    "check_large_sizes",
]
