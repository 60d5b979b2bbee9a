"""Fits a piecewise linear function from 32-bit to 16-bit integers, in the arithmetic that will run it."""

import heapq
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ...execute.integer.gna import MOST_SEGMENTS, SEGMENT
from ...ir import Array

_POINTS, _POINTS_NEAR_ZERO = 2**15, 2**10
_GOOD_ENOUGH = 1.0  # steps of the result
_UNSEEN = 1 / 8  # how much an error counts where no sample has been
_LARGEST = 2**15 - 1


class _Piece(NamedTuple):
    merit: float  # its error, negated so that the worst comes first
    first: int
    last: int
    cut: int
    segment: tuple[int, int, int]


def fitted_segments(function: Callable[[Array], Array], low: float, high: float) -> Array:
    """Approximates `function` from `low` to `high`, and as far again to both sides. Beyond that it is flat."""
    reach = max(high - low, 64)
    ends = np.clip([low - reach, high + reach], -(2**31), 2**31 - 4)
    near = np.geomspace(4, 2**31, _POINTS_NEAR_ZERO)  # where functions bend most
    x = np.concatenate([np.linspace(ends[0], ends[1], _POINTS), near, -near, [0]]).clip(*ends)
    x = np.sort(x.astype(np.int64) & ~3)
    x = x[np.diff(x, prepend=x[0] - 1) > 0]  # np.unique hashes, and takes twenty times as long
    y = function(x.astype(np.float64)).clip(-_LARGEST - 1, _LARGEST)
    defined = ~np.isnan(y)
    y = np.interp(x, x[defined], y[defined])
    weights = np.where((low <= x) & (x <= high), 1, _UNSEEN)

    cuts = [0, int(np.searchsorted(x, 0)), len(x) - 1]
    pieces = [_piece(x, y, weights, first, last) for first, last in pairwise(cuts) if first < last]
    heapq.heapify(pieces)
    while len(pieces) < MOST_SEGMENTS - 1 and -pieces[0].merit > _GOOD_ENOUGH:
        worst = heapq.heappop(pieces)
        for first, last in ((worst.first, worst.cut), (worst.cut, worst.last)):
            heapq.heappush(pieces, _piece(x, y, weights, first, last))
    return np.array([*sorted(piece.segment for piece in pieces), (x[-1], round(y[-1]), 0)], SEGMENT)


def _piece(x: Array, y: Array, weights: Array, first: int, last: int) -> _Piece:
    """The segment from one point up to another, and where to cut it if it is not good enough."""
    run, wanted = x[first : last + 1] - x[first], y[first : last + 1]
    chord = float((wanted[-1] - wanted[0]) / run[-1])
    k = next((k for k in (3, 2, 1) if abs(chord) * 2 ** (8 * k + 8) <= _LARGEST), 0)
    slope = min(max(round(chord * 2 ** (8 * k + 8)), -_LARGEST), _LARGEST)
    missing = (wanted - (run * slope >> 8 * k + 8))[: None if last - first > 1 else 1]  # the latter may span a jump
    least, most = float(missing.min()), float(missing.max())
    base = min(max(round((least + most) / 2), -_LARGEST - 1), _LARGEST)
    error = float((np.abs(missing - base) * weights[first : last + 1]).max()) if len(missing) > 1 else 0
    # A slope may have as few as 8 bits, so a straight line can need cutting too.
    bend = np.abs(wanted - wanted[0] - run * chord)
    cut = bend.argmax() if bend.max() > (most - least) / 2 else np.searchsorted(run, run[-1] // 2)
    return _Piece(-error, first, last, min(max(first + int(cut), first + 1), last - 1), (x[first] | k, base, slope))
