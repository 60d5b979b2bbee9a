"""Checks a converted file against its source model."""

from .inputs.maker import InputMaker
from .inputs.size_search import SizeSearch
from .large_sizes import check_large_sizes
from .oracle.onnx_runtime import NoAnswer
from .oracle.oracle import Oracle
from .oracle.private_ops import PrivateOps
from .oracle.reference import Reference
from .validator import RewriteFault, Validation, Validator, answered_samples

__all__ = [
    "InputMaker",
    "NoAnswer",
    "Oracle",
    "PrivateOps",
    "Reference",
    "RewriteFault",
    "SizeSearch",
    "Validation",
    "Validator",
    "answered_samples",
    "check_large_sizes",
]
