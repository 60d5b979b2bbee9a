"""Decides which tensors stay in a local memory from their first use to their last. The others go to the arena."""

import numpy as np

from .steps import Place, Schedule


class Residency:
    def __init__(self, schedule: Schedule, memory: str) -> None:
        needed: dict[Place, set[int]] = {}  # the steps at which each must be there
        self.uses: dict[Place, set[int]] = {}  # and those at which it may be copied from or into
        for i, step in enumerate(schedule.steps):
            for place in (*step.reads, *step.writes):
                needed.setdefault(place, set()).add(i)
            copied = [*schedule.sources(step), *([step.part.whole] if step.part else [])]
            for place in (*step.reads, *step.writes, *filter(None, map(schedule.homes.get, copied))):
                if place.memory == memory:
                    self.uses.setdefault(place, set()).add(i)
        self.needed_bytes = np.zeros(len(schedule.steps) + 1, np.int64)
        self.waits: dict[Place, list[int]] = {}  # the further steps at which it takes room if it stays
        for place, uses in self.uses.items():
            own = needed.get(place, set())
            self.needed_bytes[list(own)] += place.nbytes
            self.waits[place] = [i for i in range(min(uses), max(uses) + 1) if i not in own]

    def staying(self, limit: int) -> dict[Place, int]:
        """Those that stay while at most `limit` bytes are live, each with its last step.

        Each use saves a copy, so those come first that wait the least for one.
        """
        live, chosen = self.needed_bytes.copy(), {}
        for place in sorted(self.uses, key=lambda place: len(self.waits[place]) / len(self.uses[place])):
            waits = self.waits[place]
            if not waits or live[waits].max() + place.nbytes <= limit:
                live[waits] += place.nbytes
                chosen[place] = max(self.uses[place])
        return chosen
