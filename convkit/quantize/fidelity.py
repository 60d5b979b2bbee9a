"""Measures a quantized network against the float one, part by part."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from ..graph import Array, Graph, Op, Tensor
from .calibration import Extremes, Inputs
from .network import Network

_MASK_NAMES = ("attention_mask", "input_mask")
_APART = 8  # parts of an output whose ranges differ by this factor cannot share a scale


class Scoring(NamedTuple):
    """The tensors that stand for the outputs, and the ops after them that only put parts together."""

    names: dict[Tensor, str]
    assembly: set[Op]


def scoring(network: Network, extremes: Extremes) -> Scoring:
    names, assembly = dict[Tensor, str](), set[Op]()
    decided = _past_a_decision(network)
    for name, output in zip(network.graph.output_names, network.graph.outputs, strict=True):
        if output in decided:  # a ranking or a label has no SQNR, but what it is decided from has
            names |= {x: f"{name} (before {op.origin.node})" for x, op in _deciders(network, output, decided)}
        elif output.dtype == "f32" and not output.is_constant:
            parts, ops = _parts(network, output)
            spans = [high - low for low, high in map(extremes.span, parts)]
            if max(spans) > _APART * min(spans):
                names |= {part: f"{name} (part {i} of {len(parts)})" for i, part in enumerate(parts, 1)}
                assembly.update(ops)
            else:
                names.setdefault(output, name)
    return Scoring(names, assembly)


def _parts(network: Network, output: Tensor) -> tuple[list[Tensor], list[Op]]:
    """The tensors that an output is merely put together from, and the ops that do it."""
    op = output.producer
    if op is None or "moves_data" not in network.table[op.kind].traits or len(op.outputs) > 1:
        return [output], []
    inner = [_parts(network, x) if len(network.readers[x]) == 1 else ([x], []) for x in network.activations(op)]
    parts = list(dict.fromkeys(part for found, _ in inner for part in found))
    return (parts, [op, *(x for _, ops in inner for x in ops)]) if len(parts) > 1 else ([output], [])


def split_outputs(graph: Graph, assembled: set[Tensor]) -> None:
    """Makes each part of an output an output, since one integer tensor cannot have a scale for each."""

    def parts(tensor: Tensor) -> list[Tensor]:
        inputs = tensor.producer.inputs if tensor.producer and tensor in assembled else []
        return [part for x in inputs if x and x.dtype == "f32" for part in parts(x)] or [tensor]

    named = []
    for name, output in zip(graph.output_names, graph.outputs, strict=True):
        found = parts(output)
        named += [(f"{name}:{i}" if len(found) > 1 else name, part) for i, part in enumerate(found)]
    graph.output_names, graph.outputs = [name for name, _ in named], [part for _, part in named]


def _past_a_decision(network: Network) -> set[Tensor]:
    decided: set[Tensor] = set()
    for op in network.graph.ops:
        decides = network.activations(op) and any(x.dtype[0] != "f" for x in op.outputs)
        if (
            decides and "value" not in network.table[op.kind].entry and not _is_input_only(network, op)
        ) or not decided.isdisjoint(op.inputs):
            decided.update(op.outputs)
    return decided


def _is_input_only(network: Network, op: Op) -> bool:
    return all(x.producer is None or not network.activations(x.producer) for x in network.activations(op))


def _deciders(network: Network, output: Tensor, decided: set[Tensor]) -> Iterable[tuple[Tensor, Op]]:
    pending, seen = [output], {output}
    for tensor in pending:
        op = tensor.producer
        for x in (x for x in op.inputs if x and x not in seen and not x.is_constant) if op else ():
            seen.add(x)
            if x in decided:
                pending.append(x)
            elif x.dtype == "f32" and op:
                yield x, op


def real_tokens(network: Network, sample: Inputs) -> Array | None:
    """Where an attention mask is set. Results at padding mean nothing, and are chaotic even in float."""
    masks = (x for name, x in zip(network.graph.input_names, sample, strict=True) if name.endswith(_MASK_NAMES))
    return next((mask == 1 for mask in masks if mask.ndim == 2 and (mask == 1).any()), None)


class Noise:
    """The SQNR of tensors: their mean signal against their mean error on the quarter of the samples that is worst.

    Inputs in the field vary more than a few dozen samples do, and the hard ones are where a model gives way.
    """

    def __init__(self) -> None:
        self._sums: dict[Tensor, list[list[float]]] = {}

    def add(self, tensor: Tensor, got: Array, want: Array, tokens: Array | None = None) -> None:
        if tokens is not None and got.shape == want.shape and want.shape[: tokens.ndim] == tokens.shape:
            got, want = got[tokens], want[tokens]
        with np.errstate(all="ignore"):
            is_signal = np.abs(want) < 1e30  # a mask's constant is none
            error = np.where(is_signal, got - want, 0) if got.shape == want.shape else want
            sums = [np.square(x, dtype=np.float64).sum() for x in (np.where(is_signal, want, 0), error)]
        self._sums.setdefault(tensor, []).append(np.nan_to_num(sums, nan=np.inf, posinf=np.inf).tolist())

    def decibels(self) -> dict[Tensor, float]:
        return {tensor: _decibels(*np.transpose(sums)) for tensor, sums in self._sums.items()}

    def worst(self) -> float:
        return min(self.decibels().values(), default=math.inf)


def _decibels(signals: Array, errors: Array) -> float:
    error = np.sort(errors)[-max(len(errors) // 4, 1) :].mean()
    return math.inf if error == 0 else 10 * math.log10(max(signals.mean() / error, 1e-30))


class Judge:
    """Knows the float network's results on some samples."""

    def __init__(self, network: Network, scored: Iterable[Tensor], samples: list[Inputs]) -> None:
        self.scored, self.samples = set(scored), samples
        self._tokens = [real_tokens(network, sample) for sample in samples]
        self._wanted = [self._scored(network.stream(network.feed(sample))) for sample in samples]

    def _scored(self, tensors: Iterable[tuple[Tensor, Array]]) -> Mapping[Tensor, Array]:
        return {tensor: array for tensor, array in tensors if tensor in self.scored}

    def noise(self, runs: Iterable[Iterable[tuple[Tensor, Array]]]) -> Noise:
        """`runs` gives the tensors of one run for each of the judge's samples."""
        noise = Noise()
        for run, wanted, tokens in zip(runs, self._wanted, self._tokens, strict=True):
            for tensor, array in self._scored(run).items():
                noise.add(tensor, array, wanted[tensor], tokens)
        return noise
