"""A quick, seeded share of what benchmarks/differential.py runs at scale."""

from random import Random

import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from random_graphs import random_case
from verdicts import outcome

from convkit import load_rules

RULES = load_rules()


@settings(max_examples=150, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.randoms(use_true_random=False, note_method_calls=False).map(random_case))
def test_a_random_graph_gives_the_same_results_in_litert(case):
    verdict, reason = outcome(case, rules=RULES)
    assume(verdict != "no answer")
    assert verdict == "right", reason


@pytest.mark.parametrize("target", ["timvx", "neuropilot"])
@pytest.mark.parametrize("seed", range(5))
def test_a_random_graph_gives_the_same_results_for_an_npu(target, seed):
    assert outcome(random_case(Random(seed)), RULES, target) == ("right", "")
