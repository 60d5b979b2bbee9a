"""An LSTM becomes the builtin for a target that lists it, with LiteRT and TFLite Micro as the judges."""

import numpy as np
import onnxruntime
import pytest
from support.litert import assert_litert_agrees
from support.models import decibels, model, noise

from convkit import convert

runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
FUSED = "UNIDIRECTIONAL_SEQUENCE_LSTM"


def lstm(text, directions=1, inputs="float[20, 2, 4] x", outputs="y"):
    weights = {"w": noise(directions, 24, 4) / 2, "r": noise(directions, 24, 6, seed=1) / 3, "b": (directions, 48)}
    return model(f"({inputs}) => ({outputs}) {{ {text} }}", **weights, p=(1, 18), zero=np.float32(0), one=[1])


MODELS = {
    "plain": lambda: lstm("y, h, c = LSTM<hidden_size = 6>(x, w, r, b)"),
    "last state, no bias": lambda: lstm('all, y = LSTM<hidden_size = 6, direction = "reverse">(x, w, r)'),
    "both ways from a state": lambda: lstm(
        'y, last = LSTM<hidden_size = 6, direction = "bidirectional">(x, w, r, b, "", h, h)',
        2, "float[20, 2, 4] x, float[2, 2, 6] h", "y, last",
    ),
    "two layers": lambda: lstm(
        "a = LSTM<hidden_size = 6>(x, w, r, b) s = Squeeze(a, one) y = LSTM<hidden_size = 6>(s, r, r, b)"
    ),
    "in a branch": lambda: lstm(
        """s = ReduceMax<keepdims = 0>(x) on = Greater(s, zero) y = If(on) <
        then_branch = t () => (float[20, 1, 2, 6] c) { c = LSTM<hidden_size = 6>(x, w, r, b) },
        else_branch = e () => (float[20, 1, 2, 6] d) { d = LSTM<hidden_size = 6>(x, w, r) }>"""
    ),
}  # fmt: skip


def twice_in_micro(proto, conversion):
    """The results of two invokes on other inputs, each with what the source gives, since no state may be left over."""
    micro = runtime.Interpreter.from_bytes(conversion.content, arena_size=conversion.placement.arena)
    source = onnxruntime.InferenceSession(proto.SerializeToString())
    for seed in (1, 2):
        feeds = {port.name: noise(*port.shape, seed=seed) for port in conversion.inputs}
        for position, array in enumerate(feeds.values()):
            micro.set_input(array, position)
        micro.invoke()
        yield from ((feeds, micro.get_output(i), want) for i, want in enumerate(source.run(None, feeds)))


@pytest.mark.parametrize("name", MODELS)
def test_micro_and_litert_run_the_builtin(name):
    proto = MODELS[name]()
    conversion = convert(proto, target="micro")
    assert FUSED in conversion.ops and "WHILE" not in conversion.ops
    for feeds, got, want in twice_in_micro(proto, conversion):
        np.testing.assert_allclose(got, want, 0, 1e-5)
        assert_litert_agrees(conversion.content, proto, feeds)


def test_a_long_lstm_is_the_float_builtin_in_an_integer_model():
    proto = lstm("a = Tanh(x) c = LSTM<hidden_size = 6>(a, w, r, b) y = Sigmoid(c)")
    conversion = convert(
        proto, target="micro", quantize="int8", data=[{"x": noise(20, 2, 4, seed=i)} for i in range(8)]
    )
    assert FUSED in conversion.ops
    assert all(decibels(got, want) > 30 for _, got, want in twice_in_micro(proto, conversion))


@pytest.mark.parametrize(
    ("target", "text"),
    [
        ("tflite", "y = LSTM<hidden_size = 6>(x, w, r)"),
        ("micro", "a, h, y = LSTM<hidden_size = 6>(x, w, r)"),
        ("micro", "y = LSTM<hidden_size = 6, clip = 0.5>(x, w, r)"),
        ("micro", 'y = LSTM<hidden_size = 6>(x, w, r, b, "", "", "", p)'),
        ("micro", 'y = LSTM<hidden_size = 6, activations = ["Sigmoid", "Relu", "Tanh"]>(x, w, r)'),
    ],
)
def test_other_lstms_and_targets_keep_the_loop(target, text):
    ops = convert(lstm(text), target=target).ops
    assert "WHILE" in ops and FUSED not in ops
