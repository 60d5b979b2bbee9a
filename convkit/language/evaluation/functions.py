"""The functions that the engine gives to rules. None of them knows an op."""

import math
from collections.abc import Callable, Sized
from functools import reduce
from itertools import zip_longest
from typing import Any

import numpy as np

from ...ir import INTEGER_LIMITS, NUMPY_TYPES, Dim, Graph, Size, Tensor, sizes
from ...ir.pages import release_pages
from . import values as operators
from . import vectors
from .expressions import items_of
from .scope import Context, Function
from .values import Invalid, Key, Record, Refusal, Value

FUNCTIONS: dict[str, Function] = {}
_SMALL_WEIGHT = 2**14  # bytes


def function(definition: Function) -> Function:
    FUNCTIONS[definition.__name__.rstrip("_")] = definition
    return definition


def bounds_of(tensor: Tensor) -> tuple[int, int]:
    """The least and the greatest value that an integer tensor can hold."""
    if tensor.bounds is None and tensor.sizes is not None:
        lows, highs = zip(*map(sizes.bounds, tensor.sizes.flat), strict=True)
        return min(lows), max(highs)
    if tensor.bounds is None and tensor.is_constant:
        data = tensor.data
        tensor.bounds = (int(data.min()), int(data.max())) if data.size else (0, 0)
    return tensor.bounds or INTEGER_LIMITS[tensor.dtype]


# Tensors


@function
def shape(context: Context, x: Value) -> list[Dim]:
    return list(context.tensor(x).shape)


@function
def rank(context: Context, x: Value) -> int:
    return len(context.tensor(x).shape)


@function
def count(context: Context, x: Value) -> Dim:
    return sizes.as_count(context.tensor(x).count)


@function
def dtype(context: Context, x: Value) -> str:
    return context.tensor(x).dtype


@function
def declared_type(_: Context, x: Tensor) -> str:
    return x.declared or x.dtype


@function
def standing_for(_: Context, x: Tensor, type_name: str) -> Tensor:
    if x.is_constant:  # equal constants are shared
        return Tensor(x.dtype, x.shape, x.content, declared=type_name)
    x.declared = type_name
    return x


@function
def bits(_: Context, type_name: str) -> int:
    return 8 * NUMPY_TYPES[type_name].itemsize


@function
def tensor(context: Context, value: Value, type_name: str | None = None) -> Tensor:
    return context.tensor(value, type_name)


@function
def values(context: Context, x: Value) -> object:
    return context.values(x)


@function
def flat(context: Context, x: Value) -> list[Value]:
    value = context.values(x)
    items = value if type(value) is list else [value]
    while list in map(type, items):
        context.budget.spend(sum(len(item) if isinstance(item, list) else 1 for item in items))
        items = [inner for item in items for inner in (item if isinstance(item, list) else [item])]
    return items


@function
def known(_: Context, x: Value) -> bool:
    return not isinstance(x, Tensor) or x.is_constant or x.sizes is not None


@function
def fixed(context: Context, x: Value) -> bool:
    if isinstance(x, list | dict):
        context.budget.spend(len(x))
        return all(fixed(context, item) for item in (x if isinstance(x, list) else x.values()))
    return x.is_constant if isinstance(x, Tensor) else not isinstance(x, Size)


@function
def bounds(context: Context, x: Tensor | Dim) -> list[float]:
    if not isinstance(x, Tensor):
        return list(sizes.bounds(x))
    if x.dtype in INTEGER_LIMITS:
        return list(bounds_of(x))
    if not x.is_constant:
        return [-math.inf, math.inf]
    data = x.data
    extremes = [float(data.min(initial=math.inf)), float(data.max(initial=-math.inf))]
    release_pages(data)
    return extremes


@function
def code_bits(_: Context, x: Tensor) -> int:
    """How many bits the file spends on each element."""
    return 4 if x.quantization and x.quantization.bits == 4 else 8 * NUMPY_TYPES[x.dtype].itemsize


@function
def per_channel(_: Context, x: Tensor) -> bool:
    return x.quantization is not None and x.quantization.scale.size > 1


@function
def per_block(_: Context, x: Tensor) -> bool:
    return x.quantization is not None and x.quantization.block > 0


@function
def scales(_: Context, x: Tensor) -> list[float]:
    return x.quantization.scale.ravel().tolist() if x.quantization else []


@function
def zero_points(_: Context, x: Tensor) -> list[int]:
    return x.quantization.zero_point.tolist() if x.quantization else []


@function
def adjustable(context: Context, x: Tensor | None) -> bool:
    """Whether a constant can be replaced by another without making the file larger."""
    if x is None or not x.is_constant or x.packed:
        return x is None
    return x.nbytes <= _SMALL_WEIGHT or not (x.is_tied or context.uses.get(x, 0) > 1)


@function
def uses(context: Context, x: Tensor) -> int:
    return context.uses.get(x, 0)


@function
def made_by(context: Context, x: Tensor, *ops_or_traits: str) -> bool:
    op = x.producer
    return op is not None and not {op.kind, *context.table[op.kind].traits}.isdisjoint(ops_or_traits)


@function
def is_input(context: Context, x: Tensor) -> bool:
    return x.producer is None and not x.is_constant


@function
def operand(context: Context, x: Tensor, name: str) -> object:
    if x.producer is None:
        return None
    spec, inputs = context.table[x.producer.kind], x.producer.inputs
    named = dict(zip(spec.operands, inputs, strict=False)) | x.producer.options
    return list(inputs[len(spec.operands) - 1 :]) if name == spec.variadic else named.get(name)


@function
def position(_: Context, x: Tensor) -> int:
    return x.producer.outputs.index(x) if x.producer else 0


@function
def packed(_: Context, real: Tensor, codes: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    if not (real.is_constant and codes.is_constant and scale.is_constant and zero_point.is_constant):
        return real
    spread = (Tensor.of(np.broadcast_to(part.data, codes.data.shape)) for part in (scale, zero_point))
    return Tensor(real.dtype, real.shape, real.content, packed=(codes, *spread))


@function
def packing(_: Context, x: Tensor) -> list[Tensor] | None:
    """What `packed` was given for a constant: its codes, and a scale and a zero point for each."""
    return list(x.packed) if len(x.packed) == 3 else None


@function
def results(_: Context, graph: Graph) -> list[Tensor]:
    return graph.outputs


# Sizes


@function
def unknown(_: Context) -> Dim:
    return sizes.symbol()


@function
def surely(_: Context, condition: Value) -> bool:
    return operators.truth(condition) is True


@function
def same(context: Context, first: Dim, *others: Dim) -> Dim:
    for other in others:
        agree = sizes.equal(first, other)
        if agree == 0:
            raise Invalid(f"the sizes {first} and {other} must be equal")
        context.expect(agree)
    # The same one whatever the order, so that sizes which were found equal once stay provably so.
    return min(first, *others, key=lambda size: size.serial if isinstance(size, Size) else -1) if others else first


@function
def empty_without(_: Context, size: Dim, x: Tensor) -> bool:
    return sizes.is_zero_with(size, x.shape)


@function
def broadcast(context: Context, *shapes: list[Dim]) -> list[Dim]:
    def combine(a: Dim, b: Dim) -> Dim:
        if a != b and a != 1 and b != 1:
            if isinstance(a, int) and isinstance(b, int):
                raise Invalid(f"the shapes {' and '.join(map(str, shapes))} do not broadcast")
            context.expect(sizes.equal(a, b))
        return sizes.broadcast(a, b)

    return [reduce(combine, column) for column in zip_longest(*map(reversed, shapes), fillvalue=1)][::-1]


# Records and mappings


@function
def record(_: Context, original: Record | None = None, /, **fields: Value) -> Record:
    """A new record, or a copy of `original` with some of its fields changed."""
    if original is None:
        return Record(fields.items())
    if type(original) is not Record:
        raise TypeError("only a record can be copied")
    for name in fields:
        original.field(name)
    return Record([*original.items(), *fields.items()])


@function
def items_(context: Context, mapping: dict[Key, Value]) -> list[list[Value]]:
    context.budget.spend(len(mapping))
    return [[key, value] for key, value in mapping.items()]


# Lists, text and numbers


@function
def fold(context: Context, step: Function, state: Value, items: Value, *extra: Value) -> Value:
    for item in items_of(context, items):
        state = step(context, state, item, *extra)
    return state


@function
def range_(context: Context, *limits: int) -> list[int]:
    numbers = range(*limits)
    context.budget.spend(len(numbers))
    return list(numbers)


@function
def len_(_: Context, items: Tensor | Sized) -> Dim:
    return items.shape[0] if isinstance(items, Tensor) else len(items)


@function
def zip_(context: Context, *lists: Value) -> list[list[Value]]:
    return [list(row) for row in zip(*(items_of(context, items) for items in lists), strict=True)]


@function
def sum_(context: Context, items: Value, start: Value = 0) -> Value:
    return reduce(lambda a, b: operators.add(context.budget, a, b), items_of(context, items), start)


@function
def prod(context: Context, items: Value) -> Value:
    return reduce(lambda a, b: operators.multiply(context.budget, a, b), items_of(context, items), 1)


@function
def index(context: Context, items: Value, item: Value) -> int:
    return int(operators.walked(context.budget, items_of(context, items)).index(item))


@function
def join(context: Context, parts: list[str], separator: str = "") -> str:
    context.budget.spend(sum(len(part) + len(separator) for part in parts))
    return separator.join(parts)


@function
def split(context: Context, text: str, separator: str) -> list[str]:
    return items_of(context, list(text.split(separator)))


@function
def refuse(_: Context, reason: str) -> None:
    raise Refusal(reason if isinstance(reason, str) else "the rule refuses it")


def _extreme(on_sizes: Callable[[Dim, Dim], Dim], plain: Callable[[Any, Any], Any]) -> Function:
    def pick(a: Any, b: Any) -> Any:
        return on_sizes(a, b) if isinstance(a, Size) or isinstance(b, Size) else plain(a, b)

    def extreme(context: Context, first: Value, *rest: Value) -> object:
        return reduce(pick, operators.walked(context.budget, [first, *rest] if rest else items_of(context, first)))

    return extreme


def _on_items(plain: Callable[[list[Value]], object]) -> Function:
    return lambda context, items: plain(items_of(context, items))


def _on_value(plain: Callable[[Any], object]) -> Function:
    return lambda _, x: plain(x)


FUNCTIONS |= {
    **vectors.FUNCTIONS,
    "min": _extreme(sizes.minimum, min),
    "max": _extreme(sizes.maximum, max),
    "all": _on_items(operators.every),
    "any": _on_items(operators.some),
    "sorted": lambda context, items: sorted(operators.walked(context.budget, items_of(context, items))),
    "reversed": _on_items(lambda items: items[::-1]),
    "enumerate": _on_items(lambda items: [list(pair) for pair in enumerate(items)]),
    "is_tensor": _on_value(lambda x: isinstance(x, Tensor)),
    "is_list": _on_value(lambda x: isinstance(x, list)),
    "is_record": _on_value(lambda x: isinstance(x, Record)),
    "lower": _on_value(str.lower),
    "int": _on_value(lambda x: x if isinstance(x, Size) else int(x)),
    **{plain.__name__: _on_value(plain) for plain in (abs, float, round, math.floor, math.ceil)},
    **{plain.__name__: _on_value(plain) for plain in (math.sqrt, math.exp, math.log, math.sin, math.cos)},
}
