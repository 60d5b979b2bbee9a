"""Fixes a size that depends on data, such as the length of `x[p:p + 2]`, where an output declares it."""

from collections.abc import Sequence
from contextlib import suppress

import onnx

from ..ir import Dim, Graph, Size, Undecided, sizes
from ..language.evaluation.scope import Function
from .base import AbstractBuilder
from .workspace import Workspace


def is_declared(builder: AbstractBuilder, size: Dim, usual: int, axis: int) -> bool:
    """Whether the model declares that `size` is the usual one. A first lowering only collects these questions."""
    workspace, place = builder.workspace, (builder.workspace.provenance.origin.node, axis)
    if builder.runs_always and isinstance(size, Size) and size.atom:
        workspace.sizes.usual[place] = size.atom, usual
    return place in workspace.sizes.declared


def settle(graph: Graph, outputs: Sequence[onnx.ValueInfoProto], workspace: Workspace) -> bool:
    """Marks the sizes that the declared output shapes confirm. Returns whether to lower the model again."""
    given = set(sizes.symbols_in(size for x in graph.inputs for size in x.shape))
    usual = {place: pair for place, pair in workspace.sizes.usual.items() if _reads_data(pair[0], given)}
    for output, tensor in zip(outputs, graph.outputs, strict=True):
        for dim, size in zip(output.type.tensor_type.shape.dim, tensor.shape, strict=False):
            if not isinstance(size, Size) or dim.dim_value <= 0:
                continue
            for place, (atom, value) in usual.items():
                with suppress(Undecided):
                    if sizes.evaluate(size, {atom: value}) == dim.dim_value:
                        workspace.sizes.declared.add(place)
    return bool(workspace.sizes.declared)


def _reads_data(atom: sizes.Atom, given: set[sizes.Atom]) -> bool:
    return not given.issuperset(sizes.symbols_in([sizes.from_atom(atom)]))


FUNCTIONS: dict[str, Function] = {"is_declared": is_declared}
