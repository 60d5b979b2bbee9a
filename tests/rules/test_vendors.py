"""Other tools' ops, beside numpy versions of their definitions."""

import numpy as np
import pytest
from support.litert import assert_litert_agrees, run_litert
from support.models import model, noise

from convkit import convert

QONNX = '"": 13, "onnx.brevitas": 1'


def quant(x, scale, low, high):
    return np.round(np.clip(x / scale, low, high)) * scale


@pytest.mark.parametrize("bits", [4, 8])
def test_the_layers_between_quant_nodes_run_on_integers(bits):
    top, w, u, b = 2 ** (bits - 1) - 1, noise(16, 24), noise(16, 8, seed=1), noise(16, seed=2)
    steps = {"sx": 3.1, "sw": np.abs(w).max(1, keepdims=True), "sh": 7.3, "su": 2.9, "sy": 43.0}
    steps = {name: np.float32(reach / top) for name, reach in steps.items()}
    proto = model(
        """(float[32, 24] x) => (float[32, 8] y) {
        a = onnx.brevitas.Quant<signed = 1, narrow = 0>(x, sx, zero, bits)
        wq = onnx.brevitas.Quant<signed = 1, narrow = 1>(w, sw, zero, bits)
        c = Gemm<transB = 1>(a, wq, b) d = Relu(c)
        h = onnx.brevitas.Quant<signed = 0, narrow = 0>(d, sh, zero, bits)
        uq = onnx.brevitas.Quant<signed = 1, narrow = 1>(u, su, zero, bits)
        e = MatMul(h, uq)
        y = onnx.brevitas.Quant<signed = 1, narrow = 0>(e, sy, zero, bits) }""",
        QONNX, w=w, u=u, b=b, zero=np.float32(0), bits=np.float32(bits), **steps,
    )  # fmt: skip
    conversion, x = convert(proto), noise(32, 24, seed=5)
    hidden = quant(x, steps["sx"], -top - 1, top) @ quant(w, steps["sw"], -top, top).T + b
    sums = quant(hidden, steps["sh"], 0, 2 * top + 1) @ quant(u, steps["su"], -top, top)
    errors = np.abs(run_litert(conversion.content, [x])[0] - quant(sums, steps["sy"], -top - 1, top)) / steps["sy"]
    assert errors.max() < 1.01 and (errors > 0.01).mean() < 0.02  # the kernels round the bias to the sums' grid
    assert conversion.ops["FULLY_CONNECTED"] == 2
    assert (conversion.ops["QUANTIZE"], conversion.ops["DEQUANTIZE"]) == (1, 1)


def test_a_batch_norm_joins_its_integer_layer():
    w, gain, shift, x = noise(4, 3, 1, 1), np.float32([1.5, -0.7, 0.3, -2]), noise(4, seed=1), noise(1, 3, 9, 9, seed=2)
    proto = model(
        """(float[1, 3, 9, 9] x) => (y) {
        a = onnx.brevitas.Quant(x, sx, zero, bits) wq = onnx.brevitas.Quant(w, sw, zero, bits) c = Conv(a, wq)
        d = BatchNormalization<epsilon = 0.0>(c, gain, shift, mean, variance) e = Relu(d)
        y = onnx.brevitas.Quant<signed = 0, narrow = 0>(e, sx, zero, bits) }""",
        QONNX, w=w, gain=gain, shift=shift, mean=np.zeros(4, "f4"), variance=np.ones(4, "f4"),
        sx=np.float32(0.37), sw=np.float32(0.29), zero=np.float32(0), bits=np.float32(4),
    )  # fmt: skip
    conversion = convert(proto, data={"x": x})
    sums = np.einsum("nchw,oc->nhwo", quant(x, 0.37, -7, 7), quant(w[..., 0, 0], 0.29, -7, 7))
    want = quant(sums * gain + shift, 0.37, 0, 15).transpose(0, 3, 1, 2)
    errors = np.abs(run_litert(conversion.content, [x])[0] - want)
    assert errors.max() < 0.38 and (errors > 0.01).mean() < 0.03
    assert (conversion.ops["QUANTIZE"], conversion.ops["DEQUANTIZE"], conversion.ops["MUL"]) == (1, 1, 0)


def greedy(boxes, scores, floor, overlap, rows, by_class):
    """The box and the class of each detection in one image, where boxes are [boxes, classes, 4]."""

    def iou(a, b):
        shared = np.prod(np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0))
        return shared / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - shared)

    kept = []
    for at in sorted(zip(*np.nonzero(scores > floor), strict=True), key=lambda at: -scores[at]):
        if all(iou(boxes[at], boxes[other]) <= overlap for other in kept if not by_class or other[1] == at[1]):
            kept.append(at)
    return kept[:rows]


def detector_outputs(kinds):
    random = np.random.default_rng(kinds)
    centres, sides = random.uniform(2, 8, (2, 30, kinds, 2)), random.uniform(2, 6, (2, 30, kinds, 2))
    scores = random.uniform(0, 1, (2, 30, 3)) * [[[1]], [[0.55]]]  # the second image has few detections
    corners = np.concatenate([centres - sides / 2, centres + sides / 2], -1)
    return [np.float32(x) for x in (corners, np.concatenate([centres, sides], -1), scores)]


@pytest.mark.parametrize(("kinds", "coding", "agnostic"), [(1, 0, 0), (3, 1, 0), (1, 1, 1)])
def test_efficient_nms(kinds, coding, agnostic):
    corners, centred, scores = detector_outputs(kinds)
    proto = model(
        f"""(float[n, 30, {kinds}, 4] b, float[n, 30, 3] s) => (count, boxes, scores, classes) {{
        count, boxes, scores, classes = TRT.EfficientNMS_TRT<score_threshold = 0.5, iou_threshold = 0.3,
            max_output_boxes = 12, box_coding = {coding}, class_agnostic = {agnostic}>(b, s) }}""",
        '"": 13, "TRT": 1',
    )
    content = convert(proto).content
    count, boxes, best, classes = run_litert(content, [centred if coding else corners, scores])
    for i, own in enumerate(np.broadcast_to(corners, (2, 30, 3, 4))):
        kept = greedy(own, scores[i], 0.5, 0.3, 12, not agnostic)
        spare = 12 - len(kept)
        assert count[i] == [len(kept)] and classes[i].tolist() == [kind for _, kind in kept] + [0] * spare
        np.testing.assert_allclose(boxes[i], [own[at] for at in kept] + [[0] * 4] * spare, atol=1e-5)
        np.testing.assert_array_equal(best[i], [scores[i][at] for at in kept] + [0] * spare)
    assert not any(x.any() for x in run_litert(content, [corners, scores * 0]))


@pytest.mark.parametrize("kinds", [1, 3])
def test_batched_nms_of_mmdeploy(kinds):
    corners, _, scores = detector_outputs(kinds)
    proto = model(
        f"""(float[2, k, {kinds}, 4] b, float[2, k, 3] s) => (dets, labels) {{ dets, labels = mmdeploy.TRTBatchedNMS<
        score_threshold = 0.5, iou_threshold = 0.3, topk = 8, keep_topk = 12, clip_boxes = 0>(b, s) }}""",
        '"": 13, "mmdeploy": 1',
    )
    dets, labels = run_litert(convert(proto).content, [corners, scores])
    for i, own in enumerate(np.broadcast_to(corners, (2, 30, 3, 4))):
        kept = greedy(own, scores[i] * (scores[i] >= np.sort(scores[i], 0)[-8]), 0.5, 0.3, 12, True)
        spare = 12 - len(kept)
        assert labels[i].tolist() == [kind for _, kind in kept] + [-1] * spare
        np.testing.assert_array_equal(dets[i], [[*own[at], scores[i][at]] for at in kept] + [[0] * 5] * spare)


def test_deformable_attention():
    value, weights = noise(2, 16, 3, 4), noise(2, 5, 3, 2, 2, seed=1)
    places, shapes, starts = noise(2, 5, 3, 2, 2, 2, seed=2) / 3 + 0.5, [[3, 4], [2, 2]], [0, 12]
    want = np.zeros((2, 5, 3, 4), np.float32)
    for at in np.ndindex(weights.shape):
        (image, query, head, level, _), (rows, columns) = at, shapes[at[3]]
        x, y = places[at] * [columns, rows] - 0.5
        shares = np.outer(*(np.maximum(1 - np.abs(np.arange(n) - p), 0) for n, p in ((rows, y), (columns, x))))
        want[image, query, head] += weights[at] * shares.ravel() @ value[image, starts[level] :, head][: shares.size]
    proto = model(
        """(float[2, 16, 3, 4] v, float[2, 5, 3, 2, 2, 2] p, float[2, 5, 3, 2, 2] w) => (y) {
        y = mmdeploy.MMCVMultiScaleDeformableAttention<im2col_step = 64>(v, shapes, starts, p, w) }""",
        '"": 13, "mmdeploy": 1', shapes=shapes, starts=starts,
    )  # fmt: skip
    data = {"v": value, "p": places, "w": weights, "y": want.reshape(2, 5, 12)}
    assert_litert_agrees(convert(proto).content, proto, data)
