"""Builds the quantized graph from a float one and a plan for each of its ops."""
