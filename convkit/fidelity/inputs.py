"""What the measurement makes of a sample's inputs: harder copies of pictures, and the padding that does not count."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from ..ir import Array

_MASK_NAMES = ("attention_mask", "input_mask")
_CONTRAST, _SMALLEST_PICTURE = 0.5, 32
COPIED_EVERY = 3  # samples


def altered(inputs: Iterable[Array]) -> list[Array] | None:
    """The inputs with each colour picture upside down and at half its contrast. None if there is no picture.

    Rounding noise is as large in a dim picture as in a vivid one, so that is where 8 bits give way first. And weights
    that were fitted to a picture have not met its features upside down, so the copy stands for an unseen one.
    """
    copies, has_picture = [], False
    for array in inputs:
        is_bytes = array.dtype == np.uint8
        is_large = (
            (array.dtype.kind == "f" or is_bytes)
            and array.ndim == 4
            and sorted(array.shape[1:])[1] >= _SMALLEST_PICTURE
        )
        axes = (2, 3) if array.shape[1:2] == (3,) else (1, 2) if array.shape[-1:] == (3,) else None
        if is_large and axes and array.size:
            mean, has_picture = array.mean(axes, keepdims=True), True
            dim = mean + _CONTRAST * (np.flip(array, axes[0]) - mean)
            array = np.ascontiguousarray(np.rint(dim) if is_bytes else dim, array.dtype)
        copies.append(array)
    return copies if has_picture else None


def with_altered_copies(samples: list[list[Array]]) -> list[list[Array]]:
    return samples + [copy for sample in samples[COPIED_EVERY - 1 :: COPIED_EVERY] if (copy := altered(sample))]


def without_padding(names: Iterable[str], inputs: Iterable[Array]) -> Callable[[Array], Array]:
    """Keeps the positions where an attention mask is set. Results at padding mean nothing, and are chaotic in float."""
    masks: Iterator[Array] = (x == 1 for name, x in zip(names, inputs, strict=True) if name.endswith(_MASK_NAMES))
    tokens = next((mask for mask in masks if mask.ndim == 2 and mask.any()), None)
    return lambda array: array[tokens] if tokens is not None and array.shape[:2] == tokens.shape else array
