"""Models the error of a sum of products that is rounded to float16 after each term."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import TypeAlias

import numpy as np

from ...ir import Array
from ..layers import batch_matmul
from ..registry import Block
from ..threads import for_each
from .rounding import LARGEST, SMALLEST_STEP, pieces

_Product: TypeAlias = Callable[[Array], Array]  # an input times the given weights
_Pairs: TypeAlias = Callable[[int], tuple[Array, Array] | None]  # both factors of each term, for so many of the results

_ROUNDING = 2.07e-4  # the root mean square of a rounding's relative error
_WAVES, _PATTERNS = 16, 64  # of `_drifts`
_SHORT_SUM = 96  # terms, up to which the model is trusted without probes
_LEAST_PROBES, _RESULTS_PER_PROBE = 96, 4096
_CHECKPOINTS = 16  # how many partial sums are tested for overflow
_MARGIN = 1.12  # 1 dB, since the errors of one run are a random draw, and too low a figure is the lesser evil


def matrix_sums(x: Array, table: Array) -> Array:
    def pairs(count: int) -> tuple[Array, Array]:
        count *= 4  # attention's terms have one sign, so that even a slight loss adds up
        random, batch = np.random.default_rng(count), np.broadcast_shapes(x.shape[:-2], table.shape[:-2])
        *which, rows, columns = (random.integers(size, size=count) for size in (*batch, x.shape[-2], table.shape[-2]))
        left, right = (np.broadcast_to(z, (*batch, *z.shape[-2:])) for z in (x, table))
        return left[*which, rows], right[*which, columns]

    return sums_in_half(x, table, partial(batch_matmul, x, adj_y=True), pairs, 1)


def sums_in_half(x: Array, table: Array, product: _Product, pairs: _Pairs, lanes: int) -> Array:
    """`product(table)` with the errors of running sums. The weights are [..., outputs, terms], in the order of adding.

    A sum that is rounded after each term is the exact sum of terms that have each drifted by the relative errors after
    them. So a second product, with weights times such a drift, gives each result an error that fits its partial sums.
    """
    sums, depth = np.ascontiguousarray(product(table)), table.shape[-1]
    if not sums.size or not depth:
        return sums
    drifting = _drifts(depth, lanes).take(np.arange(table.shape[-2]), 0, mode="wrap")
    errors = np.ascontiguousarray(product(table * drifting))
    largest_error = max(errors.max(), -errors.min())
    if largest_error > LARGEST / 8 * _ROUNDING * math.sqrt(depth / lanes):
        _mark_overflows(sums, table, product)
    is_doubtful = depth > _SHORT_SUM * lanes or largest_error < SMALLEST_STEP * depth
    probes = pairs(max(sums.size // _RESULTS_PER_PROBE, _LEAST_PROBES)) if is_doubtful else None
    gain, spread = _probed(np.multiply(*probes), lanes) if probes else (0, _share_of_roundings(x))
    all_sums, all_errors = sums.reshape(-1), errors.reshape(-1)

    def add(block: Block) -> None:
        # All rows share a drift, so each error takes its sign from a low bit of its own. Equal rows still err alike.
        total, error, bits = all_sums[block], all_errors[block], all_errors[block].view(np.uint32)
        bits ^= bits >> 6 << 31
        error *= spread * _MARGIN
        if gain:
            total *= 1 + gain
        total += error

    for_each(add, pieces(sums.size), sums.size)
    return sums


@lru_cache(32)
def _drifts(depth: int, lanes: int) -> Array:
    """Some patterns of the relative change in each term: a random walk in each lane, from its last term back.

    A walk is made of its principal waves, with random signs only, so that none comes out unusually large or small.
    """
    random, terms = np.random.default_rng(depth), np.arange(depth)

    def signs(*shape: int) -> Array:
        return random.integers(2, size=(_PATTERNS, *shape), dtype=np.int8) * np.float32(2) - 1

    frequencies = (np.arange(_WAVES)[:, None] + 0.5) * np.pi
    waves = np.cos(frequencies * terms / depth) / frequencies * math.sqrt(2 * (depth - 1) / lanes)
    drifts = signs(depth) + signs(1) * math.sqrt((lanes - 1) / 2)  # from the product itself, and from adding the lanes
    for lane in range(lanes):
        drifts += signs(_WAVES) @ (waves * (terms // 4 % lanes == lane)).astype(np.float32)
    return drifts * _ROUNDING


def _share_of_roundings(x: Array) -> float:
    """What is left of the modelled error, since adding a zero is exact."""
    some = x.flat[:: x.size // 4099 | 1]
    return math.sqrt((np.count_nonzero(some) + 1) / (len(some) + 1))


def _probed(terms: Array, lanes: int) -> tuple[float, float]:
    """Adds up each row term by term. Gives the share that the sums gain, and their error against the modelled one.

    Roundings are not always independent. Terms that are alike round alike, and those far below the sum are all lost.
    """
    if lanes > 1:
        terms = np.pad(terms, [(0, 0), (0, -terms.shape[1] % (4 * lanes))])
        terms = terms.reshape(len(terms), -1, lanes, 4).swapaxes(1, 2)
    terms = terms.reshape(len(terms), lanes, -1)
    exact, partial_sums = terms.sum((1, 2), np.float64), terms.cumsum(-1)
    errors = terms.astype(np.float16).cumsum(-1)[..., -1].cumsum(-1)[:, -1] - exact
    squares = (np.square(partial_sums) + np.square(terms)).sum((1, 2)) + exact**2 * (lanes - 1) / 2
    is_finite = np.isfinite(errors + squares)
    exact, errors, expected = exact[is_finite], errors[is_finite], squares[is_finite] * _ROUNDING**2
    if not (exact.any() and expected.any()):
        return 0, 1
    shares = 1 / (expected + expected.mean())  # so that no single large result decides
    signal = shares @ exact**2
    gain = shares @ (errors * exact) / signal
    if gain**2 * signal * len(exact) < 9 * (shares @ errors**2):  # within three standard errors of none
        gain = 0
    return float(gain), math.sqrt(shares @ (errors - gain * exact) ** 2 / (shares @ expected))


def _mark_overflows(sums: Array, table: Array, product: _Product) -> None:
    """A partial sum that has overflowed stays infinite, even if the later terms cancel it."""
    terms = np.arange(table.shape[-1])
    for stop in np.unique(np.linspace(1, len(terms), _CHECKPOINTS, dtype=int))[::-1]:
        so_far = product(table * (terms < stop))
        np.copyto(sums, so_far * np.inf, where=np.abs(so_far) > LARGEST)
