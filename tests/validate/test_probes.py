"""Made-up samples reach the values at which a rule breaks, and a faulty rewrite is left out."""

import numpy as np
import pytest
from support.litert import assert_litert_agrees
from support.models import model, noise, pack

from convkit import convert
from convkit.errors import ValidationError

f32 = np.float32
FAULTS = {  # each is right on standard normal noise
    "saturating values": ("y = Softplus(x)", "{op: Softplus, emit: 'LOG(1 + EXP(MINIMUM(X, 20)))'}"),
    "a threshold": ("y = GreaterOrEqual(x, edge)", "{op: GreaterOrEqual, emit: A > B}"),
    "pixels": ("y = Relu(x)", "{op: Relu, emit: 'MINIMUM(RELU(X), 200)'}"),
    "around a mean": ("d = Sub(x, means) y = Abs(d)", "{op: Abs, emit: -X}"),
    "around a mean, by channel": (
        "t = Transpose(x) s = Div(t, edge) d = Sub(s, rows) y = Abs(d)",
        "{op: Abs, emit: -X}",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_samples_reach_a_fault(tmp_path, name):
    nodes, converter = FAULTS[name]
    means = f32(np.arange(1, 65) * 1e3)
    proto = model(f"(float[64, 64] x) => (y) {{ {nodes} }}", edge=f32(0.7), means=means, rows=means[:, None])
    rules = pack(tmp_path, f"converters: [{converter}]")
    assert convert(proto, rules=rules, data={"x": noise(64, 64)}).validation.samples == 1
    with pytest.raises(ValidationError, match=r"mine\.yaml"):
        convert(proto, rules=rules)
    convert(proto)


def test_samples_tell_axes_of_one_name_apart(tmp_path):
    rules = pack(tmp_path, "converters: [{op: Size, emit: 'tensor(shape(data)[0] * shape(data)[0], \"i64\")'}]")
    with pytest.raises(ValidationError, match="Size"):
        convert(model("(float[side, side] x) => (y) { y = Size(x) }"), rules=rules)


def test_a_faulty_rewrite_is_left_out_where_it_goes_wrong(tmp_path):
    rules = pack(tmp_path, "rewrites: [{name: never-negative, match: ABS(x), emit: RELU(x)}]")
    proto = model("(float[3, 4] x) => (y, z) { s = Sigmoid(x) y = Abs(s) t = Tanh(x) a = Abs(t) z = Neg(a) }")
    conversion = convert(proto, rules=rules)
    (note,) = conversion.notes
    assert note.startswith("Abs `a` is converted without the rewrite `never-negative`")
    assert conversion.ops["ABS"] == 1
    assert_litert_agrees(conversion.content, proto, {"x": noise(3, 4)})
    data = [{"x": noise(3, 4, seed=i)} for i in range(8)]
    assert convert(proto, rules=rules, quantize="int8", data=data).ops["ABS"] == 1
