"""Runs one op or a whole graph, and holds each op to the op table and to its declared results."""

import math
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import partial
from typing import TypeAlias

import numpy as np

from ..errors import ExecutionError
from ..ir import NUMPY_TYPES, TYPE_NAMES, Array, Graph, Op, Tensor
from ..ir.pages import keep_freed_memory, release_pages
from ..language.specs.legality import why_illegal
from ..language.specs.ops import OpSpec, OpTable
from .quirks import QUIRKS
from .registry import KERNELS, Kernel

Watch: TypeAlias = Callable[[Op, list[Array]], list[Array]]
MOST_ELEMENTS = 2**32  # in a tensor that is fed or computed
# By op kind, what runs an op that has no kernel, only a decomposition. It is set around calibration, which runs single
# ops without an op table. Decomposing takes the builder, which imports this package.
FALLBACK_KERNELS = ContextVar[Mapping[str, Callable[[Op, list[Array | None]], list[Array]]]]("fallback_kernels")


def run_op(op: Op, arrays: list[Array | None]) -> list[Array]:
    """Runs `op` on operands of any type and rank, whether or not the runtime has a kernel for them."""
    with np.errstate(all="ignore"):
        return _apply(op, Executor(None, None).kernel(op), arrays)


def execute(graph: Graph, inputs: list[Array], table: OpTable | None, watch: Watch | None = None) -> list[Array]:
    """Runs `graph` once. `watch` sees the results of every op, in subgraphs too, and returns those to go on with."""
    return Executor(table, watch, once=graph).start(graph, inputs)


def prepared(graph: Graph, table: OpTable | None, watch: Watch | None = None) -> Callable[[list[Array]], list[Array]]:
    """`execute` for many inputs to a graph that does not change, which is checked only on the first."""
    return partial(Executor(table, watch).start, graph)


def check_sizes(graph: Graph) -> None:
    """Refuses a graph that could only exhaust the memory, before anything tries to run it."""

    def too_large(tensor: Tensor) -> bool:
        return math.prod([size for size in tensor.shape if type(size) is int]) > MOST_ELEMENTS

    for name, tensor in zip(graph.input_names, graph.inputs, strict=False):
        if too_large(tensor):
            raise ExecutionError(f"the input `{name}` is too large: {_excess(tensor)}")
    for op in graph.all_ops():
        for tensor in filter(too_large, op.outputs):
            raise _refusal(op, _excess(tensor))


def _excess(shown: object) -> str:
    return f"{shown} has more than the {MOST_ELEMENTS:,} elements that a tensor may"


class Executor:
    """Runs graphs. With a `table`, it also refuses what the runtime would."""

    def __init__(self, table: OpTable | None, watch: Watch | None, once: Graph | None = None) -> None:
        self.table, self.watch = table, watch
        self.once = once  # a graph whose weights are not needed again
        self.plans: dict[Graph, list[tuple[Op, Kernel, list[Tensor]]]] = {}
        self.constants: dict[Graph, dict[Tensor, Array]] = {}

    def start(self, graph: Graph, inputs: list[Array]) -> list[Array]:
        keep_freed_memory()
        with np.errstate(all="ignore"):
            return self.graph(graph, [np.asarray(array) for array in inputs])

    def graph(self, graph: Graph, inputs: list[Array]) -> list[Array]:
        if complaint := _mismatch("input", graph.inputs, inputs):
            raise ExecutionError(f"the graph cannot run: {complaint}")
        if graph not in self.plans:
            self.check(graph)
            self.plans[graph] = list(zip(graph.ops, map(self.kernel, graph.ops), _last_uses(graph), strict=True))
            constants = (x for op in graph.ops for x in op.inputs if x and isinstance(x.content, np.ndarray))
            self.constants[graph] = {x: x.data for x in constants}
        elif self.once:  # the body of a loop, whose weights are not to be read again at each turn
            known = self.constants[graph]
            known.update({x: x.data for op in graph.ops for x in op.inputs if x and x.is_constant and x not in known})
        values = _Values(self.constants[graph])
        values.update(zip(graph.inputs, inputs, strict=True))
        for op, kernel, finished in self.plans[graph]:
            results = _apply(op, kernel, [None if x is None else values[x] for x in op.inputs])
            if complaint := _mismatch("result", op.outputs, results):
                raise _refusal(op, complaint)
            values.update(zip(op.outputs, self.watch(op, results) if self.watch else results, strict=True))
            for tensor in finished:
                values.pop(tensor, None)
                if graph is self.once and isinstance(tensor.content, np.ndarray):
                    release_pages(tensor.content)
        return [values[x] for x in graph.outputs]

    def kernel(self, op: Op) -> Kernel:
        """What computes `op` from its operands."""
        options = {
            name: partial(self.graph, value) if isinstance(value, Graph) else value
            for name, value in op.options.items()
        }
        if has_integer_kernel(op):
            from .integer import run_quantized
            from .integer.device import has_device_kernel, run_on_device

            compute: Kernel = partial(run_on_device if has_device_kernel(op) else run_quantized, op, options)
        elif op.kind in KERNELS:
            compute = partial(KERNELS[op.kind], **options)
        elif fallback := FALLBACK_KERNELS.get({}).get(op.kind):
            return lambda *arrays: fallback(op, list(arrays))
        else:
            raise _refusal(op, "the executor has no kernel for this op")
        if self.table is None or op.kind not in QUIRKS:
            return compute
        return lambda *arrays: QUIRKS[op.kind](op, *arrays) or compute(*arrays)

    def check(self, graph: Graph) -> None:
        """Refuses what the runtime refuses before it runs anything, so in branches not taken as well."""
        if self.table is None:
            return
        for op in graph.all_ops():
            spec = self.table.get(op.kind)
            if spec is None:
                raise _refusal(op, "the op table does not list this op")
            if complaint := _wrong_operand(spec, op) or why_illegal(spec, op):
                raise _refusal(op, complaint)


def _apply(op: Op, kernel: Kernel, arrays: list[Array | None]) -> list[Array]:
    try:
        results = kernel(*arrays)
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, MemoryError) as error:
        raise _refusal(op, str(error).strip()) from error
    results = list(map(np.asarray, results)) if isinstance(results, list) else [np.asarray(results)]
    for result in results:  # a broadcast costs nothing until the next op reads it
        if result.size > MOST_ELEMENTS:
            raise _refusal(op, _excess("its result"))
    return results


def has_integer_kernel(op: Op) -> bool:
    """Whether `op` is quantized, and has an integer kernel of its own."""
    if not op.is_quantized:
        return False
    from .integer import INTEGER_KERNELS  # a float model need not wait for these

    return op.kind in INTEGER_KERNELS


def _refusal(op: Op, cause: str) -> ExecutionError:
    node = f" (from node {op.origin.node})" if op.origin.node else ""
    return ExecutionError(f"{op.kind}{node}: {cause}")


class _Values(dict[Tensor, Array]):
    def __missing__(self, tensor: Tensor) -> Array:
        if tensor.is_constant:
            return tensor.data
        if tensor.is_variable:
            return np.zeros([int(size) for size in tensor.shape], NUMPY_TYPES[tensor.dtype])
        raise ExecutionError(f"the graph cannot run: a tensor {tensor} is read before any op writes it")


def _last_uses(graph: Graph) -> list[list[Tensor]]:
    """For each op, the tensors that nothing needs once it has run."""
    last = {tensor: step for step, op in enumerate(graph.ops) for tensor in (*op.inputs, *op.outputs) if tensor}
    kept = set(graph.outputs)
    finished: list[list[Tensor]] = [[] for _ in graph.ops]
    for tensor, step in last.items():
        if tensor not in kept:
            finished[step].append(tensor)
    return finished


def _wrong_operand(spec: OpSpec, op: Op) -> str | None:
    if not spec.variadic and len(op.inputs) > len(spec.operands):
        return f"it takes {len(spec.operands)} operands, not {len(op.inputs)}"
    data_type = [tensor.dtype for tensor in spec.data_inputs(op.inputs)[:1]]
    if op.is_quantized:  # the op table's objections cover these operands
        data_type = list(NUMPY_TYPES)
    allowed_types = {"T": data_type, "state": data_type, "index": ["i32", "i64"]}
    missing = [None] * (len(spec.operands) - bool(spec.variadic) - len(op.inputs))
    for name, tensor in spec.named([*op.inputs, *missing]):
        kind = spec.operands[name]
        allowed = allowed_types.get(kind, [kind])
        if tensor is None:
            if not spec.may_lack(name):
                return f"operand {name} is missing"
        elif kind != "any" and tensor.dtype not in allowed:
            return f"operand {name} must be {' or '.join(allowed)}, not {tensor.dtype}"
        elif kind == "state" and not tensor.is_variable and not op.origin.rules:  # ours get one as they are written
            return f"operand {name} must be a variable tensor"
    return None


def _mismatch(role: str, tensors: list[Tensor], arrays: list[Array]) -> str | None:
    if len(tensors) != len(arrays):
        return f"there are {len(arrays)} {role}s where {len(tensors)} are declared"
    for position, tensor in enumerate(tensors):
        array = arrays[position]
        if array.dtype != NUMPY_TYPES[tensor.dtype] or (array.shape != tensor.shape and not _fits(array, tensor)):
            found = f"{TYPE_NAMES.get(array.dtype, array.dtype)}{list(array.shape)}"
            return f"{role} {position} is {found} where {tensor} is declared"
    return None


def _fits(array: Array, tensor: Tensor) -> bool:
    return array.ndim == len(tensor.shape) and all(
        size == found or not isinstance(size, int) for size, found in zip(tensor.shape, array.shape, strict=True)
    )
