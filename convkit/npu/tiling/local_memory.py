"""Chooses the chains for a device's local memories. A tile must fit, and whole tensors wait in the arena."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np

from ...ir import Array
from .choice import Chain, chains_of, cheapest
from .estimates import Estimates

Sizes: TypeAlias = Mapping[str, int]  # by memory
# A byte to or from the arena, and starting an op, as multiplications. An NPU does some 1000 while 10 bytes arrive.
_TRAFFIC_COST, _OP_COST = 100, 50_000
_MOST_TRIALS = 6
_LIMIT_STEP = 0.98


class LocalPlan(NamedTuple):
    chains: tuple[Chain, ...]
    sizes: Sizes  # as measured
    fullest: Mapping[str, int]  # for each memory, the op that takes the most of it, or the last of such a chain


class LocalSearch:
    """`needs` has the bytes that each candidate takes of each memory."""

    def __init__(self, estimates: Estimates, needs: Mapping[str, Array], capacities: Sizes) -> None:
        self.estimates, self.needs, self.capacities = estimates, needs, capacities
        traffic = estimates.traffic + estimates.weights
        self.costs = estimates.multiplications + _TRAFFIC_COST * traffic + _OP_COST * estimates.ops

    def best(self, measure: Callable[[tuple[Chain, ...]], Sizes | None]) -> LocalPlan | None:
        """The cheapest plan that fits, or else the one that comes nearest.

        `measure` gives None for a plan that the target cannot run. A memory's smallest plan does not depend on its
        capacity, so a capacity of that plan's size is met.
        """
        measure = cache(measure)

        def measured(chosen: list[int]) -> LocalPlan | None:
            chains = tuple(chain for chain in chains_of(self.estimates, chosen) if max(chain.grid) > 1)
            fullest = {x: int(self.estimates.last[chosen][own[chosen].argmax()]) for x, own in self.needs.items()}
            return LocalPlan(chains, sizes, fullest) if (sizes := measure(chains)) else None

        limits = dict(self.capacities)
        for _ in range(_MOST_TRIALS):
            if not (chosen := self._cheapest(limits)) or not (plan := measured(chosen)):
                break
            if self._excess(plan) <= 1:
                return plan
            for name in (name for name, size in self.capacities.items() if plan.sizes[name] > size):
                share = min(self.capacities[name] / plan.sizes[name], _LIMIT_STEP)
                limits[name] = int(self.needs[name][chosen].max() * share)
        return min(filter(None, map(measured, self._smallest())), key=self._excess, default=None)

    def _excess(self, plan: LocalPlan) -> float:
        return max(plan.sizes[name] / size for name, size in self.capacities.items())

    def _cheapest(self, limits: Sizes) -> list[int] | None:
        fits = np.logical_and.reduce([self.needs[name] <= limit for name, limit in limits.items()])
        return cheapest(self.estimates, np.where(fits, self.costs, np.inf))

    def _smallest(self) -> Iterator[list[int]]:
        """For each memory, the plan that takes the least of it while the others fit as well as they can."""
        for name in self.needs:
            limits = {other: max(self._least(other, {}), size) for other, size in self.capacities.items()}
            del limits[name]
            if chosen := self._cheapest(limits | {name: self._least(name, limits)}):
                yield chosen

    def _least(self, name: str, others: Sizes) -> int:
        sizes = np.unique(self.needs[name]).tolist()
        low, high = 0, len(sizes) - 1
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if self._cheapest({**others, name: sizes[middle]}) else (middle + 1, high)
        return int(sizes[low])
