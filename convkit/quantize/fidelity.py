"""Measures a quantized network against the float one."""

import math
from collections.abc import Iterable, Mapping

import numpy as np

from ..graph import Array, Op, Tensor
from .calibration import Inputs
from .network import Network, Rounding, Values
from .scoring import Scoring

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
        self._sums: dict[Tensor, list[list[float]]] = {}

    def add(self, tensor: Tensor, got: Array, want: Array, tokens: Array | None = None) -> None:
        if tokens is not None and got.shape == want.shape and want.shape[: tokens.ndim] == tokens.shape:
            got, want = got[tokens], want[tokens]
        with np.errstate(all="ignore"):
            is_signal = np.abs(want) < 1e30  # a mask's constant is none
            error = np.where(is_signal, got - want, 0) if got.shape == want.shape else want
            sums = [np.square(x, dtype=np.float64).sum() for x in (np.where(is_signal, want, 0), error)]
        self._sums.setdefault(tensor, []).append(np.nan_to_num(sums, nan=np.inf, posinf=np.inf).tolist())

    def decibels(self) -> dict[Tensor, float]:
        return {tensor: _decibels(*np.transpose(sums)) for tensor, sums in self._sums.items()}

    def worst(self) -> float:
        return min(self.decibels().values(), default=math.inf)


def _decibels(signals: Array, errors: Array) -> float:
    error = np.sort(errors)[-max(len(errors) // 4, 1) :].mean()
    return math.inf if error == 0 else 10 * math.log10(max(signals.mean() / error, 1e-30))


class Judge:
    """Knows the float network's results and choices on some samples."""

    def __init__(self, network: Network, scoring: Scoring, samples: list[Inputs]) -> None:
        self.network, self.scoring, self.samples = network, scoring, samples
        self.scored, kept = scoring.tensors, scoring.tensors | network.choices
        self.exact = [{x: array for x, array in network.run(sample) if x in kept} for sample in samples]

    def noise(self, runs: Iterable[Values]) -> Noise:
        """`runs` gives the scored tensors of one run for each of the judge's samples."""
        noise = Noise()
        for run, exact, sample in zip(runs, self.exact, self.samples, strict=True):
            for tensor, array in run.items():
                noise.add(tensor, array, exact[tensor], real_tokens(self.network, sample))
        return noise

    def simulate(self, rounding: Rounding, stand_ins: Mapping[Op, Op]) -> float:
        """The worst SQNR of the float network with these changes."""

        def run(sample: Inputs, exact: Values) -> Values:
            changed = {**rounding, **self.network.following(exact)}
            tensors = self.network.stream(self.network.feed(sample), None, changed, stand_ins)
            return {x: array for x, array in tensors if x in self.scored}

        return self.noise(map(run, self.samples, self.exact)).worst()
