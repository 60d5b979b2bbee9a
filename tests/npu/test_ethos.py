"""The ethos targets, with Vela as the judge."""

import re
from random import Random

import numpy as np
import pytest
from onnx.helper import tensor_dtype_to_np_dtype
from support.models import model, noise, saved
from support.random_graphs import random_case

from convkit import ConvkitError, UnsupportedError, UsageError, convert, load_rules
from convkit.backends.vela import count_cpu_ops
from convkit.cli import main

vela = pytest.importorskip("ethosu.vela.vela")
RULES = load_rules()
NETWORK = """(float[1, 3, 16, 16] x) => (y) {
    a = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, w) b = HardSwish(a) c = GlobalAveragePool(b)
    d = HardSigmoid(c) e = Mul(b, d) f = Resize(e, , up) g = DepthToSpace<blocksize = 2>(f) y = Sigmoid(g) }"""


def network():
    return model(NETWORK, w=(8, 3, 3, 3), up=np.float32([1, 1, 3, 3]))


def quantized(proto, output=None, **options):
    shapes = {x.name: [dim.dim_value for dim in x.type.tensor_type.shape.dim] for x in proto.graph.input}
    types = {x.name: tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type) for x in proto.graph.input}
    data = {name: (3 * noise(*shape, seed=i)).astype(types[name]) for i, (name, shape) in enumerate(shapes.items())}
    return convert(proto, output, data=data, min_sqnr=None, **options)


def in_vela(conversion, target, capfd):
    options = RULES.targets[target].vela.split()
    vela.main([str(conversion.path), *options, "--verbose-cycle-estimate", "--output-dir", str(conversion.path.parent)])
    return capfd.readouterr().out


def vela_cpu_ops(conversion, target, capfd):
    return int(re.search(r"CPU operators = (\d+)", in_vela(conversion, target, capfd))[1])


def sweep():
    """Single ops on both sides of each limit, with seeded sizes where the limit leaves them free."""
    random = np.random.default_rng(0)

    def case(shape, node, dtype="float", **weights):
        return pytest.param(f"({dtype}{shape} x) => (y) {{ y = {node} }}", weights, id=f"{dtype}{shape} {node}")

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
        yield case([1, c, 13, 13], f"MaxPool<{same}, kernel_shape = [{1 + 2 * beyond}, 1]>(x)")  # pads or does not
        yield case([1, c, 3, 13], f'MaxPool<auto_pad = "SAME_UPPER", strides = [4, {s}], kernel_shape = [3, 3]>(x)')
        yield case([1, 65536 + beyond], "MatMul(x, w)", w=np.ones((65536 + beyond, 2), np.float32))
        yield case([1, 65536 + beyond], 'Einsum<equation = "ab,cb->ac">(x, x)')
        yield case([2, 65536 + beyond], "Transpose(x)")
        yield case([2, 256, 3, 256 + beyond], "Transpose<perm = [2, 1, 0, 3]>(x)")
        yield case([2, 3, 16384 + beyond], "Transpose<perm = [1, 0, 2]>(x)", "int32")
        yield case([2, 3, n], f"Transpose<perm = {[[0, 2, 1], [2, 1, 0]][beyond]}>(x)", "int32")
        yield case([n, c], f"{['Neg', 'Abs'][beyond]}(x)", "int32")
        yield case([n, 2, c], "Flatten(x)", ["int32", "int64"][beyond])
        yield case([n, c], "ReduceMax<keepdims = 0>(x, axes)", axes=[0, 1][: 1 + beyond])
        yield case([1 + beyond, c, 3, n], "ArgMax<axis = 3>(x)")
        yield case([1 + beyond, c, 3, n], 'Resize<mode = "linear">(x, , up)', up=np.float32([1, 1, 2, 2]))
        yield case([1, 2, 1, 1 + beyond], "Resize(x, , up)", up=np.float32([1, 1, 1, 1024 + beyond]))
        yield case([2, 1024 + beyond], "Slice(x, a, b, axes, a)", a=[-1], b=[-9999], axes=[1])
        yield case([1, [4093, 4099][beyond], n], "ReduceMean(x, axes)", axes=[1])  # primes cannot be split


@pytest.mark.parametrize("target", ["ethos-u55", "ethos-u85"])
@pytest.mark.parametrize(("text", "weights"), list(sweep()))
def test_the_predicted_placement_is_velas(text, weights, target, tmp_path, capfd):
    conversion = quantized(model(text, **weights), tmp_path / "m.tflite", target=target, validate=False)
    assert len(conversion.placement.cpu_ops) == vela_cpu_ops(conversion, target, capfd), conversion.placement.cpu_ops


@pytest.mark.parametrize("seed", range(12))
def test_a_random_graph_is_placed_as_vela_places_it(seed, tmp_path, capfd):
    case, target = random_case(Random(seed)), ["ethos-u55", "ethos-u65"][seed % 2]
    shapes = {name: list(x.shape) for name, x in case.feeds[0].items()}
    conversion = convert(case.model, tmp_path / "m.tflite", rules=RULES, target=target, data=case.feeds[0],
                         shapes=shapes, min_sqnr=None)  # fmt: skip
    in_vela(conversion, target, capfd)
    assert len(conversion.placement.cpu_ops) == count_cpu_ops(tmp_path / "m_vela.tflite")


def test_a_hard_swish_in_a_branch_is_left_to_the_cpu(tmp_path):
    text = """(float[2, 3] x) => (y) { top = ReduceMax<keepdims = 0>(x) c = Greater(top, zero)
        y = If(c) <then_branch = a() => (p) { p = HardSwish(x) }, else_branch = b() => (q) { q = Abs(x) }> }"""
    proto = model(text, zero=np.float32(0))
    placement = quantized(proto, tmp_path / "m.tflite", target="ethos-u55", compile=True).placement
    assert placement.vela.cpu_ops == len(placement.cpu_ops) > 0


def test_the_u85_compares_and_selects_integers(tmp_path, capfd):
    text = """(int32[4, 5] a, int32[4, 5] b, float[4, 5] x) => (y) {
        less = Less(a, b) same = Equal(a, b) either = Or(less, same) z = Tanh(x) y = Where(either, x, z) }"""
    conversion = quantized(model(text), tmp_path / "m.tflite", target="ethos-u85", fallback=False)
    assert vela_cpu_ops(conversion, "ethos-u85", capfd) == 0


@pytest.mark.parametrize(
    ("target", "dtype", "node", "reason"),
    [("ethos-u55", "int32", "Less", "a bool input or output"), ("ethos-u85", "int64", "Mul", "64-bit arithmetic")],
)
def test_what_vela_aborts_on_is_refused(target, dtype, node, reason):
    with pytest.raises(UnsupportedError, match=f"Vela aborts on {reason}"):
        quantized(model(f"({dtype}[4] a, {dtype}[4] b) => (y) {{ y = {node}(a, b) }}"), target=target)


@pytest.mark.parametrize("mode", ["int8", "int16x8"])
@pytest.mark.parametrize(
    ("nodes", "weights"),
    [
        ("y = PRelu(x, a)", {"a": (8, 1, 1)}),
        ("y = Gelu(x)", {}),
        ("y = LogSoftmax(x)", {}),
        ("y = LpNormalization(x)", {}),
        ("y = CumSum(x, axis)", {"axis": np.int64(2)}),
        ("y = InstanceNormalization(x, a, b)", {"a": np.linspace(1, 2, 8, dtype="f"), "b": (8,)}),
        ('y = Resize<mode = "linear">(x, , , size)', {"size": [2, 8, 96, 31]}),
        ("y = ConvTranspose<strides = [3, 4]>(x, w)", {"w": (8, 4, 5, 4)}),
        ("a = Conv<group = 8, pads = [1, 1, 1, 1]>(x, w) y = Concat<axis = 1>(a, x)", {"w": (16, 1, 3, 3)}),
    ],
)
def test_what_vela_lacks_or_aborts_on_is_rebuilt(nodes, weights, mode, tmp_path, capfd):
    proto = model(f"(float[2, 8, 12, 12] x) => (y) {{ {nodes} }}", **weights)
    conversion = quantized(proto, tmp_path / "m.tflite", target="ethos-u55", quantize=mode)
    assert vela_cpu_ops(conversion, "ethos-u55", capfd) == 0
    assert min(conversion.sqnr.values()) > 20


@pytest.mark.parametrize(
    ("rule", "nodes", "weights"),
    [
        ("ethos-pixels-as-channels", "y = Conv<strides = [4, 4]>(x, w)", {"w": (16, 16, 4, 4)}),
        ("ethos-taps-as-channels", "y = Conv<dilations = [11, 11]>(x, w)", {"w": (32, 16, 3, 3)}),
        ("ethos-affine-as-layer", "y = BatchNormalization(x, a, a, a, v)", {"a": (16,), "v": np.ones(16, "f")}),
        ("ethos-sums-of-rows", "y = ReduceMean(x, axes)", {"axes": [1]}),
        ("ethos-sums-of-columns", "y = GlobalAveragePool(x)", {}),
        ("ethos-window-by-axes", "y = MaxPool<kernel_shape = [7, 7]>(x)", {}),
        ("ethos-short-softmax", "y = Softmax<axis = 1>(x)", {}),
    ],
)
def test_a_rewrite_saves_cycles_and_keeps_the_accuracy(rule, nodes, weights, tmp_path, capfd):
    pack = tmp_path / "pack"
    pack.mkdir()
    (pack / "rules.yaml").write_text(f"extends: builtin\ntargets: {{ethos-u55: {{skips: [{rule}]}}}}")
    proto = model(f"(float[1, 16, 32, 32] x) => (y) {{ {nodes} }}", **weights)

    def measured(rules):
        conversion = quantized(proto, tmp_path / "m.tflite", rules=rules, target="ethos-u55", io_layout="nhwc")
        cycles = re.search(r"Total cycles +(\d+)", in_vela(conversion, "ethos-u55", capfd))[1]
        return int(cycles), min(conversion.sqnr.values())

    (cycles, sqnr), (plain_cycles, plain_sqnr) = measured(RULES), measured([pack])
    assert cycles < 0.7 * plain_cycles
    assert sqnr > plain_sqnr - 1.5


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
