"""Runs the C++ that the timvx target writes on VeriSilicon's simulator, and compares it with convkit's executor.

It needs g++ on x86-64 Linux, and the SDK inside one wheel, which states no licence and must not be passed on:

    pip download --no-deps --only-binary :all: --python-version 3.10 acuitylite==6.27.0
    python scripts/timvx_simulator.py acuitylite-6.27.0-*.whl
"""

import argparse
import fnmatch
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import onnx.parser
from onnx.numpy_helper import from_array

import convkit

IMAGE = "float[1, 4, 6, 10] x"
MOST_STEPS, MOST_FLOAT_ERROR = 2, 1e-4  # for one command: int8 steps, and a share of the largest value
LEAST_NETWORK_SQNR = 30  # dB; in a network, one step's difference spreads
# Builtins that no single ONNX node is lowered to. A pack gives each a private op.
PROBES = {
    "Square": "SQUARE(x)",
    "L2": "L2_NORMALIZATION(x)",
    "Reverse": "REVERSE_V2(x, [2])",
    "Reflect": "MIRROR_PAD(x, [[0, 0], [0, 0], [1, 0], [2, 3]])",
    "Symmetric": "MIRROR_PAD(x, [[0, 0], [0, 0], [1, 0], [2, 3]], mode='SYMMETRIC')",
}


def unary(node):
    return IMAGE, f"y = {node}(x)", {}


def positive(node):
    return IMAGE, f"a = Abs(x) b = Add(a, c) y = {node}(b)", {"c": np.float32(0.5)}


def binary(node):
    return f"{IMAGE}, float[1, 4, 1, 10] z", f"y = {node}(x, z)", {}


def resize(attributes):
    return IMAGE, f'y = Resize<{attributes}>(x, "", "", size)', {"size": [1, 4, 12, 15]}


def reduction(node):
    return IMAGE, f"y = {node}<keepdims = 0>(x, axes)", {"axes": [1, 3]}


# Inputs, nodes and weights. A tuple is the shape of random weights. No two axes are alike, so that a mix-up shows.
CASES = {
    "conv": (IMAGE, "y = Conv<strides = [1, 2], pads = [1, 0, 1, 1]>(x, w, b)", {"w": (8, 4, 3, 3), "b": (8,)}),
    "dilated": (IMAGE, "y = Conv<dilations = [1, 2]>(x, w, b)", {"w": (8, 4, 2, 3), "b": (8,)}),
    "grouped": (IMAGE, "y = Conv<group = 2>(x, w, b)", {"w": (6, 2, 2, 3), "b": (6,)}),
    "depthwise": (IMAGE, "y = Conv<group = 4, pads = [1, 1, 1, 1]>(x, w, b)", {"w": (8, 1, 3, 3), "b": (8,)}),
    "deconv": (
        IMAGE,
        "y = ConvTranspose<strides = [2, 2], pads = [0, 1, 1, 1]>(x, w, b)",
        {"w": (4, 5, 3, 4), "b": (5,)},
    ),
    "dense": ("float[2, 3, 8] x", "a = MatMul(x, w) y = Add(a, b)", {"w": (8, 5), "b": (5,)}),
    "matmul": ("float[2, 3, 8] x, float[2, 5, 8] z", "t = Transpose<perm = [0, 2, 1]>(z) y = MatMul(x, t)", {}),
    "max-pool": unary("MaxPool<kernel_shape = [2, 3], strides = [1, 2]>"),
    "average-pool": unary("AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>"),
    "nearest": resize('coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"'),
    "bilinear": resize('mode = "linear"'),
    "bilinear-corners": resize('mode = "linear", coordinate_transformation_mode = "align_corners"'),
    **{node.lower(): binary(node) for node in ("Add", "Sub", "Mul", "Min", "Max")},
    "compare": (
        f"{IMAGE}, float[1, 4, 1, 10] z",
        """a = Less(x, z) b = GreaterOrEqual(x, c) d = And(a, b) e = Greater(z, c) f = LessOrEqual(x, low) g = Or(e, f)
           r = Floor(x) h = Equal(r, low) i = Or(d, h) j = And(i, g) k = Not(j) l = Or(k, f) y = Where(l, x, r)""",
        {"c": np.float32(0.5), "low": np.float32(-1)},
    ),
    "div": (IMAGE, "a = Abs(x) b = Add(a, c) y = Div(x, b)", {"c": np.float32(0.5)}),
    "pow": (IMAGE, "y = Pow(x, c)", {"c": np.float32([5, 2, 3, 4, 1] * 2)}),
    **{node.lower(): unary(node) for node in ("Abs", "Neg", "Sin", "Exp", "Floor", "Relu", "Elu", "Gelu", "Tanh")},
    **{node.lower(): unary(node) for node in ("Sigmoid", "HardSwish", "Mish", "LeakyRelu", "Softmax")},
    **{node.lower(): positive(node) for node in ("Log", "Sqrt")},
    "rsqrt": (IMAGE, "a = Abs(x) b = Add(a, c) r = Sqrt(b) y = Reciprocal(r)", {"c": np.float32(0.5)}),
    "relu6": (IMAGE, "y = Clip(x, low, high)", {"low": np.float32(0), "high": np.float32(6)}),
    "relu1": (IMAGE, "y = Clip(x, low, high)", {"low": np.float32(-1), "high": np.float32(1)}),
    "swish": (IMAGE, "s = Sigmoid(x) y = Mul(x, s)", {}),
    **{node.lower(): reduction(node) for node in ("ReduceMean", "ReduceSum", "ReduceMin", "ReduceMax")},
    "reshape": (IMAGE, "r = Reshape(x, to) y = Softmax(r)", {"to": [8, 30]}),
    "transpose": unary("Transpose<perm = [0, 3, 1, 2]>"),
    "concat": (f"{IMAGE}, float[1, 4, 3, 10] z", "y = Concat<axis = 2>(x, z)", {}),
    "split": (IMAGE, "a, b = Split<axis = 2, num_outputs = 2>(x) y = Sub(a, b)", {}),
    "slice": (IMAGE, "y = Slice(x, first, stop, axes)", {"first": [1, 2], "stop": [3, 9], "axes": [1, 3]}),
    "strided": (IMAGE, "y = Slice(x, a, b, axes, by)", {"a": [1, 2], "b": [6, 9], "axes": [2, 3], "by": [2, 3]}),
    "pad": (IMAGE, "y = Pad(x, pads)", {"pads": [0, 0, 1, 2, 0, 1, 0, 3]}),
    **{name.lower(): unary(f"probe.{name}") for name in PROBES},
    "depth-to-space": ("float[1, 8, 3, 5] x", "y = DepthToSpace<blocksize = 2>(x)", {}),
    "space-to-depth": unary("SpaceToDepth<blocksize = 2>"),
    "gather": (IMAGE, "y = Gather<axis = 2>(x, rows)", {"rows": [4, 0, 3, 3]}),
    "network": (
        "float[1, 3, 20, 24] x",
        """a = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, w, b) s = Sigmoid(a) c = Mul(a, s)
           d = Conv<group = 8, pads = [1, 1, 1, 1]>(c, deep, b) e = Relu(d) f = Conv(e, point, b) g = Add(f, c)
           p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(g) m = GlobalAveragePool(p) r = Flatten(m)
           y = Gemm(r, dense)""",
        {"w": (8, 3, 3, 3), "b": (8,), "deep": (8, 1, 3, 3), "point": (8, 8, 1, 1), "dense": (8, 10)},
    ),
}
MODES = {
    "float": {"target": "timvx"},
    "int8": {"target": "timvx", "quantize": "int8", "io_type": "int8", "min_sqnr": None},
    "per-tensor": {"target": "timvx-per-tensor", "quantize": "int8", "min_sqnr": None},
}

HARNESS = """
#include <fstream>
#include <iterator>
#include <string>

static std::string Read(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

// Builds once and runs on two samples, as a program would.
template <class Build> void Check(Build build, const std::string& stem) {
  std::string constants = Read(stem + ".npu.bin");
  auto partition = build(tim::vx::Context::Create(), constants.data(), constants.size()).at(0);
  for (std::string sample : {"0", "1"}) {
    std::vector<std::string> given;
    for (auto& port : partition.inputs) given.push_back(Read(stem + "." + sample + "." + port.name));
    std::vector<const void*> sources;
    for (auto& data : given) sources.push_back(data.data());
    std::string result(partition.outputs.at(0).size, 0);
    partition.Run(sources, {&result[0]});
    std::ofstream(stem + "." + sample + ".y", std::ios::binary) << result;
  }
}
"""


def converted(name, mode, stem):
    """Writes the case's files and two samples. Gives the executor's results, and the commands."""
    inputs, nodes, weights = CASES[name]
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 20, "probe": 1]> g ({inputs}) => (y) {{ {nodes} }}'
    )
    random = np.random.default_rng(0)
    for key, value in weights.items():
        array = random.standard_normal(value, np.float32) / 3 if isinstance(value, tuple) else np.asarray(value)
        model.graph.initializer.append(from_array(array, key))
    shapes = {x.name: [dim.dim_value for dim in x.type.tensor_type.shape.dim] for x in model.graph.input}
    data = [{key: 2 * random.standard_normal(shape, np.float32) for key, shape in shapes.items()} for _ in range(8)]
    probes = [{"op": f"probe.{op}", "inputs": ["x"], "outputs": ["y"], "emit": emit} for op, emit in PROBES.items()]
    (pack := Path(stem).with_name("probes.yaml")).write_text(json.dumps({"extends": "builtin", "converters": probes}))
    options = {"rules": pack, "data": data, "fallback": False, "validate": "probe." not in nodes} | MODES[mode]
    conversion = convkit.convert(model, f"{stem}.tflite", **options)
    for number, sample in enumerate(data[:2]):
        for port in conversion.inputs:
            if port.scale:
                sample[port.name] = (
                    np.rint(sample[port.name] / port.scale + port.zero_point).clip(-128, 127).astype("i1")
                )
            sample[port.name].tofile(f"{stem}.{number}.{port.name}")
    (partition,) = json.loads(Path(f"{stem}.npu.json").read_bytes())["partitions"]
    results = [result["y"] for result in convkit.run_program(f"{stem}.npu.json", data[:2])]
    return np.stack(results), {command["op"] for command in partition["commands"]}


def built(stems, sdk, folder):
    lines = [
        f'#define CONVKIT_NAMESPACE m{i}\n#include "{stem}.timvx.cc"\n#undef CONVKIT_NAMESPACE'
        for i, stem in enumerate(stems)
    ]
    checks = [f'  if (first <= {i}) Check(m{i}::Build, "{stem}");' for i, stem in enumerate(stems)]
    (folder / "main.cc").write_text(
        "\n".join([*lines, HARNESS, "int main(int, char** argv) {\n  int first = std::stoi(argv[1]);", *checks, "}\n"])
    )
    install, driver = sdk / "build/install", sdk / "prebuilt-sdk/x86_64_linux/lib"
    flags = [f"-I{install}/include", f"-L{install}/lib", "-ltim-vx", f"-Wl,-rpath-link,{driver}"]
    subprocess.run(["g++", "-std=c++14", folder / "main.cc", "-o", folder / "check", *flags], check=True)
    return folder / "check"


def verdict(name, mode, got, want):
    error = np.abs(got.astype(float) - want)
    if name == "network" and mode != "float":
        signal = np.square(want - want.mean()).sum()
        sqnr = 10 * np.log10(signal / np.square(error).sum()) if error.any() else np.inf
        return sqnr >= LEAST_NETWORK_SQNR, f"{sqnr:.1f} dB"
    if want.dtype == np.int8:
        return error.max() <= MOST_STEPS, f"{error.max():.0f} steps at most, and {np.mean(error == 0):.1%} identical"
    share = error.max() / np.abs(want).max()
    return share <= MOST_FLOAT_ERROR, f"{share:.1e} of the largest value"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sdk", type=Path, help="the wheel, or its unpacked vsi_sdk folder")
    parser.add_argument("--chip", default="VIP8000NANOSI_PLUS_PID0X9F", help="VIPNANOQI_PID0X88 is the A311D")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="CASE.MODE", help="patterns like 'conv.*'")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, sdk = Path(scratch), arguments.sdk.resolve()
        if sdk.is_file():
            with (
                zipfile.ZipFile(sdk).open("acuitylib/vsi_sdk.tar.gz") as member,
                tarfile.open(fileobj=member, mode="r|gz") as tar,
            ):
                tar.extractall(folder, filter="data")
            sdk = folder / "vsi_sdk"
        cases = {
            folder / f"{name}.{mode}": (name, mode)
            for name in CASES
            for mode in MODES
            if (mode != "per-tensor" or name == "network")
            and any(fnmatch.fnmatch(f"{name}.{mode}", pattern) for pattern in arguments.only)
        }
        expected = {stem: converted(*case, stem) for stem, case in cases.items()}
        program, driver = built(cases, sdk, folder), sdk / "prebuilt-sdk/x86_64_linux"
        environment = os.environ | {
            "LD_LIBRARY_PATH": f"{sdk}/build/install/lib:{driver}/lib",
            "VIVANTE_SDK_DIR": str(driver),
            "DISABLE_IDE_DEBUG": "1",
            "VSIMULATOR_CONFIG": arguments.chip,
        }
        failures = 0
        for number, (stem, (want, commands)) in enumerate(expected.items()):
            # The simulator is slow to load, so one process goes on through the later cases until one stops it.
            if not Path(f"{stem}.1.y").exists():
                run = subprocess.run([program, str(number)], env=environment, cwd=folder, capture_output=True)
            is_right, text = False, f"exit status {run.returncode}: {(run.stdout + run.stderr)[-400:]}"
            if Path(f"{stem}.1.y").exists():
                got = np.stack([np.fromfile(f"{stem}.{number}.y", want.dtype) for number in range(2)])
                is_right, text = verdict(*cases[stem], got.reshape(want.shape), want)
            failures += not is_right
            print(f"{'ok  ' if is_right else 'FAIL'} {stem.name}: {text} ({', '.join(sorted(commands))})", flush=True)
    accepted = convkit.load_rules().targets["timvx"].accepts.values()
    kinds = {name for terms in accepted for name in terms.vendor_names}
    missed = kinds.difference(*(commands for _, commands in expected.values())) if arguments.only == ["*"] else ()
    print(
        f"{len(cases) - failures} of {len(cases)} agree" + f"; no case has {', '.join(sorted(missed))}" * bool(missed)
    )
    return int(bool(failures or missed))


if __name__ == "__main__":
    sys.exit(main())
