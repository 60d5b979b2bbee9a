"""Rebuilds a graph with its ops in new axis orders, and with transposes only where two orders meet."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import replace

from ...builder.builder import Builder
from ...ir import Graph, Op, Tensor
from .orders import Order, compose, identity, permuted


class Rebuilder(ABC):
    """A subclass chooses the order of each op, and how a tensor is brought into another order."""

    def __init__(self, builder: Builder) -> None:
        self.builder, self.workspace = builder, builder.workspace
        self.copies: dict[Tensor, dict[Order, Tensor]] = {}  # of each old tensor; the producer's order comes first

    @abstractmethod
    def visit(self, op: Op) -> None:
        """Appends the op in the order chosen for it."""

    @abstractmethod
    def new_copy(self, x: Tensor, order: Order) -> Tensor:
        """Computes the old tensor `x` in an order that it has no copy in yet."""

    def rebuild(self, graph: Graph, ops: Iterable[Op]) -> Graph:
        """A graph of these ops, with the inputs and outputs of `graph` in their own orders."""
        for op in ops:
            self.workspace.begin(op.origin)
            self.visit(op)
        rebuilt = replace(graph, outputs=[self.as_written(x) for x in graph.outputs], ops=self.builder.ops)
        rebuilt.prune()
        return rebuilt

    def copies_of(self, x: Tensor) -> dict[Order, Tensor]:
        return self.copies.setdefault(x, {identity(len(x.shape)): x})

    def in_order(self, x: Tensor, order: Order) -> Tensor:
        copies = self.copies_of(x)
        if order not in copies:
            copies[order] = self.new_copy(x, order)
        return copies[order]

    def as_written(self, x: Tensor) -> Tensor:
        return self.in_order(x, identity(len(x.shape)))

    def append(self, op: Op, inputs: list[Tensor | None], options: dict[str, object], order: Order | None) -> Op:
        """Appends a copy of the op whose results are stored in `order`, or as written."""
        outputs = [replace(x) if order is None else reordered(x, order) for x in op.outputs]
        for old, new in zip(op.outputs, outputs, strict=True):
            self.copies[old] = {order or identity(len(old.shape)): new}
        self.builder.adopt(Op(op.kind, inputs, outputs, options, op.origin))
        return self.builder.ops[-1]


def reordered(x: Tensor, order: Order) -> Tensor:
    """A new tensor for `x` stored in an order."""
    source = x.source and x.source._replace(order=compose(x.source.order or identity(len(order)), order))
    return replace(x, shape=permuted(x.shape, order), source=source)
