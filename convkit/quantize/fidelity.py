"""Measures a quantized network against the float one."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from ..graph import Array, Tensor
from .calibration import Inputs
from .network import Change, Network, Values
from .scoring import Scoring

Decibels: TypeAlias = dict[Tensor, float]
Run: TypeAlias = Callable[[Inputs, Values], Iterable[tuple[Tensor, Array]]]  # gets the float results and choices
_MASK_NAMES = ("attention_mask", "input_mask")


def real_tokens(network: Network, sample: Inputs) -> Array | None:
    """Where an attention mask is set. Results at padding mean nothing, and are chaotic even in float."""
    masks = (x for name, x in zip(network.graph.input_names, sample, strict=True) if name.endswith(_MASK_NAMES))
    return next((mask == 1 for mask in masks if mask.ndim == 2 and (mask == 1).any()), None)


class Noise:
    """The SQNR of tensors: their mean signal against their mean error on the quarter of the samples that is worst.

    Inputs in the field vary more than a few dozen samples do, and the hard ones are where a model gives way.
    """

    def __init__(self) -> None:
        self.signals: dict[Tensor, list[float]] = {}
        self.errors: dict[Tensor, list[float]] = {}

    def add(self, tensor: Tensor, got: Array, want: Array, tokens: Array | None = None) -> None:
        if tokens is not None and got.shape == want.shape and want.shape[: tokens.ndim] == tokens.shape:
            got, want = got[tokens], want[tokens]
        with np.errstate(all="ignore"):
            is_signal = np.abs(want) < 1e30  # a mask's constant is none
            for sums, x in ((self.signals, want), (self.errors, got - want if got.shape == want.shape else want)):
                energy = float(np.square(x, dtype=np.float64).sum(where=is_signal.all() or is_signal))
                sums.setdefault(tensor, []).append(math.inf if math.isnan(energy) else energy)

    def decibels(self) -> Decibels:
        return {tensor: _decibels(self.signals[tensor], errors) for tensor, errors in self.errors.items()}

    def worst(self) -> float:
        return worst(self.decibels())


def worst(decibels: Mapping[Any, float]) -> float:
    return min(decibels.values(), default=math.inf)


def _decibels(signals: list[float], errors: list[float]) -> float:
    """Where the errors of some samples are still missing, the most that it can be."""
    count = max(len(signals) // 4, 1)
    error = sum(sorted(errors)[-count:]) / count
    return math.inf if error == 0 else 10 * math.log10(max(sum(signals) / len(signals) / error, 1e-30))


class Judge:
    """Knows the float network's results and choices on some samples."""

    def __init__(self, network: Network, scoring: Scoring, samples: list[Inputs]) -> None:
        self.network, self.scoring, self.samples = network, scoring, samples
        self.scored, kept = scoring.tensors, scoring.tensors | network.choices
        self.exact = [{x: array for x, array in network.run(sample) if x in kept} for sample in samples]
        self._signals = self.noise(lambda sample, exact: exact.items()).signals
        self._hardest_first = list(range(len(samples)))

    def noise(self, run: Run) -> Noise:
        noise = Noise()
        for i in range(len(self.samples)):
            self._add(noise, run, i)
        return noise

    def _add(self, noise: Noise, run: Run, i: int) -> None:
        tokens = real_tokens(self.network, self.samples[i])
        for tensor, array in run(self.samples[i], self.exact[i]):
            if tensor in self.scored:
                noise.add(tensor, array, self.exact[i][tensor], tokens)

    def figures(self, decibels: Decibels) -> dict[str, float]:
        """By output, or by part of one."""
        found = {
            name: [decibels[x] for x in tensors if x in decibels] for name, tensors in self.scoring.figures.items()
        }
        return {name: min(own) for name, own in found.items() if own}

    def simulate(self, change: Change, floor: float = -math.inf) -> Decibels:
        """Runs the float network with that change. It stops once some figure is sure to be below `floor`."""

        def run(sample: Inputs, exact: Values) -> Iterable[tuple[Tensor, Array]]:
            rounding = {**change.rounding, **self.network.following(exact)}
            return self.network.stream(self.network.feed(sample), None, rounding, change.stand_ins)

        noise, decibels = Noise(), Decibels()
        for i in self._hardest_first:
            self._add(noise, run, i)
            decibels = {x: _decibels(self._signals[x], errors) for x, errors in noise.errors.items()}
            if worst(decibels) < floor:
                return decibels
        if decibels:
            errors = dict(zip(self._hardest_first, noise.errors[min(decibels, key=decibels.__getitem__)], strict=True))
            self._hardest_first.sort(key=errors.__getitem__, reverse=True)
        return decibels
