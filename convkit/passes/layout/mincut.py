"""A minimum cut, by Dinic's maximum flow."""

import math
from collections import deque
from collections.abc import Sequence

SOURCE, SINK = 0, 1


class Network:
    def __init__(self) -> None:
        self._edges: list[list[int]] = [[], []]
        self._heads: list[int] = []  # edge e runs to _heads[e], and e ^ 1 is its reverse
        self._room: list[float] = []
        self._surplus: dict[int, float] = {}  # what a node gets from the source, less what it gives the sink

    def add_node(self) -> int:
        self._edges.append([])
        return len(self._edges) - 1

    def add_edge(self, tail: int, head: int, capacity: float) -> None:
        # Most edges touch an end, and most of those cancel out.
        if tail == SOURCE:
            self._surplus[head] = self._surplus.get(head, 0) + capacity
        elif head == SINK:
            self._surplus[tail] = self._surplus.get(tail, 0) - capacity
        else:
            self._join(tail, head, capacity)

    def charge(self, members: Sequence[int], weight: float, on_source_side: bool) -> None:
        """Makes a cut pay `weight` if any of `members` lies on that side of it."""
        hub = members[0] if len(members) == 1 else self.add_node()
        self.add_edge(*((hub, SINK) if on_source_side else (SOURCE, hub)), weight)
        for member in members:
            if member != hub:
                self.add_edge(*((member, hub) if on_source_side else (hub, member)), math.inf)

    def _join(self, tail: int, head: int, capacity: float) -> None:
        for start, end, room in ((tail, head, capacity), (head, tail, 0)):
            self._edges[start].append(len(self._heads))
            self._heads.append(end)
            self._room.append(room)

    def source_side(self) -> set[int]:
        """The smallest side of a minimum cut that holds the source."""
        for node, surplus in self._surplus.items():
            if surplus:
                self._join(*((SOURCE, node) if surplus > 0 else (node, SINK)), abs(surplus))
        self._surplus = {}
        while SINK in (levels := self._levels()):
            self._saturate(levels)
        return set(levels)

    def _levels(self) -> dict[int, int]:
        levels, queue = {SOURCE: 0}, deque([SOURCE])
        while queue:
            node = queue.popleft()
            if node == SINK:
                continue
            for edge in self._edges[node]:
                if self._room[edge] > 0 and self._heads[edge] not in levels:
                    levels[self._heads[edge]] = levels[node] + 1
                    queue.append(self._heads[edge])
        return levels

    def _saturate(self, levels: dict[int, int]) -> None:
        """Pushes flow along rising paths of any length, so that a deep graph needs few rounds."""
        untried = {node: self._edges[node][::-1] for node in levels}
        path: list[int] = []
        while True:
            node = self._heads[path[-1]] if path else SOURCE
            if node == SINK:
                flow = min(self._room[edge] for edge in path)
                for edge in path:
                    self._room[edge] -= flow
                    self._room[edge ^ 1] += flow
                del path[next(i for i, edge in enumerate(path) if self._room[edge] == 0) :]
            elif untried[node]:
                edge = untried[node][-1]
                head = self._heads[edge]
                if self._room[edge] > 0 and (head == SINK or levels.get(head) == levels[node] + 1):
                    path.append(edge)
                else:
                    untried[node].pop()
            elif path:
                untried[self._heads[path.pop() ^ 1]].pop()
            else:
                return
