"""Measures the SQNR of a perturbed network against the float one."""

import math
from collections.abc import Mapping
from typing import TypeAlias

from ...fidelity import Error, Signal, worst
from ...fidelity.inputs import without_padding
from ...ir import Tensor
from ..calibrate.calibration import Inputs
from ..network import History, Network, Perturbation, Values

Decibels: TypeAlias = dict[Tensor, float]
Errors: TypeAlias = dict[Tensor, list[Error]]
_TELLING_VALUES, _FEWEST_SAMPLES, _MOST_SAMPLES = 64, 3, 12


class SqnrEvaluator:
    """Holds the float network's results and choices on some samples."""

    def __init__(self, network: Network, signals: Mapping[Tensor, Signal], samples: list[Inputs]) -> None:
        """`signals` has the tensors to score."""
        self.network, self.signals, self.samples = network, signals, samples
        self.exact = [network.history(sample, signals) for sample in samples]
        self._hardest_first = list(range(len(samples)))

    @property
    def enough_samples(self) -> int:
        """How many samples tell one perturbation from another. A small output needs more."""
        sizes = (exact[x][-1].size for exact in self.exact[:1] for x in self.signals if x in exact)
        return min(max(_TELLING_VALUES // max(min(sizes, default=1), 1), _FEWEST_SAMPLES), _MOST_SAMPLES)

    def add(self, errors: Errors, sample: Inputs, exact: History, results: Values) -> None:
        real = without_padding(self.network.graph.input_names, sample)
        for x, array in results.items():
            if x in exact and x in self.signals and (error := self.signals[x].error(real(array), real(exact[x][-1]))):
                errors.setdefault(x, []).append(error)

    def decibels(self, errors: Errors, missing: int = 0) -> Decibels:
        """The SQNR of each tensor. With the errors of some samples still missing, it is an upper bound."""
        return {x: self.signals[x].sqnr(own, len(own) + missing) for x, own in errors.items()}

    def simulate(self, perturbation: Perturbation, floor: float = -math.inf) -> Decibels:
        """The SQNR of each scored tensor under a perturbation. It stops once one is sure to be below `floor`."""
        errors, decibels, own = Errors(), Decibels(), dict[int, float]()
        for done, i in enumerate(self._hardest_first, 1):
            sample, exact, found = self.samples[i], self.exact[i], Errors()
            forced = self.network.forcing_choices(exact, perturbation)
            self.add(found, sample, exact, self.network.run(sample, forced, self.signals))
            errors |= {x: errors.get(x, []) + more for x, more in found.items()}
            own[i] = worst(self.decibels(found))
            # Only a sample that falls short itself can take the whole below the floor.
            if own[i] < floor or done == len(self.samples):
                decibels = self.decibels(errors, len(self.samples) - done)
                if worst(decibels) < floor:
                    return decibels
        self._hardest_first.sort(key=own.__getitem__)
        return decibels
