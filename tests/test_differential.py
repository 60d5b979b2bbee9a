"""A quick, seeded share of what benchmarks/differential.py runs at scale."""

from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from random_graphs import outcome, random_case

from convkit import load_rules

RULES = load_rules()


@settings(max_examples=150, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.randoms(use_true_random=False, note_method_calls=False).map(random_case))
def test_a_random_graph_gives_the_same_results_in_litert(case):
    verdict, reason = outcome(case, rules=RULES)
    assume(verdict != "no answer")
    assert verdict == "right", reason
