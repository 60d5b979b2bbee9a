"""The gna target, measured by running the command sequences that it writes."""

import json

import numpy as np
import onnxruntime
import pytest
from support.models import decibels, model, noise
from support.sequences import Written

from convkit import UnsupportedError, UsageError, convert, run_program
from convkit.execute.integer.gna import SEGMENT, along_segments
from convkit.quantize.materialize.piecewise_linear import fitted_segments

LAYERS = {"Affine", "Diagonal", "Convolution"}
VIEWS = {"Reshape", "Crop", "Concat"}


def weights(*shape, seed=0):
    return noise(*shape, seed=seed + sum(shape)) / np.float32(np.prod(shape[1:]) ** 0.5)


def stream(proto, steps, seed, state=()):
    shapes = {x.name: [d.dim_value for d in x.type.tensor_type.shape.dim] for x in proto.graph.input}
    random = np.random.default_rng(seed)
    fed = {name: shape for name, shape in shapes.items() if name not in state}
    return [{name: random.standard_normal(shape, np.float32) for name, shape in fed.items()} for _ in range(steps)]


def compiled(folder, proto, state=None, steps=8, least=55, fallback=False):
    """Compares every output on samples that calibration has not seen. Gives the names of the commands."""
    state, path = state or {}, folder / "m.npu.json"
    convert(proto, path, target="gna", data=stream(proto, 48, 0, state), state=state, fallback=fallback)
    session, samples, wanted = (
        onnxruntime.InferenceSession(proto.SerializeToString()),
        stream(proto, steps, 1, state),
        [],
    )
    names = [output.name for output in session.get_outputs()]
    now = {x.name: np.zeros(x.shape, np.float32) for x in session.get_inputs() if x.name in state}
    for sample in samples:
        wanted.append(dict(zip(names, session.run(None, sample | now), strict=True)))
        now = {name: wanted[-1][update] for name, update in state.items()}
    got = run_program(path, samples)
    for name in names:
        assert decibels([step[name] for step in got], [step[name] for step in wanted]) >= least
    return [
        op for op in legal_commands(json.loads(path.read_text())) if op not in ("Reshape", "ScaleInput", "ScaleOutput")
    ]


def legal_commands(document):
    """Holds the file to the device's rules, without the target's own account of them."""
    tensors, readers = document["tensors"], {}
    commands = [c for part in document["partitions"] if part["device"] == "npu" for c in part["commands"]]
    assert all(x["offset"] % 64 == 0 for x in tensors if x["memory"] != "host")
    for number, command in enumerate(commands):
        op, operands, (result,) = command["op"], *([tensors[i] for i in command[s]] for s in ("inputs", "outputs"))
        types = [x["type"] for x in (*operands, result)]
        assert command.get("view", False) == (op in VIEWS)
        if op in LAYERS:
            assert types == ["i16", "i16", "i32", "i32"]
            x, filter, bias, sums = (x["quantization"]["scale"][0] for x in (*operands, result))
            assert x * filter == pytest.approx(sums, rel=1e-5) and bias == sums
            assert op == "Diagonal" or operands[1]["shape"][1] % 8 == 0
            if op == "Convolution":
                window, pool, stride = (command["attributes"][key] for key in ("window", "pool", "pool_stride"))
                assert all(step <= size <= 255 for step, size in zip(stride, pool, strict=True))
                assert window[1] <= 256 or operands[0]["shape"][1::2] == [1, 1]
        elif op == "PiecewiseLinear":
            layer = commands[number - 1]  # the two are one operation, which reads while it writes
            assert command["fused"] and layer["outputs"] == command["inputs"][:1]
            for x in (tensors[i] for i in layer["inputs"] if tensors[i]["memory"] == "arena"):
                assert x["offset"] + x["size"] <= result["offset"] or result["offset"] + result["size"] <= x["offset"]
            assert types == ["i32", "i32", "i16"] and 2 <= operands[1]["shape"][0] <= 128
        elif not op.startswith("Scale"):
            assert set(types) == {"i16"}
        for x in (x for x in operands if x["type"] == "i32" and x["role"] != "constant"):
            assert readers.setdefault(x["id"], command) is command
    return [command["op"] for command in commands]


def test_an_mlp_with_unaligned_splits_and_concats(tmp_path):
    proto = model(
        """(float[1, 37] x) => (y) {
          g = Gemm<transB=1>(x, w1, b1)  h = Relu(g)  a, b, c = Split<axis=1>(h, sizes)
          s = Sigmoid(a)  t = Gemm<transB=1>(b, w2)  j = Concat<axis=1>(t, x, s, c)  k = Tanh(j)
          y = Gemm<transB=1>(k, w3)
        }""",
        w1=weights(70, 37), b1=(70,), sizes=[13, 30, 27], w2=weights(11, 30), w3=weights(5, 88),
    )  # fmt: skip
    assert compiled(tmp_path, proto).count("Affine") == 3 + 2 + 4  # layers, crops and parts


def test_a_keyword_spotter(tmp_path):
    proto = model(
        """(float[1, 10, 49] x) => (y) {
          a = Conv<pads=[2, 2]>(x, w1, b1)  b = Relu(a)  c = MaxPool<kernel_shape=[3], strides=[3]>(b)
          d = Conv<strides=[2]>(c, w2)  e = LeakyRelu(d)  f = MaxPool<kernel_shape=[2], strides=[1]>(e)
          g = Flatten(f)  y = Gemm<transB=1>(g, w3)
        }""",
        w1=weights(14, 10, 5), b1=(14,), w2=weights(9, 14, 3), w3=weights(12, 54),
    )  # fmt: skip
    layers = ["Convolution", "Convolution", "Affine"]
    assert compiled(tmp_path, proto) == [op for layer in layers for op in (layer, "PiecewiseLinear")]


def lstm(batch=1):
    return model(
        f"""(float[1, {batch}, 13] x, float[1, {batch}, 20] h, float[1, {batch}, 20] c) => (y, h2, c2) {{
          all, h2, c2 = LSTM<hidden_size=20>(x, w, r, b, , h, c)  y = MatMul(all, u)
        }}""",
        w=weights(80, 13)[None], r=weights(80, 20)[None], b=(1, 160), u=weights(20, 6),
    )  # fmt: skip


def test_a_streaming_lstm_carries_its_state(tmp_path):
    compiled(tmp_path, lstm(), {"h": "h2", "c": "c2"}, steps=100)
    (sample,) = stream(lstm(), 1, 2, "hc")
    first, second, again = (step["y"] for step in run_program(tmp_path / "m.npu.json", [sample] * 3, reset_every=2))
    assert (first == again).all() and decibels(first, second) < 30


def test_state_is_one_16_bit_buffer_at_an_integer_boundary(tmp_path):
    state, data = {"h": "h2", "c": "c2"}, stream(lstm(), 16, 0, "hc")
    conversion = convert(lstm(), target="gna", data=data, state=state, io_type="int16", fallback=False)
    document = json.loads(conversion.content)
    assert not {"ScaleInput", "ScaleOutput"} & set(legal_commands(document))
    assert [x["type"] for x in document["tensors"] if x["role"] == "variable"] == ["i16", "i16"]


def test_a_batch_is_interleaved_and_split_but_not_with_state(tmp_path):
    proto = model(
        "(float[12, 16] x) => (y) { a = MatMul(x, w) b = Tanh(a) y = MatMul(b, v) }",
        w=weights(16, 24),
        v=weights(24, 8),
    )
    commands = compiled(tmp_path, proto)
    assert commands.count("Affine") == 4 and {"Interleave", "Deinterleave"} <= set(commands)
    with pytest.raises(UnsupportedError, match=r"LSTM.*batch of at most 8.*with state"):
        compiled(tmp_path, lstm(9), {"h": "h2", "c": "c2"})


def test_state_with_a_batch_is_refused(tmp_path):
    with pytest.raises(UnsupportedError, match=r"LSTM.*a batch of 1 only"):
        compiled(tmp_path, lstm(2), {"h": "h2", "c": "c2"})
    proto = model("(float[2, 32] x, float[2, 32] h) => (y) { a = Add(x, h) y = Tanh(a) }")
    with pytest.raises(UnsupportedError, match="memory takes a batch of 1 only"):
        compiled(tmp_path, proto, {"h": "y"})


@pytest.mark.parametrize("step", ["a = Add(x, h)", "j = Concat<axis=2>(x, h) a = MatMul(j, w)"])
def test_a_batch_of_single_rows_is_refused_too(tmp_path, step):
    constants = {"w": weights(64, 32)} if "w" in step else {}
    proto = model(f"(float[2, 1, 32] x, float[2, 1, 32] h) => (y) {{ {step} y = Tanh(a) }}", **constants)
    with pytest.raises(UnsupportedError, match="a batch of 1 only"):
        compiled(tmp_path, proto, {"h": "y"})


def test_a_stack_of_states_is_no_batch(tmp_path):
    proto = model("""(float[1, 1, 32] x, float[2, 1, 32] h) => (y) {
      h0, h1 = Split<num_outputs=2>(h)  a = Add(x, h0)  b = Tanh(a)  c = Add(b, h1)  d = Tanh(c)
      y = Concat<axis=0>(b, d)
    }""")
    compiled(tmp_path, proto, {"h": "y"})


@pytest.mark.parametrize("nodes", ["y = Tanh(x)", "y = Softplus(x)", "a = Add(x, z) y = Relu(a)"])
def test_an_activation_of_more_elements_than_a_diagonal_takes(tmp_path, nodes):
    proto = model(f"(float[2, 35000] x, float[2, 35000] z) => (y) {{ {nodes} }}")
    assert compiled(tmp_path, proto, steps=2).count("PiecewiseLinear") == 2


P, A, D = "PiecewiseLinear", "Affine", "Diagonal"


@pytest.mark.parametrize(
    ("nodes", "commands"),
    [
        ("y = Tanh(x)", [D, P]),
        ("y = Mish(x)", [D, P]),
        ("a = MatMul(x, w) b = MatMul(z, w) y = Add(a, b)", [A, A, P, D, P]),
        ("a = MatMul(x, w) y = Add(a, z)", [A, D, P]),
        ("y = Sub(x, z)", [D, D, P]),
        ("a = MatMul(x, w) b = MatMul(z, w) y = Mul(a, b)", [A, A, P, P, D, P]),
        ("a = MatMul(x, w) b = Tanh(a) y = Mul(a, b)", [A, P, D, P, D, P]),
        ("a = Mul(x, row) y = Add(a, row)", [D, P]),
        ("a = Mul(x, z) b = Mul(x, big) c = Tanh(z) d = Mul(c, big) e = Relu(d) y = Add(a, e)", None),
        ("a = Relu(x) n = Neg(x) r = Relu(n) m = Mul(r, fifth) y = Sub(a, m)", [D, P]),
        ("y = Identity(x)", ["Copy"]),
        ("y = Concat<axis=1>(x, z)", ["Copy", "Copy", "Concat"]),
        ("a = Tanh(x) y = Concat<axis=1>(a, a)", [D, P, "Copy", "Concat"]),
        ("a = Tanh(x) b, c = Split<axis=1, num_outputs=2>(a) y = Concat<axis=1>(c, b)",
         [D, P, "Crop", "Crop", "Copy", "Copy", "Concat"]),
        ("y = Slice(x, from, to, one)", ["Crop", A, P]),
    ],
)  # fmt: skip
def test_each_repair(tmp_path, nodes, commands):
    constants = {"w": weights(64, 64), "row": (64,), "fifth": np.float32(0.2), "big": np.float32(300)}
    constants |= {"from": [35], "to": [60], "one": [1]}
    used = {name: value for name, value in constants.items() if f" {name}" in nodes}
    inputs = "float[1, 64] x" + ", float[1, 64] z" * ("z" in nodes)
    found = compiled(tmp_path, model(f"({inputs}) => (y) {{ {nodes} }}", **used))
    assert commands is None or sorted(found) == sorted(commands)


def test_a_delay_line_is_copied_in_and_out_of_memory(tmp_path):
    proto = model(
        """(float[1, 32] x, float[1, 64] past) => (y, next) {
          j = Concat<axis=1>(past, x)  y = MatMul(j, w)  next = Slice(j, from, to, one)
        }""",
        w=weights(96, 4), to=[96], one=[1], **{"from": [32]},
    )  # fmt: skip
    assert sorted(compiled(tmp_path, proto, {"past": "next"})) == sorted([*["Copy"] * 3, "Concat", "Crop", A, P])


def test_what_the_device_lacks_runs_in_float_on_the_cpu(tmp_path):
    proto = model("(float[1, 9] x) => (y) { a = MatMul(x, w) s = Softmax(a) y = MatMul(s, w) }", w=weights(9, 9))
    assert compiled(tmp_path, proto, fallback=True) == [A, P, A, P]
    with pytest.raises(UnsupportedError, match="Softmax `s`: gna has no such op"):
        compiled(tmp_path, proto)
    with pytest.raises(UsageError, match="takes no --quantize"):
        convert(proto, target="gna", quantize="int8", data=stream(proto, 4, 0))


def test_segments_follow_the_devices_arithmetic():
    segments = np.array([(-8, 5, -384), (100 | 1, 7, 32767), (2**20 | 3, -32768, 32767)], SEGMENT)
    x = np.array([-100, -8, -7, 99, 103, 2**20 - 1, 2**31 - 1])
    assert along_segments(segments, x).tolist() == [5, 5, 3, -156, 8, 32767, -16393]


@pytest.mark.parametrize(
    ("function", "most"),
    [(np.tanh, 8), (lambda x: np.maximum(x, 0) / 8, 2), (lambda x: x * 0.0617, 3), (lambda x: np.exp(x - 8), 8)],
)
def test_a_fitted_curve_stays_within_a_few_steps(function, most):
    def curve(codes):
        return function(codes * 8 / 2**27) * 2**14

    x = np.random.default_rng(0).integers(-(2**27), 2**27, 10000)
    assert np.abs(along_segments(fitted_segments(curve, -(2**27), 2**27), x) - curve(x)).max() <= most


def test_a_jump_keeps_its_value_at_zero():
    segments = fitted_segments(lambda codes: np.sign(codes) * 2**14, -(2**28), 2**28)
    assert along_segments(segments, np.array([-(2**14), 0, 2**14])).tolist() == [-(2**14), 0, 2**14]


def test_an_infinite_mask_is_refused_by_name(tmp_path):
    text = "(float[1, 8] x) => (y) { s = MatMul(x, w) masked = Add(s, mask) y = Softmax(masked) }"
    proto = model(text, w=weights(8, 8), mask=np.float32([0] * 7 + [-np.inf]))
    with pytest.raises(UnsupportedError, match="`masked` has a constant that is not finite"):
        convert(proto, tmp_path / "m.npu.json", target="gna", data=stream(proto, 8, 0), fallback=True)


@pytest.mark.parametrize(
    ("shape", "node"),
    [
        ("1, 2, 20", "MaxPool<kernel_shape = [2], strides = [3]>(x)"),
        ("1, 2, 300", "MaxPool<kernel_shape = [2], strides = [260]>(x)"),
        ("1, 2, 300", "Conv<strides = [8]>(x, w)"),
    ],
)
def test_long_strides_and_wide_kernels_stay_within_the_limits(tmp_path, shape, node):
    proto = model(f"(float[{shape}] x) => (y) {{ y = {node} }}", **({"w": weights(4, 2, 260)} if "w)" in node else {}))
    assert "Convolution" in compiled(tmp_path, proto)


def test_an_activation_that_overwrites_its_layers_input_spoils_the_result(tmp_path):
    proto = model("(float[1, 32] x) => (y) { a = MatMul(x, w) y = Tanh(a) }", w=weights(32, 32))
    sequence, x = Written(tmp_path, proto, target="gna", data=stream(proto, 16, 0)), noise(1, 32)
    layer, activation = (c for c in sequence.commands if c["op"] in ("Affine", "PiecewiseLinear"))
    right = sequence.run(x)
    sequence.tensors[activation["outputs"][0]]["offset"] = sequence.tensors[layer["inputs"][0]]["offset"]
    sequence.save()
    assert decibels(sequence.run(x), right) < 10
