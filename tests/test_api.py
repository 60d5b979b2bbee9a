"""The Python interface."""

import gc
import os
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl
from support.models import model, noise, pack, saved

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


def process_state():
    pools = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
    return sys.getrecursionlimit(), gc.isenabled(), pools, list(warnings.filters), np.geterr()


def test_the_process_stays_as_it_is_during_and_after_parallel_calls():
    proto, data, before, seen = model(TEXT, w=(90, 90)), noise(8, 2, 90), process_state(), []

    def content(mode):
        return convkit.convert(proto, quantize=mode, data=data, progress=lambda _: seen.append(process_state())).content

    with ThreadPoolExecutor(4) as pool:
        contents = list(pool.map(content, [None, "int8"] * 4))
    assert contents == [content(None), content("int8")] * 4
    assert all(state == before for state in [*seen, process_state()])


def test_deep_rules_need_no_higher_recursion_limit(tmp_path):
    deep = "macros: {'down(x, n)': '-x if n == 0 else down(x, n - 1)'}\nconverters: [{op: Neg, emit: 'down(X, 900)'}]"
    assert convkit.convert(model("(float[2] x) => (y) { y = Neg(x) }"), rules=pack(tmp_path, deep)).ops == {"NEG": 1}


def test_bytes_arrays_and_numpy_integers_are_taken():
    proto = model("(float[n, 90] x) => (y) { y = MatMul(x, w) }", w=(90, 90))
    plain = convkit.convert(proto, dims={"n": 2}).content
    assert convkit.convert(proto.SerializeToString(), dims={"n": np.int64(2)}).content == plain
    assert convkit.convert(proto, shapes={"x": np.array([2, 90])}, data=noise(2, 90)).content == plain
    assert convkit.convert(proto, data=noise(3, 2, 90)).validation.samples == 3
    assert convkit.convert(proto, data=[noise(2, 90), noise(4, 90)], outputs="y").validation.samples == 2


@pytest.mark.parametrize(
    "options",
    [
        {"model": 3},
        {"output": 3},
        {"rules": 3},
        {"shapes": [2, 90]},
        {"shapes": {"x": [2.5, 90]}},
        {"shapes": {"x": [-1, 90]}},
        {"dims": {"n": "two"}},
        {"data": [{"x": "text"}]},
        {"data": [None]},
        {"mean": "grey"},
        {"outputs": [1]},
        {"target": ["tflite"]},
        {"quantize": "dynamic", "min_sqnr": "high"},
    ],
    ids=str,
)
def test_an_argument_of_the_wrong_kind_is_named(options):
    with pytest.raises(convkit.UsageError, match=f"`{list(options)[-1]}` takes"):
        convkit.convert(**{"model": model(TEXT, w=(90, 90))} | options)
