"""Element types, under the short names that rules use."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

NUMPY_TYPES: dict[str, np.dtype[Any]] = {
    "bool": np.dtype(bool),
    **{f"{kind}{8 * width}": np.dtype(f"{kind}{width}") for kind in "iu" for width in (1, 2, 4, 8)},
    **{f"f{8 * width}": np.dtype(f"f{width}") for width in (2, 4, 8)},
    "c64": np.dtype(np.complex64),
}
TYPE_NAMES = {dtype: name for name, dtype in NUMPY_TYPES.items()}
INTEGER_LIMITS = {"bool": (0, 1)} | {
    name: (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
    for name, dtype in NUMPY_TYPES.items()
    if dtype.kind in "iu"
}
