"""Quantizes small models, and judges the files by what LiteRT makes of them."""

import tempfile
from pathlib import Path

import numpy as np

from convkit import convert, load_rules, run_program
from convkit.backends.tflite.reader import read_tflite
from convkit.frontend.reader import Model
from convkit.validate.oracle.unsigned_weights import with_unsigned_weights
from support.litert import run_litert
from support.models import model, noise
from support.verdicts import source_of

RULES = load_rules()
KERNELS = ("xnnpack", "reference")


def weights(*shape, seed=0):
    """Keeps the size of what it is multiplied with, if the first axis is that of the outputs."""
    return noise(*shape, seed=seed + 50) / np.float32(np.sqrt(np.prod(shape[1:])))


def classifier(batch=1):
    text = f"""(float[{batch}, 3, 8, 8] x) => (float[{batch}, 10] y) {{
        first = Conv <pads = [1, 1, 1, 1]> (x, w1, b1)
        a = Relu(first)
        second = Conv <group = 32, pads = [1, 1, 1, 1]> (a, w2)
        b = Relu(second)
        third = Conv(b, w3)
        sum = Add(third, a)
        pooled = MaxPool <kernel_shape = [4, 4], strides = [4, 4]> (sum)
        flat = Flatten(pooled)
        y = Gemm <transB = 1> (flat, w4, b4)
    }}"""
    filters = {"w1": (32, 3, 3, 3), "w2": (32, 1, 3, 3), "w3": (32, 32, 1, 1), "w4": (10, 128)}
    return model(text, b1=(32,), b4=(10,), **{name: weights(*shape) for name, shape in filters.items()})


def samples(proto, count=12, seed=0):
    """For float inputs. Open sizes vary from sample to sample."""
    return [
        {
            x.name: noise(*[d.dim_value or 2 + i % 3 for d in x.type.tensor_type.shape.dim], seed=[seed, i, place])
            for place, x in enumerate(proto.graph.input)
        }
        for i in range(count)
    ]


def quantized(proto, mode="int8", **options):
    data = options.pop("data") if "data" in options else samples(proto)
    return convert(proto, rules=RULES, quantize=mode, data=data, **options)


def stored(port, array):
    if port.scale is None:
        return array
    dtype = {"i8": np.int8, "u8": np.uint8, "i16": np.int16}[port.dtype]
    return np.rint(array / port.scale + port.zero_point).clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def results(conversion, data, kernels="xnnpack"):
    """Each output as real numbers, with the samples joined along its first axis."""
    runs = [
        run_litert(conversion.content, [stored(x, one[x.name]) for x in conversion.inputs], kernels) for one in data
    ]
    return [
        joined if port.scale is None else (joined.astype(np.float64) - port.zero_point) * port.scale
        for port, joined in zip(conversion.outputs, map(np.concatenate, zip(*runs, strict=True)), strict=True)
    ]


def answers(proto, data):
    source = source_of(with_unsigned_weights(Model(proto)).proto)
    return [np.concatenate(arrays) for arrays in zip(*(source.run(None, one) for one in data), strict=True)]


def decibels(got, want):
    assert got.shape == want.shape
    return 10 * np.log10(np.square(want, dtype=np.float64).sum() / (np.square(got - want).sum() + 1e-30))


def sqnr(conversion, proto, data=None):
    """Of the worst output under the worse kernels, on samples that the quantizer has not seen."""
    data = data or samples(proto, 8, seed=1)
    wanted = answers(proto, data)
    return min(min(map(decibels, results(conversion, data, kernels), wanted)) for kernels in KERNELS)


def worst_column(conversion, proto, data=None):
    """The SQNR of the first output's worst column about its mean, on samples that the quantizer has not seen."""
    data = data or samples(proto, 32, seed=1)
    got, want = (
        x[0].reshape(-1, x[0].shape[-1]).astype(float) for x in (results(conversion, data), answers(proto, data))
    )
    return 10 * np.log10((want.var(0) / (np.square(got - want).mean(0) + 1e-300)).min())


def graph_of(conversion):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "m.tflite").write_bytes(conversion.content)
        return read_tflite(Path(folder, "m.tflite"), RULES.ops)


def float_ops(conversion):
    """The ops that read floats, but for the conversion of an input."""
    graph = graph_of(conversion)
    return [
        op.kind
        for op in graph.all_ops()
        if any(x and x.dtype == "f32" for x in op.inputs)
        and not (op.kind == "QUANTIZE" and op.inputs[0] in graph.inputs)
    ]


def assert_bit_exact(conversion, data):
    feeds = [{x.name: stored(x, one[x.name]) for x in conversion.inputs} for one in data]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "m.tflite").write_bytes(conversion.content)
        ours = run_program(Path(folder, "m.tflite"), feeds, rules=RULES)
    for one, got in zip(feeds, ours, strict=True):
        for array, want in zip(got.values(), run_litert(conversion.content, one.values(), "reference"), strict=True):
            np.testing.assert_array_equal(array, want, strict=True)
