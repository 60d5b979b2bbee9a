"""`--quantize auto`, the costs that it goes by, and hybrid layers in the other modes."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from support.models import model, noise, pack
from support.quantized import answers, decibels, graph_of, quantized, results, samples, sqnr, weights, worst_column

from convkit import ConvkitError, RuleError, UsageError, convert

LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")


def convolutions(spoiler=1.0):
    """`spoiler` is the size of one channel between the second layer and the third, which that one ignores."""
    text = """(float[1, 16, 24, 24] x) => (float[1, 32, 24, 24] y) {
        a = Conv <pads = [1, 1, 1, 1]> (x, w1) b = Relu(a)
        c = Conv <pads = [1, 1, 1, 1]> (b, w2) d = Tanh(c) e = Add(c, d)
        f = Conv <pads = [1, 1, 1, 1]> (e, w3) g = Relu(f)
        h = Conv <pads = [1, 1, 1, 1]> (g, w4) i = Relu(h)
        y = Conv <pads = [1, 1, 1, 1]> (i, w5)
    }"""
    filters = {f"w{i}": weights(32, 32 if i > 1 else 16, 3, 3, seed=i) for i in range(1, 6)}
    filters["w2"][0] *= spoiler
    filters["w3"][:, 0] /= spoiler
    return model(text, **filters)


def dense(rows="8"):
    text = f"(float[{rows}, 256] x) => (float[{rows}, 256] y) {{ a = MatMul(x, v) b = Relu(a) y = MatMul(b, w) }}"
    return model(text, v=weights(256, 256), w=weights(256, 256, seed=1))


def forms(conversion):
    """Of each layer, the type of its input and the bits of its weights as the kernel reads them."""
    layers = (op for op in graph_of(conversion).all_ops() if op.kind in LAYERS)
    return [(x.dtype, w.quantization.bits if w.quantization else 32) for x, w, *_ in (op.inputs for op in layers)]


def outside_xnnpack(conversion):
    interpreter = Interpreter(model_content=conversion.content)
    interpreter.allocate_tensors()
    return sum(op["op_name"] == "DELEGATE" for op in interpreter._get_ops_details()) - 1


def test_a_tolerant_network_runs_on_int8_in_one_partition():
    proto = convolutions()
    conversion = quantized(proto, "auto")
    assert forms(conversion).count(("i8", 8)) >= 4
    assert 20 <= conversion.sqnr["y"] < sqnr(conversion, proto) + 2
    assert not outside_xnnpack(conversion)
    assert any("on int8" in note for note in conversion.notes)


def test_only_the_layer_that_cannot_take_8_bits_is_left_in_float():
    proto = convolutions(spoiler=3000)
    conversion = quantized(proto, "auto")
    assert forms(conversion)[2] == ("f32", 32)
    assert [bits for _, bits in forms(conversion)].count(32) == 1
    assert sqnr(conversion, proto) > 20
    assert not outside_xnnpack(conversion)


@pytest.mark.parametrize("least", [30, 45, 100])
def test_any_floor_is_kept_and_no_op_gets_16_bits(least):
    proto = convolutions()
    conversion = quantized(proto, "auto", min_sqnr=least)
    assert sqnr(conversion, proto) > least - 1
    assert not any(x.dtype == "i16" for op in graph_of(conversion).ops for x in op.outputs)


def test_the_same_input_gives_the_same_bytes():
    assert quantized(convolutions(300), "auto").content == quantized(convolutions(300), "auto").content


@pytest.mark.parametrize("validate", [True, False])
def test_without_samples_no_activation_is_quantized(validate):
    proto = dense()
    conversion = quantized(proto, "auto", data=None, validate=validate)
    assert forms(conversion) == [("f32", 8)] * 2
    assert sqnr(conversion, proto) > 20


def test_4_bits_are_taken_where_reading_the_weights_is_the_work():
    text = "(float[1, 1024] x) => (float[1, 1024] y) { y = MatMul(x, w) }"
    proto = model(text, w=weights(1024, 1024))
    assert forms(quantized(proto, "auto", min_sqnr=10)) == [("f32", 4)]
    assert forms(quantized(proto, "auto", min_sqnr=25))[0][1] == 8


def test_an_open_model_dequantizes_no_weights():
    conversion = quantized(dense("n"), "auto", min_sqnr=42)
    assert "DEQUANTIZE" not in conversion.ops


def test_a_pack_changes_the_costs(tmp_path):
    slow = "targets: {tflite: {costs: {ops: {FULLY_CONNECTED: {hybrid: 1e9, int4: 1e9, i8: 1e9}}}}}"
    conversion = convert(dense(), rules=pack(tmp_path, slow), quantize="auto", data=samples(dense()))
    assert forms(conversion) == [("f32", 32)] * 2


@pytest.mark.parametrize(("cost", "cause"), [("shape(x)[9]", r"\.yaml:\d"), ("-1", "from 0 up"), ("rows", "unknown")])
def test_a_wrong_cost_is_named(tmp_path, cost, cause):
    with pytest.raises(RuleError, match=cause):
        rules = pack(tmp_path, f"targets: {{tflite: {{costs: {{ops: {{FULLY_CONNECTED: {{hybrid: '{cost}'}}}}}}}}}}")
        convert(dense(), rules=rules, quantize="auto")


def test_a_target_without_costs_names_the_other_modes():
    with pytest.raises(UsageError, match=r"`micro` has none.*int8"):
        convert(dense(), target="micro", quantize="auto")


def test_an_integer_file_that_is_slower_than_float_says_so():
    notes = {mode: " ".join(quantized(convolutions(), mode).notes) for mode in ("int8", "int16x8")}
    assert "--quantize auto" in notes["int16x8"]
    assert "--quantize auto" not in notes["int8"]


def test_dynamic_fits_its_weights_to_samples():
    mixing = noise(8, 256, seed=3)
    data, fresh = ([{"x": noise(8, 8, seed=[seed, i]) @ mixing} for i in range(24)] for seed in (0, 1))
    proto = model("(float[8, 256] x) => (float[8, 64] y) { y = MatMul(x, w) }", w=weights(256, 64) ** 5)
    plain, fitted = (worst_column(quantized(proto, "dynamic", data=x), proto, fresh) for x in (None, data))
    assert fitted > plain + 2


def test_a_widened_int4_layer_takes_the_hybrid_kernel():
    conversion = quantized(dense("n"), "int4", min_sqnr=25)
    assert conversion.widened and forms(conversion) == [("f32", 8)] * 2
    assert "DEQUANTIZE" not in conversion.ops


def test_the_weights_of_a_float16_source_get_8_bits():
    text = "(float16[8, 256] x) => (float16[8, 256] y) { y = MatMul(x, w) }"
    assert forms(convert(model(text, w=np.float16(weights(256, 256))), quantize="dynamic")) == [("f32", 8)]


DYNAMIC = """(float[{shape}] x) => (y{more}) {{
    q, scale, zero = DynamicQuantizeLinear(x)
    sums = {op}(q, w, zero, w_zero)
    real = Cast <to = 1> (sums)
    both = Mul(scale, w_scale)
    a = Mul(real, both)
    b = Tanh(a)
    y = {tail}
}}"""


def dynamically_quantized(op="MatMulInteger", more="", dtype=np.int8):
    is_dense = op == "MatMulInteger"
    text = DYNAMIC.format(
        shape="4, 64" if is_dense else "1, 16, 6, 6", op=op, more=more, tail="MatMul(b, v)" if is_dense else "Neg(b)"
    )
    zero = dtype(0 if dtype is np.int8 else 131)
    values = np.random.default_rng(0).integers(-120, 120, (64, 64) if is_dense else (16, 16, 3, 3)) + int(zero)
    return model(text, w=values.astype(dtype), w_zero=zero, w_scale=np.float32(0.001), v=weights(64, 64))


@pytest.mark.parametrize(("op", "dtype"), [("MatMulInteger", np.int8), ("ConvInteger", np.uint8)])
def test_a_dynamically_quantized_layer_becomes_a_hybrid_one(op, dtype):
    proto = dynamically_quantized(op, dtype=dtype)
    conversion = convert(proto)
    assert forms(conversion) == [("f32", 8), ("f32", 32)][: 2 if op == "MatMulInteger" else 1]
    assert 25 < conversion.sqnr["y"] < sqnr(conversion, proto) + 2


@pytest.mark.parametrize(("more", "options"), [(", q", {}), (", scale", {}), ("", {"min_sqnr": 80})])
def test_its_arithmetic_is_kept_where_a_hybrid_layer_would_not_do(more, options):
    proto = dynamically_quantized(more=more)
    conversion, data = convert(proto, **options), samples(proto, 2)
    assert not conversion.sqnr
    if more != ", scale":  # which has no axis to join the samples along
        assert decibels(results(conversion, data)[0], answers(proto, data)[0]) > 80


def test_samples_that_are_all_alike_are_refused():
    with pytest.raises(ConvkitError, match="--trust-data"):
        convert(dense(), quantize="auto", data=[{"x": noise(8, 256)}] * 16)


def test_rows_of_a_table_that_no_sample_picks_are_not_clipped():
    table = weights(300, 256) * 16
    table[-1] *= 12
    text = "(int64[64] ids) => (y) { e = Gather(t, ids) a = MatMul(e, v) b = Relu(a) y = MatMul(b, w) }"
    proto = model(text, t=table, v=weights(256, 256, seed=1), w=weights(256, 256, seed=2))
    ids = np.random.default_rng(0).integers(0, 299, (32, 64))
    conversion, rare = convert(proto, quantize="auto", data={"ids": ids}), np.full(64, 299)
    got = Interpreter(model_content=conversion.content).get_signature_runner()(ids=rare)["y"]
    want = np.maximum(table[rare] @ weights(256, 256, seed=1), 0) @ weights(256, 256, seed=2)
    assert np.square(got - want).sum() < np.square(want).sum() / 100
