"""Scores each output by what it is: values, probabilities, labels, or a selection."""

import math
import re
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from ..ir import Array, Tensor
from ..ir.sizes import symbols_in
from ..passes.dataflow import Dataflow
from .decisions import Decisions
from .sqnr import Error, Signal

_FEWEST_LOGITS = 10  # fewer columns are more often the targets of a regression
_FLIPPED = 30  # times the median error
_CLASS_NAMES = re.compile("logit|class|score|prob", re.IGNORECASE)


class Values:
    """An output that is scored by its SQNR. If it looks like the scores of classes, the best ones are counted too."""

    def __init__(self, name: str, signal: Signal, rank: int, is_selected: bool) -> None:
        self._rank = rank
        self.name, self.signal, self.errors = name, signal, list[Error]()
        self._classes: Decisions | None = None if is_selected else Decisions("top-1 classes")
        self._rare: list[Error] = []

    def add(self, got: Array, want: Array, is_copy: bool) -> None:
        if (error := self.signal.error(got, want)) is None:
            return
        self.errors.append(error)
        if not is_copy:
            self.signal.add(want)
            if (axis := self._class_axis(want)) is None:
                self._classes = None
            elif self._classes:
                self._classes.add_classes(got, want, axis)

    def allow_for(self, results: Iterable[tuple[Array, Array]], weight: float) -> None:
        """Adds an error that is too rare for the samples to show: the mean one of these results, times `weight`."""
        errors = [x for got, want in results if got.shape == want.shape and (x := self.signal.error(got, want))]
        if not errors or not weight:
            return
        self._rare.append(_weighted_sum(errors, weight / len(errors)))
        # The few flips that the samples do show count by their share, and not as the hardest samples.
        limit = _FLIPPED * np.median([x[None] for x in self.errors])
        if 0 < len(flipped := [x for x in self.errors if x[None] > limit]) <= len(self.errors) // 8:
            self._rare.append(_weighted_sum(flipped, 1 / len(self.errors)))
            self.errors = [x for x in self.errors if x[None] <= limit]

    def _class_axis(self, want: Array) -> int | None:
        if want.dtype.kind != "f" or want.ndim < 2 or not want.size:
            return None
        # With four axes, the channels of a picture are classes, and the rows of attention are not.
        if self.signal.has_probabilities and want.min() >= 0 and want.max() <= 1:
            summing = (axis for axis in (-1, 1)[want.ndim > 3 :] if np.allclose(want.sum(axis), 1, atol=1e-2))
            return next(summing, -1 if want.ndim == 2 else None)
        are_logits = self._rank == 2 and (want.shape[-1] >= _FEWEST_LOGITS or _CLASS_NAMES.search(self.name))
        return -1 if want.shape[-1] > 1 and (are_logits or "logits" in self.name) else None

    def figures(self) -> Iterator[tuple[str, float]]:
        parts = self.signal.parts(self.errors)
        for error in self._rare:
            parts = list(map(min, parts, self.signal.parts([error])))
        for i, figure in enumerate(parts, 1):
            yield f"{self.name} (part {i} of {len(parts)})" if len(parts) > 1 else self.name, figure

    def decisions(self) -> Decisions | None:
        are_classes = self.signal.has_probabilities or not self.signal.is_uneven()
        return self._classes if self._classes and self._classes.total and are_classes else None


def _weighted_sum(errors: list[Error], weight: float) -> Error:
    axes = [axis for axis in errors[0] if len({len(x.get(axis, ())) for x in errors}) == 1]
    return {axis: weight * np.sum([x[axis] for x in errors], 0) for axis in axes}


class Labels:
    """An output that is right or wrong, element by element."""

    def __init__(self, what: str = "labels") -> None:
        self._decisions = Decisions(what)

    def add(self, got: Array, want: Array, is_copy: bool) -> None:
        if not is_copy:
            self._add(got, want)

    def _add(self, got: Array, want: Array) -> None:
        self._decisions.add_labels(got, want)

    def figures(self) -> Iterator[tuple[str, float]]:
        return iter(())

    def decisions(self) -> Decisions | None:
        return self._decisions


class Exact(Labels):
    """Integers that depend on no float, and so are worth a word only if they differ."""

    def decisions(self) -> Decisions | None:
        return self._decisions if self._decisions.share < 1 else None


class Lengths(Labels):
    """A signal whose length the model chooses, such as speech. One close call shifts all that follows."""

    def __init__(self) -> None:
        super().__init__("lengths")

    def _add(self, got: Array, want: Array) -> None:
        self._decisions.add_length(got.size, want.size)


class Selection(Labels):
    """What is kept of many candidates, such as boxes. One close call may reorder all of it."""

    def __init__(self, is_list_of_rows: bool) -> None:
        super().__init__("kept rows")
        self._is_list_of_rows = is_list_of_rows

    def _add(self, got: Array, want: Array) -> None:
        add = self._decisions.add_rows if want.dtype.kind == "f" else self._decisions.add_selection
        add(*map(self._rows, (got, want)))

    def _rows(self, array: Array) -> Array:
        if array.ndim < 2 or not array.size:
            return array.reshape(-1, 1)
        if array.dtype.kind == "f" or self._is_list_of_rows:
            return array.reshape(-1, array.shape[-1])
        return np.stack([np.arange(array.size) // array.shape[-1], array.ravel()], 1)


Score = Values | Labels


def scores(flow: Dataflow, signal: Callable[[str], Signal]) -> dict[str, Score]:
    """Makes an empty score for each output of the source, which `flow` describes."""
    decided = {x for x in flow.from_floats if x.dtype == "bool"} | flow.choices
    decided |= flow.computed_from(decided)
    selected = {x for op in flow.ops if flow.ranks(op) and not flow.has(op, "finds_index") for x in op.outputs}
    selected &= flow.from_floats
    selected |= flow.computed_from(selected)
    chosen, given = flow.computed_from(flow.choices), set(symbols_in(n for x in flow.graph.inputs for n in x.shape))

    def score(name: str, x: Tensor) -> Score:
        is_float, ragged = x.dtype[0] == "f", [not given.issuperset(symbols_in([size])) for size in x.shape]
        rows = math.prod(x.shape[:-1] if is_float and len(x.shape) > 1 else x.shape)
        if is_float and x in chosen and len(ragged) > 1 and ragged[-1]:
            return Lengths()
        if x in selected and (any(ragged) or rows != 1):
            return Selection(any(ragged))
        if is_float and x in chosen and any(ragged):
            return Lengths()
        if x in decided and (not is_float or x not in flow.signal):
            return Labels()
        if is_float or x in flow.from_floats:
            return Values(name, signal(name), len(x.shape), x in selected)
        return Exact("values")

    return {name: score(name, x) for name, x in flow.graph.named_outputs.items()}
