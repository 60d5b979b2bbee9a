"""Lets the executor run the ops that a pack adds, as what they mean."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ...builder.builder import Builder
from ...builder.workspace import Workspace
from ...execute import execute
from ...execute.run import FALLBACK_KERNELS
from ...ir import Array, Graph, Op, Tensor
from .decompose import decompose_all


@contextmanager
def decompositions_as_kernels(workspace: Workspace) -> Iterator[None]:
    """Meanwhile the executor runs an op that it has no kernel for as what the op means."""
    latest: dict[Op, tuple[object, Graph]] = {}  # calibration runs each op once for every sample

    def run(op: Op, arrays: list[Array | None]) -> list[Array]:
        given = {x: a for x, a in zip(op.inputs, arrays, strict=True) if x and a is not None and not x.is_constant}
        key = [*op.inputs, *(array.shape for array in given.values())]
        graph = latest[op][1] if op in latest and latest[op][0] == key else meaning(op, given)
        if op.outputs and not op.is_quantized:  # the others are passing trials, whose weights must not pile up
            latest[op] = key, graph
        return execute(graph, list(given.values()), None)

    def meaning(op: Op, given: dict[Tensor, Array]) -> Graph:
        own = {x: replace(x, shape=array.shape, producer=None) for x, array in given.items()}
        graph = Graph(list(own.values()))
        operands = [x and own.get(x, x) for x in op.inputs]
        if op.is_quantized:
            graph.outputs = [replace(x) for x in op.outputs]
            graph.ops = [Op(op.kind, operands, graph.outputs, op.options, op.origin)]
        else:
            builder = Builder(workspace)
            workspace.begin(op.origin)
            results = builder.emit(workspace.rules.ops[op.kind], operands, op.options)
            graph = builder.graph(graph.inputs, results if isinstance(results, list) else [results])
        decompose_all(graph, workspace)
        return graph

    token = FALLBACK_KERNELS.set({kind: run for kind, spec in workspace.rules.ops.items() if spec.is_decomposable})
    try:
        yield
    finally:
        FALLBACK_KERNELS.reset(token)
