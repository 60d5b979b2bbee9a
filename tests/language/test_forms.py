"""Records, mappings, constants, and `match` in a body."""

import re

import pytest
from support.models import converted, model, pack

from convkit import RuleError, load_rules
from convkit.builder import Builder, Workspace
from convkit.ir import Tensor
from convkit.language.evaluation.bodies import evaluate
from convkit.language.evaluation.scope import Scope
from convkit.language.evaluation.values import Refusal

PACK = """
constants:
  LIMIT: 2 ** 4
  ROWS: [[1, LIMIT], [0.5, -1]]
  STEPS: {twice: "lambda n: 2 * n", 3: record(size=LIMIT)}
macros:
  source(x):
    cases:
      - {match: {x: NEG(NEG(x))}, emit: "['nested', x]"}
      - {match: {x: "MUL(a, b)"}, when: fixed(a), emit: "['scaled', b]"}
      - match: {x: ["ADD(a, 1)", "SUB(a, b)"], a: "unary(y)"}
        emit: "['alternative', unary(y), b]"
      - let: {first: "x[0] if is_list(x) else None", result: "['let', y]"}
        match: {first: ABS(y)}
        emit: result
      - emit: None
converters:
  - op: Relu
    cases:
      - {match: {X: ABS(y)}, emit: ABS(y)}
      - emit: RELU(X)
  - op: Softsign
    let:
      start: record(turn=0, total=input * 0, name='sum')
      step(s): record(name=s.name, total=s.total + input, turn=s.turn + 1)
      thrice: "loop(lambda s: s.turn < 3, step, start).total"
      parts: |
        branch(shape(input)[0] > 2, lambda: record(top=thrice, low=ABS(input) + 1),
               lambda: record(low=1 + ABS(input), top=input * 3))
    emit: parts.top / 3 / parts.low
  - op: CumSum
    ignores: axis
    let:
      step(s, row): record(s, total=s.total + row)
    emit: scan(step, record(total=x[0] * 0), x)[1]
rewrites:
  - name: even
    match: COS(x)
    cases:
      - {match: {x: NEG(y)}, emit: COS(y)}
"""


@pytest.fixture(scope="module")
def rules(tmp_path_factory):
    return load_rules([pack(tmp_path_factory.mktemp("forms"), PACK)])


def value(rules, text):
    x = Tensor("f32", (2, 3))
    return evaluate(text, Scope(Builder(Workspace(rules), inputs=[x]), {"x": x}))


@pytest.mark.parametrize(
    "text",
    [
        "record(record(a=1, b=2), b=3) == record(b=3, a=1) != record(a=1, b=4)",
        "[r.a for r in [record(a=i) for i in range(2)]] == [0, 1]",
        "fold(lambda r, i: record(r, n=r.n + i), record(n=0), [1, 2]).n == 3",
        "{k: v + 1 for k, v in items({'a': 1, **{'b': 2}})} == {'b': 3, 'a': 2}",
        "[k for k in STEPS] == ['twice', 3] and 3 in STEPS and 'thrice' not in STEPS",
        "STEPS['twice'](STEPS[3].size) == 32 and record(f=pick).f([5, 6], [1]) == [6]",
        "ROWS == [[1, 16], [0.5, -1]] and ROWS is ROWS",
        "source(NEG(NEG(x))) == ['nested', x]",
        "source(MUL(x, 3)) == source(MUL(3, x)) == ['scaled', x]",
        "source(ADD(EXP(x), 1)) == ['alternative', EXP(x), None]",
        "source(SUB(SIN(x), x)) == ['alternative', SIN(x), x]",
        "source([ABS(x)]) == ['let', x]",
        "[source(x), source(ADD(x, 1)), source(None)] == [None] * 3",
    ],
)
def test_holds(rules, text):
    assert value(rules, text) is True


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("record(size=1, start=2).sise", "no field `sise`; its fields are size, start"),
        ("record(record(size=1), start=2)", "no field `start`; its fields are size"),
        ("STEPS['thrice']", "no key 'thrice'; the keys are 'twice', 3"),
        ("x.size", "only a record has fields"),
    ],
)
def test_refusal_lists_what_exists(rules, text, words):
    with pytest.raises(Refusal, match=re.escape(words)):
        value(rules, text)


def test_match_in_a_converter_and_in_a_rewrite(rules):
    proto = model("(float[3] x) => (y) { a = Abs(x) r = Relu(a) n = Neg(r) y = Cos(n) }")
    assert set(converted(proto, rules=rules).ops) - {"RESHAPE"} == {"ABS", "COS"}


def test_records_pass_through_branch_and_loop(rules):
    ops = converted(model("(float[n, 3] x) => (y) { y = Softsign(x) }"), rules=rules).ops
    assert ops["WHILE"] == ops["IF"] == 1


@pytest.mark.parametrize("rows", ["4", "n"])
def test_scan_carries_a_record(rules, rows):
    proto = model(f"(float[{rows}, 3] x) => (y) {{ axis = Constant<value_int=0>() y = CumSum(x, axis) }}")
    assert ("WHILE" in converted(proto, rules=rules).ops) == (rows == "n")


def test_constants_in_a_target_and_the_op_table(tmp_path):
    text = """
    constants: {LIMIT: 4}
    ops: {Twice: {custom: true, traits: [unary], requires: count(x) < LIMIT, means: x * LIMIT / 2}}
    converters: [{op: Relu, emit: Twice(RELU(X)) / 2}]
    targets: {small: {extends: gpu, accepts: {RELU: {needs: {few elements: count(x) < LIMIT}}}}}
    """
    proto = model("(float[1, 3] x) => (y) { y = Relu(x) }")
    assert converted(proto, rules=pack(tmp_path, text), target="small").ops["RELU"] == 1


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("macros: {f(): record(breadth=1).bredth}", "did you mean `breadth`"),
        ("constants: {A: [B]}", "unknown name `B`"),
        ("constants: {A: A + 1}", "depends on itself"),
        ("constants: {rank: 1}", "already a function"),
        ("macros: {f(x): {match: {z: NEG(y)}, emit: y}}", "unknown name `z`"),
        ("macros: {f(x): {match: {x: NEGG(y)}, emit: y}}", "did you mean `NEG`"),
        ("macros: {f(x): {match: {x: NEG(y)}, let: {y: 1}, emit: y}}", "both in the pattern"),
    ],
)
def test_mistake_is_found_at_load(tmp_path, text, words):
    with pytest.raises(RuleError, match=rf"(?s)mine.yaml:2: .*{words}"):
        load_rules([pack(tmp_path, text)])
