"""Standardizes the inputs and outputs whose columns have large offsets or different units.

One scale cannot serve a price beside a probability, or a pressure of 1013 that varies by 8. So the first layer gets
centred columns that count alike, the last one gives such columns, and the steps outside them stay in float.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from ...builder import Builder
from ...builder.editor import detached_ops
from ...fidelity import Signal
from ...ir import Array, Op, Tensor
from ..network import Network, Perturbation
from .calibration import Inputs

_MOST_SAMPLES = 32
_ROUNDING = 1e-6  # of the terms of a sum
_UNEVEN_WEIGHTS = 16  # the ratio of two inputs' weights at which 8 bits leave the smaller ones only 4


class _Statistics:
    """The values that some tensors take on the samples."""

    def __init__(self, network: Network, ops: list[Op], kept: Iterable[Tensor], samples: list[Inputs]) -> None:
        self.signals = {x: Signal(x in network.probabilities) for x in kept if x.dtype == "f32" and not x.is_constant}
        self.examples: dict[Tensor, Array] = {}
        for sample in samples[:_MOST_SAMPLES]:
            given = network.feed(sample)
            for tensor, array in (given | network.rerun(given, ops, Perturbation({}, {}), self.signals)).items():
                if tensor in self.signals and array.size:
                    self.signals[tensor].add(array)
                    self.examples[tensor] = array

    def is_uneven(self, tensor: Tensor) -> bool:
        return tensor in self.signals and self.signals[tensor].is_uneven()


def standardize_inputs(network: Network, samples: list[Inputs], for_integers: bool) -> set[Tensor]:
    """Centres and scales what the first layers read, in place. Returns the tensors that have to stay in float.

    `samples` are real ones, or none.
    A hybrid layer finds its own range for each row, and suffers only where its weights show that the units differ.
    """
    graph, layers = network.graph, [op for op in network.graph.ops if network.is_weighted(op)]
    ops = _before_the_layers(network)
    statistics = _Statistics(network, ops, [*graph.inputs, *(x for op in ops for x in op.outputs)], samples)
    entries = [
        *graph.inputs,
        *(op.outputs[0] for op in ops if _is_cast(network, op) and op.first_input in network.data),
    ]
    features = network.signal | network.computed_from(entries, lambda x: x.dtype == "f32") | set(entries)
    uneven = set(filter(statistics.is_uneven, entries))
    uneven |= network.computed_from(uneven, statistics.is_uneven)
    for op in layers:
        x = network.operand(op, "x")
        if x and x in features and x in statistics.signals and (x in uneven or not for_integers):
            uneven |= _standardize_operand(network, op, x, statistics if x in uneven else None)
    return uneven


def _before_the_layers(network: Network) -> list[Op]:
    known, found = set(network.graph.inputs), []
    for op in network.graph.ops:
        is_ready = all(x in known or x.is_constant for x in op.inputs if x)
        if is_ready and not network.has(op, "weighted", "branches", "loops"):
            known.update(op.outputs)
            found.append(op)
    return found


def _standardize_operand(network: Network, layer: Op, x: Tensor, statistics: _Statistics | None) -> set[Tensor]:
    filter, axis = network.filter(layer), network.axis(layer, "in")
    if filter.shape[axis] != x.shape[-1] or filter.packed or not network.mixes_channels(layer):
        return set()
    weights = np.moveaxis(filter.data, axis, -1)
    norms = np.sqrt(np.square(weights, dtype=np.float64).reshape(-1, weights.shape[-1]).sum(0))
    if not 0 < norms.max() < np.inf or (not statistics and norms.max() < _UNEVEN_WEIGHTS * norms[norms > 0].min()):
        return set()
    means, response = np.zeros(len(norms), np.float32), None
    if statistics and (response := _response(network, layer, x, statistics)) is not None:
        means = statistics.signals[x].by_channel()[0]
        layer.inputs = network.with_operands(layer, bias=Tensor.of(response))
    factors = (norms / np.median(norms[norms > 0])).astype(np.float32)
    evened = np.moveaxis(weights / np.where(factors > 0, factors, 1), -1, axis)
    scaled, ops = _affine(network, layer, x, ("-", means), ("*", factors))
    layer.inputs = network.with_operands(layer, x=scaled, filter=Tensor.of(evened))
    place = network.graph.ops.index(layer)
    network.graph.ops[place:place] = ops
    return {op.first_input for op in ops}


def _response(network: Network, layer: Op, x: Tensor, statistics: _Statistics) -> Array | None:
    """What the layer makes of the mean of each channel, if that is the same everywhere, as it is without padding."""
    options = layer.options | {"activation": "NONE"} if "activation" in layer.options else layer.options
    means = statistics.signals[x].by_channel()[0]
    [result] = network.step(
        Op(layer.kind, layer.inputs, [], options), {x: np.broadcast_to(means, statistics.examples[x].shape)}
    )
    rows, filter = result.reshape(-1, result.shape[-1]), network.filter(layer)
    terms = np.abs(np.moveaxis(filter.data, network.axis(layer, "in"), -1) * means)
    has_one_tap = filter.count == x.shape[-1] * rows.shape[1]
    is_even = np.allclose(rows, rows[:1], 0, _ROUNDING * terms.sum() / rows.shape[1])
    is_even &= has_one_tap or all(type(size) is int for size in x.shape[1:])  # another size may need padding
    return rows[0].copy() if len(rows) and is_even and "bias" in network.table[layer.kind].operands else None


def standardize_outputs(network: Network, uneven_outputs: list[Tensor], samples: list[Inputs]) -> set[Tensor]:
    """Makes the last layers give standardized columns, in place. Returns the tensors that have to stay in float."""
    if not uneven_outputs:
        return set()
    statistics = _Statistics(network, network.graph.ops, _after_the_layers(network, uneven_outputs), samples)
    uneven = list(uneven_outputs)
    for x in uneven:
        if x.producer and not network.is_weighted(x.producer):
            uneven += [y for y in _float_operands(network, x.producer) if statistics.is_uneven(y) and y not in uneven]
    floats = set(uneven)
    for x in uneven:
        if x.producer and network.is_weighted(x.producer):
            floats = floats - {x} | _standardize_result(network, x.producer, statistics.signals[x])
    return floats


def _after_the_layers(network: Network, outputs: list[Tensor]) -> set[Tensor]:
    needed = set(outputs)
    for op in reversed(network.graph.ops):
        if not needed.isdisjoint(op.outputs) and not network.is_weighted(op):
            needed.update(_float_operands(network, op))
    return needed


def _float_operands(network: Network, op: Op) -> list[Tensor]:
    """The activations that an op reads, directly or by way of casts to other types."""
    data = [op.first_input] if _is_cast(network, op) else network.table[op.kind].data_inputs(op.inputs)
    return list(dict.fromkeys([*network.activations(op), *(y for x in data for y in float_sources(network, x))]))


def float_sources(network: Network, tensor: Tensor) -> list[Tensor]:
    """An activation itself, or those that a tensor is cast from, perhaps with further steps after the cast."""
    found, sources = [tensor], []
    for x in found:
        if x.dtype == "f32" and x in network.signal:
            sources.append(x)
        elif op := x.producer:
            alike = (y for y in network.table[op.kind].data_inputs(op.inputs) if y.dtype == x.dtype)
            found += [y for y in ([op.first_input] if _is_cast(network, op) else alike) if y not in found]
    return sources


def _is_cast(network: Network, op: Op) -> bool:
    """Whether `op` takes numbers to another type."""
    if not network.has(op, "unary"):
        return False
    types = {op.first_input.dtype, op.outputs[0].dtype}
    return len(types) == 2 and "bool" not in types


def uneven_ports(network: Network, floats: frozenset[Tensor]) -> Iterator[str]:
    """The names of the inputs and outputs that are among these tensors, or are cast to or from one."""
    for name, x in network.graph.named_inputs.items():
        if x in floats or any(y in floats for y in _cast_from(network, x)):
            yield name
    for name, x in network.graph.named_outputs.items():
        if not floats.isdisjoint([x, *float_sources(network, x)]):
            yield name


def _cast_from(network: Network, tensor: Tensor) -> Iterator[Tensor]:
    """The results of the casts of a tensor that is not float32, and of what is made of it in other types."""
    if tensor.dtype != "f32":
        others = network.computed_from([tensor], lambda x: x.dtype != "f32") | {tensor}
        yield from (op.outputs[0] for x in others for op in network.readers.get(x, ()) if _is_cast(network, op))


def _standardize_result(network: Network, layer: Op, signal: Signal) -> set[Tensor]:
    """The layer's weights stay on integers, even where it cannot be changed."""
    [result], filter, bias = layer.outputs, network.filter(layer), network.operand(layer, "bias")
    if not network.is_homogeneous(layer) or type(result.shape[-1]) is not int:
        return set()
    means, spreads = signal.by_channel()
    if layer.options.get("activation", "NONE") != "NONE":  # an offset cannot pass it
        means, spreads = np.zeros_like(means), np.hypot(means, spreads)
    spreads = np.where(spreads > 0, spreads, np.abs(means) + (means == 0)).astype(np.float32)
    axis, shifted = network.axis(layer, "out"), (0 if bias is None else bias.data) - means
    evened = np.moveaxis(np.moveaxis(filter.data, axis, -1) / spreads, -1, axis)
    layer.inputs = network.with_operands(layer, filter=Tensor.of(evened), bias=Tensor.of(shifted / spreads))
    layer.outputs = [Tensor("f32", result.shape, producer=layer)]
    restored, ops = _affine(network, layer, layer.outputs[0], ("*", spreads), ("+", means))
    ops = [op.rewired({restored: result}) for op in ops]
    place = network.graph.ops.index(layer) + 1
    network.graph.ops[place:place] = ops
    return {x for op in ops for x in op.outputs}


def _affine(network: Network, layer: Op, x: Tensor, *steps: tuple[str, Array]) -> tuple[Tensor, list[Op]]:
    """Applies each operator with its vector to `x`, unless that adds zeros. Returns the result and the new ops."""

    def build(builder: Builder, value: Tensor) -> Tensor:
        for symbol, vector in steps:
            if symbol == "*" or vector.any():
                value = builder.tensor(builder.operate(symbol, value, Tensor.of(vector.astype(np.float32))))
        return value

    return detached_ops(network.workspace, layer.origin, x, build)
