"""Decides whether two arrays are the same up to rounding."""

from typing import NamedTuple

import numpy as np

from ..ir import Array

_SMALLEST_SLICE = 8  # elements; fewer do not tell how large the values around them are
FLOOR = 2e-7  # what approximations of exp and tanh are off by, whatever the size of the result
_SAMPLE = 4096
_LARGEST_HALF = float(np.finfo(np.float16).max)


class Tolerance(NamedTuple):
    of_value: float
    of_slice: float  # of the largest value in the same row, column or channel: scores count beside boxes
    of_tensor: float


END_TO_END = Tolerance(1e-3, 1e-4, 0.0)
ONE_STEP = Tolerance(1e-3, 1e-4, 3e-5)  # the last word, so a nearly dead channel must not raise an alarm
_HALF_PRECISION = Tolerance(1e-2, 2e-3, 1e-3)


class Difference(NamedTuple):
    error: float  # the largest, in absolute terms
    scale: float  # the largest magnitude in the source's result
    share_outside: float  # of the elements, those outside the tolerance
    problem: str = ""
    instance: str = ""  # the first value that is outside, beside what it should be

    def __str__(self) -> str:
        share = f"{self.share_outside:.1%} of the values differ" if self.share_outside >= 0.001 else "values differ"
        return (
            self.problem or f"{share}, by up to {self.error:.3g} where the largest is {self.scale:.3g}{self.instance}"
        )


def compare(got: Array, want: Array, tolerance: Tolerance, noise: float = 0.0) -> Difference:
    if got.shape != want.shape:
        return Difference(np.inf, 0.0, 1.0, f"the shape is {list(got.shape)}, and should be {list(want.shape)}")
    if want.size == 0:
        return Difference(0.0, 0.0, 0.0)
    if got.dtype.kind != "f":
        exact = want.astype(got.dtype)
        gap = np.abs(got.astype(np.float64) - exact).max()
        return Difference(float(gap), float(np.abs(exact.astype(np.float64)).max()), float(np.mean(got != exact)))
    tolerance = _HALF_PRECISION if min(want.dtype.itemsize, got.dtype.itemsize) < 4 else tolerance
    if want.dtype == np.float16:  # computed in float32, a sum goes on where the source's overflows
        got, want = np.clip(got, -_LARGEST_HALF, _LARGEST_HALF), np.clip(want, -_LARGEST_HALF, _LARGEST_HALF)
    with np.errstate(all="ignore"):
        got, want = np.atleast_1d(got.astype(np.float32, copy=False), want.astype(np.float32, copy=False))
        size, error = np.abs(want), np.abs(got - want)
        if not np.isfinite(error.max()):
            # Where the source gives NaN its input was out of range, and runtimes differ there.
            error = np.where((got == want) | np.isnan(want), 0, np.nan_to_num(error, nan=np.inf, posinf=np.inf))
            size = np.where(np.isfinite(size), size, 0)
        scale = float(size.max())
        usual = _usual_size(size, scale)
        allowed = np.minimum(_slice_sizes(size, scale), usual) * np.float32(tolerance.of_slice)
        allowed += np.float32(FLOOR + noise + tolerance.of_tensor * usual)
        outside = error > allowed + size * np.float32(tolerance.of_value)
    count, first = np.count_nonzero(outside), outside.argmax()
    instance = f" ({got.flat[first]:.6g} should be {want.flat[first]:.6g})" if count else ""
    return Difference(float(error.max()), scale, count / want.size, instance=instance)


def is_informative(want: Array, error: float) -> bool:
    """Whether a fault further up would show. It may not in a label, a map of zeros, or values that barely vary."""
    if want.dtype.kind != "f" or want.size == 0 or not np.isfinite(want).all() or is_faint(want):
        return False
    spread = float(want.max()) - float(want.min())
    return want.size == 1 or (spread > 0 and (want.dtype.itemsize < 4 or error <= END_TO_END.of_value * spread))


def is_faint(want: Array) -> bool:
    """Whether it is so near zero that the tolerance would cover a real fault."""
    return want.dtype.kind == "f" and want.size > 0 and bool(np.abs(want).max() <= 1e3 * FLOOR)


def _usual_size(size: Array, largest: float) -> float:
    """The largest magnitude, unless that is a mask's huge constant, which would hide all else."""
    sample = size.reshape(-1)[:: size.size // _SAMPLE | 1]
    sample = np.sort(sample[sample > 0])
    stands_apart = sample.size and not np.any((largest / 100 < sample) & (sample < largest / 4))
    return min(largest, max(1.0, 1e3 * float(sample[sample.size // 10]))) if stands_apart else largest


def _slice_sizes(size: Array, largest: float) -> Array:
    local = np.full((1,) * size.ndim, largest, np.float32)
    for axis, length in enumerate(size.shape):
        if length > 1 and size.size // length >= _SMALLEST_SLICE:
            local = np.minimum(local, size.max(tuple(a for a in range(size.ndim) if a != axis), keepdims=True))
    return local
