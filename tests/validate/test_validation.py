"""Validation must neither miss a fault nor cry wolf, and must name the rule at fault."""

import numpy as np
import pytest
from support.models import converted, model, noise, pack, saved

from convkit import ValidationError, convert
from convkit.cli import main

OFF = "converters:\n  - op: Tanh\n    emit: TANH(input) * 1.05\n"
CHAIN = "(float[2, 8] x) => (y) { a = Sigmoid(x) [culprit] b = Tanh(a) c = Mul(b, w) y = Relu(c) }"


def failure(proto, **options):
    with pytest.raises(ValidationError) as error:
        convert(proto, **options)
    return str(error.value)


def test_a_wrong_rule_exits_1_and_writes_nothing(tmp_path, capsys):
    source, rules = saved(model(CHAIN, w=(8,)), tmp_path), pack(tmp_path, OFF)
    assert main(["run", str(rules), str(source)]) == 1
    assert sorted(file.name for file in tmp_path.iterdir()) == ["model.onnx", "pack"]
    message = capsys.readouterr().err
    assert "Tanh `culprit`" in message
    assert "mine.yaml:3" in message
    (tmp_path / "model.tflite").write_text("older")
    assert main(["run", str(rules), str(source)]) == 1
    assert (tmp_path / "model.tflite").read_text() == "older"


BODY = "a = Sigmoid(x) [culprit] b = Tanh(a) z = Neg(b)"


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(CHAIN, id="fused"),
        pytest.param("(float[8] x) => (y) { [culprit] b = Tanh(w) c = Neg(b) y = Mul(x, c) }", id="folded"),
        pytest.param(
            "(float[99, 8] x) => (y) { [culprit] b = Tanh(x) c = Add(b, w) y = ArgMax<axis=1>(c) }", id="label"
        ),
        pytest.param(
            f"(float[8] x, bool c) => (y) {{ y = If<then_branch = t () => (float[8] n) {{ n = Neg(x) }},"
            f" else_branch = e () => (float[8] z) {{ {BODY} }}>(c) }}",
            id="branch",
        ),
        pytest.param(
            "(float[8] v) => (y) { n = Constant<value = int64 {3}>() go = Constant<value = bool {1}>()"
            " y = Loop<body = b (int64 i, bool c, float[8] x) => (bool d, float[8] z)"
            f" {{ d = Identity(c) {BODY} }}>(n, go, v) }}",
            id="loop",
        ),
        pytest.param(
            '(float[8] v) => (y) { y = acme.F(v) } <domain: "acme", opset_import: ["": 20]>'
            f" F (x) => (z) {{ {BODY} }}",
            id="function",
        ),
    ],
)
def test_the_first_diverging_node_and_its_rule_are_named(tmp_path, text):
    message = failure(model(text, w=(8,)), rules=pack(tmp_path, OFF))
    assert "Tanh `culprit" in message  # inlining a function adds a suffix
    assert f"by the rule at {tmp_path / 'pack' / 'mine.yaml'}:3" in message


def test_a_rule_reached_through_another_is_named(tmp_path):
    rules = pack(tmp_path, f"{OFF}  - op: Mish\n    emit: X * onnx.Tanh(onnx.Softplus(X))")
    message = failure(model("(float[8] x) => (y) { y = Mish(x) }"), rules=rules)
    assert all(part in message for part in ("Mish `y`", "mine.yaml:3", "mine.yaml:5"))


def test_a_wrong_rewrite_is_named(tmp_path):
    rules = pack(tmp_path, "rewrites:\n  - {name: off, match: TANH(LOGISTIC(x)), emit: TANH(1 / (1 + EXP(-x))) * 1.05}")
    (note,) = converted(model(CHAIN, w=(8,)), rules=rules).notes
    assert "without the rewrite `off`" in note
    assert "mine.yaml:3" in note


def test_a_wrong_rewrite_that_the_runtime_needs_is_named(tmp_path):
    rules = pack(tmp_path, "rewrites:\n  - {name: off, stage: legalize, match: ABS(x), emit: NEG(x)}")
    message = failure(model("(int64[8] x) => (y) { y = Abs(x) }"), rules=rules)
    assert "every converter is right" in message
    assert "mine.yaml:3" in message


def test_small_scores_count_beside_large_boxes(tmp_path):
    proto = model(
        "(float[1, 4, 50] a, float[1, 2, 50] b) => (y)"
        "{ boxes = Mul(a, k) t = Tanh(b) scores = Mul(t, s) y = Concat<axis=1>(boxes, scores) }",
        k=np.float32(640),
        s=np.float32(0.01),
    )
    assert "Tanh `t`" in failure(proto, rules=pack(tmp_path, OFF))


@pytest.mark.parametrize(
    "nodes",
    [
        "s = Softplus(x) m = Mul(s, big) y = Round(m)",
        "s = Softplus(x) m = Add(s, big) v, y = TopK(m, k)",
        "r = RandomNormalLike(x) y = Add(r, x)",
    ],
)
def test_no_false_alarm_past_rounding_sorting_or_chance(nodes):
    proto = model(f"(float[40, 500] x) => (y) {{ {nodes} }}", big=np.float32(1e4), k=[300])
    assert convert(proto).validation.samples == 1


def test_open_sizes_get_two_values(tmp_path):
    proto = model("(float[n, 8] x) => (y) { y = Tanh(x) }")
    assert convert(proto).validation.samples == 2 + 3  # a tiny model gets three more
    right_for_one_row = "converters: [{op: Tanh, emit: 'TANH(input + 0 * input[:1]) * tensor(len(input), \"f32\")'}]"
    assert "mine.yaml:2" in failure(proto, rules=pack(tmp_path, right_for_one_row))


def test_a_branch_that_no_sample_takes_is_reported():
    proto = model(
        "(float[8] x, bool c) => (y) { [choice] y = If<then_branch = t () => (float[8] n) { n = Neg(x) },"
        " else_branch = e () => (float[8] z) { z = Tanh(x) }>(c) }"
    )
    assert not convert(proto).notes
    assert "choice" in convert(proto, data={"x": noise(8), "c": np.array(True)}).notes[0]
    data = [{"x": noise(8, seed=seed), "c": np.array(seed < 4)} for seed in range(8)]
    assert not convert(proto, data=data).notes
    assert "no sample took it, of the 4 that validation ran" in convert(proto, data=data, quantize="float16").notes[-1]


def test_expected_arrays_are_held_to():
    proto, x = model("(float[8] x) => (y) { y = Tanh(x) }"), noise(8)
    assert convert(proto, data={"x": x, "y": np.tanh(x)}).validation.samples == 1
    assert "does not give the expected `y`" in failure(proto, data={"x": x, "y": np.tanh(x) * 1.05})


def test_without_an_oracle_the_ways_out_are_named(tmp_path):
    rules = pack(tmp_path, "converters: [{op: acme.Act, inputs: [X], emit: TANH(X)}]")
    proto, x = model("(float[8] x) => (float[8] y) { y = acme.Act(x) }"), noise(8)
    for data in (None, {"x": x}):
        assert all(way in failure(proto, rules=rules, data=data) for way in ("--data", "--no-validate"))
    assert convert(proto, rules=rules, data={"x": x, "y": np.tanh(x)}).validation.samples == 1
    assert "`y` is wrong" in failure(proto, rules=rules, data={"x": x, "y": np.tanh(x) * 1.05})


@pytest.mark.parametrize(
    ("nodes", "k"),
    [
        ("t = Tanh(x) y = Add(t, k)", 1000),
        ("t = Tanh(x) m = Sin(t) s = Mul(m, k) y = Softmax(s)", 0.01),
        ("m = Mul(x, k) t = Tanh(m) y = Abs(t)", 1e-7),
    ],
)
def test_a_fault_is_found_where_the_output_hardly_shows_it(tmp_path, nodes, k):
    proto = model(f"(float[4, 16] x) => (y) {{ {nodes} }}", k=np.float32(k))
    assert convert(proto).validation.samples >= 1
    assert "Tanh `t`" in failure(proto, rules=pack(tmp_path, OFF))


def test_sizes_are_found_that_a_slope_fits():
    proto = model("(float[2, n] x) => (float[] y) { y = PRelu(x, slope) }", slope=(1, 3))
    assert convert(proto).validation.samples
