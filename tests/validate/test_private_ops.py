"""A private op does not keep the rest of its model from being validated."""

import numpy as np
import pytest
from support.models import model, noise, pack

from convkit import ValidationError, convert

RULE = "converters:\n  - {op: acme.Gate, inputs: [X, sizes], emit: '%s'}\n"
STANDARD = RULE % "onnx.Reshape(X * onnx.Sigmoid(X[:1]), flat(sizes))"
WRONG_TANH = "  - {op: Tanh, emit: LOGISTIC(input)}\n"
HALVES = np.full(6, 0.5, np.float16)
GATES = {
    "plain": "b = acme.Gate(a, sizes) y = Tanh(b) }",
    "in a branch": """s = ReduceSum<keepdims = 0>(a) on = Greater(s, zero) y = Tanh(b) b = If(on) <
        then_branch = t () => (float[6] c) { c = acme.Gate(a, sizes) },
        else_branch = e () => (float[6] d) { d = Reshape(a, sizes) }> }""",
    "in a function": """b = acme.Outer(a, sizes) y = Tanh(b) }
        <domain: "acme", opset_import: ["acme": 1]> Outer (p, q) => (r) { r = acme.Gate(p, q) }""",
}


def gated(place="plain"):
    return model("(float[2, 3] x) => (y) { a = Sin(x) " + GATES[place], sizes=[6], zero=np.float32(-9))


@pytest.mark.parametrize("place", GATES)
def test_the_rest_is_validated(place, tmp_path):
    conversion = convert(gated(place), rules=[pack(tmp_path, STANDARD)])
    assert conversion.validation.samples and any("no reference runtime" in x for x in conversion.validation.notes)
    with pytest.raises(ValidationError, match=r"(?s)first node that diverges is Tanh.*mine.yaml:4"):
        convert(gated(place), rules=[pack(tmp_path, STANDARD + WRONG_TANH)])


def test_a_rule_that_emits_builtins_needs_expected_results(tmp_path):
    with pytest.raises(ValidationError, match=r"(?s)mine.yaml:3\) emits LOGISTIC.*standard ops.*--data"):
        convert(gated(), rules=[pack(tmp_path, RULE % "RESHAPE(LOGISTIC(X), sizes)")])


def test_expected_results_overrule_the_rule(tmp_path):
    with pytest.raises(ValidationError, match=r"(?s)`y` is wrong.*but for private ops.*mine.yaml:3"):
        convert(gated(), rules=[pack(tmp_path, STANDARD)], data={"x": noise(2, 3), "y": noise(6)})


def test_a_private_op_gives_the_floats_of_its_model(tmp_path):
    proto = model("(float16[2, 3] x) => (float16[6] y) { b = acme.Gate(x, sizes) y = Add(b, c) }", sizes=[6], c=HALVES)
    assert convert(proto, rules=[pack(tmp_path, STANDARD)]).validation.samples
