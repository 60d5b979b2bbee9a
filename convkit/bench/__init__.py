"""Measures the latency, load time and memory of .tflite files in LiteRT, side by side."""

from .benchmark import Benchmark, OpTime, bench

__all__ = ["Benchmark", "OpTime", "bench"]
