"""Quantized files stay right at sizes far from those of their samples, and at large fixed ones."""

import re

import numpy as np
import pytest
from support.models import model, noise
from support.quantized import (
    answers,
    assert_bit_exact,
    decibels,
    float_ops,
    graph_of,
    quantized,
    results,
    sqnr,
    weights,
)

from convkit import load_rules
from convkit.ir import QParams
from convkit.language.specs.quantization import QuantizationSpec
from convkit.quantize.materialize.constants import quantize_layer
from convkit.quantize.materialize.weights import QuantizedWeights

RISING = np.linspace(0.5, 20, 512, dtype=np.float32)[:, None]
CONSTANTS = {
    **{name: weights(8, 8, seed=seed) for seed, name in enumerate(["first", "last", "keys"])},
    **{name: np.array([value]) for name, value in {"zeros": 0, "ones": 1, "twos": 2}.items()},
    "zero": np.int64(0),
    "one": np.int64(1),
    "tiny": np.float32(1e-9),
    "gains": np.ones(8, np.float32),
    "filter": weights(2, 2, 1, 1),
    "scale": np.ones(2, np.float32),
    "bias": np.zeros(2, np.float32),
    "even": noise(512, 8).clip(-2, 2),
    "rising": noise(512, 8) * RISING,
    **{name: np.float32([1, 1, 1, by]) for name, by in {"double": 2, "triple": 3, "uneven": 1.3}.items()},
}
LENGTH = "sizes = Shape(x) t = Gather(sizes, one) length = Cast <to = 1> (t) places = Range(zero, t, one)"


def built(inputs, rank, nodes, **more):
    used = {name: value for name, value in CONSTANTS.items() if re.search(rf"[( ]{name}[,)]", nodes)}
    return model(f"({inputs}) => (float[{', '.join('?' * rank)}] y) {{ {nodes} }}", **used, **more)


def bright(count, *shape, seed=0):
    """Samples whose mean lies near the end of their range, so that sums are as large as they get."""
    return [{"x": np.minimum(1 - i % 4 / 10 + noise(*shape, seed=[seed, i]) / 8, 1)} for i in range(count)]


def sequences(count, length, seed=0):
    return [{"x": noise(1, length, 8, seed=[seed, i]) + noise(8, seed=i % 4)} for i in range(count)]


def computed_in_float(conversion):
    return set(float_ops(conversion)) - {"SHAPE", "QUANTIZE"}


def layers_are_integer(conversion):
    return all(op.is_quantized for op in graph_of(conversion).ops if op.kind == "FULLY_CONNECTED")


@pytest.mark.parametrize("mode", ["int8", "int16x8"])
def test_an_instance_norm_holds_on_pictures_of_any_size(mode):
    proto = built("float[1, 2, h, w] x", 4, "a = Conv(x, filter) y = InstanceNormalization(a, scale, bias)")
    conversion = quantized(proto, mode, data=bright(8, 1, 2, 24, 24), validate=False)
    assert not computed_in_float(conversion)
    for size in (4, 450):
        assert sqnr(conversion, proto, bright(1, 1, 2, size, size, seed=1)) > 25


@pytest.mark.parametrize("shape", ["1, 1, t", "1, 1, 200003"])
def test_a_mean_along_one_long_axis(shape):
    proto, data = built(f"float[{shape}] x", 3, "y = GlobalAveragePool(x)"), bright(2, 1, 1, 200003)
    conversion = quantized(proto, "int16x8", data=bright(4, 1, 1, 50) if "t" in shape else data, validate=False)
    assert not computed_in_float(conversion)
    assert sqnr(conversion, proto, data) > 70
    assert_bit_exact(conversion, data[:1])


def test_a_pool_of_many_channels_cannot_wrap_in_8_bits_and_stays_one_op():
    proto = built("float[n, 256, h, w] x", 4, "y = GlobalAveragePool(x)")
    conversion = quantized(proto, data=bright(4, 1, 256, 3, 3), validate=False)
    assert [op.kind for op in graph_of(conversion).ops].count("MEAN") == 1


@pytest.mark.parametrize(
    ("shape", "nodes", "mode"),
    [
        ((1, 1, 400, 400), "y = AveragePool <kernel_shape = [390, 390], strides = [10, 10]> (x)", "int16x8"),
        ((1, 160000), "y = ReduceSum(x, ones)", "int16x8"),
        ((1, 40000), "z = Transpose(x) y = MatMul(x, z)", "int8"),
        ((1, 20000), "y = LogSoftmax(x)", "int8"),
        ((1, 1, 1, 120000), "y = Softmax(x)", "int16x8"),
        ((1, 1, 1, 2000), 'y = Resize <mode = "linear"> (x, , triple)', "int8"),
    ],
    ids=["pool", "sum", "product", "log-softmax", "softmax", "resize"],
)
def test_large_fixed_sizes_stay_on_integers(shape, nodes, mode):
    proto, data = built(f"float{list(shape)} x", len(shape), nodes), bright(1, *shape)
    conversion = quantized(proto, mode, data=data, min_sqnr=None, validate=False)
    assert not computed_in_float(conversion)
    assert sqnr(conversion, proto, data) > 35


def test_a_layer_with_very_many_inputs_cannot_wrap():  # fitting such a layer in a model would take seconds
    layer = QuantizedWeights(values=np.full((1, 90000), 127, np.int8), scale=np.float32([[0.01]]), bias=None, bits=8)
    form, policy = QuantizationSpec(bias={"i8": "i32"}), load_rules().target.quantize
    filter = quantize_layer(layer, 0, QParams.from_range(0, 1, "i8"), form, policy)["filter"]
    assert filter.data.sum(dtype=np.int64) * 255 < 2**31
    np.testing.assert_allclose(filter.data * filter.quantization.scale, 1.27, rtol=0.02)


@pytest.mark.parametrize(("scales", "in_float"), [("double", False), ("triple", True), ("uneven", False)])
def test_a_resize_keeps_its_positions_on_wide_pictures(scales, in_float):
    nodes = f'a = Resize <mode = "linear"> (x, , {scales}) y = Conv(a, filter)'
    proto = built("float[1, 2, 2, w] x", 4, nodes)
    conversion = quantized(proto, data=bright(8, 1, 2, 2, 16), validate=False)
    assert ("RESIZE_BILINEAR" in float_ops(conversion)) == in_float
    assert "CONV_2D" not in float_ops(conversion)
    assert sqnr(conversion, proto, bright(1, 1, 2, 2, 3000, seed=1)) > 30


@pytest.mark.parametrize("width", ["w", "700"])
def test_a_nearest_resize_picks_the_same_elements_on_wide_pictures(width):
    nodes = 'y = Resize <coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"> (x, , many)'
    proto, data = built(f"float[1, 1, 1, {width}] x", 4, nodes, many=np.float32([1, 1, 1, 32])), bright(2, 1, 1, 1, 700)
    conversion = quantized(proto, data=data, validate=False)
    assert not computed_in_float(conversion)
    assert decibels(*results(conversion, data, "optimized"), *answers(proto, data)) > 40


@pytest.mark.parametrize(
    "nodes",
    [
        "y = ReduceSum(a, ones)",
        "y = LogSoftmax <axis = 1> (a)",
        "y = LpNormalization <axis = 1> (a)",
        "c = CumSum(a, one) y = MatMul(c, last)",
        "s = ReduceSum(a, ones) y = Tanh(s)",
        f"{LENGTH} root = Sqrt(length) y = Mul(a, root)",
        f"{LENGTH} p = Gather(rising, places) y = Add(a, p)",
    ],
    ids=["sum", "log-softmax", "unit-length", "running-sum", "saturated", "root-of-length", "rising-table"],
)
def test_what_follows_an_open_size_stays_in_float(nodes):
    proto = built("float[1, t, 8] x", 3, f"a = MatMul(x, first) {nodes}")
    conversion = quantized(proto, data=sequences(8, 8), min_sqnr=None, validate=False)
    assert min(sqnr(conversion, proto, sequences(2, length, seed=1)) for length in (2, 500)) > 25


@pytest.mark.parametrize(
    "nodes",
    [
        f"{LENGTH} s = ReduceSum(a, ones) z = Div(s, length)",
        "s = ReduceSum(a, ones) z = LayerNormalization(s, gains)",
        "k = MatMul(x, keys) u = Transpose <perm = [0, 2, 1]> (k) s = MatMul(a, u) p = Softmax(s) z = MatMul(p, a)",
        f"{LENGTH} c = Cast <to = 1> (places) u = Unsqueeze(c, ones) p = Div(u, length) z = Add(a, p)",
        f"{LENGTH} c = Cast <to = 1> (places) u = Unsqueeze(c, ones) p = Sin(u) z = Add(a, p)",
        f"{LENGTH} p = Gather(even, places) z = Add(a, p)",
    ],
    ids=["mean", "norm", "attention", "share-of-length", "sine", "even-table"],
)
def test_integers_resume_where_the_size_cancels(nodes):
    proto = built("float[1, t, 8] x", 3, f"a = MatMul(x, first) {nodes} y = MatMul(z, last)")
    conversion = quantized(proto, data=sequences(12, 8), min_sqnr=None, validate=False)
    assert layers_are_integer(conversion)
    assert sqnr(conversion, proto, sequences(2, 500, seed=1)) > 22


def test_a_masked_mean_whose_mask_names_its_length_otherwise():
    nodes = """a = MatMul(x, first) c = Cast <to = 1> (mask) m = Unsqueeze(c, twos) kept = Mul(a, m)
        total = ReduceSum(kept, ones) n = ReduceSum(m, ones) d = Max(n, tiny) z = Div(total, d) y = MatMul(z, last)"""
    proto = built("float[1, t, 8] x, int64[1, s] mask", 3, nodes)

    def masked(count, length):
        return [x | {"mask": np.int64(np.arange(length)[None] < 0.8 * length)} for x in sequences(count, length)]

    conversion = quantized(proto, data=masked(12, 10), validate=False)
    assert layers_are_integer(conversion)
    assert sqnr(conversion, proto, masked(4, 1000)) > 25


def test_an_open_batch_stays_on_integers():
    nodes = "a = MatMul(x, first) p = Softmax(a) s = ReduceSum(p, ones) y = MatMul(s, last)"
    proto = built("float[n, 4, 8] x", 3, nodes)
    assert not computed_in_float(quantized(proto, validate=False))
