"""Runs the examples in rules."""

from .building import Example, build_example
from .checking import check_rules

__all__ = ["Example", "build_example", "check_rules"]
