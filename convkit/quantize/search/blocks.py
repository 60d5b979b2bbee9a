"""Quantizes one matrix to 4 bits in blocks, with no graph around it."""

import math

import numpy as np

from ...ir import Array
from ...ir.pages import release_pages
from ..materialize.block_scales import BLOCK, CODES, block_scales
from ..materialize.weights import QuantizedWeights, round_in_blocks
from .gptq import Gptq

_MOST_ELEMENTS = 2**21  # that are rounded at a time


def quantize_in_blocks(weights: Array, second: Array | None = None, rows: float = math.inf) -> QuantizedWeights:
    """`weights` is [out, in], and `in` is a multiple of `BLOCK`.

    With `second`, the [in, in] second moments of the layer's inputs, the weights make up for each other's rounding.
    The fewer `rows` the moments come from, the less they are trusted.
    """
    if second is None or not np.isfinite(second).all():
        return round_in_blocks(weights)
    gptq = Gptq(np.asarray(second, np.float32)[None], rows)
    values, scale = np.empty(weights.shape, np.int8), block_scales(weights, gptq.importance[0])
    step = max(_MOST_ELEMENTS // weights.shape[1], 1)
    for part in (slice(start, start + step) for start in range(0, len(weights), step)):
        values[part] = gptq.round(weights[None, part], scale[None, part].repeat(BLOCK, -1), CODES)[0]
    release_pages(weights)
    return QuantizedWeights(values, scale, None, 4, BLOCK)
