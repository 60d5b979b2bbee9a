"""Makes a graph's image-like inputs and outputs channels-last."""

from collections import deque
from collections.abc import Collection, Mapping

import numpy as np

from ...builder.builder import Builder
from ...builder.editor import GraphEditor
from ...builder.workspace import Workspace
from ...ir import Array, Graph, Tensor
from .orders import Order, compose, identity, inverse, moving_axes, permuted
from .plan import LayoutPlan

CHANNELS_LAST: Order = (0, 2, 3, 1)


def channels_first_images(graph: Graph, workspace: Workspace) -> set[Tensor]:
    """The image-like inputs and outputs."""
    plan = LayoutPlan(graph, Builder(workspace))
    return {x for x in (*graph.inputs, *graph.outputs) if len(x.shape) == 4 and not _is_laid_out_already(plan, x)}


def make_images_channels_last(graph: Graph, workspace: Workspace, already: Collection[str] = ()) -> list[str]:
    """Transposes the image-like inputs and outputs at the boundary, but for those `already` so. Gives their names."""
    images = channels_first_images(graph, workspace) - {x for name, x in graph.named_inputs.items() if name in already}
    ports = zip((*graph.input_names, *graph.output_names), (*graph.inputs, *graph.outputs), strict=True)
    names = [name for name, tensor in ports if tensor in images]
    inputs = {x: Tensor(x.dtype, permuted(x.shape, CHANNELS_LAST)) if x in images else x for x in graph.inputs}
    graph.inputs, is_image = list(inputs.values()), [x in images for x in graph.outputs]
    editor = GraphEditor(graph, workspace)
    for old, new in inputs.items():
        if old in images:
            editor.redirect(old, editor.builder.transpose(new, inverse(CHANNELS_LAST)))
    with workspace.provenance.within(workspace.provenance.origin):  # the last transposes belong to no node either
        for op in editor.visit():
            editor.keep(op)
    editor.commit()
    for i, x in enumerate(graph.outputs):
        if is_image[i]:
            graph.outputs[i] = editor.builder.transpose(x, CHANNELS_LAST)
    return names


def _is_laid_out_already(plan: LayoutPlan, tensor: Tensor) -> bool:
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
                if op and plan.builder.table[op.kind].layout.is_fixed:
                    if moving_axes(reached.tensor, wanted) == moving_axes(reached.tensor, stored):
                        best = max(best, 1 + (reached.tensor.shape[wanted[-1]] == tensor.shape[order[-1]]))
                elif (state := link.state_for(stored)) is not None:
                    onward = [x for x in link.node.links if x.side is not None and x.value not in seen]
                    seen.update(x.value for x in onward)
                    queue.extend((x.value, x.order(state)) for x in onward)
        return best

    return agreement(identity(4)) > agreement(CHANNELS_LAST)


def as_stored(graph: Graph, feeds: Mapping[str, Array], channels_last: Collection[str]) -> list[Array]:
    """The source's inputs in the graph's order and layout, and as float32 where the graph has come to take that."""

    def stored(name: str, x: Tensor) -> Array:
        array = np.ascontiguousarray(feeds[name].transpose(CHANNELS_LAST)) if name in channels_last else feeds[name]
        return array.astype(np.float32, copy=False) if x.dtype == "f32" else array

    return list(map(stored, graph.input_names, graph.inputs))
