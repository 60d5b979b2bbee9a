"""Checks a converted file against its source model."""

from .inputs import InputMaker
from .onnx_runtime import NoAnswer
from .oracle import Oracle
from .validator import Validation, Validator, answered_samples

__all__ = ["InputMaker", "NoAnswer", "Oracle", "Validation", "Validator", "answered_samples"]
