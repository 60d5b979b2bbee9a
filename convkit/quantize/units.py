"""Keeps offsets and columns in different units out of the integers, at a model's inputs and outputs.

One scale cannot serve a price beside a probability, or a pressure of 1013 that varies by 8. So the first layer gets
centred columns that count alike, the last one gives such columns, and the steps outside them stay in float.
"""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from ..builder import Builder
from ..builder.editor import detached_ops
from ..fidelity import Signal
from ..ir import Array, Op, Tensor
from .calibration import Inputs
from .network import Network

_MOST_SAMPLES = 32
_ROUNDING = 1e-6  # of the terms of a sum
_UNEVEN_WEIGHTS = 16  # the ratio of two inputs' weights at which 8 bits leave the smaller ones only 4


class _Survey:
    """The values that some tensors take on the samples."""

    def __init__(self, network: Network, ops: list[Op] | None, kept: Iterable[Tensor], samples: list[Inputs]) -> None:
        self.signals = {x: Signal(x in network.probabilities) for x in kept if x.dtype == "f32" and not x.is_constant}
        self.examples: dict[Tensor, Array] = {}
        for sample in samples[:_MOST_SAMPLES]:
            given = network.feed(sample)
            for tensor, array in (
                (*given.items(), *network.stream(given, ops)) if ops is not None else network.run(sample)
            ):
                if tensor in self.signals and array.size:
                    self.signals[tensor].add(array)
                    self.examples[tensor] = array

    def is_uneven(self, tensor: Tensor) -> bool:
        return tensor in self.signals and self.signals[tensor].is_uneven()


def standardise_inputs(network: Network, samples: list[Inputs], for_integers: bool) -> set[Tensor]:
    """Changes the graph in place, and gives the tensors that have to stay in float. `samples` are real, if any.

    A hybrid layer finds its own range for each row, and suffers only where its weights show that the units differ.
    """
    graph, layers = network.graph, [op for op in network.graph.ops if network.is_weighted(op)]
    ops = _before_the_layers(network)
    survey = _Survey(network, ops, [*graph.inputs, *(x for op in ops for x in op.outputs)], samples)
    uneven = set(filter(survey.is_uneven, graph.inputs))
    uneven |= network.computed_from(uneven, survey.is_uneven)
    for op in layers:
        x = network.operand(op, "x")
        if x and x in network.signal and x in survey.signals and (x in uneven or not for_integers):
            uneven |= _standardise_operand(network, op, x, survey if x in uneven else None)
    return uneven


def _before_the_layers(network: Network) -> list[Op]:
    known, found = set(network.graph.inputs), []
    for op in network.graph.ops:
        if all(x in known or x.is_constant for x in op.inputs if x) and not network.has(
            op, "weighted", "branches", "loops"
        ):
            known.update(op.outputs)
            found.append(op)
    return found


def _standardise_operand(network: Network, layer: Op, x: Tensor, survey: _Survey | None) -> set[Tensor]:
    filter, axis = network.operand(layer, "filter"), network.axis(layer, "in")
    if filter is None or filter.shape[axis] != x.shape[-1] or filter.packed or not network.mixes_channels(layer):
        return set()
    weights = np.moveaxis(filter.data, axis, -1)
    norms = np.sqrt(np.square(weights, dtype=np.float64).reshape(-1, weights.shape[-1]).sum(0))
    if not 0 < norms.max() < np.inf or (not survey and norms.max() < _UNEVEN_WEIGHTS * norms[norms > 0].min()):
        return set()
    means, response = np.zeros(len(norms), np.float32), None
    if survey and (response := _response(network, layer, x, survey)) is not None:
        means = survey.signals[x].by_channel()[0]
        layer.inputs = network.with_operands(layer, bias=Tensor.of(response))
    factors = (norms / np.median(norms[norms > 0])).astype(np.float32)
    evened = np.moveaxis(weights / np.where(factors > 0, factors, 1), -1, axis)
    scaled, ops = _affine(network, layer, x, ("-", means), ("*", factors))
    layer.inputs = network.with_operands(layer, x=scaled, filter=Tensor.of(evened))
    place = network.graph.ops.index(layer)
    network.graph.ops[place:place] = ops
    return {op.first_input for op in ops}


def _response(network: Network, layer: Op, x: Tensor, survey: _Survey) -> Array | None:
    """What the layer makes of the mean of each channel, if that is the same everywhere, as it is without padding."""
    plain = Op(
        layer.kind, layer.inputs, [], layer.options | {name: "NONE" for name in ["activation"] if name in layer.options}
    )
    [result] = network.step(plain, {x: np.broadcast_to(survey.signals[x].by_channel()[0], survey.examples[x].shape)})
    rows, filter = result.reshape(-1, result.shape[-1]), network.operand(layer, "filter")
    assert filter is not None
    terms = np.abs(np.moveaxis(filter.data, network.axis(layer, "in"), -1) * survey.signals[x].by_channel()[0])
    has_one_tap = filter.count == x.shape[-1] * rows.shape[1]
    is_even = np.allclose(rows, rows[:1], 0, _ROUNDING * terms.sum() / rows.shape[1])
    is_even &= has_one_tap or all(type(size) is int for size in x.shape[1:])  # another size may need padding
    return rows[0].copy() if len(rows) and is_even and "bias" in network.table[layer.kind].operands else None


def standardise_outputs(network: Network, uneven_outputs: list[Tensor], samples: list[Inputs]) -> set[Tensor]:
    """Changes the graph in place, and gives the tensors that have to stay in float."""
    if not uneven_outputs:
        return set()
    survey = _Survey(network, None, _after_the_layers(network, uneven_outputs), samples)
    uneven = list(uneven_outputs)
    for x in uneven:
        if x.producer and not network.is_weighted(x.producer):
            uneven += [y for y in network.activations(x.producer) if survey.is_uneven(y) and y not in uneven]
    floats = set(uneven)
    for x in uneven:
        if x.producer and network.is_weighted(x.producer):
            floats = floats - {x} | _standardise_result(network, x.producer, survey.signals[x])
    return floats


def _after_the_layers(network: Network, outputs: list[Tensor]) -> Iterator[Tensor]:
    needed = set(outputs)
    for op in reversed(network.graph.ops):
        if not needed.isdisjoint(op.outputs) and not network.is_weighted(op):
            needed.update(network.activations(op))
    return iter(needed)


def _standardise_result(network: Network, layer: Op, signal: Signal) -> set[Tensor]:
    """The layer's weights stay on integers, even where it cannot be changed."""
    [result], filter, bias = layer.outputs, network.operand(layer, "filter"), network.operand(layer, "bias")
    if filter is None or not network.says(layer, "homogeneous") or type(result.shape[-1]) is not int:
        return set()
    means, spreads = signal.by_channel()
    if layer.options.get("activation", "NONE") != "NONE":  # an offset cannot pass it
        means, spreads = np.zeros_like(means), np.hypot(means, spreads)
    spreads = np.where(spreads > 0, spreads, np.abs(means) + (means == 0)).astype(np.float32)
    axis, shifted = network.axis(layer, "out"), (0 if bias is None else bias.data) - means
    evened = np.moveaxis(np.moveaxis(filter.data, axis, -1) / spreads, -1, axis)
    layer.inputs = network.with_operands(layer, filter=Tensor.of(evened), bias=Tensor.of(shifted / spreads))
    layer.outputs = [Tensor("f32", result.shape, producer=layer)]
    *ops, last = _affine(network, layer, layer.outputs[0], ("*", spreads), ("+", means))[1]
    ops.append(Op(last.kind, last.inputs, [result], last.options, last.origin))
    place = network.graph.ops.index(layer) + 1
    network.graph.ops[place:place] = ops
    return {x for op in ops for x in op.outputs}


def _affine(network: Network, layer: Op, x: Tensor, *steps: tuple[str, Array]) -> tuple[Tensor, list[Op]]:
    ops = []
    for symbol, vector in steps:
        if symbol == "*" or vector.any():
            constant = Tensor.of(vector.astype(np.float32))
            x, made = detached_ops(network.workspace, layer.origin, x, partial(_operation, symbol, constant))
            ops += made
    return x, ops


def _operation(symbol: str, constant: Tensor, builder: Builder, x: Tensor) -> Tensor:
    return builder.tensor(builder.operate(symbol, x, constant))
