"""`--pixels`, `--bgr`, `--softmax` and `--io-type float`."""

import numpy as np
import pytest
from camera import IMAGENET, SIZE, network, normalised, photos, saved_photos, softmax, source_results
from support.litert import run_litert
from support.models import decibels, model, noise, saved

from convkit import ModelError, UsageError, convert, run_program
from convkit.cli import main
from convkit.verify import verify


def results(conversion, pictures):
    return np.concatenate([run_litert(conversion.content, [x[None]])[0] for x in pictures])


def in_micro(content, array):
    interpreter = pytest.importorskip("tflite_micro").runtime.Interpreter.from_bytes(content, arena_size=2**20)
    interpreter.set_input(array, 0)
    interpreter.invoke()
    return interpreter.get_output(0)


@pytest.mark.parametrize("flags", [IMAGENET, {**IMAGENET, "bgr": True}, {"mean": [0.5], "std": [0.5]}, {}])
def test_every_pixel_of_a_float_result_is_the_sources_also_at_the_border(flags):
    proto = network("maps")
    conversion = convert(proto, pixels=True, **flags)
    assert [(x.dtype, x.shape) for x in conversion.inputs] == [("u8", (1, SIZE, SIZE, 3))]
    assert conversion.ops.keys() <= {"DEQUANTIZE", "ADD", "CONV_2D"}
    want = np.moveaxis(source_results(proto, photos()[:3], **flags), 1, -1)
    np.testing.assert_allclose(results(conversion, photos()[:3]), want, atol=1e-4)


@pytest.mark.parametrize("padding", ["pads = [1, 1, 1, 1]", "pads = [2, 0, 0, 2]"])
def test_int8_has_no_step_for_the_mean_and_loses_nothing_to_a_float_input(padding):
    proto, flags = network("maps", padding=padding), {**IMAGENET, "bgr": True}
    ours = convert(proto, pixels=True, quantize="int8", data=photos()[:, None], **flags)
    plain = convert(proto, io_layout="nhwc", quantize="int8", data=normalised(photos(), **flags)[:, None])
    assert ours.ops == {"QUANTIZE": 1, "CONCATENATION": 2, "CONV_2D": 2, "DEQUANTIZE": 2}
    want = np.moveaxis(source_results(proto, photos(), **flags), 1, -1)
    got, usual = results(ours, photos()), results(plain, np.moveaxis(normalised(photos(), **flags), 1, -1).copy())
    for part in (np.s_[:], np.s_[:, 0], np.s_[:, :, -1]):
        assert decibels(got[part], want[part]) > decibels(usual[part], want[part]) - 0.5


@pytest.mark.parametrize(
    "options",
    [{"quantize": mode} for mode in ("auto", "float16", "dynamic", "int4", "int16x8")]
    + [{"quantize": "int8", "target": "micro", "max_arena": "100k"}, {"quantize": "int8", "io_type": "uint8"}],
    ids=str,
)
def test_every_quantization_takes_pixels(options):
    proto = network("maps")
    conversion = convert(proto, pixels=True, data=photos()[:8, None], **IMAGENET, **options)
    (port,), (result,) = conversion.inputs, conversion.outputs
    assert (port.dtype, port.scale, port.zero_point) == ("u8", 1, 0)
    got = (results(conversion, photos()[8:]) - np.float32(result.zero_point)) * (result.scale or 1)
    assert decibels(got, np.moveaxis(source_results(proto, photos()[8:], **IMAGENET), 1, -1)) > 25


def test_dark_samples_leave_room_for_white_and_an_npu_gets_every_op():
    options = {"quantize": "int8", "target": "ethos-u55", "fallback": False, "min_sqnr": None}
    conversion = convert(network(), pixels=True, data=photos()[:8, None] // 4, **options)
    assert conversion.inputs[0][1:] == ("u8", (1, SIZE, SIZE, 3), 1, 0) and not conversion.placement.cpu_ops


@pytest.mark.parametrize(("quantize", "least"), [(None, 100), ("int8", 25)])
def test_micro_takes_a_frame_and_its_cast(quantize, least):
    proto = model(
        f"""(uint8[1, {SIZE}, {SIZE}, 3] frame) => (float[1, 4, 30, 30] y) {{
            t = Transpose<perm = [0, 3, 1, 2]>(frame) f = Cast<to = 1>(t) s = Div(f, white) x = Sub(s, half)
            y = Conv(x, w) }}""",
        white=np.float32(255),
        half=np.float32(0.5),
        w=(4, 3, 3, 3),
    )
    conversion = convert(proto, target="micro", quantize=quantize, data=photos()[:8, None])
    assert not conversion.ops.keys() & {"CAST", *["ADD", "MUL", "DIV"] * bool(quantize)}
    want = run_litert(convert(proto).content, [photos()[:1]])[0]
    assert decibels(in_micro(conversion.content, photos()[:1]), want) > least


def test_pixels_and_a_softmax_run_in_micro():
    conversion = convert(network(), target="micro", pixels=True, softmax=True, labels=list("abcde"), **IMAGENET)
    want = softmax(source_results(network(), photos()[:1], **IMAGENET))
    np.testing.assert_allclose(in_micro(conversion.content, photos()[:1]), want, atol=1e-5)


@pytest.mark.parametrize(
    ("signature", "body", "stored"),
    [
        ("float[n, 8, 9, 3]", "t = Transpose<perm = [0, 3, 1, 2]>(x) y = Conv(t, w)", "[n, 8, 9, 3]"),
        ("float[3, 8, 9]", "t = Unsqueeze(x, first) y = Conv(t, w)", "[8, 9, 3]"),
        ("float[1, 1, h, v]", "y = Conv(x, grey)", "[1, h, v, 1]"),
        ("uint8[1, 3, 8, 9]", "t = Cast<to = 1>(x) y = Conv(t, w)", "[1, 8, 9, 3]"),
    ],
)
def test_other_kinds_of_image_input(signature, body, stored):
    proto = model(
        f"({signature} x) => (float[a, b, c, d] y) {{ {body} }}", w=(2, 3, 3, 3), grey=(2, 1, 3, 3), first=[0]
    )
    conversion = convert(proto, pixels=True, io_layout="onnx")
    assert (conversion.inputs[0].dtype, str(list(conversion.inputs[0].shape))) == ("u8", stored)
    assert conversion.outputs[0].shape[1] == 2


def test_samples_may_be_pictures_pixels_or_the_sources_own_inputs(tmp_path):
    flags, pictures = {**IMAGENET, "bgr": True}, photos()[:8]
    forms = [saved_photos(tmp_path / "photos", pictures), pictures[:, None], normalised(pictures, **flags)[:, None]]
    assert len({convert(network(), pixels=True, quantize="int8", data=x, **flags).content for x in forms}) == 1
    with pytest.raises(ModelError, match="no picture gives with this --mean and --std"):
        convert(network(), pixels=True, data=forms[-1])


def test_verify_and_exec_need_no_flags(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    saved(network(), tmp_path), saved_photos(tmp_path / "photos", photos()[:2])
    flags = "--mean 0.485,0.456,0.406 --std 0.229,0.224,0.225 --bgr --softmax"
    want = softmax(source_results(network(), photos()[:2], **IMAGENET, bgr=True))
    for form in ("", "--pixels"):
        assert main(f"run model.onnx {flags} {form}".split()) == 0
        got = np.concatenate([x["scores"] for x in run_program("model.tflite", "photos")])
        np.testing.assert_allclose(got, want, atol=1e-5)
        assert main(["verify", "model.onnx", "model.tflite", "--data", "photos"]) == 0
    assert not (found := verify("model.onnx", "model.tflite", runtime="litert")).problems and not found.sqnr
    assert "gets them with --mean 0.485,0.456,0.406" in capsys.readouterr().out
    assert verify("model.onnx", "model.tflite", **IMAGENET).problems  # without BGR


@pytest.mark.parametrize(
    ("proto", "options", "message"),
    [
        (model("(float[1, 8] x) => (float[1, 8] y) { y = Relu(x) }"), {}, "needs an image input"),
        (network(), {"mean": [0.5, 0.5]}, "1 or 3 numbers"),
        (network(first="x = Div(image, white)", white=255), {}, "takes 0 to 255\n.*--std 0.003921569"),
        (network(first="s = Sub(image, m) x = Div(s, d)", m=0.45, d=0.22), IMAGENET, "takes 0 to 1\n.*neither"),
        (network(), {"softmax": ["score"]}, "did you mean `scores`"),
    ],
    ids=range(5),
)
def test_flags_that_do_not_fit_are_refused(proto, options, message):
    with pytest.raises(UsageError, match=message):
        convert(proto, pixels=True, **options)


def test_a_softmax_goes_along_the_classes_in_any_opset():
    proto = model("(float[1, 3, 4, 5] x) => (float[1, 2, 4, 5] y) { y = Conv(x, w) }", '"": 11', w=(2, 3, 1, 1))
    (plain,), (got,) = (run_litert(convert(proto, softmax=x).content, [noise(1, 3, 4, 5)]) for x in (False, True))
    np.testing.assert_allclose(got, softmax(plain, 1), atol=1e-6)


def test_a_softmax_is_added_only_where_it_belongs():
    proto = model("(float[2, 4] x) => (float[2, 4] a, float[2, 4] b) { a = Neg(x) b = Softmax(x) }")
    with pytest.raises(UsageError, match="--softmax-on a"):
        convert(proto, softmax=True)
    conversion = convert(proto, softmax=["a", "b"])
    assert conversion.ops["SOFTMAX"] == 2 and "`b` already goes through a softmax" in conversion.notes[0]


@pytest.mark.parametrize("kind", ["float16", "double"])
@pytest.mark.parametrize("pixels", [False, True])
def test_io_type_float_leaves_no_other_float(kind, pixels):
    conversion = convert(network(kind=kind), io_type="float", pixels=pixels)
    assert [x.dtype for x in conversion.inputs + conversion.outputs] == ["u8" if pixels else "f32", "f32"]
    assert "CAST" not in conversion.ops
    (got,) = run_litert(conversion.content, [photos()[:1] if pixels else normalised(photos()[:1]).copy()])
    np.testing.assert_allclose(got, source_results(network(), photos()[:1]), atol=1e-2)


def test_io_type_float_on_ports_that_are_passed_on_or_constant():
    proto = model(
        "(float16[2] x, double[2] idle) => (float16[2] x, float16[2] y, float16[2] z) { y = Identity(x) z = Neg(c) }",
        c=np.float16([1, 2]),
    )
    conversion = convert(proto, io_type="float")
    got = run_litert(conversion.content, [np.float32([3, 4])] * 2)
    assert {x.dtype for x in got} == {np.dtype(np.float32)} and np.array_equal(got, [[3, 4], [3, 4], [-1, -2]])


def test_a_softmax_over_many_classes_widens_no_layer_that_the_logits_do_not_need(tmp_path):
    proto = model(
        "(float[1, 16] x) => (float[1, 600] y) { a = MatMul(x, v) r = Relu(a) y = MatMul(r, w) }",
        v=noise(16, 32) / 4,
        w=noise(32, 600, seed=1) * 3,
    )
    options = {"quantize": "int8", "data": noise(64, 1, 16, seed=2)}
    least = 25
    conversion = convert(proto, tmp_path / "m.tflite", softmax=True, min_sqnr=least, **options)
    assert conversion.sqnr["y"] < least < conversion.sqnr["y (before its softmax)"]
    assert [layer.split()[0] for layer in conversion.widened] == ["Softmax"]
    found = verify(proto, conversion.path, data=options["data"], min_sqnr=least)
    assert not found.problems and found.sqnr["y"] == pytest.approx(conversion.sqnr["y"])


def test_good_logits_do_not_excuse_a_coarse_softmax():
    proto = model("(float[1, 16] x) => (float[1, 300] y) { y = MatMul(x, w) }", w=noise(16, 300) / 16)
    conversion = convert(proto, softmax=True, quantize="int8", data=noise(32, 1, 16), min_sqnr=None)
    assert max(conversion.sqnr.values()) < 6
