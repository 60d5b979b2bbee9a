"""Runs a program beside its source on samples. `run` and `verify` both get their figures here."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count, takewhile
from typing import TypeAlias

import numpy as np

from ..ir import Array, Shape
from ..passes.dataflow import Dataflow
from ..samples.reading import Sample
from .decisions import Decisions
from .inputs import COPIED_EVERY, altered, without_padding
from .outputs import scores
from .sqnr import Signal, worst

# From inputs and a seed for the random ops to outputs, all in the source's names, axis order and units.
Runner: TypeAlias = Callable[[Mapping[str, Array], int], Mapping[str, Array]]
_MOST_FEATURES = 2**11


@dataclass
class Fidelity:
    sqnr: dict[str, float] = field(default_factory=dict)  # by output, or by part of one
    decisions: dict[str, Decisions] = field(default_factory=dict)  # by output

    def shortfalls(self, least: float | None) -> Iterator[str]:
        if least is not None:
            if worst(self.sqnr) < least:
                name = min(self.sqnr, key=self.sqnr.__getitem__)
                yield f"`{name}` keeps at best {self.sqnr[name]:.1f} dB, and --min-sqnr asks for {least:g}"
            yield from (f"in `{name}`, only {x}" for name, x in self.decisions.items() if _is_lost(name, x, self.sqnr))


def _is_lost(name: str, decisions: Decisions, sqnr: Mapping[str, float]) -> bool:
    """Scores that have an SQNR are held to that, since they may be no classes at all."""
    return decisions.is_lost and name not in sqnr


@dataclass
class Evaluator:
    source: Dataflow  # of the source as the converters leave it
    answer: Callable[[Sample, int], Mapping[str, Array]]  # the source's results, with a seed as for a runner
    samples: Callable[[], Iterable[Sample]]
    are_real: bool

    @property
    def _tells_offsets(self) -> bool:
        """Noise averages out over a picture or a sequence, so made-up ones all give much the same result."""
        tables = (x.shape[1:] for x in self.source.graph.inputs)
        return self.are_real or all(
            len(x) < 2 and all(type(n) is int and n <= _MOST_FEATURES for n in x) for x in tables
        )

    def signal(self, output: str = "", has_probabilities: bool = False) -> Signal:
        """A fresh one, for an output of the source or for another tensor."""
        has_probabilities |= self.source.graph.named_outputs.get(output) in self.source.probabilities
        return Signal(has_probabilities, self._tells_offsets)

    def __call__(self, run: Runner) -> Fidelity:
        outputs = scores(self.source, self.signal)
        for seed, (sample, is_copy) in enumerate(self._with_copies()):
            want, got = self.answer(sample, seed), run(sample.feeds, seed)
            real = without_padding(sample.feeds, sample.feeds.values())
            for name, score in outputs.items():
                score.add(real(whole(got, name, want[name].shape)), real(want[name]), is_copy)
        sqnr = {part: figure for score in outputs.values() for part, figure in score.figures()}
        return Fidelity(sqnr, {name: found for name, score in outputs.items() if (found := score.decisions())})

    def _with_copies(self) -> Iterator[tuple[Sample, bool]]:
        for number, sample in enumerate(self.samples(), 1):
            yield sample, False
            if self.are_real and number % COPIED_EVERY == 0 and (copy := altered(sample.feeds.values())):
                yield Sample(dict(zip(sample.feeds, copy, strict=True)), {}), True


def whole(results: Mapping[str, Array], name: str, shape: tuple[int, ...]) -> Array:
    """An output, which an integer boundary may have split into `NAME:0`, `NAME:1` and so on."""
    if name in results:
        return results[name]
    parts = [results[part] for part in takewhile(results.__contains__, (f"{name}:{i}" for i in count()))]
    axis = joining_axis([part.shape for part in parts], shape)
    return parts[0] if axis is None else np.concatenate(parts, axis)


def joining_axis(parts: Sequence[Shape], shape: Shape) -> int | None:
    """The one along which parts of these shapes make up the whole."""
    for axis, size in enumerate(shape):
        others = {(*part[:axis], *part[axis + 1 :]) for part in (*parts, shape)}
        if len(others) == 1 and sum(part[axis] for part in parts) == size:
            return axis
    return None
