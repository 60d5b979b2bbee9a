"""What is done to samples before they calibrate a model."""

import itertools
import re
from functools import cache

import numpy as np
import pytest
from PIL import Image
from support.models import model, noise

from convkit import load_rules
from convkit.builder import Workspace
from convkit.compiler.source import selected
from convkit.errors import ModelError
from convkit.frontend.reader import read_model
from convkit.lowering import lower
from convkit.programs import samples_of
from convkit.samples.reading import Pixels, Sample
from convkit.validate.inputs.batches import split_batches
from convkit.validate.inputs.sample_checks import check_calibration

rules = cache(load_rules)
MEAN, STD = (np.array(x, "f").reshape(3, 1, 1) for x in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
FRACTIONS = np.random.default_rng(0).random((12, 1, 3, 4, 4), np.float32)
SCALES = {"0 to 1": FRACTIONS, "0 to 255": FRACTIONS * 255, "normalised": (FRACTIONS - MEAN) / STD}


def lowered(text, **weights):
    weights = {name: np.float32(x) if type(x) is float else x for name, x in weights.items()}
    source, ports = selected(read_model(model(text, **weights)), rules(), {}, {}, (), ())
    return lower(source, ports, Workspace(rules())).graph


def picture_model(first_ops, **weights):
    return lowered(f"(float[1, 3, 4, 4] x) => (y) {{ {first_ops} y = Conv(n, w) }}", w=(2, 3, 1, 1), **weights)


def check(graph, **arrays):
    samples = (Sample(dict(zip(arrays, row, strict=True)), {}) for row in zip(*arrays.values(), strict=False))
    check_calibration(graph, samples, rules().ops)


def test_samples_that_show_nothing_are_refused():
    graph = lowered("(float[1, 8] x, float[1, 8] mask) => (y) { y = Mul(x, mask) }")
    real, ones = noise(300, 1, 8), np.ones((300, 1, 8), "f")
    with pytest.raises(ModelError, match=r"(?s)the 300 samples are all copies of one.*--trust-data"):
        check(graph, x=real[[0] * 300], mask=ones)
    for count in (1, 32):
        with pytest.raises(ModelError, match="blank: `x` is all 0, `mask` is all 1"):
            check(graph, x=0 * ones[:count], mask=ones)
    for rows in ([0], range(32), [0] * 299 + [1]):
        check(graph, x=real[rows], mask=ones)


@pytest.mark.parametrize(
    ("first_ops", "weights", "takes"),
    [
        ("c = Sub(x, m) n = Div(c, s)", {"m": MEAN * 255, "s": STD * 255}, "0 to 255"),
        ("n = Sub(x, m)", {"m": 123.7}, "0 to 255"),
        ("n = Div(x, s)", {"s": 255.0}, "0 to 255"),
        ("c = Mul(x, s) n = Sub(c, m)", {"s": 1 / 127.5, "m": 1.0}, "0 to 255"),
        ("f = Div(x, top) c = Sub(f, m) n = Div(c, s)", {"top": 255.0, "m": MEAN, "s": STD}, "0 to 255"),
        ("c = Sub(x, m) n = Div(c, s)", {"m": MEAN, "s": STD}, "0 to 1"),
        ("c = Mul(x, s) n = Sub(c, m)", {"s": 255.0, "m": MEAN * 255}, "0 to 1"),
        ("n = Identity(x)", {}, None),
        ("n = Mul(x, s)", {"s": 22.6}, None),
        ("n = Div(x, s)", {"s": 32768.0}, None),
        ("n = Add(x, m)", {"m": 273.15}, None),
        ("c = Mul(x, s) n = Add(c, m)", {"s": STD / 0.5, "m": (MEAN - 0.5) / 0.5}, None),  # as torchvision's Inception
    ],
)
def test_pictures_on_another_scale_are_refused(first_ops, weights, takes):
    graph = picture_model(first_ops, **weights)
    for scale, pictures in SCALES.items():
        if takes in (None, scale):
            check(graph, x=pictures)
        else:
            with pytest.raises(ModelError, match=rf"(?s)`x` go from .* so it takes {takes}\n.*--trust-data"):
                check(graph, x=pictures)


def test_near_copies_are_refused_and_features_with_large_offsets_are_not():
    with pytest.raises(ModelError, match="copies of one, or nearly so"):
        check(picture_model("n = Identity(x)"), x=FRACTIONS[0] + 1e-3 * noise(12, 1, 3, 4, 4))
    mean, std = np.array([[48.1, 11.5, 1013, 300], [1e-3, 1e-3, 1, 0.1]], "f")
    graph = lowered("(float[1, 4] x) => (y) { c = Sub(x, m) n = Div(c, s) y = MatMul(n, w) }", m=mean, s=std, w=(4, 2))
    check(graph, x=noise(16, 1, 4) * std + mean)
    folded = noise(4, 16) / std[:, None]
    graph = lowered("(float[1, 4] x) => (y) { y = Gemm(x, w, b) }", w=folded, b=-mean @ folded)
    check(graph, x=noise(16, 1, 4) * std + mean)


@pytest.mark.parametrize("white", [4095, 65535])
def test_pictures_of_more_bits_on_another_scale_are_refused(white):
    graph = picture_model("n = Div(x, s)", s=float(white))
    check(graph, x=FRACTIONS * white)
    with pytest.raises(ModelError, match=rf"(?s)divides by {white}, so it takes 0 to {white}.*--std 0.00001525902"):
        check(graph, x=FRACTIONS)


def test_unusual_pictures_pass():
    graph = picture_model("n = Div(x, s)", s=255.0)
    check(graph, x=FRACTIONS * 12)
    check(graph, x=np.concatenate([0 * FRACTIONS, FRACTIONS, FRACTIONS * 3, FRACTIONS * 255]))  # a fade-in
    graph = picture_model("c = Sub(x, m) n = Div(c, s)", m=MEAN, s=STD)
    for pictures in (1 - FRACTIONS / 100, FRACTIONS / 100, np.where(FRACTIONS > 0.98, 50, FRACTIONS)):
        check(graph, x=pictures)


def test_the_flag_that_is_named_mends_images(tmp_path):
    graph = picture_model("c = Sub(x, m) n = Div(c, s)", m=123.7, s=58.4)
    pixels = (FRACTIONS[0, 0] * 255).astype(np.uint8)
    Image.fromarray(pixels.transpose(1, 2, 0)).save(tmp_path / "a.png")
    with pytest.raises(ModelError, match=r"subtracts 123\.7 and divides by 58\.4") as refusal:
        check_calibration(graph, samples_of(tmp_path, graph), rules().ops)
    std = float(re.search(r"--std (\S+)", str(refusal.value))[1])
    [sample] = samples_of(tmp_path, graph, Pixels.checked([], [std]))
    np.testing.assert_allclose(sample.feeds["x"][0], pixels, 1e-6)
    check_calibration(graph, [sample], rules().ops)


def test_features_are_not_to_be_standardised_twice():
    mean, std = np.array([[5e4, 40, 0.5, 1013], [2e4, 12, 0.2, 8]], "f")
    graph = lowered("(float[1, 4] x) => (y) { c = Sub(x, m) n = Div(c, s) y = MatMul(n, w) }", m=mean, s=std, w=(4, 2))
    check(graph, x=3 * noise(16, 1, 4) * std + mean)
    with pytest.raises(ModelError, match="standardises each feature itself"):
        check(graph, x=noise(16, 1, 4))


def test_a_mask_is_no_picture():
    graph = lowered("(float[1, 1, 4, 4] x) => (y) { c = Sub(one, x) y = Mul(c, low) }", one=1.0, low=-1e4)
    check(graph, x=FRACTIONS[:, :, :1].round())


def test_sound_samples_are_not_all_read():
    pictures = itertools.chain(FRACTIONS, map(pytest.fail, ["it read on"]))
    check(picture_model("c = Sub(x, m) n = Div(c, s)", m=MEAN, s=STD), x=pictures)


def split(text, *feeds):
    graph = lowered(text, w=(8, 8), axis=np.array([0]))
    return [sample.feeds for sample in split_batches(graph, [Sample(x, {}) for x in feeds], lambda: graph)]


@pytest.mark.parametrize(("rows", "parts"), [(1, 1), (20, 20), (640, 64)])
def test_an_open_batch_is_cut(rows, parts):
    text = "(float[?, 8] x, float[?, 1] z, float[8] b) => (y) { m = MatMul(x, w) p = Mul(m, z) y = Add(p, b) }"
    feeds = {"x": noise(rows, 8), "z": noise(rows, 1), "b": noise(8)}
    found = split(text, feeds)
    assert len(found) == parts and all(part["b"] is feeds["b"] for part in found)
    np.testing.assert_equal([np.concatenate([part[name] for part in found]) for name in "xz"], [feeds["x"], feeds["z"]])
    assert len(split(text, *[feeds] * 9)) == 9


@pytest.mark.parametrize(
    "body",
    [
        "y = Softmax<axis = 0>(x)",
        "y = ReduceSum(x, axis)",
        "t = Transpose(x) a = MatMul(x, t) s = Softmax(a) y = MatMul(s, x)",
    ],
)
def test_a_sequence_stays_whole(body):
    steps = np.zeros((20, 8), "f")
    steps[3:6] = noise(3, 8)
    assert len(split(f"(float[batch, 8] x) => (y) {{ {body} }}", {"x": steps})) == 1
