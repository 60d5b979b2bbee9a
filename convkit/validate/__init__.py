"""Checks a converted file against its source model."""

from .inputs import InputMaker
from .onnx_runtime import NoAnswer
from .oracle import Oracle
from .validator import WAYS_OUT, Validation, Validator

__all__ = ["WAYS_OUT", "InputMaker", "NoAnswer", "Oracle", "Validation", "Validator"]
