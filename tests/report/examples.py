"""The conversions that are reported on. Each function saves its files, and gives the arguments of `convkit run`."""

from pathlib import Path

import numpy as np
import onnx
from decoders import tiny
from support.models import model, noise, pack, saved

MARKUP = "</script><img src=x onerror=\"document.title='run'\">{{ 7 * 7 }}"
LONG_NAME = "/" + "/".join(f"encoder.layer.{i}" for i in range(12)) + "/telling_end"
DEVICE = """
targets:
  small:
    extends: accelerator
    writes: [tflite, commands]
    axis_order: NCHW
    accepts:
      CONV_2D, TRANSPOSE, QUANTIZE, DEQUANTIZE: {}
      LOGISTIC: {needs: {"a `rank` of two": rank(x) == 2}}
"""
SAME = "pads = [1, 1, 1, 1]"


def _with_samples(folder, *shape):
    np.savez(folder / "in.npz", x=noise(4, *shape))
    return ["--data", folder / "in.npz"]


def plain(folder):
    """In float: a fused activation, a skip connection, and a node that leaves no op."""
    proto = model(
        f"""(float[1, 3, 8, 8] x) => (y) {{
        [conv_head] c = Conv(x, w) [act] r = Relu(c) [passed_on] i = Identity(r) t = Tanh(i) d = Conv<{SAME}>(t, v)
        y = Add(d, i) }}""",
        w=(4, 3, 3, 3),
        v=(4, 4, 3, 3),
    )
    proto.graph.node[3].name = LONG_NAME
    return [saved(proto, folder, "net.onnx")]


def on_device(folder):
    """In int8, with three ops on the CPU for two reasons."""
    text = "(float[1, 3, 8, 8] x) => (y) { c = Conv(x, w) s = Tanh(c) g = Sigmoid(s) t = Tanh(g) y = Conv(t, v) }"
    source = saved(model(text, w=noise(4, 3, 3, 3) / 4, v=(2, 4, 1, 1)), folder)
    options = ["--target", "small", "--quantize", "int8", "--min-sqnr", "0", *_with_samples(folder, 1, 3, 8, 8)]
    return [*options, pack(folder, DEVICE), source]


def on_gpu(folder):
    return ["--target", "gpu", "--no-validate", saved(model("(float[1, 4, 4, 4] x) => (y) { y = Tanh(x) }"), folder)]


def widened(folder):
    """A softmax over long rows gets 16 bits."""
    text = "(float[1, 8] x) => (y) { h = MatMul(x, w) t = Tanh(h) l = MatMul(t, v) y = Softmax(l) }"
    source = saved(model(text, w=(8, 16), v=noise(16, 2000) / 4), folder)
    return ["--quantize", "int8", "--min-sqnr", "0", *_with_samples(folder, 1, 8), source]


def small_weights(folder):
    text = "(float[1, 64] x) => (y) { h = MatMul(x, w) y = Tanh(h) }"
    return ["--quantize", "float16", "--min-sqnr", "0", saved(model(text, w=(64, 64)), folder)]


def tiled(folder):
    text = f"(float[1, 2, 32, 32] x) => (y) {{ a = Conv<{SAME}>(x, w) t = Tanh(a) y = Conv<{SAME}>(t, v) }}"
    source = saved(model(text, w=(32, 2, 3, 3), v=(2, 32, 3, 3)), folder)
    return ["--max-arena", "150k", "--no-validate", source]


def with_memories(folder):
    """The example NPU, whose SRAM calls for tiles."""
    text = f"(float[1, 8, 96, 96] x) => (y) {{ a = Conv<{SAME}>(x, w) r = Relu(a) y = Conv(r, v) }}"
    source = saved(model(text, w=(32, 8, 3, 3), v=(8, 32, 1, 1)), folder)
    options = ["--target", "kestrel", "--no-validate", "--min-sqnr", "0", *_with_samples(folder, 1, 8, 96, 96)]
    return [*options, Path(__file__).parents[2] / "examples" / "kestrel", source]


def signatures(folder):
    """Two models, of which the first has two sizes."""
    first = saved(model("(float[length, 4] x) => (y) { t = Tanh(x) y = Sigmoid(t) }"), folder, "a.onnx")
    second = saved(model("(float[3] u) => (v) { t = Abs(u) e = Exp(t) v = Add(e, t) }"), folder, "b.onnx")
    return ["--dim", "length=2,8", first, second]


def decoder(folder):
    return ["--context", "12", "--no-validate", saved(tiny.decoder(), folder)]


def branching(folder):
    text = """(float[n] x, bool c) => (y) { y = If(c) <
        then_branch = yes () => (float[n] a) { a = Tanh(x) }, else_branch = no () => (float[n] b) { b = Cos(x) }> }"""
    return ["--no-validate", saved(model(text), folder)]


def with_markup(folder):
    proto = model("(float[4] x) => (y) { t = Tanh(x) y = Cos(t) }")
    proto.graph.node[0].name = proto.graph.node[1].output[0] = proto.graph.output[0].name = MARKUP
    proto.graph.node[1].name = "odd `name"
    return [saved(proto, folder)]


def large(folder):
    """3,000 ops, of which each of the last 50 also reads one of the first 50."""
    proto = model("(float[4] t0) => (t3000) {}")
    for i in range(3000):
        kind, far = ("Add", [f"t{i - 2949}"]) if i >= 2950 else (["Tanh", "Cos"][i % 2], [])
        proto.graph.node.append(onnx.helper.make_node(kind, [f"t{i}", *far], [f"t{i + 1}"]))
    return ["--no-validate", saved(proto, folder)]
