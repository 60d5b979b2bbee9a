"""Number formats other than TFLite's. A target names a module of this package, which has a `quantize`."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import TypeAlias

from ...builder import Workspace
from ...errors import RuleError
from ...ir import Graph
from ...language.specs.parsing import place_of
from ...quantize import Dataset, Outcome, Settings, quantize

Quantizer: TypeAlias = Callable[[Graph, Workspace, Settings, Dataset, Callable[[str], None]], Outcome | None]


def quantizer(number_format: str | None) -> Quantizer:
    """Without a format, TFLite's own quantization."""
    if number_format is None:
        return quantize
    formats = [module.name for module in pkgutil.iter_modules(__path__)]
    if number_format not in formats:
        known = ", ".join(formats) or "none"
        raise RuleError(f"there is no number format `{number_format}`{place_of(number_format)}; there are: {known}")
    found: Quantizer = importlib.import_module(f"{__name__}.{number_format}").quantize
    return found
