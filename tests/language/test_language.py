"""The rule language as a pack's author meets it."""

import re

import numpy as np
import pytest
from flatbuffers import flexbuffers
from support.models import converted, model, noise, pack, saved

from convkit import RuleError, UnsupportedError, convert, load_rules, run_program
from convkit.builder import Builder, Workspace
from convkit.examples import check_rules
from convkit.language import checking
from convkit.language.evaluation.bodies import evaluate
from convkit.language.evaluation.scope import Scope
from convkit.language.evaluation.values import Refusal

RULES = load_rules()
RELU = model("(float[2, 7] x) => (float[2, 7] y) { y = Relu(x) }")


def value(text):
    return evaluate(text, Scope(Builder(Workspace(RULES)), {}))


def mistakes(*packs):
    with pytest.raises(RuleError) as error:
        load_rules(packs)
    return str(error.value)


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("1 + 2 * 3 ** 2 - 7 // 2 + -7 % 3", 18),
        ("[0, *range(2, 4), 1][::-1]", [1, 3, 2, 0]),
        ("[a * b for a, b in zip([1, 2, 3], (4, 5, 6)) if a != 2]", [4, 18]),
        ("[[i, j] for i in range(3) for j in range(i)]", [[1, 0], [2, 0], [2, 1]]),
        ("[1 < 2 <= 2, 3 in [1, 2], None is None, not []]", [True, False, True, True]),
        ("[None or [1], 0 and 1 / 0, 'a' if 0 else 'b']", [[1], 0, "b"]),
        ("join(reversed(split('ab,cd', ',')), '->')", "cd->ab"),
        ("fold(lambda total, x, k: total + k * x, 0, [1, 2], 10)", 30),
        ("[sum([1, 2]), prod([]), max(1, 5), min([4, 2]), index([7, 8], 8), sorted([2, 1])]", [3, 1, 5, 2, 1, [1, 2]]),
        ("values(tensor([[1, 2], [3, 4]])[:, 1] * 2)", [4, 8]),
        ("shape(tensor([1.0, 2.0])[None])", [1, 2]),
    ],
)
def test_expression(text, want):
    assert value(text) == want


DOUBLED = "fold(lambda s, i: [s, s], 0, range(200))"


@pytest.mark.parametrize(
    "text",
    [
        "range(10 ** 12)",
        "9 ** 9 ** 9",
        "'a' * 10 ** 12",
        "[range(10 ** 6) for i in range(10 ** 6)]",
        "fold(lambda s, i: s + s, [0], range(99))",
        "fold(lambda s, i: s + s, 1, range(10 ** 6))",
        "fold(lambda s, i: s * s, 3, range(99))",
        f"{DOUBLED} < {DOUBLED}",
        f"sorted([{DOUBLED}, {DOUBLED}])",
    ],
)
def test_work_is_bounded(text):
    with pytest.raises(Refusal, match="more than"):
        value(text)


def test_endless_rules_are_stopped(tmp_path):
    rules = pack(tmp_path, "macros: {again(x): again(x)}\nconverters: [{op: Relu, emit: again(X)}]")
    with pytest.raises(UnsupportedError, match="without end"):
        convert(RELU, rules=rules)


def test_alias_bomb_is_refused(tmp_path):
    levels = "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}, *a{i}]\n" for i in range(20))
    assert "aliases expanded" in mistakes(pack(tmp_path, f"a0: &a0 1\n{levels}"))


@pytest.mark.parametrize(
    "code",
    [
        "__import__('pathlib').Path('MARK').touch()",
        "open('MARK', 'w')",
        'eval(\'open("MARK", "w")\')',
        "X.__class__",
        "X.dtype.upper()",
        "(y := X)",
        "f'{X}'",
        "!!python/object/apply:builtins.open ['MARK', 'w']",
    ],
)
def test_python_is_refused_and_not_run(tmp_path, code):
    rules = pack(tmp_path, f"converters:\n  - op: Relu\n    emit: {code.replace('MARK', str(tmp_path / 'mark'))}")
    assert "mine.yaml:4" in mistakes(rules)
    assert not (tmp_path / "mark").exists()


def test_every_mistake_is_reported_in_one_run(tmp_path):
    rules = pack(
        tmp_path,
        """
        converters:
          - op: LeakyRelu
            wen: alpha > 0
            emit: X * alfa
          - op: Sigmoid
            emit: LOGISTICS(X)
          - op: Tanh
            emit: TANH(X, X)
          - op: Sofplus
            emit: X
          - op: Abs
            emit: X
            emit: ABS(X)
          - op: Abs
            emit: SOFTMAX(X, betta=1)
          - op: Neg
            emit: X +
          - op: Exp
            emitt: EXP(inptu)
        """,
    )
    (rules / "torn.yaml").write_text("converters:\n  - op: Sin\n   emit: [")
    message = mistakes(rules)
    for line, words in [
        (4, "did you mean `when`"),
        (5, "did you mean `alpha`"),
        (7, "did you mean `LOGISTIC`"),
        (9, "too many arguments"),
        (9, "the names here are .*input"),
        (10, "did you mean `Softplus`"),
        (14, "duplicate key `emit`"),
        (15, "already among"),
        (16, "did you mean `beta`"),
        (18, "not an expression"),
        (20, "did you mean `emit`"),
    ]:
        assert re.search(f"mine.yaml:{line}: (.+\n){{0,3}}.*{words}", message), message
    assert "torn.yaml:3" in message


def test_a_forgotten_extends_is_named(tmp_path):
    assert "extends: builtin" in mistakes(pack(tmp_path, "converters: [{op: Relu, emit: RELU(X)}]", extends=False))


def test_a_later_pack_goes_first_and_falls_back(tmp_path):
    first = pack(tmp_path, "converters: [{op: Relu, emit: (X + ABS(X)) / 2}]", "first")
    second = pack(tmp_path, "converters: [{op: Relu, when: rank(X) == 1, emit: SQRT(X * RELU(X))}]", "second", False)
    assert converted(RELU, rules=[first, second]).ops["ABS"] == 1
    assert converted(model("(float[7] x) => (float[7] y) { y = Relu(x) }"), rules=[first, second]).ops["SQRT"] == 1


def test_nothing_is_dropped_silently(tmp_path):
    converter = "converters: [{op: acme.Act, inputs: [X, B], attributes: {gain: 1.0}, emit: RELU(X)%s}]"
    rules, lenient = pack(tmp_path, converter % ""), pack(tmp_path, converter % ", ignores: [gain, B]", "lenient")
    for node, unread in [("acme.Act<gain=2.0>(x)", "gain"), ("acme.Act(x, x)", "B")]:
        proto = model(f"(float[3] x) => (float[3] y) {{ y = {node} }}")
        with pytest.raises(UnsupportedError, match=rf"mine.yaml:2 never reads `{unread}`"):
            convert(proto, rules=rules, validate=False)
        assert convert(proto, rules=lenient, validate=False).ops == {"RELU": 1}
    assert convert(model("(float[3] x) => (float[3] y) { y = acme.Act<gain=1.0>(x) }"), rules=rules, validate=False)


def test_a_float_attribute_at_its_declared_default_is_not_set(tmp_path):
    rules = pack(tmp_path, "converters: [{op: acme.Act, inputs: [X], attributes: {gain: 0.1}, emit: RELU(X)}]")
    assert convert(model("(float[3] x) => (float[3] y) { y = acme.Act<gain=0.1>(x) }"), rules=rules, validate=False)


def test_private_op_with_many_inputs_and_outputs(tmp_path):
    rules = pack(
        tmp_path,
        """
        converters:
          - op: acme.Spread
            inputs: [parts...]
            attributes: {gain: 2.0}
            outputs: [total, gap]
            emit: {total: "(parts[0] + parts[1]) * gain", gap: "parts[0] - parts[1]"}
        """,
    )
    proto = model("(float[4] a, float[4] b) => (float[4] s, float[4] d) { s, d = acme.Spread(a, b) }")
    a, b = noise(4), noise(4, seed=1)
    assert converted(proto, rules=rules, data={"a": a, "b": b, "s": 2 * (a + b), "d": a - b}).validation.samples == 1


def test_custom_op_is_written_with_its_options_and_runs_by_its_meaning(tmp_path):
    rules = pack(
        tmp_path,
        """
        ops:
          AcmeLeak: {custom: true, traits: [unary], options: {slope: 0.5}, means: "MAXIMUM(x, x * slope)"}
        converters:
          - {op: LeakyRelu, emit: "AcmeLeak(X, slope=alpha)"}
        """,
    )
    source = saved(model("(float[9] x) => (float[9] y) { y = LeakyRelu<alpha=0.25>(x) }"), tmp_path)
    conversion = convert(source, rules=rules)
    assert conversion.ops == {"AcmeLeak": 1}
    assert bytes(flexbuffers.Dumps({"slope": 0.25})) in conversion.path.read_bytes()
    (result,) = run_program(conversion.path, {"x": noise(9)}, rules=rules)
    np.testing.assert_allclose(result["y"], np.maximum(noise(9), noise(9) / 4))


QUICK_GELU = """
converters:
  - op: com.microsoft.QuickGelu
    emit: X * LOGISTIC(alpha * X)
    examples:
      - {X: "f32[2, 7]", alpha: 1.702}
"""


def test_the_pack_of_the_readme(tmp_path):
    rules = pack(tmp_path, QUICK_GELU)
    assert check_rules(load_rules([rules])) == ([], 1)
    proto = model("(float[2, 7] x) => (float[2, 7] y) { y = com.microsoft.QuickGelu<alpha=1.5>(x) }")
    assert converted(proto, rules=rules).ops["LOGISTIC"] == 1


HARD_OPS = """
macros:
  channels_last(x): TRANSPOSE(x, [0, *range(2, rank(x)), 1])
  channels_first(x): TRANSPOSE(x, [0, rank(x) - 1, *range(1, rank(x) - 1)])
  pad_spatial(x, before, after): PAD(x, [[0, 0], *zip(before, after), [0, 0]])
  gru_step(h, x, R, Rb, linear_before_reset):
    let:
      xz, xr, xh: SPLIT(1, x, num_splits=3)
      Rz, Rr, Rh: SPLIT(0, R, num_splits=3)
      bz, br, bh: SPLIT(0, Rb, num_splits=3)
      z: LOGISTIC(xz + FULLY_CONNECTED(h, Rz, bz))
      r: LOGISTIC(xr + FULLY_CONNECTED(h, Rr, br))
      recurrent: r * FULLY_CONNECTED(h, Rh, bh) if linear_before_reset else FULLY_CONNECTED(r * h, Rh, bh)
    emit: (1 - z) * TANH(xh + recurrent) + z * h

converters:
  - op: Softplus  # split at zero, so that EXP cannot overflow
    emit: RELU(X) + LOG(1 + EXP(-ABS(X)))

  - op: Mish
    emit: X * TANH(onnx.Softplus(X))

  - op: Conv
    let:
      spatial: rank(X) - 2
      stride: strides or [1] * spatial
      dilation: dilations or [1] * spatial
      before, after: window_pads(X, shape(W)[2:], stride, dilation, auto_pad, pads)
      x: pad_spatial(channels_last(X), before, after)
    cases:
      - name: 1d
        when: spatial == 1
        emit: |
          SQUEEZE(onnx.Conv(EXPAND_DIMS(X, 2), EXPAND_DIMS(W, 2), B, group=group,
                            strides=[1, *stride], dilations=[1, *dilation],
                            pads=[0, *before, 0, *after]), squeeze_dims=[2])
      - name: 2d
        when: spatial == 2
        emit: channels_first(CONV_2D(x, channels_last(W), B, stride=stride, dilation=dilation))

  - op: GRU
    when: [direction == 'forward', layout == 0]
    let:
      batch: shape(X)[1]
      Wb, Rb: SPLIT(0, B[0] if B is not None else FILL([6 * hidden_size], 0.0), num_splits=2)
      h0: initial_h[0] if initial_h is not None else FILL([batch, hidden_size], 0.0)
      last, every: scan(gru_step, h0, FULLY_CONNECTED(X, W[0], Wb), R[0], Rb, linear_before_reset)
    emit:
      Y: EXPAND_DIMS(every, 1)
      Y_h: EXPAND_DIMS(last, 0)
"""


@pytest.mark.parametrize(
    ("text", "weights"),
    [
        ("(float[2, 7] x) => (float[2, 7] y) { y = Mish(x) }", {}),
        ("(float[1, 2, 9] x) => (float[1, 3, 5] y) { y = Conv<pads=[1, 1], strides=[2]>(x, w) }", {"w": (3, 2, 3)}),
        ('(float[1, 2, 5, 5] x) => (y) { y = Conv<auto_pad="SAME_LOWER">(x, w, b) }', {"w": (3, 2, 2, 2), "b": (3,)}),
        ("(float[4, 2, 3] x) => (y, h) { y, h = GRU<hidden_size=2>(x, w, r) }", {"w": (1, 6, 3), "r": (1, 6, 2)}),
        ("(float[t, n, 3] x) => (y, h) { y, h = GRU<hidden_size=2>(x, w, r) }", {"w": (1, 6, 3), "r": (1, 6, 2)}),
    ],
)
def test_hard_ops_in_a_pack_of_ones_own(tmp_path, text, weights):
    rules = load_rules([pack(tmp_path, HARD_OPS)])
    proto = model(text, **weights)
    converted(proto, rules=rules)
    assert any(case.was_taken for case in rules.converters[proto.graph.node[0].op_type][0].body.leaves())


def test_the_cache_follows_changes_and_survives_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    checks, check = [], checking.checked_packs
    monkeypatch.setattr(checking, "checked_packs", lambda *arguments: checks.append(1) or check(*arguments))

    def loaded(number):
        return load_rules([pack(tmp_path, f"macros: {{f(): {number}}}", extends=False)]).macros["f"][1], len(checks)

    assert [loaded(1), loaded(1), loaded(2)] == [(1, 1), (1, 1), (2, 2)]
    (file,) = (tmp_path / "cache" / "convkit").iterdir()
    file.write_bytes(file.read_bytes().replace(b": 2", b": 7"))
    assert [loaded(2), loaded(2)] == [(2, 3), (2, 3)]
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))  # nothing can be written below a file
    assert [loaded(2), loaded(2)] == [(2, 4), (2, 5)]


def test_an_earlier_pack_does_not_hide_a_dropped_attribute(tmp_path):
    rules = pack(tmp_path, "converters: [{op: LeakyRelu, emit: RELU(X)}]")
    with pytest.raises(UnsupportedError, match="never reads `alpha`"):
        convert(model("(float[3] x) => (y) { y = LeakyRelu<alpha=0.3>(x) }"), rules=rules)


def test_a_rule_that_fails_on_a_node_is_named(tmp_path):
    with pytest.raises(UnsupportedError, match=r"must be equal \(.*mine.yaml:2\)"):
        convert(RELU, rules=pack(tmp_path, "converters: [{op: Relu, emit: 'RESHAPE(X, [3])'}]"))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("converters:", "must be a list"),
        ("converters: [Relu]", "an item of `converters` must be a mapping"),
        ("converters: [{op: QuickGelu, emit: X}]", "did you mean `com.microsoft.QuickGelu`"),
        ("converters: [{op: Relu, cases: [{emit: X}, {emit: X}]}]", "never reached"),
        ("operators: {'+': {emit: onnx.Addd}}", "did you mean `onnx.Add`"),
        ("rewrites: [{name: a, match: 'RELU(x[0])', emit: x}]", "cannot be part of a pattern"),
        ("rewrites: [{name: a, match: x, emit: x}]", "must start with an op"),
        ("---", "one document"),
    ],
)
def test_one_mistake_gives_one_message(tmp_path, text, words):
    _, line = mistakes(pack(tmp_path, text)).split("\n\n")
    assert "mine.yaml:2: " in line
    assert words in line


@pytest.mark.parametrize("example", ["{}", "{X: 'f32[2'}", "{X: 'f32[2]', alpha: abc}", "{graph: 3}"])
def test_a_bad_example_is_reported(tmp_path, example):
    rules = pack(tmp_path, f"converters: [{{op: LeakyRelu, emit: X * alpha, examples: [{example}]}}]")
    assert "mine.yaml:2: example 1" in check_rules(load_rules([rules]))[0][0]
