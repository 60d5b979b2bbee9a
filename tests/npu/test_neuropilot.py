"""The neuropilot target: its op set, its two custom ops, and a decoder that is run step by step."""

import numpy as np
import onnxruntime
import pytest
import tflite
from flatbuffers import flexbuffers
from support.models import decibels, model, noise

from convkit import convert, run_program

ROOM, WIDTH = 6, 32  # of the cache; of the model, as four heads of eight that share two keys

# One layer, as exporters spell it. The cache is a window that moves on by one token at each step.
DECODER = """
(float[1, 1, 32] x, int32[1] at, float[1, 1, 1, 7] mask, float[1, 2, 6, 8] past_k, float[1, 2, 6, 8] past_v)
=> (y, next_k, next_v) {
  n = acme.Norm(x, g1)
  cos = Gather(cosines, at)  sin = Gather(sines, at)
  q0 = acme.Heads(n, wq)  k0 = acme.Heads(n, wk)  v = acme.Heads(n, wv)
  q = acme.Rotary(q0, cos, sin)  k = acme.Rotary(k0, cos, sin)
  ks = Concat<axis=2>(past_k, k)  vs = Concat<axis=2>(past_v, v)
  next_k = Slice(ks, one, far, two)  next_v = Slice(vs, one, far, two)
  kr = acme.Repeat(ks)  vr = acme.Repeat(vs)
  kt = Transpose<perm=[0, 1, 3, 2]>(kr)  raw = MatMul(q, kt)  scores = Mul(raw, scale)  masked = Add(scores, mask)
  p = Softmax(masked)  mixed = MatMul(p, vr)  rows = Transpose<perm=[0, 2, 1, 3]>(mixed)  flat = Reshape(rows, merged)
  o = MatMul(flat, wo)  h = Add(x, o)
  m = acme.Norm(h, g2)  a = MatMul(m, wg)  s = Sigmoid(a)  silu = Mul(a, s)  u = MatMul(m, wu)  gated = Mul(silu, u)
  d = MatMul(gated, wd)  y = Add(h, d)
}
<domain: "acme", opset_import: ["": 20]> Norm (x, g) => (y) {
  two = Constant<value_float=2.0>()  eps = Constant<value_float=1e-5>()  last = Constant<value_ints=[-1]>()
  s = Pow(x, two)  m = ReduceMean(s, last)  e = Add(m, eps)  r = Sqrt(e)  i = Reciprocal(r)  n = Mul(x, i)
  y = Mul(g, n)
}
<domain: "acme", opset_import: ["": 20]> Heads (x, w) => (y) {
  sizes = Constant<value_ints=[1, 1, -1, 8]>()
  p = MatMul(x, w)  r = Reshape(p, sizes)  y = Transpose<perm=[0, 2, 1, 3]>(r)
}
<domain: "acme", opset_import: ["": 20]> Rotary (x, cos, sin) => (y) {
  a, b = Split<axis=3, num_outputs=2>(x)  n = Neg(b)  t = Concat<axis=3>(n, a)
  c = Mul(x, cos)  s = Mul(t, sin)  y = Add(c, s)
}
<domain: "acme", opset_import: ["": 20]> Repeat (x) => (y) {
  axis = Constant<value_ints=[2]>()  five = Constant<value_ints=[1, 2, 2, 7, 8]>()
  four = Constant<value_ints=[1, 4, 7, 8]>()
  u = Unsqueeze(x, axis)  e = Expand(u, five)  y = Reshape(e, four)
}
"""


def decoder():
    sizes = {"wq": (32, 32), "wk": (32, 16), "wv": (32, 16), "wo": (32, 32), "wg": (32, 48), "wu": (32, 48)}
    sizes["wd"] = (48, 32)
    weights = {name: noise(*size, seed=i) / np.float32(size[0] ** 0.5) for i, (name, size) in enumerate(sizes.items())}
    angles = np.tile(np.outer(np.arange(16), 0.3 ** np.arange(4)), 2).astype(np.float32)
    return model(
        DECODER, **weights, g1=1 + noise(32) / 8, g2=1 - noise(32) / 8, cosines=np.cos(angles), sines=np.sin(angles),
        one=[1], two=[2], far=[99], merged=[1, 1, 32], scale=np.float32(8**-0.5),
    )  # fmt: skip


def decoded(run, seed, steps=12):
    """The inputs and the result of each step. Each feeds on the cache that `run` itself gave."""
    keys = values = np.zeros((1, 2, ROOM, 8), np.float32)
    for step, x in enumerate(noise(steps, 1, 1, WIDTH, seed=seed)):
        mask = np.where(np.arange(ROOM + 1) < ROOM - step, -32700, 0).astype(np.float32).reshape(1, 1, 1, -1)
        feeds = {"x": x, "at": np.int32([step]), "mask": mask, "past_k": keys, "past_v": values}
        y, keys, values = run(feeds)
        yield feeds, y


def operators(content):
    """Each op's name, options and operand tensors, as the schema's own reader finds them."""
    file = tflite.Model.GetRootAs(content)
    graph = file.Subgraphs(0)
    for op in map(graph.Operators, range(graph.OperatorsLength())):
        code = file.OperatorCodes(op.OpcodeIndex())
        name = (code.CustomCode() or b"").decode() or tflite.opcode2name(code.BuiltinCode())
        options = flexbuffers.Loads(op.CustomOptionsAsNumpy().tobytes()) if op.CustomOptionsLength() else None
        yield name, options, [graph.Tensors(i) for i in op.InputsAsNumpy() if i >= 0]


@pytest.mark.parametrize(("mode", "least"), [(None, 100), ("int16x8", 35), ("int8", 20), ("int4", 12)])
def test_a_decoder_follows_its_source_step_by_step(tmp_path, mode, least):
    proto = decoder()
    session = onnxruntime.InferenceSession(proto.SerializeToString())

    def source(feeds):
        return session.run(None, feeds)

    data = [feeds for seed in range(4) for feeds, _ in decoded(source, seed)]
    conversion = convert(proto, tmp_path / "m.tflite", target="neuropilot", quantize=mode, data=data, fallback=False)
    found = list(operators(conversion.path.read_bytes()))
    assert max(x.ShapeLength() for *_, operands in found for x in operands) <= 4
    assert conversion.ops["MTKEXT_RMS_NORMALIZATION"] == 2 and "TILE" not in conversion.ops
    assert conversion.ops["MTKEXT_FULLY_CONNECTED"] == (7 if mode == "int4" else 0)
    got = [y for _, y in decoded(lambda feeds: run_program(conversion.path, feeds)[0].values(), 9)]
    assert decibels(got, [y for _, y in decoded(source, 9)]) >= least


def test_the_custom_ops_have_the_vendors_operands_and_options():
    proto = model(
        """(float[1, 8, 2, 3] x) => (y) {
          c = Conv(x, w, b)  r = Relu(c)  t = Transpose<perm=[0, 2, 3, 1]>(r)
          y = LayerNormalization<epsilon=0.25>(t, g, s)
        }""",
        w=(4, 8, 1, 1), b=(4,), g=(4,), s=(4,),
    )  # fmt: skip
    conversion = convert(proto, target="neuropilot", quantize="int4", data=[{"x": x} for x in noise(16, 1, 8, 2, 3)])
    found = {name: (options, operands) for name, options, operands in operators(conversion.content)}
    types = tflite.TensorType
    options, operands = found["MTKEXT_FULLY_CONNECTED"]
    assert options == {"fused_activation_function": 0, "keep_num_dims": True} and "RELU" in found
    assert [(x.Type(), x.ShapeAsNumpy().tolist()) for x in operands] == [
        (types.INT16, [1, 6, 8]), (types.INT4, [4, 8]), (types.INT32, [4]),
    ]  # fmt: skip
    assert operands[1].Quantization().ScaleLength() == 4
    options, operands = found["MTKEXT_RMS_NORMALIZATION"]
    assert options == {"epsilon": 0.25} and {"MEAN", "SUB"} <= found.keys()  # a layer norm keeps its centring
    assert [x.Type() for x in operands] == [types.INT16, types.INT32, types.FLOAT32, types.FLOAT32]


def test_padding_slopes_and_axes_are_kept():
    proto = model(
        """(float[1, 3, 6, 6] x) => (y) {
          c = Conv<pads=[2, 0, 0, 1]>(x, w, b)  l = LeakyRelu<alpha=0.3>(c)  y = Softmax<axis=2>(l)
        }""",
        w=noise(4, 3, 3, 3) / 5, b=(4,),
    )  # fmt: skip
    data = [{"x": x} for x in noise(16, 1, 3, 6, 6)]
    conversion = convert(proto, target="neuropilot", quantize="int16x8", data=data, fallback=False)
    assert conversion.sqnr["y"] > 35
    (bias,) = (operands[2] for name, _, operands in operators(conversion.content) if name == "CONV_2D")
    assert bias.Type() == tflite.TensorType.INT32


def test_an_op_outside_the_set_stays_a_builtin_and_is_named():
    conversion = convert(model("(float[4] x) => (y) { a = Floor(x) y = Tanh(a) }"), target="neuropilot")
    assert conversion.placement.cpu_ops == [("FLOOR", "Floor `a`", "neuropilot has no such op")]


def test_the_attention_op_with_grouped_queries_stays_on_the_device():
    proto = model(
        """(float[1, 4, 3, 8] q, float[1, 2, 3, 8] k, float[1, 2, 3, 8] v, float[1, 2, 5, 8] pk, float[1, 2, 5, 8] pv)
        => (y, ks, vs) { y, ks, vs = Attention<is_causal=1>(q, k, v, , pk, pv) }""",
        '"": 23',
    )
    assert convert(proto, target="neuropilot", fallback=False).ops["BATCH_MATMUL"] == 2


@pytest.mark.parametrize("picks", [(2, 2), (1, 2)])
def test_a_gather_by_a_matrix_of_indices_is_not_run_on_merged_axes(picks):
    indices = f"i = Constant<value = int64[{picks[0]}, {picks[1]}] {{{', '.join('1010'[: picks[0] * picks[1]])}}}>()"
    proto = model(f"(float[2, 3, 4, 5] x) => (y) {{ {indices} y = Gather<axis = 1>(x, i) }}")
    assert convert(proto, target="neuropilot").outputs[0].shape == (2, *picks, 4, 5)


def test_a_cast_of_five_axes_is_merged_once():
    proto = model("(int64[2, 2, 2, 2, 2] x) => (y) { a = Cast<to = 1>(x) y = Sin(a) }")
    assert convert(proto, target="neuropilot").ops["CAST"] == 1


@pytest.mark.parametrize(("keys", "mask", "adds", "on_cpu"), [(1, "fed", 1, 1), (1, "zero", 0, 0), (3, "fed", 1, 0)])
def test_the_device_never_masks_a_single_score(keys, mask, adds, on_cpu):
    proto = model(
        f"""(float[1, 2, 1, 8] q, float[1, 2, 8, {keys}] k, float[1, 2, 1, 5] past, float[{keys}] fed) => (y) {{
          p = MatMul(q, k)  s = Mul(p, scale)  new = Add(s, {mask})  all = Concat<axis=3>(past, new)  y = Softmax(all)
        }}""",
        scale=np.float32(0.3), zero=np.zeros((1, 1, 1, 1), np.float32),
    )  # fmt: skip
    conversion = convert(proto, target="neuropilot")
    assert conversion.ops.get("ADD", 0) == adds
    assert ["crash NeuroPilot" in op.reason for op in conversion.placement.cpu_ops] == [True] * on_cpu
