"""Large models: nothing recurses over a graph's depth, and weights are neither copied nor stored twice."""

import numpy as np
import onnx
import pytest
from support.models import converted, model, noise, saved

from convkit import convert
from convkit.frontend.reader import read_model
from convkit.validate import Oracle

DEPTH = 2100  # layers; with two nodes each, more than the frames that a conversion allows


@pytest.mark.parametrize(
    "layer",
    [
        "t{i} = Tanh(x{i})  x{j} = Add(t{i}, x0)",
        "t{i} = Transpose <perm = [0, 2, 3, 1]> (x{i})  x{j} = Tanh(t{i})",
    ],
)
def test_a_deep_chain_converts(layer):
    nodes = " ".join(layer.format(i=i, j=i + 1) for i in range(DEPTH))
    proto = model(f"(float[1, 3, 3, 3] x0) => (float[1, 3, 3, 3] x{DEPTH}) {{ {nodes} }}")
    conversion = convert(proto)
    assert conversion.validation.samples == 1
    assert conversion.ops["TANH"] == DEPTH
    assert conversion.transposes <= 1


def test_tied_weights_are_stored_once():
    text = """(int64[1, 4] ids) => (float[1, 4, 2000] y) {
        x = Gather(table, ids)
        h = Tanh(x)
        head = Transpose(table)
        y = MatMul(h, head)
    }"""
    table = noise(2000, 64)
    conversion = converted(model(text, table=table), data={"ids": np.array([[0, 7, 1999, 3]])})
    assert table.nbytes < conversion.size < 1.1 * table.nbytes


def test_equal_weights_are_stored_once():
    text = "(float[2, 300] x) => (float[2, 300] y) { a = MatMul(x, u)  b = Tanh(a)  y = MatMul(b, v) }"
    weights = noise(300, 300) / 20
    assert converted(model(text, u=weights, v=weights.copy())).size < 1.1 * weights.nbytes


@pytest.mark.parametrize("is_raw", [True, False])
@pytest.mark.parametrize("is_node", [True, False])
def test_weights_stay_in_their_file(tmp_path, is_raw, is_node):
    weights, x = noise(100, 100), noise(2, 100, seed=1)
    tensor = onnx.helper.make_tensor("w", onnx.TensorProto.FLOAT, weights.shape, weights, raw=is_raw)
    proto = model("(float[2, 100] x) => (float[2, 100] y) { y = MatMul(x, w) }")
    if is_node:
        proto.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=tensor))
    else:
        proto.graph.initializer.append(tensor)
    path = saved(proto, tmp_path)
    source = read_model(path)
    assert source.proto.ByteSize() < 1000
    oracle = Oracle(source)
    np.testing.assert_allclose(oracle.run({"x": x})["y"], x @ weights, atol=1e-4)
    assert not oracle.is_stepwise
    oracle.is_stepwise = True
    np.testing.assert_allclose(oracle.run({"x": x})["y"], x @ weights, atol=1e-4)
    assert convert(path).validation.samples >= 1
