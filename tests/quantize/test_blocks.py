"""4-bit weights with a scale for each block: the rounding, the file, and what LiteRT makes of it."""

import copy

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from support.litert import run_compiled, run_litert
from support.models import model, noise
from support.quantized import RULES, answers, decibels, graph_of, quantized, samples, weights

from convkit import ExecutionError
from convkit.backends.tflite.reader import read_tflite
from convkit.backends.tflite.writer import write_tflite
from convkit.execute import execute
from convkit.ir import Graph, Op, Quantization, Tensor
from convkit.quantize.materialize.weights import WeightMatrix
from convkit.quantize.search.blocks import quantize_in_blocks

KERNELS = ("xnnpack", "optimized")  # the reference kernels take no blocks


def blocks_of(conversion):
    operands = (x for op in graph_of(conversion).all_ops() for x in op.inputs)
    return [x.quantization.block for x in operands if x and x.quantization]


def layer(filter, rows):
    x, y = Tensor("f32", (rows, filter.shape[1])), Tensor("f32", (rows, filter.shape[0]))
    options = {"activation": "NONE", "keep_num_dims": True}
    op = Op("FULLY_CONNECTED", [x, filter, Tensor.of(noise(filter.shape[0]))], [y], options)
    return Graph([x], [y], [op], ["x"], ["y"])


def written(graphs, path):
    with path.open("w+b") as file:
        write_tflite(graphs, file, RULES.ops, lambda op: 12)
    return path


@pytest.mark.parametrize("size", [1e-4, 1, 1e4])
def test_scales_are_exact_in_the_runtime_and_beat_those_of_channels(size):
    matrix = noise(40, 256) ** 3 * np.float32(size)
    matrix[0] = 0
    found = quantize_in_blocks(matrix)
    assert (found.values.min(), found.values.max(), found.scale.shape) == (-8, 7, (40, 8))
    assert (found.scale > 0).all() and not (found.scale.view(np.uint32) & 0xFFFF).any()
    assert np.array_equal(found.scale.astype(np.float16), found.scale)
    by_channel = WeightMatrix(Tensor.of(matrix), 0).rounded(4, True)
    assert decibels(found.dequantized(), matrix) > decibels(by_channel.dequantized(), matrix) + 3


def test_moments_lessen_the_error_in_the_results():
    x, matrix = noise(2000, 16) @ noise(16, 96, seed=1) + noise(2000, 96, seed=2), noise(50, 96, seed=3)
    plain, fitted = (quantize_in_blocks(matrix, second).dequantized() for second in (None, x.T @ x / len(x)))
    assert decibels(x @ fitted.T, x @ matrix.T) > decibels(x @ plain.T, x @ matrix.T) + 4


@pytest.mark.parametrize(("rows", "block"), [(1, 32), (5, 64), (20, 32), (20, 128)])
def test_the_executor_gives_xnnpacks_sums_also_on_scales_that_it_rounds(rows, block, tmp_path):
    random = np.random.default_rng(0)
    filter = Tensor.of(random.integers(-8, 8, (37, 256), np.int8))
    filter.quantization = Quantization.in_blocks(random.uniform(0.01, 0.1, (37, 256 // block)).astype("f2"), block)
    path, x = written(layer(filter, rows), tmp_path / "m.tflite"), noise(rows, 256)
    [got] = execute(read_tflite(path, RULES.ops), [x], RULES.ops)
    assert decibels(got, run_litert(path, [x])[0]) > 100
    assert decibels(got, run_compiled(path.read_bytes(), [x])[0]) > 100


def test_signatures_share_the_weights_and_the_scales(tmp_path):
    found = quantize_in_blocks(noise(256, 512))
    graphs = {f"rows{rows}": layer(found.quantized(0), rows) for rows in (1, 4, 9)}
    path = written(graphs, tmp_path / "m.tflite")
    assert path.stat().st_size < 256 * 512 * 4.5 / 8 + 4000
    for key, graph in graphs.items():
        x = noise(*graph.inputs[0].shape)
        got = Interpreter(str(path)).get_signature_runner(key)(x=x)["y"]
        assert decibels(got, execute(read_tflite(path, RULES.ops, key), [x], RULES.ops)[0]) > 100


@pytest.mark.parametrize(("rows", "scale", "words"), [(8, -1, "positive scales"), (8, 0, "positive"), (3, 1, "4 rows")])
def test_the_executor_refuses_the_blocks_that_litert_does(rows, scale, words):
    filter = Tensor.of(np.ones((rows, 32), np.int8))
    filter.quantization = Quantization.in_blocks(np.full((rows, 1), scale), 32)
    with pytest.raises(ExecutionError, match=words):
        execute(layer(filter, 1), [noise(1, 32)], RULES.ops)


@pytest.mark.parametrize("depth", [64, 608])  # the deeper one is fitted in parts
def test_int4_gives_blocks_where_the_depth_allows(depth):
    text = f"""(float[n, {depth}] x) => (float[n, 12] y) {{
        a = Gemm <transB = 1> (x, v, b)  c = Relu(a)  y = Gemm <transB = 1> (c, w)
    }}"""
    proto = model(text, v=weights(48, depth), b=(48,), w=weights(12, 48))
    conversion = quantized(proto, "int4", data=(data := samples(proto)))
    assert set(blocks_of(conversion)[:-1]) == {32} and blocks_of(conversion)[-1] == 0
    assert conversion.min_runtime_version == "2.22.0"
    for kernels in KERNELS:
        got = np.concatenate([run_litert(conversion.content, [one["x"]], kernels)[0] for one in data])
        assert decibels(got, answers(proto, data)[0]) > 17
    assert not any(blocks_of(quantized(proto, "int4", oldest_runtime="2.21")))
    assert blocks_of(quantized(proto, "int4", oldest_runtime="2.22")) == blocks_of(conversion)


def test_a_tied_table_is_stored_once():
    text = "(int64[3] x) => (float[3, 200] y) { rows = Gather(w, x)  y = Gemm <transB = 1> (rows, w) }"
    proto, data = model(text, w=(200, 128)), [{"x": np.array([199, 0, 3])}]
    conversion = quantized(proto, "int4", data=data)
    assert blocks_of(conversion) == [32, 32] and conversion.size < 200 * 128 * 4.5 / 8 + 2500
    [ours] = execute(graph_of(conversion), [data[0]["x"]], RULES.ops)
    for kernels in KERNELS:
        assert decibels(run_litert(conversion.content, [data[0]["x"]], kernels)[0], ours) > 60
    assert decibels(ours, answers(proto, data)[0]) > 17


def test_weights_too_small_for_float16_scales_get_none():
    proto = model("(float[2, 64] x) => (float[2, 8] y) { y = MatMul(x, w) }", w=noise(64, 8) * np.float32(1e-8))
    assert blocks_of(quantized(proto, "int4", data=None)) == [0]


def test_rows_that_the_model_selects_get_no_blocks_since_there_may_be_none():
    text = "(float[4, 64] x, bool[4] keep) => (float[k, 8] y) { r = Compress <axis = 0> (x, keep)  y = MatMul(r, w) }"
    data = [{"x": noise(4, 64), "keep": np.array([True, False, True, True])}]
    conversion = quantized(model(text, w=(64, 8)), "int4", data=data)
    assert blocks_of(conversion) == [0]
    assert run_litert(conversion.content, [noise(4, 64), np.zeros(4, bool)])[0].shape == (0, 8)


def test_another_tools_file_with_blocks_in_a_composite_op(tmp_path):
    path = written(layer(quantize_in_blocks(noise(8, 64)).quantized(0), 2), tmp_path / "m.tflite")
    file, x = schema.ModelT.InitFromPackedBuf(path.read_bytes()), noise(2, 64)
    [want] = run_litert(path, [x])
    file.subgraphs.append(copy.deepcopy(main := file.subgraphs[0]))
    file.subgraphs[1].operators[0].builtinOptions.asymmetricQuantizeInputs = False  # which blocks ignore
    file.operatorCodes.append(schema.OperatorCodeT(127, None, 1, schema.BuiltinOperator.STABLEHLO_COMPOSITE))
    main.operators = [op := schema.OperatorT(len(file.operatorCodes) - 1, main.inputs, main.outputs)]
    op.builtinOptions2Type = schema.BuiltinOptions2.StableHLOCompositeOptions
    op.builtinOptions2 = schema.StableHLOCompositeOptionsT("some.layer", 1, [0, 0, 1])
    builder = flatbuffers.Builder()
    builder.Finish(file.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())
    assert decibels(run_litert(path, [x])[0], want) > 100
    assert decibels(execute(read_tflite(path, RULES.ops), [x], RULES.ops)[0], want) > 100
