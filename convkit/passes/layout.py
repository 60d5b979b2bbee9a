"""Layout: rebuilds a graph with each op in its planned axis order, and transposes only where orders meet."""

from collections import deque
from typing import Any

import numpy as np

from ..graph import Graph, Op, Tensor
from ..language.bodies import as_list
from .builder import Builder
from .layout_plan import Node, Plan, Value, moving_axes
from .layout_search import search_small_regions
from .orders import Order, compose, identity, inverse, permuted, trailing
from .workspace import Workspace

CHANNELS_LAST: Order = (0, 2, 3, 1)


def optimise_layout(graph: Graph, workspace: Workspace) -> bool:
    """Whether any transpose was taken out or moved."""
    transposes = {op for op in graph.ops if "permutes" in workspace.rules.ops[op.kind].layout}
    if not transposes:
        return False
    builder = Builder(workspace, inputs=graph.inputs)
    plan = Plan(graph, builder)
    has_moved = plan.optimise() | search_small_regions(plan)
    if not has_moved and not any(x and x.producer in transposes for op in transposes for x in op.inputs):
        return False
    nodes = [op.origin.node for op in graph.ops if op in transposes]
    _Rebuilder(plan, builder).rebuild(graph)
    workspace.log(nodes, "layout", "its transposes are taken out, and come back only where two orders meet")
    return True


def make_images_channels_last(graph: Graph, workspace: Workspace) -> list[str]:
    """Transposes the image-like inputs and outputs at the boundary, and gives their names."""
    plan = Plan(graph, Builder(workspace))
    images = {x for x in (*graph.inputs, *graph.outputs) if len(x.shape) == 4 and not _is_laid_out_already(plan, x)}
    ports = zip((*graph.input_names, *graph.output_names), (*graph.inputs, *graph.outputs), strict=True)
    names = [name for name, tensor in ports if tensor in images]
    inputs = [Tensor(x.dtype, permuted(x.shape, CHANNELS_LAST)) if x in images else x for x in graph.inputs]
    builder = Builder(workspace, inputs=inputs)
    restored = {
        old: builder.call("transposed", new, list(inverse(CHANNELS_LAST)))
        for old, new in zip(graph.inputs, inputs, strict=True)
        if old in images
    }
    for op in graph.ops:
        op.inputs = [restored.get(x, x) if x else None for x in op.inputs]
        builder.adopt(op)
    graph.outputs = [
        builder.call("transposed", restored.get(x, x), list(CHANNELS_LAST)) if x in images else x for x in graph.outputs
    ]
    graph.inputs, graph.ops = inputs, builder.ops
    return names


def _is_laid_out_already(plan: Plan, tensor: Tensor) -> bool:
    """Whether the model's image ops take this tensor as it is: one that came from TensorFlow, or is no image."""
    if tensor not in plan.views:
        return False
    value, view = plan.views[tensor]

    def agreement(order: Order) -> int:
        best, seen, queue = 0, {value}, deque([(value, compose(view, order))])
        while queue:
            reached, stored = queue.popleft()
            for link in reached.links:
                op, wanted = link.node.op, link.view
                if op and plan.builder.workspace.rules.ops[op.kind].entry.get("layout") == "fixed":
                    if moving_axes(reached.tensor, wanted) == moving_axes(reached.tensor, stored):
                        best = max(best, 1 + (reached.tensor.shape[wanted[-1]] == tensor.shape[order[-1]]))
                elif (state := link.state_for(stored)) is not None:
                    onward = [x for x in link.node.links if x.side is not None and x.value not in seen]
                    seen.update(x.value for x in onward)
                    queue.extend((x.value, x.order(state)) for x in onward)
        return best

    return agreement(identity(4)) > agreement(CHANNELS_LAST)


class _Rebuilder:
    def __init__(self, plan: Plan, builder: Builder) -> None:
        self.plan, self.builder = plan, builder
        self.stored: dict[Value, dict[Order, Tensor]] = {}  # the producer's own order first

    def rebuild(self, graph: Graph) -> None:
        for tensor in graph.inputs:
            self.stored[self.plan.views[tensor][0]] = {identity(len(tensor.shape)): tensor}
        for node in self.plan.nodes:
            self._place(node)
        graph.outputs = [self._in_order(tensor, identity(len(tensor.shape))) for tensor in graph.outputs]
        graph.ops = self.builder.ops
        graph.prune()

    def _place(self, node: Node) -> None:
        op, rule = node.op, node.rule
        assert op is not None
        self.builder.workspace.origin = op.origin
        self.builder.budget.renew()
        result = op.outputs[0] if op.outputs else None
        if result and result.sizes is not None and any(x and self.plan.measures(x.producer) for x in op.inputs):
            self.stored[self.plan.views[result][0]] = {identity(len(result.shape)): self.builder.local(result)}
            return
        before, after = node.state
        is_moved = before != identity(len(before)) or after != identity(len(after))
        names = self.builder.workspace.rules.ops[op.kind].operand_names(len(op.inputs))
        follows = [names[0]] if "regroups" in rule else as_list(rule.get("follows"))
        inputs: list[Tensor | None] = []
        for name, tensor in zip(names, op.inputs, strict=True):
            if tensor is None:
                inputs.append(None)
            elif is_moved and name in follows:
                inputs.append(self._broadcastable(tensor, before))
            elif is_moved and name in [
                *as_list(rule.get("axis")),
                *as_list(rule.get("per_axis")),
                rule.get("regroups"),
            ]:
                inputs.append(self.builder.local(self._remapped(tensor, name in as_list(rule.get("axis")), after)))
            else:
                inputs.append(self._in_order(tensor, identity(len(tensor.shape))))
        options, outputs = dict(op.options), op.outputs
        if is_moved:
            self.builder.workspace.log([op.origin.node], "layout", f"{op.kind} runs in the axis order {list(after)}")
            options |= {
                name: _moved_axes(options[name], after) for name in as_list(rule.get("axis")) if name in options
            }
            outputs = [_reordered(tensor, after) for tensor in op.outputs]
        self.builder.adopt(Op(op.kind, inputs, outputs, options, op.origin))
        for old, new in zip(op.outputs, outputs, strict=True):
            self.stored[self.plan.views[old][0]] = {after if is_moved else identity(len(new.shape)): new}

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

    def _remapped(self, tensor: Tensor, holds_axes: bool, order: Order) -> Tensor:
        entries = self.builder.values(tensor)
        return self.builder.tensor(
            _moved_axes(entries, order) if holds_axes else [entries[a] for a in order], tensor.dtype
        )


def _moved_axes(axes: Any, order: Order) -> Any:
    return np.array(inverse(order))[axes].tolist()


def _reordered(tensor: Tensor, order: Order) -> Tensor:
    source = tensor.source and tensor.source._replace(order=compose(tensor.source.order or identity(len(order)), order))
    shape = permuted(tensor.shape, order)
    return Tensor(tensor.dtype, shape, bounds=tensor.bounds, source=source, quantization=tensor.quantization)
