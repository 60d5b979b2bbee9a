"""The integer kernels against LiteRT: every quantized form that the op table declares, and the refusals."""

import io
import zlib
from functools import cache

import numpy as np
import pytest
from support.litert import run_litert

from convkit.backends.tflite.reader import read_tflite
from convkit.backends.tflite.writer import write_tflite
from convkit.builder.workspace import Workspace
from convkit.errors import ExecutionError
from convkit.execute import KERNELS, execute, run_op
from convkit.ir import INTEGER_LIMITS, NUMPY_TYPES, TYPE_NAMES, Graph, Op, Quantization, Tensor
from convkit.language import load_rules
from convkit.passes.legalize import Runtime

RULES = load_rules()
TABLE = {kind: spec for kind, spec in RULES.ops.items() if not spec.is_decomposable}  # the builtins
FORMS = {kind: spec.quantized for kind, spec in TABLE.items() if spec.quantized.has_kernel}
CLAMPS = ["NONE", "RELU", "RELU6", "RELU_N1_TO_1"]
ROUNDS = 8
IMAGE = (2, 7, 6, 8)
POSITIVE = {"SQRT", "RSQRT", "LOG"}


def grid(scale, zero_point=0, axis=0, bits=8):
    scale = np.array(scale, np.float32).ravel()
    return Quantization(scale, np.full(scale.shape, zero_point), axis, bits)


def coded(codes, quantization):
    tensor = Tensor.of(codes)
    tensor.quantization = quantization
    return tensor


def plain(values, dtype=np.int32):
    return Tensor.of(np.array(values, dtype))


def real(tensor):
    if tensor is None or tensor.quantization is None:
        return tensor and tensor.data
    return run_op(Op("DEQUANTIZE", [tensor], [Tensor("f32", tensor.shape)], {}), [tensor.data])[0]


class Draw:
    """Random operands and options for one op with activations of one type; f32 stands for the hybrid form."""

    def __init__(self, kind, dtype, turn):
        self.kind, self.dtype, self.turn, self.form = kind, dtype, turn, FORMS[kind]
        self.random = np.random.default_rng(zlib.crc32(repr((kind, dtype, turn)).encode()))

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def spanning(self, low, high, dtype):
        low, high = min(low, 0), max(high, 1e-3)
        if dtype == "i16":
            return grid(max(-low, high) / 32767)
        return grid((high - low) / 255, round(INTEGER_LIMITS[dtype][0] - low * 255 / (high - low)))

    def x(self, *shape, dtype=None, like=None):
        dtype = dtype or self.dtype
        if dtype == "f32":
            return plain(self.random.normal(0.5, 2, shape), np.float32)
        reach = 2 ** self.random.uniform(-1, 3)
        lowest = 0 if self.kind in POSITIVE else -reach * self.random.uniform(0.3, 1)
        quantization = like.quantization if like else self.spanning(lowest, reach, dtype)
        low, high = INTEGER_LIMITS[dtype]
        low = quantization.zero_point[0] if self.kind in POSITIVE else low
        return coded(self.random.integers(low, high + 1, shape).astype(NUMPY_TYPES[dtype]), quantization)

    def weights(self, shape, axis, per_channel=False):
        widths = [8, 4] if self.dtype in self.form.int4 else [8]
        widths = next(iter(self.form.hybrid.values())) if self.dtype == "f32" else widths
        bits = widths[self.turn // 2 % len(widths)]
        most = 2 ** (bits - 1) - 1
        scale = self.random.uniform(0.1, 0.5, shape[axis] if per_channel or self.turn % 2 else 1) / most
        return coded(self.random.integers(-most, most + 1, shape, np.int8), grid(scale, 0, axis, bits))

    def layer(self, x, shape, axis=0, per_channel=False, optional=False):
        weights = self.weights(shape, axis, per_channel and self.dtype == "f32")
        values = self.random.normal(0, 1, shape[axis])
        if optional and self.turn % 3 == 2:
            return weights, None
        if self.dtype == "f32":
            return weights, plain(values, np.float32)
        dtype = self.pick(self.form.bias[self.dtype], *self.form.other_bias.get(self.dtype, []))
        scale = x.quantization.scale * weights.quantization.scale
        return weights, coded((values / scale).astype(NUMPY_TYPES[dtype]), grid(scale))

    def operands(self):
        kind, pick, x = self.kind, self.pick, self.x(*IMAGE)
        spec = TABLE[kind]
        fused = {"activation": pick(*CLAMPS)} if "activation" in spec.options else {}
        window = fused | {"padding": pick("SAME", "VALID"), "stride": pick([1, 1], [2, 1])}
        like = x if self.form.shares_scale else None
        pads = plain([[0, 0], [1, 2], [2, 0], [0, 1]])
        match kind:
            case "QUANTIZE":
                to = {"i8": ["i8", "u8", "i16"], "u8": ["i8", "u8"], "i16": ["i8", "i16"]}[self.dtype]
                if self.turn % 2:
                    return [self.x(*IMAGE, dtype="f32")], {"to": self.dtype}
                return [x], {"to": to[self.turn // 2 % len(to)]}
            case "DEQUANTIZE":
                if self.turn > 5 and self.dtype != "i16":
                    x.quantization = Quantization(np.linspace(0.1, 1, 6), np.arange(6) * 20, 2)
                    return [x], {}
                return [self.weights((5, 3, 7), 1) if self.dtype == "i8" and self.turn > 1 else x], {}
            case "CONV_2D":
                depth = pick(8, 4)
                return [x, *self.layer(x, (6, 3, 2, depth), 0, depth < 8)], window | {"dilation": [1, pick(1, 2)]}
            case "DEPTHWISE_CONV_2D":
                times = pick(1, 2)
                return [x, *self.layer(x, (1, 3, 3, 8 * times), 3, True)], window | {"depth_multiplier": times}
            case "TRANSPOSE_CONV":
                weights, bias = self.layer(x, (5, 3, 3, 8), optional=True)
                return [plain([2, 14, 12, 5]), weights, x, bias], fused | {"padding": "SAME", "stride": [2, 2]}
            case "FULLY_CONNECTED":
                x = self.x(3, 9, pick(16, 150))
                return [x, *self.layer(x, (20, x.shape[-1]), optional=True)], fused | {"keep_num_dims": pick(0, 1) > 0}
            case "BATCH_MATMUL":
                options = {"adj_x": pick(False, True), "adj_y": pick(False, True)}
                if self.dtype == "f32":
                    return [self.x(3, 12, 12), self.weights((12, 12), int(not options["adj_y"]))], options
                y = self.x(3, 12, 12, dtype=pick(self.dtype, "i8"))
                y.quantization.zero_point[0] *= self.dtype == "i8"
                return [self.x(2, 3, 12, 12), y], options
            case "EMBEDDING_LOOKUP":
                return [plain([4, 0, 8, 4]), self.weights((9, 6), 0)], {}
            case "PRELU":
                return [x, self.x(8, dtype="i8")], {}
            case _ if "broadcasts" in spec.traits:
                return [x, self.x(*pick(IMAGE, (8,), (2, 1, 6, 1), ()), like=like)], fused
            case _ if "unary" in spec.traits:
                choices = {"LEAKY_RELU": {"alpha": pick(0.1, 0.01, 1.5)}, "GELU": {"approximate": self.turn % 2 > 0}}
                return [self.x(20000)], choices.get(kind, {})
            case _ if "along_last_axis" in spec.traits:
                return [self.x(60, pick(2, 10, 300))], {"beta": pick(1.0, 0.7)} if kind == "SOFTMAX" else {}
            case _ if "reduces" in spec.traits:
                return [x, plain(pick([1, 2], [3], [0, -1], [0, 1, 2, 3]))], {"keep_dims": pick(False, True)}
            case _ if "pools" in spec.traits:
                return [x], window | {"window": pick([2, 2], [3, 4])}
            case _ if "resizes" in spec.traits:
                mode = pick({}, {"align_corners": True}, {"half_pixel_centers": True})
                return [x, plain(pick([14, 12], [5, 17], [1, 4]))], mode
        return {
            "SELECT_V2": ([plain(self.random.integers(2, size=8), bool), x, self.x(6, 8, like=x)], {}),
            "ARG_MAX": ([x, plain(3)], {}),
            "ARG_MIN": ([x, plain(1)], {}),
            "TOPK_V2": ([x, plain(3)], {}),
            "RESHAPE": ([x, plain([14, 48])], {}),
            "EXPAND_DIMS": ([x, plain(1)], {}),
            "SQUEEZE": ([self.x(3, 1, 4)], {"squeeze_dims": [1]}),
            "TRANSPOSE": ([x, plain([0, 3, 1, 2])], {}),
            "CONCATENATION": ([x, self.x(*IMAGE, like=x)], {"axis": 2}),
            "SPLIT": ([plain(3), x], {"num_splits": 2}),
            "SLICE": ([x, plain([0, 1, 2, 3]), plain([1, 4, 3, 2])], {}),
            "STRIDED_SLICE": ([x, plain([0, 1, 2, 3]), plain(IMAGE), plain([1, 2, 1, 2])], {}),
            "PAD": ([x, pads], {}),
            "PADV2": ([x, pads, self.x(like=x)], {}),
            "MIRROR_PAD": ([x, pads], {}),
            "TILE": ([x, plain([1, 2, 1, 2])], {}),
            "BROADCAST_TO": ([x, plain([2, *IMAGE])], {}),
            "REVERSE_V2": ([x, plain([1])], {}),
            "DEPTH_TO_SPACE": ([x], {"block_size": 2}),
            "SPACE_TO_DEPTH": ([self.x(1, 4, 6, 3)], {"block_size": 2}),
            "GATHER": ([x, plain([5, 0, 2])], {"axis": 1}),
            "GATHER_ND": ([x, plain([[1, 6], [0, 2]])], {}),
            "SHAPE": ([x], {}),
        }[kind]

    def result(self, values, first, dtype):
        """A tensor on a grid that about spans what the float op gives."""
        if values.dtype != np.float32 or dtype == "f32":
            return Tensor(TYPE_NAMES[values.dtype], values.shape)
        form, stretch = self.form, self.random.uniform(0.7, 1.3)
        if form.shares_scale or form.fixed_scale:
            quantization = first.quantization if form.shares_scale else grid(*form.fixed_scale[dtype])
        else:
            finite = values[np.isfinite(values)]
            quantization = self.spanning(stretch * float(finite.min()), stretch * max(float(finite.max()), 0.5), dtype)
        return Tensor(dtype, values.shape, quantization=quantization)

    def op(self):
        inputs, options = self.operands()
        arrays = [real(tensor) for tensor in inputs]
        stand_ins = {"QUANTIZE": lambda x, to: x, "EMBEDDING_LOOKUP": lambda indices, table: table[indices]}
        with np.errstate(all="ignore"):
            values = (KERNELS | stand_ins)[self.kind](*arrays, **options)
        dtype = "f32" if self.kind == "DEQUANTIZE" else options.get("to", self.dtype)
        first = TABLE[self.kind].data_inputs(inputs)[0]
        outputs = [self.result(np.asarray(x), first, dtype) for x in (values if isinstance(values, list) else [values])]
        return Op(self.kind, inputs, outputs, TABLE[self.kind].options | options)


def graph_of(op):
    """The first activation becomes the input. The other operands stay constants, as XNNPACK wants them."""
    names = TABLE[op.kind].operand_names(len(op.inputs))
    fed = op.inputs[names.index("x") if "x" in names else 0]
    if fed.quantization and (fed.quantization.bits == 4 or fed.quantization.scale.size > 1):
        # XNNPACK fails if the weights that it unpacks are an output of the graph.
        ones, product = (Tensor("f32", fed.shape) for _ in range(2))
        use = Op("MUL", [ones, op.outputs[0]], [product], TABLE["MUL"].options)
        return Graph([ones], [product], [op, use]), [np.ones(fed.shape, np.float32)]
    data, fed.content = fed.data, None
    return Graph([fed], op.outputs, [op]), [data]


@cache
def version_of():
    return Runtime(Workspace(RULES)).version


def written(graph):
    file = io.BytesIO()
    write_tflite(graph, file, TABLE, version_of())
    return file.getvalue()


def steps_apart(results, expected):
    assert [(x.dtype, x.shape) for x in results] == [(x.dtype, x.shape) for x in expected]
    return max(np.abs(a.astype(np.float64) - b).max() for a, b in zip(results, expected, strict=True))


@pytest.mark.parametrize(("kind", "dtype"), [(kind, dtype) for kind in FORMS for dtype in FORMS[kind].types])
def test_kernel_gives_the_bits_of_the_reference_kernel(kind, dtype):
    for turn in range(ROUNDS):
        graph, inputs = graph_of(op := Draw(kind, dtype, turn).op())
        results, content = execute(graph, inputs, TABLE), written(graph)
        context = f"turn {turn}: {op} {op.options}"
        assert steps_apart(results, run_litert(content, inputs, "reference")) == 0, context
        for kernels in ("optimized", "xnnpack"):
            assert steps_apart(results, run_litert(content, inputs, kernels)) <= 2, f"{kernels}, {context}"


@pytest.mark.parametrize("dtype", ["i8", "i16"])
def test_sums_stay_exact_beyond_the_digits_of_float32(dtype):
    random, depth = np.random.default_rng(0), 6000
    x = coded(random.integers(100, 128, (4, depth)).astype(NUMPY_TYPES[dtype]), grid(1))
    weights = coded(random.integers(100, 128, (1, depth), np.int8), grid(1))
    x.content[1:] = x.content[0]
    x.content[:, 0] = range(4)
    weights.content[0, 0] = 1
    offset = -(x.data[:1].astype(np.int64) @ weights.data[0])
    bias = coded(offset.astype(NUMPY_TYPES[FORMS["FULLY_CONNECTED"].bias[dtype]]), grid(1))
    op = Op("FULLY_CONNECTED", [x, weights, bias], [Tensor(dtype, (4, 1), quantization=grid(1))], {})
    assert execute(*graph_of(op), TABLE)[0].ravel().tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("kind", [kind for kind in FORMS if FORMS[kind].hybrid])
def test_hybrid_kernel_agrees_within_float_rounding(kind):
    for turn in range(ROUNDS):
        graph, inputs = graph_of(op := Draw(kind, "f32", turn).op())
        results, content = execute(graph, inputs, TABLE), written(graph)
        peak, context = max(np.abs(results[0]).max(), 6), f"turn {turn}: {op} {op.options}"  # a clamp hides it
        assert steps_apart(results, run_litert(content, inputs, "reference")) <= 1e-5 * peak, context
        # XNNPACK rounds the operand to a grid of its own.
        assert steps_apart(results, run_litert(content, inputs, "xnnpack")) <= 0.02 * peak, context


@pytest.mark.parametrize(
    ("kind", "dtype"), [("FULLY_CONNECTED", "f32"), ("CONV_2D", "i16"), ("ADD", "i16"), ("DEQUANTIZE", "i8")]
)
def test_quantized_ops_come_back_from_the_file(kind, dtype, tmp_path):
    for turn in range(4):
        graph, inputs = graph_of(Draw(kind, dtype, turn).op())
        (path := tmp_path / f"{turn}.tflite").write_bytes(written(graph))
        assert steps_apart(execute(read_tflite(path, TABLE), inputs, TABLE), execute(graph, inputs, TABLE)) == 0


def regrid(position, **changes):
    def change(op):
        tensor = [*op.inputs, *op.outputs][position]
        tensor.quantization = tensor.quantization._replace(**{k: np.array(v) for k, v in changes.items()})

    return change


def retype(position, dtype):
    def change(op):
        op.inputs[position] = coded(op.inputs[position].data.astype(dtype), op.inputs[position].quantization)

    return change


def refill(codes):
    def change(op):
        op.inputs[0] = coded(codes, op.inputs[0].quantization)
        op.outputs[0].shape = codes.shape

    return change


@pytest.mark.parametrize(
    ("kind", "dtype", "change", "complaint"),
    [
        ("RESHAPE", "i8", regrid(-1, scale=[3.0]), "one scale and zero point"),
        ("CONCATENATION", "i16", regrid(1, scale=[3.0]), "one scale and zero point"),
        ("LOGISTIC", "i8", regrid(-1, zero_point=[0]), "the zero point -128"),
        ("ADD", "i8", regrid(-1, scale=[1e-9]), "less than 64 times"),
        ("MUL", "i8", regrid(-1, scale=[1e-7]), "wraps a product"),
        ("SUB", "i16", regrid(-1, scale=[1e-10]), "less than 16384 times"),
        ("MUL", "i16", regrid(0, zero_point=[1]), "zero point of 0"),
        ("MUL", "i8", regrid(0, scale=[0.0]), "positive scales"),
        ("MUL", "i8", retype(1, np.int16), "cannot mix"),
        ("BATCH_MATMUL", "i8", regrid(1, scale=[1.0, 2, 3], zero_point=[0] * 3), "only one scale"),
        ("CONV_2D", "i8", regrid(1, zero_point=[1]), "zero point of 0 for filter"),
        ("CONV_2D", "i8", regrid(1, scale=[1.0] * 3, zero_point=[0] * 3, axis=1), "along axis 0"),
        ("FULLY_CONNECTED", "i8", regrid(2, scale=[1.0]), "scale of its bias"),
        ("DEPTHWISE_CONV_2D", "i16", retype(2, np.int32), "bias of i64"),
        ("DEPTHWISE_CONV_2D", "i16", regrid(1, bits=4), "4 bits"),
        ("DEPTHWISE_CONV_2D", "f32", regrid(1, scale=[1.0], zero_point=[0]), "each channel"),
        ("BATCH_MATMUL", "f32", lambda op: setattr(op.outputs[0], "shape", (1, 3, 12, 12)), "at most 3 axes"),
        ("PRELU", "i16", retype(1, np.int16), "y as i8"),
        ("HARD_SWISH", "i16", lambda op: None, "no kernel for quantized i16"),
        ("RELU", "i8", lambda op: setattr(op, "kind", "NEG"), "no quantized kernel"),
        ("SOFTMAX", "i8", refill(np.zeros((1, 512), np.int8)), "sum to 512"),
        ("SQRT", "i16", refill(np.array([-1], np.int16)), "negative"),
    ],
)
def test_refuses_what_litert_fails_on_or_gets_wrong(kind, dtype, change, complaint):
    change(op := Draw(kind, dtype, 0).op())
    with pytest.raises(ExecutionError, match=complaint):
        execute(*graph_of(op), TABLE)
