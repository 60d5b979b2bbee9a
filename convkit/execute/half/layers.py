"""The accelerator's convolutions and matrix products in float16, by the kernel that it picks for each."""

import math

import numpy as np

from ...ir import Array, Op
from ..elementwise import activate
from ..layers import finish, linear_view
from ..registry import KERNELS
from ..windows import windows_of
from .rounding import rounded
from .sums import matrix_sums, sums_in_half

_FEW_ROWS = 16


def layer(op: Op, *operands: Array) -> Array:
    is_transposed = op.kind == "TRANSPOSE_CONV"  # its operands are the result's shape, the weights and the input
    x, weights = operands[2 if is_transposed else 0], operands[1]
    bias = next(iter(operands[3 if is_transposed else 2 :]), None)
    options = {name: value for name, value in op.options.items() if name != "activation"}
    if op.kind == "BATCH_MATMUL":
        x, weights = x.mT if options.get("adj_x") else x, weights if options.get("adj_y") else weights.mT
        return rounded(matrix_sums(x, weights))
    is_depthwise = op.kind == "DEPTHWISE_CONV_2D"

    def product(table: Array) -> Array:
        w = (table.T if is_depthwise else table).reshape(weights.shape)
        return np.asarray(KERNELS[op.kind](*([operands[0], w, x] if is_transposed else [x, w]), **options))

    def pairs(count: int) -> tuple[Array, Array] | None:
        if (vectors := linear_view(op, x, count)) is None:
            return None
        columns = np.random.default_rng(count).integers(len(table), size=count)
        return vectors[columns * len(vectors) // len(table), np.arange(count) % vectors.shape[1]], table[columns]

    table = weights.reshape(-1, weights.shape[-1]).T if is_depthwise else weights.reshape(len(weights), -1)
    if _suits_winograd(op, x, weights):
        sums = _winograd(x, weights, options.get("padding", "VALID"))
    else:
        sums = sums_in_half(x, table, product, pairs, _lanes(op, x, weights))
    return activate(rounded(finish(sums, bias)), op.options.get("activation", "NONE"))


def _lanes(op: Op, x: Array, weights: Array) -> int:
    """Among how many threads each sum is shared, four terms at a time."""
    if op.kind == "TRANSPOSE_CONV":  # each result gets only some of the taps, which shortens its sum as much
        return math.prod(map(min, op.options.get("stride", (1, 1)), weights.shape[1:3]))
    is_dense = op.kind in ("FULLY_CONNECTED", "CONV_2D") and weights[0].size == weights.shape[-1] == x.shape[-1]
    if not is_dense or x.size > _FEW_ROWS * x.shape[-1]:
        return 1
    return min(8 if len(weights) < 4096 else 2, -(-x.shape[-1] // 4))


def _suits_winograd(op: Op, x: Array, weights: Array) -> bool:
    if op.kind != "CONV_2D" or weights.shape[1:] != (3, 3, x.shape[-1]) or min(x.shape[-1], len(weights)) <= 60:
        return False
    tiles = math.prod(-(-int(size) // 4) for size in op.outputs[0].shape[1:3])
    return tiles >= 32 and {*op.options.get("stride", ()), *op.options.get("dilation", ())} <= {1}


def _winograd(x: Array, filter: Array, padding: str) -> Array:
    """A 3 by 3 convolution in tiles of 4 by 4, which has shorter sums that cancel more."""
    points = np.array([0, 1, -1, 2, -2]) * math.sqrt(0.5)

    def powers(count: int) -> Array:  # the last point is at infinity
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]]).astype(np.float32)

    def on_both_sides(matrix: Array, tiles: Array, bits: int = 9) -> Array:  # a bit less, for the steps within a pass
        half_done = rounded(matrix @ tiles.reshape(len(tiles), -1), bits)
        return rounded(matrix @ half_done.reshape(len(matrix), len(tiles), -1), bits)

    border = int(padding == "SAME")
    sizes = [size + 2 * border - 2 for size in x.shape[1:3]]
    x = np.pad(x, [(0, 0), *((border, border + -size % 4) for size in sizes), (0, 0)])
    tiles = windows_of(x, (6, 6), (4, 4), (1, 1), "VALID").transpose(3, 4, 0, 1, 2, 5)
    inputs = on_both_sides(np.linalg.inv(powers(6)).T, tiles).reshape(36, -1, x.shape[-1])
    weights = on_both_sides(powers(3), filter.transpose(1, 2, 0, 3), 10).reshape(36, len(filter), -1)
    sums = on_both_sides(powers(4).T, rounded(matrix_sums(inputs, weights)).reshape(6, 6, -1))
    batch, rows, columns = tiles.shape[2:5]
    image = sums.reshape(4, 4, batch, rows, columns, -1).transpose(2, 3, 0, 4, 1, 5)
    return np.asarray(image.reshape(batch, 4 * rows, 4 * columns, -1)[:, : sizes[0], : sizes[1]])
