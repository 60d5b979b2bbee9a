"""Runs a graph as LiteRT's GPU accelerator does in float16. What it knows was measured on the WebGPU backend.

Every tensor is rounded. So are the products in a layer, and their running sum after each term, which is where most of
the error comes from. Doing that term by term would take hundreds of times as long, so it is modelled: see `_layer`.
"""

import math
from collections.abc import Callable, Collection
from functools import lru_cache, partial
from typing import Any

import numpy as np

from ..graph import Array, Graph, Op, Tensor
from ..language.table import OpTable
from .elementwise import activate
from .layers import linear_view
from .registry import CACHED_ELEMENTS, KERNELS, Kernel, blocks
from .run import Watch, _Run, runs_on_codes
from .threads import for_each

_LARGEST = 65504
_ROUNDING = 2.07e-4  # the root mean square of a rounding's relative error
_WAVES, _PATTERNS = 16, 64  # of `_drifts`
_LEAST_PROBES, _TERMS_PER_PROBED = 128, 4096
_CHECKPOINTS = 16  # how many partial sums are tested for overflow
_FEW_ROWS, _LANES = 16, 8  # up to so many rows, a layer shares each sum among several threads
_WINOGRAD_LOSS = 1.9

_LAYERS = {"CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL"}
# These work in float32. Vulkan lets a driver cut the result off rather than round it, and Mesa does.
_TRUNCATING = {"SUM", "MEAN", "AVERAGE_POOL_2D", "SOFTMAX"}
# These take several steps, which costs about one bit.
_STEPWISE = {"LOGISTIC", "TANH", "GELU", "HARD_SWISH", "RSQRT", "LOG", "POW", "RESIZE_BILINEAR"}
# These give only values that they were given, so rounding again would just cost time.
_EXACT = {"RESHAPE", "TRANSPOSE", "SLICE", "STRIDED_SLICE", "SPLIT", "CONCATENATION", "PAD", "RELU", "MAX_POOL_2D"}


def execute_in_half(
    graph: Graph,
    inputs: list[Array],
    table: OpTable | None,
    watch: Watch | None = None,
    on_cpu: Collection[Op] = frozenset(),
) -> list[Array]:
    """`execute`, with all ops but `on_cpu` in float16. Arrays stay float32, and `watch` sees them rounded.

    The errors of sums are as large as the accelerator's, and the same on each run, but they are not the same errors.
    """
    return _HalfRun(table, watch, graph, on_cpu).start(graph, inputs)


class _HalfRun(_Run):
    def __init__(self, table: OpTable | None, watch: Watch | None, graph: Graph, on_cpu: Collection[Op]) -> None:
        super().__init__(table, watch, once=graph)
        # A loop or a branch only hands its operands on, to ops that are placed by themselves.
        self.on_gpu = {op for op in graph.all_ops() if not op.subgraphs}.difference(on_cpu)

    def kernel(self, op: Op) -> Kernel:
        plain = super().kernel(op)
        if op not in self.on_gpu:
            return plain
        on_reals = runs_on_codes(op) and op.kind in KERNELS and op.kind != "DEQUANTIZE"
        compute = _in_half(op, partial(KERNELS[op.kind], **op.options) if on_reals else plain)

        def operand(tensor: Tensor | None, array: Array | None) -> Array | None:
            if tensor is None or array is None:
                return None
            if on_reals and tensor.quantization:
                return _rounded(_decoded(tensor, array))
            return array if tensor.producer in self.on_gpu else _rounded(array)

        def run(*arrays: Array | None) -> Any:
            result = compute(*map(operand, op.inputs, arrays))
            return _encoded(op.outputs[0], result) if on_reals and op.outputs[0].quantization else result

        return run


def _in_half(op: Op, plain: Kernel) -> Kernel:
    """What computes `op` from rounded operands."""
    if op.kind in _EXACT:
        return plain
    if op.outputs[0].dtype == "f32" or runs_on_codes(op):
        if op.kind in _LAYERS:
            return partial(_layer, op)
        if op.kind == "EXP":
            return lambda x: _rounded(np.exp2(_rounded(x * np.float16(math.log2(math.e)))))
        if op.kind == "CUMSUM":
            return lambda x, axis: plain(x.astype(np.float16), axis).astype(np.float32)
    finish = partial(_rounded, bits=10 - (op.kind in _STEPWISE), whole=np.trunc if op.kind in _TRUNCATING else np.rint)

    def run(*arrays: Array | None) -> Any:
        result = plain(*arrays)
        return list(map(finish, result)) if type(result) is list else finish(result)

    return run


def _rounded(x: Any, bits: int = 10, whole: np.ufunc = np.rint) -> Any:
    """A float32 array with float16's range, and so many bits after the first. numpy's own cast is much slower."""
    if x.dtype != np.float32:
        return x
    flat, result = x.reshape(-1), np.empty(x.size, np.float32)
    for_each(lambda block: _round(flat[block], result[block], bits, whole), _pieces(x.size), x.size)
    return result.reshape(x.shape)


def _pieces(count: int) -> Any:
    return blocks([count], CACHED_ELEMENTS // 2)


def _round(x: Array, out: Array, bits: int = 10, whole: np.ufunc = np.rint) -> None:
    exponents = x.view(np.int32) & 0x7F800000
    may_overflow = exponents.max(initial=0) >= (127 + 15) << 23
    exponents.clip(np.int32((127 - 14) << 23), np.int32((127 + 15) << 23), exponents)
    exponents -= bits << 23
    step = exponents.view(np.float32)
    whole(np.divide(x, step, out=out), out=out)
    out *= step
    if may_overflow:
        np.multiply(out, np.inf, out=out, where=np.abs(out) > _LARGEST)


def _decoded(tensor: Tensor, codes: Array) -> Array:
    """The accelerator computes on real values, also where the CPU has an integer or a hybrid kernel."""
    from .integer.codes import Codes, Grid

    return Codes(**vars(Grid.of(tensor)), data=codes).real()


def _encoded(tensor: Tensor, real: Array) -> Array:
    from .integer.codes import Grid

    grid = Grid.of(tensor)
    return grid.fill(lambda x: np.rint(np.nan_to_num(x) / grid.scale), real)


def _layer(op: Op, *operands: Any) -> Array:
    """A sum that is rounded after each term is the exact sum of slightly changed terms.

    Each term changes by all the relative errors that come after it. So the layer runs a second time, with weights times
    such a drift, which gives each result an error that fits its own partial sums.
    """
    *target, x, weights, bias = _operands(op, list(operands))
    options = {name: value for name, value in op.options.items() if name != "activation"}
    if op.kind == "BATCH_MATMUL":  # as [..., outputs, terms], like a filter
        x, weights = x.mT if options.get("adj_x") else x, weights if options.get("adj_y") else weights.mT
        options = {"adj_y": True}

    def product(w: Array) -> Array:
        result: Array = KERNELS[op.kind](*([*target, w, x] if target else [x, w]), **options)
        return np.ascontiguousarray(result)

    sums = product(weights)
    if sums.size and weights.size:
        table = _as_table(op, weights)
        depth, rows = table.shape[-1], sums.size // sums.shape[-1]
        lanes = _lanes(op, weights, rows)
        drifts = _drifts(depth, lanes)[np.arange(table.shape[-2]) % _PATTERNS]
        errors = product(_as_weights(op, table * drifts, weights))
        gain, spread = _probed(op, x, table, sums.size, lanes)
        if max(errors.max(), -errors.min()) > _LARGEST / 8 * _ROUNDING * math.sqrt(depth / lanes):
            _mark_overflows(sums, table, lambda part: product(_as_weights(op, part, weights)))
        _add_errors(sums.reshape(-1), errors.reshape(-1), gain, spread * _winograd_loss(op, x, weights, sums))
    if bias is not None and bias.any():
        sums += bias
        sums = _rounded(sums)
    return activate(sums, op.options.get("activation", "NONE"))


def _operands(op: Op, arrays: list[Any]) -> list[Any]:
    """The result's shape if it is an operand, and then the input, the weights and the bias."""
    if op.kind == "TRANSPOSE_CONV":
        target, weights, x, bias = [*arrays, None][:4]
        return [target, x, weights, bias]
    return [*arrays, None][:3]


def _as_table(op: Op, weights: Array) -> Array:
    """The weights as [..., outputs, terms], with the terms in the order in which they are added."""
    if op.kind == "DEPTHWISE_CONV_2D":
        return weights.reshape(-1, weights.shape[-1]).T
    return weights if op.kind == "BATCH_MATMUL" else weights.reshape(len(weights), -1)


def _as_weights(op: Op, table: Array, like: Array) -> Array:
    return (table.T if op.kind == "DEPTHWISE_CONV_2D" else table).reshape(like.shape)


def _lanes(op: Op, weights: Array, rows: int) -> int:
    is_dense = op.kind == "FULLY_CONNECTED" or (op.kind == "CONV_2D" and weights.shape[1:3] == (1, 1))
    if not is_dense or rows > _FEW_ROWS:
        return 1
    return _LANES if len(weights) < 4096 else 2


def _winograd_loss(op: Op, x: Array, weights: Array, sums: Array) -> float:
    """The accelerator takes Winograd's way for 3 by 3 filters on enough channels and tiles of 4 by 4."""
    if op.kind != "CONV_2D" or weights.shape[1:] != (3, 3, x.shape[-1]):
        return 1
    is_dense = {*op.options.get("stride", ()), *op.options.get("dilation", ())} <= {1}
    tiles = math.prod(-(-size // 4) for size in sums.shape[1:3])
    return _WINOGRAD_LOSS if is_dense and min(x.shape[-1], len(weights)) > 60 and tiles >= 32 else 1


@lru_cache(32)
def _drifts(depth: int, lanes: int) -> Array:
    """Some patterns of the relative change in each term: a random walk in each lane, from its last term back.

    A walk is made of its principal waves, with random signs only, so that none comes out unusually large or small.
    """
    random, terms = np.random.default_rng(depth), np.arange(depth)
    frequencies = (np.arange(_WAVES)[:, None] + 0.5) * np.pi
    waves = np.cos(frequencies * terms / depth) / frequencies * math.sqrt(2 * (depth - 1) / lanes)
    drifts = random.choice([-1.0, 1.0], (_PATTERNS, depth))  # the product's own rounding
    for lane in range(lanes):
        own = terms // 4 % lanes == lane
        drifts[:, own] += random.choice([-1.0, 1.0], (_PATTERNS, _WAVES)) @ waves[:, own]
    drifts += random.choice([-1.0, 1.0], (_PATTERNS, 1)) * math.sqrt((lanes - 1) / 2)  # adding up the lanes
    return np.asarray(drifts * _ROUNDING, np.float32)


def _probed(op: Op, x: Array, table: Array, count: int, lanes: int) -> tuple[float, float]:
    """Adds up some results term by term. Gives the share that they gain, and their error against the modelled one.

    Roundings are not always independent: a zero has none, and terms that are small against the sum are all lost.
    """
    depth = table.shape[-1]
    terms = _some_terms(op, x, table, max(count // _TERMS_PER_PROBED, _LEAST_PROBES))
    if terms is None:
        return 0, 1
    if lanes > 1:
        terms = np.pad(terms, [(0, 0), (0, -depth % (4 * lanes))])
        terms = terms.reshape(len(terms), -1, lanes, 4).swapaxes(1, 2)
    terms = terms.reshape(len(terms), lanes, -1)
    in_lanes = _rounded(terms).astype(np.float16).cumsum(-1)[..., -1]
    partial_sums = terms.cumsum(-1, np.float64)
    exact = partial_sums[..., -1].sum(-1)
    errors = in_lanes.cumsum(-1)[:, -1] - exact
    squares = np.square(partial_sums[..., 1:]).sum((1, 2)) + np.square(terms).sum((1, 2)) + exact**2 * (lanes - 1) / 2
    is_finite = np.isfinite(errors)
    exact, errors, expected = exact[is_finite], errors[is_finite], squares[is_finite] * _ROUNDING**2
    if not exact.any():
        return 0, 1
    shares = 1 / (expected + expected.mean())  # so that no single large result decides
    signal = shares @ exact**2
    gain = shares @ (errors * exact) / signal
    if gain**2 * signal * len(exact) < 9 * (shares @ errors**2):  # within three standard errors of none
        gain = 0
    return float(gain), math.sqrt(shares @ (errors - gain * exact) ** 2 / (shares @ expected))


def _some_terms(op: Op, x: Array, table: Array, count: int) -> Array | None:
    """The products that `count` of the results are the sums of."""
    random = np.random.default_rng(count)
    columns = random.integers(table.shape[-2], size=count)
    if op.kind == "BATCH_MATMUL":
        batch = np.broadcast_shapes(x.shape[:-2], table.shape[:-2])
        *matrices, rows = (random.integers(size, size=count) for size in (*batch, x.shape[-2]))
        x, table = (np.broadcast_to(z, (*batch, *z.shape[-2:])) for z in (x, table))
        return np.asarray(x[*matrices, rows] * table[*matrices, columns])
    vectors = linear_view(op, x, count) if op.kind != "DEPTHWISE_CONV_2D" or table.shape[-1] > 49 else None
    if vectors is None:
        return None
    groups, rows = columns * len(vectors) // len(table), np.arange(count) % vectors.shape[1]
    return np.asarray(vectors[groups, rows] * table[columns])


def _mark_overflows(sums: Array, table: Array, product: Callable[[Array], Array]) -> None:
    """A partial sum that has overflowed stays infinite, even if the later terms cancel it."""
    terms = np.arange(table.shape[-1])
    for stop in np.unique(np.linspace(1, len(terms), _CHECKPOINTS, dtype=int))[-2::-1]:
        so_far = product(table * (terms < stop))
        np.copyto(sums, so_far * np.inf, where=np.abs(so_far) > _LARGEST)


def _add_errors(sums: Array, errors: Array, gain: float, spread: float) -> None:
    """All rows share a drift, so each error takes its sign from a low bit of its own. Equal rows still err alike."""

    def fill(block: Any) -> None:
        total, bits = sums[block], errors[block].view(np.uint32)
        bits ^= bits >> 6 << 31
        if gain:
            total *= 1 + gain
        total += errors[block] * np.float32(spread)
        _round(total, total)

    for_each(fill, _pieces(sums.size), sums.size)
