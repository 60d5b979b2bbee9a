"""A quick, seeded share of what benchmarks/differential.py runs at scale."""

from itertools import islice
from random import Random

import numpy as np
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from support.models import model, noise, pack
from support.random_graphs import Case, random_case
from support.verdicts import SETTINGS, outcome, run_in_micro
from support.wide_graphs import wide_case

from convkit import convert, load_rules

RULES = load_rules()


@settings(max_examples=150, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.randoms(use_true_random=False, note_method_calls=False).map(random_case))
def test_a_random_graph_gives_the_same_results_in_litert(case):
    verdict, reason = outcome(case, rules=RULES)
    assume(verdict != "no answer")
    assert verdict == "right", reason


@pytest.mark.parametrize("setting", SETTINGS[1:])
def test_random_graphs_give_the_same_results_for_each_target_and_quantization(setting):
    if setting.startswith("micro"):
        pytest.importorskip("tflite_micro")
    outcomes = (outcome(random_case(Random(f"{setting} {n}")), RULES, *setting.split(":")) for n in range(12))
    converted = (x for x in outcomes if x[0] not in ("refused", "no answer"))
    assert list(islice(converted, 2)) == [("right", "")] * 2


@pytest.mark.parametrize("setting", ["gna", "ethos-u55", "tflite:int4"])
def test_a_wrong_rule_is_told_from_a_quantization_error(setting, tmp_path):
    proto = model("(float[4, 16] x) => (y) { h = MatMul(x, w) y = LeakyRelu<alpha = 0.2>(h) }", w=(16, 16))
    case = Case(proto, [{"x": noise(4, 16)}] * 2, "onnx")
    wrong = load_rules([pack(tmp_path, "converters: [{op: LeakyRelu, emit: 'LEAKY_RELU(X, alpha=1 - alpha)'}]")])
    # Even without validation, the SQNR is that against the source.
    assert [outcome(case, rules, *setting.split(":"))[0] for rules in (RULES, wrong)] == ["right", "refused"]


def test_a_quantized_resize_of_open_size_picks_the_same_pixels():
    resize = 'Resize<axes = [2, 3], nearest_mode = "floor">(x, "", "", s)'
    proto = model(f"(float[1, 2, h, w] x) => (y) <int64[2] s = {{7, 2}}> {{ y = {resize} }}")
    feeds = [{"x": noise(1, 2, 3, 5)}, {"x": noise(1, 2, 5, 6)}]
    assert outcome(Case(proto, feeds, "onnx"), RULES, "tflite", "int16x8") == ("right", "")


def test_micro_gets_a_relu6_on_the_scale_of_its_input():
    pytest.importorskip("tflite_micro")
    proto = model("(float[4, 8] x) => (y, z) <float a = {0}, float b = {6}> { y = Clip(x, a, b) z = Tanh(x) }")
    assert outcome(Case(proto, [{"x": noise(4, 8)}], "onnx"), RULES, "micro", "int8") == ("right", "")


def test_micro_takes_a_reshape_to_a_scalar():
    pytest.importorskip("tflite_micro")
    proto = model("(float[2, 3] x) => (y) { y = ReduceMean<keepdims = 0>(x) }")
    conversion = convert(proto, rules=RULES, target="micro")
    (mean,) = run_in_micro(conversion, [np.float32([[1, 2, 3], [4, 5, 6]])])
    assert (mean.shape, mean.item()) == ((), 3.5)


@pytest.mark.parametrize("seed", range(40))
def test_a_random_graph_with_wide_ranging_values_gives_the_same_results(seed):
    assert outcome(wide_case(Random(f"wide {seed}")), RULES) in [("right", ""), ("no answer", "the source overflows")]
