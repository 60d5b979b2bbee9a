"""Counts the decisions that a program shares with its source: labels, top classes and kept rows."""

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from ..ir import Array

_FEWEST = 30  # decisions that tell a share
_LEAST_SHARE = 0.5
_SURE = 0.5  # the probability of the best class
_SAME_ROW = 0.15  # of the distance between rows
_SAME_LENGTH = 0.05  # of the length
_MOST_PAIRS = 2**24


@dataclass
class Decisions:
    """How many of an output's labels, classes or rows agree with the source's."""

    what: str  # in the plural
    agreed: int = 0
    total: int = 0
    unsure: int = 0  # those that are close calls in the source itself
    _answers: set[float] = field(default_factory=set, repr=False, compare=False)  # enough to see that there are two

    @property
    def share(self) -> float:
        return self.agreed / self.total if self.total else 1.0

    @property
    def is_lost(self) -> bool:
        """Whether most of them differ, beyond what chance could explain."""
        return self.share + 1 / math.sqrt(self.total or 1) < _LEAST_SHARE

    def __str__(self) -> str:
        if not self.total:
            return f"the samples give no {self.what}, so their agreement is not measured"
        percent = math.floor(1000 * self.share) / 10
        text = f"{self.agreed} of {self.total} {self.what} agree ({percent:g}%)"
        if self.total < _FEWEST:
            return f"{text}, which is too few to tell"
        if len(self._answers) == 1:
            return f"{text}, but the source always gives the same one, so these samples cannot tell"
        if 2 * self.unsure > self.total:
            return f"{text}, but the source is too unsure of these samples to tell"
        return text

    def add_labels(self, got: Array, want: Array) -> None:
        self._count(np.count_nonzero(got == want) if got.shape == want.shape else 0, got.size, want.size)
        self._answers.update((float(want.min()), float(want.max())) if want.size else ())

    def add_classes(self, got: Array, want: Array, axis: int) -> None:
        """Counts top-1 classes, from probabilities or logits. A single column is the probability of one of two."""
        if got.shape != want.shape or not want.size:
            return self._count(0, 0, want.size // max(want.shape[axis], 1))
        if want.shape[axis] == 1:
            return self.add_labels(got > _SURE, want > _SURE)
        self.add_labels(got.argmax(axis), want.argmax(axis))
        with np.errstate(all="ignore"):
            best = want.max(axis, keepdims=True)
            is_probability = want.min() >= 0 and best.max() <= 1
            best = best if is_probability else 1 / np.exp(want - best).sum(axis)
        self.unsure += int(np.count_nonzero(best < _SURE))

    def add_length(self, got: int, want: int) -> None:
        self._count(int(abs(got - want) <= _SAME_LENGTH * want), 1, 1)

    def add_selection(self, got: Array, want: Array) -> None:
        """Counts the shared rows of indices or labels, in any order."""
        ours, theirs = (Counter(map(tuple, x.tolist())) for x in (got, want))
        self._count((ours & theirs).total(), len(got), len(want))

    def add_rows(self, got: Array, want: Array) -> None:
        """Counts the rows of floats, such as boxes, that the program has one close to, in any order."""
        if not len(got) or not len(want) or got.shape[1] != want.shape[1]:
            return self._count(0, len(got), len(want))
        centre = want.mean(0, np.float64) * (len(want) > 1)
        got, want = got - centre, want - centre
        sizes = np.square(want).sum(1)
        steps = range(0, len(want), block := max(_MOST_PAIRS // len(got), 1))
        nearest = np.concatenate([(np.square(got).sum(1) - 2 * want[i : i + block] @ got.T).min(1) for i in steps])
        limit = _SAME_ROW**2 * (sizes.mean() or np.square(centre).sum())
        self._count(min(int(np.count_nonzero(nearest + sizes <= limit)), len(got)), len(got), len(want))

    def _count(self, agreed: int | np.integer, ours: int, theirs: int) -> None:
        self.agreed += int(agreed)
        self.total += max(ours, theirs)
