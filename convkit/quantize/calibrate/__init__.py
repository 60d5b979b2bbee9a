"""Runs the float network on samples to find its ranges, and prepares it for quantization."""
