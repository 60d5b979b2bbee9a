"""`--quantize auto`: the fastest mix of int8, integer weights and float that keeps the least SQNR."""

from .costs import CostModel
from .search import quantize_automatically

__all__ = ["CostModel", "quantize_automatically"]
