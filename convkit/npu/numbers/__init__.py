"""Number formats other than TFLite's. A target names a module of this package, which has a `quantize`."""

import importlib
import pkgutil
from typing import Any

from ...errors import RuleError


def quantizer(name: str) -> Any:
    """It has the parameters and the result of `convkit.quantize.quantize`."""
    formats = [module.name for module in pkgutil.iter_modules(__path__)]
    if name not in formats:
        raise RuleError(f"there is no number format `{name}`; there are: {', '.join(formats) or 'none'}")
    return importlib.import_module(f"{__name__}.{name}").quantize
