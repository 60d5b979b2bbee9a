"""A pack that builds on earlier rules: `overridden`, `disables`, `rewrites_of` and `approximates`."""

import numpy as np
import pytest
from support.models import converted, model, pack

from convkit import RuleError, UnsupportedError, ValidationError, convert, load_rules
from convkit.builder import Journal
from convkit.examples import check_rules

LEAKY = model("(float[2, 3] x) => (y) { y = LeakyRelu<alpha = 0.25>(x) }")
CUBIC = model(
    '(float[1, 2, 8, 8] x) => (y) { a = Sin(x) r = Resize<mode = "cubic">(a, , s) y = Neg(r) }',
    s=np.float32([1, 1, 2, 2]),
)
AS_LINEAR = """
converters:
  - op: Resize
    since: 11
    when: mode == 'cubic'
    approximates: cubic as linear
    emit: overridden(mode='linear')
    examples: [{X: "f32[1, 2, 4, 4]", scales: [1, 1, 2, 2], mode: cubic}]
"""


def test_a_converter_changes_an_input_and_passes_the_attributes_on(tmp_path):
    rules = pack(tmp_path, "converters: [{op: LeakyRelu, emit: 'overridden(X=MAXIMUM(X, -1e30))'}]")
    assert converted(LEAKY, rules=rules).ops == {"MAXIMUM": 1, "LEAKY_RELU": 1}


def test_a_converter_passes_on_an_old_opset_and_several_outputs(tmp_path):
    source = model("(float[2, 4] x) => (a, b) { a, b = Split<axis = 1, split = [1, 3]>(x) }", '"": 11')
    rules = pack(tmp_path, "converters: [{op: Split, emit: '[MAXIMUM(y, -1e30) for y in overridden()]'}]")
    assert converted(source, rules=rules).ops["MAXIMUM"] == 2


def test_macros_call_those_that_they_replace(tmp_path):
    text = "macros: {f(x): NEG(x)}\nconverters: [{op: Neg, emit: f(X)}]"
    packs = [pack(tmp_path, text, "a")]
    packs += [
        pack(tmp_path, f"macros:\n  f(x): overridden({op})", op[:3], False)
        for op in ("MAXIMUM(x, -1e30)", "MINIMUM(x, 1e30)")
    ]
    assert set(converted(model("(float[3] x) => (y) { y = Neg(x) }"), rules=packs).ops) == {"NEG", "MAXIMUM", "MINIMUM"}


def test_a_disabled_case_gives_way_to_the_next(tmp_path):
    cases = "cases: [{name: odd, when: rank(x) == 1, emit: SIN(x)}, {emit: NEG(x)}]"
    first = pack(tmp_path, f"macros: {{f(x): {{{cases}}}}}\nconverters: [{{op: Neg, emit: f(X)}}]", "a")
    second = pack(tmp_path, "disables: {f: [odd], Conv: [depthwise]}", "b", extends=False)
    assert converted(model("(float[3] x) => (y) { y = Neg(x) }"), rules=[first, second]).ops == {"NEG": 1}
    source = model("(float[1, 4, 5, 5] x) => (y) { y = Conv<group = 4>(x, w) }", w=(4, 1, 3, 3))
    journal = Journal()
    convert(source, rules=[first, second], journal=journal)
    texts = [event.text for event in journal.events]
    assert "the case is disabled" in texts and "the case `2d`" in texts


def test_a_target_opts_into_the_portable_rewrites(tmp_path):
    text = "targets:\n  t:\n    extends: accelerator\n    accepts: {'RELU, MINIMUM, MUL, ADD': {}}\n"
    source = model("(float[2, 3] x) => (y) { y = PRelu(x, w) }", w=(3,))
    assert convert(source, rules=pack(tmp_path, text), target="t").placement.cpu_ops
    assert not convert(
        source, rules=pack(tmp_path, text + "    rewrites_of: [any-device]"), target="t"
    ).placement.cpu_ops


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("converters: [{op: acme.Act, inputs: [X], emit: overridden()}]", "only a converter or a macro that overrides"),
        ("macros: {f(x): overridden(x)}", "only a converter or a macro that overrides"),
        ("macros: {'pick(a, b)': overridden(a)}", "needs"),
        ("converters: [{op: Elu, emit: overridden(alpa=1)}]", "did you mean `alpha`"),
        ("disables: {Conv: [deep]}", "no earlier `Conv` has a case `deep`.*depthwise"),
        ("disables: {Conw: [depthwise]}", "did you mean `Conv`"),
        ("targets: {t: {rewrites_of: [gpy]}}", "unknown target `gpy`"),
        ("macros: {f(x): {approximates: roughly, emit: x}}", "belongs on a converter"),
    ],
)
def test_mistakes_are_found_at_load(tmp_path, text, message):
    with pytest.raises(RuleError, match=f"(?s)mine.yaml:2.*{message}"):
        load_rules([pack(tmp_path, text)])


def test_an_approximation_is_measured_and_named(tmp_path):
    rules = load_rules([pack(tmp_path, AS_LINEAR)])
    conversion = convert(CUBIC, rules=rules, min_sqnr=5)
    assert conversion.ops["RESIZE_BILINEAR"] and 5 < conversion.sqnr["y"] < 30
    for notes in (conversion.notes, convert(CUBIC, rules=rules, validate=False).notes):
        assert any("cubic as linear" in note and "Resize `r`" in note for note in notes)
    with pytest.raises(ValidationError, match=r"(?s)--min-sqnr asks for 40.*cubic as linear"):
        convert(CUBIC, rules=rules, min_sqnr=40)
    assert check_rules(rules) == ([], 1)


@pytest.mark.parametrize("wrong", ["{op: Sin, emit: SIN(input) * 1.01}", "{op: Neg, emit: X * -1.01}"])
@pytest.mark.parametrize("has_exact_rule", [True, False])
def test_the_rest_is_validated_as_strictly(tmp_path, wrong, has_exact_rule):
    source, text = CUBIC, AS_LINEAR
    if not has_exact_rule:
        source = model("(float[4, 9] x) => (y) { a = Sin(x) r = Erf(a) y = Neg(r) }")
        text = "converters:\n  - {op: Erf, cases: [{approximates: erf as tanh, emit: TANH(input)}]}\n"
    builtin = pack(tmp_path, text)
    if not has_exact_rule:
        builtin = without_packaged_erf(builtin)
    assert convert(source, rules=builtin, min_sqnr=5).sqnr["y"] < 30
    broken = pack(tmp_path, f"{text}  - {wrong}", "broken")
    with pytest.raises(ValidationError, match=wrong[5:8]):
        convert(source, rules=broken if has_exact_rule else without_packaged_erf(broken), min_sqnr=5)


def without_packaged_erf(folder):
    rules = load_rules([folder])
    for document in rules.packs[0]:
        document["converters"] = [entry for entry in document.get("converters", []) if entry["op"] != "Erf"]
    return rules


def test_a_rewrite_approximates_also_ahead_of_quantization(tmp_path):
    text = """
    rewrites:
      - {name: hard, match: TANH(x), approximates: tanh as a clamp, emit: RELU_N1_TO_1(x), examples: [{x: "f32[9]"}]}
    """
    rules, source = load_rules([pack(tmp_path, text)]), model("(float[4, 9] x) => (y) { y = Tanh(x) }")
    for options in ({}, {"quantize": "float16"}):
        conversion = convert(source, rules=rules, min_sqnr=5, **options)
        assert "TANH" not in conversion.ops and 5 < conversion.sqnr["y"] < 25
        assert any("tanh as a clamp" in note for note in conversion.notes)
    assert check_rules(rules) == ([], 1)


def test_an_approximation_keeps_the_shape(tmp_path):
    rules = pack(tmp_path, "converters: [{op: LeakyRelu, approximates: less, ignores: alpha, emit: 'X[:, :2]'}]")
    with pytest.raises((ValidationError, UnsupportedError), match=r"mine\.yaml:2"):
        convert(LEAKY, rules=rules)


WRONG_BILINEAR = """
rewrites:
  - name: wrong
    match: RESIZE_BILINEAR(x, s, half_pixel_centers=True)
    emit: RESIZE_BILINEAR(x, s, align_corners=True)
"""


@pytest.mark.parametrize("options", [{}, {"io_layout": "nhwc"}, {"quantize": "float16"}])
def test_a_wrong_rewrite_of_an_approximating_converters_result_is_left_out(tmp_path, options):
    right = convert(CUBIC, rules=pack(tmp_path, AS_LINEAR), min_sqnr=None, **options)
    mended = convert(CUBIC, rules=pack(tmp_path, AS_LINEAR + WRONG_BILINEAR, "wrong"), min_sqnr=None, **options)
    assert mended.content == right.content
    assert any("without the rewrite `wrong`" in note for note in mended.notes)


def test_a_wrong_rewrite_of_an_approximating_rewrites_result_is_left_out(tmp_path):
    text = """
    rewrites:
      - {name: hard, match: TANH(x), approximates: tanh as a clamp, emit: RELU_N1_TO_1(x)}
      - {name: wrong, match: RELU_N1_TO_1(x), emit: SIN(x)}
    """
    conversion = convert(model("(float[4, 9] x) => (y) { y = Tanh(x) }"), rules=pack(tmp_path, text), min_sqnr=None)
    assert conversion.ops == {"RELU_N1_TO_1": 1}


def test_a_wrong_rewrite_is_found_behind_a_transpose(tmp_path):
    source = model('(float[1, 2, 8, 8] x) => (y) { y = Resize<mode = "linear">(x, , s) }', s=np.float32([1, 1, 2, 2]))
    assert any("the rewrite `wrong`" in note for note in convert(source, rules=pack(tmp_path, WRONG_BILINEAR)).notes)


def test_an_approximation_keeps_the_shape_without_a_least_sqnr(tmp_path):
    rules = pack(tmp_path, "converters: [{op: LeakyRelu, approximates: less, ignores: alpha, emit: 'X[:, :2]'}]")
    with pytest.raises(ValidationError, match=r"(?s)shape \[2, 2\].*mine\.yaml:2"):
        convert(LEAKY, rules=rules, min_sqnr=None)


def test_a_shortfall_on_made_up_inputs_says_so(tmp_path):
    with pytest.raises(ValidationError, match=r"were random.*--data"):
        convert(CUBIC, rules=pack(tmp_path, AS_LINEAR), min_sqnr=40)


def test_a_wrong_override_of_a_macro_is_named(tmp_path):
    rules = pack(tmp_path, "macros:\n  resize_positions(t, o, n, s, a, b): overridden(t, o, n, s, a, b) + 0.05")
    with pytest.raises(ValidationError, match=r"mine\.yaml:3"):
        convert(CUBIC, rules=rules)


@pytest.mark.parametrize(
    ("emit", "rest", "message"),
    [
        ("record(y=X)", "", r"a record.*must be a tensor.*mine\.yaml:2"),
        ("{'Y': X}", "", r"a mapping.*must be a tensor.*mine\.yaml:2"),
        ("overridden(alpha=[alpha])", "", r"cannot be written.*LeakyRelu `y`.*mine\.yaml:2"),
        ("overridden(alpha=record(a=alpha))", "", "an option cannot be a record"),
        ("onnx.LeakyRelu(X, alpha=alpha)", "", r"without end.*mine\.yaml:2.*`overridden\(\)`"),
        ("MINE(X)", "ops: {MINE: {traits: [unary]}}", r"not a TFLite builtin.*LeakyRelu `y`.*mine\.yaml:2"),
        ("X * M['x']", "constants: {M: '{k: k for k in range(5000)}'}", r"^.{1,500}$"),
        ("f(X)", "macros: {f(x): {cases: [{match: NEG(y), emit: y}]}}", "have 1 mistake.*must be a mapping"),
        ("X", "targets: {t: {quantize: {format: gnu, implied: int8}}}", "unknown number format `gnu`"),
        ("X", "targets: {t: {quantize: {format: gna}}}", r"needs `quantize\.implied`"),
    ],
)
def test_a_mistake_is_explained(tmp_path, emit, rest, message):
    rules = pack(tmp_path, f'converters: [{{op: LeakyRelu, ignores: alpha, emit: "{emit}"}}]\n{rest}')
    with pytest.raises((RuleError, UnsupportedError), match=f"(?s){message}"):
        convert(LEAKY, rules=rules, validate=False)


def test_a_mapping_has_float_keys(tmp_path):
    text = "constants: {M: {0.25: 0.25, 1e-3: 1}}\nconverters: [{op: LeakyRelu, emit: 'overridden(alpha=M[alpha])'}]"
    assert converted(LEAKY, rules=pack(tmp_path, text)).ops == {"LEAKY_RELU": 1}


def test_the_summary_names_custom_ops(tmp_path):
    text = "ops: {Mine: {custom: true, traits: [unary], means: SIN(x)}}\nconverters: [{op: Sin, emit: Mine(input)}]"
    notes = convert(model("(float[3] x) => (y) { y = Sin(x) }"), rules=pack(tmp_path, text)).notes
    assert "the app must register these custom ops with its runtime: Mine" in notes


def test_only_commands_need_accepts(tmp_path):
    with pytest.raises(RuleError, match="needs `accepts`"):
        load_rules([pack(tmp_path, "targets: {t: {writes: [commands]}}")])
    with pytest.raises(RuleError, match=r"(?s)have 1 mistake.*reads the constants"):
        load_rules([pack(tmp_path, "targets: {t: {writes: [timvx-source]}}")])
