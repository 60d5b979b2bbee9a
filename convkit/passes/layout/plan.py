"""Chooses the axis order that each op runs in, so that transposes move the fewest elements.

The transposes are taken out, which leaves each op linked to `Value`s. A value costs its size for every
distinct order in which it is wanted. From each place where orders disagree, an order is spread over the
ops that can follow it, and a minimum cut decides which of them really switch.
"""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from ...builder.builder import Builder
from ...ir import Graph, Op, Shape, Tensor
from ...language.specs.layout import LayoutRule
from .axis_rules import OpLayout, keeps_last_axes
from .mincut import Network
from .orders import Order, compose, identity, inverse, moving_axes, permuted, through_reshape, trailing, typical

State: TypeAlias = tuple[Order, Order]  # of an op's operands, and of its results
Cost: TypeAlias = tuple[int, Order, Shape]  # of a copy: its weight, then what tells it from other copies
_MOST_ROUNDS = 4
_NEVER_MOVED = ("f16", "f64", "c64")  # only converted, so no transpose may be pushed onto them


@dataclass(eq=False, slots=True)
class Value:
    """A tensor that no transpose produced, and everything that reads it in any order."""

    tensor: Tensor
    weight: int
    links: list[Link] = field(default_factory=list)  # the producer's first
    costs: dict[Order, tuple[Cost, Cost]] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Node:
    """An op that is no transpose, and the axis orders that it runs in."""

    op: Op | None  # None stands for the graph's boundary
    rule: LayoutRule | None  # None if it runs only as written
    state: State = ((), ())
    links: list[Link] = field(default_factory=list)


class Link(NamedTuple):
    """An edge between an op and a value that it reads or writes."""

    node: Node
    value: Value
    view: Order  # the op sees the value transposed by this
    side: int | None  # which half of the node's state it follows, if any

    def order(self, state: State) -> Order:
        """The order in which the value is wanted while the node is in `state`."""
        return self.view if self.side is None else compose(self.view, trailing(state[self.side], len(self.view)))

    def state_for(self, stored: Order) -> State | None:
        """The state in which the node takes or gives the value as it is `stored`, if it has one."""
        op, rule = self.node.op, self.node.rule
        if op is None or rule is None or self.side is None or len(stored) != len(self.node.state[self.side]):
            return None
        order = compose(inverse(self.view), stored)
        if rule.new_shape:
            shapes = op.first_input.shape, op.outputs[0].shape
            other = through_reshape(shapes[self.side], shapes[1 - self.side], order)
            return None if other is None else (other, order) if self.side else (order, other)
        return (order, order) if keeps_last_axes(rule, order) else None


class LayoutPlan:
    def __init__(self, graph: Graph, builder: Builder) -> None:
        self.builder, self.nodes = builder, dict[Op, Node]()
        self.views: dict[Tensor, tuple[Value, Order]] = {}
        self.values: list[Value] = []
        self.scale = 4 * (len(graph.ops) + 1) ** 2
        self._lateness = 2 * len(graph.ops) + 2
        boundary = Node(None, None)
        for tensor in graph.inputs:
            self._produce(boundary, tensor, None)
        for op in graph.ops:
            self._lateness -= 2
            self._add(op)
        for tensor in graph.outputs:
            self._link(boundary, tensor, None)

    def _add(self, op: Op) -> None:
        spec = self.builder.table[op.kind]
        rule, names = spec.layout, spec.operand_names(len(op.inputs))
        if rule.permutation and op.inputs[0] in self.views:
            value, view = self.views[op.inputs[0]]
            order = op.inputs[names.index(rule.permutation)]
            assert order is not None
            self.views[op.outputs[0]] = value, compose(view, tuple(order.data.tolist()))
            return
        node = self.nodes[op] = Node(op, rule if self._is_flexible(op) else None)
        rank = len(op.outputs[0].shape) if op.outputs else 0
        if node.rule:
            node.state = identity(len(op.first_input.shape) if rule.new_shape else rank), identity(rank)
        for name, tensor in zip(names, op.inputs, strict=True):
            if tensor is not None and not self.reads_only_shape(op):
                self._link(node, tensor, 0 if node.rule and name in spec.followers else None)
        for tensor in op.outputs:
            self._produce(node, tensor, 1 if node.rule else None)

    def reads_only_shape(self, op: Op | None) -> bool:
        """Whether an op reads only its operand's sizes, which a copy in any order has as well."""
        return op is not None and self.builder.table[op.kind].reads_only_shape

    def _is_flexible(self, op: Op) -> bool:
        rule = self.builder.table[op.kind].layout
        if rule.is_barrier or rule.permutation or op.outputs[0].sizes is not None:
            return False
        if any(x and x.dtype in _NEVER_MOVED for x in (*op.inputs, *op.outputs)):
            return False
        layout = OpLayout(self.builder, op)
        return layout.has_known_axes(allows_sizes=True) and layout.applies()

    def _produce(self, node: Node, tensor: Tensor, side: int | None) -> None:
        # Between equal sizes the later tensor is cheaper, which keeps an op and its activation together.
        value = Value(tensor, math.prod(map(typical, tensor.shape)) * self.scale + self._lateness)
        self.values.append(value)
        self.views[tensor] = value, identity(len(tensor.shape))
        self._link(node, tensor, side)

    def _link(self, node: Node, tensor: Tensor, side: int | None) -> None:
        if tensor in self.views and len(tensor.shape) > 1:
            link = Link(node, *self.views[tensor], side)
            node.links.append(link)
            link.value.links.append(link)

    def optimise(self) -> bool:
        """Switches ops to other orders while that lowers the cost. Returns whether any op switched."""
        for turn in range(_MOST_ROUNDS):
            tried: set[tuple[Node, State]] = set()
            improved = False
            for value in self.values:
                for order in (wanted := {link.order(link.node.state): None for link in value.links}):
                    if len(wanted) > 1 and (proposal := self.spread(value, order, tried)):
                        improved |= self._adopt_best_part(proposal)
            if not improved:
                return turn > 0
        return True

    def spread(self, start: Value, order: Order, tried: set[tuple[Node, State]]) -> dict[Node, State]:
        """The states of all the ops that can follow, if `start` is stored in `order`."""
        proposal: dict[Node, State] = {}
        seen, queue = {start}, deque([(start, order)])
        while queue:
            value, order = queue.popleft()
            for link in value.links:
                node = link.node
                state = None if node in proposal else link.state_for(order)
                if state is None or state == node.state or (node, state) in tried:
                    continue
                tried.add((node, state))
                proposal[node] = state
                for onward in node.links:
                    if onward.side is not None and onward.value not in seen:
                        seen.add(onward.value)
                        queue.append((onward.value, onward.order(state)))
        return proposal

    def _adopt_best_part(self, proposal: dict[Node, State]) -> bool:
        """Switches the set of ops that lowers the cost most: those on the source side of a minimum cut."""
        network = Network()
        vertices = {node: network.add_node() for node in proposal}
        for value in {link.value: None for node in proposal for link in node.links}:
            settled, if_kept, if_switched = set(), dict[Cost, list[int]](), dict[Cost, list[int]]()
            for link in value.links:
                now = costs(value, link.order(link.node.state))
                then = costs(value, link.order(proposal[link.node])) if link.node in proposal else now
                for old, new in zip(now, then, strict=True):
                    if old == new:
                        settled.add(old)
                    else:
                        if_kept.setdefault(old, []).append(vertices[link.node])
                        if_switched.setdefault(new, []).append(vertices[link.node])
            for is_switched, groups in enumerate((if_kept, if_switched)):
                for cost, members in groups.items():
                    if cost not in settled:
                        network.charge(members, cost[0], bool(is_switched))
        switching = network.source_side()
        for node, vertex in vertices.items():
            if vertex in switching:
                node.state = proposal[node]
        return any(vertex in switching for vertex in vertices.values())


def costs(value: Value, order: Order) -> tuple[Cost, Cost]:
    """The costs of a copy of the value in an order: of the transpose, and of a reshape."""
    if order not in value.costs:
        moving = moving_axes(value.tensor, order)
        value.costs[order] = (value.weight, moving, ()), (1, moving, permuted(value.tensor.shape, order))
    return value.costs[order]
