"""Every example of every rule: on the executor against ONNX Runtime, and then in LiteRT."""

import shutil

import pytest
from support.litert import assert_litert_agrees

from convkit import RuleError, load_rules
from convkit.examples import check_rules
from convkit.language import loading

RULES = load_rules()


def test_the_packaged_rules_pass_the_checks_that_their_fingerprint_skips(tmp_path, monkeypatch):
    assert loading.CHECKED.read_text().split() == [loading.fingerprint(loading.BUILTIN)], (
        "run `python3 scripts/dev.py renew`"
    )
    (tmp_path / "none").touch()
    monkeypatch.setattr(loading, "CHECKED", tmp_path / "none")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert load_rules().packs == RULES.packs


def test_an_edited_copy_of_the_packaged_rules_is_checked(tmp_path):
    copy = shutil.copytree(loading.BUILTIN, tmp_path / "rules")
    with (copy / "std" / "lists.yaml").open("a") as file:
        file.write("  mine(x): missing(x)\n")
    with pytest.raises(RuleError, match="unknown function, macro or op `missing`"):
        load_rules([copy])


def in_litert(example, conversion):
    assert_litert_agrees(conversion.content, example.model, example.data)


@pytest.mark.parametrize("name", [*RULES.converters, *(body.name for body in RULES.rewrites)])
def test_examples_pass_and_reach_every_case(name):
    warnings = []
    findings, examples = check_rules(RULES, [name], also=in_litert, warn=warnings.append)
    findings += [warning for warning in warnings if "not bit-exact" in warning]
    assert not findings, "\n".join(findings)
    assert examples > 0
