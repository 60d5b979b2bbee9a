"""Patterns that exporters write into whole networks."""

import numpy as np
from onnx import numpy_helper, parser

from convkit import convert
from convkit.validate.compare import ONE_STEP, compare


def model_of(text, **weights):
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["": 19]> g {text}')
    for name, shape in weights.items():
        array = np.random.default_rng(0).standard_normal(shape, np.float32)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def test_sizes_stay_known_after_an_unpadded_convolution():
    model = model_of(
        """(float[n, 1, h, w] x) => (float[?, ?] y) {
            a = Conv <strides = [5, 5]> (x, k)
            y = Flatten <axis = 2> (a)
        }""",
        k=(2, 1, 10, 10),
    )
    assert "?" not in str(convert(model).outputs[0].shape)


def test_an_output_size_that_the_exporter_works_out_again_is_the_same_size():
    model = model_of(
        """(float[1, 1, w] x) => (float[1, 2, ?] y) <int64[1] one = {1}, int64[1] four = {4}, int64[2] lead = {1, 2}> {
            a = Conv <strides = [4], pads = [3, 3]> (x, k)
            width = Shape <start = 2> (x)
            less = Sub (width, one)
            steps = Div (less, four)
            length = Add (steps, one)
            target = Concat <axis = 0> (lead, length)
            y = Reshape (a, target)
        }""",
        k=(2, 1, 7),
    )
    assert "max" not in str(convert(model).outputs[0].shape)


def test_sizes_that_broadcast_are_not_taken_as_equal():
    model = model_of(
        """(float[n] a, float[m] b) => (float[?] y, bool[1] equal) {
            y = Add (a, b)
            first = Shape (a)
            second = Shape (b)
            equal = Equal (first, second)
        }"""
    )
    assert convert(model, data={"a": np.ones(1, np.float32), "b": np.ones(3, np.float32)}).validation.samples == 1


def test_validation_finds_sizes_of_which_one_is_the_sum_of_the_others():
    model = model_of(
        """(float[n, new] x, float[n, total] mask, float[n, past] cache) => (float[n, ?] y)
        <int64 zero = {0}, int64 one = {1}> {
            both = Concat <axis = 1> (cache, x)
            sizes = Shape (both)
            length = Gather (sizes, one)
            places = Range (zero, length, one)
            picked = Gather <axis = 1> (mask, places)
            y = Mul (both, picked)
        }"""
    )
    assert convert(model).validation.samples == 2 + 3  # a tiny model gets three more


def test_half_precision_may_overflow_in_the_source_alone():
    want = np.array([-np.inf, -65504, 1], np.float16)
    assert not compare(np.array([-65530, -65504, 1], np.float32), want, ONE_STEP).share_outside
    assert compare(np.array([-60000, -65504, 1], np.float32), want, ONE_STEP).share_outside


def test_only_values_far_above_all_others_are_taken_for_a_mask():
    spectrum = np.concatenate([np.full(30, 1e-5), np.linspace(1, 40, 70)]).astype(np.float32)
    assert not compare(spectrum + np.float32(1e-3), spectrum, ONE_STEP).share_outside
    scores = np.concatenate([np.full(30, -1e9), np.linspace(0.01, 1, 70)]).astype(np.float32)
    assert compare(scores + np.float32(0.1), scores, ONE_STEP).share_outside


def test_validation_avoids_sizes_at_which_the_source_divides_by_zero():
    model = model_of(
        """(float[1, 1, 4, w] x, float[1, 2, 2, 2] places) => (float[1, 1, 2, 2] y)
        <int64[1] one = {1}, int64[1] step = {64}> {
            width = Shape <start = 3> (x)
            coarse = Div (width, step)
            last = Sub (coarse, one)
            real = Cast <to = 1> (last)
            grid = Div (places, real)
            y = GridSample (x, grid)
        }"""
    )
    assert convert(model).validation.samples == 2 + 3


def test_validation_tries_long_inputs_when_no_short_one_runs():
    model = model_of(
        """(float[1, n] x) => (float[2, 1] y) <int64[1] place = {1500}> {
            missing = IsNaN (x)
            others = Not (missing)
            found = NonZero (others)
            picked = Gather <axis = 1> (found, place)
            y = Cast <to = 1> (picked)
        }"""
    )
    assert convert(model).validation.samples == 2


def test_a_pattern_matches_a_constant_rounded_to_half_precision():
    model = model_of(
        """(float16[2, 8] x) => (float16[2, 8] y) {
            scaled = Div (x, root)
            curve = Erf (scaled)
            lifted = Add (curve, one)
            gated = Mul (x, lifted)
            y = Mul (gated, half)
        }"""
    )
    for name, value in {"root": 2**0.5, "one": 1, "half": 0.5}.items():
        model.graph.initializer.append(numpy_helper.from_array(np.array(value, np.float16), name))
    assert set(convert(model).ops) == {"CAST", "DEQUANTIZE", "GELU"}


def test_codes_that_flip_inside_a_quantized_recurrence_raise_no_alarm():
    random = np.random.default_rng(0)
    model = model_of(
        """(int64[200, 4] ids) => (float[200, 1, 4, 64] y)
        <float[1] scale = {0.001}, int8[1] zero = {0}> {
            x = Gather (table, ids)
            y = com.microsoft.DynamicQuantizeLSTM <hidden_size = 64>
                (x, w, r, "", "", "", "", "", scale, zero, scale, zero)
        }""",
        table=(100, 64),
    )
    model.opset_import.add(domain="com.microsoft", version=1)
    for name in "wr":
        model.graph.initializer.append(numpy_helper.from_array(random.integers(-127, 128, (1, 64, 256), np.int8), name))
    assert "compared node by node" in convert(model, min_sqnr=200).notes[-1]  # so it keeps the exact arithmetic
