"""Reads the samples of a file that takes pixels, from pictures, from pixels, or from the source model's own inputs."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace

import numpy as np

from ..errors import ModelError
from ..ir import Array, Graph, Tensor
from .pictures import Pixels, channel_axis
from .reading import Sample

_Reader = Callable[[Graph], Iterator[Sample]]
_OVERSHOOT, _MOST_OUTSIDE = 16, 0.01  # steps that resampling may go beyond 0 to 255, and a share of the values


def as_pixels(read: _Reader, originals: Mapping[str, Tensor], pixels: Pixels, signature: Graph) -> Iterator[Sample]:
    """`originals` has the image inputs as the source takes them."""
    try:
        first = next(samples := read(signature), None)
    except ModelError as as_bytes:
        inputs = [originals.get(name, x) for name, x in signature.named_inputs.items()]
        try:
            first = next(own := read(replace(signature, inputs=inputs)))
        except ModelError as as_source:
            if str(as_source) == str(as_bytes):
                raise as_bytes from None
            raise ModelError(f"{as_bytes}\n  nor does it fit the source model: {as_source}") from None
        for sample in itertools.chain([first], own):  # results that it states are those before the rounding
            images = {name: _undone(name, sample.feeds[name], x, pixels) for name, x in originals.items()}
            yield Sample(sample.feeds | images, {})
    else:
        yield from itertools.chain([first] if first else [], samples)


def _undone(name: str, array: Array, original: Tensor, pixels: Pixels) -> Array:
    values = np.moveaxis(array, channel_axis(original.shape), -1)
    channels = values.shape[-1]
    if array.dtype.kind == "f":
        mean, std = pixels.in_bytes(channels)
        values = values * std + mean
    if np.mean(~(np.abs(values - 127.5) <= 127.5 + _OVERSHOOT)) > _MOST_OUTSIDE or np.isnan(values).any():
        raise ModelError(
            f"the samples of `{name}` go from {array.min():.3g} to {array.max():.3g}, which no picture gives with this "
            "--mean and --std; pass those that the samples were normalised with"
        )
    return np.ascontiguousarray(np.rint(values.clip(0, 255))[..., pixels.order(channels)], np.uint8)


def without_results(read: _Reader, outputs: Collection[str], signature: Graph) -> Iterator[Sample]:
    """Drops the expected results of outputs that no longer give what the source does."""
    for sample in read(signature):
        yield sample._replace(expected={name: x for name, x in sample.expected.items() if name not in outputs})
