"""--max-arena, with TFLite Micro and LiteRT as the judges."""

import re

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from support.models import converted, model, noise, pack, saved

from convkit import RuleError, UnsupportedError, UsageError, ValidationError, convert, load_rules, run_program
from convkit.arguments import byte_count
from convkit.builder import Journal, Workspace
from convkit.cli import main
from convkit.execute import execute
from convkit.npu.tiling.choice import chains_of
from convkit.npu.tiling.estimates import Memory, estimate
from convkit.npu.tiling.halos import Halos
from convkit.npu.tiling.rewriting import tile_graph

SAME = "pads = [1, 1, 1, 1]"
MODELS = {
    "inverted residual": lambda: model(
        f"""(float[1, 3, 45, 40] x) => (y) {{
        a = Conv<{SAME}, strides = [2, 2]>(x, w) b = Conv(a, e) c = Relu(b) d = Conv<{SAME}, group = 48>(c, k)
        s = Sigmoid(d) m = Mul(d, s) p = Conv(m, q) y = Add(a, p) }}""",
        w=noise(4, 3, 3, 3) / 4, e=(48, 4, 1, 1), k=noise(48, 1, 3, 3) / 3, q=noise(4, 48, 1, 1) / 7,
    ),
    "pools": lambda: model(
        f"""(float[1, 2, 37, 38] x) => (y) {{
        a = Conv<dilations = [2, 1], pads = [2, 2, 2, 2]>(x, w) b = AveragePool<kernel_shape = [3, 3], {SAME}>(a)
        c = MaxPool<kernel_shape = [3, 3], strides = [2, 2], {SAME}>(b)
        d = AveragePool<kernel_shape = [4, 3], strides = [3, 2], auto_pad = "SAME_UPPER">(c) y = Conv(d, v) }}""",
        w=noise(24, 2, 3, 5) / 5, v=(2, 24, 2, 1),
    ),
    "sound": lambda: model(
        """(float[1, 2, 1801] x) => (y) {
        a = Conv<pads = [4, 0]>(x, w) b = Tanh(a) c = Conv<pads = [4, 4], dilations = [4]>(b, v) d = Add(b, c)
        y = Conv<strides = [4]>(d, u) }""",
        w=noise(24, 2, 5) / 3, v=noise(24, 24, 3) / 8, u=noise(2, 24, 6) / 9,
    ),
    "decoder": lambda: model(
        f"""(float[1, 2, 22, 25] x) => (y) {{
        a = Conv(x, w) l, r = Split<axis = 1, num_outputs = 2>(a) t = Tanh(r) j = Concat<axis = 1>(t, l)
        b = Resize<mode = "nearest", nearest_mode = "floor", coordinate_transformation_mode = "asymmetric">(j, , f)
        c = Mul(b, mask) d = Conv<{SAME}>(c, v) y = Softmax<axis = 1>(d) }}""",
        w=(32, 2, 1, 1), f=np.float32([1, 1, 2, 2]), mask=(44, 50), v=noise(2, 32, 3, 3) / 17,
    ),
}  # fmt: skip


def feeds_of(proto):
    return {"x": noise(*(dim.dim_value for dim in proto.graph.input[0].type.tensor_type.shape.dim))}


def options_for(proto, mode, target="tflite"):
    return {"target": target, "quantize": mode, "min_sqnr": None, "data": feeds_of(proto)}


def least_arena(proto, **options):
    with pytest.raises(UnsupportedError, match="does not fit an arena of 1 bytes") as refusal:
        convert(proto, max_arena=1, **options | {"validate": False})
    return int(re.search(r"--max-arena (\d+)", str(refusal.value))[1])


def in_litert(conversion, x):
    kernels = OpResolverType.BUILTIN_REF
    litert = Interpreter(model_content=conversion.content, experimental_op_resolver_type=kernels)
    litert.allocate_tensors()
    ops = [op for op in litert._get_ops_details() if op["op_name"] != "DEQUANTIZE"]
    indices = [litert.get_input_details()[0]["index"], *(int(i) for op in ops for i in op["outputs"])]
    spans = [(array.ctypes.data, array.nbytes) for array in (litert.tensor(i)() for i in indices)]
    assert max(map(sum, spans)) - min(spans)[0] <= conversion.tiling.arena
    return litert.get_signature_runner()(x=x)["y"]


@pytest.mark.parametrize(
    ("name", "mode"), [*((name, "int8") for name in MODELS), ("pools", None), ("inverted residual", "int16x8")]
)
def test_micro_gives_the_same_bits_in_the_least_arena(name, mode):
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    proto = MODELS[name]()
    options = options_for(proto, mode, "micro")
    least, whole = least_arena(proto, **options), convert(proto, **options)
    tiled = convert(proto, max_arena=least, **options)
    assert tiled.placement.arena == tiled.tiling.arena == least < 0.8 * whole.placement.arena
    assert tiled.tiling.untiled_arena == whole.placement.arena
    results = []
    for conversion in (whole, tiled):
        micro = runtime.Interpreter.from_bytes(conversion.content, arena_size=conversion.placement.arena)
        micro.set_input(options["data"]["x"], 0)
        micro.invoke()
        results.append(micro.get_output(0))
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("name", MODELS)
def test_any_chain_on_any_grid_gives_the_same_bits_and_the_estimated_work(name):
    proto, journal = MODELS[name](), Journal()
    convert(proto, journal=journal, io_type="int8", validate=False, **options_for(proto, "int8"))
    graph, workspace, random = journal.graph, Workspace(load_rules()), np.random.default_rng(0)
    halos, x = Halos(graph, workspace), random.integers(-128, 128, graph.inputs[0].shape, np.int8)
    estimates, want = estimate(graph, halos, Memory()), execute(graph, [x], None)
    lengths = (estimates.last - estimates.first + 1) * (estimates.tiles > 0) * (estimates.tiles <= 9)
    assert lengths.max() == len(graph.ops)
    for i in random.choice(len(lengths), 12, False, lengths**2 / (lengths**2).sum()):
        tiled = tile_graph(graph, chains_of(estimates, [i]), workspace).graph
        np.testing.assert_array_equal(execute(tiled, [x], workspace.rules.ops), want)
        marked = [op for op in tiled.ops if op.origin.tile]
        assert sum(map(halos.multiplications, marked)) == estimates.multiplications[i]
        assert {op.origin.tile.number for op in marked} - {None} == set(range(estimates.tiles[i]))


@pytest.mark.parametrize("mode", [None, "float16", "int8"])
def test_litert_gives_the_same_bits_and_tiles_share_their_weights(mode):
    proto = MODELS["inverted residual"]()
    options = options_for(proto, mode)
    roomy = convert(proto, max_arena="1G", **options)
    assert not roomy.tiling.chains and roomy.content == convert(proto, **options).content
    tiled = convert(proto, max_arena=roomy.tiling.arena * 7 // 10, **options)
    assert tiled.tiling.chains and tiled.tiling.multiplications < 1.25 * tiled.tiling.untiled_multiplications
    assert tiled.ops["DEQUANTIZE"] == roomy.ops["DEQUANTIZE"] or mode == "int8"
    np.testing.assert_array_equal(*(in_litert(each, options["data"]["x"]) for each in (roomy, tiled)))


def test_a_hybrid_layer_stays_whole_since_it_scales_by_all_of_its_operand():
    proto = model(
        f"(float[1, 16, 24, 24] x) => (y) {{ a = Conv<{SAME}>(x, w) y = Conv<{SAME}>(a, v) }}",
        w=(128, 16, 3, 3), v=(8, 128, 3, 3),
    )  # fmt: skip
    assert least_arena(proto, **options_for(proto, "dynamic")) > 128 * 24 * 24 * 4 > least_arena(proto)


@pytest.mark.parametrize("mode", [None, "int8"])
def test_a_command_sequence_runs_in_the_smaller_arena(mode, tmp_path):
    proto = MODELS["inverted residual"]()
    options = options_for(proto, mode, "timvx")
    whole = convert(proto, tmp_path / "whole", **options)
    budget = whole.placement.arena * 2 // 3
    tiled = convert(proto, tmp_path / "tiled", max_arena=budget, **options)
    assert tiled.placement.arena == tiled.tiling.arena <= budget and not tiled.placement.cpu_ops
    listings = (next(file for file in each.files if file.suffix == ".json") for each in (whole, tiled))
    want, got = (run_program(listing, options["data"])[0]["y"] for listing in listings)
    np.testing.assert_allclose(got, want, 0, 0 if mode else 1e-5)


def test_the_summary_names_each_chain_and_the_cost(tmp_path, capsys):
    assert main(["run", str(saved(MODELS["pools"](), tmp_path)), "--max-arena", "128 KiB"]) == 0
    summary = capsys.readouterr().out
    assert re.search(r"tiles +take the arena from \d+ to \d+ bytes, with [\d.]+% more multiplications", summary)
    assert re.search(r"chain .*Conv.*: \d+ ops in .* tiles, along axis", summary)


def test_a_target_that_cannot_cut_tiles_says_so(tmp_path):
    rules = pack(tmp_path, "targets: {acme: {extends: portable, accepts: {'CONV_2D, TRANSPOSE': {}}}}")
    proto = model("(float[1, 2, 30, 30] x) => (y) { a = Conv(x, w) y = Conv(a, v) }", w=(32, 2, 3, 3), v=(2, 32, 3, 3))
    with pytest.raises(UnsupportedError, match=r"tiles need a SLICE of .*, and acme has no such op"):
        convert(proto, rules=rules, target="acme", max_arena="50k")


@pytest.mark.parametrize(
    ("halo", "error", "words"),
    [
        ("[halo(0), halo(1), halo(2), None]", ValidationError, "a tile of AVERAGE_POOL_2D differs"),
        ("[halo(0), halo(1, repeats=2), None, None]", RuleError, "`tiling` of AVERAGE_POOL_2D does not fit"),
        ("[0, 1, 2, 3]", RuleError, r"must give a `halo\(...\)` or None for each axis"),
    ],
)
def test_a_wrong_halo_in_a_pack_is_found(halo, error, words, tmp_path):
    rules = pack(tmp_path, f"ops: {{AVERAGE_POOL_2D: {{tiling: {{halo: {{x: '{halo}'}}}}}}}}")
    proto = model(
        """(float[1, 1, 30, 30] x) => (y) {
        a = Conv(x, w) b = AveragePool<kernel_shape = [3, 3], auto_pad = "SAME_UPPER">(a) y = Conv(b, v) }""",
        w=(32, 1, 1, 1), v=(1, 32, 1, 1),
    )  # fmt: skip
    with pytest.raises(error, match=words):
        convert(proto, rules=rules, max_arena="150k")


def test_open_sizes_must_be_pinned():
    proto = model("(float[n, 2, 30, 30] x) => (y) { a = Conv(x, w) y = Conv(a, v) }", w=(32, 2, 3, 3), v=(2, 32, 3, 3))
    with pytest.raises(UsageError, match="needs fixed sizes, and the input `x`"):
        convert(proto, max_arena="1M")
    assert converted(proto, dims={"n": 3}, max_arena="200k").tiling.chains


def test_sizes_are_read_as_people_write_them():
    sizes = {800_000: 800_000, "800k": 800_000, "800 kB": 800_000, "512KiB": 2**19, "1.5MB": 1_500_000, "64B": 64}
    assert {text: byte_count("max_arena", text) for text in sizes} == sizes
    for wrong in (0, -1, "", "0.1", "1e3", "12 cats", 2.5, True, "k"):
        with pytest.raises(UsageError, match="takes a number of bytes like"):
            byte_count("max_arena", wrong)
