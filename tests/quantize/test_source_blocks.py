"""Weights that the source stores in 4-bit blocks keep them, and give the source's results in LiteRT."""

import numpy as np
import onnx
import pytest
from support.litert import assert_litert_agrees, run_litert
from support.models import noise
from support.quantized import RULES, decibels, graph_of
from support.verdicts import source_of

from convkit import convert

DEPTH, WIDTH = 256, 192
RANDOM = np.random.default_rng(0)
X = noise(2, 3, DEPTH)
IDS = np.array([[WIDTH - 1, 0, 5], [-2, 7, 5]])


def codes(*shape):
    return RANDOM.integers(0, 256, shape, np.uint8)


def scales(*shape, signed=True):
    return (RANDOM.uniform(0.01, 0.02, shape) * RANDOM.choice([1, -1 if signed else 1], shape)).astype(np.float32)


def built(nodes, constants, x, shape=None):
    graph = onnx.parser.parse_graph(f"g () => (y) {{ {nodes} }}")
    element_type = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
    graph.input.append(onnx.helper.make_tensor_value_info("x", element_type, shape or x.shape))
    graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in constants.items())
    opsets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)


def product(block=32, bits=4, depth=DEPTH, x=X, shape=None, after="Identity", **constants):
    blocks = -(-depth // block)
    constants = {"q": codes(WIDTH, blocks, block * bits // 8), "s": scales(WIDTH, blocks).astype(x.dtype)} | constants
    operands = ", ".join(name if name in constants else '""' for name in "qszgb")
    attributes = f"K = {depth}, N = {WIDTH}, block_size = {block}, bits = {bits}"
    return built(f"p = com.microsoft.MatMulNBits<{attributes}>(x, {operands})  y = {after}(p)", constants, x, shape)


def lookup(block=32, shape=None, **constants):
    constants = {"q": codes(WIDTH, DEPTH // 2), "s": scales(WIDTH, DEPTH // block)} | constants
    node = f"y = com.microsoft.GatherBlockQuantized<block_size = {block}>(q, x, {', '.join(list(constants)[1:])})"
    return built(node, constants, IDS, shape)


def blocks_of(conversion):
    operands = (x for op in graph_of(conversion).all_ops() for x in op.inputs)
    return {x.quantization.block for x in operands if x and x.quantization} - {0}


def assert_kept(proto, x, block=32, least=40, bits=5.3, **options):
    conversion = convert(proto, rules=RULES, **options)
    assert blocks_of(conversion) == {block}
    assert conversion.size * 8 < bits * DEPTH * WIDTH + 20000
    assert conversion.sqnr["y"] > least - 3
    [want] = source_of(proto).run(None, {"x": x})
    for kernels in ("xnnpack", "optimized"):
        assert decibels(run_litert(conversion.content, [x], kernels)[0].astype("f4"), want.astype("f4")) > least


@pytest.mark.parametrize(
    "constants",
    [
        {},
        {"z": codes(WIDTH, 4), "b": noise(WIDTH)},
        {"z": RANDOM.uniform(6, 9, (WIDTH, 8)).astype(np.float32)},
        {"s": scales(WIDTH, 8) * RANDOM.integers(0, 2, (WIDTH, 8), np.int8), "z": codes(WIDTH, 4)},
        {"g": np.arange(DEPTH, dtype=np.int32) // 32},
    ],
    ids=["negative scales", "zero points", "float zero points", "scales of zero", "groups in order"],
)
def test_a_product_keeps_its_blocks(constants):
    assert_kept(product(**constants), X)


def test_the_form_is_exact_where_the_kernel_has_nothing_to_round():
    x = RANDOM.integers(-128, 128, X.shape).astype(np.float32)
    x[..., :2] = -128, 127
    assert_kept(product(s=np.rint(scales(WIDTH, 8) * 4096) / 4096, z=codes(WIDTH, 4)), x, least=110, data={"x": x})


def test_positive_scales_without_zero_points_need_one_op():
    assert dict(convert(product(s=scales(WIDTH, 8, signed=False)), rules=RULES).ops) == {"FULLY_CONNECTED": 1}


@pytest.mark.parametrize("shape", [["n", 3, DEPTH], ["n", "t", DEPTH]])
def test_open_sizes_and_an_activation(shape):
    assert_kept(product(128, shape=shape, after="Relu"), X, 128)


def test_half_precision_two_bits_and_a_last_block_that_is_short():
    assert_kept(product(x=X.astype(np.float16)), X.astype(np.float16))
    assert_kept(product(bits=2), X)
    assert_kept(product(128, depth=160, x=X[..., :160]), X[..., :160].copy())


@pytest.mark.parametrize("mode", ["dynamic", "int4"])
def test_the_weight_modes_keep_the_blocks_too(mode):
    assert_kept(product(), X, quantize=mode)


def test_dequantized_blocks_before_a_product():
    int4 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4)
    q, z = (RANDOM.integers(-8, 8, (rows, WIDTH)).astype(int4) for rows in (DEPTH, 4))
    nodes = "w = DequantizeLinear <axis = 0, block_size = 64> (q, s, z)  y = MatMul(x, w)"
    assert_kept(built(nodes, {"q": q, "s": scales(4, WIDTH), "z": z}, X), X, 64, least=38)


@pytest.mark.parametrize(("shape", "constants"), [(None, {}), (["n", "t"], {"z": codes(WIDTH, 4)})])
def test_a_table_keeps_its_blocks(shape, constants):
    assert_kept(lookup(shape=shape, **constants), IDS, least=50)


@pytest.mark.parametrize(
    ("proto", "x", "options"),
    [
        (product(16), X, {}),
        (product(bits=8), X, {}),
        (product(depth=200, x=X[..., :200]), X[..., :200].copy(), {}),
        (product(g=RANDOM.permutation(DEPTH).astype(np.int32) // 32), X, {}),
        (product(s=scales(WIDTH, 8) * np.float32(1e-6)), X, {}),
        (product(), X, {"oldest_runtime": "2.21"}),
        (product(), X, {"min_sqnr": 70}),
        (product(), X, {"validate": False}),
        (lookup(16, ["n", "t"], z=codes(WIDTH, 8)), IDS, {}),
        (lookup(), IDS, {"oldest_runtime": "2.14"}),
    ],
)
def test_what_the_kernel_cannot_take_stays_exact(proto, x, options):
    conversion = convert(proto, rules=RULES, **options)
    assert not blocks_of(conversion)
    assert "DEQUANTIZE" not in conversion.ops or x is not IDS  # a table is never unpacked whole
    assert_litert_agrees(conversion.content, proto, {"x": x})


def test_only_the_layer_whose_input_has_outliers_leaves_the_kernel():
    constants = {"q": codes(DEPTH, 8, 16), "s": scales(DEPTH, 8), "t": scales(DEPTH, 8)}
    constants["t"][:, 0] = 0
    constants["gain"] = np.where(np.arange(DEPTH) == 0, 1000, 1).astype(np.float32)
    layer = f"com.microsoft.MatMulNBits<K = {DEPTH}, N = {DEPTH}, block_size = 32>"
    proto = built(f"a = {layer}(x, q, s)  b = Tanh(a)  c = Mul(b, gain)  y = {layer}(c, q, t)", constants, X)
    conversion = convert(proto, rules=RULES, min_sqnr=30)
    assert blocks_of(conversion) == {32} and len(conversion.widened) == 1
    assert decibels(run_litert(conversion.content, [X])[0], source_of(proto).run(None, {"x": X})[0]) > 30
