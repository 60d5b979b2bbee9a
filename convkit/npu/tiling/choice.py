"""Chooses the chains and their grids. It works on estimates alone, and changes no graph."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from ...ir import Array
from .estimates import Estimates
from .regions import Grid

# Writing a byte and starting an op, as multiplications. They keep tiles few and large where no halo does.
_BYTE_COST, _OP_COST = 1, 5000
_LIMIT_STEP = 0.98  # from one limit on the live bytes to the next
_MOST_TRIALS, _SMALLEST_TRIALS = 5, 3  # of plans that seem to fit, and of those that seem smallest


class Chain(NamedTuple):
    first: int  # its ops, as positions in `Halos.ops`
    last: int
    grid: Grid


class Plan(NamedTuple):
    chains: tuple[Chain, ...]
    size: int  # of the arena
    cost: float = 0
    fullest: int = 0  # the op, or the last of the chain, at which the most bytes are live


def cheapest(estimates: Estimates, costs: Array) -> list[int] | None:
    """The candidates that hold each op once at the least total cost. One that is not allowed costs infinity."""
    count = int(estimates.last[-1]) + 1
    bounds = np.searchsorted(estimates.last, np.arange(count + 1)).tolist()
    best, choices = np.zeros(count + 1), []  # the cost of all ops ahead of each
    for last in range(count):
        own = slice(bounds[last], bounds[last + 1])
        totals = best[estimates.first[own]] + costs[own]
        choices.append(own.start + int(totals.argmin()))
        best[last + 1] = totals[choices[-1] - own.start]
    if best[count] == np.inf:
        return None
    chosen = []
    while count:
        chosen.append(choices[count - 1])
        count = int(estimates.first[chosen[-1]])
    return chosen[::-1]


def chains_of(estimates: Estimates, chosen: Sequence[int]) -> tuple[Chain, ...]:
    tiled = (i for i in chosen if estimates.tiles[i])
    return tuple(Chain(int(estimates.first[i]), int(estimates.last[i]), estimates.grid[i]) for i in tiled)


def plans(estimates: Estimates) -> list[Plan]:
    """Plans for ever smaller arenas, cheapest first.

    More tiles lower the peak, but a runtime may keep bytes for each. So each limit on the peak has the plan with the
    least work, the plan with the fewest such bytes, and one in between.
    """
    work = estimates.multiplications + _BYTE_COST * estimates.computed + _OP_COST * estimates.ops
    is_untiled, found = estimates.tiles == 0, dict[tuple[Chain, ...], Plan]()
    parity = work[is_untiled].sum() / max(estimates.kept[is_untiled].sum(), 1)
    aims = [work + weight * parity * estimates.kept for weight in ((0, 1, 100) if estimates.kept.any() else (0,))]
    limit = int(estimates.peak[is_untiled].max())
    while limit:
        is_allowed, peaks = (estimates.peak <= limit) & (estimates.tiles != 1), [0]
        for aim in aims:
            if chosen := cheapest(estimates, np.where(is_allowed, aim, np.inf)):
                chains, fullest = chains_of(estimates, chosen), chosen[estimates.peak[chosen].argmax()]
                peaks.append(int(estimates.peak[fullest]))
                size = peaks[-1] + int(estimates.kept[chosen].sum())
                found[chains] = Plan(chains, size, float(work[chosen].sum()), int(estimates.last[fullest]))
        limit = int(max(peaks) * _LIMIT_STEP)
    return sorted((plan for plan in found.values() if plan.chains), key=lambda plan: plan.cost)


def within(budget: int, candidates: Sequence[Plan], measure: Callable[[Plan], int | None]) -> Plan | None:
    """The cheapest plan whose measured arena fits, or else the smallest one, with its measured size.

    `measure` gives None for a plan that the target cannot run. The smallest plan does not depend on the budget, so a
    budget of its size is always met.
    """
    measure = cache(measure)
    error, trials = 0, 0  # of the latest estimate
    for plan in candidates:
        if plan.size + error <= budget and trials < _MOST_TRIALS:
            size, trials = measure(plan), trials + 1
            if size is not None and size <= budget:
                return plan._replace(size=size)
            error = error if size is None else size - plan.size
    measured: list[Plan] = []
    for plan in sorted(candidates, key=lambda plan: plan.size):
        if len(measured) < _SMALLEST_TRIALS and (size := measure(plan)) is not None:
            measured.append(plan._replace(size=size))
    return min(measured, key=lambda plan: (max(plan.size, budget), plan.cost), default=None)
