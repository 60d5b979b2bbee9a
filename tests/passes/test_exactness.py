"""Default rewrites keep what cancels, is absorbed or meets a threshold, and `check` finds those that do not."""

import numpy as np
import pytest
from support.litert import run_litert
from support.models import model, noise, pack
from support.verdicts import source_of

from convkit import convert, load_rules
from convkit.examples.checking import check_rules

f32 = np.float32


def agreed(proto, *inputs, **options):
    """The source's result, which the file gives too, value by value, with and without XNNPACK."""
    (want,) = source_of(proto).run(None, {port.name: x for port, x in zip(proto.graph.input, inputs, strict=True)})
    content = convert(proto, **options).content
    for kernels in ("xnnpack", "optimized"):
        np.testing.assert_allclose(run_litert(content, inputs, kernels)[0], want, 1e-3, 1e-4)
    return want


@pytest.mark.parametrize("scaling", ["Div(a, spread)", "Mul(a, factor)"])
def test_a_scaler_with_a_constant_feature(scaling):
    mean, spread = f32([0.3, 5, 1, -2]), f32([1, 1e-8, 1, 2])
    text = f"(float[n, 4] x) => (y) {{ a = Sub(x, mean) b = {scaling} y = Gemm(b, w, c) }}"
    proto = model(text, mean=mean, spread=spread, factor=1 / spread, w=(4, 16), c=(16,))
    agreed(proto, noise(50, 4) * f32([1, 0, 1, 2]) + mean)


def test_an_epsilon_after_adding_one():
    text = "(float[3] x) => (y) { t = Elu(x) p = Add(t, one) a = Add(p, tiny) y = Log(a) }"
    result = agreed(model(text, one=f32(1), tiny=f32(1e-8)), f32([-30, 0, 2]))
    np.testing.assert_allclose(result, [np.log(1e-8), 0, np.log(3)], 1e-6)


@pytest.mark.parametrize("side", [3, 7, 9])
def test_a_counting_filter_before_a_threshold(side):
    text = "(float[1, 1, 16, 16] x) => (y) { c = Conv(x, w) d = Div(c, n) y = GreaterOrEqual(d, one) }"
    proto = model(text, w=np.ones((1, 1, side, side), f32), n=f32(side**2), one=f32(1))
    assert agreed(proto, np.ones((1, 1, 16, 16), f32)).all()


@pytest.mark.parametrize("marker", [65535, np.nan])
@pytest.mark.parametrize(
    ("layer", "filters"),
    [
        ("Conv<pads = [1, 1, 1, 1]>", (64, 64, 3, 3)),
        ("Conv<pads = [1, 1, 1, 1]>", (2, 64, 3, 3)),
        ("Conv<group = 64>", (128, 1, 3, 3)),
        ("ConvTranspose<strides = [2, 2]>", (64, 8, 3, 3)),
    ],
)
def test_a_marker_pixel_stays_in_its_window(layer, filters, marker):
    proto = model(f"(float[1, 64, 32, 32] x) => (y) {{ y = {layer}(x, w) }}", w=noise(*filters) / 16)
    x = noise(1, 64, 32, 32)
    clean = source_of(proto).run(None, {"x": x})[0]
    x[0, :, 10, 10] = marker
    is_untouched = source_of(proto).run(None, {"x": x})[0] == clean
    got = run_litert(convert(proto).content, [x])[0]
    assert is_untouched.mean() > 0.9
    np.testing.assert_allclose(got[is_untouched], clean[is_untouched], 1e-3, 1e-4)


def test_a_guard_against_infinity():
    text = "(float[3] x) => (y) { q = Div(k, x) bad = IsInf(q) y = Where(bad, zero, q) }"
    assert agreed(model(text, k=f32(380), zero=f32(0)), f32([0, 1, 4])).tolist() == [0, 380, 95]


def test_a_guard_against_nan():
    text = "(float[2] x) => (y) { e = Exp(x) bad = IsNaN(e) y = Where(bad, two, e) }"
    assert agreed(model(text, two=f32(2)), f32([np.nan, 0])).tolist() == [2, 1]


UNGUARDED = {
    "a shift into the bias": """
        match: FULLY_CONNECTED(x + shift, w, b)
        regroups: true
        when: [fixed(shift), fixed(w)]
        emit: FULLY_CONNECTED(x, w, FULLY_CONNECTED(shift, w, b))
        examples: [{x: "f32[3, 4]", shift: "const f32[4]", w: "const f32[5, 4]", b: "const f32[5]"}]""",
    "a shift of a shift": """
        match: x + a + b
        regroups: true
        when: [fixed(a), fixed(b)]
        emit: x + (a + b)
        examples: [{x: "f32[3, 4]", a: "const f32[4]", b: "const f32[4]"}]""",
    "a divisor into the weights": """
        match: FULLY_CONNECTED(x, w, None) / divisor
        when: [fixed(w), fixed(divisor)]
        emit: FULLY_CONNECTED(x, w / divisor)
        examples: [{x: "f32[3, 4]", w: "const f32[5, 4]", divisor: 7.0}]""",
    "a product with zero": """
        match: SELECT_V2(x > 0, y, 0)
        emit: y * tensor(x > 0, 'f32')
        examples: [{x: "f32[3, 4]", y: "f32[3, 4]"}]""",
}


@pytest.mark.parametrize("name", UNGUARDED)
def test_check_finds_a_rewrite_that_is_right_only_for_ordinary_values(tmp_path, name):
    rules = load_rules([pack(tmp_path, f"rewrites:\n      - name: mine{UNGUARDED[name]}")])
    (problem,), _ = check_rules(rules)
    assert "the rewrite changes the result with" in problem or "makes a whole number inexact" in problem


def test_check_asks_for_the_mark_of_a_rewrite_that_rounds_differently(tmp_path):
    rewrite = "rewrites: [{name: mine, match: x / 7, emit: x * (1 / 7) + 0, examples: [{x: 'f32[9]'}]%s}]"
    findings = {}
    for mark in ("", ", regroups: true"):
        warnings = []
        findings[mark] = check_rules(load_rules([pack(tmp_path, rewrite % mark)]), warn=warnings.append)[0] + warnings
    assert "regroups: true" in findings[""][0]
    assert findings[", regroups: true"] == []


def test_a_guard_against_the_logarithm_of_nan():
    text = "(float[3] x) => (y) { e = Log(x) bad = IsNaN(e) y = Where(bad, two, e) }"
    assert agreed(model(text, two=f32(2)), f32([np.nan, -1, 1])).tolist() == [2, 2, 0]


def test_a_guard_after_attention_that_sees_no_key():
    text = """(float[2, 3, 3] scores, float[2, 1, 3] mask, float[2, 3, 4] v) => (y) {
        s = Add(scores, mask) p = Softmax(s) m = MatMul(p, v) t = Transpose<perm = [1, 0, 2]>(m) o = MatMul(t, w)
        bad = IsNaN(o) y = Where(bad, zero, o) }"""
    mask = f32([[[-np.inf] * 3], [[0, -np.inf, 0]]])
    result = agreed(model(text, w=(4, 5), zero=f32(0)), noise(2, 3, 3), mask, noise(2, 3, 4))
    assert not result[:, 0].any() and result[:, 1].all()


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("sides", ["5, 7", "h, w"])
def test_a_resize_that_changes_no_size_is_a_copy(mode, sides):
    proto = model(f'(float[1, 2, {sides}] x) => (y) {{ y = Resize<mode = "{mode}">(x, , s) }}', s=f32([1, 1, 1.1, 1.1]))
    np.testing.assert_array_equal(agreed(proto, noise(1, 2, 5, 7)), noise(1, 2, 5, 7))
    if sides == "h, w":
        assert agreed(proto, noise(1, 2, 5, 11)).shape == (1, 2, 5, 12)
