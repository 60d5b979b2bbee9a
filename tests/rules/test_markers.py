"""A NaN, an infinity or a huge value reaches no result that ONNX Runtime leaves finite."""

import numpy as np
import onnx
import pytest
from support.litert import KERNEL_SETS, run_litert
from support.text_models import floats, parse

import convkit
from convkit.errors import ConvkitError
from convkit.frontend.reader import Model
from convkit.validate.oracle.onnx_runtime import open_session

MARKERS = [np.nan, np.inf, -np.inf, 1e9]


def marked(x, place, markers=MARKERS):
    return [np.where(np.arange(x.size).reshape(x.shape) == place, np.float32(marker), x) for marker in markers]


@pytest.fixture
def assert_agrees(tmp_path):
    def check(text, first, *others, opset=21, **constants):
        """`first` lists the values to try for the first input."""
        model, path = parse(text), tmp_path / "m.tflite"
        model.opset_import[0].version = opset
        model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in constants.items())
        convkit.convert(model, path, validate=False)
        source = open_session(Model(model))
        for inputs in ([x, *others] for x in first):
            want = source.run(None, {port.name: x for port, x in zip(model.graph.input, inputs, strict=True)})[0]
            is_finite = np.isfinite(want)
            assert is_finite.any()
            for kernels in KERNEL_SETS:
                got = run_litert(path, inputs, kernels)[0]
                np.testing.assert_allclose(got[is_finite], want[is_finite], 1e-3, 1e-5, err_msg=kernels)

    return check


@pytest.mark.parametrize(("channels", "window"), [(1, (1, 5)), (1, (4, 4)), (3, (1, 1)), (3, (7, 1)), (3, (3, 5))])
def test_a_filter_reads_only_its_window(assert_agrees, channels, window):
    text = f"(float[1, {channels}, h, 20] x) => (float[1, ?, ?, ?] y) {{ y = Conv<group = {channels}>(x, w) }}"
    assert_agrees(text, marked(floats(1, channels, 12, 20), 132), w=floats(channels, 1, *window))


@pytest.mark.parametrize("options", ['mode = "linear", antialias = 1', 'mode = "cubic", antialias = 1'])
def test_a_smoothing_resize_reads_only_its_window(assert_agrees, options):
    text = f"(float[1, 1, 24, 24] x) => (float[1, 1, ?, ?] y) {{ y = Resize<{options}>(x, , s) }}"
    images = [x for place in range(0, 576, 25) for x in marked(floats(1, 1, 24, 24), place, [np.nan, np.inf])]
    assert_agrees(text, images, s=np.float32([1, 1, 0.4, 0.3]))


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("mode", "corners"), [("linear", 0), ("nearest", 1)])
def test_a_grid_may_hold_a_division_by_zero(assert_agrees, mode, corners, padding):
    options = f'mode = "{mode}", padding_mode = "{padding}", align_corners = {corners}'
    text = f"(float[1, 2, 3, 2] g, float[1, 2, 4, 5] x) => (float[1, 2, 2, 3] y) {{ y = GridSample<{options}>(x, g) }}"
    assert_agrees(text, marked(floats(1, 2, 3, 2) / 2, 4, [np.nan, np.inf, -np.inf, 1e25]), floats(1, 2, 4, 5))


def test_an_offset_that_is_not_finite_reads_nothing(assert_agrees):
    text = "(float[1, 8, 3, 3] o, float[1, 1, 4, 4] x) => (float[1, 2, 3, 3] y) { y = DeformConv(x, w, o) }"
    assert_agrees(text, marked(floats(1, 8, 3, 3), 13), floats(1, 1, 4, 4), opset=22, w=floats(2, 1, 2, 2))


def test_a_region_outside_the_image_does_not_read_its_border(assert_agrees):
    text = "(float[1, 1, 4, 4] x, float[1, 4] r) => (float[1, 1, 1, 1] y) { y = RoiAlign<sampling_ratio = 2>(x, r, i) }"
    assert_agrees(text, marked(floats(1, 1, 4, 4), 15), np.float32([[7, 7, 9, 9]]), i=np.int64([0]))


def test_a_small_box_far_away_is_selected_once(assert_agrees):
    text = "(float[1, 3, 4] b) => (int64[?, 3] y) { y = NonMaxSuppression<center_point_box = 1>(b, s, n) }"
    boxes = np.float32([[[1e9, 0, 1, 1], [0, 0, 1, 1], [5, 5, 1, 1]]])
    assert_agrees(text, [boxes], s=np.float32([[[3, 2, 1]]]), n=np.int64([9]))


def test_a_query_that_sees_no_key_gives_zeros(assert_agrees):
    text = """(float[1, 1, 2, 4] q, float[1, 1, 2, 4] k, bool[2, 2] m) => (float[1, 1, 2, 4] y) {
        y = Attention(q, k, k, m) }"""
    assert_agrees(text, marked(floats(1, 1, 2, 4), 1), floats(1, 1, 2, 4), np.bool_([[0, 0], [1, 1]]), opset=23)


def test_a_row_whose_squares_underflow_is_normalized_to_zeros(assert_agrees):
    rows = np.float32([[1e-25, -2e-25], [0, 0], [3, 4]])
    assert_agrees("(float[3, 2] x) => (float[3, 2] y) { y = LpNormalization(x) }", [rows])


@pytest.mark.parametrize("op", ["Sin", "Cos", "Tan"])
def test_waves_take_any_angle(assert_agrees, op):
    assert_agrees(f"(float[n] x) => (float[n] y) {{ y = {op}(x) }}", [np.float32([1, 3e8, -1e9, 1.7e12, 3e38])])


def test_whole_quotients_stay_whole(assert_agrees):
    text = "(float[n] x) => (float[n] y) { q = Div(x, k) y = Floor(q) }"
    assert_agrees(text, [np.arange(500, dtype=np.float32) * 41], k=np.array(41, np.float32))


def test_a_division_in_a_function_does_not_kill_the_process(tmp_path):
    model = parse("""(int32[2] x, int32[1] z) => (int32[2] y) { h = local.Ratio(x, z) y = Neg(h) }
        <domain: "local", opset_import: ["": 21]> Ratio(a, b) => (q) { q = Div(a, b) }""")
    x = np.int32([7, -(2**31)])
    assert convkit.convert(model, tmp_path / "m.tflite", data={"x": x, "z": np.int32([3])}).validation.samples
    with pytest.raises(ConvkitError, match="divides -2147483648 by -1"):
        convkit.convert(model, tmp_path / "m.tflite", data={"x": x, "z": np.int32([-1])})
