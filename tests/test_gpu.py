"""What the gpu target writes. benchmarks/gpu.py runs the accelerator itself."""

import numpy as np
import pytest
from models import converted, model, pack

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


# Each of these moves the batch, or merges other axes into it.
BATCHED = {
    "windowed attention": """(float[batch, 4, 4, 8] x) => (y)
        <int64[6] cut = {-1, 2, 2, 2, 2, 8}, int64[3] rows = {-1, 4, 8}, int64[5] heads = {-1, 4, 3, 2, 4},
         int64[5] by_window = {-1, 4, 2, 4, 4}, int64[4] flat = {-1, 2, 4, 4}, int64[4] image = {-1, 4, 4, 8},
         int64 first = {0}, int64 second = {1}, int64 third = {2}> {
        a = Reshape(x, cut) b = Transpose<perm = [0, 1, 3, 2, 4, 5]>(a) windows = Reshape(b, rows)
        c = MatMul(windows, qkv) d = Reshape(c, heads) e = Transpose<perm = [2, 0, 3, 1, 4]>(d)
        q = Gather(e, first) k = Gather(e, second) v = Gather(e, third) keys = Transpose<perm = [0, 1, 3, 2]>(k)
        scores = MatMul(q, keys) f = Reshape(scores, by_window) g = Add(f, bias) masked = Reshape(g, flat)
        shares = Softmax(masked) h = MatMul(shares, v) i = Transpose<perm = [0, 2, 1, 3]>(h) j = Reshape(i, cut)
        mixed = Transpose<perm = [0, 1, 3, 2, 4, 5]>(j) y = Reshape(mixed, image) }""",
    "multi-head attention, time first": """(float[batch, 5, 8] x) => (y)
        <int64[3] heads = {5, -1, 4}, int64[2] rows = {-1, 8}, int64[3] steps = {5, -1, 8}> {
        a = Transpose<perm = [1, 0, 2]>(x) b = MatMul(a, qkv) q, k, v = Split<axis = 2, num_outputs = 3>(b)
        c = Reshape(q, heads) d = Reshape(k, heads) e = Reshape(v, heads) f = Transpose<perm = [1, 0, 2]>(c)
        g = Transpose<perm = [1, 2, 0]>(d) h = Transpose<perm = [1, 0, 2]>(e) scores = MatMul(f, g)
        shares = Softmax(scores) i = MatMul(shares, h) j = Transpose<perm = [1, 0, 2]>(i) l = Reshape(j, rows)
        m = Gemm(l, dense) n = Reshape(m, steps) y = Transpose<perm = [1, 0, 2]>(n) }""",
    "channel shuffle": """(float[batch, 8, 3, 3] x) => (y)
        <int64[5] groups = {-1, 2, 4, 3, 3}, int64[4] image = {-1, 8, 3, 3}> {
        a = Conv(x, filter) b = Reshape(a, groups) c = Transpose<perm = [0, 2, 1, 3, 4]>(b) d = Reshape(c, image)
        e = Relu(d) y = Conv(e, filter) }""",
    "detection head": """(float[batch, 8, 3, 3] x) => (y)
        <int64[5] anchors = {-1, 2, 4, 3, 3}, int64[3] boxes = {-1, 18, 4}> {
        a = Conv(x, filter) b = Reshape(a, anchors) c = Transpose<perm = [0, 1, 3, 4, 2]>(b) d = Sigmoid(c)
        centres, sides = Split<axis = 4, num_outputs = 2>(d) e = Add(centres, grid) f = Mul(sides, priors)
        g = Concat<axis = 4>(e, f) y = Reshape(g, boxes) }""",
    "recurrent": """(float[batch, 3, 8] x) => (y) <int64[1] direction = {1}> {
        a = Transpose<perm = [1, 0, 2]>(x) b = GRU<hidden_size = 2>(a, gates, loop) c = Squeeze(b, direction)
        y = Transpose<perm = [1, 0, 2]>(c) }""",
}
WEIGHTS = {"qkv": (8, 24), "bias": (4, 1, 4, 4), "dense": (8, 8), "filter": (8, 8, 1, 1), "grid": (3, 3, 2)}
WEIGHTS |= {"priors": (2, 1, 1, 2), "gates": (1, 6, 8), "loop": (1, 6, 2)}


def ops_of(conversion, folder):
    (folder / "m.tflite").write_bytes(conversion.content)
    return read_tflite(folder / "m.tflite", load_rules().ops).all_ops()


def batched(name, batch):
    return model(BATCHED[name].replace("batch", str(batch)), **WEIGHTS)


@pytest.mark.parametrize("batch", [1, 2, 3])
@pytest.mark.parametrize("name", BATCHED)
def test_every_computed_tensor_has_the_batch_first(name, batch, tmp_path):
    ops = ops_of(converted(batched(name, batch), target="gpu", fallback=False), tmp_path)
    computed = [x for op in ops for x in (*op.inputs, *op.outputs) if x and not x.is_constant]
    assert {x.shape[0] for x in computed} == {batch} and max(len(x.shape) for x in computed) <= 4
    assert not any(op.options.get("adj_x") or op.options.get("adj_y") for op in ops)


def test_a_first_axis_that_ops_work_across_is_no_batch():
    proto = model("(float[4, 3] x) => (y) { a = Softmax<axis = 0>(x) b = Tanh(a) y = ReduceMax(b, zero) }", zero=[0])
    conversion = converted(proto, target="gpu")
    assert any("as one sample" in note for note in conversion.notes)
    assert [op.op for op in conversion.placement.cpu_ops] == ["RESHAPE"]


def test_an_output_with_another_first_axis_is_named_unless_the_rule_is_lifted(tmp_path):
    proto = model("(float[1, 3, 4] x) => (y) { a = Tanh(x) y = Squeeze(a) }")
    (op,) = converted(proto, target="gpu").placement.cpu_ops
    assert (op.op, op.reason) == ("RESHAPE", "it needs the batch on the first axis of every tensor")
    converted(proto, target="gpu", rules=[pack(tmp_path, "targets: {gpu: {batch_first: false}}")], fallback=False)


def test_two_equal_outputs_are_two_tensors(tmp_path):
    conversion = converted(model("(float[1, 3] x) => (y, z) { y = Tanh(x) z = Tanh(x) }"), target="gpu")
    (tmp_path / "m.tflite").write_bytes(conversion.content)
    assert len(set(read_tflite(tmp_path / "m.tflite", load_rules().ops).outputs)) == 2


# What the accelerator takes and then gets wrong: a model, and whether an op of its file is such a one.
PITFALLS = {
    "ranking of 5": (
        "(float[1, 5] x) => (y, i) { y, i = TopK(x, two) }",
        lambda op: op.kind == "TOPK_V2" and op.inputs[0].shape[-1] % 4,
    ),
    "index along the channels": (
        "(float[1, 5] x) => (y) { y = ArgMax<axis = 1>(x) }",
        lambda op: op.kind == "ARG_MAX" and op.inputs[1].data % 4 == len(op.inputs[0].shape) - 1,
    ),
    "least of sums": (
        "(float[1, 5] x, float[1, 5] z) => (y) { a = Add(x, z) y = ReduceMin(a) }",
        lambda op: op.kind == "REDUCE_MIN" and op.inputs[0].producer.kind == "ADD",
    ),
    "sum from the end, in a branch": (
        """(float[1, 5] x, float[1] flag) => (y) { on = Cast<to = 9>(flag) y = If(on) <
        then_branch = a () => (float[1, 5] s) { s = CumSum<reverse = 1>(x, one) },
        else_branch = b () => (float[1, 5] t) { t = Tanh(x) }> }""",
        lambda op: op.kind == "REVERSE_V2" or op.options.get("reverse"),
    ),
}


@pytest.mark.parametrize("name", PITFALLS)
def test_a_form_that_the_accelerator_gets_wrong_is_avoided(name, tmp_path):
    text, is_wrong = PITFALLS[name]
    for target in ("tflite", "gpu"):
        ops = ops_of(converted(model(text, two=[2], one=1), target=target), tmp_path)
        assert any(map(is_wrong, ops)) == (target == "tflite")


def test_no_reshape_gives_a_scalar():
    conversion = converted(model("(float[1, 1] x) => (y) { a = Tanh(x) y = Squeeze(a) }"), target="gpu")
    assert conversion.ops == {"TANH": 1, "SQUEEZE": 1}


@pytest.mark.parametrize("name", MODELS)
def test_it_runs_whole_on_four_axes_and_within_float16(name, tmp_path):
    mask = np.finfo(np.float32).min * np.float32([[0, 0, 1, 1], [0, 1, 0, 1], [1, 1, 1, 1]])
    conversion = converted(model(MODELS[name], mask=mask), target="gpu", fallback=False)
    tensors = [x for op in ops_of(conversion, tmp_path) for x in (*op.inputs, *op.outputs)]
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
    (pool,) = (op for op in ops_of(conversion, tmp_path) if op.kind == "AVERAGE_POOL_2D")
    assert pool.inputs[0].producer.kind == "MAXIMUM"
