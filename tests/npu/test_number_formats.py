"""Number formats and weight packing, as a target declares them."""

import json
from fractions import Fraction
from math import floor, frexp

import numpy as np
import onnxruntime
import pytest
from support.models import decibels, model, noise
from support.sequences import Written, device

from convkit import ExecutionError, RuleError, UnsupportedError, load_rules

ALL = "'CONV_2D, DEPTHWISE_CONV_2D, FULLY_CONNECTED, ADD, MUL, MAX_POOL_2D, MEAN, RESHAPE, TRANSPOSE, QUANTIZE': {}"
NET = model(
    """(float[1, 3, 6, 6] x) => (y) { a = Conv<pads = [1, 1, 1, 1]>(x, w, b) r = Relu(a) c = Conv<group = 8>(r, d)
       s = Add(c, r) t = Mul(s, s) m = GlobalAveragePool(t) f = Flatten(m) y = Gemm(f, v) }""",
    w=noise(8, 3, 3, 3) * np.float32(1.3) ** np.arange(8, dtype="f").reshape(8, 1, 1, 1) / 20,
    b=(8,), d=(8, 1, 1, 1), v=noise(8, 5) * np.float32([1, 2, 4, 1, 1]),
)  # fmt: skip
DATA = [{"x": noise(1, 3, 6, 6, seed=i) + noise(1, 3, 1, 1, seed=-i % 99)} for i in range(16)]
DENSE = model("(float[1, 64] x) => (y) { y = Gemm(x, w, b) }", w=(64, 40), b=(40,))
ROWS = [{"x": noise(1, 64, seed=i)} for i in range(16)]
ROUNDINGS = {
    "half_up": lambda x: floor(x + Fraction(1, 2)),
    "half_away": lambda x: floor(abs(x) + Fraction(1, 2)) * (1 if x > 0 else -1),
    "half_even": round,
    "floor": floor,
}


def written(folder, proto, data, numbers, accepts=ALL, more="", **options):
    text = f"accepts: {{{accepts}}}\nquantize: {{implied: int8, io_type: int8, {numbers}}}"
    return Written(folder, proto, rules=device(folder, text, more), target="acme", data=data, **options)


def sqnr(sequence, proto, data):
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    return decibels([sequence.run_on_reals(x["x"]) for x in data], [session.run(None, x)[0] for x in data])


@pytest.mark.parametrize(("symmetric", "power_of_two"), [(True, False), (False, True), (True, True)])
def test_every_scale_is_of_the_declared_kind(tmp_path, symmetric, power_of_two):
    numbers = f"symmetric: {symmetric}, power_of_two: {power_of_two}, per_channel: [CONV_2D], rounding: half_even"
    sequence = written(tmp_path, NET, DATA, numbers, fallback=False, min_sqnr=None)
    quantized = [x for x in sequence.tensors if "quantization" in x]
    assert all(not any(x["quantization"]["zero_point"]) for x in quantized) == symmetric
    assert all(frexp(scale)[0] == 0.5 for x in quantized for scale in sequence.scales(x)) == power_of_two
    layers = [c for c in sequence.commands if len(c["inputs"]) == 3]
    assert [len(sequence.scales(sequence.tensors[c["inputs"][1]])) for c in layers] == [8, 1, 1]
    assert sqnr(sequence, NET, DATA) > 18


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_results_are_rounded_as_declared(tmp_path, rounding):
    proto = model("(float[1, 64] x) => (y) { a = Gemm(x, w, b) y = Add(a, x) }", w=noise(64, 64) / 4, b=(64,))
    sequence = written(tmp_path, proto, ROWS, f"symmetric: true, power_of_two: true, rounding: {rounding}")
    dense, add = sequence.commands
    x, w, b, a, y = (sequence.tensors[i] for i in (*dense["inputs"], *dense["outputs"], *add["outputs"]))

    def scales(tensor):
        return np.array(list(map(Fraction, sequence.scales(tensor))))

    def stored(steps):
        return np.array([min(max(ROUNDINGS[rounding](step), -128), 127) for step in steps])

    for seed in range(4):
        codes = np.random.default_rng(seed).integers(-60, 60, 64)
        inner = stored((sequence.array(w) @ codes + sequence.array(b)) * scales(x) * scales(w) / scales(a))
        want = stored((inner * scales(a) + codes * scales(x)) / scales(y))
        assert sequence.run(codes[None].astype(np.int8))[0].tolist() == want.tolist()
    assert sqnr(sequence, proto, ROWS) > 22


@pytest.mark.parametrize("numbers", ["rounding: half_up", "rounding: half_up, power_of_two: true, per_channel: false"])
def test_no_input_overflows_the_accumulator(tmp_path, numbers):
    sequence = written(tmp_path, DENSE, ROWS, f"accumulator: 17, {numbers}", min_sqnr=None)
    x, w, b = (sequence.tensors[i] for i in sequence.commands[0]["inputs"])
    weights, zero_point = sequence.array(w).astype(int), x["quantization"]["zero_point"][0]
    worst = [np.where(sign * weights > 0, 127, -128) for sign in (1, -1)]
    sums = np.abs([((codes - zero_point) * weights).sum(1) + sequence.array(b) for codes in worst])
    assert 2**14 < sums.max() < 2**16 and sqnr(sequence, DENSE, ROWS) > 12
    sequence.overwrite(w, np.full_like(sequence.array(w), 127))
    with pytest.raises(ExecutionError, match="overflows the accumulator of 17 bits"):
        sequence.run(np.full((1, 64), 127, np.int8))


def test_a_sum_without_weights_that_could_overflow_is_left_to_the_cpu(tmp_path):
    proto = model("(float[1, 3, 6, 6] x) => (y) { y = GlobalAveragePool(x) }")
    placements = [written(tmp_path, proto, DATA, f"accumulator: {bits}").conversion.placement for bits in (13, 15)]
    assert [[op.reason for op in x.cpu_ops] for x in placements] == [
        ["on acme the op needs sums that cannot overflow 13 bits"],
        [],
    ]


def test_a_fixed_scale_of_another_kind_is_refused_until_the_target_changes_it(tmp_path):
    proto, accepts = model("(float[1, 64] x) => (y) { y = Sigmoid(x) }"), "LOGISTIC: {}"
    op, _ = written(tmp_path, proto, ROWS, "symmetric: true", accepts).conversion.placement.cpu_ops
    assert op.reason == "on acme the op needs zero points of 0"
    more = "    quantization: {LOGISTIC: {types: [i8], scale: {i8: [0.0078125, 0]}}}"
    assert sqnr(written(tmp_path, proto, ROWS, "symmetric: true", accepts, more, fallback=False), proto, ROWS) > 35


def packing(unpack="RESHAPE(TRANSPOSE(packed, [1, 0, 2]), [-1, 64])[:shape(filter)[0]]"):
    pack = "TRANSPOSE(RESHAPE(zeros_after(filter, 0, 8), [48, 4, 16]), [1, 0, 2])"
    return f"FULLY_CONNECTED: {{packs: {json.dumps({'filter': {'pack': pack, 'unpack': unpack}})}}}"


def test_weights_are_packed_after_quantization_and_run_from_there(tmp_path):
    plain = written(tmp_path, DENSE, ROWS, "per_channel: true")
    codes = np.arange(-32, 32, dtype=np.int8)[None]
    filter, want = plain.array(plain.tensors[plain.commands[0]["inputs"][1]]), plain.run(codes)
    sequence = written(tmp_path, DENSE, ROWS, "per_channel: true", packing())
    stored = sequence.tensors[sequence.commands[0]["inputs"][1]]
    assert np.array_equal(sequence.array(stored), np.pad(filter, [(0, 8), (0, 0)]).reshape(48, 4, 16).swapaxes(0, 1))
    assert np.array_equal(sequence.run(codes), want) and len(sequence.constants) < 1.25 * stored["size"]
    sequence.overwrite(stored, np.zeros_like(sequence.array(stored)))
    assert not np.array_equal(sequence.run(codes), want)


@pytest.mark.parametrize(
    ("unpack", "fault"),
    [
        ("RESHAPE(packed, [-1, 64])[:40]", "does not give back what was packed"),
        ("filter", "may read the values of `packed` only"),
        ("RESHAPE(packed, [7])", "fails"),
    ],
)
def test_a_wrong_unpack_names_its_line(tmp_path, unpack, fault):
    with pytest.raises(
        RuleError, match=rf"(?s)`unpack` of the filter of FULLY_CONNECTED of Gemm `y` {fault}.*mine.yaml:6"
    ):
        written(tmp_path, DENSE, ROWS, "per_channel: true", packing(unpack))


def test_mistakes_in_a_number_format_are_found_at_load(tmp_path):
    text = (
        "accepts: {ADD: {packs: {filter: {pack: x, unpack: pakced}}}}\nquantize: {rounding: floor, per_channel: [CONV]}"
    )
    with pytest.raises(RuleError) as error:
        load_rules([device(tmp_path, text, "  other: {extends: acme, writes: [tflite]}")])
    for mistake in ("op `CONV`", "operand `filter`", "name `pakced`", "a .tflite cannot hold", "must write `commands`"):
        assert mistake in str(error.value)


def test_tiles_round_as_the_whole_does(tmp_path):
    proto = model(
        "(float[1, 1, 32, 32] x) => (y) { a = Conv(x, w) r = Relu(a) y = Conv(r, v) }", w=(16, 1, 3, 3), v=(1, 16, 1, 1)
    )
    data, accepts = [{"x": noise(1, 1, 32, 32, seed=i)} for i in range(8)], f"{ALL}, 'SLICE, CONCATENATION, PAD': {{}}"
    codes, numbers = (40 * data[0]["x"]).astype(np.int8), "rounding: floor, power_of_two: true"
    want = written(tmp_path, proto, data, numbers, accepts).run(codes)
    tiled = written(tmp_path, proto, data, numbers, accepts, max_arena=9000)
    assert tiled.document["arena"]["size"] <= 9000 and np.array_equal(tiled.run(codes), want)


FUSED = """
ops:
  LAYER:
    traits: [weighted]
    operands: {x: T, filter: T, bias: T}
    shape: "[1, count(bias)]"
    means: LEAKY_RELU(FULLY_CONNECTED(x, filter, bias), alpha=0.125)
quantization: {LAYER: {types: [i8], narrow: [filter], bias: {i8: i32}}}
rewrites:
  - {name: layer, targets: [acme], match: "LEAKY_RELU(FULLY_CONNECTED(x, w, b), alpha=_)", emit: "LAYER(x, w, b)"}
"""


def test_a_fused_command_is_rounded_once(tmp_path):
    proto = model("(float[1, 64] x) => (y) { a = Gemm(x, w, b) y = LeakyRelu<alpha = 0.125>(a) }", w=(64, 40), b=(40,))
    numbers = "symmetric: true, power_of_two: true, rounding: half_up"
    sequence = written(tmp_path, proto, ROWS, numbers, packing().replace("FULLY_CONNECTED", "LAYER"), FUSED)
    (layer,) = sequence.commands
    _, w, b, y = (sequence.tensors[i] for i in layer["inputs"] + layer["outputs"])
    codes = np.random.default_rng(0).integers(-60, 60, 64)
    sums = sequence.array(w).swapaxes(0, 1).reshape(-1, 64)[:40] @ codes + sequence.array(b)
    shifts = np.log2(np.divide(sequence.scales(y), sequence.scales(b))).astype(int) + 3 * (sums < 0)
    want = np.clip(sums + (1 << shifts - 1) >> shifts, -128, 127)
    assert np.array_equal(sequence.run(codes[None].astype(np.int8))[0], want)


def test_a_model_that_came_quantized_is_brought_into_the_format(tmp_path):
    proto = model(
        """(float[1, 64] x) => (y) { q = QuantizeLinear(x, s, z) a = DequantizeLinear(q, s, z)
           w = DequantizeLinear<axis = 1>(codes, steps) m = MatMul(a, w)
           r = QuantizeLinear(m, t, z) y = DequantizeLinear(r, t, z) }""",
        s=np.float32(0.03), t=np.float32(0.3), z=np.int8(9), steps=np.linspace(0.01, 0.03, 8, dtype="f"),
        codes=(40 * noise(64, 8)).clip(-127, 127).astype(np.int8),
    )  # fmt: skip
    numbers = "symmetric: true, power_of_two: true, per_channel: false, rounding: half_up"
    sequence = written(tmp_path, proto, ROWS, numbers, fallback=False)
    scales = [sequence.scales(x) for x in sequence.tensors if "quantization" in x]
    assert all(frexp(scale)[0] == 0.5 for (scale,) in scales) and sqnr(sequence, proto, ROWS) > 25


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_packing_sees_channels_last_weights_in_any_axis_order(tmp_path, quantize):
    packs = {"filter": {"pack": "RESHAPE(filter, [-1, 3])", "unpack": "RESHAPE(packed, shape(filter))"}}
    rules = device(tmp_path, f"axis_order: WHCN\naccepts: {json.dumps({'CONV_2D': {'packs': packs}})}")
    w = np.broadcast_to(np.float32([1, 0, -1]).reshape(3, 1, 1), (2, 3, 2, 2))
    proto = model("(float[1, 3, 6, 6] x) => (y) { y = Conv(x, w) }", w=w)
    sequence = Written(tmp_path, proto, rules=rules, target="acme", data=DATA, quantize=quantize)
    (conv,) = (command for command in sequence.commands if command["op"] == "CONV_2D")
    stored = sequence.tensors[conv["inputs"][1]]
    values = sequence.array(stored).ravel()
    assert stored["shape"] == [3, 8] and np.rint(values / values.max()).tolist() == [1, 0, -1] * 8


@pytest.mark.parametrize(("symmetric", "most_lost"), [(True, 0), (False, 2.5)])  # dB
def test_powers_of_two_cost_little_between_layers(tmp_path, symmetric, most_lost):
    """The device has no op for a clamp, so saturation must do the work of each ReLU6 once its tensor is rescaled."""
    proto = model(
        """(float[1, 3, 16, 16] x) => (y) { a = Conv(x, w) r = Clip(a, zero, six) d = Conv<group = 16>(r, depthwise)
           s = Clip(d, zero, six) e = Conv(s, v) t = Clip(e, zero, six) y = Conv(t, u) }""",
        w=noise(16, 3, 1, 1) * np.float32(2) ** np.linspace(-3, 2, 16, dtype="f").reshape(16, 1, 1, 1),
        depthwise=noise(16, 1, 3, 3) * np.float32(2) ** np.linspace(2, -2, 16, dtype="f").reshape(16, 1, 1, 1),
        v=(16, 16, 1, 1), u=(4, 16, 1, 1), zero=np.float32(0), six=np.float32(6),
    )  # fmt: skip
    data, kept = [{"x": 1.9 * np.tanh(noise(1, 3, 16, 16, seed=i))} for i in range(16)], {}
    for power_of_two in (False, True):
        numbers = f"symmetric: {symmetric}, power_of_two: {power_of_two}, rounding: half_up"
        sequence = written(tmp_path, proto, data, numbers, fallback=False, min_sqnr=None)
        kept[power_of_two] = sqnr(sequence, proto, data)
    layers = [c for c in sequence.commands if c["op"] != "TRANSPOSE"]
    assert [c["attributes"]["activation"] for c in layers] == ["RELU", "RELU", "RELU", "NONE"]
    assert all(frexp(sequence.scales(sequence.tensors[c["outputs"][0]])[0])[0] == 0.5 for c in layers)
    assert kept[True] > kept[False] - most_lost


def test_a_refusal_does_not_take_a_name_in_the_model_for_a_macro(tmp_path):
    proto = model("(float[1, 64] x) => (y) { blocks = Sin(x) y = Tanh(blocks) }")
    rules = device(tmp_path, "accepts: {TANH: {needs: {wide margins: false}}}", "macros: {blocks(x): x, margins(x): x}")
    with pytest.raises(UnsupportedError, match=r"(?s)Sin `blocks`.*wide margins") as refusal:
        Written(tmp_path, proto, rules=rules, target="acme", fallback=False)
    assert "is defined at" not in str(refusal.value)
