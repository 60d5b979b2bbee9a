"""Runs a decoder in ONNX Runtime as an app would: some tokens at a time, each time on the cache of the last."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np

from ..errors import ValidationError
from ..frontend.graphs import Port
from ..frontend.reader import Model
from ..ir import NUMPY_TYPES, Array
from ..validate import NoAnswer, Oracle
from .roles import Roles, without_ring_buffers

Arrays: TypeAlias = Mapping[str, Array]


class Step(NamedTuple):
    logits: Array  # [batch, tokens, vocabulary]
    past: Arrays  # for the next step, by the names of the source's inputs


class SourceDecoder:
    def __init__(self, model: Model, roles: Roles) -> None:
        self.roles, self.oracle = roles, Oracle(without_ring_buffers(model))

    @cached_property
    def first_inputs(self) -> list[Port]:
        """What the first step needs besides tokens. A merged decoder works out the encoder's keys and values itself."""
        return [port for port in self.roles.others if not (self.roles.switch and port.name in self.roles.cross)]

    def feeds(self, tokens: Array, others: Arrays, past: Arrays | None = None) -> dict[str, Array]:
        """`tokens` is [batch, length]."""
        roles, (batch, length) = self.roles, tokens.shape
        start = self._length(past)
        values = [(roles.tokens, tokens), (roles.mask, np.ones((batch, start + length)))]
        values += [(roles.switch, np.full([1] * len(roles.switch.shape or ()), bool(past)))] if roles.switch else []
        for port in roles.positions:
            positions = np.arange(start, start + length)
            values.append((port, np.tile(positions, (batch, 1)) if len(port.shape or ()) == 2 else positions))
        if not past:
            values += [(cache.past, np.zeros(cache.shape(0, batch))) for cache in roles.caches]
            unused = (port for port in roles.others if port not in self.first_inputs)
            values += [(port, np.zeros([n if isinstance(n, int) else 1 for n in port.shape or ()])) for port in unused]
        return {
            **{port.name: x.astype(NUMPY_TYPES[str(port.dtype)]) for port, x in values if port},
            **others,
            **(past or {}),
        }

    def _length(self, past: Arrays | None) -> int:
        cache = self.roles.caches[0]
        return int(past[cache.past.name].shape[cache.axis]) if past else 0

    def run(self, tokens: Array, others: Arrays, past: Arrays | None = None) -> Step:
        roles, (batch, length), start = self.roles, tokens.shape, self._length(past)
        try:
            outputs = self.oracle.with_fallback(lambda: self.oracle.run(self.feeds(tokens, others, past)))
        except NoAnswer as error:
            raise ValidationError(f"the source does not run on {length} tokens at position {start}: {error}") from None
        cross = {name: past[name] if past else outputs[x] for name, x in roles.cross.items()} if roles.switch else {}
        grown = {cache.past.name: outputs[cache.present] for cache in roles.caches}
        if any(grown[x.past.name].shape[x.axis] != start + length for x in roles.caches):
            raise ValidationError("--context needs each present output to be its past input with the new tokens added")
        return Step(outputs[roles.logits].reshape(batch, -1, outputs[roles.logits].shape[-1]), grown | cross)

    def with_cross_sizes(self, tokens: Array, others: Arrays) -> Roles:
        """The roles, with fixed sizes for an encoder's keys and values if the encoder's output has them."""
        roles, sizes = self.roles, [n for port in self.first_inputs for n in (port.shape or ())[1:]]
        if not (roles.switch and roles.cross and all(isinstance(n, int) for n in sizes)):
            return roles
        past = self.run(tokens, others).past
        ports = [x._replace(shape=past[x.name].shape) if x.name in roles.cross else x for x in roles.others]
        return replace(roles, others=ports)

    def run_in_steps(self, tokens: Array, others: Arrays) -> Step:
        """The same as `run` from the start, but one token at a time."""
        logits, past = list[Array](), None
        for i in range(tokens.shape[1]):
            own, past = self.run(tokens[:, i : i + 1], others, past)
            logits.append(own)
        return Step(np.concatenate(logits, 1), past or {})

    def generate(self, start: Array, others: Arrays, length: int, random: np.random.Generator) -> Array:
        """Samples from the model's own distribution, from one `start` token for each row."""
        tokens, past = [start[:, None]], None
        for _ in range(length - 1):
            logits, past = self.run(tokens[-1], others, past)
            scores = np.nan_to_num(logits[:, -1].astype(np.float32))
            totals = np.exp(scores - scores.max(1, keepdims=True)).cumsum(1)
            tokens.append((totals < random.random((len(totals), 1)) * totals[:, -1:]).sum(1, keepdims=True))
        return np.concatenate(tokens, 1)
