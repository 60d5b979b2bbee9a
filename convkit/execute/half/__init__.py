"""Runs a graph as LiteRT's GPU accelerator does in float16. What it knows was measured on the WebGPU backend.

Every tensor is rounded. So are the products in a layer, and their running sum after each term, which is where most of
the error comes from. Doing that term by term would take hundreds of times as long, so it is modelled: see sums.py.
"""

import math
from collections.abc import Collection, Mapping
from functools import cache, partial

import numpy as np

from ...ir import Array, Graph, Op, Tensor
from ...language.specs.ops import OpTable
from ..elementwise import gelu
from ..registry import KERNELS, ArrayKernel, Kernel
from ..run import Executor, Watch, has_integer_kernel
from ..threads import for_each
from .layers import layer
from .rounding import pieces, rounded

_LAYERS = {"CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL"}
# These work in float32. Vulkan lets a driver cut the result off rather than round it, and Mesa does.
_TRUNCATING = {"SUM", "MEAN", "AVERAGE_POOL_2D", "SOFTMAX", "TANH"}
_BITS = {"RESIZE_BILINEAR": 8}  # as many as its several steps leave
# These give only values that they were given, so rounding again would just cost time.
_EXACT = {"RESHAPE", "TRANSPOSE", "SLICE", "STRIDED_SLICE", "SPLIT", "CONCATENATION", "PAD", "RELU", "MAX_POOL_2D"}


def execute_in_half(
    graph: Graph,
    inputs: list[Array],
    table: OpTable | None,
    watch: Watch | None = None,
    on_cpu: Collection[Op] = frozenset(),
) -> list[Array]:
    """`execute`, with all ops but `on_cpu` in float16. Arrays stay float32, and `watch` sees them rounded.

    The errors of sums are as large as the accelerator's, and the same on each run, but they are not the same errors.
    """
    return _HalfExecutor(table, watch, graph, on_cpu).start(graph, inputs)


class _HalfExecutor(Executor):
    def __init__(self, table: OpTable | None, watch: Watch | None, graph: Graph, on_cpu: Collection[Op]) -> None:
        super().__init__(table, watch, once=graph)
        # A loop or a branch only hands its operands on, to ops that are placed by themselves.
        self.on_gpu = {op for op in graph.all_ops() if not op.subgraphs}.difference(on_cpu)
        self.in_float32: set[Op] = set()
        for part in graph.walk():
            uses = part.count_uses()
            for last in self.on_gpu.intersection(part.ops):
                if self.on_gpu.issuperset(steps := _layer_norm_before(last, uses)):
                    self.in_float32.update(steps)

    def kernel(self, op: Op) -> Kernel:
        plain = super().kernel(op)
        if op not in self.on_gpu:
            return plain
        if op in self.in_float32:
            return lambda x, *others: plain(x if op.first_input.producer in self.on_gpu else rounded(x), *others)
        # The accelerator computes on real values, also where the CPU has an integer or a hybrid kernel.
        dequantizes = has_integer_kernel(op) and op.kind in KERNELS and op.kind != "DEQUANTIZE"
        compute = _in_half(op, partial(KERNELS[op.kind], **op.options) if dequantizes else plain)

        def operand(tensor: Tensor | None, array: Array | None) -> Array | None:
            if tensor is None or array is None:
                return None
            if dequantizes and tensor.quantization:
                return rounded(tensor.dequantize(array))
            return array if tensor.producer in self.on_gpu else rounded(array)

        def run(*arrays: Array | None) -> Array | list[Array]:
            result = compute(*map(operand, op.inputs, arrays))
            if dequantizes and op.outputs[0].quantization:
                return op.outputs[0].qparams.quantize(np.nan_to_num(result))
            return result

        return run


def _layer_norm_before(last: Op, uses: Mapping[Tensor | None, int]) -> list[Op]:
    """The steps of a layer norm that ends in `last`, if any. The accelerator makes them one kernel, in float32."""
    if last.kind != "MUL":
        return []
    for centred, tensor in (last.inputs, last.inputs[::-1]):
        steps: list[Op] = []
        for kind in ("RSQRT", "ADD", "MEAN", "MUL", "SUB", "MEAN"):
            step = tensor and tensor.producer
            if not step or step.kind != kind or step.is_quantized or uses[tensor] != (3 if kind == "SUB" else 1):
                break
            steps.append(step)
            tensor = step.inputs[kind == "SUB"]
        else:
            _, shift, variance, square, difference, mean = steps
            is_wired = square.inputs == [centred, centred] and difference.inputs[0] is tensor and tensor is not None
            rows = (*last.outputs[0].shape[:-1], 1)
            epsilon = shift.inputs[1]
            is_plain = epsilon and epsilon.is_constant and epsilon.count == 1
            if is_wired and is_plain and mean.outputs[0].shape == variance.outputs[0].shape == rows:
                return steps
    return []


def _in_half(op: Op, plain: Kernel) -> Kernel:
    """What computes `op` from rounded operands."""
    if op.kind in _EXACT:
        return plain
    if op.outputs[0].dtype == "f32" or has_integer_kernel(op):
        if op.kind in _LAYERS:
            return partial(layer, op)
        if op.kind in _STEPS:
            return partial(_looked_up, _results_of(op.kind, **op.options))
        if op.kind == "POW":
            return partial(_power, plain)
        if op.kind == "CUMSUM":
            return lambda x, axis: np.asarray(plain(x.astype(np.float16), axis), np.float32)
    finish = partial(rounded, bits=_BITS.get(op.kind, 10), whole=np.trunc if op.kind in _TRUNCATING else np.rint)

    def run(*arrays: Array | None) -> Array | list[Array]:
        result = plain(*arrays)
        return list(map(finish, result)) if isinstance(result, list) else finish(result)

    return run


def _exp(x: Array) -> Array:
    return np.exp2(x * math.log2(math.e))


def _gelu(x: Array, approximate: bool = False) -> Array:
    wide = x.astype(np.float32)
    erf = np.nan_to_num(2 * gelu(wide, approximate=approximate) / wide - 1)
    return np.asarray(x * 0.5 * (1 + erf.astype(np.float16)))


# The steps that these ops take, each of which is rounded. They work on arrays of float16.
_STEPS: dict[str, ArrayKernel] = {
    "EXP": _exp,
    "LOGISTIC": lambda x: 1 / (1 + _exp(-x)),
    "ELU": lambda x: np.where(x < 0, _exp(x) - 1, x),
    "GELU": _gelu,
    "HARD_SWISH": lambda x: x * (x * (1 / 6) + 0.5).clip(0, 1),
    "RSQRT": lambda x: 1 / np.sqrt(x),
    "LOG": lambda x: np.log2(x) * math.log(2),
}


@cache
def _results_of(kind: str, **options: object) -> Array:
    """A table of the op's result for each float16, indexed by the leading bits that it has as a float32."""
    halves = (np.arange(1 << 19, dtype=np.uint32) << 13).view(np.float32).astype(np.float16)
    results = _STEPS[kind](np.arange(1 << 16, dtype=np.uint16).view(np.float16), **options)
    return np.asarray(results.astype(np.float32)[halves.view(np.uint16)])


def _looked_up(results: Array, x: Array) -> Array:
    bits, found = x.reshape(-1).view(np.uint32), np.empty(x.size, np.float32)
    for_each(lambda block: results.take(bits[block] >> 13, out=found[block], mode="wrap"), pieces(x.size), x.size)
    return found.reshape(x.shape)


def _power(plain: Kernel, x: Array, y: Array) -> Array:
    size, exact = rounded(np.exp2(rounded(rounded(np.log2(np.abs(x))) * y))), rounded(np.asarray(plain(x, y)))
    return np.where(np.isnan(size + exact), exact, np.copysign(size, exact))
