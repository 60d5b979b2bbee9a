"""What the gpu target writes. benchmarks/gpu.py runs the accelerator itself."""

import numpy as np
import pytest
from support.models import converted, decibels, model, noise, pack

from convkit import convert, load_rules
from convkit.backends.tflite.reader import read_tflite
from convkit.errors import UnsupportedError
from convkit.execute import execute
from convkit.execute.half import execute_in_half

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


def graph_of(conversion, folder):
    (folder / "m.tflite").unlink(missing_ok=True)  # an earlier graph may still map it
    (folder / "m.tflite").write_bytes(conversion.content)
    return read_tflite(folder / "m.tflite", load_rules().ops)


def ops_of(conversion, folder):
    return graph_of(conversion, folder).all_ops()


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
    assert (op.op, op.reason) == ("RESHAPE", "on gpu the op needs the batch on the first axis of every tensor")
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
        "on gpu the op needs constants that float16 can hold"
    ]


def test_a_pool_never_reads_a_pad_directly(tmp_path):
    text = "AveragePool<kernel_shape = [2, 2], pads = [1, 1, 1, 1], count_include_pad = 1>(x)"
    conversion = converted(model(f"(float[1, 2, 4, 4] x) => (y) {{ y = {text} }}"), target="gpu")
    (pool,) = (op for op in ops_of(conversion, tmp_path) if op.kind == "AVERAGE_POOL_2D")
    assert pool.inputs[0].producer.kind == "MAXIMUM"


def test_a_grouped_pointwise_convolution_never_has_8_bit_weights(tmp_path):
    proto = model("(float[1, 32, 3, 3] x) => (y) { y = Conv<group = 2>(x, w) }", w=(32, 16, 1, 1))
    options = {"target": "gpu", "data": {"x": noise(1, 32, 3, 3)}, "validate": False}
    (layer,) = (op for op in ops_of(convert(proto, quantize="int8", **options), tmp_path) if op.kind == "CONV_2D")
    assert layer.inputs[1].shape == (32, 1, 2, 16)
    with pytest.raises(UnsupportedError, match="needs float weights"):
        convert(proto, quantize="dynamic", **options)


def half(x):
    with np.errstate(over="ignore"):
        return np.asarray(x).astype(np.float16).astype(np.float32)


def term_by_term(x, w):
    """As the accelerator adds up a product, to the last bit."""
    x, w, total = half(x), half(w), 0
    for i in range(len(w)):
        total = half(total + half(x[..., i, None] * w[i]))
    return total


def plain_graph(text, folder, **weights):
    """Without the rewrites of the gpu target."""
    return graph_of(convert(model(text, **weights), target="xnnpack", validate=False), folder)


def sqnr_in_half(graph, *inputs):
    return decibels(execute_in_half(graph, list(inputs), None)[0], execute(graph, list(inputs), None)[0])


def test_float16_is_rounded_to_even_with_its_subnormals_and_its_overflow(tmp_path):
    edges = [0, 2**-25, 3 * 2**-25, 1 + 2**-11, 1 + 3 * 2**-11, 65519, 65520, 1e38, np.inf, np.nan]
    x = np.float32([*edges, *noise(990) * np.logspace(-9, 6, 990)])
    graph = plain_graph("(float[1000] x) => (y) { y = Neg(x) }", tmp_path)
    np.testing.assert_array_equal(execute_in_half(graph, [x], None)[0], -half(x), strict=True)


PRODUCTS = {
    "short": (noise(64, 24), noise(24, 32, seed=1)),
    "long": (noise(64, 800), noise(800, 32, seed=1)),
    "mostly zeros": (noise(64, 800).clip(1), noise(800, 32, seed=1)),
    "an early outlier": (noise(64, 400) + 300 * np.eye(1, 400, dtype=np.float32), noise(400, 32, seed=1)),
    "terms that are lost": (abs(noise(20, 6000)), abs(noise(6000, 8, seed=1))),
    "products that underflow": (noise(64, 48) / 1000, noise(48, 32, seed=1) / 1000),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_simulated_product_errs_as_much_as_one_that_is_added_term_by_term(name, tmp_path):
    x, w = PRODUCTS[name]
    graph = plain_graph(f"(float{list(x.shape)} x) => (y) {{ y = MatMul(x, w) }}", tmp_path, w=w)
    assert -3 < sqnr_in_half(graph, x) - decibels(term_by_term(x, w), x @ w) < 1
    assert np.array_equal(*(execute_in_half(graph, [x], None)[0] for _ in range(2)))


def test_a_partial_sum_that_overflows_stays_infinite(tmp_path):
    x, w = 100 + noise(20, 64), np.float32([[30, 1]] * 32 + [[-30, 1]] * 32)
    graph = plain_graph("(float[20, 64] x) => (y) { y = MatMul(x, w) }", tmp_path, w=w)
    assert np.isinf(execute_in_half(graph, [x], None)[0]).tolist() == [[True, False]] * 20


# A model, the shape of its weights, and the SQNR that the accelerator gave.
MEASURED = {
    "one row": ("(float[1, 1024] x) => (y) { y = MatMul(x, w) }", (1024, 256), 55.1),
    "Winograd": ("(float[1, 64, 26, 26] x) => (y) { y = Conv(x, w) }", (64, 64, 3, 3), 43.4),
    "depthwise": ("(float[1, 8, 16, 16] x) => (y) { y = Conv<group = 8>(x, w) }", (8, 1, 7, 7), 59.4),
    "transposed": ("(float[1, 64, 6, 6] x) => (y) { y = ConvTranspose<strides = [2, 2]>(x, w) }", (64, 8, 4, 4), 53.6),
    "exponential": ("(float[1, 8, 64] x) => (y) { a = Mul(x, w) b = Exp(a) y = Softmax(b) }", (64,), 54.7),
    "layer norm": ("(float[1, 8, 64] x) => (y) { a = Mul(x, big) y = LayerNormalization(a, w) }", (64,), 67.7),
}


@pytest.mark.parametrize("name", MEASURED)
def test_the_simulation_is_near_what_the_accelerator_gave(name, tmp_path):
    text, shape, real = MEASURED[name]
    graph = graph_of(convert(model(text, w=shape, big=np.float32(500)), target="gpu", validate=False), tmp_path)
    assert -3 < sqnr_in_half(graph, noise(*graph.inputs[0].shape)) - real < 1


def test_ops_on_the_cpu_keep_float32_and_a_watch_sees_rounded_results_in_branches(tmp_path):
    text = """(float[1, 5] x, bool on) => (y) { a = Mul(x, x) y = If(on) <
        then_branch = a () => (float[1, 5] s) { s = Sqrt(a) },
        else_branch = b () => (float[1, 5] t) { t = Sin(x) }> }"""
    graph, seen = plain_graph(text, tmp_path), {}
    inputs = [np.float32([[0.1, 0.2, 0.3, 0.7, 300]]), np.array(True)]

    def watch(op, results):
        seen[op.kind] = results[0]
        return results

    assert np.isinf(execute_in_half(graph, inputs, None, watch)[0][0, -1])
    assert np.array_equal(seen["SQRT"], half(np.sqrt(half(half(inputs[0]) ** 2))))
    (on_cpu,) = execute_in_half(graph, inputs, None, on_cpu=graph.all_ops())
    assert np.array_equal(on_cpu, execute(graph, inputs, None)[0])


def test_8_bit_weights_are_decoded_and_their_input_is_not_coarsened(tmp_path):
    w = np.where(np.eye(32), 127, noise(32, 32).clip(-2, 2).round())  # which 8 bits hold exactly
    x = noise(20, 32) * np.float32([0.01, *[1] * 30, 50])
    proto = model("(float[20, 32] x) => (y) { y = MatMul(x, w) }", w=w)
    graph = graph_of(convert(proto, target="gpu", quantize="dynamic", validate=False), tmp_path)
    assert decibels(execute(graph, [x], None)[0], x @ w) < 45 < 60 < decibels(*execute_in_half(graph, [x], None), x @ w)


# A model, and inputs on which float16 fails unless it is rewritten.
HARD = {
    "RMS norm": (
        """(float[2, 3, 16] x) => (y) {
        a = Mul(x, x) b = ReduceMean(a, last) c = Add(b, tiny) d = Sqrt(c) y = Div(x, d) }""",
        [noise(2, 3, 16) * np.float32([[900], [1e-3], [0]])],
    ),
    "group norm": (
        "(float[2, 4, 3, 3] x) => (y) { y = GroupNormalization<num_groups = 2>(x, gain, gain) }",
        [noise(2, 4, 3, 3) * 900],
    ),
    "unit length": ("(float[2, 64] x) => (y) { y = LpNormalization(x) }", [noise(2, 64) * 50]),
    "attention": (
        "(float[1, 2, 4, 4099] x, float[1, 2, 4099, 4] v) => (y) { p = Softmax(x) y = MatMul(p, v) }",
        [noise(1, 2, 4, 4099) / 3, noise(1, 2, 4099, 4, seed=1) / 3 + 1],
    ),
    "long layer": ("(float[1, 20, 2048] x) => (y) { y = MatMul(x, w) }", [abs(noise(1, 20, 2048))]),
}


@pytest.mark.parametrize("name", HARD)
def test_a_rewrite_keeps_float16_from_overflowing_or_losing_terms(name, tmp_path):
    text, inputs = HARD[name]
    weights = {"last": [-1], "tiny": np.float32(1e-12), "gain": (4,), "w": abs(noise(2048, 8))}
    proto = model(text, '"": 21', **weights)
    plain = graph_of(convert(proto, target="xnnpack", validate=False), tmp_path)
    rewritten = graph_of(convert(proto, target="gpu", fallback=False, validate=False), tmp_path)
    assert decibels(*execute(rewritten, inputs, None), *execute(plain, inputs, None)) > 110
    before, after = sqnr_in_half(plain, *inputs), sqnr_in_half(rewritten, *inputs)
    assert after > 45 and not before > 35  # which NaN is not either
