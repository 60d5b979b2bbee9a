"""Long float sums, against the same sums in float64. Added term after term, they would be off by 1e-3 or more."""

import numpy as np
import pytest
from onnx import numpy_helper
from support.litert import KERNEL_SETS, run_litert
from support.text_models import converted, floats, kinds, parse

import convkit

LONG = 2**19 + 3
PICTURE = (1, 2, 720, 1280)


def bright(*shape):
    """Nearly equal terms are all rounded the same way."""
    return np.where(np.random.default_rng(0).random(shape) < 0.05, 14.74, 180.565).astype(np.float32)


def standardized(x):
    return (x - x.mean((2, 3), keepdims=True)) / x.std((2, 3), keepdims=True) + 1


def reduced(op, axes):
    return f"a = Constant<value_ints = {axes}>() y = Reduce{op}<keepdims = 0>(x, a)"


SUMS = {
    "open picture": ("1, 2, h, w", PICTURE, "y = GlobalAveragePool(x)", lambda x: x.mean((2, 3), keepdims=True)),
    "channels last": ("720, 1280, 2", (720, 1280, 2), reduced("Sum", [0, 1]), lambda x: x.sum((0, 1))),
    "open length": ("n, t, 2", (1, LONG, 2), reduced("Mean", [1]), lambda x: x.mean(1)),
    "whole batch": ("n, t", (2, LONG), reduced("SumSquare", [0, 1]), lambda x: (x * x).sum()),
    "no divisor": (f"{LONG}, 2", (LONG, 2), reduced("L2", [0]), lambda x: np.sqrt((x * x).sum(0))),
    "norm": (
        "1, 2, h, w",
        PICTURE,
        "s = Constant<value_floats = [1.0, 1.0]>() y = InstanceNormalization(x, s, s)",
        standardized,
    ),
    "window": (
        "1, 2, 720, 1280",
        PICTURE,
        "y = AveragePool<kernel_shape = [720, 640], strides = [720, 640]>(x)",
        lambda x: x.reshape(1, 2, 1, 720, 2, 640).mean((3, 5)),
    ),
    "gram matrix": ("2, t", (2, LONG), "z = Transpose(x) y = MatMul(x, z)", lambda x: x @ x.T),
}


def assert_accurate(model, x, want, path, **options):
    convkit.convert(model, path, validate=False, **options)
    for kernels in KERNEL_SETS:
        np.testing.assert_allclose(run_litert(path, [x], kernels)[0], want, rtol=1e-4, err_msg=kernels)


def model_of(sizes, body, want):
    result = f"float[{', '.join('?' * want.ndim)}]" if want.ndim else "float"
    return parse(f"(float[{sizes}] x) => ({result} y) {{ {body} }}")


@pytest.mark.parametrize(("sizes", "shape", "body", "exact"), SUMS.values(), ids=SUMS)
def test_a_long_sum_does_not_drift(sizes, shape, body, exact, tmp_path):
    x = bright(*shape)
    want = exact(x.astype(np.float64))
    assert_accurate(model_of(sizes, body, want), x, want, tmp_path / "m.tflite")


@pytest.mark.parametrize("name", ["channels last", "no divisor"])
def test_a_long_sum_does_not_drift_on_a_microcontroller(name, tmp_path):
    sizes, shape, body, exact = SUMS[name]
    x = bright(*shape)
    want = exact(x.astype(np.float64))
    assert_accurate(model_of(sizes, body, want), x, want, tmp_path / "m.tflite", target="micro")


def test_a_layer_that_averages_does_not_drift(tmp_path):
    x, weights = bright(2, LONG), np.full((LONG, 2), 1 / LONG, np.float32)
    want = x.astype(np.float64) @ weights
    model = model_of(f"2, {LONG}", "y = MatMul(x, w)", want)
    model.graph.initializer.append(numpy_helper.from_array(weights, "w"))
    assert_accurate(model, x, want, tmp_path / "m.tflite")


def test_blocks_suit_every_length():
    shapes = [(2, 5, 3), (2, 0, 3), (0, 4, 3), (1, 1, 3), (1, 512, 3), (2, 513, 3), (1, 1024, 3)]
    text = f"(float[n, t, 3] x) => (float[n, 3] y) {{ {reduced('Sum', [1])} }}"
    converted(text, *({"x": floats(*shape)} for shape in shapes))


def test_short_sums_and_attention_stay_whole():
    pool = "(float[n, 2, 112, 112] x) => (float[n, 2, 1, 1] y) { y = GlobalAveragePool(x) }"
    assert kinds(converted(pool, {"x": floats(1, 2, 112, 112)})) == ["MEAN"]
    step = "(float[2, 1, t] s, float[2, t, 4] v) => (float[2, 1, 4] y) { p = Softmax(s) y = MatMul(p, v) }"
    assert "PAD" not in kinds(converted(step, {"s": floats(2, 1, 6), "v": floats(2, 6, 4)}))
