"""Plans an arena: an aligned offset for each tensor, such that tensors which live at the same time stay apart."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ...ir import Array, Tensor

Step: TypeAlias = tuple[Iterable[Tensor | None], Iterable[Tensor]]  # what it reads, and what it writes
Lifetimes: TypeAlias = Mapping[Tensor, tuple[int, int]]  # the first and the last step that need a tensor
Block: TypeAlias = dict[Tensor, int]  # tensors that are views of one another, with their offsets in the block

_MOST_RETRIES = 24


class MemoryPlan(NamedTuple):
    offsets: dict[Tensor, int]
    size: int
    peak: int  # of the bytes that are live at one step, which no plan can go below


def lifetimes(steps: Sequence[Step], early: Iterable[Tensor] = (), late: Iterable[Tensor] = ()) -> Lifetimes:
    """The lifetime of each non-constant tensor. `early` ones exist before the first step, and `late` ones stay."""
    touches = [(0, x) for x in early] + [(i, x) for i, step in enumerate(steps) for side in step for x in side]
    spans: dict[Tensor, tuple[int, int]] = {}
    for i, x in touches + [(max(len(steps) - 1, 0), x) for x in late]:
        if x and not x.is_constant:
            spans[x] = (spans.get(x, (i,))[0], i)
    return spans


def plan_memory(lives: Lifetimes, alignment: Callable[[Tensor], int], views: Collection[Block] = ()) -> MemoryPlan:
    """Places each block at the lowest offset that is free, largest first, and retries with the topmost one first."""
    viewed = {x for block in views for x in block}
    blocks = [*views, *({x: 0} for x in lives if x not in viewed)]
    if not blocks:
        return MemoryPlan({}, 0, 0)
    boxes = [np.array([(at, at + x.nbytes, *lives[x]) for x, at in block.items()], np.int64) for block in blocks]
    steps = [int(np.lcm.reduce([alignment(x) for x in block])) for block in blocks]
    extents, peak = np.array([box[:, 1].max() for box in boxes]), _peak(boxes)
    order = sorted(range(len(blocks)), key=lambda i: (-extents[i], boxes[i][:, 2].min()))
    best = bases = _placed(boxes, steps, order)
    for _ in range(_MOST_RETRIES):
        if (best + extents).max() <= 1.01 * peak:
            break
        topmost = int((bases + extents).argmax())
        order = [topmost, *(i for i in order if i != topmost)]
        bases = _placed(boxes, steps, order)
        best = min(best, bases, key=lambda trial: (trial + extents).max())
    offsets = {x: int(base) + at for block, base in zip(blocks, best, strict=True) for x, at in block.items()}
    return MemoryPlan(offsets, int((best + extents).max()), peak)


def first_fit(lives: Lifetimes, alignment: int) -> MemoryPlan:
    """Places each tensor at the lowest offset that is free, in the order given."""
    boxes = [np.array([(0, x.nbytes, *life)], np.int64) for x, life in lives.items()]
    offsets = dict(zip(lives, _placed(boxes, [alignment] * len(boxes), list(range(len(boxes)))).tolist(), strict=True))
    return MemoryPlan(
        offsets, max((at + x.nbytes for x, at in offsets.items()), default=0), _peak(boxes) if boxes else 0
    )


def _placed(boxes: list[Array], steps: list[int], order: list[int]) -> Array:
    """The offset of each block, placed in order.

    A box has a row for each tensor of a block: its first byte, its end, and its first and last step.
    """
    bases, taken = np.zeros(len(boxes), np.int64), np.empty((0, 4), np.int64)
    for i in order:
        box = boxes[i]
        own, other = np.nonzero((box[:, 2, None] <= taken[:, 3]) & (taken[:, 2] <= box[:, 3, None]))
        # A base strictly between such a pair of numbers would make two tensors overlap.
        barred = zip((taken[other, 0] - box[own, 1]).tolist(), (taken[other, 1] - box[own, 0]).tolist(), strict=True)
        base = 0
        for low, high in sorted(barred):
            if low < base < high:
                base = -(-high // steps[i]) * steps[i]
        bases[i], taken = base, np.concatenate([taken, box + np.array([base, base, 0, 0])])
    return bases


def _peak(boxes: list[Array]) -> int:
    live = np.zeros(max(box[:, 3].max() for box in boxes) + 1, np.int64)
    for box in boxes:
        reached = np.zeros_like(live)  # how far into the block each step's bytes are counted already
        for start, end, first, last in sorted(box.tolist()):
            during = slice(first, last + 1)
            live[during] += np.maximum(end - np.maximum(reached[during], start), 0)
            reached[during] = np.maximum(reached[during], end)
    return int(live.max())
