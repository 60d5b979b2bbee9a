"""The stages of a conversion. Each is a function of a graph and the rules, and none knows an op."""

from collections.abc import Callable
from typing import Any

from ..graph import Graph, Op
from ..language.bodies import as_list
from .builder import Builder
from .inference import field_of
from .layout import CHANNELS_LAST, make_images_channels_last, optimise_layout
from .legalize import legalize
from .lower import Lowered, lower
from .rewrite import rewrite
from .storage import prepare_storage
from .workspace import Workspace

__all__ = [
    "CHANNELS_LAST",
    "Builder",
    "Lowered",
    "Workspace",
    "expand_meanings",
    "field_of",
    "lower",
    "make_images_channels_last",
    "optimise",
    "versions",
]


def optimise(model: Graph, workspace: Workspace, target: dict[str, Any]) -> None:
    """Takes a lowered graph to one that can be written."""
    for graph in list(model.walk()):
        optimise_layout(graph, workspace)  # first, so that no transpose hides a pattern
        if rewrite(graph, workspace, "simplify") and optimise_layout(graph, workspace):
            rewrite(graph, workspace, "simplify")
        legalize(graph, workspace, target)
        rewrite(graph, workspace, "finish")
        prepare_storage(graph, workspace)


def versions(workspace: Workspace) -> Callable[[Op], int]:
    builder = Builder(workspace)
    return lambda op: int(field_of(builder, op, "version", 1))


def expand_meanings(model: Graph, workspace: Workspace) -> None:
    """Replaces each op that has a `means` by that, so that the executor needs no kernel for it."""
    for graph in list(model.walk()):
        while any("means" in workspace.rules.ops[op.kind].entry for op in graph.ops):
            builder, meant = Builder(workspace, inputs=graph.inputs), dict[Any, Any]()
            for op in graph.ops:
                op.inputs, workspace.origin = [meant.get(x, x) for x in op.inputs], op.origin
                workspace.uncacheable_reads += 1
                if (meaning := field_of(builder, op, "means")) is None:
                    builder.adopt(op)
                for old, new in zip(op.outputs, as_list(meaning), strict=False):
                    meant[old] = builder.local(new)
                    meant[old].source = meant[old].source or old.source
            graph.ops, graph.outputs = builder.ops, [meant.get(x, x) for x in graph.outputs]
