"""What the examples in rules cannot see: results below their absolute tolerance, and distributions."""

import numpy as np
import onnx
import pytest
from support.litert import run_litert

from convkit import convert

DRAWS = 20_000


def computed(nodes, x, result="float"):
    """The result of `nodes` in LiteRT."""
    sizes = ",".join(map(str, x.shape))
    header = '<ir_version: 10, opset_import: ["": 29]>'
    model = onnx.parser.parse_model(f"{header} g (float[{sizes}] x) => ({result}[] y) {{ {nodes} }}")
    return run_litert(convert(model, validate=False).content, [x.astype(np.float32)])[0]


@pytest.mark.parametrize(
    ("op", "function"),
    [("Expm1", np.expm1), ("Log1p", np.log1p), ("Sinh", np.sinh), ("Asinh", np.arcsinh), ("Atanh", np.arctanh)],
)
def test_keeps_precision_near_zero(op, function):
    x = np.geomspace(1e-30, 0.9, 200) * [[1], [-1]]
    np.testing.assert_allclose(computed(f"y = {op}(x)", x), function(x), rtol=1e-5)


def test_softplus_keeps_precision_far_below_zero():
    x = np.linspace(-80, 0, 400)
    np.testing.assert_allclose(computed("y = Softplus(x)", x), np.log1p(np.exp(x)), rtol=5e-4)


@pytest.mark.parametrize(
    ("nodes", "mean", "deviation"),
    [
        ("y = RandomNormalLike<mean=3.0, scale=2.0, seed=1.0>(x)", 3, 2),
        ("y = RandomUniformLike<low=-1.0, high=5.0, seed=1.0>(x)", 2, 3**0.5),
        ("y = Bernoulli<seed=1.0>(x)", 0.2, 0.4),
        ("r = Constant<value=float {0.8}>() t = Constant<value=bool {1}>() y = Dropout<seed=1>(x, r, t)", 0.2, 0.4),
    ],
)
def test_draws_follow_the_distribution(nodes, mean, deviation):
    y = computed(nodes, np.full(DRAWS, 0.2))
    np.testing.assert_allclose([y.mean(), y.std()], [mean, deviation], atol=4 * deviation / DRAWS**0.5)


def test_multinomial_follows_the_logits():
    shares = np.array([0.1, 0.6, 0.3])
    y = computed(f"y = Multinomial<sample_size={DRAWS}, seed=1.0>(x)", np.log([shares]) + 7, "int32")
    np.testing.assert_allclose(np.bincount(y[0]) / DRAWS, shares, atol=0.015)
