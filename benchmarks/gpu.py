"""Runs models converted for `gpu` on LiteRT's GPU accelerator alone, and compares them with ONNX Runtime.

It needs a Vulkan driver. A software one will do, but Debian 12's Mesa is too old:

    micromamba create -y -p build/vulkan -c conda-forge mesa-lavapipe libvulkan-loader
    python benchmarks/gpu.py --driver build/vulkan
"""

import argparse
import math
import os
import sys
from pathlib import Path

import fetch
import numpy as np
import onnx
import onnxruntime
from measuring import apart, print_heading, print_row, scratch
from vendors import CLASSIFIERS, converted

ZOO = [*CLASSIFIERS, "yolov8n", "ppocr_det", "ppocr_rec", "whisper_encoder"]
TOLERANCE = 1e-3  # of the largest value, in float32
OPTIMISM = 2  # dB by which the simulation of float16 may be too high
# Shifted windows of 4 by 4, with two heads and a mask, as in a Swin transformer.
WINDOWED = """
<ir_version: 10, opset_import: ["": 20]> block (float[1, 8, 8, 16] x) => (float[1, 8, 8, 16] y)
<int64[6] cut = {1, 2, 4, 2, 4, 16}, int64[3] rows = {4, 16, 16}, int64[5] heads = {4, 16, 3, 2, 8},
 int64[5] by_window = {1, 4, 2, 16, 16}, int64[4] flat = {4, 2, 16, 16}, int64[6] uncut = {1, 2, 2, 4, 4, 16},
 int64[4] image = {1, 8, 8, 16}, int64 first = {0}, int64 second = {1}, int64 third = {2}> {
    normed = LayerNormalization(x, gain)
    a = Reshape(normed, cut)
    b = Transpose<perm = [0, 1, 3, 2, 4, 5]>(a)
    windows = Reshape(b, rows)
    c = MatMul(windows, weights)
    d = Reshape(c, heads)
    qkv = Transpose<perm = [2, 0, 3, 1, 4]>(d)
    q = Gather(qkv, first)
    k = Gather(qkv, second)
    v = Gather(qkv, third)
    keys = Transpose<perm = [0, 1, 3, 2]>(k)
    scores = MatMul(q, keys)
    e = Reshape(scores, by_window)
    f = Add(e, mask)
    masked = Reshape(f, flat)
    shares = Softmax(masked)
    g = MatMul(shares, v)
    h = Transpose<perm = [0, 2, 1, 3]>(g)
    i = Reshape(h, uncut)
    j = Transpose<perm = [0, 1, 3, 2, 4, 5]>(i)
    mixed = Reshape(j, image)
    y = Add(x, mixed)
}"""


def windowed_attention(folder):
    random, proto, path = np.random.default_rng(0), onnx.parser.parse_model(WINDOWED), folder / "windowed.onnx"
    weights = {"gain": random.random(16), "weights": random.normal(0, 0.3, (16, 48))}
    weights["mask"] = np.where(random.random((1, 4, 1, 16, 16)) < 0.3, -1e9, 0)
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(np.float32(w), name) for name, w in weights.items())
    onnx.save(proto, path)
    np.savez(path.with_suffix(".npz"), x=random.standard_normal((1, 8, 8, 16), np.float32))
    return path


def on_gpu(file, inputs, like, in_float32):
    """Raises if the accelerator refuses an op. Asked together with the CPU, it would not tell."""
    from ai_edge_litert.compiled_model import CompiledModel
    from ai_edge_litert.hardware_accelerator import HardwareAccelerator
    from ai_edge_litert.options import Options

    options = Options(hardware_accelerators=HardwareAccelerator.GPU)
    options.gpu_options.enforce_f32 = in_float32
    model = CompiledModel.from_file(str(file), options=options)
    sources, results = model.create_input_buffers(0), model.create_output_buffers(0)
    for buffer, array in zip(sources, inputs, strict=True):
        buffer.write(array)
    model.run_by_index(0, sources, results)
    return [buffer.read(x.size, x.dtype).reshape(x.shape) for buffer, x in zip(results, like, strict=True)]


def simulated(file, inputs):
    from convkit import load_rules
    from convkit.execute.half import execute_in_half
    from convkit.programs import runnable

    rules = load_rules()
    return execute_in_half(runnable(file, rules), inputs, rules.ops)


def check(model, file):
    conversion, feeds = converted(model, file, "float", target="gpu"), dict(np.load(model.with_suffix(".npz")))
    wanted = onnxruntime.InferenceSession(model).run(None, feeds)
    inputs = [feeds[port.name] for port in conversion.inputs]

    def error(got):
        return np.max([abs(a - b).max() / abs(b).max() for a, b in zip(got, wanted, strict=True)])

    def sqnr(got):
        ratios = [np.linalg.norm(b) / np.linalg.norm(a - b) for a, b in zip(got, wanted, strict=True)]
        return float(20 * np.log10(np.min(ratios)))

    full, half = (apart(on_gpu, file, inputs, wanted, in_float32) for in_float32 in (True, False))
    errors = [f"{error(got):.1e}" if got else "refused" for got in (full, half)]
    real, predicted = sqnr(half) if half else math.nan, sqnr(simulated(file, inputs))
    cpu_ops = conversion.placement.cpu_ops
    print_row(model.stem, conversion.ops.total(), len(cpu_ops), *errors, real, predicted)
    return full and error(full) < TOLERANCE and predicted <= real + OPTIMISM and not cpu_ops


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--driver", type=Path, metavar="PREFIX", help="where lavapipe is; else the system's driver")
    parser.add_argument("--models", type=Path, metavar="DIR", help="use these NAME.onnx, .npz and .json, not the zoo")
    parser.add_argument("--only", action="append", metavar="GLOB", help="take only these models")
    options = parser.parse_args(namespace=argparse.Namespace(skip=[]))
    options.only = options.only or ZOO
    if options.driver:
        if not (drivers := list(options.driver.resolve().glob("share/vulkan/icd.d/lvp_icd*.json"))):
            sys.exit(f"there is no lavapipe in {options.driver}\n\n{__doc__}")
        os.environ |= {"VK_ICD_FILENAMES": str(drivers[0]), "LD_LIBRARY_PATH": str(options.driver.resolve() / "lib")}
    figures = ["Error in float32", "In float16", "SQNR in float16", "Simulated"]
    print_heading("LiteRT's GPU accelerator", ["Model", "Ops", "Predicted on the CPU", *figures])
    with scratch() as folder:
        file = Path(folder, "model.tflite")
        if not check(windowed_attention(Path(folder)), file):
            sys.exit(f"even the smallest model fails, so the driver may be missing\n\n{__doc__}")
        passed = [check(model, file) for model in fetch.models(options)]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
