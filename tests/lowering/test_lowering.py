"""Lowering is partial evaluation; cuts, pins and reading the model."""

import numpy as np
import onnx
import pytest
from support.models import converted, model, saved

from convkit import ModelError, UnsupportedError, UsageError, convert

LAYERS = model("(float[n, 4] x, float[n, 4] z) => (y) { a = Tanh(x) b = Sigmoid(a) c = Abs(b) y = Sub(c, z) }")


def shapes(ports):
    return {port.name: list(map(str, port.shape)) for port in ports}


def test_shape_arithmetic_and_constants_fold_away():
    proto = model(
        "(float[2, 3, 4] x) => (y) { s = Shape<end=1>(x) t = Concat<axis=0>(s, rest) r = Reshape(x, t)"
        " e = Exp(w) y = Mul(r, e) }",
        rest=[-1],
        w=(12,),
    )
    assert converted(proto).ops == {"RESHAPE": 1, "MUL": 1}


def test_a_branch_on_a_known_size_disappears():
    proto = model(
        "(float[2] x) => (y) { s = Size(x) c = Equal(s, two) y = If<then_branch = t () => (float[2] a) { a = Tanh(x) },"
        " else_branch = e () => (float[2] b) { b = Neg(x) }>(c) }",
        two=2,
    )
    assert converted(proto).ops == {"TANH": 1}


@pytest.mark.parametrize("node", ["Expand(row, size)", "Add(row, column)", "Tile(row, times)", "ConstantOfShape(size)"])
def test_folding_does_not_blow_up_a_broadcast(node):
    weights = {"row": (1, 700), "column": (700, 1), "size": [700, 700], "times": [700, 1]}
    assert converted(model(f"(float[700, 700] x) => (y) {{ b = {node} y = Max(x, b) }}", **weights)).size < 20_000


def test_equal_ops_are_emitted_once_and_random_ones_are_not():
    assert converted(model("(float[4] x) => (y) { a = Tanh(x) b = Tanh(x) y = Add(a, b) }")).ops["TANH"] == 1
    proto = model("(float[4] x) => (y) { a = RandomUniformLike(x) b = RandomUniformLike(x) y = Sub(a, b) }")
    assert convert(proto).ops["RANDOM_UNIFORM"] == 2


def test_all_unsupported_nodes_are_listed_by_op():
    proto = model("(float[4] x) => (y) { a = acme.One(x) b = Relu(a) c = acme.Two(b) d = acme.One(c) y = Neg(d) }")
    with pytest.raises(UnsupportedError) as error:
        convert(proto)
    heading, one, first, two, second = (line.strip() for line in str(error.value).splitlines()[:5])
    assert (heading, one, two) == ("3 nodes cannot be converted:", "acme.One", "acme.Two")
    assert first.startswith("`a`, `d`: no rule")
    assert second.startswith("`c`: no rule")


def test_cuts():
    assert convert(LAYERS, inputs=["a"], outputs=["b"]).ops == {"LOGISTIC": 1}
    assert shapes(convert(LAYERS, inputs=["b"]).inputs) == {"b": ["n", "4"], "z": ["n", "4"]}
    assert shapes(convert(LAYERS, outputs=["b", "a"], dims={"n": 5}).outputs) == {"b": ["5", "4"], "a": ["5", "4"]}
    with pytest.raises(UsageError, match="no tensor `q`"):
        convert(LAYERS, outputs=["q"])


def test_a_cut_leaves_out_what_cannot_be_converted():
    proto = model("(float[4] x) => (y) { a = acme.One(x) b = Tanh(a) y = acme.Two(b) }")
    assert convert(proto, inputs=["a"], outputs=["b"], shapes={"a": [4]}).ops == {"TANH": 1}


def test_pins():
    assert shapes(convert(LAYERS).outputs) == {"y": ["n", "4"]}
    assert shapes(convert(LAYERS, shapes={"x": [2, 4]}).inputs) == {"x": ["2", "4"], "z": ["2", "4"]}
    for wrong in [{"shapes": {"x": [2, 5]}}, {"shapes": {"x": [2]}}, {"shapes": {"w": [2]}}, {"dims": {"m": 1}}]:
        with pytest.raises(UsageError):
            convert(LAYERS, **wrong)


def test_external_data(tmp_path):
    def dense():
        return model("(float[2, 90] x) => (y) { y = MatMul(x, w) }", w=(90, 90))

    inline = convert(saved(dense(), tmp_path)).path.read_bytes()
    onnx.save(dense(), tmp_path / "split.onnx", save_as_external_data=True, location="weights.bin")
    assert convert(tmp_path / "split.onnx").path.read_bytes() == inline
    (tmp_path / "weights.bin").write_bytes(bytes(100))
    with pytest.raises(ModelError, match="only 100 bytes"):
        convert(tmp_path / "split.onnx")
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(ModelError, match=r"weights\.bin cannot be read"):
        convert(tmp_path / "split.onnx")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (b"<!DOCTYPE html><html></html>", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (LAYERS.SerializeToString()[:60], "cut short"),
        (model("(float[4] x) => (y) { y = Neg(ghost) }").SerializeToString(), "no node or input gives `ghost`"),
        (model("(float[4] x) => (y) { a = Neg(y) y = Neg(a) }").SerializeToString(), "cycle"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_model_files(tmp_path, content, words):
    (tmp_path / "bad.onnx").write_bytes(content)
    with pytest.raises(ModelError, match=words):
        convert(tmp_path / "bad.onnx")


def test_outputs_that_are_inputs_constants_or_twins():
    proto = model("(float[4] x) => (x, w, a, b) { a = Neg(x) b = Identity(a) }", w=np.ones(2, np.float32))
    assert [port.name for port in convert(proto).outputs] == ["x", "w", "a", "b"]
