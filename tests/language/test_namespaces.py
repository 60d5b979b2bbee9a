"""Private names, hooks, standard macros, and the released rules as a pack."""

import ast
import io
import subprocess
import tarfile
from pathlib import Path

import pytest
from support.models import converted, model, noise, pack

import convkit
from convkit import RuleError, UnsupportedError, convert, load_rules
from convkit.language.evaluation.functions import FUNCTIONS
from convkit.language.hooks import HOOKS
from convkit.report.support import entry_of, support_table

RULES = load_rules()
PACKAGE = Path(convkit.__file__).parent
RELEASED = "d3bb632"


def test_two_packs_use_one_private_name(tmp_path):
    text = "constants: {_GAIN: %s}\nmacros: {_step(x): %s(x * _GAIN)}\nconverters: [{op: %s, emit: _step(input)}]"
    first = pack(tmp_path, text % (1, "SIN", "Sin"), "first")
    second = pack(tmp_path, text % (-1, "COS", "Cos"), "second", extends=False)
    assert converted(model("(float[2, 3] x) => (s, c) { s = Sin(x) c = Cos(x) }"), rules=[first, second]).ops["SIN"]


def test_another_file_cannot_call_a_private_macro(tmp_path):
    rules = pack(tmp_path, "macros: {_step(x): x}")
    (rules / "other.yaml").write_text("macros: {f(x): _step(x)}")
    with pytest.raises(RuleError, match=r"(?s)other.yaml:1: unknown .*`_step`.*private to another file"):
        load_rules([rules])


def test_messages_show_a_private_name_as_written(tmp_path):
    text = "macros: {_is_long(x): count(x) > 9}\nconverters: [{op: acme.Act, inputs: [X], when: %s, emit: X}]"
    with pytest.raises(UnsupportedError, match=r"`_is_long\(X\)` does not hold"):
        convert(model("(float[3] x) => (float[3] y) { y = acme.Act(x) }"), rules=pack(tmp_path, text % "_is_long(X)"))
    with pytest.raises(RuleError, match="did you mean `_is_long`"):
        load_rules([pack(tmp_path, text % "_is_lang(X)")])


@pytest.mark.parametrize(
    ("heading", "place"), [("transposed(m)", r"hook .* at rules/tflite/\w+.yaml:\d+"), ("pick(m)", r"lists.yaml:\d+")]
)
def test_a_replacement_keeps_the_signature(tmp_path, heading, place):
    with pytest.raises(RuleError, match=f"mine.yaml:2: .*another signature.*{place}"):
        load_rules([pack(tmp_path, f"macros: {{{heading}: m}}")])


def test_the_hooks_are_what_the_engine_calls():
    texts, called = set(), set()
    for file in (file for file in PACKAGE.rglob("*.py") if file.name != "hooks.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.Constant):
                texts.add(node.value)
            elif isinstance(node, ast.Call):
                name = getattr(node.func, "attr", getattr(node.func, "id", ""))
                arguments = {"call": node.args[:1], "macro_ops": node.args[2:3]}.get(name, [])
                called.update(argument.value for argument in arguments if isinstance(argument, ast.Constant))
    called |= {name for name in RULES.macros if "_" in name and name in texts}  # some are passed on before the call
    assert called - FUNCTIONS.keys() <= HOOKS.keys() <= texts
    assert [RULES.macros[name].heading for name in HOOKS] == [heading for heading, _ in HOOKS.values()]


def test_every_public_macro_is_described():
    table = support_table(RULES, "tflite")
    for name, macro in RULES.macros.items():
        if not name.startswith("_"):
            assert macro.about.endswith("."), f"`{name}` needs an `about`, or a leading underscore"
            assert f"`{macro.heading}`" in table
            assert macro.about in entry_of(RULES, name)


def test_the_released_rules_stand_alone(tmp_path):
    try:
        command = ["git", "archive", RELEASED, "rules"]
        archive = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("git does not have the released commit")
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(tmp_path, filter="data")
    rules = load_rules([tmp_path / "rules"])
    proto = model("(float[1, 2, 6, 6] x) => (y) { c = Conv<pads=[1, 1, 1, 1]>(x, w) y = Relu(c) }", w=(3, 2, 3, 3))
    assert converted(proto, rules=rules).ops["CONV_2D"] == 1
    assert convert(proto, rules=rules, quantize="int8", data={"x": noise(1, 2, 6, 6)}).ops["CONV_2D"] == 1
    recurrent = model("(float[t, n, 3] x) => (y) { y = GRU<hidden_size=2>(x, w, r) }", w=(1, 6, 3), r=(1, 6, 2))
    assert converted(recurrent, rules=rules).ops["WHILE"]
