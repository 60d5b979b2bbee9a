"""Runs a graph as LiteRT's GPU accelerator does in float16. What it knows was measured on the WebGPU backend.

Every tensor is rounded. So are the products in a layer, and their running sum after each term, which is where most of
the error comes from. Doing that term by term would take hundreds of times as long, so it is modelled: see `_sums`.
"""

import math
from collections.abc import Callable, Collection, Mapping
from functools import cache, lru_cache, partial
from typing import Any, TypeAlias

import numpy as np

from ..graph import Array, Graph, Op, Tensor
from ..language.table import OpTable
from .elementwise import activate, gelu
from .layers import batch_matmul, linear_view
from .registry import CACHED_ELEMENTS, KERNELS, Kernel, blocks
from .run import Watch, _Run, runs_on_codes
from .threads import for_each
from .windows import windows_of

_Product: TypeAlias = Callable[[Array], Array]  # an input times the given weights
_Pairs: TypeAlias = Callable[[int], tuple[Array, Array] | None]  # both factors of each term, for so many of the results

_LARGEST, _SMALLEST_STEP = 65504, 2**-24
_ROUNDING = 2.07e-4  # the root mean square of a rounding's relative error
_WAVES, _PATTERNS = 16, 64  # of `_drifts`
_SHORT_SUM = 96  # terms, up to which the model is trusted without probes
_LEAST_PROBES, _RESULTS_PER_PROBE = 96, 4096
_CHECKPOINTS = 16  # how many partial sums are tested for overflow
_FEW_ROWS = 16
_MARGIN = 1.12  # 1 dB, since the errors of one run are a random draw, and too low a figure is the lesser evil

_LAYERS = {"CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL"}
# These work in float32. Vulkan lets a driver cut the result off rather than round it, and Mesa does.
_TRUNCATING = {"SUM", "MEAN", "AVERAGE_POOL_2D", "SOFTMAX", "TANH"}
_BITS = {"RESIZE_BILINEAR": 8}  # as many as its several steps leave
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
        self.in_float32: set[Op] = set()
        for part in graph.walk():
            uses = part.count_uses()
            for last in self.on_gpu.intersection(part.ops):
                if self.on_gpu.issuperset(steps := _layer_norm_before(last, uses)):
                    self.in_float32.update(steps)

    def kernel(self, op: Op) -> Kernel:
        plain = super().kernel(op)
        if op not in self.on_gpu:
            return plain
        if op in self.in_float32:
            return lambda x, *others: plain(x if op.first_input.producer in self.on_gpu else _rounded(x), *others)
        on_reals = runs_on_codes(op) and op.kind in KERNELS and op.kind != "DEQUANTIZE"
        compute = _in_half(op, partial(KERNELS[op.kind], **op.options) if on_reals else plain)

        def operand(tensor: Tensor | None, array: Array | None) -> Any:
            if tensor is None or array is None:
                return None
            if on_reals and tensor.quantization:
                return _rounded(_decoded(tensor, array))
            return array if tensor.producer in self.on_gpu else _rounded(array)

        def run(*arrays: Array | None) -> Any:
            result = compute(*map(operand, op.inputs, arrays))
            return _encoded(op.outputs[0], result) if on_reals and op.outputs[0].quantization else result

        return run


def _layer_norm_before(last: Op, uses: Mapping[Tensor | None, int]) -> list[Op]:
    """The steps of a layer norm that ends in `last`, if any. The accelerator makes them one kernel, in float32."""
    if last.kind != "MUL":
        return []
    for centred, tensor in (last.inputs, last.inputs[::-1]):
        steps: list[Op] = []
        for kind in ("RSQRT", "ADD", "MEAN", "MUL", "SUB", "MEAN"):
            step = tensor and tensor.producer
            if not step or step.kind != kind or step.is_quantized or uses[tensor] != (3 if kind == "SUB" else 1):
                break
            steps.append(step)
            tensor = step.inputs[kind == "SUB"]
        else:
            _, shift, variance, square, difference, mean = steps
            is_wired = square.inputs == [centred, centred] and difference.inputs[0] is tensor and tensor is not None
            rows = (*last.outputs[0].shape[:-1], 1)
            epsilon = shift.inputs[1]
            is_plain = epsilon and epsilon.is_constant and epsilon.count == 1
            if is_wired and is_plain and mean.outputs[0].shape == variance.outputs[0].shape == rows:
                return steps
    return []


def _in_half(op: Op, plain: Kernel) -> Kernel:
    """What computes `op` from rounded operands."""
    if op.kind in _EXACT:
        return plain
    if op.outputs[0].dtype == "f32" or runs_on_codes(op):
        if op.kind in _LAYERS:
            return partial(_layer, op)
        if op.kind in _STEPS:
            return partial(_looked_up, _results_of(op.kind, **op.options))
        if op.kind == "POW":
            return partial(_power, plain)
        if op.kind == "CUMSUM":
            return lambda x, axis: plain(x.astype(np.float16), axis).astype(np.float32)
    finish = partial(_rounded, bits=_BITS.get(op.kind, 10), whole=np.trunc if op.kind in _TRUNCATING else np.rint)

    def run(*arrays: Array | None) -> Any:
        result = plain(*arrays)
        return list(map(finish, result)) if type(result) is list else finish(result)

    return run


def _exp(x: Array) -> Any:
    return np.exp2(x * math.log2(math.e))


def _gelu(x: Array, approximate: bool = False) -> Any:
    wide = x.astype(np.float32)
    erf = np.nan_to_num(2 * gelu(wide, approximate=approximate) / wide - 1)
    return x * 0.5 * (1 + erf.astype(np.float16))


# The steps that these ops take, each of which is rounded. They work on arrays of float16.
_STEPS: dict[str, Kernel] = {
    "EXP": _exp,
    "LOGISTIC": lambda x: 1 / (1 + _exp(-x)),
    "ELU": lambda x: np.where(x < 0, _exp(x) - 1, x),
    "GELU": _gelu,
    "HARD_SWISH": lambda x: x * (x * (1 / 6) + 0.5).clip(0, 1),
    "RSQRT": lambda x: 1 / np.sqrt(x),
    "LOG": lambda x: np.log2(x) * math.log(2),
}


@cache
def _results_of(kind: str, **options: Any) -> Array:
    """For each float16, under the leading bits that it has as a float32."""
    halves = (np.arange(1 << 19, dtype=np.uint32) << 13).view(np.float32).astype(np.float16)
    results = _STEPS[kind](np.arange(1 << 16, dtype=np.uint16).view(np.float16), **options)
    return np.asarray(results.astype(np.float32)[halves.view(np.uint16)])


def _looked_up(results: Array, x: Array) -> Array:
    bits, found = x.reshape(-1).view(np.uint32), np.empty(x.size, np.float32)
    for_each(lambda block: results.take(bits[block] >> 13, out=found[block], mode="wrap"), _pieces(x.size), x.size)
    return found.reshape(x.shape)


def _power(plain: Kernel, x: Array, y: Array) -> Any:
    size, exact = _rounded(np.exp2(_rounded(_rounded(np.log2(np.abs(x))) * y))), _rounded(plain(x, y))
    return np.where(np.isnan(size + exact), exact, np.copysign(size, exact))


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
    *target, x, weights, bias = _in_order(op, list(operands))
    options = {name: value for name, value in op.options.items() if name != "activation"}
    if op.kind == "BATCH_MATMUL":
        x, weights = x.mT if options.get("adj_x") else x, weights if options.get("adj_y") else weights.mT
        return _finished(_matrix_sums(x, weights))
    is_depthwise = op.kind == "DEPTHWISE_CONV_2D"

    def product(table: Array) -> Any:
        w = (table.T if is_depthwise else table).reshape(weights.shape)
        return KERNELS[op.kind](*([*target, w, x] if target else [x, w]), **options)

    def pairs(count: int) -> tuple[Array, Array] | None:
        if (vectors := linear_view(op, x, count)) is None:
            return None
        columns = np.random.default_rng(count).integers(len(table), size=count)
        return vectors[columns * len(vectors) // len(table), np.arange(count) % vectors.shape[1]], table[columns]

    table = weights.reshape(-1, weights.shape[-1]).T if is_depthwise else weights.reshape(len(weights), -1)
    if _suits_winograd(op, x, weights):
        sums = _winograd(x, weights, options.get("padding", "VALID"))
    else:
        sums = _sums(x, table, product, pairs, _lanes(op, x, weights))
    return activate(_finished(sums, bias), op.options.get("activation", "NONE"))


def _in_order(op: Op, arrays: list[Any]) -> list[Any]:
    """The result's shape if it is an operand, and then the input, the weights and the bias."""
    if op.kind == "TRANSPOSE_CONV":
        target, weights, x, bias = [*arrays, None][:4]
        return [target, x, weights, bias]
    return [*arrays, None][:3]


def _finished(sums: Array, bias: Array | None = None) -> Array:
    if bias is not None:
        sums += bias.reshape(1, -1).repeat(sums.shape[-2] if sums.ndim > 2 else 1, 0)
    return np.asarray(_rounded(sums))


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

    def on_both_sides(matrix: Array, tiles: Array, bits: int = 9) -> Any:  # a bit less, for the steps within a pass
        half_done = _rounded(matrix @ tiles.reshape(len(tiles), -1), bits)
        return _rounded(matrix @ half_done.reshape(len(matrix), len(tiles), -1), bits)

    border = int(padding == "SAME")
    sizes = [size + 2 * border - 2 for size in x.shape[1:3]]
    x = np.pad(x, [(0, 0), *((border, border + -size % 4) for size in sizes), (0, 0)])
    tiles = windows_of(x, (6, 6), (4, 4), (1, 1), "VALID").transpose(3, 4, 0, 1, 2, 5)
    inputs = on_both_sides(np.linalg.inv(powers(6)).T, tiles).reshape(36, -1, x.shape[-1])
    weights = on_both_sides(powers(3), filter.transpose(1, 2, 0, 3), 10).reshape(36, len(filter), -1)
    sums = on_both_sides(powers(4).T, _finished(_matrix_sums(inputs, weights)).reshape(6, 6, -1))
    batch, rows, columns = tiles.shape[2:5]
    image = sums.reshape(4, 4, batch, rows, columns, -1).transpose(2, 3, 0, 4, 1, 5)
    return np.asarray(image.reshape(batch, 4 * rows, 4 * columns, -1)[:, : sizes[0], : sizes[1]])


def _matrix_sums(x: Array, table: Array) -> Array:
    def pairs(count: int) -> tuple[Array, Array]:
        count *= 4  # attention's terms have one sign, so that even a slight loss adds up
        random, batch = np.random.default_rng(count), np.broadcast_shapes(x.shape[:-2], table.shape[:-2])
        *which, rows, columns = (random.integers(size, size=count) for size in (*batch, x.shape[-2], table.shape[-2]))
        left, right = (np.broadcast_to(z, (*batch, *z.shape[-2:])) for z in (x, table))
        return left[*which, rows], right[*which, columns]

    return _sums(x, table, partial(batch_matmul, x, adj_y=True), pairs, 1)


def _sums(x: Array, table: Array, product: _Product, pairs: _Pairs, lanes: int) -> Array:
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
    if largest_error > _LARGEST / 8 * _ROUNDING * math.sqrt(depth / lanes):
        _mark_overflows(sums, table, product)
    is_doubtful = depth > _SHORT_SUM * lanes or largest_error < _SMALLEST_STEP * depth
    probes = pairs(max(sums.size // _RESULTS_PER_PROBE, _LEAST_PROBES)) if is_doubtful else None
    gain, spread = _probed(np.multiply(*probes), lanes) if probes else (0, _share_of_roundings(x))
    all_sums, all_errors = sums.reshape(-1), errors.reshape(-1)

    def add(block: Any) -> None:
        # All rows share a drift, so each error takes its sign from a low bit of its own. Equal rows still err alike.
        total, error, bits = all_sums[block], all_errors[block], all_errors[block].view(np.uint32)
        bits ^= bits >> 6 << 31
        error *= spread * _MARGIN
        if gain:
            total *= 1 + gain
        total += error

    for_each(add, _pieces(sums.size), sums.size)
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
        np.copyto(sums, so_far * np.inf, where=np.abs(so_far) > _LARGEST)
