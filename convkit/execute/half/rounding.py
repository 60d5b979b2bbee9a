"""Rounds float32 arrays to the values of float16."""

from collections.abc import Iterator

import numpy as np

from ...ir import Array
from ..registry import CACHED_ELEMENTS, Block, blocks
from ..threads import for_each

LARGEST, SMALLEST_STEP = 65504, 2**-24


def rounded(x: Array, bits: int = 10, whole: np.ufunc = np.rint) -> Array:
    """Rounds float32 to float16's range and to `bits` fraction bits. numpy's own cast is much slower."""
    if x.dtype != np.float32:
        return x
    flat, result = x.reshape(-1), np.empty(x.size, np.float32)
    for_each(lambda block: round_into(flat[block], result[block], bits, whole), pieces(x.size), x.size)
    return result.reshape(x.shape)


def pieces(count: int) -> Iterator[Block]:
    return blocks([count], CACHED_ELEMENTS // 2)


def round_into(x: Array, out: Array, bits: int = 10, whole: np.ufunc = np.rint) -> None:
    exponents = x.view(np.int32) & 0x7F800000
    may_overflow = exponents.max(initial=0) >= (127 + 15) << 23
    exponents.clip(np.int32((127 - 14) << 23), np.int32((127 + 15) << 23), exponents)
    exponents -= bits << 23
    step = exponents.view(np.float32)
    whole(np.divide(x, step, out=out), out=out)
    out *= step
    if may_overflow:
        np.multiply(out, np.inf, out=out, where=np.abs(out) > LARGEST)
