"""Kinds of fault that take several nodes to show. Each is held to the source's values in LiteRT."""

import numpy as np
import onnx
import pytest
from support.litert import KERNEL_SETS, assert_litert_agrees, run_compiled, run_litert
from support.models import converted, model, noise, saved

from convkit import UnsupportedError, UsageError, convert

INF, NAN = np.inf, np.nan


def floats(*values):
    return np.array(values, np.float32)


def assert_gives(proto, inputs, expected, rtol=1e-5):
    content = convert(proto).content
    for kernels in KERNEL_SETS:
        for got, want in zip(run_litert(content, inputs, kernels), expected, strict=True):
            assert got.shape == np.shape(want), kernels
            np.testing.assert_allclose(got, want, rtol=rtol, err_msg=kernels)


# Layout, where equal sizes would let a swapped axis through.


@pytest.mark.parametrize("shape", [(5,), (5, 1), (5, 1, 1), (5, 5), (5, 1, 5)], ids=str)
def test_an_operand_of_low_rank_lines_up_with_the_last_axes(shape):
    text = f"""(float[1, 5, 5, 5] x, float{list(shape)} live) => (float[] y) {{
        a = Conv(x, w) b = Sub(fixed, a) c = Mul(b, live) d = PRelu(c, fixed) y = Conv(d, w) }}"""
    converted(model(text, w=(5, 5, 1, 1), fixed=shape))


def test_features_are_flattened_channels_first():
    text = "(float[n, 2, 4, 4] x) => (float[] y) { a = Conv(x, w) b = Flatten(a) y = Gemm<transB=1>(b, v) }"
    converted(model(text, w=(3, 2, 2, 2), v=(4, 27)))


def test_shuffled_channels_keep_their_places():
    text = """(float[1, 6, 6, 6] x) => (float[] y) {
        a = Conv(x, w) b = Reshape(a, groups) c = Transpose<perm=[0, 2, 1, 3, 4]>(b) d = Reshape(c, whole)
        left, right = Split<axis=1, num_outputs=2>(d) e = Conv(right, v) y = Sub(left, e) }"""
    converted(model(text, w=(6, 6, 1, 1), v=(3, 3, 1, 1), groups=[1, 3, 2, 6, 6], whole=[1, 6, 6, 6]))


def test_as_many_tokens_as_channels():
    text = """(float[1, 3, 6, 6] x) => (float[] y) {
        a = Conv<strides=[2, 2]>(x, w) b = Reshape(a, rows) c = Transpose<perm=[0, 2, 1]>(b) d = Add(c, places)
        y = LayerNormalization(d, gain) }"""
    converted(model(text, w=(9, 3, 2, 2), rows=[0, 0, -1], places=(9, 9), gain=(9,)))


def test_windows_are_cut_out_and_put_back_on_six_axes():
    text = """(float[2, 6, 6, 3] x) => (float[] y) {
        a = Reshape(x, cells) b = Transpose<perm=[0, 1, 3, 2, 4, 5]>(a) c = Reshape(b, windows) d = Softmax<axis=1>(c)
        e = Reshape(d, apart) f = Transpose<perm=[0, 1, 3, 2, 4, 5]>(e) g = Reshape(f, whole) y = Add(x, g) }"""
    shapes = {"cells": [2, 2, 3, 2, 3, 3], "apart": [2, 2, 2, 3, 3, 3], "windows": [-1, 9, 3], "whole": [2, 6, 6, 3]}
    converted(model(text, **shapes))


# The file's boundary, and its weights.


def test_awkward_names_keep_their_order():
    text = """(float[2] "z:0", float[2] "a/b", float[2] "10") => (float[2] "9", float[2] "out:1", float[2] "1") {
        "1" = Neg("z:0") "9" = Sub("a/b", "10") "out:1" = Mul("9", "1") }"""
    converted(model(text))
    assert_gives(model(text), [floats(1, 2), floats(5, 9), floats(2, 3)], [[3, 6], [-3, -12], [-1, -2]])


def test_a_table_in_a_side_file_is_read_in_two_orientations(tmp_path):
    text = "(int64[1, 3] ids) => (float[] y) { a = Gather(table, ids) b = Transpose(table) y = MatMul(a, b) }"
    path = tmp_path / "model.onnx"
    onnx.save(model(text, table=(40, 40)), path, save_as_external_data=True)
    table, ids = noise(40, 40, seed=1), np.array([[7, -1, 0]])
    np.testing.assert_allclose(run_litert(convert(path).path, [ids])[0], table[ids] @ table.T, atol=1e-4)


def test_the_batch_size_reaches_a_reshape_through_arithmetic(tmp_path):
    text = """(float[n, 2, 4, 4] x) => (float[] y) {
        a = Conv(x, w) sizes = Shape(a) batch = Gather(sizes, first) target = Concat<axis=0>(batch, rest)
        y = Reshape(a, target) }"""
    proto = model(text, w=(3, 2, 1, 1), first=[0], rest=[3, -1])
    content = convert(saved(proto, tmp_path)).path.read_bytes()
    for batch in (1, 5):
        assert_litert_agrees(content, proto, {"x": noise(batch, 2, 4, 4)})


def test_state_that_is_passed_back_in_continues_the_sequence():
    text = """(float[t, 1, 3] x, float[1, 1, 2] h, float[1, 1, 2] c) => (float[] y, float[] h1, float[] c1) {
        y, h1, c1 = LSTM<hidden_size=2>(x, w, r, b, "", h, c) }"""
    content = converted(model(text, w=(1, 8, 3), r=(1, 8, 2), b=(1, 16))).content
    x, state = noise(6, 1, 3), [noise(1, 1, 2, seed=seed) for seed in (1, 2)]
    head, *middle = run_litert(content, [x[:2], *state])
    tail, *_ = run_litert(content, [x[2:], *middle])
    np.testing.assert_allclose(np.concatenate([head, tail]), run_litert(content, [x, *state])[0], atol=1e-6)


# Indices.


def test_ranks_are_decoded_in_64_bits():
    text = """(float[6] scores) => (int64[2] row, int64[2] label) {
        best, place = TopK(scores, k) row = Div(place, classes) label = Mod(place, classes) }"""
    assert_gives(model(text, k=[2], classes=3), [floats(0, 8, 2, 3, 1, 9)], [[1, 0], [2, 1]])


def test_fewer_boxes_than_the_limit_are_not_padded():
    text = """(float[1, 3, 4] boxes, float[1, 1, 3] scores) => (int64[kept] y) {
        chosen = NonMaxSuppression(boxes, scores, limit, overlap) y = Gather<axis=1>(chosen, column) }"""
    boxes = floats([[0, 0, 4, 4], [0, 0, 4, 5], [7, 7, 9, 9]])
    assert_gives(model(text, limit=[5], overlap=floats(0.5), column=2), [boxes, floats([[0.2, 0.6, 0.9]])], [[2, 1]])


@pytest.mark.parametrize(
    "steps",
    ["a = Mul(x, p) b = Div(a, q)", "a = Mul(x, p) b = Mul(a, r)", "a = Add(x, r) b = Add(a, s)"],
    ids=["ratio", "scales", "shifts"],
)
def test_arithmetic_that_is_rounded_next_is_not_regrouped(steps):
    numbers = {name: np.float32(x) for name, x in {"p": 7, "q": 49, "r": 0.1, "s": 0.9}.items()}
    proto = model(f"(float[4000] x) => (float[4000] y) {{ {steps} y = Floor(b) }}", **numbers)
    conversion = converted(proto, data={"x": np.arange(4000, dtype=np.float32)})
    assert conversion.ops.total() == 3


# Masks, NaN and empty tensors.


def test_a_mask_worth_the_lowest_float_hides_its_keys():
    text = """(float[1, 3] x, int64[1, 3] mask) => (float[1, 3] y) {
        seen = Cast<to=1>(mask) hidden = Sub(one, seen) bias = Mul(hidden, lowest) a = Add(x, bias) y = Softmax(a) }"""
    proto = model(text, one=np.float32(1), lowest=np.finfo(np.float32).min)
    assert_gives(proto, [floats([2, 50, 2]), np.array([[1, 0, 1]])], [[[0.5, 0, 0.5]]])


def test_a_row_that_is_masked_whole_gives_the_zeros_that_its_guard_asks_for():
    text = """(float[2, 2] x, float[2, 2] mask) => (float[2, 2] y) {
        a = Add(x, mask) b = Softmax(a) is_empty = IsNaN(b) y = Where(is_empty, zero, b) }"""
    inputs = [noise(2, 2), floats([-INF, -INF], [0, -INF])]
    assert_gives(model(text, zero=np.float32(0)), inputs, [[[0, 0], [1, 0]]])


@pytest.mark.parametrize("op", ["Max", "Min"])
def test_an_extreme_keeps_a_nan_of_either_operand(op):
    text = f"(float[3] a, float[3] b) => (float[3] y, float[3] z) {{ y = {op}(a, b) z = {op}(a, two) }}"
    assert_gives(model(text, two=np.float32(2)), [floats(NAN, 2, 2), floats(2, NAN, 2)], [[NAN, NAN, 2], [NAN, 2, 2]])


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax"])
def test_rows_may_turn_out_empty(op):
    empty = np.zeros((3, 0), np.float32)
    assert_gives(model(f"(float[3, n] x) => (float[3, n] y) {{ y = {op}(x) }}"), [empty], [empty])


def test_erf_keeps_its_precision_near_zero():
    x = np.geomspace(1e-30, 1e-3, 50, dtype=np.float32)
    assert_gives(model("(float[50] x) => (float[50] y) { y = Erf(x) }"), [x], [x * 2 / np.sqrt(np.pi)], rtol=1e-4)


# The runtime's memory plan, and the source's own errors.


@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("int32", np.int32)])
def test_a_tensor_survives_arithmetic_on_a_reshape_of_it(name, dtype):
    text = f"""({name}[2, 3] x) => ({name}[6] y, {name}[3, 2] z) {{
        a = Abs(x) b = Mul(a, x) c = Reshape(b, flat) d = Sub(one, c) y = Neg(d) z = Transpose(b) }}"""
    x = np.arange(6, dtype=dtype).reshape(2, 3)
    assert_gives(model(text, flat=[6], one=dtype(1)), [x], [(x * x).ravel() - 1, (x * x).T])


def test_a_branch_may_see_a_size_only_as_a_multiple():
    text = """(float[n, 2, h, w, 3] x, bool flag) => (float[] y) {
        a = Concat<axis=2>(x, x)
        y = If(flag)<then_branch = one () => (float[] b) { b = PRelu(a, slope) },
                     else_branch = other () => (float[] c) { c = Neg(a) }> }"""
    converted(model(text, slope=(2, 1, 1, 1)), data={"x": noise(2, 2, 3, 4, 3), "flag": np.array(True)})


def test_a_long_transform_is_accepted_although_onnx_runtime_drifts():
    conversion = convert(model("(float[1, 6000, 1] x) => (float[] y) { y = DFT<onesided=1>(x) }"))
    x = noise(1, 6000, 1)
    (got,), want = run_litert(conversion.content, [x]), np.fft.rfft(x[0, :, 0].astype(np.float64))
    np.testing.assert_allclose(got[0], np.stack([want.real, want.imag], -1), atol=2e-3)


@pytest.mark.parametrize("kind", ["float", "int32"])
@pytest.mark.parametrize(
    ("nodes", "signs"),
    [
        ("a = Neg(x) b = Neg(x)", (-1, -1)),
        ("a = Identity(x) b = Neg(x)", (1, -1)),
        ("a = Identity(x) b = Max(x)", (1, 1)),
        ("one = Constant<value_ints=[1, 2]>() a = CastLike(one, x) b = Identity(a)", (1, 1)),
    ],
)
def test_each_output_has_a_tensor_of_its_own(kind, nodes, signs):
    x = np.array([1, 2], np.float32 if kind == "float" else kind)
    content = convert(model(f"({kind}[2] x) => ({kind}[2] a, {kind}[2] b) {{ {nodes} }}")).content
    np.testing.assert_array_equal(run_compiled(content, [x]), np.outer(signs, x))


def test_scalar_outputs_are_sized_before_the_run():
    text = "(float[2] x) => (float a, float b) { a = ReduceMean<keepdims=0>(x) b = Identity(a) }"
    assert run_compiled(convert(model(text)).content, [floats(1, 2)]) == [1.5, 1.5]


def test_an_input_without_a_shape_gets_the_only_rank_that_fits():
    proto = model("(x) => (y) { y = Conv(x, w) }", w=(4, 3, 3, 3))
    proto.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    conversion = convert(proto)
    assert conversion.inputs[0].shape[1] == 3
    assert_litert_agrees(conversion.content, proto, {"x": noise(2, 3, 6, 8)})
    proto.graph.node[0].CopyFrom(onnx.helper.make_node("Relu", ["x"], ["y"]))
    with pytest.raises(UsageError, match="--shape x="):
        convert(proto)


def test_the_declared_rank_of_an_output_decides_between_branches():
    proto = model(
        """(float[2, c, 4] x) => (float[2, 4] y) { s = Shape<start = 1, end = 2>(x) on = Equal(s, one) y = Neg(a)
        a = If(on) <then_branch = t () => (b) { b = Squeeze(x, one) }, else_branch = e () => (d) { d = Abs(x) }> }""",
        one=[1],
    )
    content = convert(proto).content
    assert_litert_agrees(content, proto, {"x": noise(2, 1, 4)})
    with pytest.raises(RuntimeError):
        run_litert(content, [noise(2, 3, 4)])


def test_a_stored_constant_keeps_its_type_whatever_the_output_declares():
    proto = model("(float[2] x) => (float[1] k, y) { k = Constant<value = int32[1] {4}>() y = Relu(x) }")
    assert [port.dtype for port in convert(proto).outputs] == ["i32", "f32"]


def test_the_advice_for_a_text_input_works():
    proto = model("(string[1] s, float[2] x) => (string[1] t, y) { t = Identity(s) y = Relu(x) }")
    with pytest.raises(UnsupportedError, match=r"with --outputs y$"):
        convert(proto)
    assert [port.name for port in convert(proto, outputs=["y"]).inputs] == ["x"]


@pytest.mark.parametrize(
    "text",
    [
        "(float[35] x, int64[2] s) => (float[5, 7] y) { y = Reshape(x, s) }",
        "(int64[40] x, float[40] e) => (int64[40] y) { y = Pow(x, e) }",
    ],
)
def test_made_up_samples_stay_where_the_source_is_defined(text):
    assert convert(model(text)).validation.samples
