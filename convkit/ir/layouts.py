"""How an image lies in a device's memory: the order of its axes, and the blocks that some of them are cut into."""

import math
import re
from typing import NamedTuple

import numpy as np

from .dtypes import Array

_AXES = "NHWC"
_LARGEST_BLOCK = 4096


class Stride(NamedTuple):
    """Index i of an axis lies i // block * outer + i % block * inner elements from the start."""

    block: int
    outer: int
    inner: int

    def offset(self, index: int) -> int:
        return index // self.block * self.outer + index % self.block * self.inner


class Layout(NamedTuple):
    """`NCHW32c` is [N, C / 32, H, W, 32]. The last block of an axis is filled up with values that mean nothing."""

    order: tuple[int, ...] = ()  # of the axes, slowest first; empty for the order of the tensor's own shape
    blocks: tuple[tuple[int, int], ...] = ()  # the axis and the size of each, slowest first

    @classmethod
    def named(cls, name: str) -> "Layout":
        """Takes TensorRT's `NC/32HW32` too. Raises a ValueError if the name is no layout."""
        own = re.sub(r"^(\w*)([NHWC])/(\d+)([NHWC]*)\3$", lambda m: f"{m[1]}{m[2]}{m[4]}{m[3]}{m[2].lower()}", name)
        parts = re.fullmatch(r"([NHWC]{4})((?:[1-9][0-9]{0,8}[nhwc])*)", own)
        sizes = re.findall(r"(\d+)(.)", parts[2] if parts else "")
        blocks = tuple((_AXES.index(letter.upper()), int(size)) for size, letter in sizes if size != "1")
        if not parts or len(set(parts[1])) < 4 or len(dict(blocks)) < len(blocks):
            raise ValueError(f"`{name}` is not a layout; write the four axes and then their blocks, as in NCHW32c")
        if math.prod(size for _, size in blocks) > _LARGEST_BLOCK:
            raise ValueError(f"a block of the layout `{name}` has more than {_LARGEST_BLOCK} elements")
        return PLAIN if parts[1] == _AXES and not blocks else cls(tuple(map(_AXES.index, parts[1])), blocks)

    @property
    def name(self) -> str:
        outer = "".join(_AXES[axis] for axis in self.order) or _AXES
        return outer + "".join(f"{size}{_AXES[axis].lower()}" for axis, size in self.blocks)

    def block_sizes(self, rank: int) -> list[int]:
        return [dict(self.blocks).get(axis, 1) for axis in range(rank)]

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        counts = [-(-size // block) for size, block in zip(shape, self.block_sizes(len(shape)), strict=True)]
        return (*(counts[axis] for axis in self.order or range(len(shape))), *(size for _, size in self.blocks))

    def stored_strides(self, shape: tuple[int, ...]) -> list[int]:
        """In elements, for each axis of the stored shape."""
        stored = self.stored_shape(shape)
        return [math.prod(stored[i + 1 :]) for i in range(len(stored))]

    def strides(self, shape: tuple[int, ...]) -> list[Stride]:
        """For each axis of the tensor's own shape."""
        rank, steps = len(shape), self.stored_strides(shape)
        outer = dict(zip(self.order or range(rank), steps, strict=False))
        inner = {axis: step for (axis, _), step in zip(self.blocks, steps[rank:], strict=True)}
        return [Stride(size, outer[i], inner.get(i, outer[i])) for i, size in enumerate(self.block_sizes(rank))]

    def positions(self, shape: tuple[int, ...]) -> Array:
        """Where each element lies, in elements from the start."""
        axes = zip(self.strides(shape), shape, strict=True)
        along = ([stride.offset(i) for i in range(size)] for stride, size in axes)
        return sum(np.ix_(*along), np.zeros((), np.int64))


PLAIN = Layout()
