"""The matcher keeps any rewrite safe, and the packaged rewrites leave models in their fastest form."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from support.litert import assert_litert_agrees, run_litert
from support.models import converted, model, noise, pack

from convkit import convert
from convkit.errors import RuleError

SINE_OF_DOUBLE = """
rewrites:
  - {name: mine, match: SIN(x) * COS(x), emit: SIN(x + x) * 0.5}
"""


def outside_xnnpack(content):
    """The interpreter lists delegated ops too, so they are found by walking back from each partition's results."""
    interpreter = Interpreter(model_content=content)
    interpreter.allocate_tensors()
    ops = interpreter._get_ops_details()
    left = {op["index"]: op["op_name"] for op in ops if op["op_name"] != "DELEGATE"}
    producers = {tensor: op for op in ops if op["index"] in left for tensor in op["outputs"]}
    for partition in (op for op in ops if op["op_name"] == "DELEGATE"):
        pending = list(partition["outputs"])
        while pending:
            tensor = pending.pop()
            if tensor not in partition["inputs"] and tensor in producers and left.pop(producers[tensor]["index"], None):
                pending.extend(producers[tensor]["inputs"])
    return sorted(left.values())


def weights(**shapes):
    """Random weights that keep activations near 1."""
    return {
        name: noise(*shape, seed=seed) / np.float32(np.prod(shape[1:]) ** 0.5)
        for seed, (name, shape) in enumerate(shapes.items())
    }


@pytest.mark.parametrize(
    ("outputs", "nodes", "fires"),
    [
        ("y", "c = Cos(x) y = Mul(s, c)", True),
        ("y", "c = Cos(x) y = Mul(c, s)", True),
        ("y", "c = Cos(z) y = Mul(s, c)", False),
        ("y", "c = Cos(x) p = Mul(s, c) y = Add(p, s)", False),
        ("y, s", "c = Cos(x) y = Mul(s, c)", False),
    ],
    ids=["as written", "swapped", "another tensor", "inner result read again", "inner result is an output"],
)
def test_a_pattern_matches_only_what_it_can_replace(tmp_path, outputs, nodes, fires):
    proto = model(f"(float[5] x, float[5] z) => ({outputs}) {{ s = Sin(x) {nodes} }}")
    assert ("COS" not in converted(proto, rules=pack(tmp_path, SINE_OF_DOUBLE)).ops) == fires


def test_only_commutative_ops_match_swapped(tmp_path):
    rules = pack(tmp_path, "rewrites: [{name: mine, match: x - ABS(x), emit: 'MINIMUM(x + x, 0)'}]")
    for operands, fires in (("x, a", True), ("a, x", False)):
        proto = model(f"(float[5] x) => (y) {{ a = Abs(x) y = Sub({operands}) }}")
        assert ("ABS" not in converted(proto, rules=rules).ops) == fires


def test_an_op_that_broadcasts_is_not_taken_for_neutral():
    proto = model("(float[5] x) => (y) { y = Mul(x, one) }", one=np.ones((1, 1), np.float32))
    assert converted(proto).outputs[0].shape == (1, 5)


def test_rewrites_that_undo_each_other_are_named(tmp_path):
    rules = """
    rewrites:
      - {name: there, match: SIN(x), emit: COS(pi / 2 - x)}
      - {name: back, match: COS(x), emit: SIN(pi / 2 - x)}
    """
    with pytest.raises(RuleError, match=r"without end.*mine\.yaml"):
        convert(model("(float[5] x) => (y) { y = Sin(x) }"), rules=pack(tmp_path, rules))


@pytest.mark.parametrize(
    ("layer", "shape", "kind"),
    [
        ("Conv<pads=[1, 1, 1, 1]>", (4, 4, 3, 3), "CONV_2D"),
        ("Conv<pads=[0, 0, 1, 1], strides=[2, 2], group=2>", (4, 2, 3, 3), "CONV_2D"),
        ("Conv<pads=[2, 2, 2, 2], dilations=[2, 2], group=4>", (4, 1, 3, 3), "DEPTHWISE_CONV_2D"),
    ],
)
def test_padding_batch_norm_and_relu_go_into_the_convolution(layer, shape, kind):
    text = f"(float[1, 4, 6, 6] x) => (y) {{ c = {layer}(x, w) n = BatchNormalization(c, g, b, m, v) y = Relu(n) }}"
    proto = model(text, w=shape, g=(4,), b=(4,), m=(4,), v=np.float32([1, 2, 3, 4]))
    assert set(converted(proto).ops) == {kind, "TRANSPOSE"}


@pytest.mark.parametrize(
    ("nodes", "kind"),
    [
        ("d = Div(x, root) e = Erf(d) a = Add(e, one) m = Mul(x, a) y = Mul(m, half)", "GELU"),
        ("h = Mul(half, x) d = Div(x, root) e = Erf(d) a = Add(one, e) y = Mul(a, h)", "GELU"),
        ("a = Add(x, three) c = Clip(a, zero, six) m = Mul(x, c) y = Div(m, six)", "HARD_SWISH"),
        ("h = HardSigmoid<alpha=0.16666667>(x) y = Mul(h, x)", "HARD_SWISH"),
    ],
)
def test_spelled_out_activations_become_one_op(nodes, kind):
    numbers = {"root": 2**0.5, "zero": 0, "half": 0.5, "one": 1, "three": 3, "six": 6}
    proto = model(f"(float[4, 9] x) => (y) {{ {nodes} }}", **{name: np.float32(n) for name, n in numbers.items()})
    assert converted(proto).ops == {kind: 1}


def test_rounding_by_a_large_number_stays():
    text = "(float[4, 3] x) => (y) { p = MatMul(x, w) a = Add(p, large) y = Sub(a, large) }"
    assert converted(model(text, w=(3, 5), large=np.float32(1.5 * 2**23))).ops["ADD"] == 2


@pytest.mark.parametrize("stride", [(1, 1), (2, 2), (3, 3), (1, 4), (2, 1)])
@pytest.mark.parametrize("window", [(1, 2), (2, 2), (3, 3), (4, 8)])
@pytest.mark.parametrize("edges", ["pads=[0, 0, 0, 0]", "pads=[0, 1, 0, 1]", 'auto_pad="SAME_UPPER"'])
def test_transposed_convolutions_keep_their_result(stride, window, edges):
    if "SAME" in edges:  # ONNX leaves open what a window narrower than its stride gives here
        window = tuple(map(max, window, stride))
    text = f"(float[2, 3, 4, n] x) => (y) {{ y = ConvTranspose<strides={list(stride)}, {edges}>(x, w, b) }}"
    proto = model(text, w=(3, 2, *window), b=(2,))
    converted(proto)
    assert outside_xnnpack(converted(proto, dims={"n": 3}).content) == []


def test_a_large_depthwise_window_follows_the_sizes_of_each_run():
    text = "(float[2, 3, h, w] x) => (y) { y = Conv<group=3, pads=[3, 3, 3, 3]>(x, filter) }"
    proto = model(text, **weights(filter=(3, 1, 7, 7)))
    conversion = converted(proto, target="xnnpack")
    assert conversion.ops["DEPTHWISE_CONV_2D"] == 3
    assert outside_xnnpack(conversion.content) == []
    assert_litert_agrees(conversion.content, proto, {"x": noise(2, 3, 11, 5)})


def test_a_small_cnn_runs_wholly_in_xnnpack():
    text = """(float[1, 3, 16, 16] x) => (y) {
        p = Pad<mode="reflect">(x, border) a = Conv(p, first) fine = HardSwish(a)
        d = Conv<strides=[2, 2], pads=[1, 1, 1, 1]>(fine, down) coarse = Relu(d)
        m = GlobalAveragePool(coarse) s = HardSigmoid(m) g = Mul(coarse, s) gated = Add(coarse, g)
        u = Resize<mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor">(gated, "", twice)
        j = Concat<axis=1>(u, fine) c = Conv<pads=[1, 1, 1, 1]>(j, mix)
        v = Resize<mode="nearest">(c, "", twice) t = ConvTranspose<strides=[2, 2]>(v, up)
        y = LogSoftmax<axis=1>(t)
    }"""
    filters = weights(first=(16, 3, 3, 3), down=(40, 16, 3, 3), mix=(24, 56, 3, 3), up=(24, 2, 2, 2))
    proto = model(text, border=[0, 0, 1, 1, 0, 0, 1, 1], twice=np.float32([1, 1, 2, 2]), **filters)
    assert outside_xnnpack(converted(proto).content) == []


def test_a_small_transformer_runs_wholly_in_xnnpack():
    text = """(float[1, 6, 16] x, float[1, 1, 1, 6] mask) => (y) {
        n = LayerNormalization(x, g, b) p = MatMul(n, qkv) r = Reshape(p, heads)
        t = Transpose<perm=[2, 0, 3, 1, 4]>(r) q = Gather(t, zero) k = Gather(t, one) v = Gather(t, two)
        kt = Transpose<perm=[0, 1, 3, 2]>(k) s = MatMul(q, kt) d = Div(s, root) m = Add(d, mask) w = Softmax(m)
        a = MatMul(w, v) at = Transpose<perm=[0, 2, 1, 3]>(a) f = Reshape(at, flat) o = MatMul(f, out)
        e = Gelu(o) z = Add(e, x) y = Gather<axis=1>(z, zero)
    }"""
    numbers = {"heads": [1, 6, 3, 2, 8], "flat": [1, 6, 16], "zero": 0, "one": 1, "two": 2, "root": np.float32(8**0.5)}
    proto = model(text, g=(16,), b=(16,), **weights(qkv=(16, 48), out=(16, 16)), **numbers)
    assert outside_xnnpack(converted(proto).content) == []


def test_ops_outside_xnnpack_are_noticed():
    proto = model("(float[5] x) => (y) { r = Relu(x) y = CumSum(r, axis) }", axis=0)
    assert outside_xnnpack(converted(proto).content) == ["CUMSUM"]


def test_rewrites_that_bring_back_what_they_replaced_are_refused(tmp_path):
    rules = """
        rewrites:
          - {name: there, match: COS(x), emit: ABS(SIN(x))}
          - {name: back, match: SIN(x), emit: EXP(COS(x))}
    """
    with pytest.raises(RuleError, match="undo each other"):
        convert(model("(float[2, 3] x) => (y) { y = Cos(x) }"), rules=pack(tmp_path, rules), validate=False)


@pytest.mark.parametrize("spare", range(4))
@pytest.mark.parametrize(
    ("axis", "points", "window", "attributes"),
    [
        (1, 4, (3, 3), "pads=[1, 1, 1, 1]"),
        (1, 6, (3, 3), "pads=[1, 1, 1, 1]"),
        (1, 6, (3, 2), "strides=[1, 2], dilations=[1, 3]"),
        (1, 6, (4, 2), 'auto_pad="SAME_UPPER"'),
        (1, 6, (5, 3), "pads=[4, 0, 0, 1]"),
        (2, 4, (1, 3), "strides=[2, 1]"),
        (2, 6, (1, 5), "pads=[0, 2, 0, 2]"),
    ],
)
def test_winograd_keeps_the_result_at_every_remainder(tmp_path, axis, points, window, attributes, spare):
    at_any_size = f"""
    rewrites:
      - name: mine
        stage: tune
        match: CONV_2D(x, w, b, padding=padding, activation=activation, **options)
        when: shape(w)[{axis}] > 1
        emit: winograd(x, w, b, {axis}, {points}, shape(result)[{axis}], padding, activation, options)
    """
    text = f"(float[n, 3, {8 + spare}, {9 + spare}] x) => (y) {{ c = Conv<{attributes}>(x, w, b) y = Relu(c) }}"
    conversion = converted(model(text, w=(2, 3, *window), b=(2,)), target="xnnpack", rules=pack(tmp_path, at_any_size))
    assert conversion.ops["DEPTHWISE_CONV_2D"] == points
    assert outside_xnnpack(conversion.content) == []


@pytest.mark.parametrize(("step", "layers"), [(1, 1), (0.3, 6)])
def test_a_filter_of_whole_numbers_is_applied_exactly(step, layers):
    text = "(float[1, 64, 32, 32] x) => (y) { y = Conv<pads=[1, 1, 1, 1]>(x, w) }"
    assert (
        convert(model(text, w=noise(64, 64, 3, 3).round() * np.float32(step)), target="xnnpack").ops["CONV_2D"]
        == layers
    )


def test_the_file_grows_only_as_far_as_the_target_lets_it(tmp_path):
    layers = " ".join(f"x{i + 1} = Conv<pads=[1, 1, 1, 1]>(x{i}, w{i})" for i in range(8))
    filters = weights(**{f"w{i}": (96, 96, 3, 3) for i in range(8)})
    proto = model(f"(float[1, 96, 32, 32] x0) => (x8) {{ {layers} }}", **filters)
    plain = convert(proto, target="xnnpack", rules=pack(tmp_path, "targets: {xnnpack: {growth: 0}}"))
    assert plain.ops["CONV_2D"] == convert(proto).ops["CONV_2D"] == 8
    assert 1.3 < len(convert(proto, target="xnnpack").content) / len(plain.content) < 1.52
    assert convert(proto, target="xnnpack", quantize="float16").ops["CONV_2D"] == 8


def test_every_layer_has_its_share_of_the_growth_before_any_has_more(tmp_path):
    layers = " ".join(f"x{i + 1} = Conv<pads=[1, 1, 1, 1]>(x{i}, w{i})" for i in range(3))
    filters = weights(**{f"w{i}": (160, 160, 3, 3) for i in range(3)})
    proto = model(f"(float[1, 160, 32, 32] x0) => (x3) {{ {layers} }}", **filters)
    for growth, products in [(1.01, 6), (9, 6 * 4)]:
        rules = pack(tmp_path, f"targets: {{tflite: {{growth: {growth}}}}}")
        assert converted(proto, rules=rules, target="xnnpack").ops["CONV_2D"] == 3 * products


@pytest.mark.parametrize(("dilation", "taps"), [((6, 6), 9), ((11, 12), 3), ((12, 7), 3), ((24, 24), 1)])
def test_taps_that_see_only_padding_are_left_out(dilation, taps):
    attributes = f"dilations={list(dilation)}, pads={list(dilation) * 2}"
    text = f"(float[n, 256, 12, 11] x) => (y) {{ c = Conv<{attributes}>(x, w, b) y = Relu(c) }}"
    conversion = converted(model(text, b=(256,), **weights(w=(256, 256, 3, 3))))
    assert conversion.ops["CONV_2D"] == taps
    assert len(conversion.content) < 1.05 * taps * 4 * 256**2


@pytest.mark.parametrize("multiplier", [2, 3, 4])
@pytest.mark.parametrize("channels", [24, 48])
def test_a_depth_multiplier_runs_in_the_depthwise_kernels(channels, multiplier):
    text = f"(float[n, {channels}, 26, 25] x) => (y) {{ y = Conv<group={channels}, strides=[2, 2]>(x, w, b) }}"
    conversion = converted(model(text, w=(channels * multiplier, 1, 3, 3), b=(channels * multiplier,)))
    assert conversion.ops["DEPTHWISE_CONV_2D"] == multiplier
    assert outside_xnnpack(conversion.content) == []


def test_a_quantized_model_gets_no_filter_that_only_moves_channels():
    text = "(float[1, 32, 26, 25] x) => (y) { y = Conv<group=32>(x, w) }"
    assert "CONV_2D" not in convert(model(text, w=(64, 1, 3, 3)), quantize="dynamic").ops


def test_a_hole_in_a_depth_map_stays_within_the_window():
    depth = noise(1, 1, 128, 128)
    depth[0, 0, 60, 60] = np.nan
    proto = model("(float[1, 1, 128, 128] x) => (y) { y = Conv<pads=[1, 1, 1, 1]>(x, w) }", w=(1, 1, 3, 3))
    assert np.isnan(run_litert(convert(proto).content, [depth])[0]).sum() == 9


@pytest.mark.parametrize("batch", [1, "n"])
@pytest.mark.parametrize("half", [5, 8])
def test_channel_shuffles_leave_no_transpose(batch, half):
    units = " ".join(
        f"""a{i}, b{i} = Split<axis=1>(x{i}, halves) c{i} = Conv(b{i}, w{i}) j{i} = Concat<axis=1>(a{i}, c{i})
            g{i} = Reshape(j{i}, groups) t{i} = Transpose<perm=[0, 2, 1, 3, 4]>(g{i}) x{i + 1} = Reshape(t{i}, whole)"""
        for i in range(4)
    )
    ending = f"d = Conv<group={2 * half}, strides=[2, 2], pads=[1, 1, 1, 1]>(x4, window) y = Conv(d, last)"
    filters = {f"w{i}": (half, half, 1, 1) for i in range(4)}
    filters = weights(window=(2 * half, 1, 3, 3), last=(3, 2 * half, 1, 1), **filters)
    sizes = {"halves": [half, half], "groups": [0, 2, half, 4, 6], "whole": [0, 2 * half, 4, 6]}
    proto = model(f"(float[{batch}, {2 * half}, 4, 6] x0) => (y) {{ {units} {ending} }}", **sizes, **filters)
    assert "TRANSPOSE" not in convert(proto, io_layout="nhwc").ops


def test_a_group_norm_between_convolutions_needs_no_transpose():
    text = """(float[1, 3, 5, 4] x) => (y) {
        c = Conv(x, first) g = Reshape(c, groups) n = InstanceNormalization(g, ones, zeros)
        r = Reshape(n, whole) y = Conv(r, last)
    }"""
    numbers = {"groups": [0, 2, -1], "whole": [1, 6, 5, 4], "ones": np.float32([1, 1]), "zeros": np.float32([0, 0])}
    proto = model(text, **weights(first=(6, 3, 1, 1), last=(3, 6, 1, 1)), **numbers)
    assert "TRANSPOSE" not in convert(proto, io_layout="nhwc").ops


@pytest.mark.parametrize("sizes", [(2, 3, 5), (1, 1, 1)])
def test_upsampling_and_short_softmax_follow_the_sizes_of_each_run(sizes):
    text = """(float[n, 12, h, w] x) => (y, z) {
        u = Resize<mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, "", twice)
        c = Conv<pads=[1, 1, 1, 1]>(u, filter) y = Softmax<axis=1>(c) z = Conv<pads=[3, 0, 2, 0]>(x, tall)
    }"""
    proto = model(text, twice=np.float32([1, 1, 2, 2]), **weights(filter=(5, 12, 3, 3), tall=(24, 12, 6, 1)))
    conversion = converted(proto)
    assert "DEPTH_TO_SPACE" in conversion.ops and "SOFTMAX" not in conversion.ops
    assert_litert_agrees(conversion.content, proto, {"x": noise(sizes[0], 12, *sizes[1:])})


def test_a_rewrite_cannot_fix_a_size_that_was_open(tmp_path):
    rules = pack(tmp_path, "rewrites: [{name: mine, match: SIN(x), emit: 'COS(part(x, 0, 0, 2))'}]")
    assert "COS" not in converted(model("(float[n, 3] x) => (y) { y = Sin(x) }"), rules=rules).ops


def test_named_operands_of_a_commutative_op_are_matched_both_ways(tmp_path):
    rules = pack(tmp_path, "rewrites: [{name: mine, match: 'ADD(x=NEG(a), y=ABS(b))', emit: ABS(b) - a}]")
    matching = model("(float[3] x) => (y) { n = Neg(x) m = Abs(x) y = Add(m, n) }")
    other = model("(float[3] x) => (y) { n = Sin(x) m = Abs(x) y = Add(m, n) }")
    assert set(convert(matching, rules=rules).ops) == {"ABS", "SUB"}
    assert "SUB" not in convert(other, rules=rules).ops
