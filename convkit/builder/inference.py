"""Evaluates the op table's expressions for one op: its types, shapes, bounds and version."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from ..ir import INTEGER_LIMITS, NUMPY_TYPES, Graph, Op, Shape, Size, Tensor, Undecided, sizes
from ..language import OpSpec
from ..language.evaluation.bodies import as_list, evaluate, holds, require
from ..language.evaluation.functions import bounds_of
from ..language.evaluation.scope import Scope
from ..language.evaluation.values import Invalid, Refusal
from ..language.specs.parsing import Expression
from .base import AbstractBuilder
from .workspace import SMALL

Answer = TypeVar("Answer")


class Inferred(NamedTuple):
    types: list[tuple[str, Shape]]
    bounds: dict[str, tuple[int, int] | None]  # of the results of a type
    is_unchanged: bool


def op_scope(builder: AbstractBuilder, op: Op) -> Scope:
    """The names that the op table's expressions can read. The op need not have its outputs yet."""
    spec, inputs = builder.table[op.kind], op.inputs
    names: dict[str, object] = dict(zip(spec.operands, inputs, strict=False))
    if spec.variadic:
        names[spec.variadic] = list(inputs[len(spec.operands) - 1 :])
    data = spec.data_inputs(inputs)
    names |= op.options | {"T": data[0].dtype if data else None, "integers": builder.workspace.integers}
    return Scope(builder, names)


def scope_of(builder: AbstractBuilder, op: Op, **names: object) -> Scope:
    """The names that an expression about an op of a graph can read. Renews the budget of steps."""
    builder.budget.renew()
    scope = op_scope(builder, op)
    scope.names.update(names)
    return scope


def frozen(value: object) -> object:
    return tuple(map(frozen, value)) if type(value) is list else value


def cached_answer(builder: AbstractBuilder, question: str, op: Op, ask: Callable[[], Answer]) -> Answer:
    """Caches `ask()` for all ops with equal types, shapes and options, since networks repeat their layers."""
    workspace, options = builder.workspace, op.options
    key = (question, builder.table[op.kind], *map(_cache_key, op.inputs), *map(frozen, options.values()))
    if key in workspace.cache.answers:
        answer: Answer = workspace.cache.answers[key]
        return answer
    before = workspace.cache.uncacheable_reads, sizes.newest_symbol
    answer = ask()
    if before == (workspace.cache.uncacheable_reads, sizes.newest_symbol) and Graph not in map(type, options.values()):
        workspace.cache.answers[key] = answer
    return answer


def _cache_key(tensor: Tensor | None) -> object:
    if tensor is None:
        return None
    if tensor.dtype not in INTEGER_LIMITS:
        return tensor.dtype, tensor.shape, tensor.content is None
    if tensor.content is not None or tensor.quantization:
        return tensor
    return tensor.dtype, tensor.shape, tensor.bounds, tensor.sizes is not None and tuple(tensor.sizes.flat)


def has_elements_in_cache_key(tensor: Tensor) -> bool:
    """Whether `cached_answer` tells tensors apart by their elements, so that it may keep what read them."""
    return tensor.dtype in INTEGER_LIMITS and (tensor.is_constant or tensor.sizes is not None)


def evaluated_for(builder: AbstractBuilder, op: Op, expression: Expression) -> Any:
    """The value of an expression in the op's entry, which may read the op's `result`."""

    def ask() -> Any:
        return evaluate(expression, scope_of(builder, op, result=op.outputs[0]))

    return cached_answer(builder, f"= {expression}", op, ask)


def holds_for(builder: AbstractBuilder, op: Op, guard: Expression) -> bool:
    """Whether a guard in the op's entry holds. It may look at the ops around this one, so nothing is cached."""
    return holds(guard, scope_of(builder, op))


def infer(builder: AbstractBuilder, op: Op) -> Inferred:
    """Type and shape inference. Checks the op's `requires` first."""

    def ask() -> Inferred:
        spec, inputs = builder.table[op.kind], op.inputs
        scope = op_scope(builder, op)
        require(list(spec.requires), scope, lambda: f"{spec.name}({', '.join(map(repr, inputs))})")
        if spec.shape is None and spec.shapes is None:
            results = as_list(evaluate(spec.means, scope))
            return Inferred([(result.dtype, result.shape) for result in results], {}, False)
        shapes = [evaluate(spec.shape, scope)] if spec.shapes is None else evaluate(spec.shapes, scope)
        dtypes = evaluate(spec.dtype or "T", scope)
        dtypes = dtypes if isinstance(dtypes, list) else [dtypes] * len(shapes)
        if not all(isinstance(dtype, str) and dtype in NUMPY_TYPES for dtype in dtypes):
            raise Refusal(f"{spec.name} would have the type {dtypes}")
        types = [(dtype, _checked(spec, shape)) for dtype, shape in zip(dtypes, shapes, strict=True)]
        is_unchanged = spec.unchanged_when is not None and holds(spec.unchanged_when, scope)
        described = [dtype for dtype in dtypes if dtype in INTEGER_LIMITS] if spec.bounds is not None else dtypes
        bounds = {dtype: _bounds(spec, inputs, scope, dtype) for dtype in described[:1]}
        return Inferred(types, bounds, is_unchanged)

    return cached_answer(builder, "types", op, ask)


def _checked(spec: OpSpec, shape: object) -> Shape:
    if not isinstance(shape, list) or not all(isinstance(size, int | Size) for size in shape):
        raise Refusal(f"{spec.name} would have the shape {shape}")
    if any(sizes.bounds(size)[1] < 0 for size in shape):
        raise Invalid(f"{spec.name} would have the shape {shape}")
    return tuple(size if isinstance(size, Size) else int(size) for size in shape)


def _bounds(spec: OpSpec, inputs: Sequence[Tensor | None], scope: Scope, dtype: str) -> tuple[int, int] | None:
    if dtype not in INTEGER_LIMITS or dtype == "bool":
        return None
    data = spec.data_inputs(inputs)
    if spec.bounds is not None:
        low, high = evaluate(spec.bounds, scope)
    elif not data or not all(
        x.dtype in INTEGER_LIMITS and not (x.is_constant and int(x.count) > SMALL**3) for x in data
    ):
        return None
    elif spec.traits & {"moves_data", "selects"}:
        lows, highs = zip(*map(bounds_of, data), strict=True)
        low, high = min(lows), max(highs)
    elif spec.on_sizes is not None:
        anything = {name: sizes.any_between(*bounds_of(x)) for name, x in zip(spec.operands, inputs, strict=True) if x}
        try:
            low, high = sizes.bounds(evaluate(spec.on_sizes, Scope(scope.context, anything, scope)))
        except (Refusal, Undecided):
            return None
    else:
        return None
    least, most = INTEGER_LIMITS[dtype]
    return (int(low), int(high)) if least <= low and high <= most else None
