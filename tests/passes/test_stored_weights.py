"""Weights that the source stores small stay small in the file, and give the source's results in LiteRT."""

import numpy as np
import onnx
import pytest
from support.litert import assert_litert_agrees

from convkit import convert

DEPTH, WIDTH = 512, 256
RANDOM = np.random.default_rng(0)


def codes(dtype, *shape):
    return RANDOM.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def scales(*shape):
    return RANDOM.uniform(0.01, 0.02, shape).astype(np.float32)


def bytes_per_weight(nodes, constants, x=None, **options):
    x = RANDOM.standard_normal((3, DEPTH), np.float32) if x is None else x
    graph = onnx.parser.parse_graph(f"g () => (y) {{ {nodes} }}")
    element_type = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
    graph.input.append(onnx.helper.make_tensor_value_info("x", element_type, ["n", *x.shape[1:]]))
    graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in constants.items())
    opsets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)
    content = convert(model, data={"x": x}, **options).content
    assert_litert_agrees(content, model, {"x": x})
    return len(content) / (DEPTH * WIDTH)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize(
    ("attributes", "shape", "most"),
    [
        ("", (), 1.05),
        ("<axis = 1>", (WIDTH,), 1.05),
        ("<axis = 0>", (DEPTH,), 1.1),
        ("<axis = 0, block_size = 32>", (DEPTH // 32, WIDTH), 1.3),
        ("<axis = 0, block_size = 96>", (6, WIDTH), 1.3),
        ("<axis = 1, block_size = 64>", (DEPTH, WIDTH // 64), 1.2),
    ],
)
def test_dequantized_weights(dtype, attributes, shape, most):
    constants = {"q": codes(dtype, DEPTH, WIDTH), "s": scales(*shape), "z": np.asarray(codes(dtype, *shape))}
    assert bytes_per_weight(f"w = DequantizeLinear{attributes}(q, s, z) y = MatMul(x, w)", constants) < most


def test_scales_that_the_runtime_would_refuse():
    constants = {"q": codes(np.int8, DEPTH, WIDTH), "s": np.linspace(-1, 0, WIDTH, dtype=np.float32)}
    assert bytes_per_weight("w = DequantizeLinear(q, s) y = MatMul(x, w)", constants) < 1.05


@pytest.mark.parametrize(("operands", "most"), [("q, s", 1.15), ("q, s, z", 1.3)])
def test_four_bit_weights_for_a_runtime_without_blocks(operands, most):
    blocks = DEPTH // 32
    constants = {"q": codes(np.uint8, WIDTH, blocks, 16), "s": scales(WIDTH, blocks) - 0.015}
    constants["z"] = codes(np.uint8, WIDTH, blocks // 2)
    node = f"y = com.microsoft.MatMulNBits<K = {DEPTH}, N = {WIDTH}, block_size = 32>(x, {operands})"
    assert bytes_per_weight(node, constants, oldest_runtime="2.14") < most


def test_weights_of_an_integer_product():
    constants = {"q": codes(np.uint8, DEPTH, WIDTH), "z": np.array(131, np.uint8)}
    assert bytes_per_weight("y = MatMulInteger(x, q, z, z)", constants, codes(np.uint8, 3, DEPTH)) < 1.05


def test_weights_of_an_integer_convolution():
    constants = {"q": codes(np.uint8, WIDTH, DEPTH // 4, 2, 2), "z": np.array(131, np.uint8)}
    assert bytes_per_weight("y = ConvInteger(x, q, z, z)", constants, codes(np.uint8, 1, DEPTH // 4, 3, 3)) < 1.05
