"""Offsets and units behind a cast, totals in loops, and the names in the quantizer's messages."""

import numpy as np
import pytest
from support.models import model, noise
from support.quantized import graph_of, quantized, sqnr, weights, worst_column

from convkit.errors import ValidationError

MEANS, SPREADS = np.float32([2015, 50000, 3, 40]), np.float32([4, 20000, 1, 10])
MLP = "h = Gemm(s, w1) r = Relu(h) t = Gemm(r, w2)"
LAYERS = {"w1": weights(160, 4).T.copy(), "w2": weights(2, 160, seed=1).T.copy()}
TYPES = {"double": np.float64, "int64": np.int64, "int32": np.int32, "float16": np.float16}


def rows(count, dtype, seed=0, means=MEANS, spreads=SPREADS):
    return [{"x": (noise(1, 4, seed=[seed, i]) * spreads + means).astype(dtype)} for i in range(count)]


def layers_in_float(conversion):
    return sum(not op.is_quantized for op in graph_of(conversion).all_ops() if op.kind == "FULLY_CONNECTED")


@pytest.mark.parametrize("mode", ["int8", "int16x8", "dynamic"])
@pytest.mark.parametrize(
    ("type", "cast"),
    [
        ("double", "c = Cast <to = 1> (x)"),
        ("int64", "c = Cast <to = 1> (x)"),
        ("int32", "a = Abs(x) c = Cast <to = 1> (a)"),
    ],
)
def test_offsets_and_units_of_an_input_that_is_cast(type, cast, mode):
    text = f"({type}[1, 4] x) => (float[1, 2] t) {{ {cast} d = Sub(c, means) s = Div(d, spreads) {MLP} }}"
    proto = model(text, means=MEANS, spreads=SPREADS, **LAYERS)
    conversion = quantized(proto, mode, data=rows(64, TYPES[type]))
    assert worst_column(conversion, proto, rows(32, TYPES[type], seed=1)) > 22
    assert not layers_in_float(conversion)
    assert mode == "dynamic" or any("units in `x`" in note for note in conversion.notes)


@pytest.mark.parametrize(
    ("type", "cast"),
    [
        ("int64", "y = Cast <to = 7> (v)"),
        ("int32", "n = Round(v) c = Cast <to = 6> (n) y = Abs(c)"),
        ("double", "y = Cast <to = 11> (v)"),
        ("float", "c = Cast <to = 6> (v) y = Cast <to = 1> (c)"),
    ],
)
def test_offsets_and_units_of_an_output_that_is_cast(type, cast):
    nodes = f"s = Identity(x) {MLP} u = Mul(t, spreads) v = Add(u, means) {cast}"
    units = {"spreads": np.float32([50000, 100]), "means": np.float32([3e5, 600])}
    proto = model(f"(float[1, 4] x) => ({type}[1, 2] y) {{ {nodes} }}", **units, **LAYERS)
    conversion = quantized(proto, data=rows(64, np.float32, 0, 0, 1))
    assert worst_column(conversion, proto, rows(32, np.float32, 1, 0, 1)) > 20
    assert not layers_in_float(conversion)
    assert any("units in `y`" in note for note in conversion.notes)


def scan(update, length="t"):
    text = f"""(float[{length}, 1, 8] x) => (float[{length}, 1, 2] y) {{
        end, y = Scan <num_scan_inputs = 1, body = turn (float[1, 32] s, float[1, 8] row) => (s2, o) {{
            a = MatMul(row, w1) b = Relu(a) {update} o = MatMul(s2, w2)
        }}> (start, x)
    }}"""
    more = {"decay": np.float32(0.98), "gains": np.ones(32, np.float32), "one": np.float32(1)}
    used = {name: value for name, value in more.items() if name in update}
    return model(text, start=np.zeros((1, 32), np.float32), w1=weights(8, 32), w2=weights(32, 2), **used)


def sequences(count, length, seed=0):
    return [{"x": noise(length, 1, 8, seed=[seed, i])} for i in range(count)]


@pytest.mark.parametrize(
    ("update", "in_float"),
    [
        ("s2 = Add(s, b)", 1),
        ("k = Mul(s, decay) s2 = Add(k, b)", 1),
        ("k = Add(s, b) s2 = Tanh(k)", 0),
        ("k = Add(s, b) s2 = LayerNormalization(k, gains)", 0),
        ("g = Sigmoid(a) k = Mul(s, g) f = Sub(one, g) n = Mul(b, f) s2 = Add(k, n)", 0),
    ],
    ids=["total", "slow-decay", "bounded", "normalized", "gated"],
)
def test_a_total_over_an_open_length_is_read_in_float(update, in_float):
    conversion = quantized(proto := scan(update), data=sequences(32, 6), validate=False)
    assert layers_in_float(conversion) == in_float
    assert sqnr(conversion, proto, sequences(2, 60, seed=1)) > 20


def test_a_total_over_a_fixed_length_is_read_on_integers():
    assert not layers_in_float(quantized(scan("s2 = Add(s, b)", 40), data=sequences(8, 40), validate=False))


def test_a_total_is_read_in_float_after_a_loop_whose_count_is_an_input():
    text = """(float[1, 8] x, int64 turns) => (float[1, 2] y) {
        a = MatMul(x, w1)
        total = Loop <body = turn (int64 i, bool on, float[1, 32] s) => (bool more, float[1, 32] s2) {
            more = Identity(on) s2 = Add(s, a)
        }> (turns, , start)
        y = MatMul(total, w2)
    }"""
    proto = model(text, start=np.zeros((1, 32), np.float32), w1=weights(8, 32), w2=weights(32, 2))

    def data(turns):
        return [{"x": noise(1, 8, seed=i), "turns": np.array(turns)} for i in range(24)]

    conversion = quantized(proto, data=data(3), validate=False)
    assert layers_in_float(conversion) == 1
    assert sqnr(conversion, proto, data(60)) > 25


@pytest.mark.parametrize("type", ["float16", "double"])
def test_the_casts_at_the_boundary_are_named_by_their_ports(type):
    layers = {name: value.astype(TYPES[type]) for name, value in LAYERS.items()}
    proto = model(f"({type}[1, 4] s) => ({type}[1, 2] t) {{ {MLP} }}", **layers)
    data = [{"s": row["x"]} for row in rows(16, TYPES[type], 0, 0, 1)]
    conversion = quantized(proto, data=data)
    assert any(note.endswith("CAST of the output `t`") for note in conversion.notes)
    assert "" not in conversion.layer_sqnr
    with pytest.raises(ValidationError) as refusal:
        quantized(proto, "int16x8", data=data, min_sqnr=120)
    assert "\n  :" not in str(refusal.value)


@pytest.mark.parametrize(
    ("layer", "name"), [("h = Gemm(s, w1)", "Gemm `h`"), ("m = MatMul(s, w1) h = Add(m, b)", "MatMul `m`")]
)
def test_a_layer_with_a_fused_activation_is_named_by_its_own_node(layer, name):
    nodes = f"d = Sub(x, means) s = Div(d, spreads) {layer} r = Relu(h) t = Gemm(r, w2)"
    proto = model(f"(float[1, 4] x) => (float[1, 2] t) {{ {nodes} }}", means=MEANS, spreads=SPREADS, b=(160,), **LAYERS)
    notes = " ".join(quantized(proto, data=rows(32, np.float32)).notes)
    assert f"MUL of {name}" in notes and "Relu" not in notes
    with pytest.raises(ValidationError, match=f"the weights of {name}"):
        quantized(proto, "int16x8", data=rows(32, np.float32), min_sqnr=70)
