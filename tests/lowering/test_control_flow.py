"""Branches, loops, sequences and functions, in ways that one rule's examples cannot show."""

import numpy as np
import pytest
from support.litert import run_litert
from support.text_models import converted, floats, kinds, parse

import convkit
from convkit.errors import UnsupportedError

LAST_IS_ONE = "size = Shape<start=-1>(x) one = Constant<value_ints=[1]>() c = Equal(size, one)"
SQUEEZED_IF_ONE = f"""{LAST_IS_ONE}
    v = If(c) <then_branch = a () => (p) {{ p = Squeeze(x, one) }}, else_branch = b () => (q) {{ q = Identity(x) }}>"""


def test_arms_of_different_rank_fork_the_rest_of_the_graph():
    text = f"(float[n, m] x) => (y) {{ {SQUEEZED_IF_ONE} s = Softmax(v) y = Flatten<axis=1>(s) }}"
    graph = converted(text, *({"x": floats(*shape)} for shape in [(2, 1), (2, 3), (5, 1), (1, 4)]))
    assert kinds(graph).count("SOFTMAX") == 2
    assert "IF" not in kinds(converted(text, {"x": floats(2, 1)}, dims={"m": 1}))


def test_an_output_whose_rank_depends_on_a_size_is_refused():
    with pytest.raises(UnsupportedError, match=r"different ranks.*depending on m; pin"):
        convkit.convert(parse(f"(float[n, m] x) => (v) {{ {SQUEEZED_IF_ONE} }}"))


def test_a_fork_inside_an_arm_on_a_value_of_that_arm():
    text = """(float[3] x, bool c) => (y) {
        v = If(c) <else_branch = e () => (r) { r = Neg(x) }, then_branch = t () => (s) {
            low = ReduceMin<keepdims=0>(x) zero = Constant<value_float=0.0>() d = Less(low, zero)
            s = If(d) <then_branch = a () => (p) { p = Flatten<axis=1>(x) }, else_branch = b () => (q) { q = Exp(x) }>
        }>
        w = Softmax(v)
        y = Flatten<axis=0>(w)
    }"""
    converted(text, *({"x": x, "c": c} for x in [np.float32([1, 2, 3]), np.float32([1, -2, 3])] for c in [True, False]))


def test_squeeze_without_axes_follows_the_sizes_of_each_run():
    text = "(float[n, 1, m] x) => (y) { v = Squeeze(x) s = Shape(v) y = Size(s) }"
    converted(text, *({"x": floats(n, 1, m)} for n, m in [(2, 3), (1, 3), (2, 1), (1, 1)]))


def test_an_arm_that_cannot_run_makes_the_model_fail_where_the_source_does():
    text = """(float[2, 3] x, bool c) => (y) <int64[1] five = {5}> {
        y = If(c) <then_branch = a () => (p) { p = Neg(x) }, else_branch = b () => (q) { q = Reshape(x, five) }>
    }"""
    sample = {"x": floats(2, 3), "c": np.array(True)}
    assert "IF" not in kinds(converted(text, sample))
    with pytest.raises(RuntimeError):
        run_litert(convkit.convert(parse(text), data=sample).content, [sample["x"], np.array(False)])


def test_an_arm_need_not_fit_the_sizes_of_a_run_that_skips_it():
    text = """(float[n] x, float[m] w) => (y) {
        a = Shape(x) b = Shape(w) c = Equal(a, b)
        y = If(c) <then_branch = t () => (p) { p = Add(x, w) }, else_branch = e () => (q) { q = Concat<axis=0>(x, w) }>
    }"""
    converted(text, *({"x": floats(n), "w": floats(m)} for n, m in [(2, 2), (2, 3), (0, 4), (0, 0)]))


def test_nested_loops_capture_values_from_every_level():
    text = """(float[2] x, int64 n, int64 m) => (y, z) {
        y, z = Loop(n, "", x) <body = outer (int64 i, bool go, float[2] s) => (bool more, float[2] t, rows) {
            more = Identity(go)
            k = Cast<to=1>(i)
            t, rows = Loop(m, "", s) <body = inner (int64 j, bool on, float[2] u) => (bool next, float[2] v, row) {
                next = Identity(on) p = Mul(x, k) v = Add(u, p) row = Sub(v, s)
            }>
        }>
    }"""
    graph = converted(text, *({"x": floats(2), "n": n, "m": m} for n, m in [(3, 2), (33, 64), (2, 0)]))
    assert "DYNAMIC_UPDATE_SLICE" in kinds(graph)


def test_a_loop_may_swap_and_repeat_its_state():
    text = """(float[2] x, float[2] w, int64 n) => (a, b, c, d, e) <float[2] k = {1, 2}> {
        a, b, c, d, e = Loop(n, "", x, w, x, w, x) <
          body = b (int64 i, bool go, p, q, r, s, t) => (more, u, v, y, z, o) {
            more = Identity(go) u = Identity(q) v = Identity(p) y = Add(r, s) z = Identity(y) o = Identity(k)
        }>
    }"""
    converted(text, *({"x": np.float32([3, 4]), "w": floats(2), "n": n} for n in [3, 0, 1, 2]))


def test_arms_may_give_inputs_constants_and_one_tensor_twice():
    text = """(float[n] x, float[m] w, bool c) => (y, z, v) <float[2] k = {1, 2}> {
        y, z, v = If(c) <then_branch = a () => (p, q, r) { p = Identity(w) q = Identity(k) r = Identity(w) },
                         else_branch = b () => (s, t, u) { s = Neg(x) t = Identity(s) u = Identity(x) }>
    }"""
    converted(text, *({"x": floats(n), "w": floats(m), "c": c} for n, m in [(2, 2), (3, 0)] for c in [True, False]))


def test_a_loop_on_a_constant_condition_is_unrolled():
    text = """(float[2] x) => (y) <bool yes = {1}, int64 two = {2}> {
        y = Loop("", yes, x) <body = b (int64 i, bool go, float[2] s) => (bool more, float[2] t) {
            t = Tanh(s) more = Less(i, two)
        }>
    }"""
    assert kinds(converted(text, {"x": floats(2)})) == ["TANH"] * 3


def test_a_loop_may_grow_its_state_from_nothing():
    text = """(float[n, 2] x, int64 trips) => (y) <float[1, 2] w = {1, 2}> {
        y = Loop(trips, "", x) <body = b (int64[1] i, bool[1] go, s) => (bool[1] more, t) {
            more = Identity(go) k = Cast<to=1>(i) pair = Concat<axis=0>(k, k) row = Mul(w, pair)
            t = Concat<axis=0>(s, row)
        }>
    }"""
    converted(text, *({"x": floats(n, 2), "trips": trips} for n, trips in [(1, 2), (0, 3), (0, 0), (4, 0)]))


APPENDS = """(float[n, 3] x) => (y, length) <int64 zero = {{0}}, int64[1] first = {{0}}, int64[1] one = {{1}}> {{
    sizes = Shape(x) trips = Gather(sizes, zero) empty = SequenceEmpty()
    all = Loop(trips, "", empty) <body = b (int64 i, bool go, seq(float) old) => (bool more, seq(float) new) {{
        more = Identity(go) {body}
    }}>
    y = ConcatFromSequence<{joined}>(all)
    length = SequenceLength(all)
}}"""
ROW = "row = Gather(x, i) new = SequenceInsert(old, row)"
PREFIX = "stop = Add(i, one) rows = Slice(x, first, stop) new = SequenceInsert(old, rows)"
EVEN_ROWS = """two = Constant<value_int=2>() rest = Mod(i, two) c = Equal(rest, zero)
    new = If(c) <then_branch = t () => (seq(float) p) { row = Gather(x, i) p = SequenceInsert(old, row) },
                 else_branch = e () => (seq(float) q) { q = Identity(old) }>"""


@pytest.mark.parametrize(
    ("body", "joined"), [(ROW, "axis=1, new_axis=1"), (ROW, "axis=0"), (PREFIX, "axis=0"), (EVEN_ROWS, "axis=0")]
)
def test_a_list_grown_in_a_loop(body, joined):
    text = APPENDS.format(body=body, joined=joined)
    converted(text, *({"x": floats(n, 3)} for n in [3, 1, 6]))
    assert not {"WHILE", "SHAPE"} & set(kinds(converted(text, {"x": floats(20, 3)}, dims={"n": 20})))


def test_local_functions_pass_attributes_on_into_subgraphs():
    text = """(float[n] x, bool c) => (y, z) { y = local.Outer<slope=0.5>(x, c) z = local.Outer(x, c) }
    <domain: "local", opset_import: ["": 21, "local": 1]>
    Outer <slope: float = 0.25> (v, flag) => (r) {
        r = If(flag) <then_branch = t () => (p) { p = local.Inner<leak: float = @slope>(v) },
                      else_branch = e () => (q) { q = local.Inner(v) }>
    }
    <domain: "local", opset_import: ["": 21]>
    Inner <leak> (a) => (b) { b = LeakyRelu<alpha: float = @leak>(a) }"""
    x = np.float32([-4, 2])
    for c, y, z in [(True, -2, -1), (False, -0.04, -0.04)]:
        converted(text, {"x": x, "c": c, "y": np.float32([y, 2]), "z": np.float32([z, 2])})
