"""Refuses samples that would calibrate a model for inputs that it will never see.

The quantized model is judged on those same samples, so its SQNR would not show the mistake.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from ...errors import ModelError, UsageError
from ...ir import Array, Graph
from ...language import OpTable
from ...passes.normalization import Normalization, is_picture
from ...samples.pictures import AS_16_BITS, AS_BYTES
from ...samples.reading import Sample

_WAY_THROUGH = "if the model really gets such inputs, pass --trust-data"
_GROUP, _MOST_GROUPS = 8, 32  # samples that are judged together, and groups that must all be wrong
_NEAR_COPY = 0.03  # the distance between two samples, as a share of the spread within one
_WHITES = (255, 1023, 4095, 16383, 65535)  # of pictures with 8 to 16 bits
_LARGEST_NORMALIZED = 4  # no pixel is further from the mean, in the usual standard deviations
_FAR_FOR_PIXELS, _FAR = 2.5, 25  # in standard deviations; a picture that is all white is at 2.45 of ImageNet's


def check_calibration(graph: Graph, samples: Iterable[Sample], table: OpTable) -> None:
    """`graph` is the float graph as it was lowered. Of sound samples, only the first few are read."""
    floats = {name: Normalization(graph, x, table) for name, x in graph.named_inputs.items() if x.dtype[0] == "f"}
    suspects = {name: normalization for name, normalization in floats.items() if normalization}
    remaining, faults = _varying(samples, floats), dict[str, str]()
    for _ in range(_MOST_GROUPS):
        group = list(itertools.islice(remaining, _GROUP))
        for name, normalization in list(suspects.items()):
            # Black frames and silence fit every scale.
            arrays = [x for sample in group if (x := sample.feeds[name]).any() and np.isfinite(x).all()]
            if arrays and (fault := _wrong_scale(normalization, arrays)):
                faults.setdefault(name, fault)
            elif arrays:
                del suspects[name]
                faults.pop(name, None)
        if not suspects or not group:
            break
    for name, fault in faults.items():
        raise ModelError(f"the samples of `{name}` {fault}\n  {_WAY_THROUGH}")


def check_pixel_scale(graph: Graph, name: str, mean: Array, std: Array, table: OpTable) -> None:
    """Refuses a mean and a standard deviation, for 0 to 255, that clash with the model's own normalisation."""
    x = graph.named_inputs[name]
    if not (normalization := Normalization(graph, x, table)):
        return
    own_mean, own_std = normalization.explicit(tuple(size if isinstance(size, int) else 1 for size in x.shape))
    if _takes_bytes(own_mean, own_std) and (mean.any() or not _within(std, 0.9, 1.1)):
        scale, flags = "255", f"{AS_BYTES} and no --mean"
    elif _takes_fractions(own_mean, own_std) and (mean.any() or not _within(std, 250, 260)):
        scale, flags = "1", "neither --mean nor --std"
    else:
        return
    raise UsageError(
        f"the model first {_described(own_mean, own_std)}, so `{name}` takes 0 to {scale}\n"
        f"  with --pixels, pass {flags}\n  {_WAY_THROUGH}"
    )


def _varying(samples: Iterable[Sample], floats: Mapping[str, Normalization]) -> Iterator[Sample]:
    """The samples without leading copies or near copies of the first. Raises at their end if they show nothing."""
    first, count, varies = None, 0, False
    for sample in samples:
        count += 1
        if first is None:
            first = sample.feeds
            yield sample
        elif varies or not all(_is_copy(x, first[name], floats.get(name)) for name, x in sample.feeds.items()):
            varies = True
            yield sample
    if varies or not first:
        return
    arrays = [x for x in first.values() if x.size]
    if any(x.size > 1 for x in arrays) and all(x.min() == x.max() for x in arrays):
        cause = "the samples are blank: " + ", ".join(f"`{n}` is all {x.flat[0]:g}" for n, x in first.items() if x.size)
    elif count > 1:
        cause = f"the {count} samples are all copies of one, or nearly so"
    else:
        return
    raise ModelError(
        f"{cause}, so calibration cannot find the model's ranges\n"
        f"  pass --data with a few dozen real inputs that differ\n  {_WAY_THROUGH}"
    )


def _is_copy(array: Array, first: Array, normalization: Normalization | None) -> bool:
    """Floats are compared as the first layer sees them, since raw features may vary little beside their offsets."""
    if normalization is None or array.shape != first.shape or np.array_equal(array, first):
        return np.array_equal(array, first)
    mean, std = normalization.expected(first.shape)
    with np.errstate(all="ignore"):
        values, distance = (first - mean) / std, np.sqrt(np.square((array - first) / std).mean())
        deviations = np.abs(values - np.median(values))
    is_near = deviations.any() and distance < _NEAR_COPY * np.median(deviations[deviations != 0])
    return bool(is_near and normalization.layer)


def _wrong_scale(normalization: Normalization, arrays: list[Array]) -> str | None:
    """A shift or a factor may be there for any reason, so only the well-known conventions count."""
    shape, takes_picture = arrays[0].shape, is_picture(normalization.start)
    if not (takes_picture or normalization.layer):
        return None
    mean, std = normalization.explicit(shape)
    low, high = min(float(x.min()) for x in arrays), max(float(x.max()) for x in arrays)
    found = f"go from {low:.3g} to {high:.3g}, but the model first"
    whites = _WHITES if takes_picture else _WHITES[:1]
    if white := next((x for x in whites if _takes_bytes(mean * 255 / x, std * 255 / x)), None):
        if max(-low, high) > _LARGEST_NORMALIZED:
            return None
        images = f"images pass {AS_BYTES}" if white == 255 else f"16-bit images pass {AS_16_BITS}"
        flags = f", or for {images} and no --mean" if takes_picture else ""
        return f"{found} {_described(mean, std)}, so it takes 0 to {white}\n  give arrays on that scale{flags}"
    if _takes_fractions(mean, std):
        values = np.concatenate([x.ravel() for x in arrays])
        distance = np.sqrt(np.mean(np.square(values - mean.mean()))) / max(std.mean(), 0.2)
        if distance < (_FAR_FOR_PIXELS if takes_picture else _FAR) or np.mean(np.abs(values - 0.5) > 0.6) < 0.1:
            return None
        flags = ", or for images pass neither --mean nor --std" if takes_picture else ""
        return f"{found} {_described(mean, std)}, so it takes 0 to 1\n  give arrays on that scale{flags}"
    if normalization.layer and _is_standardized_twice(mean, std, [x for x in arrays if x.shape == shape]):
        return f"{found} standardises each feature itself: it {_described(mean, std)}\n  give the raw features"
    return None


def _takes_bytes(mean: Array, std: Array) -> bool:
    """As in x / 255, x / 127.5 - 1, (x - 123.7) / 58.4 and x - 104."""
    is_centred = _within(mean, 30, 200) and (_within(std, 30, 257) or _within(std, 0.99, 1.01))
    return is_centred or (not mean.any() and _within(std, 254, 257))


def _takes_fractions(mean: Array, std: Array) -> bool:
    """As in 2 * x - 1, (x - 0.485) / 0.229 and 255 * x - 104."""
    is_centred = _within(mean, 0.1, 0.6) and _within(std, 0.15, 0.55)
    return is_centred or (_within(mean, 0, 0.6) and _within(std, 1 / 257, 1 / 254))


def _is_standardized_twice(mean: Array, std: Array, arrays: list[Array]) -> bool:
    """Whether the samples look standardised, and many features are far from their own means in every one."""
    if min(len(np.unique(mean)), len(np.unique(std))) < 3:
        return False
    values = np.stack(arrays)
    is_far = (np.abs(values - mean) > _FAR * std).all(0) & (np.abs(mean) > _LARGEST_NORMALIZED)
    return bool(is_far.mean() >= 0.1 and np.square(values, dtype=np.float64).mean() < _LARGEST_NORMALIZED)


def _within(array: Array, low: float, high: float) -> bool:
    return bool(low <= array.min() and array.max() <= high)


def _described(mean: Array, std: Array) -> str:
    def span(array: Array) -> str:
        return " to ".join(dict.fromkeys(f"{end:.{4 if abs(end) < 1e4 else 6}g}" for end in (array.min(), array.max())))

    steps = [f"subtracts {span(mean)}" if mean.any() else "", f"divides by {span(std)}" if span(std) != "1" else ""]
    return " and ".join(filter(None, steps))
