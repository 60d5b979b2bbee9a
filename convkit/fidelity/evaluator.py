"""Runs a program beside its source on samples. `run` and `verify` both get their figures here."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count, takewhile
from typing import TypeAlias

import numpy as np

from ..ir import Array, Shape
from ..passes.dataflow import Dataflow
from ..samples.reading import Sample
from .decisions import Decisions
from .flips import Flips
from .inputs import COPIED_EVERY, altered, without_padding
from .made_up import constant_offset, realistic
from .outputs import Values, scores
from .softmax import BEFORE_SOFTMAX, Logits, final_logits
from .sqnr import Signal, worst

# From inputs and a seed for the random ops to outputs, all in the source's names, axis order and units.
# It may add the program's `final_logits`.
Runner: TypeAlias = Callable[[Mapping[str, Array], int], Mapping[str, Array]]
_MOST_FEATURES = 2**11
_FEWEST_REAL, _FEWEST_MADE_UP = 8, 16  # samples that tell an offset from a signal
_MADE_UP = "accuracy was measured on random inputs, and may be far lower on real ones: pass a few dozen with --data"


@dataclass
class Fidelity:
    """The figures of one program."""

    sqnr: dict[str, float] = field(default_factory=dict)  # by output, or by part of one
    decisions: dict[str, Decisions] = field(default_factory=dict)  # by output
    kl: float | None = None  # of a decoder: the mean divergence of its next token from the source's, in nats
    notes: list[str] = field(default_factory=list)  # on how far the figures can be trusted

    @property
    def binding(self) -> dict[str, float]:
        """The figures that are held to the least SQNR. Of probabilities and their logits, that is the higher one."""
        pairs = [(name.removesuffix(BEFORE_SOFTMAX), name) for name in self.sqnr if name.endswith(BEFORE_SOFTMAX)]
        lower = {min(pair, key=self.sqnr.__getitem__) for pair in pairs if pair[0] in self.sqnr}
        return {name: figure for name, figure in self.sqnr.items() if name not in lower}

    def shortfalls(self, least: float | None) -> Iterator[str]:
        if least is not None:
            if worst(binding := self.binding) < least:
                name = min(binding, key=binding.__getitem__)
                yield f"`{name}` has an SQNR of at best {binding[name]:.1f} dB, and --min-sqnr asks for {least:g}"
            yield from (f"in `{name}`, only {x}" for name, x in self.decisions.items() if _is_lost(name, x, self.sqnr))


def _is_lost(name: str, decisions: Decisions, sqnr: Mapping[str, float]) -> bool:
    """Scores that have an SQNR are held to that, since they may be no classes at all."""
    return decisions.is_lost and name not in sqnr


@dataclass
class Evaluator:
    """Measures programs against one source, on the same samples."""

    source: Dataflow  # of the source as the converters leave it
    answer: Callable[[Sample, int], Mapping[str, Array]]  # the source's results, with a seed as for a runner
    samples: Callable[[], Iterable[Sample]]
    are_real: bool

    def __post_init__(self) -> None:
        self._tells_offsets = True
        if not self.are_real:
            made_up, graph = list(self.samples()), self.source.graph
            are_many = len(made_up) >= _FEWEST_MADE_UP
            made_up = realistic(graph, self.source.table, made_up, varies_channels=are_many)
            self.samples = lambda: made_up
            # A large model gets few samples, and gives much the same result for all pictures or sequences of noise.
            self._tells_offsets = are_many or all(_is_table(x.shape) for x in graph.inputs)

    def signal(self, output: str = "", has_probabilities: bool = False) -> Signal:
        """Makes an empty `Signal`, for an output of the source or for another tensor."""
        tensor = self.source.graph.named_outputs.get(output)
        has_probabilities |= tensor in self.source.probabilities
        if self._tells_offsets or has_probabilities or tensor is None:
            return Signal(has_probabilities, self._tells_offsets)
        return Signal(tells_offsets=False, offset=constant_offset(self.source, tensor))

    def __call__(self, run: Runner, decided_from: Callable[[], list[Array]] | None = None) -> Fidelity:
        """`decided_from` gives the operands of the program's `deciding_ops` in its latest run."""
        outputs, operands, samples = scores(self.source, self.signal), list[list[Array]](), 0
        names = final_logits(self.source.graph, self.source.table)
        logits = {name: Logits(self.signal(), self.signal(has_probabilities=True)) for name in names}
        for seed, (sample, is_copy) in enumerate(self._with_copies()):
            want, got = self.answer(sample, seed), run(sample.feeds, seed)
            real = without_padding(sample.feeds, sample.feeds.values())
            for name, score in outputs.items():
                score.add(real(whole(got, name, want[name].shape)), real(want[name]), is_copy)
            for name in filter(got.__contains__, logits):
                output = name.removesuffix(BEFORE_SOFTMAX)
                logits[name].add(real(got[name]), real(got[output]), real(want[output]), is_copy)
            if not is_copy:
                samples += 1
                operands.append(decided_from() if decided_from and self._flips.covers(samples) else [])
        for name, score in outputs.items():
            if isinstance(score, Values) and any(operands):
                score.allow_for(((a[name], b[name]) for a, b in self._flips.results), self._flips.weight(operands))
        sqnr = {part: figure for score in outputs.values() for part, figure in score.figures()}
        sqnr |= {name: figure for name, score in logits.items() if (figure := score.figure()) is not None}
        decisions = {name: found for name, score in outputs.items() if (found := score.decisions())}
        return Fidelity(sqnr, decisions, notes=list(self._caveats(samples)))

    @cached_property
    def _flips(self) -> Flips:
        names = [name for name, score in scores(self.source, self.signal).items() if isinstance(score, Values)]
        return Flips(self.source, self.samples, names)

    def _caveats(self, samples: int) -> Iterator[str]:
        if not self.are_real:
            yield _MADE_UP
        elif samples < _FEWEST_REAL:
            yield (
                f"with only {samples} sample{'' if samples == 1 else 's'}, the accuracy on other inputs is unknown, "
                f"and the file may be useless: pass --data with at least {_FEWEST_REAL}, and ideally a few dozen"
            )

    def _with_copies(self) -> Iterator[tuple[Sample, bool]]:
        for number, sample in enumerate(self.samples(), 1):
            yield sample, False
            if self.are_real and number % COPIED_EVERY == 0 and (copy := altered(sample.feeds.values())):
                yield Sample(dict(zip(sample.feeds, copy, strict=True)), {}), True


def _is_table(shape: Shape) -> bool:
    return len(shape) < 3 and all(type(size) is int and size <= _MOST_FEATURES for size in shape[1:])


def whole(results: Mapping[str, Array], name: str, shape: tuple[int, ...]) -> Array:
    """Joins an output that an integer boundary may have split into `NAME:0`, `NAME:1` and so on."""
    if name in results:
        return results[name]
    parts = [results[part] for part in takewhile(results.__contains__, (f"{name}:{i}" for i in count()))]
    axis = joining_axis([part.shape for part in parts], shape)
    return parts[0] if axis is None else np.concatenate(parts, axis)


def joining_axis(parts: Sequence[Shape], shape: Shape) -> int | None:
    """The axis along which parts of these shapes make up the whole."""
    for axis, size in enumerate(shape):
        others = {(*part[:axis], *part[axis + 1 :]) for part in (*parts, shape)}
        if len(others) == 1 and sum(part[axis] for part in parts) == size:
            return axis
    return None
