"""Estimates the error from decisions inside a model that quantization flips, such as the condition of a branch.

One input in a hundred may take the other branch, which dominates the error and which a few dozen samples miss. Flips
are as frequent as the noise is large. So the source is run with much more noise on what it decides from, and the error
that this causes is scaled down to the noise that the program has there.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice

import numpy as np

from ..execute import Draws, execute, run_op
from ..ir import Array, Graph, Op
from ..language import OpTable
from ..passes.dataflow import Dataflow
from ..samples.reading import Sample

_NOISE = 0.3  # of an operand's standard deviation
_MOST_SAMPLES = 64
_MOST_DECISIONS = 256  # of one op; of more, the samples themselves show enough flips


def deciding_ops(graph: Graph, table: OpTable) -> Iterator[Op]:
    """The comparisons and the rankings that make few decisions."""
    for op in graph.all_ops():
        traits = table[op.kind].traits if op.kind in table else frozenset[str]()
        count = np.prod([size for x in op.outputs[:1] for size in x.shape if type(size) is int])
        if "jumps" in traits and traits & {"compares", "only_compares"} and count <= _MOST_DECISIONS:
            yield op


class Flips:
    """The source's results with noise on its decisions."""

    def __init__(self, source: Dataflow, samples: Callable[[], Iterable[Sample]], outputs: Iterable[str]) -> None:
        """`outputs` names those that have an SQNR."""
        self._source, graph = source, source.graph
        learned = {x for op in source.ops if source.has(op, "weighted") for x in op.outputs}
        learned |= source.computed_from(learned)
        scored = {graph.named_outputs[name] for name in outputs}
        self._operands = {
            op: operand
            for op in deciding_ops(graph, source.table)
            if (operand := next((x for x in source.activations(op) if x in learned), None))
            if not scored.isdisjoint(source.computed_from(x for x in op.outputs if x.dtype != "f32"))
        }
        self._feeds = [sample.feeds for sample in islice(samples(), _MOST_SAMPLES)] if self._operands else []
        exact = [self._run(number, {}) for number in range(len(self._feeds))]
        self._exact = [operands for _, operands in exact]
        by_op = {op: [own[op] for own in self._exact if op in own] for op in self._operands}
        self._noises = {op: _NOISE * std for op, arrays in by_op.items() if (std := _std(arrays)) > 0}
        self.results = [  # with the added noise in both signs, and without it
            (self._run(number, {op: sign * noise for op, noise in self._noises.items()})[0], want)
            for number, (want, _) in enumerate(exact)
            for sign in (1, -1)
        ]

    def covers(self, count: int) -> bool:
        """Whether the estimate uses that many samples."""
        return count <= len(self._feeds)

    def weight(self, seen: list[list[Array]]) -> float:
        """The program's noise as a share of the added one. `seen` has what it decides from, for each sample."""
        shares = [0.0]
        for op, noise in self._noises.items():
            # Rewrites rename ops, so the operand that is nearest in value is taken for the same one.
            errors = [
                min(float(np.abs(x.ravel() - exact[op].ravel()).mean()) for x in alike)
                for exact, arrays in zip(self._exact, seen, strict=False)
                if op in exact and (alike := [x for x in arrays if x.size == exact[op].size > 0])
            ]
            hardest = sorted(errors or [0])[-max(len(errors) // 4, 1) :]  # weights may be fitted to the others
            shares.append(float(np.mean(hardest) / (noise * np.sqrt(2 / np.pi))))
        return max(share for share in shares if share < 1)  # with more noise, the samples show the flips

    def _run(self, number: int, noises: Mapping[Op, float]) -> tuple[dict[str, Array], dict[Op, Array]]:
        """The outputs, and the first operand that each decision had."""
        graph, random = self._source.graph, np.random.default_rng(number)
        inputs, draws = [self._feeds[number][name] for name in graph.input_names], Draws(graph, self._source.table)
        wanted = {x for op in self._operands for x in op.inputs}
        values, first = dict(zip(graph.inputs, inputs, strict=True)), dict[Op, Array]()

        def watch(op: Op, results: list[Array]) -> list[Array]:
            results = draws.of(op, results, number)
            if op in self._operands and all(x is None or x.is_constant or x in values for x in op.inputs):
                operands = [None if x is None else x.data if x.is_constant else values[x] for x in op.inputs]
                first.setdefault(op, own := values[self._operands[op]])
                noise = noises.get(op, 0) * random.standard_normal(own.shape)
                operands[op.inputs.index(self._operands[op])] = (own + noise).astype(own.dtype)
                results = [x if x.dtype.kind == "f" else y for x, y in zip(results, run_op(op, operands), strict=True)]
            values.update((x, array) for x, array in zip(op.outputs, results, strict=True) if x in wanted)
            return results

        return dict(zip(graph.output_names, execute(graph, inputs, None, watch), strict=True)), first


def _std(arrays: list[Array]) -> float:
    """The standard deviation of the elements over the samples."""
    alike = [x for x in arrays if x.shape == arrays[0].shape and x.size and np.isfinite(x).all()]
    return float(np.sqrt(np.var(alike, 0, np.float64).mean())) if alike else 0
