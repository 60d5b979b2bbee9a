"""Runs a quantized graph with the runtime's own arithmetic, for the figures of a conversion."""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from ..execute import Draws, execute
from ..fidelity import decibels
from ..fidelity.inputs import without_padding
from ..ir import Array, Graph, Op, Tensor
from .calibration import Inputs
from .judge import Errors, Judge
from .network import Change, History, Network
from .outcome import Dataset, Outcome, as_fed
from .scoring import inner_figures

Twins = Mapping[Tensor, Tensor]  # for a tensor of the quantized graph, the float tensor that it stands for
_MOST_TURNS = 8  # of a loop, at which its layers are measured
_MOST_SAMPLES = 8  # that are tried, to reach the layers in every branch


def measure(graph: Graph, twins: Twins, judge: Judge, dataset: Dataset) -> Outcome:
    fidelity = dataset.evaluate(graph)
    fidelity.sqnr |= _inner_figures(graph, twins, judge)
    return Outcome(graph, judge.samples[0], fidelity, _layers(graph, twins, judge))


def _run(graph: Graph, twins: Twins, network: Network, sample: Inputs, exact: History, kept: set[Tensor]) -> History:
    """The first values that the kept tensors take and their last one, given the float network's choices."""
    found, following, draws = History(), network.following(exact), Draws(graph, network.table)
    seed = network.seed(sample)

    def watched(tensor: Tensor, array: Array) -> Array:
        if (twin := twins.get(tensor)) is None:
            return array
        if twin in kept:
            found[twin] = [*found.get(twin, [])[:_MOST_TURNS], np.asarray(tensor.dequantize(array))]
        return following[twin](array) if twin in following else array

    def watch(op: Op, results: list[Array]) -> list[Array]:
        return list(map(watched, op.outputs, draws.of(op, results, seed)))

    execute(graph, list(map(watched, graph.inputs, as_fed(graph, sample))), network.table, watch)
    return found


def _inner_figures(graph: Graph, twins: Twins, judge: Judge) -> dict[str, float]:
    figures, errors = inner_figures(judge.network), Errors()
    for sample, exact in zip(judge.samples, judge.exact, strict=True) if figures else ():
        found = _run(graph, twins, judge.network, sample, exact, set(judge.signals))
        judge.add(errors, sample, exact, ((x, arrays[-1]) for x, arrays in found.items()))
    by_tensor = judge.decibels(errors)
    measured = {name: [by_tensor[x] for x in tensors if x in by_tensor] for name, tensors in figures.items()}
    named = {name: min(own) for name, own in measured.items() if own}
    lowest = {name.partition(" (before ")[0]: name for name in sorted(named, key=named.__getitem__, reverse=True)}
    return {name: figure for name, figure in named.items() if name in lowest.values()}  # of an output's decisions


def _layers(graph: Graph, twins: Twins, judge: Judge) -> dict[str, float]:
    """Each node's result against that of its float op on the same operands, on the first sample that reaches it."""
    network, figures = judge.network, dict[Tensor, float]()
    wanted = {x for x in twins.values() if x.dtype == "f32"}
    ends = {old: new.qparams.range for new, old in twins.items() if new.quantization}

    def compared(tensor: Tensor, values: Iterator[Array], own: Array) -> Array:
        if (got := next(values, None)) is None or got.shape != own.shape:
            return own
        # The ranges hold every sample, so what lies beyond one is cut on purpose, as by a ReLU6 that follows.
        figures.setdefault(tensor, decibels(real(got), real(np.clip(own, *ends.get(tensor, (-np.inf, np.inf))))))
        return got

    for sample, exact in zip(judge.samples[:_MOST_SAMPLES], judge.exact, strict=False):
        real = without_padding(network.graph.input_names, sample)
        found = _run(graph, twins, network, sample, exact, wanted)
        rounding = {x: partial(compared, x, iter(arrays[:_MOST_TURNS])) for x, arrays in found.items()}
        for _ in network.run(sample, Change({**rounding, **network.following(exact)}, {})):
            pass
        if not network.outermost or figures.keys() >= wanted:
            break
    layers: dict[str, float] = {}
    for op in (op for op in network.ops if not op.subgraphs):
        for figure in (figures[x] for x in op.outputs if x in figures):
            layers[op.origin.node] = min(figure, layers.get(op.origin.node, figure))
    return layers
