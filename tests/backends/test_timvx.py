"""The timvx target. scripts/timvx_simulator.py checks its C++ on the vendor's simulator."""

import json

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from support.models import model, noise

from convkit import convert, run_program

DATA = [{"x": 2 * noise(1, 3, 6, 10, seed=seed)} for seed in range(8)]


def after_conv(nodes, **weights):
    return model(f"(float[1, 3, 6, 10] x) => (y) {{ a = Conv(x, w) {nodes} }}", w=(8, 3, 2, 3), **weights)


def compiled(proto, folder, target="timvx", **options):
    conversion = convert(proto, folder / "m.tflite", target=target, data=DATA, fallback=False, **options)
    document = json.loads((folder / "m.npu.json").read_text())
    (partition,) = document["partitions"]
    return conversion, document["tensors"], partition["commands"]


@pytest.mark.parametrize(
    ("name", "nodes"),
    {
        "Relu": "y = Relu(a)",
        "Relu6": "y = Clip(a, zero, six)",
        "Tanh": "y = Tanh(a)",
        "Swish": "s = Sigmoid(a) y = Mul(a, s)",
        "Mish": "s = Softplus(a) t = Tanh(s) y = Mul(a, t)",
        "Sigmoid": "y = Sigmoid(a)",
        "Elu": "y = Elu(a)",
    }.items(),
)
def test_an_int8_activation_is_one_command_and_the_tflite_agrees(tmp_path, name, nodes):
    proto = after_conv(nodes, zero=np.float32(0), six=np.float32(6))
    conversion, tensors, commands = compiled(proto, tmp_path, quantize="int8")
    assert [command["op"] for command in commands] == ["DataConvert", "Conv2d", name, "DataConvert"]
    assert [tensors[i]["type"] for i in commands[2]["inputs"] + commands[2]["outputs"]] == ["i8", "i8"]
    assert conversion.sqnr["y"] > 20
    litert = Interpreter(str(conversion.path), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    got = run_program(tmp_path / "m.npu.json", DATA[0])[0]["y"]
    np.testing.assert_allclose(litert.get_signature_runner()(**DATA[0])["y"], got, atol=1e-6)


@pytest.mark.parametrize(("target", "scales", "axis"), [("timvx", 8, 3), ("timvx-per-tensor", 1, None)])
def test_tensors_are_whcn(tmp_path, target, scales, axis):
    _, tensors, (conv,) = compiled(after_conv("y = Identity(a)"), tmp_path, target, quantize="int8", io_type="int8")
    x, filter, _, y = (tensors[i] for i in conv["inputs"] + conv["outputs"])
    assert (x["shape"], filter["shape"], y["shape"]) == ([10, 6, 3, 1], [3, 2, 3, 8], [8, 5, 8, 1])
    assert (len(filter["quantization"]["scale"]), filter["quantization"].get("axis")) == (scales, axis)


@pytest.mark.parametrize(
    "nodes",
    [
        "b = Pad(a, pads) c = Slice(b, one, four, one) d = Concat<axis = 1>(c, b) y = Conv(d, v)",
        "m = ReduceMax<keepdims = 0>(a, one) y = Tanh(m)",
        "m = GlobalAveragePool(a) g = Sigmoid(m) b = Mul(a, g) y = Add(b, row)",
    ],
)
def test_ops_between_convolutions_need_no_transpose(tmp_path, nodes):
    proto = after_conv(nodes, pads=[0, 0, 1, 2, 0, 0, 3, 0], one=[1], four=[4], v=(2, 11, 1, 1), row=(8,))
    assert "Transpose" not in [command["op"] for command in compiled(proto, tmp_path)[2]]


def test_widened_layers_stay_on_the_device(tmp_path):
    proto = after_conv("b = Tanh(a) y = Conv(b, v)", v=(4, 8, 1, 1))
    plain = compiled(proto, tmp_path, quantize="int8", min_sqnr=None)[0].sqnr["y"]
    conversion, tensors, _ = compiled(proto, tmp_path, quantize="int8", min_sqnr=plain + 6)
    assert conversion.widened and "i16" not in {tensor["type"] for tensor in tensors}


def test_what_the_delegate_lacks_runs_on_the_cpu():
    placement = convert(after_conv("y = Tanh(a)"), target="timvx", quantize="int16x8", data=DATA).placement
    assert ("CONV_2D", "Conv `a`", "on timvx the op needs f32 or i8 or u8, not i16") in placement.cpu_ops
    placement = convert(model("(float[1, 70000] x) => (y) { y = Relu(x) }"), target="timvx").placement
    assert placement.cpu_ops == [("RELU", "Relu `y`", "on timvx the op needs axes of at most 65535 after the first")]


def test_names_stay_text_in_the_source():
    proto = model("(float[1, 4] x) => (y) { y = Relu(x) }")
    proto.graph.node[0].name = proto.graph.node[0].input[0] = proto.graph.input[0].name = 'a"b\n*/{{é}}??/\\'
    source = convert(proto, target="timvx").contents[".timvx.cc"].decode("ascii")
    assert source.count(r"a\042b\012\052/\173\173\303\251\175\175\077\077/\134") == 2
    assert source.count("->Compile()") == 1


def test_a_model_that_came_quantized_keeps_its_scales(tmp_path):
    proto = model(
        """(float[1, 3, 6, 10] x) => (y) {
            q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) w = DequantizeLinear(codes, s, z) a = Conv(d, w)
            r = QuantizeLinear(a, t, z) y = DequantizeLinear(r, t, z) }""",
        s=np.float32(0.0625), t=np.float32(0.25), z=np.int8(0), codes=(9 * noise(4, 3, 1, 1)).astype(np.int8),
    )  # fmt: skip
    _, tensors, commands = compiled(proto, tmp_path)
    assert [command["op"] for command in commands] == ["DataConvert", "Conv2d", "DataConvert"]
    assert tensors[commands[1]["outputs"][0]]["quantization"]["scale"] == [0.25]


def test_gelu_is_only_ever_the_form_that_the_delegate_computes(tmp_path):
    proto = after_conv("y = Gelu(a)")
    conversion, _, _ = compiled(proto, tmp_path, "timvx")
    assert "GELU" not in conversion.ops
    _, _, commands = compiled(proto, tmp_path, "timvx", quantize="int8")
    assert [command["attributes"] for command in commands if command["op"] == "Gelu"] == [{"approximate": True}]
