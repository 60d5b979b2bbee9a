"""Integer kernels of two operands that broadcast, and sums along axes."""

import math
from functools import lru_cache, partial

import numpy as np

from ...ir import Array, QParams
from .. import reductions
from ..registry import require
from .fixed_point import Multiplier, wrapped
from .operands import (
    INTEGER_KERNELS,
    QuantizedArray,
    every_centered,
    from_centered,
    integer_kernel,
)


def _on_one_scale(x: QuantizedArray, y: QuantizedArray, headroom: int) -> tuple[float, list[Array]]:
    """A fine scale that both operands share, and their centered values on it."""
    common = 2 * max(x.scale, y.scale)
    terms = [term.looked_up(_rescaled(term.qparams._replace(scale=term.scale / common), headroom)) for term in (x, y)]
    return common / 2**headroom, terms


@lru_cache(128)
def _rescaled(qparams: QParams, headroom: int) -> Array:
    return np.asarray(Multiplier.of(qparams.scale)(every_centered(qparams) << headroom), np.int32)


def _combine(
    combine: np.ufunc, out: QParams, x: QuantizedArray, y: QuantizedArray, *, activation: str = "NONE"
) -> Array:
    scale, terms = _on_one_scale(x, y, 15 if x.data.itemsize == 2 else 20)
    rescale = Multiplier.of(scale / out.scale)
    return from_centered(out, lambda a, b: rescale(combine(a, b, dtype=np.int64)), *terms, activation=activation)


INTEGER_KERNELS.update(ADD=partial(_combine, np.add), SUB=partial(_combine, np.subtract))


@integer_kernel
def squared_difference(out: QParams, x: QuantizedArray, y: QuantizedArray) -> Array:
    scale, terms = _on_one_scale(x, y, 7)
    rescale = Multiplier.of(scale * scale / out.scale)
    return from_centered(out, lambda a, b: rescale(np.square(a - b, dtype=np.int64)), *terms)


@integer_kernel
def mul(out: QParams, x: QuantizedArray, y: QuantizedArray, *, activation: str = "NONE") -> Array:
    rescale = Multiplier.of(x.scale * y.scale / out.scale)

    def centered(a: Array, b: Array) -> Array:
        product = rescale(np.multiply(a, b, dtype=np.int64))
        fits = out.dtype == "i16" or np.abs(product).max(initial=0) < 2**15
        require(fits, "the optimized kernel wraps a product so far beyond the range of the result")
        return product

    return from_centered(out, centered, x.centered(np.int16), y.centered(np.int16), activation=activation)


@integer_kernel
def prelu(out: QParams, x: QuantizedArray, y: QuantizedArray) -> Array:
    rising, leaking = (Multiplier.of(x.scale * slope / out.scale) for slope in (1, y.scale))
    slopes = np.broadcast_to(y.centered(), x.data.shape)
    return from_centered(out, lambda a, slope: np.where(a >= 0, rising(a), leaking(a * slope)), x.centered(), slopes)


def _total(x: QuantizedArray, axes: Array, keep_dims: bool) -> Array:
    return wrapped(np.asarray(reductions.sum_(x.centered(np.int32), axes, keep_dims=keep_dims)))


@integer_kernel
def sum_(out: QParams, x: QuantizedArray, axes: Array, *, keep_dims: bool = False) -> Array:
    return from_centered(out, Multiplier.of(x.scale / out.scale), _total(x, axes, keep_dims))


@integer_kernel
def mean(out: QParams, x: QuantizedArray, axes: Array, *, keep_dims: bool = False) -> Array:
    total = _total(x, axes, keep_dims)
    count = max(x.data.size // max(total.size, 1), 1)
    gain = Multiplier.of(x.scale / out.scale)
    shift = min(int(math.log2(count)), 32, 31 + int(gain.exponent))
    return from_centered(out, Multiplier((gain.fraction << shift) // count, gain.exponent - shift), total)
