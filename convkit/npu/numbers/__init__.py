"""Number formats other than TFLite's. A target names a module of this package, which has a `quantize`."""

import importlib
from collections.abc import Callable
from typing import TypeAlias

from ...builder import Workspace
from ...ir import Graph
from ...quantize import Dataset, Outcome, Settings, quantize

Quantizer: TypeAlias = Callable[[Graph, Workspace, Settings, Dataset, Callable[[str], None]], Outcome | None]


def quantizer(number_format: str | None) -> Quantizer:
    """Without a format, TFLite's own quantization."""
    if number_format is None:
        return quantize
    found: Quantizer = importlib.import_module(f"{__name__}.{number_format}").quantize
    return found
