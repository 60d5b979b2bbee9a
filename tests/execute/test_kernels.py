"""The executor against LiteRT, op by op: every type and rank that the op table promises, and the refusals."""

import io
import math
import weakref
import zlib
from itertools import product
from typing import NamedTuple

import numpy as np
import pytest
from support.litert import run_litert

from convkit.backends.tflite.writer import write_tflite
from convkit.errors import ExecutionError
from convkit.execute import KERNELS, control, execute, run_op
from convkit.ir import NUMPY_TYPES, TYPE_NAMES, Graph, Op, Origin, Tensor
from convkit.ir.sizes import symbol
from convkit.language import load_rules

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

TABLE = {kind: spec for kind, spec in load_rules().ops.items() if not spec.is_decomposable}
BOTH, REFERENCE, XNNPACK = ("reference", "xnnpack"), ("reference",), ("xnnpack",)
INF, NAN = math.inf, math.nan
CLAMPS = ["NONE", "RELU", "RELU6", "RELU_N1_TO_1"]
RANK_WITHOUT_LIMIT = 6


class Case(NamedTuple):
    kind: str
    operands: list
    options: dict
    judges: tuple


def case(kind, *operands, judges=BOTH, **options):
    """Lists and numbers among the operands become int32."""
    arrays = [x if x is None else np.asarray(x, getattr(x, "dtype", np.int32)) for x in operands]
    arrays += [None] * (len(TABLE[kind].operands) - len(arrays) if not TABLE[kind].variadic else 0)
    return Case(kind, arrays, TABLE[kind].options | options, judges)


def of(dtype, values):
    return np.array(values, NUMPY_TYPES[dtype])


def f32(values):
    return of("f32", values)


def some(dtype, *shape, low=-8, high=8):
    """Values that depend only on the arguments."""
    generator = np.random.default_rng(zlib.crc32(repr((dtype, shape, low, high)).encode()))
    values = generator.uniform(max(low, 0) if dtype[0] == "u" else low, high, (2, *shape))
    values = {"bool": values[0] > values[1], "c64": values[0] + 1j * values[1]}.get(dtype, values[0])
    return np.asarray(values).astype(NUMPY_TYPES[dtype])


def noise(*shape):
    return some("f32", *shape, low=-1, high=1)


def typed_cases(kind, dtype, rank):
    """The ordinary uses of an op on data of one type, and of one rank where the op leaves the choice."""
    spec = TABLE[kind]
    shape = (2, 3, 2, 2, 3, 2, 3, 4)[8 - rank :]
    x, last = some(dtype, *shape), rank - 1
    one, ones, zeros = of(dtype, 1), [1] * rank, [0] * rank
    if "broadcasts" in spec.traits:
        thin = [size if axis % 2 else 1 for axis, size in enumerate(shape)]
        y = some(dtype, *thin, low=1, high=4)
        if kind in ("DIV", "FLOOR_DIV", "FLOOR_MOD"):
            y = np.where(some("bool", *thin), y, -y)
        x = abs(x) if (kind, dtype) == ("POW", "f32") else x
        return [((x, y), {}), ((x, y.flat[:1].reshape(())), {}), ((x, np.broadcast_to(y, shape)), {})]
    if "reduces" in spec.traits:
        choices = [[], [-1], [0, last], range(rank)] if rank else [[]]
        x = some(dtype, *shape, low=0.5, high=1.5) if (kind, dtype) == ("REDUCE_PROD", "f32") else x
        return [((x, list(axes)), {"keep_dims": keep}) for axes, keep in product(choices, (False, True))]
    if kind in ("CAST", "BITCAST"):
        types = spec.types
        parts = {to: max(NUMPY_TYPES[to].itemsize // x.itemsize, 1) for to in types}
        if kind == "CAST":
            return [((abs(x) if to[0] == "u" else x,), {"to": to}) for to in types]
        return [((some(dtype, 3, *[parts[to]] * (parts[to] > 1)),), {"to": to}) for to in types]
    if "unary" in spec.traits:
        x = abs(x) if kind in ("SQRT", "RSQRT", "LOG") else x
        options = {"LEAKY_RELU": [{"alpha": 0.1}, {"alpha": -2.5}], "GELU": [{}, {"approximate": True}]}
        return [((x,), choice) for choice in options.get(kind, [{}])]
    any_rank = {
        "ATAN2": [((x, some(dtype, *shape, high=7)), {})],
        "SELECT_V2": [((some("bool", *shape[-1:]), x, one), {}), ((some("bool", *shape), one, x), {})],
        "RESHAPE": [((x, [-1, 1]), {}), ((x, shape[::-1]), {})],
        "EXPAND_DIMS": [((x, 0), {}), ((x, [-1]), {})],
        "SHAPE": [((x,), {"out_type": "i32"}), ((x,), {"out_type": "i64"})],
        "FILL": [((shape, one), {})],
        "BROADCAST_TO": [((some(dtype, *shape[-1:]), shape), {})],
        "TILE": [((x, [1 + axis % 2 for axis in range(rank)]), {})],
    }
    if kind in any_rank or not rank:
        return any_rank.get(kind, [])
    pads = [[axis % 2, 1] for axis in range(rank)]
    if "finds_index" in spec.traits:
        return [((x, 0), {}), ((x, [-1]), {"output_type": "i32"})]
    if "along_last_axis" in spec.traits:
        return [((x,), {})]
    if "segments" in spec.traits:
        return [((x, some("i32", *shape[:leading], low=-2, high=3), 4), {}) for leading in (1, rank)]
    return {
        "TRANSPOSE": [((x, np.roll(range(rank), 1).tolist()), {})],
        "WHERE": [((x,), {})],
        "SQUEEZE": [((x[None, ..., 0],), {"squeeze_dims": dims}) for dims in ([0], [-rank], [])],
        "CONCATENATION": [((x, x[..., :1], x[..., :0]), {"axis": -1}), ((x, x[::-1]), {}), ((x,), {})],
        "SPLIT": [((last, x), {"num_splits": 2}), ((-1, x), {"num_splits": 4}), ((0, x), {"num_splits": 1})],
        "SLICE": [((x, ones, [-1] * rank), {}), ((x, zeros, [2] * rank), {})],
        "STRIDED_SLICE": [
            ((x, ones, [9] * rank, ones), {}),
            ((x, [-1] * rank, [-9] * rank, [-2] * rank), {}),
            ((x, ones, zeros, [-1] * rank), {"begin_mask": 1 << last, "end_mask": 1}),
        ],
        "PAD": [((x, pads), {})],
        "PADV2": [((x, pads, one), {})],
        "MIRROR_PAD": [((x, pads), {}), ((x, [[size, 1] for size in shape]), {"mode": "SYMMETRIC"})],
        "REVERSE_V2": [((x, [0]), {}), ((x, [-1]), {})],
        "REVERSE_SEQUENCE": [
            ((some(dtype, 3, 4, 2), of("i64", [4, 0, 2])), {"seq_dim": 1, "batch_dim": 0}),
            ((some(dtype, 3, 4, 2), [2, 3]), {"seq_dim": 0, "batch_dim": 2}),
        ],
        "DEPTH_TO_SPACE": [((some(dtype, 2, 2, 3, 12),), {"block_size": 2})],
        "SPACE_TO_DEPTH": [((some(dtype, 2, 3, 6, 2),), {"block_size": 3})],
        "GATHER": [
            ((x, 1), {}),
            ((x, of("i64", [[3, 0], [0, 2]])), {"axis": last}),
            ((some(dtype, 2, 3, 4, 2), [[[3], [0]], [[1], [1]]]), {"axis": 2, "batch_dims": 1}),
            ((some(dtype, 2, 3), [2, 0]), {"axis": 1, "batch_dims": 1}),
        ],
        "GATHER_ND": [((x, ones), {}), ((x, of("i64", [[[1], [0], [1]]])), {}), ((x, [ones, zeros]), {})],
        "SCATTER_ND": [
            (([[1], [0], [1]], some(dtype, 3, *shape[1:]), shape), {}),
            (([[ones, zeros]], some(dtype, 1, 2), shape), {}),
        ],
        "DYNAMIC_UPDATE_SLICE": [((x, some(dtype, *ones[1:], 2), [at] * rank), {}) for at in (-1, 1, 9)],
        "ONE_HOT": [
            ((some(index, *shape[1:], low=-2, high=5), 3, one, of(dtype, 0)), {"axis": axis})
            for index, axis in (("i32", -1), ("i64", 0))
        ],
        "UNIQUE": [((some(dtype, 9)[[3, 1, 3, 0, 1, 8]],), {"idx_out_type": index}) for index in ("i32", "i64")],
        "RANGE": [
            ([np.array(value).astype(x.dtype) for value in values], {})
            for values in ((1, 9, 2), (7.5, -2, -3), (3, 3, 1), (0, 300, 1.1))
        ],
        "CUMSUM": [
            ((x, axis), {"exclusive": exclusive, "reverse": reverse})
            for axis, exclusive, reverse in product((0, -1), (False, True), (False, True))
        ],
        "TOPK_V2": [((x, 1), {}), ((x, [4]), {})],
        "RFFT2D": [((noise(*shape[1:-1], 3, 6), lengths), {}) for lengths in ([1, 8], [4, 4], [2, 2])],
        "FULLY_CONNECTED": [
            ((x, noise(5, 4), bias), {"keep_num_dims": keep}) for bias, keep in product((None, noise(5)), (False, True))
        ],
        "BATCH_MATMUL": [
            ((noise(*shape[:-2], 3, 3), noise(*ones[2:], 3, 3)[..., ::-1]), {"adj_x": adj_x, "adj_y": adj_y})
            for adj_x, adj_y in product((False, True), repeat=2)
        ],
    }.get(kind, [])


def table_cases():
    for kind, spec in TABLE.items():
        for dtype, rank in product(spec.types or (), (0, 1, spec.max_rank or RANK_WITHOUT_LIMIT)):
            for operands, options in typed_cases(kind, dtype, rank):
                yield case(kind, *operands, **options)


def layer_cases():
    image = noise(2, 7, 8, 4)
    for index, (padding, stride) in enumerate(product(("VALID", "SAME"), ([1, 1], [2, 2], [3, 1], [1, 4]))):
        options = {"padding": padding, "stride": stride, "activation": CLAMPS[index % 4]}
        for window, dilation in (((1, 1), [1, 1]), ((3, 3), [1, 1]), ((2, 3), [3, 2])):
            for outputs, inputs in ((5, 4), (6, 2), (4, 1)):
                weights = noise(outputs, *window, inputs)
                yield case("CONV_2D", image, weights, noise(outputs), dilation=dilation, **options)
            for times in (1, 3):
                operands = image, noise(1, *window, 4 * times), noise(4 * times)
                yield case("DEPTHWISE_CONV_2D", *operands, dilation=dilation, depth_multiplier=times, **options)
            for kind in ("MAX_POOL_2D", "AVERAGE_POOL_2D"):
                yield case(kind, 8 * image, window=list(window), **options)
            pairs = zip((7, 8), window, stride, strict=True)
            sizes = [-(-(size if padding == "SAME" else size - taps + 1) // step) for size, taps, step in pairs]
            operands = [2, 7, 8, 3], noise(3, *window, 4), noise(2, *sizes, 4)
            yield case("TRANSPOSE_CONV", *operands, noise(3) if index % 3 else None, **options)
        options |= {"stride": [2, *stride], "dilation": [1, 1 + index % 2, 2]}
        bias = noise(3) if index % 3 else None
        yield case("CONV_3D", noise(2, 5, 6, 7, 2), noise(2, 3, 2, 2, 3), bias, **options)
    for padding, sizes in (("VALID", [6, 5, 8]), ("SAME", [5, 3, 9])):
        operands = [2, *sizes, 3], noise(2, 3, 2, 3, 4), noise(2, 3, 3, 3, 4), noise(3)
        yield case("CONV_3D_TRANSPOSE", *operands, padding=padding, stride=[2, 1, 3], activation="RELU")
    # These are large enough to be worked on in several blocks.
    yield case("CONV_2D", noise(2, 90, 90, 16), noise(2, 3, 3, 16), noise(2), padding="SAME")
    yield case("CONV_2D", noise(1, 1, 20000, 8), noise(2, 1, 9, 8), noise(2), padding="SAME")
    yield case("DEPTHWISE_CONV_2D", noise(2, 50, 50, 16), noise(1, 3, 3, 16), noise(16), padding="SAME")
    yield case("DEPTHWISE_CONV_2D", noise(1, 2, 9000, 16), noise(1, 1, 5, 16), noise(16), stride=[1, 2])
    yield case("SOFTMAX", noise(2, 300, 300), beta=0.5)
    yield case("LOGISTIC", some("f32", 300, 300).T)
    for kind, activation in product(("ADD", "SUB", "MUL", "DIV"), CLAMPS):
        for dtype in TABLE[kind].types:
            yield case(kind, some(dtype, 4, 5), some(dtype, 5, low=1), activation=activation)
    for activation in CLAMPS:
        yield case("FULLY_CONNECTED", some("f32", 3, 4), noise(5, 4), noise(5), activation=activation)
    yield case("BATCH_MATMUL", noise(2, 1, 3, 4), noise(3, 4, 5))
    for kind, flag, (old, new) in product(
        ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
        ({}, {"align_corners": True}, {"half_pixel_centers": True}),
        (((3, 4), (6, 8)), ((7, 9), (3, 1)), ((1, 5), (4, 9)), ((14, 26), (46, 22)), ((2, 6), (82, 74))),
    ):
        yield case(kind, noise(2, *old, 3), new, **flag)
    for time_major, activation in ((True, "TANH"), (False, "TANH"), (True, "RELU"), (False, "NONE")):
        batch = 2 if time_major else 3
        cells = [[noise(n, 4), noise(n, n), noise(n), np.zeros((batch, n), np.float32)] for n in (5, 6)]
        options = {"time_major": time_major, "activation": activation}
        yield case("BIDIRECTIONAL_SEQUENCE_RNN", noise(3, 2, 4), *cells[0], *cells[1], **options)
    for time_major, cell_clip in ((True, 0.0), (False, 0.0), (True, 0.3)):
        weights, recurrences, biases = ([noise(5, *rest) for _ in range(4)] for rest in ([4], [5], []))
        states = [np.zeros((2 if time_major else 3, 5), np.float32)] * 2
        operands = [*weights, *recurrences, None, None, None, *biases, None, None, *states, *[None] * 4]
        options = {"time_major": time_major, "cell_clip": cell_clip}
        yield case("UNIDIRECTIONAL_SEQUENCE_LSTM", noise(3, 2, 4), *operands, **options)
    corners = some("f32", 60, 2, low=0, high=6)
    boxes = np.hstack([corners, corners + some("f32", 60, 2, low=-4, high=4)])
    for limit, overlap, score in ((70, 0.3, -INF), (5, 0.1, 0.5), (9, 0.0, 0), (70, 1.0, 0), (3, 0.5, 2)):
        yield case("NON_MAX_SUPPRESSION_V4", boxes, noise(60), limit, f32(overlap), f32(score))
    halves = f32([[0, 0, 2, 2], [0, 0, 2, 1], [5, 5, 5, 5], [5, 5, 5, 5], [7, 7, 8, 8]])
    yield case("NON_MAX_SUPPRESSION_V4", halves, f32([5, 4, 3, 2, 1]), 5, f32(0.5), f32(1))


def edge_cases():
    huge, tiny = f32([INF, -INF, 3e38, -3e38, 0]), f32([0.5, 1.5, 2.5, -0.5, -1.5, -0.0])
    for kind in ("ADD", "SUB", "MUL", "DIV"):
        yield case(kind, huge, f32([1, 2, 3e38, 0.1, 1]), judges=XNNPACK)
    for kind in ("LOGISTIC", "TANH", "ELU", "RELU6", "RELU_0_TO_1", "SIGN", "EXP", "FLOOR"):
        yield case(kind, f32([INF, -INF, 200, -200, 0]))
    for kind in ("ROUND", "FLOOR", "CEIL", "SIGN"):
        yield case(kind, tiny)
    for kind in ("SQRT", "RSQRT", "LOG"):
        yield case(kind, f32([0, -1, INF, NAN]), judges=REFERENCE)
    for kind in ("MAXIMUM", "MINIMUM", "LESS", "EQUAL", "NOT_EQUAL"):
        yield case(kind, f32([NAN, 1, NAN, INF]), f32([1, NAN, NAN, -INF]), judges=REFERENCE)
    yield case("GELU", f32([1e30, -1e30, 20, -20, 0, INF, -INF]))
    yield case("POW", f32([[-2], [-0.0], [0], [1], [-1], [-INF], [NAN]]), f32([3, 2, 0, -1, 0.5, INF, NAN]))
    yield case("FLOOR_MOD", f32([5, -5, 1e9, 1]), f32([0, 3, 7, 0.1]))
    yield case("FLOOR_DIV", f32([1, 6, -1, 0.3]), f32([0.1, 0.2, 0.1, 0.1]))
    yield case("SOFTMAX", f32([[1000, 999, -INF], [-1000, -1001, -1e30]]))
    yield case("LOG_SOFTMAX", f32([[1000, 999, -1000]]))
    yield case("L2_NORMALIZATION", f32([[0, 0], [1e-8, 0]]))
    yield case("CAST", f32([NAN, INF, -INF, 3e9, -3e9, 2.9, -2.9]), to="bool")
    for to in ("i8", "u8", "i16", "u16", "i32", "u32", "i64"):
        yield case("CAST", f32([NAN, INF, -INF, 3e9, -3e9, 1e19, 300.9, -2.9]), to=to)
        yield case("CAST", of("i64", [2**63 - 1, -(2**63), 2**31, -129, 2**53 + 1]), to=to)
    for dtype in TABLE["RIGHT_SHIFT"].types:
        yield case(
            "RIGHT_SHIFT", some(dtype, 4, low=-120, high=120), np.array([0, 7, 40, -1]).astype(NUMPY_TYPES[dtype])
        )
    for kind in ("ADD", "SUB", "MUL", "FLOOR_MOD", "MAXIMUM", "LESS"):
        yield case(kind, of("i64", [2**53 + 1, -(2**53) - 1, 2**61]), of("i64", [3, 5, 2]))
    for kind in ("ADD", "MUL", "SQUARED_DIFFERENCE"):
        yield case(kind, [2**31 - 1, 70000], [2, -70000])
    for kind in ("SUM", "MEAN", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN"):
        yield case(kind, of("i64", [2**53 + 1, 2, -7]), [0])
        yield case(kind, [2**31 - 1, 2**31 - 1, 5], [0])
        yield case(kind, noise(2, 3), [1, -1])
        yield case(kind, some("i32", 2, 0), [1])
    for kind in ("SUM", "MEAN", "REDUCE_PROD"):
        yield case(kind, noise(2, 0), [1])
    for kind in ("REDUCE_MAX", "REDUCE_MIN"):
        yield case(kind, f32([[INF, INF], [-INF, -INF]]), [1], judges=XNNPACK)
        yield case(kind, f32([[1, NAN, 2], [NAN, 1, 2], [1, 2, NAN]]), [1], judges=REFERENCE)
    for kind in ("REDUCE_ANY", "REDUCE_ALL"):
        yield case(kind, some("bool", 2, 0), [1])
    for kind in ("ARG_MAX", "ARG_MIN"):
        yield case(kind, f32([[1, 3, 3, 1], [2, 2, 2, 2]]), 1)
    yield case("TOPK_V2", [[3, -(2**31), 3, 7, -(2**31), 3]], 5)
    yield case("TOPK_V2", noise(2, 3), 0)
    yield case("TOPK_V2", f32([[1, NAN, 2], [NAN, 1, 2], [1, 2, NAN]]), 3)
    yield case("STRIDED_SLICE", some("i32", 4), [1], [0], [1])
    yield case("SLICE", noise(4, 2), [4, 0], [0, 2])
    yield case("RESHAPE", noise(0, 3), [3, 0])
    yield case("RESHAPE", noise(0, 6), [2, 0, -1])
    yield case("DEPTHWISE_CONV_2D", noise(1, 2, 2, 2), noise(1, 1, 1, 4), noise(4), depth_multiplier=0)
    yield case("RESHAPE", noise(1, 1), [])
    yield case("GATHER", noise(3, 2), [])
    yield case("TILE", noise(3, 2), [0, 2])
    yield case("WHERE", of("bool", [[False, False]]))
    yield case("ADD", noise(0, 3), noise(3))
    yield case("SOFTMAX", noise(0, 3))
    yield case("FULLY_CONNECTED", noise(0, 3), noise(2, 3), noise(2))


CASES = [*table_cases(), *layer_cases(), *edge_cases()]
TESTED_ON_THEIR_OWN = {"IF", "WHILE", "RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "QUANTIZE", "EMBEDDING_LOOKUP"}

REFUSALS = [
    (case("GATHER", noise(3), [3]), "index 3 is out of range for an axis of 3"),
    (case("GATHER", noise(3), [-1]), "index -1 is out of range"),
    (case("GATHER", noise(2, 3), [[0]] * 3, axis=1, batch_dims=1), "batch axes"),
    (case("GATHER_ND", noise(3, 2), [[3, 0]]), "index 3 is out of range"),
    (case("GATHER_ND", noise(3, 2), [[-1, 0]]), "index -1 is out of range"),
    (case("SCATTER_ND", [[3]], noise(1), [3]), "index 3 is out of range"),
    (case("SCATTER_ND", [[0]], noise(2), [3]), "do not match"),
    (case("UNSORTED_SEGMENT_SUM", noise(2), [0, 2], 2), "index 2 is out of range"),
    (case("DIV", [1, 2], [1, 0]), "division by zero"),
    (case("FLOOR_MOD", [1, 2], [1, 0]), "division by zero"),
    (case("FLOOR_DIV", noise(2), f32([1, 0])), "division by zero"),
    (case("POW", [2], [-1]), "negative integer powers"),
    (case("ADD", noise(2), noise(3)), "could not be broadcast"),
    (case("ADD", noise(2), [1, 2]), "operand y must be f32, not i32"),
    (case("DIV", of("i64", [4]), of("i64", [2])), "no kernel for i64"),
    (case("ATAN2", noise(2, 2), noise(2)), "nothing is broadcast"),
    (case("PRELU", noise(1, 2), noise(3, 2)), "broadcast"),
    (case("SLICE", noise(3), [2], [2], judges=REFERENCE), "overrun an axis of 3"),
    (case("SLICE", noise(3), [-1], [1], judges=REFERENCE), "overrun an axis of 3"),
    (case("STRIDED_SLICE", noise(3), [0], [2], [0]), "step cannot be zero"),
    (case("RESHAPE", noise(6), [4, -1]), "cannot reshape"),
    (case("RESHAPE", noise(6), [-2, 3]), "below -1"),
    (case("RESHAPE", noise(6), of("i64", [2, 3]), judges=()), "operand target must be i32, not i64"),
    (case("SQUEEZE", noise(2, 1), squeeze_dims=[0]), "not equal to one"),
    (case("TRANSPOSE", noise(2, 2), [0, 2]), "out of bounds"),
    (case("CONCATENATION", noise(2, 2), noise(2, 3), judges=REFERENCE), "must match exactly"),
    (case("SPLIT", 0, noise(3), num_splits=2), "equal division"),
    (case("BROADCAST_TO", noise(2), [3]), "broadcast"),
    (case("FILL", [-1], f32(0)), "negative"),
    (case("PAD", noise(3), [[-1, 0]]), "include a negative one"),
    (case("PAD", noise(1, 1, 1, 1, 1, 1), [[0, 1]] * 6, judges=REFERENCE), "at most 5 axes"),
    (case("MIRROR_PAD", noise(3), [[3, 0]]), "by at most 2"),
    (case("REVERSE_SEQUENCE", noise(1, 2), [3], seq_dim=1, batch_dim=0), "outside 0 to 2"),
    (case("DYNAMIC_UPDATE_SLICE", noise(2), noise(3), [0]), "does not fit"),
    (case("ONE_HOT", [0], 2, f32(1), f32(0), axis=-2), "axis -2 is negative"),
    (case("WHERE", of("bool", True)), "at least one axis"),
    (case("RESHAPE", noise(2), 2), "operand of one axis"),
    (case("BROADCAST_TO", noise(1), 2), "operand of one axis"),
    (case("FILL", 2, f32(1)), "operand of one axis"),
    (case("BATCH_MATMUL", noise(0, 2), noise(2, 2), judges=XNNPACK), "empty operand"),
    (case("BATCH_MATMUL", noise(2, 0), noise(0, 2), judges=XNNPACK), "empty operand"),
    (case("BATCH_MATMUL", noise(2, 2), noise(2, 0), judges=XNNPACK), "empty operand"),
    (case("RANGE", 0, 3, -1), "away from 3"),
    (case("RANGE", 0, 3, 0), "delta is zero"),
    (case("SUM", noise(2), [1]), "axis 1 is out of range"),
    (case("TOPK_V2", noise(2), 3), "k is 3 for an axis of 2"),
    (case("RFFT2D", noise(2, 6), [2, 6]), "not powers of two"),
    (case("CONV_2D", noise(1, 3, 3, 2), noise(2, 1, 1, 2)), "operand bias is missing"),
    (case("CONV_2D", noise(1, 3, 3, 3), noise(2, 1, 1, 2), noise(2)), "does not match 3 channels"),
    (case("CONV_2D", noise(1, 3, 3, 2), noise(2, 1, 1, 2), noise(1), judges=REFERENCE), "a bias of 1"),
    (case("CONV_2D", noise(1, 3, 3, 2), noise(2, 5, 5, 2), noise(2), judges=REFERENCE), "does not fit"),
    (case("CONV_3D", noise(1, 2, 2, 2, 4), noise(1, 1, 1, 2, 2)), "does not match"),
    (case("TRANSPOSE_CONV", [1, 9, 9, 2], noise(2, 2, 2, 2), noise(1, 3, 3, 2)), "does not lead back"),
    (case("FULLY_CONNECTED", noise(2, 6), noise(2, 4), judges=REFERENCE), "does not match"),
    (case("FULLY_CONNECTED", noise(2, 4), noise(2, 4), activation="TANH"), "cannot fuse"),
    (case("BATCH_MATMUL", noise(2, 3), noise(2, 3)), "mismatch"),
    (case("RESIZE_BILINEAR", noise(1, 2, 2, 1), [0, 2]), "not positive"),
    (
        case("RESIZE_BILINEAR", noise(1, 2, 2, 1), [3, 3], align_corners=True, half_pixel_centers=True, judges=()),
        "exclude each other",
    ),
]


def like(array):
    return Tensor(TYPE_NAMES[array.dtype], array.shape)


def op_of(case, results=(), constants=False):
    """With `constants`, only the first data operand is an input, which is when XNNPACK takes most ops."""
    spec = TABLE[case.kind]
    kinds = [spec.operands[name] for name in spec.operand_names(len(case.operands))]
    tensors = [None if array is None else like(array) for array in case.operands]
    data = kinds.index("T") if "T" in kinds else 0
    for index, (kind, tensor) in enumerate(zip(kinds, tensors, strict=True)):
        if kind == "state":
            tensor.is_variable = True
        elif tensor and constants and index != data and case.operands[index].size:
            tensor.content = case.operands[index]
    return Op(case.kind, tensors, list(results), case.options, Origin("the_node"))


def graph_of(case, results, constants=False):
    op = op_of(case, results, constants)
    pairs = zip(op.inputs, case.operands, strict=True)
    fed = {tensor: array for tensor, array in pairs if tensor and not (tensor.is_constant or tensor.is_variable)}
    return Graph(list(fed), op.outputs, [op]), list(fed.values())


def in_litert(graph, inputs, kernels):
    file = io.BytesIO()
    write_tflite(graph, file, TABLE, lambda op: 2 if op.kind == "BROADCAST_TO" else 1)
    return run_litert(file.getvalue(), inputs, kernels)


def assert_same(results, expected, context, exact=False):
    for result, wanted in zip(results, expected, strict=True):
        assert (type(result), result.dtype, result.shape) == (np.ndarray, wanted.dtype, wanted.shape), context
        if exact or wanted.dtype.kind not in "fc":
            np.testing.assert_array_equal(result, wanted, context)
        else:
            # A sum of a hundred float32 terms of size 1 is off by a few 1e-6, whatever its own size.
            np.testing.assert_allclose(result, wanted, rtol=1e-5, atol=1e-5, err_msg=context)


def check_against_litert(case):
    shapes = run_op(op_of(case), case.operands)
    for constants in (False, True):
        graph, inputs = graph_of(case, map(like, shapes), constants)
        results = execute(graph, inputs, TABLE)
        for kernels in case.judges:
            context = f"{graph.ops[0]} {case.options} under {kernels}, constants={constants}"
            exact = "moves_data" in TABLE[case.kind].traits or case.kind in ("RANGE", "CAST", "BITCAST")
            assert_same(results, in_litert(graph, inputs, kernels), context, exact)


def cases_of(kind):
    return [case for case in CASES if case.kind == kind]


def test_every_op_has_a_kernel_and_cases_for_each_type_and_its_highest_rank():
    assert set(KERNELS) == {kind for kind, spec in TABLE.items() if spec.types != []}
    for kind in set(TABLE) - TESTED_ON_THEIR_OWN:
        spec, ops = TABLE[kind], [op_of(case) for case in cases_of(kind)]
        assert {spec.data_inputs(op.inputs)[0].dtype for op in ops} == set(spec.types), kind
        ranks = {len(tensor.shape) for op in ops for tensor in op.inputs if tensor}
        ranks |= {case.operands[1].size for case in cases_of(kind) if kind == "BROADCAST_TO"}
        assert spec.max_rank in (None, max(ranks)), kind


@pytest.mark.parametrize("kind", sorted(set(TABLE) - TESTED_ON_THEIR_OWN))
def test_kernel_agrees_with_litert(kind):
    for case in cases_of(kind):
        check_against_litert(case)


def check_refusal(case, complaint):
    data = TABLE[case.kind].data_inputs(op_of(case).inputs)[0]
    dtypes = {"TOPK_V2": ["f32", "i32"], "RFFT2D": ["c64"], "SPLIT": ["f32"] * 2}.get(case.kind, [data.dtype])
    graph, inputs = graph_of(case, [Tensor(dtype, data.shape) for dtype in dtypes])
    with pytest.raises(ExecutionError, match=rf"^{case.kind} \(from node the_node\): .*{complaint}"):
        execute(graph, inputs, TABLE)
    for kernels in case.judges:
        with pytest.raises((RuntimeError, ValueError)):
            in_litert(graph, inputs, kernels)


@pytest.mark.parametrize(("case", "complaint"), REFUSALS, ids=[case.kind for case, _ in REFUSALS])
def test_refuses_what_litert_refuses(case, complaint):
    check_refusal(case, complaint)


@pytest.mark.parametrize(
    "case",
    [
        case("TRANSPOSE", f32(1234.5), []),
        case("STRIDED_SLICE", noise(4), [1], [0], [1]),
        case("MAX_POOL_2D", noise(1, 2, 2, 1), window=[3, 3]),
        case("AVERAGE_POOL_2D", noise(1, 2, 2, 1), window=[3, 3]),
    ],
    ids=lambda case: case.kind,
)
def test_refuses_what_litert_gets_wrong_but_still_folds_it(case):
    (right,) = run_op(op_of(case), case.operands)
    graph, inputs = graph_of(case, [like(right)], constants=True)
    assert not np.array_equal(in_litert(graph, inputs, "xnnpack")[0], right)
    with pytest.raises(ExecutionError, match=case.kind):
        execute(graph, inputs, TABLE)


def fold(kind, *operands, **options):
    folded = case(kind, *operands, **options)
    return run_op(op_of(folded), folded.operands)[0]


def awkward(array):
    """The same elements, read-only, unaligned and in another order in memory."""
    stored = np.frombuffer(b"." + array.T.tobytes(), array.dtype, offset=1)
    return stored.reshape(array.shape[::-1]).T


def test_operands_may_be_views_of_a_mapped_file():
    for case in CASES:
        views = [None if operand is None else awkward(operand) for operand in case.operands]
        op = op_of(case)
        assert_same(run_op(op, views), run_op(op, case.operands), repr(op))


@pytest.mark.parametrize("dtype", [object, np.uint64, np.float16])
def test_data_is_moved_whatever_its_elements(dtype):
    for case in CASES:
        spec, op = TABLE[case.kind], op_of(case)
        if "moves_data" in spec.traits and spec.data_inputs(op.inputs)[0].dtype == "i32":
            pairs = zip(spec.operand_names(len(op.inputs)), case.operands, strict=True)
            results = run_op(op, [x.astype(dtype) if spec.operands[name] == "T" else x for name, x in pairs])
            assert_same(results, [x.astype(dtype) for x in run_op(op, case.operands)], repr(op))
            assert not any(isinstance(element, np.ndarray) for result in results for element in result.flat)


def test_symbolic_sizes_are_moved_as_they_are():
    sizes = np.array([symbol("n"), 3], object)
    op = op_of(case("GATHER", [0, 0], 0))
    assert run_op(op, [sizes, np.array(0)])[0].item() is sizes[0]


@pytest.mark.parametrize(
    ("kind", "operand"), [("TRANSPOSE", [1, 0]), ("RESHAPE", [6]), ("BROADCAST_TO", [9, 2, 3]), ("SLICE", [0, 1])]
)
def test_weights_are_not_copied(kind, operand):
    weights = noise(2, 3)
    assert np.shares_memory(fold(kind, weights, operand, *[[1, 2]] * (kind == "SLICE")), weights)


@pytest.mark.parametrize("dtype", ["f16", "f64", "i8", "u8", "i64", "u64"])
def test_folding_keeps_types_that_the_runtime_lacks(dtype):
    model = "f32" if dtype[0] == "f" else "i32"
    for case in table_cases():
        spec, op = TABLE[case.kind], op_of(case)
        if spec.data_inputs(op.inputs)[0].dtype == model and not spec.sets_result_type:
            pairs = zip(spec.operand_names(len(op.inputs)), case.operands, strict=True)
            operands = [
                abs(x).astype(NUMPY_TYPES[dtype]) if x is not None and spec.operands[name] == "T" else x
                for name, x in pairs
            ]
            if case.kind != "RANGE" or case.operands[2] > 0:
                assert run_op(op, operands)[0].dtype == NUMPY_TYPES[dtype], op


@pytest.mark.parametrize(
    ("kind", "dtype", "operands", "expected"),
    [
        ("DIV", "i64", [[2**62 + 1, -(2**62) - 3, 7], [1, 2, -2]], [2**62 + 1, -(2**61) - 1, -3]),
        ("DIV", "u64", [2**64 - 1, 3], (2**64 - 1) // 3),
        ("FLOOR_DIV", "i64", [-(2**62) - 3, 2], -(2**61) - 2),
        ("POW", "i64", [3, 39], 3**39),
        ("ADD", "u8", [200, 100], 44),
        ("NEG", "i8", [-128], -128),
        ("MAXIMUM", "u64", [2**64 - 1, 2**64 - 2], 2**64 - 1),
        ("RELU", "i64", [[2**62 + 1, -1]], [2**62 + 1, 0]),
        ("RIGHT_SHIFT", "u64", [2**64 - 1, 1], 2**63 - 1),
        ("RANGE", "i64", [2**62, 2**62 + 3, 2], [2**62, 2**62 + 2]),
        ("BATCH_MATMUL", "i64", [[[2**53, 1]], [[1], [1]]], [[2**53 + 1]]),
    ],
)
def test_integers_are_exact(kind, dtype, operands, expected):
    assert_same([fold(kind, *(of(dtype, x) for x in operands))], [of(dtype, expected)], kind)


def test_gelu_is_as_exact_as_float32_allows():
    x = np.linspace(-10, 10, 20001, dtype=np.float32)
    exact = [value * math.erfc(-value / math.sqrt(2)) / 2 for value in x.tolist()]
    np.testing.assert_allclose(fold("GELU", x), exact, rtol=3e-7, atol=1e-7)
    np.testing.assert_allclose(fold("GELU", x), exact, rtol=1e-5)


@pytest.mark.parametrize("kind", ["REDUCE_MAX", "REDUCE_MIN"])
def test_the_extreme_of_nothing_is_infinite_as_under_xnnpack(kind):
    graph, inputs = graph_of(case(kind, noise(2, 0), [1]), [Tensor("f32", (2,))], constants=True)
    assert_same(execute(graph, inputs, TABLE), in_litert(graph, inputs, "xnnpack"), kind)


def test_long_sums_do_not_drift():
    x = np.full((1 << 20, 2), 0.1, np.float32)
    assert_same([fold("MEAN", x, [0])], [x[0]], "", exact=True)


@pytest.mark.parametrize("kind", ["RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL"])
def test_random_numbers_are_distributed_as_in_litert(kind):
    seeded = case(kind, [200, 200], seed=1, seed2=-2)
    graph, inputs = graph_of(seeded, [Tensor("f32", (200, 200))])
    (ours,), levels = execute(graph, inputs, TABLE), [0.05, 0.25, 0.5, 0.75, 0.95]
    for kernels in BOTH:
        (theirs,) = in_litert(graph, inputs, kernels)
        np.testing.assert_allclose(np.quantile(ours, levels), np.quantile(theirs, levels), atol=0.05)
    assert np.array_equal(ours, execute(graph, inputs, TABLE)[0])
    assert not np.array_equal(fold(kind, [9]), fold(kind, [9]))


def traced(function, *inputs):
    """The graph of `function`, which is given `emit(kind, result, *operands)` and a tensor like each input."""
    graph = Graph([Tensor(tensor.dtype, tensor.shape) for tensor in inputs])

    def emit(kind, results, *operands, **options):
        tensors = [x if isinstance(x, Tensor) else Tensor.of(x) for x in operands]
        outputs = [Tensor(tensor.dtype, tensor.shape) for tensor in results]
        graph.ops.append(Op(kind, tensors, outputs, TABLE[kind].options | options))
        return outputs

    graph.outputs = function(emit, *graph.inputs)
    return graph


COUNT, FLAG, ROW = Tensor("i32", ()), Tensor("bool", ()), Tensor("f32", (symbol("n"),))


def doubling_loop():
    def step(emit, count, row):
        return emit("SUB", [COUNT], count, of("i32", 1)) + emit("CONCATENATION", [ROW], row, row)

    condition = traced(lambda emit, count, row: emit("NOT_EQUAL", [FLAG], count, of("i32", 0)), COUNT, ROW)
    graphs = {"condition_graph": condition, "body_graph": traced(step, COUNT, ROW)}
    return traced(lambda emit, *state: emit("WHILE", state, *state, **graphs), COUNT, ROW)


def choice(then_kind, else_kind):
    arms = [traced(lambda emit, x, kind=kind: emit(kind, [ROW], x), ROW) for kind in (then_kind, else_kind)]
    return traced(lambda emit, flag, x: emit("IF", [ROW], flag, x, then_graph=arms[0], else_graph=arms[1]), FLAG, ROW)


@pytest.mark.parametrize("kernels", BOTH)
def test_control_flow_agrees_with_litert(kernels):
    runs = [(doubling_loop(), of("i32", count)) for count in (0, 3)]
    runs += [(choice("NEG", "ABS"), of("bool", flag)) for flag in (False, True)]
    for graph, first in runs:
        inputs = [first, noise(5)]
        expected = in_litert(graph, inputs, kernels)
        assert_same(execute(graph, inputs, TABLE), expected, repr(first))
        assert_same(run_op(graph.ops[0], inputs), expected, repr(first))


def test_an_endless_loop_is_stopped(monkeypatch):
    monkeypatch.setattr(control, "MOST_ITERATIONS", 50)
    with pytest.raises(ExecutionError, match="WHILE: the loop is still running after 50 iterations"):
        execute(doubling_loop(), [of("i32", -1), noise(0)], TABLE)


def test_a_branch_not_taken_is_checked_too():
    with pytest.raises(ExecutionError, match="LOGICAL_NOT has no kernel for f32"):
        execute(choice("NEG", "LOGICAL_NOT"), [of("bool", True), noise(2)], TABLE)


def test_watch_sees_subgraphs_and_replaces_results():
    seen = []

    def watch(op, results):
        seen.append(op.kind)
        return [result + 1 for result in results]

    (result,) = execute(choice("NEG", "ABS"), [of("bool", True), f32([5])], TABLE, watch)
    assert (seen, result.tolist()) == (["NEG", "IF"], [-3])


def test_a_long_chain_keeps_only_what_is_still_needed():
    def chain(emit, x):
        for _ in range(3000):
            (x,) = emit("NEG", [ROW], x)
        return [x]

    alive = weakref.WeakValueDictionary()

    def watch(op, results):
        alive[op] = results[0]
        assert len(alive) <= 2
        return results

    assert execute(traced(chain, ROW), [f32([5])], TABLE, watch)[0].tolist() == [5]


@pytest.mark.parametrize("declared", [Tensor("i32", (2,)), Tensor("f32", (3,)), Tensor("f32", (2, 1))], ids=repr)
def test_results_and_inputs_must_be_as_declared(declared):
    with pytest.raises(ExecutionError, match=r"NEG: result 0 is f32\[2\] where .* is declared"):
        execute(traced(lambda emit, x: emit("NEG", [declared], x), ROW), [noise(2)], TABLE)
    with pytest.raises(ExecutionError, match=r"input 0 is f32\[2\] where .* is declared"):
        execute(traced(lambda emit, x: [x], declared), [noise(2)], TABLE)


def test_ops_out_of_order_are_refused():
    graph = traced(lambda emit, x: emit("NEG", [ROW], *emit("ABS", [ROW], x)), ROW)
    graph.ops.reverse()
    with pytest.raises(ExecutionError, match="read before any op writes it"):
        execute(graph, [noise(2)], TABLE)


def test_folding_reports_errors_as_execution_errors():
    with pytest.raises(ExecutionError, match="MYSTERY: the executor has no kernel"):
        run_op(Op("MYSTERY", [], [], {}), [])
    with pytest.raises(ExecutionError, match=r"ADD \(from node the_node\): operands could not be broadcast"):
        fold("ADD", noise(2), noise(3))
    with pytest.raises(ExecutionError, match="RIGHT_SHIFT"):
        fold("RIGHT_SHIFT", noise(2), noise(2))
