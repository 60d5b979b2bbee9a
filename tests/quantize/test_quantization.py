"""Quantized files, judged in LiteRT against ONNX Runtime on samples that the quantizer has not seen."""

import re
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from PIL import Image
from support.litert import run_litert
from support.models import model, noise, saved
from support.quantized import (
    KERNELS,
    RULES,
    answers,
    assert_bit_exact,
    classifier,
    decibels,
    float_ops,
    graph_of,
    quantized,
    results,
    samples,
    sqnr,
    weights,
    worst_column,
)
from support.verdicts import source_of

from convkit import convert
from convkit.cli import main
from convkit.errors import ConvkitError, ModelError, ValidationError
from convkit.fidelity.inputs import with_altered_copies

INTEGER_MODES = ["int8", "int16x8"]
MODES = ["float16", "dynamic", "int4", *INTEGER_MODES]
LOWEST = np.finfo(np.float32).min


def filters(conversion):
    return [op.inputs[1] for op in graph_of(conversion).ops if "weighted" in RULES.ops[op.kind].traits]


@pytest.mark.parametrize(
    ("mode", "least", "share"),
    [("float16", 60, 0.7), ("dynamic", 35, 0.55), ("int4", 17, 0.5), ("int8", 28, 0.65), ("int16x8", 40, 0.65)],
)
def test_each_mode_is_smaller_and_as_close_as_it_says(mode, least, share):
    conversion = quantized(proto := classifier(4), mode)
    assert conversion.size < share * convert(proto, rules=RULES).size
    assert sqnr(conversion, proto) > least
    assert -8 < conversion.sqnr["y"] - worst_column(conversion, proto) < 2
    assert len(conversion.layer_sqnr) >= 5
    assert not conversion.widened


@pytest.mark.parametrize("mode", INTEGER_MODES)
@pytest.mark.parametrize(("io_type", "dtype"), [("int8", "i8"), ("uint8", "u8"), ("int16", "i16")])
def test_integer_inputs_and_outputs_leave_no_float(mode, io_type, dtype):
    conversion = quantized(proto := classifier(4), mode, io_type=io_type)
    assert {port.dtype for port in (*conversion.inputs, *conversion.outputs)} == {dtype}
    assert all(x.dtype != "f32" for op in graph_of(conversion).ops for x in (*op.inputs, *op.outputs) if x)
    assert (measured := sqnr(conversion, proto)) > 27
    assert conversion.sqnr["y"] < measured + 4
    assert_bit_exact(conversion, samples(proto, 2))


def test_the_printed_figure_includes_the_rounding_of_an_integer_output():
    proto = model("(float[4, 64] x) => (float[4, 64] y) { y = Mul(x, x) }")
    conversion = quantized(proto, "int16x8", io_type="int8")
    assert conversion.sqnr["y"] < sqnr(conversion, proto, samples(proto)) + 2


ONE = np.float32(1)
BODIES = {
    "hard sigmoid": ("y = HardSigmoid(x)", {}),
    "hard swish": ("y = HardSwish(x)", {}),
    "swish": ("gate = Sigmoid(x) y = Mul(x, gate)", {}),
    "elu": ("y = Elu(x)", {}),
    "gelu": ("y = Gelu(x)", {}),
    "erf": ("y = Erf(x)", {}),
    "softplus": ("a = Mul(x, six) y = Softplus(a)", {"six": 6 * ONE}),
    "mish": ("a = Mul(x, six) y = Mish(a)", {"six": 6 * ONE}),
    "maximum": ("a = Tanh(x) y = Max(a, x)", {}),
    "beyond a fixed grid": ("a = Sigmoid(x) y = Min(a, k)", {"k": (16,)}),
    "clip": ("low = Neg(one) y = Clip(x, low, one)", {"one": ONE}),
    "division": ("y = Softsign(x)", {}),
    "softmax": ("y = Softmax(x)", {}),
    "log softmax": ("y = LogSoftmax(x)", {}),
    "layer norm": ("y = LayerNormalization(x, gain, bias)", {"gain": 1 + noise(16) / 4, "bias": (16,)}),
    "instance norm": ("y = InstanceNormalization(x, gain, bias)", {"gain": (4,), "bias": (4,)}),
    "l2 norm": ("y = LpNormalization(x)", {}),
    "prelu": ("y = PRelu(x, slope)", {"slope": (4, 1, 1)}),
    "padded max pool": ("y = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (x)", {}),
    "max pool after -inf": (
        "padded = Pad(x, pads, fill) y = MaxPool <kernel_shape = [3, 3], strides = [2, 2]> (padded)",
        {"pads": [0, 0, 2, 1, 0, 0, 1, 2], "fill": np.float32(-np.inf)},
    ),
    "average pool": ("y = AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (x)", {}),
    "transposed conv": ("y = ConvTranspose <strides = [2, 2]> (x, w, b)", {"w": (4, 6, 3, 3), "b": (6,)}),
    "resize": ('y = Resize <mode = "linear"> (x, , scales)', {"scales": np.float32([1, 1, 2, 2])}),
    "depth to space": ("y = DepthToSpace <blocksize = 2> (x)", {}),
    "concat": ("a = Tanh(x) b = Relu(x) c = Concat <axis = 1> (a, b, x) y = Conv(c, w)", {"w": (5, 12, 1, 1)}),
    "product": ("t = Transpose <perm = [0, 1, 3, 2]> (x) y = MatMul(x, t)", {}),
}


@pytest.mark.parametrize(("mode", "least"), [("int8", 22), ("int16x8", 38)])
@pytest.mark.parametrize("name", BODIES)
def test_all_is_integer_between_the_boundary_conversions(name, mode, least):
    body, constants = BODIES[name]
    proto = model(f"(float[1, 4, 6, 16] x) => (float[a, b, c, d] y) {{ {body} }}", **constants)
    conversion = quantized(proto, mode, min_sqnr=None)
    assert not float_ops(conversion)
    assert not conversion.widened
    assert sqnr(conversion, proto) > least
    assert_bit_exact(conversion, samples(proto, 2, seed=1))


def sentences(count, seed):
    random = np.random.default_rng(seed)
    lengths = random.integers(3, 9, count)
    return [{"ids": random.integers(0, 40, (1, 8)), "mask": (np.arange(8)[None] < n).astype(np.int64)} for n in lengths]


MASKINGS = {
    "added": "kept = Cast <to = 1> (mask) gone = Sub(one, kept) bias = Mul(gone, huge) masked = Add(scores, bias)",
    "selected": "kept = Cast <to = 9> (mask) masked = Where(kept, scores, huge)",
    "selected and added": "kept = Cast <to = 9> (mask) bias = Where(kept, zero, huge) masked = Add(scores, bias)",
}


@pytest.mark.parametrize(("mode", "least"), [("int8", 22), ("int16x8", 35)])
@pytest.mark.parametrize(
    ("masking", "huge"),
    [("added", LOWEST), ("added", -1e4), ("selected", -np.inf), ("selected", LOWEST), ("selected and added", -np.inf)],
)
def test_masked_attention_on_embedded_tokens(masking, huge, mode, least):
    text = f"""(int64[1, 8] ids, int64[1, 8] mask) => (float[1, 8, 16] y) {{
        tokens = Gather(table, ids)
        queries = MatMul(tokens, w)
        keys = Transpose <perm = [0, 2, 1]> (tokens)
        scores = MatMul(queries, keys)
        {MASKINGS[masking]}
        attention = Softmax(masked)
        y = MatMul(attention, tokens)
    }}"""
    proto = model(text, table=(40, 16), w=weights(16, 16) / 3, huge=np.float32(huge), one=ONE, zero=0 * ONE)
    conversion = quantized(proto, mode, data=sentences(12, 0), min_sqnr=None)
    assert set(float_ops(conversion)) <= {"QUANTIZE"}  # of the mask, which comes in as whole numbers
    assert sqnr(conversion, proto, sentences(8, 1)) > least
    assert_bit_exact(conversion, sentences(2, 1))


@pytest.mark.parametrize(("mode", "least", "share"), [("dynamic", 40, 0.45), ("int4", 18, 0.3), ("int8", 35, 0.3)])
def test_an_embedding_table_shrinks(mode, least, share):
    proto = model("(int64[1, 8] ids, int64[1, 8] mask) => (float[1, 8, 256] y) { y = Gather(t, ids) }", t=(40, 256))
    conversion = quantized(proto, mode, data=sentences(4, 0))
    assert conversion.size < share * 4 * 40 * 256
    assert sqnr(conversion, proto, sentences(8, 1)) > least


def test_a_softmax_over_long_rows_is_widened_even_without_a_least_figure():
    proto = model("(float[2, 600] x) => (float[2, 600] y) { y = Softmax(x) }")
    conversion = quantized(proto, min_sqnr=None)
    assert len(conversion.widened) == 1
    assert sqnr(conversion, proto, [{"x": np.zeros((2, 600), np.float32)}, *samples(proto, 2, 1)]) > 25


@pytest.mark.parametrize(("mode", "least"), [("int8", 20), ("int16x8", 35)])
def test_thousands_of_unlikely_classes_take_nothing_from_the_best(mode, least):
    proto = model("(float[4, 8000] x) => (float[4, 8000] y) { y = Softmax(x) }")
    fitting, unseen = ([{"x": 6 * x["x"]} for x in samples(proto, seed=seed)] for seed in (0, 1))
    conversion = quantized(proto, mode, data=fitting)
    assert not float_ops(conversion)
    assert sqnr(conversion, proto, unseen) > least


def test_weights_have_a_scale_for_each_channel_unless_the_target_says_otherwise(tmp_path):
    proto = classifier()
    assert [x.quantization.scale.size for x in filters(quantized(proto))] == [32, 32, 32, 10]
    (tmp_path / "plain.yaml").write_text(
        "extends: builtin\ntargets:\n  plain: {extends: tflite, quantize: {per_channel: false}}"
    )
    conversion = convert(proto, rules=tmp_path, target="plain", quantize="int8", data=samples(proto))
    assert [x.quantization.scale.size for x in filters(conversion)] == [1, 1, 1, 1]
    assert sqnr(conversion, proto) > 26


def test_each_input_gets_its_own_range():
    proto = model("(float[4, 32] small, float[4, 32] large) => (float[4, 32] y) { y = Mul(small, large) }")
    fitting, unseen = ([x | {"large": 1000 * x["large"]} for x in samples(proto, seed=seed)] for seed in (0, 1))
    conversion = quantized(proto, data=fitting, io_type="int8")
    assert 500 < conversion.inputs[1].scale / conversion.inputs[0].scale < 2000
    assert sqnr(conversion, proto, unseen) > 25


def test_a_folder_of_images_is_normalised(tmp_path, capsys):
    (tmp_path / "photos").mkdir()
    for i, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (6, 8, 8, 3), np.uint8)):
        Image.fromarray(pixels).save(tmp_path / "photos" / f"{i}.png")
    flags = ["--quantize", "int8", "--io-type", "uint8", "--mean", "0.25", "--std", "0.125"]
    assert main(["run", str(saved(classifier(), tmp_path)), "--data", str(tmp_path / "photos"), *flags]) == 0
    printed = capsys.readouterr().out
    scale, zero_point = map(float, re.search(r"x: u8.*scale (\S+), zero point (\d+)", printed).groups())
    assert [-zero_point * scale, (255 - zero_point) * scale] == pytest.approx([-2, 6], abs=0.05)
    assert re.search(r"SQNR +y: \d\d\.\d dB", printed)


@pytest.mark.parametrize("mode", MODES)
def test_only_the_integer_modes_need_samples(mode):
    if mode in INTEGER_MODES:
        with pytest.raises(ConvkitError, match="pass --data"):
            quantized(classifier(), mode, data=None)
    else:
        assert quantized(classifier(), mode, data=None).sqnr["y"] > 12


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_sample_that_is_not_finite_is_named(value):
    data = samples(proto := classifier())
    data[6]["x"][0, 1, 2, 3] = value
    with pytest.raises(ModelError, match=r"sample 7 .*(NaN|infinite)"):
        quantized(proto, data=data)


@pytest.mark.parametrize("place", [0, 200, 399])
def test_every_sample_counts_for_the_range_whether_it_is_kept_held_out_or_dropped(place):
    proto = model("(float[1, 4] x) => (float[1, 4] y) { y = Abs(x) }")
    data = samples(proto, 400)
    data[place]["x"][0, 0] = 100
    conversion = quantized(proto, "int16x8", data=data)
    assert results(conversion, [data[place]])[0][0, 0] == pytest.approx(100, rel=1e-3)


def two_layers(spread):
    """Hidden channels whose sizes differ by `spread`, which the second layer undoes."""
    sizes = np.geomspace(1, spread, 32, dtype=np.float32)
    text = "(float[8, 32] x) => (float[8, 32] y) { a = MatMul(x, first) b = Relu(a) y = MatMul(b, second) }"
    return model(text, first=weights(32, 32) * sizes, second=weights(32, 32, seed=1) / sizes[:, None])


def by_min_and_max(proto, fitting, unseen):
    first, second = map(onnx.numpy_helper.to_array, proto.graph.initializer)

    def on_grid(x, seen):
        scale = np.ptp(seen) / 255
        return np.rint(x.clip(seen.min(), seen.max()) / scale) * scale

    x, seen = (np.concatenate([one["x"] for one in data]) for data in (unseen, fitting))
    x = on_grid(x, seen)
    for matrix, least in ((first, 0), (second, -np.inf)):
        scale, seen = np.abs(matrix).max(0) / 127, np.maximum(seen @ matrix, least)
        x = on_grid(x @ (np.rint(matrix / scale) * scale), seen)
    return decibels(x, answers(proto, unseen)[0])


@pytest.mark.parametrize(("spread", "gain"), [(1, -0.5), (100, 6)])
def test_it_is_no_worse_than_min_and_max_and_far_better_on_uneven_channels(spread, gain):
    proto = two_layers(spread)
    fitting, unseen = samples(proto, 32), samples(proto, 16, seed=1)
    conversion = quantized(proto, data=fitting, min_sqnr=None)
    assert sqnr(conversion, proto, unseen) > by_min_and_max(proto, fitting, unseen) + gain


def test_samples_improve_four_bit_weights():
    proto = model("(float[16, 64] x) => (float[16, 64] y) { y = MatMul(x, w) }", w=weights(64, 64))
    mixing = noise(64, 64, seed=9) * np.geomspace(1, 0.01, 64, dtype=np.float32)[:, None]
    fitting, unseen = ([{"x": x["x"] @ mixing + 1} for x in samples(proto, 24, seed)] for seed in (0, 1))
    fitted, plain = (quantized(proto, "int4", data=data) for data in (fitting, None))
    assert sqnr(fitted, proto, unseen) > sqnr(plain, proto, unseen) + 4


@pytest.mark.parametrize("io_type", ["float", "int8"])
def test_boxes_and_scores_are_kept_and_scored_apart(io_type):
    text = """(float[1, 16, 20] x) => (float[1, 7, 20] y) {
        boxes = Conv(x, w)
        logits = Conv(x, v)
        scores = Sigmoid(logits)
        y = Concat <axis = 1> (boxes, scores)
    }"""
    proto = model(text, w=300 * weights(4, 16, 1), v=weights(3, 16, 1, seed=1))
    conversion, unseen = quantized(proto, io_type=io_type), samples(proto, 8, seed=1)
    assert list(conversion.sqnr) == ["y (part 1 of 2)", "y (part 2 of 2)"]
    assert [port.name for port in conversion.outputs] == (["y"] if io_type == "float" else ["y:0", "y:1"])
    for kernels in KERNELS:
        got, want = np.concatenate(results(conversion, unseen, kernels), 1), answers(proto, unseen)[0]
        assert min(map(decibels, np.split(got, [4], 1), np.split(want, [4], 1))) > 28


def test_a_ranking_is_scored_on_what_it_is_decided_from():
    text = "(float[4, 32] x) => (int64[4, 1] y) { logits = MatMul(x, w) y = ArgMax <axis = 1> (logits) }"
    conversion, unseen = quantized(proto := model(text, w=weights(32, 8))), samples(proto, 16, seed=1)
    [(name, figure)] = conversion.sqnr.items()
    assert name.startswith("y (before")
    assert figure > 22
    assert np.mean(results(conversion, unseen)[0] == answers(proto, unseen)[0]) > 0.9


def test_layers_after_a_ranking_are_scored_with_the_float_models_choices():
    text = """(float[64, 32] x, float[64] scores) => (float[8, 32] y) {
        best, places = TopK(scores, eight)
        rows = Gather(x, places)
        y = MatMul(rows, w)
    }"""
    proto = model(text, w=weights(32, 32), eight=[8])
    assert 30 < quantized(proto).sqnr["y (given the same choices)"] < 45
    assert 15 < quantized(proto, "int4").sqnr["y (given the same choices)"] < 25


def test_a_comparison_does_not_hide_the_error_after_it():
    text = "(float[8, 32] x) => (float[8, 32] y) { a = Abs(x) c = Less(a, one) b = Where(c, a, x) y = MatMul(b, w) }"
    conversion = quantized(proto := model(text, w=weights(32, 32), one=ONE), "int4")
    assert conversion.sqnr == {"y": pytest.approx(sqnr(conversion, proto), abs=3)}


@pytest.mark.parametrize("mode", INTEGER_MODES)
def test_rows_that_a_mask_hides_whole_give_zeros(mode):
    text = """(float[4, 8] x, bool[4, 8] mask) => (float[4, 8] y) {
        bias = Where(mask, zero, hidden)
        masked = Add(x, bias)
        weights = Softmax(masked)
        is_empty = IsNaN(weights)
        y = Where(is_empty, zero, weights)
    }"""
    proto = model(text, zero=0 * ONE, hidden=-np.inf * ONE)
    fitting, unseen = ([x | {"mask": np.tri(4, 8, -1, bool)} for x in samples(proto, seed=seed)] for seed in (0, 1))
    conversion = quantized(proto, mode, data=fitting)
    assert set(float_ops(conversion)) <= {"QUANTIZE"}
    assert sqnr(conversion, proto, unseen) > 25


def test_a_clamp_that_the_grid_makes_idle_is_left_out():
    text = "(float[8, 32] x) => (float[8, 32] y) { a = MatMul(x, w) b = Clip(a, low, high) y = MatMul(b, w) }"
    conversion = quantized(proto := model(text, w=weights(32, 32), low=0 * ONE, high=0.7 * ONE))
    assert conversion.ops == {"QUANTIZE": 1, "FULLY_CONNECTED": 2, "DEQUANTIZE": 1}
    assert sqnr(conversion, proto) > 30


def with_one_fragile_tensor():
    """`lifted` carries its signal on a large offset, which 8 bits cannot resolve."""
    text = """(float[8, 32] x) => (float[8, 32] y) {
        [head] a = MatMul(x, w)
        [squash] b = Tanh(a)
        [lift] lifted = Add(b, offset)
        [magnitude] c = Abs(lifted)
        [lower] d = Sub(c, offset)
        [bend] e = Tanh(d)
        [tail] y = MatMul(e, w)
    }"""
    return model(text, w=weights(32, 32), offset=np.float32(300))


def test_widening_names_the_layers_and_takes_no_others():
    proto = with_one_fragile_tensor()
    assert sqnr(quantized(proto, min_sqnr=None), proto) < 10
    conversion = quantized(proto, min_sqnr=20)
    assert [re.search("lift|magnitude|lower|$", name)[0] for name in conversion.widened] == [
        "lift",
        "magnitude",
        "lower",
    ]
    assert min(conversion.sqnr["y"], sqnr(conversion, proto)) > 20
    assert not float_ops(conversion)
    assert_bit_exact(conversion, samples(proto, 2))


def test_four_bit_layers_are_widened_to_eight():
    conversion = quantized(proto := classifier(), "int4", min_sqnr=22)
    assert conversion.widened
    assert sqnr(conversion, proto) > 34


@pytest.mark.parametrize("mode", ["dynamic", *INTEGER_MODES])
def test_a_figure_out_of_reach_fails_with_the_layers_at_fault(mode, tmp_path, capsys):
    text = "(float[8, 32] x) => (float[8, 32] y) { [sound] a = MatMul(x, eye) [lossy] y = MatMul(a, w) }"
    proto = model(text, eye=np.eye(32, dtype=np.float32)[::-1], w=weights(32, 32))
    proto.graph.output.append(onnx.helper.make_tensor_value_info("a", onnx.TensorProto.FLOAT, [8, 32]))
    np.savez(tmp_path / "data.npz", x=noise(8, 8, 32))
    flags = ["--quantize", mode, "--min-sqnr", "90", "--data", str(tmp_path / "data.npz")]
    assert main(["run", str(saved(proto, tmp_path)), *flags]) == 1
    assert re.search(r"`y` has an SQNR of at best .*Most at fault:\n.*lossy", capsys.readouterr().err)
    assert not list(tmp_path.glob("*.tflite"))


@pytest.mark.parametrize("mode", ["dynamic", "int4"])
def test_a_layer_that_8_bits_cannot_hold_gets_float16_weights(mode):
    proto = model("(float[8, 32] x) => (float[8, 32] y) { [lossy] y = MatMul(x, w) }", w=weights(32, 32))
    conversion = quantized(proto, mode, min_sqnr=60)
    assert conversion.widened == ["MatMul `lossy`"]
    assert sqnr(conversion, proto) > 60


def test_an_activation_can_be_at_fault():
    proto = model("(float[8, 32] x) => (float[8, 32] y) { [lift] a = Add(x, k) b = Abs(a) y = Sub(b, k) }", k=ONE * 3e4)
    with pytest.raises(ValidationError, match=r"Most at fault:\n.*lift"):
        quantized(proto, "int16x8")


@pytest.mark.parametrize("mode", INTEGER_MODES)
def test_a_large_bias_survives_beside_tiny_weights(mode):
    filter = weights(4, 8, 1, 1) * np.float32([1, 1e-9, 0, 1]).reshape(4, 1, 1, 1)
    proto = model(
        "(float[1, 8, 5, 5] x) => (float[1, 4, 5, 5] y) { y = Conv(x, w, b) }", w=filter, b=np.float32([0, 5, -4, 1])
    )
    assert sqnr(quantized(proto, mode), proto) > 35


@pytest.mark.parametrize("mode", MODES)
def test_open_sizes_stay_open(mode):
    conversion = quantized(proto := classifier("batch"), mode)
    assert sqnr(conversion, proto, [{"x": noise(batch, 3, 8, 8)} for batch in (1, 7)]) > 17


def test_an_integer_output_may_be_sized_at_run_time():
    proto = model("(float[n, 8] x) => (float[m, 8] y) { a = Tanh(x) y = Tile(a, repeats) }", repeats=[2, 1])
    assert sqnr(quantized(proto, io_type="int8"), proto) > 30


@pytest.mark.parametrize("mode", INTEGER_MODES)
def test_sizes_that_are_worked_out_in_float_stay_exact(mode):
    text = """(float[n, 8] x) => (float[m, 8] y) {
        size = Shape <end = 1> (x)
        real = Cast <to = 1> (size)
        part = Mul(real, share)
        whole = Floor(part)
        end = Cast <to = 7> (whole)
        rows = Slice(x, start, end)
        y = MatMul(rows, w)
    }"""
    proto = model(text, share=0.7 * ONE, start=[0], w=weights(8, 8))
    assert sqnr(quantized(proto, mode), proto, [{"x": noise(n, 8) / 2} for n in (2, 91)]) > 25


def test_an_op_without_a_kernel_is_named_even_at_an_output():
    conversion = quantized(model("(float[8, 32] x) => (float[8, 32] y) { a = Abs(x) y = Sin(a) }"))
    assert any("run in float: SIN" in note for note in conversion.notes)


@pytest.mark.parametrize(("mode", "io_type"), [("dynamic", None), ("int8", None), ("int8", "int8")])
def test_outputs_may_be_inputs_or_constants(mode, io_type):
    text = """(float[8, 32] x, float[2] idle) => (float[8, 32] y, float[8, 32] same, float[3] fixed) {
        y = MatMul(x, w)
        same = Identity(x)
        fixed = Identity(k)
    }"""
    proto = model(text, w=weights(32, 32), k=(3,))
    assert sqnr(quantized(proto, mode, io_type=io_type), proto) > 28


@pytest.mark.parametrize("mode", ["int4", "int8"])
def test_the_same_samples_give_the_same_file(mode):
    assert quantized(classifier(), mode, min_sqnr=22).content == quantized(classifier(), mode, min_sqnr=22).content


def by_onnx_runtime(proto, folder, form="QDQ", activations="QInt8", per_channel=True):
    data = iter(samples(proto))
    quantization.quantize_static(
        saved(proto, folder),
        folder / "given.onnx",
        SimpleNamespace(get_next=lambda: next(data, None)),
        quant_format=quantization.QuantFormat[form],
        activation_type=quantization.QuantType[activations],
        per_channel=per_channel,
    )
    return onnx.load(folder / "given.onnx")


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize("name", ["hard sigmoid", "hard swish", "swish", "softmax", "padded max pool", "concat"])
def test_an_op_between_given_grids_runs_on_integers(name, form, tmp_path):
    body, constants = BODIES[name]
    text = f"(float[1, 4, 6, 16] u) => (float[n, k, h, l] z) {{ x = Conv(u, first) {body} z = Conv(y, last) }}"
    last = weights(4, 5 if name == "concat" else 4, 1, 1)
    given = by_onnx_runtime(model(text, first=weights(4, 4, 1, 1), last=last, **constants), tmp_path, form, "QUInt8")
    conversion = convert(given, rules=RULES)
    assert not float_ops(conversion)
    assert sqnr(conversion, given) > 35


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize(("activations", "per_channel"), [("QInt8", True), ("QUInt8", True), ("QUInt8", False)])
def test_a_model_that_came_quantized_keeps_its_scales(form, activations, per_channel, tmp_path):
    given = by_onnx_runtime(proto := classifier(), tmp_path, form, activations, per_channel)
    conversion = convert(given, rules=RULES)
    assert not float_ops(conversion)
    scales = {float(x) for tensor in given.graph.initializer for x in onnx.numpy_helper.to_array(tensor).flat}
    layers = [op for op in graph_of(conversion).ops if "weighted" in RULES.ops[op.kind].traits]
    assert len(layers) == 4
    assert {float(s) for op in layers for x in (*op.inputs[:2], *op.outputs) for s in x.quantization.scale} <= scales
    assert sqnr(conversion, proto) > 26
    assert_bit_exact(conversion, samples(proto, 2))


@pytest.mark.parametrize("mode", [None, *MODES])
def test_a_dynamically_quantized_model(mode, tmp_path):
    quantization.quantize_dynamic(saved(proto := two_layers(1), tmp_path), tmp_path / "given.onnx")
    assert sqnr(quantized(onnx.load(tmp_path / "given.onnx"), mode), proto) > (14 if mode == "int4" else 26)


def test_pictures_are_also_judged_upside_down_at_low_contrast():
    pictures = [[noise(1, 3, 32, 32, seed=i) + 2] for i in range(3)]
    *same, (copy,) = with_altered_copies(pictures)
    assert same == pictures
    mean = pictures[2][0].mean((2, 3), keepdims=True)
    np.testing.assert_allclose(2 * (copy[:, :, ::-1] - mean), pictures[2][0] - mean, atol=1e-5)
    assert len(with_altered_copies([[noise(1, 3, 8, 8)]] * 3)) == 3


@pytest.mark.parametrize("mode", INTEGER_MODES)
@pytest.mark.parametrize(("op", "low", "high"), [("Acosh", 1, 6), ("Asinh", -3, 3), ("Atanh", -0.9, 0.9)])
def test_curves_that_pass_through_roots_and_series(op, low, high, mode):
    proto, random = model(f"(float[8, 32] x) => (float[8, 32] y) {{ y = {op}(x) }}"), np.random.default_rng(0)
    data = [{"x": x} for x in random.uniform(low, high, (16, 8, 32)).astype(np.float32)]
    assert sqnr(quantized(proto, mode, data=data[:12], min_sqnr=None), proto, data[12:]) > 28


def test_a_root_does_not_fail_the_invoke_on_an_unseen_negative_value():
    proto = model("(float[8, 32] x) => (float[8, 32] y) { y = Sqrt(x) }")
    conversion = quantized(proto, "int16x8", data=[{"x": abs(one["x"])} for one in samples(proto)])
    assert not results(conversion, [{"x": np.full((8, 32), -0.01, np.float32)}], "reference")[0].any()


def test_a_comparison_counts_beside_a_ranking():
    text = """(float[8, 32] x) => (float[8, 32] y, int64[8, 1] label) {
        a = MatMul(x, w)
        c = Less(a, zero)
        y = Where(c, large, x)
        label = ArgMax <axis = 1> (a)
    }"""
    conversion = quantized(proto := model(text, w=weights(32, 32), zero=0 * ONE, large=5 * ONE), min_sqnr=None)
    unseen = samples(proto, 8, seed=1)
    measured = decibels(results(conversion, unseen)[0], answers(proto, unseen)[0])
    assert conversion.sqnr["y"] < measured + 4


def test_close_calls_that_go_the_other_way_are_counted():
    proto = model("(float[64, 200] x) => (float[64, 200] y) { a = Tanh(x) y = Hardmax(a) }")
    conversion, data = quantized(proto), samples(proto)
    assert (
        conversion.decisions["y"].share
        == np.mean(results(conversion, data, "reference")[0] == answers(proto, data)[0])
        < 1
    )


@pytest.mark.parametrize("activation", ["g = Sigmoid(a) b = Mul(a, g)", "b = HardSwish(a)"])
def test_uneven_channels_are_evened_out_around_a_gate(activation):
    text = f"""(float[1, 8, 8, 8] x) => (float[1, 16, 6, 6] y) {{
        a = Conv(x, w)
        {activation}
        y = Conv <group = 16> (b, v)
    }}"""
    sizes = np.geomspace(1, 40, 16, dtype=np.float32).reshape(-1, 1, 1, 1)
    proto = model(text, w=weights(16, 8, 1, 1) * sizes, v=weights(16, 1, 3, 3) / sizes)
    conversion = quantized(proto, data=samples(proto, 48), min_sqnr=None)
    assert "HARD_SWISH" not in conversion.ops  # XNNPACK would not take it
    assert not float_ops(conversion)
    assert sqnr(conversion, proto) > 26
    assert_bit_exact(conversion, samples(proto, 2))

    # An Ethos-U would read a product's factors from flash again for every pixel.
    conversion = quantized(proto, data=samples(proto, 48), min_sqnr=None, target="ethos-u55")
    factors = [x for op in graph_of(conversion).ops if op.kind == "MUL" for x in op.inputs if x.is_constant]
    assert all(x.count == 1 for x in factors)
    assert "HARD_SWISH" in conversion.ops or sqnr(conversion, proto) > 26  # as one op, it passes no factor on


@pytest.mark.parametrize(("kind", "node"), [("int64", "Div(i, j)"), ("int32", "ReduceL2(i)")])
def test_arithmetic_on_integers_stays_exact_where_it_goes_through_floats(kind, node):
    text = f"(float[4, 8] x, {kind}[8] i, {kind}[8] j) => (float[] y, {kind}[] q) {{ y = MatMul(x, w) q = {node} }}"
    proto, random = model(text, w=(8, 8)), np.random.default_rng(0)
    data = [
        {"x": noise(4, 8, seed=n), "i": random.integers(0, 999, 8, kind), "j": random.integers(1, 6, 8, kind)}
        for n in range(8)
    ]
    got = run_litert(quantized(proto, data=data).content, list(data[0].values()))[1]
    np.testing.assert_array_equal(got, source_of(proto).run(None, data[0])[1])


def test_a_layer_too_deep_to_fit_whole_is_fitted_in_parts():
    proto = model("(float[64, 1301] x) => (float[64, 16] y) { y = Gemm <transB = 1> (x, w) }", w=weights(16, 1301))
    fitting, unseen = (
        [{"x": one["x"][:, :40] @ noise(40, 1301, seed=9)} for one in samples(proto, 16, seed)] for seed in (0, 1)
    )
    assert sqnr(quantized(proto, "int16x8", data=fitting), proto, unseen) > 52  # nearest rounding keeps 42


def test_of_two_equal_harms_the_cheaper_one_is_widened():
    def branch(name):
        return f"[lift_{name}] a{name} = Add({name}, k) b{name} = Abs(a{name}) c{name} = Sub(b{name}, k)"

    text = f"""(float[64, 256] big, float[64, 16] small) => (float[64, 256] y) {{
        {branch("big")} {branch("small")}
        spread = Tile(csmall, repeats)
        y = Add(cbig, spread)
    }}"""
    proto = model(text, k=np.float32(300), repeats=[1, 16])
    plain = quantized(proto, min_sqnr=None).sqnr["y"]
    widened = " ".join(quantized(proto, min_sqnr=plain + 1.5).widened)
    assert "lift_small" in widened
    assert "lift_big" not in widened


def test_equalisation_passes_by_integer_products_and_open_sizes():
    text = """(float[n, 32] x, int32[n, 32] i, int32[n, 1] j) => (float[n, 32] y, int32[n, 32] k) {
        a = MatMul(x, first)
        g = Sigmoid(a)
        b = Mul(a, g)
        y = MatMul(b, second)
        k = Mul(i, j)
    }"""
    sizes = np.geomspace(1, 100, 32, dtype=np.float32)
    proto = model(text, first=weights(32, 32) * sizes, second=weights(32, 32, seed=1) / sizes[:, None])
    data = [one | {name: one[name].astype(np.int32) for name in "ij"} for one in samples(proto, 64)]
    conversion = quantized(proto, data=data, min_sqnr=None)
    assert conversion.ops["MUL"] == 3  # the gate's own, the integers', and the one that restores the gate's input
    assert decibels(results(conversion, data[:8])[0], answers(proto, data[:8])[0]) > 22


def test_a_softplus_beside_a_sigmoid_of_the_same_tensor():
    proto = model("(float[4, 16] x) => (float[4, 16] y) { a = Softplus(x) b = Sigmoid(x) y = Add(a, b) }")
    assert sqnr(quantized(proto), proto, samples(proto, seed=1)) > 25
