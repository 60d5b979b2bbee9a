"""A quick, seeded share of what benchmarks/differential.py runs at scale."""

from random import Random

import numpy as np
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from models import model
from random_graphs import random_case
from verdicts import outcome, run_in_micro

from convkit import convert, load_rules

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


def test_micro_takes_a_reshape_to_a_scalar():
    pytest.importorskip("tflite_micro")
    proto = model("(float[2, 3] x) => (y) { y = ReduceMean<keepdims = 0>(x) }")
    conversion = convert(proto, rules=RULES, target="micro")
    (mean,) = run_in_micro(conversion, [np.float32([[1, 2, 3], [4, 5, 6]])])
    assert (mean.shape, mean.item()) == ((), 3.5)
