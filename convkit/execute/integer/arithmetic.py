"""Integer kernels of two operands that broadcast, and sums along axes."""

import math
from functools import lru_cache, partial
from typing import Any

import numpy as np

from ...ir import Array
from .. import reductions
from ..registry import require
from .codes import INTEGER_KERNELS, Codes, Grid, integer_kernel
from .fixed_point import Multiplier, wrapped


def _on_one_scale(x: Codes, y: Codes, headroom: int) -> tuple[float, list[Array]]:
    """A fine scale, and the steps of both operands on it."""
    common = 2 * max(x.scale, y.scale)
    terms = [term.looked_up(_rescaled(Grid(term.dtype, term.scale / common, term.zero), headroom)) for term in (x, y)]
    return common / 2**headroom, terms


@lru_cache(128)
def _rescaled(grid: Grid, headroom: int) -> Array:
    return np.asarray(Multiplier.of(grid.scale)(grid.every_step() << headroom), np.int32)


def _combine(combine: np.ufunc, out: Grid, x: Codes, y: Codes, *, activation: str = "NONE") -> Array:
    scale, terms = _on_one_scale(x, y, 15 if x.is_wide else 20)
    rescale = Multiplier.of(scale / out.scale)
    return out.fill(lambda a, b: rescale(combine(a, b, dtype=np.int64)), *terms, activation=activation)


INTEGER_KERNELS.update(ADD=partial(_combine, np.add), SUB=partial(_combine, np.subtract))


@integer_kernel
def squared_difference(out: Grid, x: Codes, y: Codes) -> Array:
    scale, terms = _on_one_scale(x, y, 7)
    rescale = Multiplier.of(scale * scale / out.scale)
    return out.fill(lambda a, b: rescale(np.square(a - b, dtype=np.int64)), *terms)


@integer_kernel
def mul(out: Grid, x: Codes, y: Codes, *, activation: str = "NONE") -> Array:
    rescale = Multiplier.of(x.scale * y.scale / out.scale)

    def steps(a: Array, b: Array) -> Any:
        product = rescale(np.multiply(a, b, dtype=np.int64))
        fits = out.is_wide or np.abs(product).max(initial=0) < 2**15
        require(fits, "the optimized kernel wraps a product so far beyond the range of the result")
        return product

    return out.fill(steps, x.steps(np.int16), y.steps(np.int16), activation=activation)


@integer_kernel
def prelu(out: Grid, x: Codes, y: Codes) -> Array:
    rising, leaking = (Multiplier.of(x.scale * slope / out.scale) for slope in (1, y.scale))
    slopes = np.broadcast_to(y.steps(), x.data.shape)
    return out.fill(lambda a, slope: np.where(a >= 0, rising(a), leaking(a * slope)), x.steps(), slopes)


def _total(x: Codes, axes: Array, keep_dims: bool) -> Array:
    return wrapped(np.asarray(reductions.sum_(x.steps(np.int32), axes, keep_dims=keep_dims)))


@integer_kernel
def sum_(out: Grid, x: Codes, axes: Array, *, keep_dims: bool = False) -> Array:
    return out.fill(Multiplier.of(x.scale / out.scale), _total(x, axes, keep_dims))


@integer_kernel
def mean(out: Grid, x: Codes, axes: Array, *, keep_dims: bool = False) -> Array:
    total = _total(x, axes, keep_dims)
    count = max(x.data.size // max(total.size, 1), 1)
    gain = Multiplier.of(x.scale / out.scale)
    shift = min(int(math.log2(count)), 32, 31 + gain.exponent)
    return out.fill(Multiplier((gain.fraction << shift) // count, gain.exponent - shift), total)
