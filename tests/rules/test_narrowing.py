"""Ops work out only the rows that a slice reads."""

from random import Random

import pytest
from ai_edge_litert.interpreter import Interpreter
from support import random_graphs as steps
from support.litert import KERNEL_SETS
from support.models import converted, model, noise
from support.verdicts import outcome

from convkit import convert, load_rules

RULES = load_rules()
BY_ROWS = [steps.unary, steps.affine, steps.binary, steps.linear, steps.norm, steps.product, steps.transpose]
BY_ROWS += [steps.reshape, steps.reduce, steps.along_axis, steps.concat, steps.unit_axes, steps.gate]


def rows_of_dense_layers(content):
    """Where open sizes are 6."""
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=KERNEL_SETS["reference"])
    (port,) = interpreter.get_input_details()
    interpreter.resize_tensor_input(port["index"], [6 if size < 0 else size for size in port["shape_signature"]])
    interpreter.allocate_tensors()
    shapes = {tensor["index"]: tensor["shape"] for tensor in interpreter.get_tensor_details()}
    layers = [op for op in interpreter._get_ops_details() if op["op_name"] == "FULLY_CONNECTED"]
    return [shapes[op["outputs"][0]][1] for op in layers]


def residual_blocks(count, sizes, outputs, token=0):
    """Each block forks three times: in its residual, and twice in its norm."""
    blocks = " ".join(
        f"n{i} = LayerNormalization(x{i}, g) h{i} = MatMul(n{i}, w{i}) t{i} = Tanh(h{i}) x{i + 1} = Add(x{i}, t{i})"
        for i in range(count)
    )
    text = f"(float[{sizes}, 4] x0) => ({outputs}) {{ {blocks} y = Gather<axis=1>(x{count}, token) }}"
    return model(text, g=(4,), token=token, **{f"w{i}": (4, 4) for i in range(count)})


@pytest.mark.parametrize("token", [0, 2, -1])
@pytest.mark.parametrize("sizes", ["1, 6", "n, 6", "n, length"])
def test_a_slice_passes_any_number_of_forks(sizes, token):
    assert rows_of_dense_layers(converted(residual_blocks(12, sizes, "y", token)).content) == [1] * 12


def test_what_another_output_needs_is_worked_out_once():
    assert rows_of_dense_layers(converted(residual_blocks(3, "1, 6", "y, x2")).content) == [6, 6, 1]


def test_a_slice_passes_a_long_chain():
    chain = " ".join(f"x{i + 1} = {['Tanh', 'Sin'][i % 2]}(x{i})" for i in range(1500))
    text = f"(float[1, 6, 4] x) => (y) {{ x0 = MatMul(x, w) {chain} y = Gather<axis=1>(x1500, token) }}"
    assert rows_of_dense_layers(convert(model(text, w=(4, 4), token=3)).content) == [1]


def test_only_the_queries_of_attention_are_narrowed():
    text = """(float[1, 6, 8] x) => (y) {
        q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)
        q4 = Reshape(q, heads) k4 = Reshape(k, heads) v4 = Reshape(v, heads)
        qt = Transpose<perm=[0, 2, 1, 3]>(q4) kt = Transpose<perm=[0, 2, 3, 1]>(k4)
        vt = Transpose<perm=[0, 2, 1, 3]>(v4)
        s = MatMul(qt, kt) m = Add(s, mask) p = Softmax(m) o = MatMul(p, vt) ot = Transpose<perm=[0, 2, 1, 3]>(o)
        joined = Reshape(ot, whole) y = Gather<axis=1>(joined, token) }"""
    proto = model(text, wq=(8, 8), wk=(8, 8), wv=(8, 8), mask=(6, 6), heads=[1, 6, 2, 4], whole=[1, 6, 8], token=4)
    assert sorted(rows_of_dense_layers(converted(proto).content)) == [1, 6, 6]


def one_row(g, x):
    if x.rank == 0:
        return steps.unary(g, x)
    start, stop = g.pick((0, 1), (1, 2), (-1, 2**63 - 1), (-2, -1), (0, 2))
    return g.op("Slice", x, [start], [stop], [g.between(0, max(x.rank - 2, 0))])


def random_rows(seed):
    try:
        return steps.random_case(Random(seed), BY_ROWS, one_row)
    except steps.Unfit:  # the slice would be empty
        return random_rows(seed + 10**6)


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs_keep_their_results(seed):
    assert outcome(random_rows(seed), RULES, "tflite") == ("right", "")


@pytest.mark.parametrize("length", [1, 2, 4, 9])
def test_a_slice_whose_length_comes_at_run_time_keeps_it(length):
    text = """(float[1, 16, 4] x, float[length] other) => (y) {
        n = Shape(other) stop = Min(n, four) t = Tanh(x) y = Slice(t, zero, stop, one) }"""
    converted(model(text, zero=[0], one=[1], four=[4]), data={"x": noise(1, 16, 4), "other": noise(length)})


@pytest.mark.parametrize(("start", "stop"), [(1, 3), (-3, -1)])
def test_no_product_is_left_without_rows(start, stop):
    text = """(float[1, length, 8] q, float[1, 8, 5] k) => (y) {
        p = MatMul(q, k) rows = Slice(p, start, stop, one) y = Concat<axis=1>(rows, k) }"""
    converted(model(text, start=[start], stop=[stop], one=[1]), data={"q": noise(1, 1, 8), "k": noise(1, 8, 5)})


def test_a_shared_table_is_not_copied_for_each_slice():
    branches = " ".join(f"s{i} = Sub(x{i}, table) y{i} = Slice(s{i}, a{i}, b{i})" for i in range(6))
    inputs, outputs = (", ".join(f"{name}{i}" for i in range(6)) for name in ("float[64, 1024] x", "y"))
    limits = {f"{name}{i}": [i + offset] for i in range(6) for name, offset in [("a", 0), ("b", 32)]}
    conversion = converted(model(f"({inputs}) => ({outputs}) {{ {branches} }}", table=(64, 1024), **limits))
    assert len(conversion.content) < 1.1 * 4 * 64 * 1024
