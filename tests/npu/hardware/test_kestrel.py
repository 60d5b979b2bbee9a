"""The example NPU: a C model that reads only its stream and its constants must agree with `convkit exec`."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support.models import model, noise, pack

from convkit import convert, run_program

ROOT = Path(__file__).parents[3]
KESTREL, SOURCE = ROOT / "examples" / "kestrel", Path(__file__).with_name("kestrel.c")
needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler, `cc`, for the device's model")
# For each stage of MobileNetV2: the expansion, the channels, the blocks, and the stride of the first block
STAGES = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)]


@pytest.fixture(scope="module")
def device(tmp_path_factory):
    """Runs converted files on the C model, and gives its output and its DRAM traffic."""
    program = tmp_path_factory.mktemp("kestrel") / "kestrel"
    subprocess.run(["cc", "-O2", "-o", program, SOURCE], check=True)

    def run(folder, x):
        x.tofile(folder / "in")
        done = subprocess.run([program, "m.npu.stream", "m.npu.bin", "in", "out"], cwd=folder, capture_output=True)
        assert done.returncode == 0, done.stderr
        return np.fromfile(folder / "out", np.int8), int(re.search(rb"(\d+) bytes", done.stdout)[1])

    return run


def mobilenetv2():
    """The network with random weights, and the bytes of activations that its layers read and write one by one."""
    lines, weights, traffic = [], {}, []

    def conv(x, channels, kernel=1, stride=1, groups=1, clips=True):
        name, (source, side, depth) = f"t{len(lines)}", x
        shape = channels, depth // groups, kernel, kernel
        weights[f"w{name}"] = noise(*shape, seed=len(lines)) * np.float32(((1 + clips) / np.prod(shape[1:])) ** 0.5)
        weights[f"b{name}"] = noise(channels, seed=len(lines) + 1) / 8
        options = f"group = {groups}, strides = {[stride] * 2}, pads = {[kernel // 2] * 4}"
        lines.append(f"{name}{'_sum' * clips} = Conv<{options}>({source}, w{name}, b{name})")
        lines.extend([f"{name} = Clip({name}_sum, zero, six)"] * clips)
        traffic.append(side**2 * depth + (side // stride) ** 2 * channels)
        return name, side // stride, channels

    x = conv(("x", 224, 3), 32, 3, 2)
    for expansion, channels, blocks, stride in STAGES:
        for block in range(blocks):
            y = conv(x, x[2] * expansion) if expansion > 1 else x
            y = conv(conv(y, y[2], 3, 1 if block else stride, y[2]), channels, clips=False)
            if block:
                lines.append(f"{y[0]}_added = Add({x[0]}, {y[0]})")
                traffic.append(3 * y[1] ** 2 * y[2])
            x = (y[0] + "_added" * bool(block), *y[1:])
    lines.append(f"mean = GlobalAveragePool({conv(x, 1280)[0]}) flat = Flatten(mean) y = Gemm<transB = 1>(flat, w, b)")
    weights |= {"w": noise(1000, 1280) / 36, "b": noise(1000) / 8, "zero": np.float32(0), "six": np.float32(6)}
    proto = model(f"(float[1, 3, 224, 224] x) => (y) {{ {' '.join(lines)} }}", **weights)
    return proto, sum(traffic) + 7 * 7 * 1280 + 2 * 1280 + 1000


def agreed(folder, proto, device, rules=KESTREL):
    """Converts, and holds the C model to `exec`. Returns the conversion, the commands and the DRAM traffic."""
    x = noise(*(dim.dim_value for dim in proto.graph.input[0].type.tensor_type.shape.dim))
    options = {"rules": rules, "target": "kestrel", "data": {"x": x}, "min_sqnr": None, "fallback": False}
    conversion = convert(proto, folder / "m.npu.json", **options)
    codes = np.rint(x[..., ::-1] / conversion.inputs[0].scale).clip(-128, 127).astype(np.int8)
    got, traffic = device(folder, codes)
    np.testing.assert_array_equal(got, run_program(folder / "m.npu.json", {"x": codes})[0]["y"].ravel())
    assert len(np.unique(got)) > 20
    [partition] = json.loads((folder / "m.npu.json").read_text())["partitions"]
    return conversion, partition["commands"], traffic


@needs_cc
def test_mobilenetv2_runs_bit_for_bit_with_a_third_of_the_traffic(tmp_path, device):
    proto, layer_by_layer = mobilenetv2()
    conversion, _, traffic = agreed(tmp_path, proto, device)
    memories = {memory.name: memory for memory in conversion.placement.usage.memories}
    assert 3 * traffic <= layer_by_layer and traffic == memories["arena"].traffic
    assert memories["sram"].used <= 512_000 < conversion.tiling.untiled_arena


@needs_cc
@pytest.mark.parametrize("sram", [512_000, 24_000])
def test_every_command_of_the_kestrel(tmp_path, device, sram):
    proto = model(
        """(float[1, 3, 45, 38] x) => (y) { a = Conv<pads = [1, 1, 1, 1]>(x, w, b) r = Relu(a)
           p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r) d = Conv<group = 40, pads = [1, 1, 1, 1]>(p, v)
           s = Add(d, p) m = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(s) n = Relu(s)
           c = Concat<axis = 1>(m, n) e = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(c, u)
           g = GlobalAveragePool(e) f = Flatten(g) y = Gemm(f, dense, bias) }""",
        w=(40, 3, 3, 3), b=(40,), v=(40, 1, 3, 3), u=(33, 80, 3, 3), dense=(33, 70), bias=(70,),
    )  # fmt: skip
    smaller = pack(tmp_path, f"targets: {{kestrel: {{memories: {{sram: {{size: {sram}}}}}}}}}")
    conversion, commands, _ = agreed(tmp_path, proto, device, [KESTREL, smaller])
    assert {"dma", "conv", "depthwise", "add", "rescale", "max_pool", "mean", "pad"} == {x["op"] for x in commands}
    fused = next(x for x in commands if x["op"] == "conv")
    assert [op["op"] for op in fused["means"]["ops"][-2:]] == ["CONV_2D", "MAX_POOL_2D"]
    assert fused["attributes"]["activation"] == "RELU" and bool(conversion.tiling.chains) == (sram < 512_000)
