"""Finds the best axis orders for small regions by trying them all.

A minimum cut chooses between two orders for each op, so it misses a gain that needs three at once.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import permutations
from typing import TypeAlias

from .plan import Cost, LayoutPlan, Node, State, Value, costs

Demand: TypeAlias = tuple[tuple[Value, int], Cost]  # for a copy of a value; the number says which of its two costs
_MOST_OPS = 8
_MOST_AXES = 5
_MOST_STEPS = 5000  # for one region; the best found by then is kept


def search_small_regions(plan: LayoutPlan) -> bool:
    """Searches each small region exhaustively. Returns whether any op changed its order."""
    return sum(_Search(region, plan.scale).run() for region in _regions(plan) if 0 < len(region) <= _MOST_OPS) > 0


def _regions(plan: LayoutPlan) -> Iterator[list[Node]]:
    """The groups of ops that can change their order and share values, where a transpose is still needed."""
    seen: set[Node | Value] = set()
    for start in plan.values:
        if start in seen or len({costs(start, link.order(link.node.state))[0] for link in start.links}) < 2:
            continue
        region, values = [], [start]
        for value in values:
            for node in (link.node for link in value.links if link.side is not None and link.node not in seen):
                seen.add(node)
                region.append(node)
                values += [link.value for link in node.links if link.value not in seen]
                seen.update(link.value for link in node.links)
        yield region


def _states(node: Node) -> list[State]:
    link, rank = node.links[-1], len(node.state[1])
    others = (link.state_for(order) for order in permutations(range(rank))) if rank <= _MOST_AXES else ()
    return list(dict.fromkeys([node.state, *filter(None, others)]))


class _Search:
    """Finds a region's best orders by branch and bound. Each order of a value but the first costs a copy."""

    def __init__(self, region: list[Node], scale: int) -> None:
        self.region, self.steps_left = region, _MOST_STEPS
        self.choices = [[(state, self._demands(node, state)) for state in _states(node)] for node in region]
        self.best: list[State] = []
        values = {link.value: None for node in region for link in node.links}
        self.wanted = {(value, kind): Counter[Cost]() for value in values for kind in (0, 1)}
        outside = (link.node for value in values for link in value.links if link.node not in region)
        for node in dict.fromkeys(outside):
            self._take([demand for demand in self._demands(node, node.state) if demand[0] in self.wanted], 1)
        now = [demand for choices in self.choices for demand in choices[0][1]]
        self.bound = self._take(now, 1) - scale // 2  # only a gain in elements moved counts
        self._take(now, -1)

    def run(self) -> bool:
        self._descend([], 0)
        for node, state in zip(self.region, self.best, strict=False):
            node.state = state
        return bool(self.best)

    @staticmethod
    def _demands(node: Node, state: State) -> list[Demand]:
        return [((x.value, kind), cost) for x in node.links for kind, cost in enumerate(costs(x.value, x.order(state)))]

    def _take(self, demands: list[Demand], change: int) -> int:
        """Adds or withdraws demands for orders, and gives the cost of the copies that they add."""
        added = 0
        for key, cost in demands:
            counts = self.wanted[key]
            added += cost[0] if counts and cost not in counts else 0
            counts[cost] += change
            if not counts[cost]:
                del counts[cost]
        return added

    def _descend(self, chosen: list[State], cost: int) -> None:
        if len(chosen) == len(self.region):
            self.best, self.bound = chosen, cost
            return
        for state, demands in self.choices[len(chosen)]:
            if self.steps_left <= 0:
                return
            self.steps_left -= 1
            if (total := cost + self._take(demands, 1)) < self.bound:
                self._descend([*chosen, state], total)
            self._take(demands, -1)
