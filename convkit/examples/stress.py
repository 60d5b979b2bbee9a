"""Tries a rewrite's example again on the values at which float arithmetic goes wrong."""

from collections.abc import Callable, Iterator
from enum import Enum, auto
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from ..errors import ExecutionError, ValidationError
from ..execute import execute, run_op
from ..ir import Array, Graph, Tensor
from ..language import OpTable
from ..language.specs.ops import any_has

_TOLERANCE = 1e-4  # of each value's own size
_FLOOR = 1e-30  # runtimes flush what is much smaller to zero
_KERNEL_ERROR = 4e-7  # of a runtime's own exp and tanh
_NUDGE = 2**-17  # about a hundred roundings' worth
_NUDGED_DRAWS, _WHOLE_DRAWS = 4, 16
_WHOLE = "whole numbers as constants"
_ADVICE = "say `regroups: true`, which keeps it away from thresholds"
_MOST_CONSTANTS = 6
_LARGE = 2**13  # elements; an example with more gets fewer trials
_BY_ELEMENT = frozenset({"unary", "broadcasts", "moves_data"})

Change = Callable[[int, Array], Array]  # from a float tensor's position and values to other values


class Rounds(ValidationError):
    """The rewrite is right, but is not bit-exact and does not say so."""


class Claim(Enum):
    """What a rewrite says of its results."""

    EXACT = auto()
    REGROUPS = auto()
    APPROXIMATES = auto()  # it stands in for a kernel that the target lacks


class Pair(NamedTuple):
    before: Graph
    after: Graph


def float_constants(graph: Graph) -> list[Tensor]:
    return list({x: None for op in graph.ops for x in op.inputs if x and x.is_constant and x.dtype == "f32"})


def stress(rewritten: Callable[[Change], Pair | None], feeds: list[Array], table: OpTable, claim: Claim) -> None:
    """`rewritten` builds the example with other constants, and gives None if the rewrite leaves that alone."""
    plain, rounding = rewritten(lambda _, values: values), None
    assert plain is not None
    constants = float_constants(plain.before)
    is_large = sum(x.size for x in feeds) + sum(int(x.count) for x in constants) > _LARGE
    # Runtimes differ in which operand of a maximum hands a NaN on.
    takes_nan = not any("only_compares" in table[op.kind].traits for op in plain.before.ops)
    with np.errstate(all="ignore"):
        for with_constants, change in [("its own constants", None), *_constants(constants, is_large)]:
            if (pair := rewritten(change) if change else plain) is None:
                continue
            trials = list(_inputs(feeds, float_constants(pair.before), takes_nan))
            whole = list(_whole_inputs(feeds, is_large)) if with_constants == _WHOLE or not constants else []
            for is_whole, (with_inputs, inputs) in [*((True, x) for x in whole), *((False, x) for x in trials)]:
                found = _try(pair, inputs, table, f"with {with_constants} and {with_inputs}", claim, is_whole)
                rounding = rounding or found
    if rounding:
        raise Rounds(f"the rewrite is not bit-exact: {rounding}\n{_ADVICE}")


def _constants(constants: list[Tensor], is_large: bool) -> Iterator[tuple[str, Change]]:
    def scaled(factor: float, only: int | None) -> Change:
        return lambda position, values: values * np.float32(factor) if only in (None, position) else values

    def whole(factor: int) -> Change:
        return lambda _, x: x if x.size == 1 and x == np.round(x) else np.round(x * factor)

    if constants:
        yield from ((_WHOLE, whole(factor)) for factor in ((3,) if is_large else (3, 13)))
        yield "all constants 10 times as large", scaled(10, None)
    for position, constant in enumerate(() if is_large else constants[:_MOST_CONSTANTS]):
        for factor in (1e-8, 300, 1e7):
            yield f"the constant {constant} times {factor:g}", scaled(factor, position)


def _changed(feeds: list[Array], change: Callable[[Array], Array], only: int | None = None) -> list[Array]:
    chosen = [x.dtype == np.float32 and only in (None, i) for i, x in enumerate(feeds)]
    return [np.asarray(change(x), x.dtype) if is_chosen else x for x, is_chosen in zip(feeds, chosen, strict=True)]


def _whole_inputs(feeds: list[Array], is_large: bool) -> Iterator[tuple[str, list[Array]]]:
    random = np.random.default_rng(0)
    for _ in range(1 if is_large else _WHOLE_DRAWS):
        yield "whole numbers as inputs", _changed(feeds, lambda x: random.integers(-9, 10, x.shape))


def _inputs(feeds: list[Array], constants: list[Tensor], takes_nan: bool) -> Iterator[tuple[str, list[Array]]]:
    def marked(marker: float, x: Array) -> Array:
        return np.where(np.arange(x.size).reshape(x.shape) == x.size * 5 // 11, np.float32(marker), x)

    def filled(values: Array, x: Array) -> Array:
        return np.broadcast_to(values, x.shape) if values.shape in ((), x.shape[-1:]) else x

    yield "its own inputs", feeds
    yield "tiny inputs", _changed(feeds, lambda x: x * 1e-8)
    yield "huge inputs", _changed(feeds, lambda x: x * 1e6)
    yield "inputs near 10,000", _changed(feeds, lambda x: x + 1e4)
    for constant, sign in product([x for x in constants if len(x.shape) < 2][:_MOST_CONSTANTS], (-1, 1)):
        yield f"inputs that cancel the constant {constant}", _changed(feeds, partial(filled, sign * constant.data))
    markers = [1e9, np.inf, -np.inf, np.nan] if takes_nan else [1e9, np.inf, -np.inf]
    for position, marker in product(range(len(feeds)), markers):
        yield f"one input value of {marker:g}", _changed(feeds, partial(marked, marker), position)
    if len(feeds) > 1 and all(np.isfinite(x).all() for x in feeds):
        for position in range(len(feeds)):  # one value may be the one that a mask keeps
            yield "an input of infinities", _changed(feeds, lambda x: x * np.inf, position)


def _try(pair: Pair, inputs: list[Array], table: OpTable, case: str, claim: Claim, is_whole: bool) -> str | None:
    """Raises if a result is off by more than the pattern's own rounding errors. Tells of a lesser difference."""
    try:
        wanted = execute(pair.before, inputs, None)
    except ExecutionError:
        return None
    # A runtime may add the terms of a sum in any order, so only whole numbers give the same bits.
    sums = [op for op in pair.before.ops if _sums(op.kind, table)]
    is_ordered = not sums or (is_whole and len(sums) == 1)
    rounding = None
    for position, (got, want) in enumerate(zip(execute(pair.after, inputs, None), wanted, strict=True)):
        differs = (got != want) & (want == want)  # where the pattern gives NaN, anything goes
        if not differs.any():
            continue
        error, size = np.abs(got.astype(np.float64) - want), np.nan_to_num(np.abs(want), posinf=0)
        allowed = _TOLERANCE * size + (_KERNEL_ERROR if claim is Claim.APPROXIMATES else _FLOOR)
        if (outside := differs & ~(error <= allowed)).any():
            outside &= ~(error <= _noise(pair.before, inputs, table, position, want))
        if outside.any():
            raise ValidationError(f"the rewrite changes the result {case}: {_instance(got, want, outside)}")
        if claim is Claim.EXACT and is_ordered:
            # A curve such as tanh reaches a whole number only by rounding.
            is_exact = is_whole and not any_has("unary", pair.before.ops, table)
            if is_exact and (spoilt := differs & (want == np.round(want)) & (want != 0)).any():
                raise ValidationError(
                    f"the rewrite makes a whole number inexact {case}: {_instance(got, want, spoilt)}\n{_ADVICE}"
                )
            rounding = f"{case}, {_instance(got, want, differs)}"
    return rounding


def _instance(got: Array, want: Array, where: Array) -> str:
    return f"{got[where][0]!s} should be {want[where][0]!s}"


def _sums(kind: str, table: OpTable) -> bool:
    return bool(table[kind].traits) and _BY_ELEMENT.isdisjoint(table[kind].traits)


def _noise(graph: Graph, inputs: list[Array], table: OpTable, position: int, want: Array) -> Array:
    """How far an output moves when each result, and each term of a sum, is rounded a little differently."""
    noise = np.zeros(want.shape)

    for seed, step in product(range(_NUDGED_DRAWS), (-_NUDGE, _NUDGE)):  # both ways, since a clamp may hide one
        nudged = partial(_nudged, np.random.default_rng(seed), step)
        values: dict[Tensor | None, Array | None] = dict(zip(graph.inputs, inputs, strict=True))
        for op in graph.ops:
            operands = [x.data if x and x.is_constant else values.get(x) for x in op.inputs]
            results = run_op(op, list(map(nudged, operands)) if _sums(op.kind, table) else operands)
            is_copy = "moves_data" in table[op.kind].traits
            values.update(zip(op.outputs, results if is_copy else map(nudged, results), strict=True))
        moved = np.abs(np.asarray(values[graph.outputs[position]], np.float64) - want)
        noise = np.fmax(noise, np.where(np.isfinite(want), moved, 0))
    return noise


def _nudged(random: np.random.Generator, step: float, x: Array | None) -> Array | None:
    if x is None or x.dtype != np.float32:
        return x
    return np.asarray(x * (1 + step * random.standard_normal(x.shape)), np.float32)
