"""Checks a converted file against its source model."""

from .inputs import InputMaker
from .oracle import NoAnswer, Oracle
from .validator import WAYS_OUT, Validation, Validator

__all__ = ["WAYS_OUT", "InputMaker", "NoAnswer", "Oracle", "Validation", "Validator"]
