"""The micro target and --fixed-nms, with TFLite Micro as the judge."""

import re
import shutil
import subprocess

import numpy as np
import onnxruntime
import pytest
from support.models import model, noise

from convkit import UnsupportedError, UsageError, convert, run_program
from convkit.ir import NUMPY_TYPES

runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
MODELS = {
    "image": lambda: model(
        """(float[1, 3, 16, 16] x) => (y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, w) b = Sigmoid(a) c = Mul(a, b) d = GlobalAveragePool(c) e = HardSigmoid(d)
        f = Mul(c, e) g = ConvTranspose<strides = [2, 2]>(f, u) h = Flatten(g) i = MatMul(h, v) y = Softmax(i) }""",
        w=(8, 3, 3, 3), u=noise(8, 2, 2, 2) / 9, v=noise(2048, 40) / 99,
    ),
    "attention": lambda: model(
        """(float[1, 6, 8] x) => (y) { a = LayerNormalization(x, g) b = MatMul(a, w) k = Transpose<perm = [0, 2, 1]>(a)
        c = MatMul(b, k) d = Softmax(c) e = MatMul(d, x) y = Gelu(e) }""",
        g=(8,), w=noise(8, 8) / 4,
    ),
    "lstm": lambda: model(
        "(float[5, 1, 4] x) => (y) { y = LSTM<hidden_size = 6>(x, w, r) }", w=(1, 24, 4), r=(1, 24, 6)
    ),
    "long gru": lambda: model(
        "(float[70, 1, 4] x) => (y) { y = GRU<hidden_size = 6>(x, w, r) }", w=(1, 18, 4), r=noise(1, 18, 6) / 4
    ),
}  # fmt: skip


def in_micro(content, arena, inputs, outputs=1):
    micro = runtime.Interpreter.from_bytes(content, arena_size=arena)
    for position, array in enumerate(inputs):
        micro.set_input(array, position)
    micro.invoke()
    return micro, [micro.get_output(position) for position in range(outputs)]


def assert_micro_agrees(proto, conversion, feeds):
    wanted = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, feeds)
    inputs = [feeds[port.name].astype(NUMPY_TYPES[port.dtype]) for port in conversion.inputs]
    results = in_micro(conversion.content, conversion.placement.arena, inputs, len(wanted))[1]
    for got, want in zip(results, wanted, strict=True):
        np.testing.assert_allclose(got, want, 0, 1e-5)


def used_bytes(content, inputs, capfd):
    in_micro(content, 1 << 22, inputs)[0].print_allocations()
    return int(re.search(r"allocation total (\d+)", capfd.readouterr().err)[1])


def without_plan(content):
    return content.replace(b"OfflineMemoryAllocation", b"OfflineMemoryAllocatio_")


@pytest.mark.parametrize("mode", [None, "int8"])
@pytest.mark.parametrize("name", MODELS)
def test_micro_agrees_in_an_arena_no_larger_than_its_own(name, mode, tmp_path, capfd):
    proto = MODELS[name]()
    x = noise(*(dim.dim_value for dim in proto.graph.input[0].type.tensor_type.shape.dim))
    conversion = convert(proto, tmp_path / "m.tflite", target="micro", quantize=mode, min_sqnr=None, data={"x": x})
    content, want = conversion.path.read_bytes(), run_program(conversion.path, {"x": x})[0]["y"]
    is_exact = mode and "WHILE" not in conversion.ops  # a loop stays in float
    np.testing.assert_allclose(
        in_micro(content, conversion.placement.arena, [x])[1][0], want, 0, 0 if is_exact else 1e-5
    )
    assert used_bytes(content, [x], capfd) <= used_bytes(without_plan(content), [x], capfd)


def test_branches_are_finished_one_by_one_and_in_place(capfd):
    wide = " ".join(f"a{i} = MatMul(x, w{i})" for i in range(4))
    narrow = " ".join(f"b{i} = Tanh(a{i}) c{i} = MatMul(b{i}, v)" for i in range(4))
    weights = {f"w{i}": (2, 512) for i in range(4)}
    proto = model(f"(float[32, 2] x) => (y) {{ {wide} {narrow} y = Sum(c0, c1, c2, c3) }}", v=(512, 2), **weights)
    content, one_branch = convert(proto, target="micro").content, 32 * 512 * 4
    assert used_bytes(content, [noise(32, 2)], capfd) < 1.2 * one_branch
    assert used_bytes(without_plan(content), [noise(32, 2)], capfd) > 2 * one_branch


@pytest.mark.parametrize("sign", [1, -1])
def test_the_plan_covers_loops_and_branches(sign, capfd):
    chain = " ".join(f"{b} = {op}({a})" for a, b, op in zip("habc", "abcd", ["Tanh", "Abs", "Neg", "Elu"], strict=True))
    proto = model(
        f"""(float[64, 64] x, float[1] flag) => (y) {{ on = Greater(flag, zero) y = If(on) <
        then_branch = loops () => (float[64, 64] last) {{ last = Loop(turns, "", x) <
            body = turn (int64 i, bool go, float[64, 64] h) => (bool still, float[64, 64] next) {{
            {chain} next = Add(d, x) still = Identity(go) }}> }},
        else_branch = once () => (float[64, 64] e) {{ s = Sigmoid(x) t = Transpose(s) e = Mul(t, x) }}> }}""",
        zero=np.float32(0), turns=40,
    )  # fmt: skip
    conversion, feeds = convert(proto, target="micro"), {"x": noise(64, 64), "flag": np.float32([sign])}
    assert {"IF", "WHILE"} <= conversion.ops.keys()
    assert_micro_agrees(proto, conversion, feeds)
    planned = used_bytes(conversion.content, feeds.values(), capfd)
    assert planned < used_bytes(without_plan(conversion.content), feeds.values(), capfd)
    assert conversion.placement.arena < 1.1 * planned


def test_an_op_without_a_kernel_refuses_the_model():
    with pytest.raises(UnsupportedError, match=r"(?s)micro cannot run.*POW"):
        convert(model("(float[2, 3] x) => (y) { y = Pow(x, x) }"), target="micro")


def test_int64_inside_a_model_is_narrowed_where_it_fits():
    proto = model(
        """(float[5, 9] x) => (y) { a = ArgMax<axis = 1>(x) b = Mul(a, seven) c = Sub(b, twenty) d = Mod(c, nine)
        e = Transpose(d) f = CumSum(e, one) g = Div(f, seven) y = Gather(x, g) }""",
        seven=7, twenty=40, nine=4, one=1,
    )  # fmt: skip
    assert_micro_agrees(proto, convert(proto, target="micro"), {"x": noise(5, 9)})


def test_int64_that_may_not_fit_is_refused():
    proto = model("(float[3] x) => (y) { a = Cast<to = 7>(x) b = Mul(a, a) y = Cast<to = 1>(b) }")
    with pytest.raises(UnsupportedError, match=r"(?s)MUL.*not i64.*exceed 32 bits"):
        convert(proto, target="micro")


def test_int64_ports_become_int32_by_a_flag():
    proto = model("(int64[1, 4] ids) => (int64[1, 4, 1] y) { a = Gather(w, ids) y = ArgMax<axis = 2>(a) }", w=(9, 5))
    with pytest.raises(UnsupportedError, match="--int32"):
        convert(proto, target="micro")
    feeds = {"ids": np.int64([[0, 8, -9, 3]])}
    conversion = convert(proto, target="micro", int32=True, data=feeds)
    assert [(port.name, port.dtype) for port in conversion.inputs + conversion.outputs] == [
        ("ids", "i32"),
        ("y", "i32"),
    ]
    assert_micro_agrees(proto, conversion, feeds)
    with pytest.raises(UnsupportedError, match="within 32 bits"):
        convert(model("(int64[2] x) => (int64[2] y) { y = Mul(x, x) }"), target="micro", int32=True)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_the_header_holds_the_file_and_keeps_names_as_text(tmp_path):
    proto, name = model("(float[2, 3] x) => (y) { a = Tanh(x) y = CumSum(a, axis) }", axis=1), '*/"};\n#error é\\'
    proto.graph.input[0].name = proto.graph.node[0].input[0] = name
    conversion = convert(proto, tmp_path / "1 int.tflite", target="micro", c_source=True)
    mock = tmp_path / "tensorflow/lite/micro/micro_mutable_op_resolver.h"
    mock.parent.mkdir(parents=True)
    mock.write_text("""enum TfLiteStatus { kTfLiteOk };
        #define TF_LITE_ENSURE_STATUS(call) call
        namespace tflite { template <int n> struct MicroMutableOpResolver {
            int room = n; void AddTanh() { room--; } void AddCumSum() { room--; } }; }""")
    (tmp_path / "main.cc").write_text("""#include <cstdio>
        #include "1 int.h"
        using namespace model_1_int;
        int main() { OpResolver resolver; RegisterOps(resolver);
            printf("%zu %s", kArenaSize, kInputNames[0]); fwrite(kModel, 1, sizeof kModel, stdout);
            return resolver.room || (size_t)kModel % 16; }""")
    subprocess.run(["g++", "-std=c++17", "-I.", "main.cc", "-o", "main"], cwd=tmp_path, check=True)
    printed = subprocess.run([tmp_path / "main"], capture_output=True, check=True).stdout
    assert printed == f"{conversion.placement.arena} {name}".encode() + conversion.path.read_bytes()


def test_c_source_is_only_for_micro():
    with pytest.raises(UsageError, match="--target micro"):
        convert(MODELS["lstm"](), c_source=True)


def selection(rest="", centred=0, outputs="picked"):
    return model(
        f"""(float[2, 12, 4] boxes, float[2, 3, 12] scores) => ({outputs}) {{
        picked = NonMaxSuppression<center_point_box = {centred}>(boxes, scores, limit, overlap, floor) {rest} }}""",
        limit=[4], overlap=np.float32([0.2]), floor=np.float32([0.1]), two=2,
    )  # fmt: skip


@pytest.mark.parametrize("centred", [0, 1])
def test_a_fixed_selection_starts_with_the_sources_rows(centred):
    proto = selection(centred=centred)
    conversion = convert(proto, target="micro", fixed_nms=True)
    assert [(port.name, port.shape) for port in conversion.outputs] == [("picked", (24, 3)), ("picked_count", (1,))]
    for shift in (-9, -0.5, 9):
        feeds = {"boxes": abs(noise(2, 12, 4)), "scores": np.round(noise(2, 3, 12), 1) + np.float32(shift)}
        (want,) = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, feeds)
        rows, (found,) = in_micro(conversion.content, conversion.placement.arena, feeds.values(), 2)[1]
        np.testing.assert_array_equal(rows[:found], want)
        assert not rows[found:].any()


@pytest.mark.parametrize("target", ["micro", "gpu", "timvx"])
def test_ops_after_a_fixed_selection_have_fixed_sizes(target):
    proto = selection("i = Gather<axis = 1>(picked, two) y = Gather<axis = 1>(boxes, i)", outputs="y")
    assert convert(proto, target=target, fixed_nms=True).outputs[0].shape == (2, 24, 4)


def test_padding_rows_must_not_reach_a_reduction():
    with pytest.raises(UnsupportedError, match="--outputs"):
        convert(selection("y = ReduceMin(picked)", outputs="y"), fixed_nms=True)
