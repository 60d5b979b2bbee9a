"""Runs a materialized graph with the runtime's own arithmetic, for the figures of a conversion."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from ...execute import Draws, execute
from ...fidelity import decibels
from ...fidelity.inputs import without_padding
from ...ir import Array, Op, Tensor
from ..calibrate.calibration import Inputs
from ..calibrate.scored_tensors import inner_figures
from ..materialize.materializer import Materialized
from ..network import History, Network, Perturbation
from ..outcome import Dataset, Outcome, as_fed
from .evaluator import Errors, SqnrEvaluator

_MOST_TURNS = 8  # of a loop, at which its layers are measured
_MOST_SAMPLES = 8  # that are tried, to reach the layers in every branch
_LARGE_BYTES = 2**22


def measure(materialized: Materialized, evaluator: SqnrEvaluator, dataset: Dataset) -> Outcome:
    fidelity = dataset.evaluate(materialized.graph)
    fidelity.sqnr |= _inner_figures(materialized, evaluator)
    return Outcome(
        materialized.graph, fidelity, _layer_sqnr(materialized, evaluator), float_fallbacks=materialized.float_fallbacks
    )


def _run(materialized: Materialized, network: Network, sample: Inputs, exact: History, kept: set[Tensor]) -> History:
    """Runs the graph with the float network's choices. Returns the first values and the last of each kept tensor."""
    graph, found, forced = materialized.graph, History(), network.forcing_choices(exact).hooks
    draws, seed = Draws(graph, network.table), network.seed(sample)

    def watched(tensor: Tensor, array: Array) -> Array:
        if (original := materialized.counterparts.get(tensor)) is None:
            return array
        if original in kept:
            found[original] = [*found.get(original, [])[:_MOST_TURNS], np.asarray(tensor.dequantize(array))]
        return forced[original](array) if original in forced else array

    def watch(op: Op, results: list[Array]) -> list[Array]:
        return list(map(watched, op.outputs, draws.of(op, results, seed)))

    execute(graph, list(map(watched, graph.inputs, as_fed(graph, sample))), network.table, watch)
    return found


def _inner_figures(materialized: Materialized, evaluator: SqnrEvaluator) -> dict[str, float]:
    figures, errors = inner_figures(evaluator.network), Errors()
    if not figures:
        return {}
    for sample, exact in zip(evaluator.samples, evaluator.exact, strict=True):
        found = _run(materialized, evaluator.network, sample, exact, set(evaluator.signals))
        evaluator.add(errors, sample, exact, {x: arrays[-1] for x, arrays in found.items()})
    by_tensor = evaluator.decibels(errors)
    measured = {name: [by_tensor[x] for x in tensors if x in by_tensor] for name, tensors in figures.items()}
    named = {name: min(own) for name, own in measured.items() if own}
    lowest = {name.partition(" (before ")[0]: name for name in sorted(named, key=named.__getitem__, reverse=True)}
    return {name: figure for name, figure in named.items() if name in lowest.values()}  # of an output's decisions


def _is_large_and_exact(tensor: Tensor) -> bool:
    """Such a tensor, like the scores of a float attention, would only fill the memory: its op adds no error."""
    op, is_large = tensor.producer, not tensor.has_open_size and tensor.nbytes > _LARGE_BYTES
    return bool(is_large and op and not op.is_quantized and not any(x and x.is_constant for x in op.inputs))


def _layer_sqnr(materialized: Materialized, evaluator: SqnrEvaluator) -> dict[str, float]:
    """Each node's SQNR against its float op on the same operands, on the first sample that reaches it."""
    network, figures = evaluator.network, dict[Tensor, float]()
    wanted = {x for new, x in materialized.counterparts.items() if x.dtype == "f32" and not _is_large_and_exact(new)}
    ends = {old: new.qparams.range for new, old in materialized.counterparts.items() if new.quantization}

    def compared(tensor: Tensor, values: Iterator[Array], own: Array) -> Array:
        if (got := next(values, None)) is None or got.shape != own.shape:
            return own
        # The ranges hold every sample, so what lies beyond one is cut on purpose, as by a ReLU6 that follows.
        figures.setdefault(tensor, decibels(real(got), real(np.clip(own, *ends.get(tensor, (-np.inf, np.inf))))))
        return got

    for sample, exact in zip(evaluator.samples[:_MOST_SAMPLES], evaluator.exact, strict=False):
        real = without_padding(network.graph.input_names, sample)
        found = _run(materialized, network, sample, exact, wanted)
        hooks = {x: partial(compared, x, iter(arrays[:_MOST_TURNS])) for x, arrays in found.items()}
        network.run(sample, network.forcing_choices(exact, Perturbation(hooks, {})), kept=())
        if not network.outermost or figures.keys() >= wanted:
            break
    layers: dict[str, float] = {}
    for op in (op for op in network.ops if not op.subgraphs):
        for figure in (figures[x] for x in op.outputs if x in figures):
            layers[op.origin.node] = min(figure, layers.get(op.origin.node, figure))
    return layers
