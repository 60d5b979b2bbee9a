"""Compares any converted file, convkit's or another tool's, with its source."""

from .comparison import Verification, verify

__all__ = ["Verification", "verify"]
