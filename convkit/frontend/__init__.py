"""Reads ONNX models, and changes them while they are still ONNX."""
