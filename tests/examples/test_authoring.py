"""The rule author's tools: the skeleton, init, fuzzing, explain and ops."""

import json
import re

import pytest
import yaml
from support.models import model, pack, saved

from convkit import RuleError, UnsupportedError, convert, load_rules
from convkit.cli import main
from convkit.examples import check_rules
from convkit.examples.fuzzing import fuzz_rules
from convkit.language import Rules


@pytest.fixture
def convkit(capsys):
    def run(*arguments, status=0):
        got, printed = main([*map(str, arguments)]), "".join(capsys.readouterr())
        assert got == status, printed
        return printed

    return run


def skeleton(proto, rules=()):
    with pytest.raises(UnsupportedError) as error:
        convert(proto, rules=rules)
    return "extends: builtin" + str(error.value).partition("\nextends: builtin")[2]


def without(op):
    (documents,) = load_rules().packs
    return Rules([[x | {"converters": [c for c in x.get("converters", []) if c["op"] != op]} for x in documents]])


@pytest.mark.parametrize(
    ("op", "graph", "opset", "emit", "example"),
    [
        (
            "com.microsoft.QuickGelu",
            "(float[n, 7] x) => (y) { y = com.microsoft.QuickGelu<alpha=1.3>(x) }",
            20,
            "X * LOGISTIC(alpha * X)",
            {"X": "f32[n=2, 7]", "alpha": 1.3},
        ),
        (
            "Concat",
            "(float[1, 2] x) => (y) <float[1, 2] w = {0.5, 2}> { y = Concat<axis=1>(x, w) }",
            11,
            "CONCATENATION(inputs, axis=axis)",
            {"inputs": ["f32[1, 2]", "const f32[1, 2] = [0.5, 2.0]"], "axis": 1, "opset": 11},
        ),
    ],
)
def test_a_skeleton_needs_only_its_emit(tmp_path, op, graph, opset, emit, example):
    text = skeleton(model(graph, f'"": {opset}, "com.microsoft": 1'), without(op))
    assert yaml.safe_load(text)["converters"] == [{"op": op, "emit": "TODO", "examples": [example]}]
    (tmp_path / "rules.yaml").write_text(text.replace("TODO", emit))
    assert check_rules(load_rules([tmp_path])) == ([], 1)


def test_each_private_op_gets_a_skeleton_whatever_its_names():
    proto = model('(float[4] x) => (y) { a, b = acme.One<mode="a: #b", ks=[1, 2]>(x, , x) y = acme.Two(a) }')
    proto.graph.node[1].op_type = "Two: {"
    one, two = yaml.safe_load(skeleton(proto))["converters"]
    assert (one["inputs"], one["outputs"]) == (["X1", "X2", "X3"], ["Y1", "Y2"])
    assert one["examples"][0] == {"X1": "f32[4]", "X3": "f32[4]", "mode": "a: #b", "ks": [1, 2]}
    assert two["op"] == "acme.Two: {"


def test_init_starts_a_pack_that_passes_and_overwrites_none(convkit, tmp_path):
    convkit("init", tmp_path / "new")
    file = tmp_path / "new" / "rules.yaml"
    schema = re.match(r"# yaml-language-server: \$schema=(.*)", file.read_text())[1]
    assert "converters" in json.loads((file.parent / schema).read_bytes())["properties"]
    file.write_text(re.sub(r"(?m)^# (rewrites:|  +- |    )", r"\1", file.read_text()))
    assert "3 examples run, 0 problems" in convkit("check", file.parent)
    assert "exists already" in convkit("init", file.parent, status=1)


@pytest.mark.parametrize(
    ("rule", "shrunk"),
    [
        ("converters: [{op: Softplus, emit: LOG(1 + EXP(X))}]", "in -100..100"),
        ("converters: [{op: Softmax, since: 13, ignores: axis, emit: SOFTMAX(input)}]", "axis: "),
        ("rewrites: [{name: a, match: 'MINIMUM(ABS(x), 6)', emit: ABS(x)}]", "f32["),
    ],
)
def test_fuzzing_gives_an_example_that_fails(tmp_path, rule, shrunk):
    (finding,), _ = fuzz_rules(load_rules([pack(tmp_path, rule)]), 200)
    example = finding.rpartition("add this example: - ")[2]
    assert shrunk in example
    (again,), _ = check_rules(load_rules([pack(tmp_path, f"{rule[:-2]}, examples: [{example}]}}]")]))
    assert "example 1" in again


def test_fuzzing_a_right_rule_finds_nothing():
    findings, tally = fuzz_rules(load_rules(), 15, ["Softplus"])
    assert (findings, tally["right"] + tally["refused"]) == ([], 15)


def test_a_version_must_be_a_number(tmp_path):
    with pytest.raises(RuleError, match="the `version` of TANH"):
        convert(model("(float[2] x) => (y) { y = Tanh(x) }"), rules=pack(tmp_path, "ops: {TANH: {version: \"'a'\"}}"))


def test_explain(convkit, tmp_path):
    graph = "(float[1, 3, 8, 8] x) => (y, z) { c = Conv(x, w) r = Relu(c) y = Neg(r) z = Cos(r) }"
    source = saved(model(graph, w=(4, 3, 3, 3)), tmp_path)
    rules = pack(
        tmp_path,
        """
        converters: [{op: Relu, when: rank(X) == 1, emit: X}]
        rewrites: [{name: shy, match: NEG(x), when: rank(x) == 2, emit: x}]
        """,
    )
    printed = convkit("explain", rules, source)
    for line in [
        r"Relu `r`\n  passed over +`rank\(X\) == 1` does not hold .*mine.yaml:2\)\n  rule +rules/onnx/.*yaml:\d+",
        r"rewritten .* CONV_2D RELU -> CONV_2D, now under Relu `r`",
        r"not rewritten `shy` matches, but `rank\(x\) == 2` does not hold",
        r"stays because it lies between an input .* and CONV_2D",
        r"stays because it lies between CONV_2D .* and an output",
    ]:
        assert re.search(line, printed), printed
    assert re.findall(r"(?m)^\w+", convkit("explain", source, "--node", "z", "--node", "Neg")) == ["Neg", "Cos"]
    assert "did you mean `Conv`" in convkit("explain", source, "--node", "Convv", status=2)
    assert not list(tmp_path.glob("*.tflite"))


def test_explain_shows_nested_nodes_and_what_came_before_a_refusal(convkit, tmp_path):
    function = '<domain: "acme", opset_import: ["": 20]> F(a) => (b) { b = Tanh(a) }'
    source = saved(model(f"(float[2] x) => (y) {{ f = acme.F(x) y = acme.Odd(f) }} {function}"), tmp_path)
    printed = convkit("explain", source, status=1)
    assert all(words in printed for words in ["its function body", "Tanh `b` in F `f`", "op: acme.Odd"])


def test_ops_follows_the_rules(convkit, tmp_path):
    rules = pack(tmp_path, "converters: [{op: acme.A, inputs: [X], when: rank(X) == 2, emit: X}]")
    assert "| acme.A | all | `rank(X) == 2` |" in convkit("ops", rules)
    assert "`tflite`" not in convkit("ops", "--target", "timvx")
    assert "CONV_2D(x, filter, bias=None" in convkit("ops", "--op", "CONV_2D")
    assert "did you mean `window_pads`" in convkit("ops", "--op", "window_pad", status=2)
