"""Constant folding: computes an op at conversion time, when its operands are constants or sizes."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from ..errors import ExecutionError
from ..execute import KERNELS, run_op
from ..ir import INTEGER_LIMITS, NUMPY_TYPES, Array, Deferred, Dim, Op, Shape, Size, Tensor, Undecided
from ..ir.pages import release_pages
from ..language import OpSpec
from ..language.evaluation.bodies import evaluate
from ..language.evaluation.scope import Function, Scope
from ..language.evaluation.values import ELEMENTS_PER_STEP, Refusal
from .base import AbstractBuilder
from .inference import Inferred, op_scope
from .workspace import SMALL

# In elements. A result may always be as large as its operands together.
LARGEST_REPETITION = 2**18
LARGEST_RESULT = 2**22
LARGEST_KEPT = 2**16  # above this a constant is recomputed when read, so weights are not held twice
_LARGEST_RECALLED = 2**20
_LARGEST_PRECOMPUTED = 2**27
_DEEPEST_DEFERRAL = 12
_LARGEST_FACTOR = 2**24  # sizes are computed in 32 bits at run time
_SIZE_TYPES = ("i32", "i64", "bool")


def fold(builder: AbstractBuilder, op: Op, inferred: Inferred, folds_sizes: bool) -> list[Tensor] | None:
    """The op's results, or None if it must run. Without `folds_sizes`, ops on symbolic sizes are left to run."""
    spec = builder.table[op.kind]
    if spec.reads_only_shape and folds_sizes:
        value = evaluate(spec.value, op_scope(builder, op))
        return [builder.tensor(value, inferred.types[0][0])]
    is_constant = True
    for tensor in op.inputs:
        if tensor is not None and tensor.content is None:
            if tensor.sizes is None:
                return None
            is_constant = False
    if spec.name not in KERNELS or spec.traits & {"random", "unpacks"} or "any" in spec.operands.values():
        return None
    try:
        if is_constant:
            return _fold_constants(builder, op, inferred)
        return _fold_sizes(builder, op, inferred) if folds_sizes else None
    except (ExecutionError, Undecided):
        return None  # the op stays, and fails only if it is really run, as in the source


def precomputed(builder: AbstractBuilder, function: Function) -> object:
    """For rules that build tables: what `function` gives, with all its ops on constants worked out at once."""
    outer, builder.is_precomputing = builder.is_precomputing, True
    try:
        return function(builder)
    finally:
        builder.is_precomputing = outer


def _fold_constants(builder: AbstractBuilder, op: Op, inferred: Inferred) -> list[Tensor] | None:
    spec, inputs = builder.table[op.kind], op.inputs
    recently_computed = builder.workspace.cache.recently_computed

    def compute() -> list[Array]:
        operands = [None if tensor is None else tensor.data for tensor in inputs]
        results = run_op(op, operands)
        for operand in operands:
            release_pages(operand)
        return results

    def result(position: int) -> Array:
        return (recently_computed(compute) if largest <= _LARGEST_RECALLED else compute())[position]

    largest = max(n if isinstance(n := math.prod(shape), int) else 0 for _, shape in inferred.types)
    if builder.is_precomputing:
        if largest > _LARGEST_PRECOMPUTED:
            raise Refusal(f"a precomputed constant may have at most {_LARGEST_PRECOMPUTED:,} elements")
        builder.budget.spend(max([largest, *(int(x.count) for x in inputs if x)]) // ELEMENTS_PER_STEP)
        return [builder.workspace.constant(array) for array in compute()]
    given = sum(int(tensor.count) for tensor in inputs if tensor)
    allowed = LARGEST_REPETITION if spec.traits & {"repeats", "broadcasts"} else LARGEST_RESULT
    if (for_target := builder.workspace.rules.target.largest_constant) is not None:
        allowed = for_target
    if largest > max(allowed, 2 * given):
        return None
    depth = 1 + max((x.content.depth for x in inputs if x and isinstance(x.content, Deferred)), default=0)
    depth += sum(x is not None and isinstance(x.content, Deferred) for x in inputs) // 2 * 2  # forks multiply the work
    is_growing = largest > max([LARGEST_RESULT, *(int(x.count) for x in inputs if x)])
    if is_growing and depth > _DEEPEST_DEFERRAL:  # doubling again and again would fill the memory
        return None
    if largest > LARGEST_KEPT and depth <= _DEEPEST_DEFERRAL:
        outputs = [
            Tensor(dtype, shape, Deferred(partial(result, i), depth)) for i, (dtype, shape) in enumerate(inferred.types)
        ]
    else:
        outputs = [builder.workspace.constant(array) for array in compute()]
    return _with_storage_of_operand(builder, op, outputs) if "moves_data" in spec.traits else outputs


def _with_storage_of_operand(builder: AbstractBuilder, op: Op, outputs: list[Tensor]) -> list[Tensor]:
    """Keeps a view of a tied weight tied, and a view of a compressed weight compressed."""
    spec, inputs, options = builder.table[op.kind], op.inputs, op.options
    data = spec.data_inputs(inputs)
    for output in outputs:
        output.is_tied |= any(x.is_tied for x in data)
    if len(data) == len(outputs) == 1 and data[0].packed and spec.bounds is None:
        moved = [builder.emit(spec, [part if x is data[0] else x for x in inputs], options) for part in data[0].packed]
        if all(part.is_constant for part in moved):
            return [Tensor(outputs[0].dtype, outputs[0].shape, outputs[0].content, packed=tuple(moved))]
    return outputs


def _fold_sizes(builder: AbstractBuilder, op: Op, inferred: Inferred) -> list[Tensor] | None:
    spec, inputs = builder.table[op.kind], op.inputs
    if not all(can_carry_sizes(dtype, shape) for dtype, shape in inferred.types):
        return None
    if "moves_data" in spec.traits:
        arrays = moved_elements(spec, op, known_elements)
    elif spec.on_sizes is not None and all(x is not None and x.dtype in INTEGER_LIMITS for x in inputs):
        scope = op_scope(builder, op)

        def element(*operands: Dim) -> object:
            names = dict(zip(spec.operands, operands, strict=True))
            return evaluate(spec.on_sizes, Scope(builder, names, scope))

        try:
            columns = np.broadcast_arrays(*(known_elements(x) for x in inputs if x))
            elements = [element(*operands) for operands in zip(*(column.flat for column in columns), strict=True)]
        except Refusal:
            return None
        if any(abs(factor) > _LARGEST_FACTOR for x in elements if isinstance(x, Size) for factor in x.terms.values()):
            return None
        arrays = [np.array(elements, object).reshape(columns[0].shape)]
    else:
        return None
    return [builder.tensor(a, t) for a, (t, _) in zip(arrays, inferred.types, strict=True)] if arrays else None


def can_carry_sizes(dtype: str, shape: Shape) -> bool:
    return dtype in _SIZE_TYPES and all(isinstance(size, int) for size in shape) and int(math.prod(shape)) <= SMALL


def known_elements(tensor: Tensor) -> Array:
    return tensor.sizes if tensor.sizes is not None else tensor.data.astype(NUMPY_TYPES["i64"]).astype(object)


def moved_elements(spec: OpSpec, op: Op, elements_of: Callable[[Tensor], Array]) -> list[Array] | None:
    """Runs an op that only moves data on its operands' elements as sizes."""
    data = spec.data_inputs(op.inputs)
    if not all(x is None or x in data or x.is_constant for x in op.inputs):
        return None
    arrays = [None if x is None else elements_of(x) if x in data else x.data for x in op.inputs]
    return run_op(Op(op.kind, op.inputs, [], op.options), arrays)
