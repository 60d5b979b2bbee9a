"""The ethos targets, with Vela as the judge."""

import re

import numpy as np
import pytest
from models import model, noise, saved

from convkit import ConvkitError, UsageError, convert, load_rules
from convkit.cli import main

vela = pytest.importorskip("ethosu.vela.vela")
NETWORK = """(float[1, 3, 16, 16] x) => (y) {
    a = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, w) b = HardSwish(a) c = GlobalAveragePool(b)
    d = HardSigmoid(c) e = Mul(b, d) f = Resize(e, , up) g = DepthToSpace<blocksize = 2>(f) y = Sigmoid(g) }"""


def network():
    return model(NETWORK, w=(8, 3, 3, 3), up=np.float32([1, 1, 3, 3]))


def quantized(proto, output=None, **options):
    shapes = {x.name: [dim.dim_value for dim in x.type.tensor_type.shape.dim] for x in proto.graph.input}
    data = {name: noise(*shape, seed=i) for i, (name, shape) in enumerate(shapes.items())}
    return convert(proto, output, data=data, min_sqnr=None, **options)


def vela_cpu_ops(conversion, target, capfd):
    options = load_rules().targets[target]["vela"].split()
    vela.main([str(conversion.path), *options, "--output-dir", str(conversion.path.parent)])
    return int(re.search(r"CPU operators = (\d+)", capfd.readouterr().out)[1])


def sweep():
    """Single ops on both sides of each limit, with seeded sizes where the limit leaves them free."""
    random = np.random.default_rng(0)

    def case(shape, node, **weights):
        return pytest.param(f"(float{shape} x) => (y) {{ y = {node} }}", weights, id=f"{shape} {node}")

    for beyond in (0, 1):
        c, s, n = int(random.integers(5, 9)), 3 + beyond, int(random.integers(2, 5))
        image, strided = [1, c, 13, 13], f"strides = [{s}, {s}]"
        same = f'{strided}, auto_pad = "SAME_UPPER"'
        yield case(image, f"Conv<{same}>(x, w)", w=(n, c, 3, 3))
        yield case(image, f"Conv<{strided}, dilations = [2, 2]>(x, w)", w=(n, c, 3, 3))
        yield case(image, f"Conv<{strided}, group = {c}>(x, w)", w=(c, 1, 3, 3))
        yield case(image, f"MaxPool<{same}, kernel_shape = [3, 3]>(x)")
        yield case(image, f'AveragePool<auto_pad = "SAME_UPPER", kernel_shape = [{8 + beyond}, 3]>(x)')
        yield case([1, c, 260, 2], f"MaxPool<kernel_shape = [{256 + beyond}, 1]>(x)")
        yield case([1, c, 3, 3], f"ConvTranspose<strides = [{s - 1}, {s - 1}]>(x, w)", w=(c, n, 3, 3))
        yield case([n, 127 + beyond], "ArgMax<axis = 1, keepdims = 0>(x)")
        yield case([1, 4096 + beyond, n], "ReduceMean(x, axes)", axes=[1])
        yield case([1 + beyond, c, 3, n], "ReduceMean(x, axes)", axes=[1, 3])
        yield case([1, c, 3, 3], 'Resize<mode = "linear">(x, , up)', up=np.float32([1, 1, *[2 + 2 * beyond] * 2]))
        yield case([1, c, 3, 3], 'Resize<mode = "linear", coordinate_transformation_mode = "asymmetric">(x, , up)',
                   up=np.float32([1, 1, *[4 + beyond] * 2]))  # fmt: skip
        yield case(image, "Slice(x, a, b, axes, steps)", a=[0], b=[13], axes=[2 + beyond], steps=[n])
        yield case([6, n], "Gather(x, picks)", picks=[2, 3 + beyond])
        yield case([65536 + beyond, 2], "Softmax(x)")
        yield case([n, c], f"{['Tanh', 'Sin'][beyond]}(x)")


@pytest.mark.parametrize("target", ["ethos-u55", "ethos-u85"])
@pytest.mark.parametrize(("text", "weights"), list(sweep()))
def test_the_predicted_placement_is_velas(text, weights, target, tmp_path, capfd):
    conversion = quantized(model(text, **weights), tmp_path / "m.tflite", target=target, validate=False)
    assert len(conversion.placement.cpu_ops) == vela_cpu_ops(conversion, target, capfd), conversion.placement.cpu_ops


@pytest.mark.parametrize("mode", ["int8", "int16x8"])
@pytest.mark.parametrize("target", ["ethos-u55", "ethos-u65", "ethos-u85"])
def test_a_network_runs_whole(target, mode, tmp_path, capfd):
    conversion = quantized(network(), tmp_path / "m.tflite", target=target, quantize=mode, fallback=False)
    assert vela_cpu_ops(conversion, target, capfd) == 0
    assert min(conversion.sqnr.values()) > 20


@pytest.mark.parametrize("padding", ['auto_pad = "SAME_UPPER"', "pads = [3, 3, 3, 3]", "pads = [0, 0, 0, 0]"])
@pytest.mark.parametrize("depth", [1, 3])
def test_a_stem_with_a_long_stride_runs_whole(padding, depth, tmp_path, capfd):
    text = f"(float[1, {depth}, 32, 32] x) => (y) {{ y = Conv<strides = [4, 4], {padding}>(x, w) }}"
    conversion = quantized(model(text, w=(8, depth, 7, 7)), tmp_path / "m.tflite", target="ethos-u55")
    assert vela_cpu_ops(conversion, "ethos-u55", capfd) == 0


def test_compile_leaves_the_command_stream_and_its_costs(tmp_path, capsys):
    np.savez(tmp_path / "x.npz", x=noise(1, 3, 16, 16))
    flags = ["--target", "ethos-u55", "--compile", "--vela", "--accelerator-config ethos-u55-64"]
    assert main(["run", str(saved(network(), tmp_path)), "--data", str(tmp_path / "x.npz"), *flags]) == 0
    assert re.search(r"[\d,]+ cycles and \d+ KiB of SRAM on Ethos_U55_64, with 0 ops", capsys.readouterr().out)
    assert b"COP1" in (tmp_path / "model_vela.tflite").read_bytes()
    assert b"COP1" not in (tmp_path / "model.tflite").read_bytes()


def test_nothing_is_written_if_vela_fails(tmp_path):
    with pytest.raises(ConvkitError, match="Vela gave no compiled"):
        quantized(network(), tmp_path / "m.tflite", target="ethos-u55", vela="--accelerator-config none")
    assert not list(tmp_path.iterdir())


def test_compile_is_only_for_ethos():
    with pytest.raises(UsageError, match="ethos targets"):
        convert(network(), compile=True)
