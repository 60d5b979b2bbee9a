"""The layout pass: takes a graph's transposes out, plans an axis order for each op, and rebuilds the graph."""

from functools import partial

from ...builder.builder import Builder
from ...builder.workspace import Workspace
from ...ir import Graph, Op, Tensor
from .axis_rules import OpLayout
from .orders import Order, compose, identity, inverse, moving_axes, padded, permuted, trailing
from .plan import LayoutPlan
from .rebuild import Rebuilder, reordered
from .search import search_small_regions


def optimise_layout(graph: Graph, workspace: Workspace) -> bool:
    """Minimises the elements that transposes move. Returns whether the graph changed."""
    transposes = {op for op in graph.ops if workspace.rules.ops[op.kind].layout.permutation}
    if not transposes:
        return False
    plan = LayoutPlan(graph, Builder(workspace, inputs=graph.inputs))
    has_moved = plan.optimise() | search_small_regions(plan)
    if not has_moved and not any(x and x.producer in transposes for op in transposes for x in op.inputs):
        return False
    nodes = [op.origin.node for op in graph.ops if op in transposes]
    rebuilt = _PlannedOrders(plan).rebuild(graph, plan.nodes)
    graph.outputs, graph.ops = rebuilt.outputs, rebuilt.ops
    workspace.log(nodes, "layout", "its transposes are taken out, and come back only where two orders meet")
    return True


class _PlannedOrders(Rebuilder):
    def __init__(self, plan: LayoutPlan) -> None:
        super().__init__(plan.builder)
        self.plan = plan

    def visit(self, op: Op) -> None:
        result = op.outputs[0] if op.outputs else None
        before, after = self.plan.nodes[op].state
        if result and result.sizes is not None and any(x and self.plan.reads_only_shape(x.producer) for x in op.inputs):
            self.copies[result] = {identity(len(result.shape)): self.builder.local(result)}
        elif before != identity(len(before)) or after != identity(len(after)):
            groups, following = [[axis] for axis in after], partial(self._broadcastable, order=before)
            self.append(op, *OpLayout(self.builder, op).on_new_axes(groups, following, self.as_written), after)
            self.workspace.log([op.origin.node], "layout", f"{op.kind} runs in the axis order {list(after)}")
        else:
            inputs = [x and self.as_written(x) for x in op.inputs]
            self.builder.adopt(Op(op.kind, inputs, op.outputs, dict(op.options), op.origin))

    def in_order(self, x: Tensor, order: Order) -> Tensor:
        """Looks through transposes, so that all views of a value share its copies."""
        if x not in self.plan.views:
            return x if order == identity(len(order)) else self.builder.transpose(x, order)
        value, view = self.plan.views[x]
        copy = super().in_order(value.tensor, compose(view, order))
        if copy.source is None and x.source:
            copy.source = reordered(x, order).source
        return copy

    def new_copy(self, x: Tensor, order: Order) -> Tensor:
        copies = self.copies_of(x)
        same_bytes = [have for have in copies if moving_axes(x, have) == moving_axes(x, order)]
        nearest = (same_bytes or list(copies))[0]
        copy, step = copies[nearest], compose(inverse(nearest), order)
        is_same = same_bytes and permuted(copy.shape, step) == copy.shape
        return copy if is_same else self.builder.transpose(copy, step)

    def _broadcastable(self, x: Tensor, order: Order) -> Tensor:
        """An operand in the op's order. One of lower rank gets the unit axes that line it up again."""
        stored = self.in_order(x, trailing(order, len(x.shape)))
        shape = permuted(padded(x.shape, len(order)), order)
        while len(shape) > len(x.shape) and shape[0] == 1:
            shape = shape[1:]
        return stored if shape == stored.shape else self.builder.reshape(stored, shape)
