"""Cuts samples along an open batch axis, so that calibration has some to fit on and others to hold out."""

import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from ...errors import ExecutionError
from ...execute import prepared
from ...ir import Array, Graph, Size
from ...samples.reading import Sample

_ENOUGH_SAMPLES = 8  # so many are left whole
_PARTS = 64  # as many as calibration keeps
_MOST_ELEMENTS = 2**14  # in a part of several rows


def split_batches(signature: Graph, samples: Iterable[Sample], runnable: Callable[[], Graph]) -> Iterator[Sample]:
    """Cuts a few large batches into rows. `runnable` gives the float graph, and is called only when that is needed."""
    samples = iter(samples)
    names = _batched(signature)
    first = list(itertools.islice(samples, _ENOUGH_SAMPLES)) if names else []
    if 0 < len(first) < _ENOUGH_SAMPLES:
        largest = max(first, key=lambda sample: _rows(sample, names))
        if _rows(largest, names) > 1 and _treats_rows_apart(runnable(), largest, names):
            first = [part for sample in first for part in _parts(sample, names)]
    return itertools.chain(first, samples)


def _batched(signature: Graph) -> list[str]:
    """The inputs whose first size is open, unless such a size turns up on another axis too."""
    leading = {name: x.shape[0] for name, x in signature.named_inputs.items() if x.shape and type(x.shape[0]) is Size}
    others = {size for x in signature.inputs for size in x.shape[1:]}
    return list(leading) if others.isdisjoint(leading.values()) else []


def _rows(sample: Sample, names: list[str]) -> int:
    """The batch size, or 0 if the inputs disagree on it."""
    counts = {len(sample.feeds[name]) for name in names}
    return counts.pop() if len(counts) == 1 else 0


def _taken(sample: Sample, names: list[str], rows: slice | list[int]) -> dict[str, Array]:
    return sample.feeds | {name: sample.feeds[name][rows] for name in names}


def _parts(sample: Sample, names: list[str]) -> list[Sample]:
    """Single rows, or a few where they are many and small, since each part costs a run."""
    if (rows := _rows(sample, names)) < 2:
        return [sample]
    row_size = sum(sample.feeds[name][0].size for name in names)
    step = max(min(rows // _PARTS, _MOST_ELEMENTS // max(row_size, 1)), 1)
    return [Sample(_taken(sample, names, slice(start, start + step)), {}) for start in range(0, rows, step)]


def _treats_rows_apart(graph: Graph, sample: Sample, names: list[str]) -> bool:
    """Whether rows give the same results alone as together, which the steps of a sequence do not."""
    count, feeds = _rows(sample, names), [sample.feeds[name] for name in names]
    unlike = next((i for i in range(count) if not all(np.array_equal(x[i], x[0]) for x in feeds)), 0)
    rows, run = sorted({0, unlike, count // 2, count - 1}), prepared(graph, None)
    try:
        trials = (_taken(sample, names, taken) for taken in (rows, *([row] for row in rows)))
        together, *alone = (run([trial[name] for name in graph.input_names]) for trial in trials)
    except ExecutionError:
        return False
    return all(_is_joined_from(whole, parts) for whole, *parts in zip(together, *alone, strict=True))


def _is_joined_from(whole: Array, parts: list[Array]) -> bool:
    if whole.shape[:1] != (len(parts),) or any(part.shape != (1, *whole.shape[1:]) for part in parts):
        return False
    whole = whole.astype(np.float64)
    largest = np.abs(whole[np.isfinite(whole)]).max(initial=0)
    return np.allclose(np.concatenate(parts), whole, 0, 1e-4 * largest, equal_nan=True)
