"""Layout: rebuilds a graph with each op in its planned axis order, and transposes only where orders meet."""

from functools import partial

from ...builder.builder import Builder
from ...builder.workspace import Workspace
from ...ir import Graph, Op, Tensor
from .axis_rules import on_new_axes
from .orders import Order, compose, identity, inverse, permuted, trailing
from .plan import LayoutPlan, Node, Value, moving_axes
from .search import search_small_regions


def optimise_layout(graph: Graph, workspace: Workspace) -> bool:
    """Whether any transpose was taken out or moved."""
    transposes = {op for op in graph.ops if workspace.rules.ops[op.kind].layout.permutation}
    if not transposes:
        return False
    builder = Builder(workspace, inputs=graph.inputs)
    plan = LayoutPlan(graph, builder)
    has_moved = plan.optimise() | search_small_regions(plan)
    if not has_moved and not any(x and x.producer in transposes for op in transposes for x in op.inputs):
        return False
    nodes = [op.origin.node for op in graph.ops if op in transposes]
    _Rebuilder(plan, builder).rebuild(graph)
    workspace.log(nodes, "layout", "its transposes are taken out, and come back only where two orders meet")
    return True


class _Rebuilder:
    def __init__(self, plan: LayoutPlan, builder: Builder) -> None:
        self.plan, self.builder = plan, builder
        self.stored: dict[Value, dict[Order, Tensor]] = {}  # the producer's own order first

    def rebuild(self, graph: Graph) -> None:
        for tensor in graph.inputs:
            self.stored[self.plan.views[tensor][0]] = {identity(len(tensor.shape)): tensor}
        for node in self.plan.nodes:
            self._place(node)
        graph.outputs = [self._as_written(tensor) for tensor in graph.outputs]
        graph.ops = self.builder.ops
        graph.prune()

    def _place(self, node: Node) -> None:
        op = node.op
        assert op is not None
        self.builder.workspace.begin(op.origin)
        result = op.outputs[0] if op.outputs else None
        if result and result.sizes is not None and any(x and self.plan.measures(x.producer) for x in op.inputs):
            self.stored[self.plan.views[result][0]] = {identity(len(result.shape)): self.builder.local(result)}
            return
        before, after = node.state
        is_moved = before != identity(len(before)) or after != identity(len(after))
        if is_moved:
            following = partial(self._broadcastable, order=before)
            inputs, options = on_new_axes(self.builder, op, [[axis] for axis in after], following, self._as_written)
            outputs = [_reordered(tensor, after) for tensor in op.outputs]
            self.builder.workspace.log([op.origin.node], "layout", f"{op.kind} runs in the axis order {list(after)}")
        else:
            inputs, options, outputs = [x and self._as_written(x) for x in op.inputs], dict(op.options), op.outputs
        self.builder.adopt(Op(op.kind, inputs, outputs, options, op.origin))
        for old, new in zip(op.outputs, outputs, strict=True):
            self.stored[self.plan.views[old][0]] = {after if is_moved else identity(len(new.shape)): new}

    def _as_written(self, tensor: Tensor) -> Tensor:
        return self._in_order(tensor, identity(len(tensor.shape)))

    def _in_order(self, tensor: Tensor, order: Order) -> Tensor:
        if tensor not in self.plan.views:
            return tensor if order == identity(len(order)) else self.builder.call("transposed", tensor, list(order))
        value, view = self.plan.views[tensor]
        wanted, copies = compose(view, order), self.stored[value]
        if wanted not in copies:
            moving = moving_axes(value.tensor, wanted)
            nearest = next((have for have in copies if moving_axes(value.tensor, have) == moving), next(iter(copies)))
            step = compose(inverse(nearest), wanted)
            is_same = (
                moving_axes(value.tensor, nearest) == moving
                and permuted(copies[nearest].shape, step) == copies[nearest].shape
            )
            copies[wanted] = (
                copies[nearest] if is_same else self.builder.call("transposed", copies[nearest], list(step))
            )
        if copies[wanted].source is None and tensor.source:
            copies[wanted].source = _reordered(tensor, order).source
        return copies[wanted]

    def _broadcastable(self, tensor: Tensor, order: Order) -> Tensor:
        """An operand in the op's order. One of lower rank gets the unit axes that line it up again."""
        stored = self._in_order(tensor, trailing(order, len(tensor.shape)))
        shape = permuted((1,) * (len(order) - len(tensor.shape)) + tensor.shape, order)
        while len(shape) > len(tensor.shape) and shape[0] == 1:
            shape = shape[1:]
        return stored if shape == stored.shape else self.builder.call("with_shape", stored, list(shape))


def _reordered(tensor: Tensor, order: Order) -> Tensor:
    source = tensor.source and tensor.source._replace(order=compose(tensor.source.order or identity(len(order)), order))
    shape = permuted(tensor.shape, order)
    return Tensor(tensor.dtype, shape, bounds=tensor.bounds, source=source, quantization=tensor.quantization)
