"""The Python interface."""

import gc
import os

import numpy as np
import pytest
from models import model, noise, saved

import convkit

TEXT = "(float[2, 90] x) => (y) { m = MatMul(x, w) y = Tanh(m) }"


def test_a_proto_gives_bytes_and_is_left_as_it_was(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    proto = model(TEXT, w=(90, 90))
    conversion = convkit.convert(proto)
    assert (conversion.path, os.listdir()) == (None, [])
    assert proto == model(TEXT, w=(90, 90))
    assert conversion.content == convkit.convert(saved(proto, tmp_path)).path.read_bytes()


def test_samples_may_be_arrays(tmp_path):
    samples = [{"x": noise(2, 90, seed=seed)} for seed in range(3)]
    conversion = convkit.convert(model(TEXT, w=(90, 90)), tmp_path / "out.tflite", data=iter(samples))
    assert conversion.validation.samples == 3
    for sample, result in zip(samples, convkit.run_program(conversion.path, samples), strict=True):
        np.testing.assert_allclose(result["y"], np.tanh(sample["x"] @ noise(90, 90, seed=1)), atol=1e-4)


def test_no_samples_is_not_a_pass():
    with pytest.raises(convkit.ConvkitError):
        convkit.convert(model(TEXT, w=(90, 90)), data=[])


def test_a_failure_leaves_the_interpreter_as_it_was():
    with pytest.raises(convkit.UnsupportedError):
        convkit.convert(model("(float[2] x) => (y) { y = acme.Act(x) }"))
    assert gc.isenabled()
