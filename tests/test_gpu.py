"""What the gpu target writes. benchmarks/gpu.py runs the accelerator itself."""

import numpy as np
import pytest
from models import converted, model

from convkit import load_rules
from convkit.formats.tflite_reader import read_tflite

MODELS = {
    "six axes": """(float[2, 144] x) => (y) <int64[6] cut = {2, 3, 2, 4, 2, 3}> {
        a = Reshape(x, cut) b = Transpose<perm = [0, 3, 1, 5, 2, 4]>(a) c = Tanh(b) y = Flatten(c) }""",
    "mask": "(float[2, 3, 4] x) => (y) { a = Add(x, mask) y = Softmax(a) }",
    "border": """(float[1, 2, 6, 6] x) => (y) {
        y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(x) }""",
    "shared operand": "(float[2, 2, 3, 4] x, float[2, 1, 4, 5] w) => (y) { y = MatMul(x, w) }",
}


@pytest.mark.parametrize("name", MODELS)
def test_it_runs_whole_on_four_axes_and_within_float16(name, tmp_path):
    mask = np.finfo(np.float32).min * np.float32([[0, 0, 1, 1], [0, 1, 0, 1], [1, 1, 1, 1]])
    conversion = converted(model(MODELS[name], mask=mask), target="gpu", fallback=False)
    (tmp_path / "m.tflite").write_bytes(conversion.content)
    tensors = [x for op in read_tflite(tmp_path / "m.tflite", load_rules().ops).ops for x in (*op.inputs, *op.outputs)]
    assert max(len(x.shape) for x in tensors) <= 4
    assert all(np.abs(x.data).max() <= 65504 for x in tensors if x.is_constant)


def test_a_huge_constant_that_is_no_mask_stays_on_the_cpu():
    proto = model("(float[2, 3] x) => (y) { y = Mul(x, huge) }", huge=np.float32(1e9))
    assert [op.reason for op in converted(proto, target="gpu").placement.cpu_ops] == [
        "it needs constants that float16 can hold"
    ]


def test_a_pool_never_reads_a_pad_directly(tmp_path):
    text = "AveragePool<kernel_shape = [2, 2], pads = [1, 1, 1, 1], count_include_pad = 1>(x)"
    conversion = converted(model(f"(float[1, 2, 4, 4] x) => (y) {{ y = {text} }}"), target="gpu")
    (tmp_path / "m.tflite").write_bytes(conversion.content)
    (pool,) = (op for op in read_tflite(tmp_path / "m.tflite", load_rules().ops).ops if op.kind == "AVERAGE_POOL_2D")
    assert pool.inputs[0].producer.kind == "MAXIMUM"


def test_a_change_of_the_first_axis_is_left_on_the_device():
    proto = model("(float[2, 3, 4] x) => (y) { a = Transpose<perm = [1, 0, 2]>(x) y = Tanh(a) }")
    conversion = converted(proto, target="gpu")
    assert conversion.outputs[0].shape == (3, 2, 4) and not conversion.placement.cpu_ops
