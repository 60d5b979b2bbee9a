"""Verifying files that convkit did not write, or wrote for another model."""

import io

import numpy as np
import pytest
from support.litert import run_litert
from support.models import model, noise, pack, saved

from convkit import ModelError, ValidationError, convert, load_rules, run_program
from convkit.backends.tflite.writer import write_tflite
from convkit.cli import main
from convkit.ir import Graph, Op, Tensor
from convkit.verify import verify

RULES = load_rules()
NET = "(float[n, 4, 4, 4] x) => (float[n, 4, 4, 4] y) { c = Conv(x, w) s = Sin(c) t = %s(s) y = Exp(t) }"
runtimes = pytest.mark.parametrize("runtime", ["numpy", "litert"])


def net(op="Tanh"):
    return model(NET % op, w=noise(4, 4, 1, 1) / 2)


@runtimes
@pytest.mark.parametrize("layout", ["onnx", "nhwc"])
def test_a_right_file_passes_in_either_layout_though_both_fit_its_shape(tmp_path, runtime, layout):
    path = convert(net(), tmp_path / "a.tflite", io_layout=layout, dims={"n": 3}).path
    result = verify(net(), path, runtime=runtime)
    assert not result.problems
    assert result.outputs["y"].order == {"onnx": (0, 1, 2, 3), "nhwc": (0, 2, 3, 1)}[layout]


@runtimes
@pytest.mark.parametrize("layout", ["onnx", "nhwc"])
def test_a_wrong_file_is_traced_to_its_node(tmp_path, capsys, runtime, layout):
    path = convert(net("Sigmoid"), tmp_path / "a.tflite", io_layout=layout).path
    assert main(["verify", str(saved(net(), tmp_path)), str(path), "--runtime", runtime]) == 1
    assert "they first differ at `t`, which Tanh `t` gives" in capsys.readouterr().err


@runtimes
def test_a_small_fault_is_not_taken_for_noise(tmp_path, runtime):
    rules = pack(tmp_path, "converters: [{op: Sin, emit: SIN(input) * 1.01}]")
    path = convert(net(), tmp_path / "a.tflite", rules=rules, validate=False).path
    assert "first differ at `s`" in verify(net(), path, runtime=runtime).problems[1]


@runtimes
def test_a_quantized_file_is_judged_by_its_sqnr(tmp_path, runtime):
    data = [{"x": noise(1, 4, 4, 4, seed=seed)} for seed in range(4)]
    path = convert(net(), tmp_path / "a.tflite", quantize="int8", io_type="int8", data=data).path
    assert not verify(net(), path, runtime=runtime, data=data).problems
    assert verify(net(), path, runtime=runtime, data=data, min_sqnr=80).problems
    assert verify(net("Neg"), path, runtime=runtime, data=data).problems


def test_a_loss_that_an_offset_hides_in_each_tensor_is_not_called_noise(tmp_path):
    source = model("(float[1, 8] x) => (float[1, 8] y) { y = Add(x, far) }", far=np.float32(3000))
    data = [{"x": noise(1, 8, seed=seed)} for seed in range(8)]
    path = convert(source, tmp_path / "a.tflite", quantize="int8", io_type="int8", data=data, min_sqnr=None).path
    problems = "\n".join(verify(source, path, data=data).problems)
    assert "cannot be traced to a node" in problems
    assert "own noise" not in problems


def test_a_command_sequence(tmp_path):
    convert(net(), tmp_path / "a.tflite", target="timvx")
    assert not verify(net(), tmp_path / "a.npu.json").problems
    assert verify(net("Neg"), tmp_path / "a.npu.json").problems


def test_other_names_are_paired_by_position_and_other_signatures_refused(tmp_path):
    path = convert(model("(float[3] a, float[3] b) => (c) { c = Sub(a, b) }"), tmp_path / "a.tflite").path
    assert not verify(model("(float[3] p, float[3] q) => (r) { r = Sub(p, q) }"), path).problems
    assert not verify(model("(float[3] b, float[3] a) => (c) { c = Sub(a, b) }"), path).problems
    for graph in [
        "(float[3] a) => (c) { c = Neg(a) }",
        "(float[4] a, float[4] b) => (c) { c = Sub(a, b) }",
        "(float[3] a, float[3] b) => (c, d) { c = Sub(a, b) d = Neg(a) }",
    ]:
        with pytest.raises(ValidationError, match="source"):
            verify(model(graph), path)


def foreign(path, kind, operands, shapes, table=RULES.ops, **options):
    """A file of one op. Its first operand is its input, `x`, and the others are constants."""
    x, *others = (np.asarray(value, getattr(value, "dtype", np.int32)) for value in operands)
    inputs, outputs = [Tensor(Tensor.of(x).dtype, x.shape)], [Tensor("f32", shape) for shape in shapes]
    op = Op(kind, [*inputs, *map(Tensor.of, others)], outputs, options)
    graph, file = Graph(inputs, outputs, [op], ["x"], [f"y{i}" for i in range(len(shapes))]), io.BytesIO()
    write_tflite(graph, file, table, lambda op: 1)
    path.write_bytes(file.getvalue())
    return path


@pytest.mark.parametrize(
    ("kind", "operands", "shapes", "options"),
    [
        ("SELECT", [noise(3) > 0, noise(3, 3), noise(3, 3, seed=1)], [(3, 3)], {}),
        ("PACK", [noise(2, 3), noise(2, 3, seed=1)], [(2, 3, 2)], {"values_count": 2, "axis": -1}),
        ("UNPACK", [noise(3, 2)], [(3,), (3,)], {"num": 2, "axis": -1}),
        ("SPLIT_V", [noise(2, 6), [1, -1, 2], -1], [(2, 1), (2, 3), (2, 2)], {"num_splits": 3}),
        ("ADD_N", [noise(3, seed=seed) for seed in range(3)], [(3,)], {}),
        ("ZEROS_LIKE", [noise(2, 3)], [(2, 3)], {}),
        ("SPACE_TO_BATCH_ND", [noise(2, 3, 4, 2), [2, 3], [[1, 0], [1, 1]]], [(12, 2, 2, 2)], {}),
        ("BATCH_TO_SPACE_ND", [noise(12, 2, 2, 2), [2, 3], [[1, 0], [1, 1]]], [(2, 3, 4, 2)], {}),
    ],
)
def test_builtins_of_other_tools_mean_what_litert_computes(tmp_path, kind, operands, shapes, options):
    path = foreign(tmp_path / "a.tflite", kind, operands, shapes, **options)
    (results,) = run_program(path, {"x": operands[0]})
    for got, want in zip(results.values(), run_litert(path, operands[:1]), strict=True):
        np.testing.assert_allclose(got, want, 1e-6, strict=True)


def test_litert_runs_what_the_op_table_lacks(tmp_path):
    table = load_rules([pack(tmp_path, "ops: {MATRIX_DIAG: {traits: [unary]}}")]).ops
    path = foreign(tmp_path / "a.tflite", "MATRIX_DIAG", [noise(3)], [(3, 3)], table)
    source = model("(float[3] x) => (y) { y = Mul(x, w) }", w=np.eye(3, dtype=np.float32))
    with pytest.raises(ModelError, match="--runtime litert"):
        verify(source, path)
    assert not verify(source, path, runtime="litert").problems
