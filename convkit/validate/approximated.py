"""Validates a file with approximations against a baseline: a graph with the same ones, and without other rewrites."""

from collections.abc import Iterable, Mapping

import numpy as np

from ..errors import ValidationError
from ..execute import execute
from ..frontend.reader import Model
from ..ir import Array, Graph, Op
from ..ir.sizes import symbols_in
from ..samples.reading import Sample
from .oracle.onnx_runtime import Value
from .oracle.oracle import Oracle


class Baseline(Oracle):
    """Stands in for the source, by running a graph on numpy."""

    def __init__(self, model: Model, graph: Graph) -> None:
        super().__init__(model)
        self.graph = graph

    def trace(self, feeds: Mapping[str, Array], names: Iterable[str]) -> dict[str, Value]:
        values: dict[str, Value] = {}
        wanted, main = set(names), set(self.graph.ops)

        def watch(op: Op, results: list[Array]) -> list[Array]:
            for tensor, array in zip(op.outputs, results, strict=True):
                if op in main and (source := tensor.source) and source.name in wanted and not source.qparams:
                    order = source.order or range(array.ndim)
                    if len(order) == array.ndim:
                        values[source.name] = array.transpose(np.argsort(order).tolist()).copy()
            return results

        outputs = execute(self.graph, [feeds[name] for name in self.graph.input_names], None, watch)
        values.update(zip(self.graph.output_names, outputs, strict=True))
        return values

    def second_opinion(self, name: str, traced: Mapping[str, Value]) -> None:
        """There is none, since only the rules know what they approximate."""

    def check_shapes(self, sample: Sample) -> None:
        """Refuses an output whose shape is not the source's. A size that depends on values may differ."""
        given = set(symbols_in(size for x in self.graph.inputs for size in x.shape))
        results = self.trace(sample.feeds, ())
        for name, expected in sample.expected.items():
            got, want = np.asarray(results[name]).shape, expected.shape
            fixed = [i for i, n in enumerate(self.graph.named_outputs[name].shape) if given.issuperset(symbols_in([n]))]
            if len(got) != len(want) or any(got[axis] != want[axis] for axis in fixed):
                raise ValidationError(f"the output `{name}` has the shape {list(got)}, and should have {list(want)}")
