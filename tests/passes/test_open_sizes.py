"""Open sizes at their extremes: beyond 32 bits on the way, sharing a name, empty, and asked for before the invoke."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from support.litert import assert_litert_agrees, run_compiled, run_litert
from support.models import model, noise, pack

from convkit import convert
from convkit.errors import ValidationError

f32, i64 = np.float32, np.int64
RESAMPLED = model(
    "(float[n] x) => (y) { s = Shape(x) a = Mul(s, rate) y = Div(a, given) }", rate=i64([16000]), given=i64([44100])
)


def test_sizes_are_computed_beyond_32_bits():
    assert run_litert(convert(RESAMPLED).content, [noise(4 * 44100)])[0].tolist() == [64000]


@pytest.mark.parametrize(
    "steps",
    [
        "f = Cast<to = 1>(a) q = Div(f, real) c = Ceil(q) e = Cast<to = 7>(c) y = Slice(x, zero, e)",
        "e = Div(a, given) y = Slice(x, zero, e)",
        "square = Mul(s, a) y = Mod(square, given)",
        "y = Greater(a, given)",
        "less = Neg(a) y = Div(less, given)",
    ],
)
def test_large_sizes_give_what_int64_does(steps):
    constants = {"rate": i64([16000]), "given": i64([44100]), "real": f32(44100), "zero": i64([0])}
    proto = model(f"(float[n] x) => (y) {{ s = Shape(x) a = Mul(s, rate) {steps} }}", **constants)
    content = convert(proto).content
    for length in (7, 134_218, 300_001):
        assert_litert_agrees(content, proto, {"x": noise(length)})


def test_validation_finds_sizes_that_wrap_only_when_they_are_large(tmp_path):
    narrow = """
        macros:
          size_step(kind, a, b):
            let: {step: MUL if kind == 'product' else FLOOR_DIV}
            emit: CAST(step(CAST(a, to='i32'), CAST(b, to='i32')), to=dtype(a))"""
    with pytest.raises(ValidationError, match=r"with n = \d+, the sizes"):
        convert(RESAMPLED, rules=pack(tmp_path, narrow))


def test_axes_that_share_a_name_may_differ():
    text = '(float[1, 3, side, side] x) => (y) { y = Resize<mode = "linear">(x, , scales) }'
    proto = model(text, scales=f32([1, 1, 2, 2]))
    sample = {"x": noise(1, 3, 6, 8)}
    for options in ({}, {"data": sample}, {"shapes": {"x": [1, 3, 6, 8]}}):
        assert_litert_agrees(convert(proto, **options).content, proto, sample)
    assert convert(proto, dims={"side": 5}).outputs[0].shape == (1, 3, 10, 10)


def test_a_shape_pins_its_named_sizes_in_other_inputs():
    proto = model("(float[n, 4] a, float[n, 4] b) => (y) { y = Add(a, b) }")
    assert [port.shape for port in convert(proto, shapes={"a": [3, 4]}).inputs] == [(3, 4)] * 2
    assert [port.shape for port in convert(proto, shapes={"a": [3, 4], "b": [1, 4]}).inputs] == [(3, 4), (1, 4)]
    assert str(convert(proto).outputs[0].shape) == "(n, 4)"


def test_a_size_that_is_declared_as_0_is_open():
    proto = model("(float[0, 2] x) => (float[0, 2] y) { y = Neg(x) }")
    assert run_litert(convert(proto).content, [f32([[1, 2], [3, 4]])])[0].tolist() == [[-1, -2], [-3, -4]]
    assert proto.graph.input[0].type.tensor_type.shape.dim[0].HasField("dim_value")


HEAD = """c = Conv<pads = [1, 1, 1, 1]>(x, k) p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(c)
    d = Conv<group = 8>(p, each) y = Add(d, p) mean = GlobalAveragePool(y) flat = Flatten(mean)"""


@pytest.mark.parametrize("sides", ["6, 8", "height, width"])
def test_no_detections_run_through_a_head(sides):
    text = f"""(float[5, 4, {sides}] crops, float[5] scores) => (y, flat) {{
        kept = Greater(scores, half) x = Compress<axis = 0>(crops, kept) {HEAD} }}"""
    proto = model(text, half=f32(0.5), k=(8, 4, 3, 3), each=(8, 1, 1, 1))
    content = convert(proto).content
    for scores in ([0, 0, 0, 0, 0], [0, 1, 0, 1, 0]):
        assert_litert_agrees(content, proto, {"crops": noise(5, 4, 6, 8), "scores": f32(scores)})


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("sides", ["6, 8", "height, width"])
def test_an_empty_batch_keeps_its_other_sizes(sides, quantize):
    proto = model(f"(float[n, 4, {sides}] x) => (y, flat) {{ {HEAD} }}", k=(8, 4, 3, 3), each=(8, 1, 1, 1))
    content = convert(proto, quantize=quantize, data=[{"x": noise(2, 4, 6, 8, seed=i)} for i in range(4)]).content
    for batch in (0, 3):
        assert [y.shape for y in run_litert(content, [noise(batch, 4, 6, 8)])] == [(batch, 8, 3, 4), (batch, 8)]


def window(declared):
    text = (
        f"(float[16, 4] x, int64[1] p) => (float[{declared}, 4] y) {{ e = Add(p, two) s = Slice(x, p, e) y = Neg(s) }}"
    )
    return convert(model(text, two=i64([2])))


def test_a_slice_of_a_declared_length_has_a_fixed_shape():
    conversion, x = window(2), noise(16, 4)
    assert conversion.outputs[0].shape == (2, 4)
    for start in (0, 5, 14, -5):
        np.testing.assert_array_equal(run_compiled(conversion.content, [x, i64([start])])[0], -x[start:][:2])
    for start in (15, -2, -40, 2**40):  # the source would break its declaration
        with pytest.raises(RuntimeError):
            run_litert(conversion.content, [x, i64([start])])


def test_a_slice_of_an_open_length_may_fall_short():
    assert run_litert(window("rows").content, [noise(16, 4), i64([15])])[0].shape == (1, 4)


@pytest.mark.parametrize(
    ("nodes", "wanted"),
    [
        ("p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x) y = Resize(p, , scales)", [2, 3, 8, 12]),
        ('y = Conv<auto_pad = "SAME_LOWER", strides = [2, 2]>(x, k)', [2, 3, 5, 6]),
        ("y = ConvTranspose<strides = [2, 2]>(x, k)", [2, 3, 19, 25]),
        ("y, rest = Split<axis = 2, num_outputs = 2>(x)", [2, 3, 5, 12]),
        ("n = Size(x) f = Cast<to = 1>(n) y = Div(x, f)", [2, 3, 9, 12]),
        ("rows = Reshape(x, flat) y = GRU<hidden_size = 2>(rows, w, r)", [54, 1, 6, 2]),
    ],
)
def test_output_shapes_are_known_before_the_invoke(nodes, wanted):
    constants = {
        "scales": f32([1, 1, 2, 2]),
        "k": (3, 3, 3, 3),
        "flat": i64([-1, 6, 2]),
        "w": (1, 6, 2),
        "r": (1, 6, 2),
    }
    content = convert(model(f"(float[n, 3, h, wide] x) => (y) {{ {nodes} }}", **constants)).content
    interpreter = Interpreter(model_content=content)
    interpreter.resize_tensor_input(interpreter.get_input_details()[0]["index"], [2, 3, 9, 12])
    interpreter.allocate_tensors()
    assert interpreter.get_output_details()[0]["shape"].tolist() == wanted


def test_a_recurrence_is_right_across_its_blocks():
    proto = model("(float[t, 1, 2] x) => (y) { y = RNN<hidden_size = 3>(x, w, r) }", w=(1, 3, 2), r=noise(1, 3, 3) / 9)
    content = convert(proto).content
    for steps in (1, 32, 33, 1024, 1025, 2**15 + 70):
        assert_litert_agrees(content, proto, {"x": noise(steps, 1, 2)})


@pytest.mark.parametrize("op", ["Greater", "Sub", "Pow"])
def test_axes_that_may_be_broadcast_are_not_merged(op):
    proto = model(f"(float[n, n, 2, 1, 2, 2] a, float[n, n, 2, 2, 1, 2] b) => (y) {{ y = {op}(a, b) }}")
    feeds = {"a": abs(noise(1, 3, 2, 1, 2, 2)), "b": noise(3, 1, 2, 2, 1, 2)}
    assert_litert_agrees(convert(proto).content, proto, feeds)


def test_an_empty_batch_runs_through_a_backward_recurrence():
    text = '(float[3, n, 2] x) => (y) { y = RNN<hidden_size = 4, direction = "bidirectional">(x, w, r) }'
    content = convert(model(text, w=(2, 4, 2), r=(2, 4, 4))).content
    assert run_litert(content, [noise(3, 0, 2)])[0].shape == (3, 2, 0, 4)
