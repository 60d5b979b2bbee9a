"""The edgetpu target. No vendor's compiler is at hand, so its files are held to LiteRT's kernels."""

import numpy as np
import onnxruntime
from support.litert import run_litert
from support.models import decibels, model, noise

from convkit import convert

DATA = [{"x": noise(1, 3, 8, 8, seed=i)} for i in range(32)]


def test_a_cnn_is_one_partition(tmp_path):
    proto = model(
        """(float[1, 3, 8, 8] x) => (y) { a = Conv<pads = [1, 1, 1, 1]>(x, w) l = LeakyRelu<alpha = 0.1>(a)
           p = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(l) r = Relu(p) c = Conv(r, v) h = HardSwish(c)
           f = Reshape(h, to) y = MatMul(f, dense) }""",
        w=noise(8, 3, 3, 3) / 4, v=(4, 8, 1, 1), to=[4, 16], dense=(16, 5),
    )  # fmt: skip
    conversion = convert(proto, target="edgetpu", data=DATA, fallback=False)
    assert conversion.placement.partitions == 1
    (x,), (y,), real = conversion.inputs, conversion.outputs, DATA[0]["x"]
    codes = np.rint(real / x.scale + x.zero_point).clip(-128, 127).astype(np.int8)
    got = (run_litert(conversion.content, [codes], "reference")[0].astype(float) - y.zero_point) * y.scale
    assert decibels(got, onnxruntime.InferenceSession(proto.SerializeToString()).run(None, DATA[0])[0]) > 20


def test_all_after_the_first_refused_op_runs_on_the_cpu():
    proto = model("(float[1, 3, 8, 8] x) => (y) { a = Tanh(x) b = Exp(a) y = Mul(b, b) }")
    placement = convert(proto, target="edgetpu", data=DATA).placement
    assert (placement.partitions, placement.device_ops) == (1, 1)
    assert [op.reason for op in placement.cpu_ops] == ["edgetpu has no such op", "edgetpu runs only 1 partition"]
