"""One file at several sizes, and the arithmetic on sizes that this rests on."""

import itertools
import operator
import random

import numpy as np
import pytest
from support.text_models import converted, floats, kinds

from convkit.ir import sizes

SHAPE_ARITHMETIC = {"SHAPE", "RANGE", "FILL", "CAST", "FLOOR_DIV", "FLOOR_MOD"}
FAR = 2**63 - 1


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slices_clamp_at_every_size(step):
    ranges = list(itertools.product([-FAR, -4, -1, 0, 2, FAR], [-FAR, -3, -1, 0, 4, FAR - 1]))
    nodes = [
        f"a{i} = Constant<value_ints=[{a}]>() b{i} = Constant<value_ints=[{b}]>() y{i} = Slice(x, a{i}, b{i}, one, by)"
        for i, (a, b) in enumerate(ranges)
    ]
    outputs = ", ".join(f"y{i}" for i in range(len(ranges)))
    text = f"(float[b, n] x) => ({outputs}) <int64[1] one = {{1}}, int64[1] by = {{{step}}}> {{ {' '.join(nodes)} }}"
    converted(text, *({"x": floats(2, n)} for n in [7, 0, 1, 2, 3, 5]))


def test_common_slices_need_no_arithmetic():
    text = """(float[b, n, 4] x) => (y, z) <int64[1] one = {1}, int64[1] end = {-1}, int64 last = {-1}> {
        y = Slice(x, one, end, one) z = Gather<axis=1>(x, last)
    }"""
    graph = converted(text, {"x": floats(2, 5, 4)})
    assert "SHAPE" not in kinds(graph)


CACHE = """(float[b, 2, past, 4] keys, float[b, n, 8] x) => (present, scores)
    <int64[2] heads = {2, -1}, int64 one = {1}, int64 two = {2}, int64[1] last = {-1}, float low = {-9}> {
    lead = Shape<end=2>(x) target = Concat<axis=0>(lead, heads)
    split = Reshape(x, target) new = Transpose<perm=[0, 2, 1, 3]>(split)
    present = Concat<axis=2>(keys, new)
    before = Shape(keys) start = Gather(before, two) after = Shape(present) stop = Gather(after, two)
    zero = Sub(one, one) rows = Range(start, stop, one) columns = Range(zero, stop, one)
    row = Unsqueeze(rows, last) seen = LessOrEqual(columns, row)
    turned = Transpose<perm=[0, 1, 3, 2]>(present) product = MatMul(new, turned)
    scores = Where(seen, product, low)
}"""


def test_a_cache_may_be_empty():
    shapes = [(2, 3, 1), (1, 0, 5), (1, 5, 1), (3, 0, 1)]
    converted(CACHE, *({"keys": floats(b, 2, past, 4), "x": floats(b, n, 8)} for b, past, n in shapes))


@pytest.mark.parametrize("past", [0, 3])
def test_pinned_sizes_leave_no_arithmetic(past):
    sample = {"keys": floats(1, 2, past, 4), "x": floats(1, 2, 8)}
    assert not SHAPE_ARITHMETIC & set(kinds(converted(CACHE, sample, dims={"b": 1, "past": past, "n": 2})))


# Each computes `target`, of which the second element is 6 whatever the run.
TARGETS = {
    "floats": "f = Cast<to=1>(s) g = Mul(f, scales) h = Floor(g) target = Cast<to=7>(h)",
    "minus one": """t = Concat<axis=0>(k, six) l = Shape(t) ones = ConstantOfShape<value=int64[1] {1}>(l)
        minus = Neg(ones) open = Equal(t, minus) target = Where(open, ones, t)""",
    "scatter": "target = ScatterND(s, second, six)",
    "scattered elements": "one = Squeeze(second, zero) target = ScatterElements(s, one, six)",
    "reversed": "t = Concat<axis=0>(six, k) order = Constant<value_ints=[1, 0]>() target = Gather(t, order)",
}


@pytest.mark.parametrize("name", TARGETS)
def test_known_parts_of_a_shape_stay_known(name):
    text = f"""(float[n, 4] x, int64[1] k, float v) => (y)
        <float[2] scales = {{0.7, 1.5}}, int64[1] six = {{6}}, int64[1, 1] second = {{1}}, int64[1] zero = {{0}}> {{
        s = Shape(x) {TARGETS[name]} y = Expand(v, target)
    }}"""
    graph = converted(text, *({"x": floats(n, 4), "k": [n + 1], "v": floats()} for n in [3, 1, 10]))
    assert graph.outputs[0].shape[1] == 6


def test_an_empty_result_can_be_read():
    text = """(float[n] x) => (places, tail, tiled) <int64[1] two = {2}, int64[1] end = {9}> {
        found = NonZero(x) places = Transpose(found) tail = Slice(x, two, end) size = Shape(tail) tiled = Tile(x, size)
    }"""
    converted(text, {"x": floats(4)}, {"x": np.zeros(2, np.float32)})


def test_sizes_that_depend_on_data_flow_on():
    text = """(float[n, 4] x) => (picked, places, padded, total) <int64 zero = {0}, int64[4] pads = {1, 0, 0, 1}> {
        column = Gather<axis=1>(x, zero) sign = Relu(column) found = NonZero(sign) places = Transpose(found)
        rows = GatherND(x, places) both = Concat<axis=0>(rows, rows)
        s = Shape(both) ones = ConstantOfShape<value=float[1] {1}>(s) picked = Add(both, ones)
        padded = Pad(rows, pads) total = Size(both)
    }"""
    converted(text, {"x": floats(9, 4)}, {"x": -np.ones((3, 4), np.float32)}, {"x": floats(0, 4)})


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
def test_padding_from_the_tensor_itself(mode):
    text = f'(float[h, w] x) => (y) <int64[4] pads = {{2, 5, 1, 0}}> {{ y = Pad<mode="{mode}">(x, pads) }}'
    graph = converted(text, *({"x": floats(h, w)} for h, w in [(4, 9), (3, 6), (8, 7)]))
    assert "MIRROR_PAD" not in kinds(graph)


STEPS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (operator.floordiv, operator.floordiv),
    (operator.mod, operator.mod),
    (sizes.minimum, min),
    (sizes.maximum, max),
    (sizes.less, operator.lt),
    (sizes.equal, operator.eq),
]


@pytest.mark.parametrize("seed", range(60))
def test_sizes_compute_what_integers_do(seed):
    chance = random.Random(seed)
    symbols = [sizes.symbol("n"), sizes.symbol("m", 1, 9), sizes.symbol("k", -6, 6)]
    points = [[chance.randint(s.low, min(s.high, 20)) for s in symbols] for _ in range(30)] + [[0, 1, -6], [0, 9, 6]]
    pool = [(symbol, [point[i] for point in points]) for i, symbol in enumerate(symbols)]
    pool += [(number, [number] * len(points)) for number in (-3, 0, 1, 2, 4)]
    for _ in range(40):
        (symbolic, plain), (a, lefts), (b, rights) = chance.choice(STEPS), chance.choice(pool), chance.choice(pool)
        if plain in (operator.floordiv, operator.mod) and 0 in rights:
            continue
        size, wanted = symbolic(a, b), [int(plain(x, y)) for x, y in zip(lefts, rights, strict=True)]
        assert [sizes.evaluate(size, {s.atom: n for s, n in zip(symbols, p, strict=True)}) for p in points] == wanted
        low, high = sizes.bounds(size)
        assert low <= min(wanted) <= max(wanted) <= high
        pool.append((size, wanted))


def test_equal_sizes_are_recognised():
    n, m = sizes.symbol("n"), sizes.symbol("m")
    assert (n + 1) * (m + 2) - 2 == n * m + 2 * n + m
    assert 12 * n * m // (4 * m) == 3 * n
    assert n // 2 // 4 == n // 8
    assert sizes.minimum(n, n + m) == n
    assert n != m


def test_a_deeply_nested_size_has_a_short_text():
    size = sizes.symbol("n")
    for _ in range(60):
        size = sizes.minimum(size * 3 // 2, size + sizes.symbol("k"))
    assert "..." in repr(size) and len(repr(size)) < 1000
