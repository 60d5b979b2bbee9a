import io
import itertools
import mmap
import runpy
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import tflite
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from flatbuffers import Builder, flexbuffers

from convkit.backends.tflite import weights as streaming
from convkit.backends.tflite import writer
from convkit.backends.tflite.reader import read_tflite
from convkit.backends.tflite.writer import write_tflite
from convkit.errors import ModelError, RuleError, UnsupportedError
from convkit.ir import NUMPY_TYPES, Deferred, Graph, Op, Quantization, Source, Tensor, sizes
from convkit.language import load_rules
from convkit.language.specs.ops import OpSpec

TABLE = {
    **load_rules().ops,
    "Warp": OpSpec.of("Warp", {"custom": True, "operands": {"x": "T"}, "options": {"by": None, "mode": "a"}}, {}, None),
}
WEIGHTS = np.arange(12 * 20, dtype="f4").reshape(12, 20)


def written(graph, table=TABLE, version=lambda op: 1, **keywords):
    file = io.BytesIO()
    write_tflite(graph, file, table, version, **keywords)
    return file.getvalue()


@pytest.fixture
def read(tmp_path_factory):
    def read(content):
        path = tmp_path_factory.mktemp("read") / "model.tflite"
        path.write_bytes(content)
        return read_tflite(path, TABLE)

    return read


def unpacked(content):
    """The file as LiteRT's own schema sees it."""
    return schema.ModelT.InitFromPackedBuf(content)


def run(content, **feeds):
    return Interpreter(model_content=content).get_signature_runner("serving_default")(**feeds)


def single(kind, inputs, result, **options):
    free = [tensor for tensor in dict.fromkeys(inputs) if tensor and not tensor.is_constant]
    return Graph(free, [result], [Op(kind, inputs, [result], options)])


def dense(batch=1):
    inputs = [Tensor("f32", (batch, 12)), Tensor.of(WEIGHTS.T), None]
    graph = single("FULLY_CONNECTED", inputs, Tensor("f32", (batch, 20)), activation="RELU")
    graph.input_names, graph.output_names = ["x"], ["y"]
    return graph


def control_flow():
    """Adds WEIGHTS while the sum's largest element is under 1000, or subtracts them once."""
    weights = Tensor.of(WEIGHTS)

    def matrix():
        return Tensor("f32", WEIGHTS.shape)

    condition = single("REDUCE_MAX", [matrix(), Tensor.of(np.array([0, 1], "i4"))], Tensor("f32", ()))
    largest, condition.outputs = condition.outputs[0], [Tensor("bool", ())]
    condition.ops.append(Op("LESS", [largest, Tensor.of(np.array(1000, "f4"))], condition.outputs, {}))
    body, otherwise = (single(kind, [matrix(), weights], matrix()) for kind in ("ADD", "SUB"))
    loop = single("WHILE", [matrix()], matrix(), condition_graph=condition, body_graph=body)
    graph = single("IF", [Tensor("bool", ()), matrix()], matrix(), then_graph=loop, else_graph=otherwise)
    graph.input_names, graph.output_names = ["grow", "x"], ["y"]
    return graph


def test_litert_runs_a_graph_with_a_free_size(read):
    content, x = written(dense(sizes.symbol())), np.eye(5, 12, dtype="f4") - 0.01
    np.testing.assert_allclose(run(content, x=x)["y"], np.maximum(x @ WEIGHTS, 0), atol=1e-4)
    assert len(unpacked(content).subgraphs[0].operators[0].inputs) == 2
    [op] = read(content).ops
    assert repr(op) == "FULLY_CONNECTED(f32[?, 12], f32[20, 12], None) -> f32[?, 20]"
    assert op.options == {"activation": "RELU", "keep_num_dims": True}
    assert np.array_equal(op.inputs[1].data, WEIGHTS.T) and not op.inputs[1].data.flags.writeable


def test_control_flow_runs_and_comes_back(read):
    content = written(control_flow())
    assert content == written(control_flow())
    for file, (grow, times) in itertools.product([content, written(read(content))], [(True, 5), (False, 0)]):
        np.testing.assert_array_equal(run(file, grow=np.array(grow), x=WEIGHTS)["y"], WEIGHTS * times)
    names = [tensor.name for subgraph in unpacked(content).subgraphs for tensor in subgraph.tensors]
    assert len(set(names)) == len(names) and content.count(WEIGHTS.tobytes()) == 1


@pytest.mark.parametrize("spec", [spec for spec in TABLE.values() if not spec.is_virtual], ids=lambda spec: spec.name)
def test_every_op_keeps_its_options(spec, read):
    required = {"to": "i16", "window": [2, 3], "squeeze_dims": [0, 2], "by": [0.5, 2.0]}
    others = {"VALID": "SAME", "NONE": "RELU6", "REFLECT": "SYMMETRIC", "i64": "i32", "i32": "i64"}

    def unusual(name, default):
        if default is None:
            return Graph() if name.endswith("graph") else required.get(name, 3)
        if isinstance(default, list):
            return list(range(2, 2 + len(default)))
        return others.get(default, default) if isinstance(default, str) else type(default)(not default)

    options = {name: unusual(name, default) for name, default in spec.options.items()}
    graph = single(spec.name, [Tensor("f32", (1,)) for _ in spec.operands], Tensor("i16", ()), **options)
    [op] = read(written(graph)).ops
    assert repr(op) == repr(graph.ops[0]) and op.options.keys() == options.keys()
    assert all(op.options[name] == value for name, value in options.items() if not isinstance(value, Graph))


def test_options_and_versions_land_where_litert_looks():
    x = Tensor("f32", (1, 9, 9, 1))
    calls = [("MAX_POOL_2D", {"window": [2, 3], "stride": [4, 5]}), ("GELU", {}), ("GELU", {"approximate": True})]
    ops = [Op(kind, [x], [Tensor("f32", ())], options) for kind, options in [*calls, ("Warp", {"by": np.int64(2)})]]
    model = unpacked(written(Graph([x], [], ops), version=lambda op: 1 + op.options.get("approximate", 0)))
    codes = [(c.builtinCode, c.deprecatedBuiltinCode, c.version, c.customCode) for c in model.operatorCodes]
    assert codes == [(17, 17, 1, None), (150, 127, 1, None), (150, 127, 2, None), (32, 32, 1, b"Warp")]
    pool, custom = model.subgraphs[0].operators[0].builtinOptions, model.subgraphs[0].operators[-1].customOptions
    assert (pool.filterHeight, pool.filterWidth, pool.strideH, pool.strideW, pool.padding) == (2, 3, 4, 5, 1)
    assert flexbuffers.Loads(custom.tobytes()) == {"by": 2, "mode": "a"}


def test_the_boundary_keeps_names_and_order(read):
    z, a, constant = Tensor("f32", ()), Tensor("f32", ()), Tensor.of(np.array(7, "i8"))
    inner, total = Tensor("f32", (), source=Source("again")), Tensor("f32", (), source=Source("sum"))
    ops = [Op("NEG", [z], [inner], {}), Op("ADD", [inner, a], [total], {})]
    graph = Graph([z, a], [total, z, total, constant], ops, ["z", "a"], ["y", "same", "again", "seven"])
    file = io.BytesIO()
    assert write_tflite(graph, file, TABLE, lambda op: 1) == {"y": Source("sum"), "again_0": Source("again")}
    content = file.getvalue()
    assert run(content, z=np.array(1, "f4"), a=np.array(4, "f4")) == {"y": 3, "same": 1, "again": 3, "seven": 7}
    details = Interpreter(model_content=content).get_input_details()
    assert [(entry["name"], entry["shape"].size) for entry in details] == [("z", 0), ("a", 0)]
    back = read(content)
    assert (back.input_names, back.output_names) == (graph.input_names, graph.output_names)


def test_declared_shapes_agree_and_are_not_empty():
    n, m = sizes.symbol(), sizes.symbol()
    graph = Graph([Tensor("f32", (n, m, 3)), Tensor("f32", ((n - 5) // 2,)), Tensor("f32", (3,))])
    tensors = unpacked(written(graph)).subgraphs[0].tensors
    assert [list(tensor.shape) for tensor in tensors] == [[8, 8, 3], [1], [3]]
    assert list(tensors[0].shapeSignature) == [-1, -1, 3] and tensors[2].shapeSignature is None
    assert list(unpacked(written(graph, placeholders={n.atom: 11})).subgraphs[0].tensors[0].shape) == [11, 1, 3]


def test_types_quantization_and_variables_come_back(read):
    arrays = [np.arange(count).astype(dtype) for dtype in NUMPY_TYPES.values() for count in (0, 3, 301)]
    codes, state = Tensor.of(np.ones((2, 3), "i1")), Tensor("f32", (2,), is_variable=True)
    codes.quantization = Quantization(np.array([0.5, 1, 2]), np.array([0, -1, 1], "i1"), axis=1)
    content = written(Graph([], [codes, state, *map(Tensor.of, arrays)]))
    codes_back, state_back, *constants = read(content).outputs
    np.testing.assert_equal(codes_back.quantization, codes.quantization)
    assert state_back.is_variable and not state_back.is_constant
    for constant, array in zip(constants, arrays, strict=True):
        np.testing.assert_array_equal(constant.data, array, strict=True)
    model, start = tflite.Model.GetRootAs(content), np.frombuffer(content, "u1").ctypes.data
    places = [model.Buffers(index).DataAsNumpy().ctypes.data - start for index in range(1, model.BuffersLength())]
    assert {place % 16 for place in places} == {0} and model.Buffers(0).DataLength() == 0


def test_equal_constants_share_a_buffer_and_are_computed_once(read):
    reads = []
    deferred = Tensor("f32", WEIGHTS.shape, Deferred(lambda: reads.append(1) or WEIGHTS.copy(), 1))
    lookalikes = [np.where(row == WEIGHTS, -1, WEIGHTS) for row in (3, 4, 3)]
    arrays = [WEIGHTS.copy("F"), WEIGHTS.view("u1"), *lookalikes, np.zeros(2, "f4"), np.zeros(1, "i8")]
    content = written(Graph([], [deferred, *map(Tensor.of, arrays)]))
    assert [tensor.buffer for tensor in unpacked(content).subgraphs[0].tensors] == [2, 2, 2, 3, 4, 3, 1, 1]
    np.testing.assert_equal([tensor.data for tensor in read(content).outputs], [WEIGHTS, *arrays])
    assert reads == [1]


def test_views_of_a_mapped_file_are_streamed_in_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "CHUNK_BYTES", 1 << 16)
    np.arange(1 << 20, dtype="f4").tofile(tmp_path / "weights")
    with (tmp_path / "weights").open("rb") as file:
        shared = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), "f4").reshape(8, 256, 512)
    private = np.memmap(tmp_path / "weights", "f4", "c")
    private[::1000] = -1
    views = [shared, shared.T, shared.transpose(0, 2, 1), shared[::-1, 1, ::3], np.broadcast_to(private[0], 999)]
    graph = Graph([], [Tensor.of(view) for view in [*views, private]])
    tracemalloc.start()
    with (tmp_path / "model").open("w+b") as file:
        write_tflite(graph, file, TABLE, lambda op: 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < shared.nbytes / 4 and private[0] == -1
    np.testing.assert_equal([t.data for t in read_tflite(tmp_path / "model", TABLE).outputs], [*views, private])


def test_a_large_file_locates_its_weights_by_offset(read, monkeypatch):
    monkeypatch.setattr(writer, "LARGEST_FLATBUFFER", 1000)
    content = written(dense())
    buffer = unpacked(content).buffers[1]
    assert buffer.data is None and buffer.offset % 16 == 0 and buffer.size == WEIGHTS.nbytes
    np.testing.assert_array_equal(run(content, x=np.ones((1, 12), "f4"))["y"][0], WEIGHTS.sum(0))
    np.testing.assert_array_equal(read(content).ops[0].inputs[1].data, WEIGHTS.T)
    with pytest.raises(ModelError, match="past the end"):
        read(content[:-1])


@pytest.mark.parametrize(
    ("kind", "entry", "error", "cause"),
    [
        ("MINE", {}, RuleError, "custom: true"),
        ("ADD", {"options": {"a": 1}}, RuleError, "needs a `table`"),
        ("ADD", {"options": {"a": 1}, "table": "AddOptions"}, RuleError, "no field a"),
        ("ADD", {"options": {"padding": "FULL"}, "table": "Pool2DOptions"}, UnsupportedError, "SAME, VALID"),
        ("ADD", {"options": {"axis": 2**40}, "table": "GatherOptions"}, UnsupportedError, "axis"),
    ],
)
def test_what_cannot_be_written_is_refused(kind, entry, error, cause):
    with pytest.raises(error, match=cause):
        written(single(kind, [], Tensor("f32", ())), {kind: OpSpec.of(kind, entry, {}, None)})


def repacked(graph, changes):
    """The file as another tool would lay it out, after setting fields given as dotted paths."""
    model, builder = unpacked(written(graph)), Builder()
    for path, value in changes.items():
        *steps, field = path.replace("main", "subgraphs.0").split(".")
        owner = model
        for step in steps:
            owner = owner[int(step)] if step.isdigit() else getattr(owner, step)
        setattr(owner, field, value)
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def test_a_file_of_another_tool_is_read(read):
    changes = {"signatureDefs": None, "main.operators.0.builtinOptions.quantizedBiasType": 2}
    assert written(read(repacked(dense(), changes))) == written(dense())


@pytest.mark.parametrize(
    ("build", "changes", "cause"),
    [
        (dense, {"version": 2}, "schema version is 2"),
        (dense, {"operatorCodes.0.builtinCode": 207}, "op STABLEHLO_SHIFT_LEFT is not in the op table"),
        (dense, {"operatorCodes.0.builtinCode": 32, "operatorCodes.0.customCode": "ADD"}, "custom op ADD is not"),
        (dense, {"main.operators.0.builtinOptions.weightsFormat": 1}, "FULLY_CONNECTED sets weights_format"),
        (dense, {"main.operators.0.builtinOptions.quantSpec": [1]}, "FULLY_CONNECTED sets field 5"),
        (dense, {"main.operators.0.inputs": [0]}, "lacks its operand filter"),
        (dense, {"main.operators.0.inputs": [0, -2]}, "tensor -2"),
        (dense, {"main.operators.0.outputs": [0]}, "writes x, which already has a value"),
        (dense, {"main.tensors.1.buffer": 0}, "has no data"),
        (dense, {"main.tensors.1.shape": [2]}, "has 960 bytes"),
        (dense, {"main.tensors.0.type": 5}, "x has the type STRING"),
        (control_flow, {"subgraphs.1.operators.0.builtinOptions.bodySubgraphIndex": 0}, "cycle"),
        (control_flow, {"subgraphs.3.operators.0.inputs": [4, 1]}, "not in running order"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(read, build, changes, cause):
    with pytest.raises(ModelError, match=cause):
        read(repacked(build(), changes))


def test_damage_gives_a_model_error_or_goes_unnoticed(tmp_path):
    content, path, causes = written(control_flow()), tmp_path / "model", []
    with pytest.raises(ModelError, match="No such file"):
        read_tflite(path, TABLE)
    for place in range(0, len(content) - WEIGHTS.nbytes, 3):
        path.write_bytes(content[:place])
        with pytest.raises(ModelError, match=r"truncated|identifier"):
            read_tflite(path, TABLE)
        path.write_bytes(content[:place] + b"\xfe" + content[place + 1 :])
        try:
            read_tflite(path, TABLE)
        except ModelError as error:
            causes.append(str(error))
    assert any("outside the file" in cause for cause in causes)


def test_the_schema_table_is_current():
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "tflite_schema.py"))
    assert script["TABLE"].read_text("utf-8") == script["schema_text"](), "run scripts/tflite_schema.py"
