"""The table of kernels, and helpers that every family of them needs.

A kernel takes its operands in the op table's order and its options by keyword. It never writes to an
operand, which may be read-only, strided or unaligned. It refuses by raising ValueError or IndexError.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from types import EllipsisType
from typing import TypeAlias, TypeVar

import numpy as np

from ..ir import INTEGER_LIMITS, TYPE_NAMES, Array

Kernel: TypeAlias = Callable[..., Array | list[Array]]
ArrayKernel: TypeAlias = Callable[..., Array]  # of an op with one result
Block: TypeAlias = tuple[slice | EllipsisType, ...]  # an index of part of an array
_Function = TypeVar("_Function", bound=Kernel)

CACHED_ELEMENTS = 1 << 16  # a few float32 arrays of this size fit in a core's own cache


class KernelTable(dict[str, Kernel]):
    def register(self, function: _Function) -> _Function:
        """Makes `function` the kernel of the op of the same name in upper case, less any trailing underscore."""
        self[function.__name__.rstrip("_").upper()] = function
        return function


KERNELS = KernelTable()
kernel = KERNELS.register


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise ValueError(complaint)


def integers(operand: Array) -> list[int]:
    values: list[int] = operand.ravel().tolist()
    return values


def axis_of(axis: int | Array, rank: int) -> int:
    """An axis counted from the front, given as an option or as an operand of one element."""
    number: int = axis if isinstance(axis, int) else axis.item()
    require(-rank <= number < rank, f"axis {number} is out of range for {rank} axes")
    return number % rank


def extremes(dtype: np.dtype, finite: bool = False) -> tuple[float, float]:
    """The lowest and the highest value of a type."""
    if dtype.kind != "f":
        return INTEGER_LIMITS[TYPE_NAMES[dtype]]
    highest = float(np.finfo(dtype).max) if finite else math.inf
    return -highest, highest


def blocks(shape: Sequence[int], limit: int) -> Iterator[Block]:
    """Cuts `shape` into runs, in C order, of at most `limit` elements and at least one."""
    if math.prod(shape) <= max(limit, 1):
        yield (...,)
        return
    cut = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= max(limit, 1))
    step = max(limit // math.prod(shape[cut + 1 :]), 1)
    for *outer, start in itertools.product(*map(range, shape[:cut]), range(0, shape[cut], step)):
        yield (*(slice(i, i + 1) for i in outer), slice(start, start + step))
