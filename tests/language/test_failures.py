"""What a pack makes go wrong is reported with its file and line, in a short message."""

import onnx
import pytest
from support.models import model, pack

from convkit import ConvkitError, UnsupportedError, convert, load_rules
from convkit.examples import check_rules

SOURCE = model("(float[1, 2, 5, 5] x) => (y) { c = Conv(x, w) s = Sin(c) y = Cos(s) }", w=(4, 2, 3, 3))
BAD = "'shape(x)[7] > 0'"
OWN_OP = "ops: {OWN: {traits: [unary], %s}}\nconverters: [{op: Sin, emit: OWN(input)}]"
TERMS = [
    f"accepts: {{CONV_2D: {{needs: {{a size: {BAD}}}}}}}",
    "accepts: {CONV_2D: {needs: {a size: x}}}",
    f"accepts: {{SIN: {{traits: {{max_batch: {BAD}}}}}}}",
    "accepts: {SIN: {traits: {max_batch: op}}}",
    f"writes: [commands], accepts: {{SIN: {{attributes: {{a: {BAD}}}}}}}",
    "writes: [commands], accepts: {SIN: {attributes: {a: SIN}}}",
    f"writes: [commands], accepts: {{SIN: {{as: {{A: {BAD}}}}}}}",
    f"accepts: {{SIN: {{}}}}, edges: {{e: {{when: {BAD}}}}}",
    "accepts: {SIN: {}}, edges: {e: {when: position == 0, insert: x}}",
    "accepts: {SIN: {}}, edges: {e: {when: position == 0, insert: \"refuse('no')\"}}",
    "accepts: {SIN: {}}, traits: {a: 1 // 0}, edges: {e: {when: producer.a}}",
]


@pytest.mark.parametrize("terms", TERMS)
def test_a_target_that_cannot_be_evaluated(tmp_path, terms):
    rules = load_rules([pack(tmp_path, f"targets:\n  t:\n    {{extends: accelerator, {terms}}}")])
    assert "mine.yaml:4" in check_rules(rules)[0][0]
    with pytest.raises(ConvkitError, match=r"mine.yaml:4"):
        convert(SOURCE, rules=rules, target="t")


@pytest.mark.parametrize(
    "text",
    [
        *(OWN_OP % f"means: {means}" for means in (BAD, "OWN(x)", "3", "'[x, x]'", "'x[0]'", "None")),
        *(
            f"ops: {{SIN: {{{key}: {value}}}}}"
            for key in ("shape", "dtype", "version")
            for value in (BAD, "x", "T + T")
        ),
        *(f"ops: {{SIN: {{{key}: {BAD}}}}}" for key in ("requires", "unchanged_when", "value")),
        "ops: {SIN: {unchanged_when: x}}",
        "traits: {unary: {shape: 3}}",
        "quantization: {SIN: {wide_when: nope}}",
        "rewrites: [{name: a, match: SIN(x), grows: shape(x), emit: COS(x)}]",
        f"ops: {{SIN: {{layout: {{follows: x, when: {BAD}}}}}}}",
        *(
            f"macros: {{'transposed(x, order)': {value}}}"
            for value in ("\"refuse('no')\"", 3, "order", "x", "'x[0]'", "'transposed(x, order)'")
        ),
        "constants: {K: 1 // 0}\nconverters: [{op: Sin, emit: input * K}]",
        "macros: {f(x): 'shape(x)[7]'}\nconverters: [{op: Sin, emit: f(input)}]",
        f"releases: {{'9.1': {{gains: {{at all: {{ops: [SIN], when: {BAD}}}}}}}}}",
        "releases: {'9.1': {gains: {at all: {ops: [SIN], when: x}}}}",
    ],
)
def test_a_failure_names_its_line(tmp_path, text):
    with pytest.raises(ConvkitError, match=r"mine.yaml:2"):
        convert(SOURCE, rules=pack(tmp_path, text))


def test_check_reaches_the_ops_that_only_rewrites_give(tmp_path):
    text = f"targets:\n  t:\n    extends: accelerator\n    accepts: {{RELU6: {{needs: {{a size: {BAD}}}}}}}"
    (finding,), _ = check_rules(load_rules([pack(tmp_path, text)]))
    assert "mine.yaml:5" in finding


@pytest.mark.parametrize(("index", "count"), [(0, 0), (3, 1)])
def test_check_reaches_the_attributes_of_a_targets_own_op(tmp_path, index, count):
    text = """
    targets:
      t:
        extends: accelerator
        writes: [commands]
        quantize: {implied: int8}
        accepts: {GATE: {attributes: {scale: "scales(x)[%d]"}}}
    ops: {GATE: {traits: [unary], means: x * LOGISTIC(x)}}
    quantization: {GATE: {types: [i8]}}
    rewrites: [{name: gate, targets: [t], match: x * LOGISTIC(x), emit: GATE(x), examples: [{x: "f32[2, 7]"}]}]
    """
    findings, _ = check_rules(load_rules([pack(tmp_path, text % index)]))
    assert len(findings) == count and all("mine.yaml:7" in finding for finding in findings)


def test_messages_stay_short():
    source = model("(float[2, 3] x) => (y) { y = acme.Forest(x) }")
    source.graph.node[0].attribute.append(onnx.helper.make_attribute("splits", [0.5] * 100_000))
    with pytest.raises(UnsupportedError, match="lists are cut") as error:
        convert(source)
    assert len(str(error.value)) < 2000
    assert len(str(ConvkitError("a" * 10**6 + "\nline" * 10**5))) < 17_000
