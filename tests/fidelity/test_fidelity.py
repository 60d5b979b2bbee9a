"""The figures of a quantized file, held to what fresh samples keep in LiteRT."""

import re

import numpy as np
import pytest
from PIL import Image
from support.models import model, noise, pack, saved
from support.quantized import (
    RULES,
    answers,
    classifier,
    graph_of,
    quantized,
    results,
    samples,
    sqnr,
    weights,
    worst_column,
)
from support.random_predictors import MODES, figure_verdict

from convkit import ValidationError, convert
from convkit.cli import main
from convkit.fidelity import Decisions, Signal
from convkit.verify import verify

ONE = np.float32(1)
MLP = "a = MatMul(q, w1) b = Relu(a) e = MatMul(b, w2)"
MEANS = np.float32([50000, 40, 0.5, 1e-3, 1013, 2, 0, 5])
SPREADS = np.float32([20000, 12, 0.2, 1e-3, 8, 1, 1, 2])


def mlp(front="q = Identity(x)", head="y = Identity(e)", outputs=8, kind="float[1, k]", **constants):
    layers = {"w1": weights(64, 8).T.copy(), "w2": weights(outputs, 64, seed=1).T.copy()}
    return model(f"(float[1, 8] x) => ({kind} y) {{ {front} {MLP} {head} }}", **layers | constants)


def rows(count, seed=0, spreads=ONE, means=0):
    return [{"x": x} for x in noise(count, 1, 8, seed=seed) * spreads + np.float32(means)]


def figure(got, want, **options):
    signal = Signal(**options)
    for one in want:
        signal.add(one)
    return signal.parts(list(map(signal.error, got, want)))


def test_an_offset_is_no_signal_and_a_large_column_hides_no_small_one():
    plain, errors = noise(64, 16, 3), noise(64, 16, 3, seed=1) * np.float32([1, 1, 10]) / 100
    units, offsets = np.array([5e4, 1, 0.1]), np.array([3e5, 3, 50])
    assert figure(plain + errors, plain) == [pytest.approx(19, abs=1.5)]
    assert figure((plain + errors) * units + offsets, plain * units + offsets) == pytest.approx(
        figure(plain + errors, plain)
    )


def test_a_class_that_never_fires_is_no_column_of_its_own():
    want = 1 / (1 + np.exp(np.float32([0, 0, 12]) - noise(64, 1, 3)))
    got = np.rint(want * 256) / 256
    assert figure(got, want, has_probabilities=True)[0] > 35 > 1 > figure(got, want)[0]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("is_folded", [False, True])
def test_features_in_different_units_convert_well(mode, is_folded):
    folded = weights(64, 8).T / SPREADS[:, None]
    front = "p = MatMul(x, w0) q = Sub(p, c)" if is_folded else "p = Sub(x, m) q = Div(p, s)"
    constants = {"w0": folded, "c": MEANS @ folded, "w1": weights(64, 64)} if is_folded else {"m": MEANS, "s": SPREADS}
    conversion = quantized(proto := mlp(front, **constants), mode, data=rows(48, 0, SPREADS, MEANS))
    kept = worst_column(conversion, proto, rows(100, 1, SPREADS, MEANS))
    assert kept > (12 if mode == "int4" else 22)
    assert conversion.sqnr["y"] < kept + 2


def test_a_scaler_stays_out_of_the_weights_without_samples_too():
    proto = mlp("p = Sub(x, m) q = Div(p, s)", m=MEANS, s=SPREADS)
    assert worst_column(quantized(proto, "dynamic", data=None), proto, rows(100, 1, SPREADS, MEANS)) > 30


@pytest.mark.parametrize("head", ["f = Mul(e, s) y = Add(f, m)", "t = Tanh(e) f = Mul(t, s) y = Add(f, m)"])
def test_targets_in_different_units_convert_well(head):
    conversion = quantized(proto := mlp(head=head, m=MEANS, s=SPREADS), data=rows(48))
    assert conversion.sqnr["y"] - 2 < worst_column(conversion, proto, rows(100, 1)) > 22
    assert all(op.inputs[0].dtype == "i8" for op in graph_of(conversion).ops if op.kind == "FULLY_CONNECTED")


@pytest.mark.parametrize(("target", "absent"), [("tflite", "leave out"), ("ethos-u55", "--quantize")])
def test_units_that_an_integer_output_cannot_hold_are_refused_with_advice_that_the_target_can_take(target, absent):
    proto = mlp(head="f = Mul(e, s) y = Add(f, m)", m=MEANS, s=SPREADS)
    with pytest.raises(ValidationError, match="--io-type float") as refusal:
        quantized(proto, data=rows(16), io_type="int8", target=target)
    assert absent not in str(refusal.value)


@pytest.mark.parametrize(
    ("target", "table", "kind"),
    [("micro", np.arange(3, dtype=np.int32), "int32"), ("tflite", np.float32([0.1, 7, 1e4]), "float")],
)
def test_a_table_of_labels_stays_exact(target, table, kind):
    proto = mlp(head="i = ArgMax <axis = 1> (e) y = Gather(t, i)", outputs=3, kind=f"{kind}[1, 1]", t=table)
    conversion, unseen = quantized(proto, data=rows(48), target=target), rows(100, 1)
    assert np.mean(results(conversion, unseen)[0] == answers(proto, unseen)[0]) > 0.9
    assert re.fullmatch(r"4\d of 48 labels agree \([\d.]+%\)", str(conversion.decisions["y"]))


def test_the_summary_says_when_samples_cannot_tell():
    def told(scores):
        (decisions := Decisions("top-1 classes")).add_classes(scores, scores, -1)
        return str(decisions)

    assert told(9 * noise(40, 5)) == "40 of 40 top-1 classes agree (100%)"
    assert "too few" in told(9 * noise(8, 5))
    assert "too unsure" in told(noise(40, 50))
    assert "always gives the same" in told(noise(40, 2) + np.float32([0, 50]))


def test_kept_boxes_are_matched_in_any_order():
    boxes, decisions = 100 * noise(10, 4), Decisions("kept rows")
    decisions.add_rows(boxes[::-1][:8] + 0.5, boxes)
    assert (decisions.agreed, decisions.total) == (8, 10)
    text = """(float[1, 40, 4] boxes, float[40, 16] x) => (float[k, 4] y) {
        a = MatMul(x, w)
        scores = Reshape(a, flat)
        kept = NonMaxSuppression(boxes, scores, most, half)
        places = Gather <axis = 1> (kept, two)
        all = Squeeze(boxes)
        y = Gather(all, places)
    }"""
    proto = model(text, w=weights(16, 1), flat=[1, 1, 40], most=[8], half=np.float32([0.5]), two=np.int64(2))
    assert 0.8 < quantized(proto).decisions["y"].share <= 1


BRANCHES = """(float[1, 64] x, bool[1] c) => (float[1, 64] y) {
    y = If <then_branch = one () => (a) { a = MatMul(x, v) }, else_branch = two () => (b) { b = MatMul(x, w) }> (c)
}"""
LOOP = """(float[4, 64] x, int64 turns) => (float[4, 64] y) {
    y = Loop(turns, , x) <body = step (int64 i, bool go, float[4, 64] total) => (bool on, float[4, 64] more) {
        on = Identity(go)
        a = MatMul(x, v)
        b = Tanh(a)
        c = MatMul(b, w)
        more = Add(total, c)
    }>
}"""


def layers_of(conversion):
    return [op for op in graph_of(conversion).all_ops() if op.kind == "FULLY_CONNECTED"]


@pytest.mark.parametrize("mode", MODES)
def test_both_branches_are_quantized_and_measured(mode):
    proto = model(BRANCHES, v=weights(64, 64), w=weights(64, 64, seed=1))
    data = [{"x": noise(1, 64, seed=i), "c": np.array([i % 2 == 0])} for i in range(40)]
    conversion = quantized(proto, mode, data=data[:24])
    assert conversion.size < (0.6 if mode == "float16" else 0.45) * 2 * 4 * 64 * 64
    assert 12 < conversion.sqnr["y"] < sqnr(conversion, proto, data[24:]) + 2
    assert len(conversion.layer_sqnr) == 2
    assert [op.inputs[0].dtype for op in layers_of(conversion)] == [
        {"int8": "i8", "int16x8": "i16"}.get(mode, "f32")
    ] * 2


def test_a_layer_in_a_branch_is_widened():
    conversion = quantized(
        model(BRANCHES, v=weights(64, 64), w=weights(64, 64, seed=1)), "int4", data=None, min_sqnr=30
    )
    assert len(conversion.widened) == 2


@pytest.mark.parametrize("mode", ["int4", "int8"])
def test_a_branch_that_no_sample_takes_gets_safe_weights_and_a_note(mode):
    proto = model(BRANCHES, v=weights(64, 64), w=weights(64, 64, seed=1))
    conversion = quantized(proto, mode, data=[{"x": noise(1, 64, seed=i), "c": np.array([True])} for i in range(12)])
    assert any("no sample ran" in note for note in conversion.notes)
    assert conversion.size < 0.45 * 2 * 4 * 64 * 64
    assert sqnr(conversion, proto, [{"x": 50 * noise(1, 64), "c": np.array([False])}]) > 38


@pytest.mark.parametrize("mode", ["dynamic", "int8", "int16x8"])
def test_a_loop_is_quantized_and_its_total_may_outgrow_the_samples(mode):
    proto = model(LOOP, v=weights(64, 64), w=weights(64, 64, seed=1))
    conversion = quantized(proto, mode, data=[{"x": noise(4, 64, seed=i), "turns": np.int64(3)} for i in range(12)])
    assert all(op.inputs[1].dtype == "i8" for op in layers_of(conversion))
    assert (
        20 < conversion.sqnr["y"] < sqnr(conversion, proto, [{"x": noise(4, 64, seed=99), "turns": np.array(100)}]) + 2
    )


@pytest.mark.parametrize("mode", ["float16", "int8"])
def test_random_ops_get_the_same_draws_on_both_sides_and_each_its_own(mode, tmp_path):
    head = "n = RandomNormalLike(e) m = RandomNormalLike(e) d = Sub(n, m) y = Add(e, d)"
    conversion = convert(proto := mlp(head=head), tmp_path / "a.tflite", quantize=mode, data=rows(32))
    assert conversion.sqnr["y"] > 20
    assert verify(proto, conversion.path, data=rows(32)).sqnr == conversion.sqnr
    conversion.content = conversion.path.read_bytes()
    assert np.ptp(results(conversion, rows(1) * 8)[0], 0).max() > 0.5


@pytest.mark.parametrize(
    ("mode", "options"),
    [*((mode, {}) for mode in MODES), ("int8", {"io_type": "uint8", "io_layout": "nhwc"}), ("int4", {"min_sqnr": 22})],
)
def test_run_and_verify_give_the_same_figures(mode, options, tmp_path):
    data = samples(proto := classifier(4))
    conversion = convert(proto, tmp_path / "a.tflite", rules=RULES, quantize=mode, data=data, **options)
    result = verify(proto, conversion.path, rules=RULES, data=data)
    assert (result.problems, result.sqnr, result.decisions) == ([], conversion.sqnr, conversion.decisions)
    assert result.outputs["y"].sqnr == conversion.sqnr["y"]


@pytest.mark.parametrize("runtime", ["numpy", "litert"])
def test_verify_holds_weights_in_a_branch_to_an_sqnr_on_made_up_inputs(runtime, tmp_path):
    proto = model(BRANCHES, v=weights(64, 64), w=weights(64, 64, seed=1))
    conversion = convert(proto, tmp_path / "a.tflite", rules=RULES, quantize="int4")
    result = verify(proto, conversion.path, rules=RULES, runtime=runtime)
    assert (result.problems, result.sqnr) == ([], pytest.approx(conversion.sqnr, abs=0.5))


def test_verify_joins_the_parts_of_a_split_output(tmp_path):
    head = "p = Sigmoid(e) boxes = Mul(e, large) y = Concat <axis = 1> (boxes, p)"
    proto = mlp(head=head, large=300 * ONE)
    conversion = convert(proto, tmp_path / "a.tflite", rules=RULES, quantize="int8", io_type="int8", data=rows(32))
    assert [port.name for port in conversion.outputs] == ["y:0", "y:1"]
    assert verify(proto, conversion.path, rules=RULES, data=rows(32)).sqnr == conversion.sqnr


def test_verify_takes_pictures_as_run_does(tmp_path, capsys):
    (tmp_path / "photos").mkdir()
    for i, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (12, 8, 8, 3), np.uint8)):
        Image.fromarray(pixels).save(tmp_path / "photos" / f"{i}.png")
    source, flags = (
        str(saved(classifier(), tmp_path)),
        ["--data", str(tmp_path / "photos"), "--mean", "0.5", "--std", "0.25"],
    )
    assert main(["run", source, "-o", str(tmp_path / "a.tflite"), "--quantize", "dynamic", *flags]) == 0
    assert main(["verify", source, str(tmp_path / "a.tflite"), *flags]) == 0
    first, second, *_ = np.reshape(re.findall(r"(?:SQNR|agree)  +(.*)", capsys.readouterr().out), (2, 2)).tolist()
    assert first == second


def test_a_layer_is_blamed_neither_for_the_next_clip_nor_for_the_layers_before():
    text = """(float[1, 3, 16, 16] x) => (float[1, 8, 12, 12] y) {
        [first] a = Conv(x, k) b = Clip(a, low, high) [lift] c = Add(b, offset) d = Abs(c) e = Sub(d, offset)
        [last] y = Conv(e, j)
    }"""
    proto = model(text, k=9 * weights(8, 3, 3, 3), j=weights(8, 8, 3, 3), low=0 * ONE, high=6 * ONE, offset=900 * ONE)
    conversion = quantized(proto, target="timvx", min_sqnr=None)
    assert conversion.sqnr["y"] < 15
    assert min(x for name, x in conversion.layer_sqnr.items() if "first" in name) > 25


def test_ranges_leave_room_for_what_the_samples_did_not_show():
    proto = model("(float[1, 8] x) => (float[1, 8] y) { a = MatMul(x, w) y = Mul(a, x) }", w=weights(8, 8))
    conversion = quantized(proto, "int16x8", data=rows(16))
    assert sqnr(conversion, proto, rows(300, 1)) > 40


def test_a_custom_op_with_a_meaning_is_quantized_around(tmp_path):
    rules = """
        ops:
          AcmeLeak: {custom: true, traits: [unary], options: {slope: 0.5}, means: "MAXIMUM(x, x * slope)"}
        converters: [{op: LeakyRelu, emit: "AcmeLeak(X, slope=alpha)"}]
    """
    for mode in ("dynamic", "int8"):
        conversion = convert(
            mlp(head="y = LeakyRelu <alpha = 0.5> (e)"), rules=pack(tmp_path, rules), quantize=mode, data=rows(32)
        )
        assert conversion.ops["AcmeLeak"] == 1
        assert conversion.sqnr["y"] > 15


def test_the_culprit_is_found_among_more_tensors_than_are_tried_one_by_one():
    def step(i):
        lift = f"[lift] a = Add(t{i}, k) b = Abs(a) t{i + 1} = Sub(b, k)"
        return lift if i == 70 else f"u{i} = Tanh(t{i}) v{i} = Mul(u{i}, small) t{i + 1} = Add(t{i}, v{i})"

    text = f"(float[4, 16] t0) => (float[4, 16] t80) {{ {' '.join(map(step, range(80)))} }}"
    proto = model(text, k=900 * ONE, small=0.05 * ONE)
    conversion = quantized(proto, data=samples(proto, 32), min_sqnr=10)
    assert "Add `lift`" in conversion.widened
    assert len(conversion.widened) < 16


@pytest.mark.parametrize("seed", range(15))
def test_a_random_model_keeps_what_is_printed(seed):
    assert figure_verdict(seed, MODES[seed % len(MODES)], RULES)[0] == "right"


@pytest.mark.parametrize("seed", [20, 27, 34, 48])
def test_a_random_model_with_a_gate_keeps_what_is_printed(seed):
    assert figure_verdict(seed, MODES[seed % len(MODES)], RULES)[0] == "right"


@pytest.mark.parametrize("size", [8, 400], ids=["many samples", "few samples"])
def test_made_up_pictures_do_not_count_an_offset_as_signal(size):
    text = f"""(float[1, 3, {size}, {size}] x) => (float[1, 2] y) {{
        p = Add(x, x) q = Add(p, x) a = Conv <strides = [{size // 8}, {size // 8}]> (q, k)
        b = Relu(a) c = Flatten(b) y = Gemm <transB = 1> (c, w, m)
    }}"""
    plain, shifted = (
        quantized(model(text, k=weights(8, 3, 1, 1), w=weights(2, 512), m=np.float32([m, 0])), "int4", data=None)
        for m in (0, 1000)
    )
    assert shifted.sqnr["y"] == pytest.approx(plain.sqnr["y"], abs=1)
    assert any("random inputs" in note and "--data" in note for note in shifted.notes)


@pytest.mark.parametrize("first", ["q = Gemm(x, w0, c)", "p = MatMul(x, w0) q = Add(p, c)"])
def test_made_up_inputs_follow_a_scaler_that_is_folded_into_the_first_layer(first):
    folded, means = weights(64, 8).T / SPREADS[:, None], 50 * MEANS
    proto = mlp(first, w0=folded, c=-means @ folded, w1=weights(64, 64))
    conversion = quantized(proto, "float16", data=None, min_sqnr=None)
    assert -10 < conversion.sqnr["y"] < worst_column(conversion, proto, rows(100, 1, SPREADS, means)) + 2
    with pytest.raises(ValidationError, match="pass real ones with --data"):
        quantized(proto, "dynamic", data=None)


@pytest.mark.parametrize(
    "choice",
    [
        "g = MatMul(x, v) c = Greater(g, zero) f = Neg(e) y = Where(c, e, f)",
        "g = MatMul(b, u) i = ArgMax <axis = 1, keepdims = 0> (g) f = Gather(t, i) y = Add(e, f)",
    ],
)
def test_the_figure_allows_for_decisions_that_flip_on_fresh_inputs(choice):
    proto = mlp(head=choice, v=weights(8, 1), u=weights(2, 64, seed=4).T.copy(), t=3 * noise(2, 8), zero=0 * ONE)
    conversion = quantized(proto, data=rows(48, 3), min_sqnr=None)
    kept = worst_column(conversion, proto, rows(3000, 1))
    assert kept - 6 < conversion.sqnr["y"] < kept + 3


def test_doubles_that_vary_less_than_float32_resolves_are_scored():
    want = np.float64([48.1, 11.5]) + 1e-5 * noise(64, 1, 2)
    assert figure(want.astype(np.float32), want)[0] < 9


def test_one_outlier_does_not_flatter_the_signal():
    want, errors = noise(64, 1, 1), noise(64, 1, 1, seed=1) / 10
    want[0] = 40
    assert figure(want + errors, want)[0] < 21


def test_few_samples_get_a_note_that_says_how_many_to_pass():
    assert any("is unknown" in x and "at least 8" in x for x in quantized(mlp(), "dynamic", data=rows(3)).notes)
    assert not quantized(mlp(), "dynamic", data=rows(8)).notes


def test_regression_targets_and_ranked_values_are_no_classes():
    ranked = mlp(head="y, i = TopK(e, k)", outputs=20, k=[12])
    assert not any(quantized(x, "dynamic").decisions for x in (mlp(outputs=3), ranked))
    assert quantized(mlp(outputs=10), "dynamic").decisions["y"].what == "top-1 classes"


def test_the_gpu_is_measured_in_float16_under_the_same_floor():
    proto = mlp(head="f = Mul(e, e) y = Log(f)")
    assert 20 < convert(proto, rules=RULES, target="gpu", data=rows(16)).sqnr["y"] < 70
    with pytest.raises(ValidationError, match=r"float16, `y` has an SQNR.*\n.*--min-sqnr off"):
        convert(proto, rules=RULES, target="gpu", data=rows(16, spreads=1000 * ONE))
    assert convert(proto, rules=RULES, target="gpu", data=rows(16, spreads=1000 * ONE), min_sqnr=None).sqnr["y"] < 0


def test_speech_is_scored_with_the_float_models_durations():
    text = """(float[12, 32] x) => (float[1, n] y) {
        a = MatMul(x, w)
        sizes = Abs(a)
        durations = Ceil(sizes)
        total = ReduceSum <keepdims = 0> (durations)
        length = Cast <to = 7> (total)
        steps = Range(zero, length, one)
        flat = Reshape(a, row)
        doubled = Concat <axis = 1> (flat, flat)
        y = Gather <axis = 1> (doubled, steps)
    }"""
    proto = model(text, w=weights(32, 32) / 2, zero=np.int64(0), one=np.int64(1), row=[1, -1])
    conversion = quantized(proto, "int4")
    assert 15 < conversion.sqnr["y (given the same choices)"] < 25
    assert str(conversion.decisions["y"]).startswith("12 of 12 lengths agree")
