"""Works out which tensor of a program stands for which of the source, and in what axis order."""

import re
from collections.abc import Collection, Iterable, Sequence
from itertools import permutations

from ..errors import ValidationError
from ..ir import Shape, Tensor
from ..passes.layout.orders import Order, identity, permuted


def stem(name: str) -> str:
    """A name without what converters add to it or change in it."""
    return re.sub(r"^(serving_default_|wa/)|:\d+$|[\W_]", "", name.rpartition(";")[2])


def name_of(tensor: Tensor) -> str:
    return tensor.source.name if tensor.source else ""


def matched_by_name(tensors: Iterable[Tensor], ours: Collection[str]) -> dict[Tensor, str]:
    """The source's name for each of the program's tensors that has the same name, or the same stem."""
    stems = {stem(name): name for name in ours}
    found = {x: name_of(x) if name_of(x) in ours else stems.get(stem(name_of(x))) for x in tensors}
    return {x: name for x, name in found.items() if name}


def paired(theirs: Sequence[str], ours: Sequence[str], what: str) -> list[str]:
    """The source's name for each of the program's inputs or outputs: by name, and then by position."""
    stems = {stem(name): name for name in ours}
    found = [name if name in ours else stems.get(stem(name)) for name in theirs]
    left = [name for name in ours if name not in found]
    if found.count(None) not in (0, len(left)) or (left and None not in found and what == "outputs"):
        raise ValidationError(f"the program has the {what} {list(theirs)}, and the source has {list(ours)}")
    return [name or left.pop(0) for name in found]


def parts_of(theirs: Sequence[str], ours: Sequence[str]) -> dict[str, str]:
    """For each output of the program that is a part of one of the source's, the name of that."""
    split = [name for name in ours if name not in theirs and f"{name}:0" in theirs and f"{name}:1" in theirs]
    return {part: name for part in theirs for name in split if re.fullmatch(re.escape(name) + r":\d+", part)}


def orders(source: Shape, stored: Shape, may_be_moved: bool = True) -> list[Order]:
    """The axis orders in which a tensor of the source could be stored with this shape, the likeliest first."""
    rank = len(source)

    def fitting(candidates: Iterable[Order]) -> list[Order]:
        return [
            order
            for order in dict.fromkeys(candidates)
            if all(
                a == b or not (type(a) is type(b) is int) for a, b in zip(permuted(source, order), stored, strict=True)
            )
        ]

    if rank != len(stored):
        return []
    plain = fitting([identity(rank)])
    if rank < 3 or (plain and not may_be_moved):
        return plain
    channels_last = (0, *range(2, rank), 1)
    return plain + fitting([channels_last]) or fitting(permutations(range(rank)) if rank <= 5 else ())
