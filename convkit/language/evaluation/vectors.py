"""Functions for lists and constants of millions of items, which a comprehension would be too slow for."""

from itertools import repeat

import numpy as np

from ...ir import NUMPY_TYPES, Array, Tensor
from .scope import Context, Function
from .values import ELEMENTS_PER_STEP, Refusal, Value


def vector(context: Context, numbers: list[Value], type_name: str) -> Tensor:
    context.budget.spend(len(numbers) // ELEMENTS_PER_STEP)
    try:
        return Tensor.of(np.fromiter(numbers, NUMPY_TYPES[type_name], len(numbers)))
    except (TypeError, ValueError, OverflowError):
        raise Refusal(f"`vector` takes a flat list of numbers that fit {type_name}") from None


def positions(context: Context, items: Tensor | list[Value], among: Tensor | list[Value]) -> Tensor:
    """For each item, the first place that it has in `among`, or -1."""
    if isinstance(items, list) and isinstance(among, list):
        context.budget.spend(len(items) // ELEMENTS_PER_STEP + len(among))
        places = {item: place for place, item in reversed(list(enumerate(among)))}
        return Tensor.of(np.fromiter(map(places.get, items, repeat(-1)), np.int32, len(items)))
    wanted = _elements(context, items)
    known, firsts = np.unique(_elements(context, among), return_index=True)
    if not known.size:
        return Tensor.of(np.full(wanted.shape, -1, np.int32))
    nearest = np.minimum(np.searchsorted(known, wanted), known.size - 1)
    return Tensor.of(np.where(known[nearest] == wanted, firsts[nearest], -1).astype(np.int32))


def in_double(context: Context, x: Tensor) -> Tensor:
    """A constant in float64, with all the digits that it has in the source."""
    return Tensor.of(_elements(context, x).astype(np.float64) if x.unrounded is None else x.unrounded)


def _elements(context: Context, x: Value) -> Array:
    if not (isinstance(x, Tensor) and x.is_constant):
        raise Refusal("it takes a constant tensor")
    context.budget.spend(int(x.count) // ELEMENTS_PER_STEP)
    return x.data


FUNCTIONS: dict[str, Function] = {"vector": vector, "positions": positions, "in_double": in_double}
