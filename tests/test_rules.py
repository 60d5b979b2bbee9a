"""Every example of every rule: on the executor against ONNX Runtime, and then in LiteRT."""

import pytest
from litert import assert_litert_agrees

from convkit import load_rules
from convkit.examples import check_rules

RULES = load_rules()


def in_litert(example, conversion):
    assert_litert_agrees(conversion.content, example.model, example.data)


@pytest.mark.parametrize("name", [*RULES.converters, *(body.entry["name"] for body in RULES.rewrites)])
def test_examples_pass_and_reach_every_case(name):
    findings, examples = check_rules(RULES, [name], also=in_litert)
    assert not findings, "\n".join(findings)
    assert examples > 0
