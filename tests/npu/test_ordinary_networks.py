"""Common networks on small devices: what stays on the device, and what the user is told where it cannot."""

import numpy as np
import pytest
from support.models import model, noise
from support.sequences import Written, device

from convkit import UnsupportedError, ValidationError, convert
from convkit.cli.terminal import summary

INT8 = """
types: [i8]
axis_order: NCHW
quantize: {implied: int8, io_type: int8}
accepts: {'CONV_2D, RESHAPE, PAD, QUANTIZE': {}, FULLY_CONNECTED: {traits: {pad_input_to: 8}}}
"""
HEAD = model(
    "(float[1, 2, 3, 3] x) => (y) { a = Conv(x, w) r = Relu(a) f = Flatten(r) y = Gemm(f, v) }",
    w=(4, 2, 1, 1),
    v=(36, 5),
)
DATA = {"x": noise(8, 1, 2, 3, 3)}


def test_a_flatten_needs_no_transpose_on_a_channels_first_device(tmp_path):
    sequence = Written(tmp_path, HEAD, rules=device(tmp_path, INT8), target="acme", data=DATA, fallback=False)
    assert [x["op"] for x in sequence.commands] == ["CONV_2D", "RESHAPE", "PAD", "FULLY_CONNECTED"]
    assert "4 ops in all, not 6" in summary(sequence.conversion) and sequence.conversion.transposes == 0


def test_widening_is_named_as_the_reason_for_the_cpu(tmp_path):
    # The second layer cancels a large common part of the first one's result.
    text = "(float[1, 8] x) => (y) { a = Gemm(x, w) t = Tanh(a) y = Gemm(t, v) }"
    w = np.eye(8, dtype=np.float32)
    w[0] = 1
    v = np.eye(8, dtype=np.float32)[:, 1:7] - np.eye(8, dtype=np.float32)[:, 2:]
    x = noise(32, 1, 8) / 20
    x[..., 0] *= 10
    rules = device(tmp_path, "types: [i8]\naccepts: {'FULLY_CONNECTED, TANH, QUANTIZE': {}}")
    options = {"rules": rules, "target": "acme", "data": {"x": x}, "quantize": "int8", "min_sqnr": 35}
    proto = model(text, w=w, v=v)
    assert any("widened to i16" in note for note in convert(proto, **options).notes)
    with pytest.raises(UnsupportedError, match=r"(?s)widened to i16.* dB.*lower --min-sqnr"):
        convert(proto, **options, fallback=False)


def test_float_ports_are_not_advised_where_nothing_could_run_them(tmp_path):
    with pytest.raises(ValidationError, match="lower --min-sqnr") as refusal:
        convert(HEAD, rules=device(tmp_path, INT8), target="acme", data=DATA, fallback=False, min_sqnr=90)
    assert "--io-type" not in str(refusal.value)


def test_a_float_upsampling_is_tiled_with_its_neighbours():
    proto = model(
        """(float[1, 2, 32, 32] x) => (y) { a = Conv(x, w)
           u = Resize<mode = "nearest", coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(a, , s)
           y = Conv<strides = [2, 2]>(u, v) }""",
        w=(16, 2, 3, 3), v=(2, 16, 3, 3), s=np.array([1, 1, 2, 2], np.float32),
    )  # fmt: skip
    assert convert(proto, max_arena=150_000).tiling.chains  # the upsampled image alone has 230,400 bytes
