"""A model that needs its float64 is refused, and one in which a double is incidental converts."""

import numpy as np
import pytest
from support.litert import assert_litert_agrees, run_litert
from support.models import model, noise, pack

from convkit import convert
from convkit.errors import UnsupportedError, ValidationError
from convkit.validate import Oracle

CONSTANTS = {
    "minute": 60.0,
    "hour": 3600.0,
    "epoch": 1.7e9,
    "tiny": 1e-60,
    "huge": 2e80,
    "half": 0.5,
    "ratio": 16000 / 44100,
}
CONSTANTS |= {"w": noise(4, 3).astype(float), "zero": 0, "zeros": [0], "last": [-1]}
LENGTH = "s = Shape(x) d = Cast<to = 11>(s) m = Mul(d, {}) c = Ceil(m) e = Cast<to = 7>(c) y = Slice(x, zeros, e)"
NEEDED = {
    "minutes": "(int64[n] t) => (int64[n] y) { d = Cast<to = 11>(t) q = Div(d, minute) y = Cast<to = 7>(q) }",
    "one time of day": "(double[1] t) => (double[1] y) { y = Mod<fmod = 1>(t, minute) }",
    "since an epoch": "(double[4] t) => (float[4] y) { d = Sub(t, epoch) y = Cast<to = 1>(d) }",
    "durations": "(double[4] start, double[4] end) => (double[4] y) { y = Sub(end, start) }",
    "a phase": "(double[4] t) => (double[4] y) { q = Div(t, minute) y = Sin(q) }",
    "a deadline": "(double[9] t) => (bool[9] y) { y = Greater(t, epoch) }",
    "an epsilon that underflows": "(double[4] x) => (double[4] y) { a = Abs(x) b = Add(a, tiny) y = Log(b) }",
    "a result that overflows": "(double[4] x) => (double[4] y) { y = Mul(x, huge) }",
    "a variance from squares": """(float[2, 50] x) => (float[2, 1] y) { d = Cast<to = 11>(x) s = Mul(d, d)
        a = ReduceMean(s, last) m = ReduceMean(d, last) b = Mul(m, m) v = Sub(a, b) y = Cast<to = 1>(v) }""",
    "an expiry": "(double[4] a, double[4] b) => (bool[4] y) { d = Sub(a, b) y = Greater(d, hour) }",
    "a product of probabilities": """(float[n] x) => (float[1] y) { d = Cast<to = 11>(x) a = Abs(d) p = ReduceProd(a)
        l = Log(p) y = Cast<to = 1>(l) }""",
    "an oscillator": """(float[n] x) => (float[n] y) { d = Cast<to = 11>(x) step = Div(d, minute)
        phase = CumSum(step, zero) wave = Sin(phase) y = Cast<to = 1>(wave) }""",
    "a resampled length": f"(float[n] x) => (float[m] y) {{ {LENGTH.format('ratio')} }}",
}
INCIDENTAL = {
    "a root": "(float[4] x) => (float[4] y) { d = Cast<to = 11>(x) a = Abs(d) r = Sqrt(a) y = Cast<to = 1>(r) }",
    "a layer": "(double[2, 4] x) => (double[2, 3] y) { h = MatMul(x, w) y = Tanh(h) }",
    "a running sum": "(double[5] x) => (double[5] y) { y = CumSum(x, zero) }",
    "half a length": f"(float[n] x) => (float[m] y) {{ {LENGTH.format('half')} }}",
    "a norm": """(float[2, 50] x) => (float[2, 50] y) { d = Cast<to = 11>(x) m = ReduceMean(d, last) c = Sub(d, m)
        s = Mul(c, c) v = ReduceMean(s, last) r = Sqrt(v) q = Div(c, r) y = Cast<to = 1>(q) }""",
    "a count": "(int64[4] x) => (float[4] y) { d = Cast<to = 11>(x) h = Mul(d, half) y = Cast<to = 1>(h) }",
}


@pytest.mark.parametrize("name", NEEDED)
def test_a_model_that_needs_float64_converts_only_on_request(name):
    proto = model(NEEDED[name], **CONSTANTS)
    with pytest.raises(UnsupportedError, match=r"(?s)computes in float64.*--float32"):
        convert(proto)
    conversion = convert(proto, float32=True)
    assert conversion.validation.samples
    assert [x.dtype for x in conversion.inputs] == [x.dtype for x in convert(proto, validate=False).inputs]


@pytest.mark.parametrize("name", INCIDENTAL)
def test_an_incidental_double_converts(name):
    proto = model(INCIDENTAL[name], **CONSTANTS)
    conversion = convert(proto)
    ((_, dtype, shape, *_),) = conversion.inputs
    x = 3 * noise(*(size if type(size) is int else 7 for size in shape))
    assert_litert_agrees(conversion.content, proto, {"x": x.astype({"f32": "f4", "f64": "f8", "i64": "i8"}[dtype])})
    assert "float64 is computed as float32" in conversion.notes


def test_float32_on_request_is_right_for_short_numbers():
    content = convert(model(NEEDED["minutes"], **CONSTANTS), float32=True).content
    assert run_litert(content, [np.array([59, 60, 3600])])[0].tolist() == [0, 1, 60]


@pytest.mark.parametrize("samples", [0, 1, 16])
def test_an_output_that_varies_only_in_the_digits_of_float64_is_refused(samples):
    graph = "(double[1, 4] x) => (double[1, 3] y) { h = MatMul(x, w) y = Add(h, place) }"
    data = [{"x": noise(1, 4, seed=seed).astype(float)} for seed in range(samples)] or None
    with pytest.raises(UnsupportedError, match=r"a value near 48\.1 varies"):
        convert(model(graph, w=CONSTANTS["w"] * 1e-5, place=np.array(48.1)), data=data)
    assert convert(model(graph, w=CONSTANTS["w"] * 1e-2, place=np.array(48.1)), data=data).validation.samples


def test_a_length_that_a_faulty_converter_ignores_is_not_tried_as_a_timestamp(tmp_path, monkeypatch):
    run = Oracle.run

    def checked(oracle, feeds):
        assert feeds["n"] < 1000
        return run(oracle, feeds)

    monkeypatch.setattr(Oracle, "run", checked)
    faulty = "{op: HannWindow, ignores: [size, periodic], emit: 'onnx.Cast(0.5, to=output_datatype)'}"
    rules = pack(tmp_path, f"converters: [{faulty}]")
    with pytest.raises(ValidationError, match="HannWindow"):
        convert(model("(int32 n) => (double[m] y) { y = HannWindow<output_datatype = 11>(n) }"), rules=rules)
