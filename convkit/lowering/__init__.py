"""Lowers an ONNX model to a graph of the op table's ops, by the converters."""

from .lowerer import Lowered, lower

__all__ = ["Lowered", "lower"]
