"""Holds a converted decoder to its source, over real token sequences."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ..errors import ValidationError
from ..fidelity.tokens import TokenAgreement
from ..ir import Array, Graph
from ..samples.reading import Sample
from .fixed_cache import LOGITS, POSITIONS, TOKENS
from .source import Arrays, SourceDecoder, Step
from .texts import Text

DECODE, CROSS_ATTENTION, MASK = "decode", "cross_attention", "mask"
Run: TypeAlias = Callable[[Arrays], Arrays]  # a signature, from its inputs to its outputs by name
_SAME_KL, _SAME_CACHE = 0.1, 1 / 300  # between two runs of a source; without a causal mask they differ far more
_MOST_NOISE = 4  # times what a source's own quantization changes
TRIED_TOKENS, _VALIDATED_TOKENS, _DECODED_TOKENS = 4, 48, 2
_MOST_EXCESS, _ROUNDING = 4, 1e-7  # as powers: of the measured graph's error, and of the source's values


class Reference(NamedTuple):
    """What the source gives for a text."""

    text: Text
    logits: Array  # [tokens, vocabulary]
    past: Arrays

    @property
    def others(self) -> Arrays:
        return {**self.text.others, **self.past}


class Judge:
    def __init__(self, source: SourceDecoder, context: int) -> None:
        self.source, self.context, self.caches = source, context, source.roles.caches

    def takes_chunks(self, text: Text) -> bool:
        """Whether the source is right for several tokens after a past. Some exports have no causal mask there."""
        tokens = text.tokens[None, :TRIED_TOKENS]
        if isinstance((self.source.roles.tokens.shape or ())[1], int) or self.context < TRIED_TOKENS:
            return False
        want = self.source.run_in_steps(tokens, text.others)
        try:
            got = self.source.run(tokens[:, 1:], text.others, self.source.run(tokens[:, :1], text.others).past)
        except ValidationError:
            return False
        if got.logits.shape != want.logits[:, 1:].shape:
            return False
        allowed = np.array([_SAME_KL, *[_SAME_CACHE] * len(self.caches)])
        differences = self._differences(got, want)
        if (differences < allowed).all():
            return True
        if not self.source.roles.takes_batches:
            return False
        # A source that quantizes as it runs picks one scale for all the tokens of a call. Other rows in the batch
        # move that scale as a chunk does, with no help from attention.
        rows = np.concatenate([np.c_[tokens[:, :1], np.roll(tokens[:, 1:], i)] for i in range(TRIED_TOKENS - 1)])
        noise = self._differences(self.source.run_in_steps(rows, text.others), want)
        return bool((differences < allowed + _MOST_NOISE * noise).all())

    def _differences(self, got: Step, want: Step) -> Array:
        """For the first row: the KL divergence after the first token, and each cache's relative squared error."""
        agreement = TokenAgreement()
        agreement.add(got.logits[0, 1 - TRIED_TOKENS :], want.logits[0, 1:])
        pasts = ((got.past[x.past.name][:1], want.past[x.past.name]) for x in self.caches)
        return np.array([agreement.kl, *(_power(ours - theirs) / (_power(theirs) or 1) for ours, theirs in pasts)])

    def reference(self, text: Text, in_steps: bool) -> Reference:
        step = (self.source.run_in_steps if in_steps else self.source.run)(text.tokens[None], text.others)
        return Reference(text, step.logits[0], step.past)

    def samples(self, reference: Reference, longest: int) -> Iterator[Sample]:
        """Feeds with the source's logits: in the middle of a text, and at the end of a cache that repeats the text."""
        tokens = reference.text.tokens
        start = len(tokens) // 4
        chunks = {start: tokens[start:][: min(longest, _VALIDATED_TOKENS)], self.context - 1: tokens[-1:]}
        answers = {position: self._logits(reference, chunk, position) for position, chunk in chunks.items()}
        self.source.oracle.release()
        feeds = {**reference.others, **self._full_buffers(reference)}
        for position, logits in answers.items():
            yield Sample(feeds | call(chunks[position], position), {LOGITS: logits}, is_given=True)

    def _logits(self, reference: Reference, tokens: Array, position: int) -> Array:
        past = {x.past.name: _repeated(reference.past[x.past.name], x.axis, position) for x in self.caches}
        return self.source.run(tokens[None], reference.text.others, past | self._cross(reference)).logits

    def _full_buffers(self, reference: Reference) -> dict[str, Array]:
        pasts = ((x, reference.past[x.past.name].astype(np.float32, copy=False)) for x in self.caches)
        return {x.name: _repeated(past, x.axis, self.context) for x, past in pasts}

    def calls(self, text: Text, longest: int) -> Iterator[Arrays]:
        """The feeds that take a text through a decoder, each with the source's own cache."""
        if longest > 1 and not self.source.roles.cross:
            yield {**text.others, **self.buffers(), **call(text.tokens, 0)}
            return
        reference = self.reference(text, in_steps=longest == 1)
        buffers = self._full_buffers(reference)
        for start in range(0, len(text.tokens), longest):
            yield {**reference.others, **buffers, **call(text.tokens[start : start + longest], start)}

    def buffers(self) -> dict[str, Array]:
        """Empty caches."""
        return {x.name: np.broadcast_to(np.float32(0), x.shape(self.context)) for x in self.caches}

    def _cross(self, reference: Reference) -> dict[str, Array]:
        return {name: reference.past[name] for name in self.source.roles.cross if name in reference.past}

    def run(self, run: Run, reference: Reference, longest: int) -> Step:
        """Runs a graph that gives the logits of every token over the text."""
        tokens, logits, buffers = reference.text.tokens, list[Array](), self.buffers()
        for start in range(0, len(tokens), longest):
            outputs = run({**reference.others, **buffers, **call(tokens[start : start + longest], start)})
            logits.append(outputs[LOGITS][0])
            buffers = {name: outputs[name] for name in buffers}
        return Step(np.concatenate(logits), self._filled(buffers, len(tokens)))

    def check_signatures(self, runs: Sequence[tuple[str, int, Run]], reference: Reference, measured: Step) -> None:
        """Runs each signature in turn on a cache that they fill. `runs` has their keys and lengths, and decode last.

        They must be as close to the source as the graph that they were specialized from, which gave `measured`.
        """
        tokens, buffers, position = reference.text.tokens, self.buffers(), 0
        for key, length, run in [*runs, *[runs[-1]] * (_DECODED_TOKENS - 1)]:
            position = max(min(position, len(tokens) - length), 0)
            real = min(length, len(tokens) - position)  # an app pads a short chunk
            chunk = np.pad(tokens[position : position + real], (0, length - real))
            outputs, span = run({**reference.others, **buffers, **call(chunk, position)}), position + real
            buffers = {name: outputs[name] for name in buffers}
            for name, got in self._filled(buffers, span).items():
                axis = next(x.axis for x in self.caches if x.past.name == name)
                got, ours, theirs = (np.moveaxis(x, axis, 0) for x in (got, measured.past[name], reference.past[name]))
                _check(key, name, got, ours, theirs, 0)
            if LOGITS in outputs:
                _check(key, LOGITS, outputs[LOGITS][0], measured.logits, reference.logits, position)
            position = span

    def _filled(self, buffers: Arrays, length: int) -> dict[str, Array]:
        return {x.past.name: _first(buffers[x.name], x.axis, length).copy() for x in self.caches}


def fed(graph: Graph, feeds: Arrays) -> list[Array]:
    """The inputs of a signature. No op reads the mask of a bundle."""
    return [np.zeros(list(map(int, x.shape)), bool) if n == MASK else feeds[n] for n, x in graph.named_inputs.items()]


def call(tokens: Array, position: int) -> dict[str, Array]:
    return {TOKENS: tokens[None].astype(np.int32), POSITIONS: np.arange(len(tokens), dtype=np.int32) + position}


def _check(key: str, name: str, got: Array, measured: Array, want: Array, position: int) -> None:
    """Each has a row for each position, and those of `got` start at `position`."""
    want, axes = want.astype(np.float32, copy=False), tuple(range(1, want.ndim))
    allowed = _MOST_EXCESS * np.square(measured - want).mean(axes).max() + _ROUNDING * _power(want)
    errors = np.square(got - want[position : position + len(got)]).mean(axes)
    if not errors.max() <= allowed:
        raise ValidationError(
            f"the signature `{key}` is wrong: `{name}` at position {position + np.argmax(errors)} is off by "
            f"{np.sqrt(errors.max()):.3g}, and the tolerance is {np.sqrt(allowed):.3g}"
        )


def _repeated(array: Array, axis: int, length: int) -> Array:
    return np.asarray(array.take(np.arange(length), axis, mode="wrap"))


def _first(array: Array, axis: int, length: int) -> Array:
    return array[(slice(None),) * axis + (slice(length),)]


def _power(array: Array) -> float:
    return float(np.square(array, dtype=np.float32).mean())
