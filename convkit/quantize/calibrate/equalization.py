"""Cross-layer equalization: evens out the channels between layers, whose weights make up for it.

A reader that needs the true values, such as the gate of `x * sigmoid(x)`, gets them back by a product.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...builder.editor import macro_ops
from ...errors import RuleError
from ...fidelity import decibels
from ...ir import Array, Op, Origin, Tensor
from ..network import Network
from .calibration import Calibration, Inputs
from .observer import MinMaxObserver, Sources

_SMALLEST_IF_MIXED = 1 / 16  # a channel that the samples left quiet may not stay so
_STEPS, _FEWEST_STEPS = 255, 3  # factors are whole steps of an 8-bit constant
_GATE_ENDS = np.array([-1.5, -3, -6.4, -1e4], np.float32)  # where a gate may be shut, and where any is
_SHUT = 1 / 512  # half a step
_SAME = 60  # dB
_WORTH_AN_OP = 2  # error saved at a layer's result, in multiples of what rounding that result causes


class _Region(NamedTuple):
    """Tensors that layers give and take, joined by ops that hand a factor for each channel on."""

    tensors: list[Tensor]
    exits: list[tuple[Tensor, Op]]  # the readers that need the true values


def equalize(original: Network, calibration: Calibration, may_add_ops: bool) -> tuple[Network, Calibration] | None:
    """An equalized copy of the network, which gives the same outputs, or None if there is nothing to even out."""
    graph, copies = original.graph.copy()
    calibration = calibration.transferred({new: (old, 1) for old, new in copies.items()})
    network = Network(graph, original.workspace)
    for x, end in _shut_gates(network):
        for observer in (calibration.observer, calibration.full_observer):
            observer.lows[x] = observer.lows[x].clip(end)
    equalizer = _Equalizer(network, calibration.observer)
    # A sum ties more tensors to the same factors, so a region first gets the chance to end there.
    for region in [*equalizer.regions(through_sums=False), *equalizer.regions(through_sums=True)]:
        equalizer.try_region(region, may_add_ops)
    if not equalizer.rescaled:
        return None
    graph.ops = [x for op in graph.ops for x in (*equalizer.added.get(op, ()), op)]
    unchanged: Sources = {x: (x, 1) for x in copies.values()}
    network = Network(graph, original.workspace)
    if not _agree(original, network, calibration.fitting[0]):
        return None
    return network, calibration.transferred(unchanged | equalizer.rescaled)


def _agree(original: Network, copy: Network, sample: Inputs) -> bool:
    """Checks the copy's outputs. It becomes the SQNR's reference, so a wrong op table must not pass into it."""
    wanted, got = (it.run(sample, kept=it.graph.outputs) for it in (original, copy))
    pairs = zip(original.graph.outputs, copy.graph.outputs, strict=True)
    return all(decibels(got[new], wanted[old]) > _SAME for old, new in pairs if old in wanted)


def _shut_gates(network: Network) -> Iterator[tuple[Tensor, float]]:
    """Each x that only goes into `x * gate(x)`, and the value below which that is zero in 8 bits."""
    for product in network.graph.ops:
        form = network.form(product)
        if not network.holds(product, form.gated_by_x) and not network.holds(product, form.gated_by_y):
            continue
        x, gate = _joined(network, product)[0], [product]
        [y] = [operand for operand in network.activations(product) if operand is not x]
        while y is not x and y.producer and _is_pointwise(network, y.producer) and len(network.readers[y]) == 1:
            gate.insert(0, y.producer)
            [y] = network.activations(y.producer)
        if y is x and len(network.readers[x]) == 2 and x not in network.graph.outputs:
            values = {x: _GATE_ENDS}
            for op in gate:
                network.advance(op, values)
            opening = np.abs(values[product.outputs[0]].ravel() / _GATE_ENDS)
            if opening[-1] < _SHUT:
                yield x, float(_GATE_ENDS[np.argmax(opening < _SHUT)])


def _is_pointwise(network: Network, op: Op) -> bool:
    """Whether `op` does the same to each element of one activation."""
    varying = [x for x in op.inputs if x and not (x.is_constant and x.count == 1)]
    return network.has(op, "unary", "broadcasts") and len(varying) == 1 and varying == network.activations(op)


def _joined(network: Network, op: Op) -> list[Tensor]:
    """The operands and results that a factor passes between."""
    form, data = network.form(op), network.table[op.kind].data_inputs(op.inputs)
    for condition, passing in (form.homogeneous, data), (form.gated_by_y, data[:1]), (form.gated_by_x, data[1:]):
        if network.holds(op, condition):
            return [*passing, *op.outputs]
    return []


class _Equalizer:
    def __init__(self, network: Network, observer: MinMaxObserver) -> None:
        self.network, self.observer = network, observer
        self.restores = network.workspace.rules.target.quantize.restores
        self.scaling_kind = self._product(Tensor("f32", (1, 2, 2, 2)), np.array([2, 3], np.float32), Origin()).kind
        self.rescaled = Sources()
        self.added: dict[Op, list[Op]] = {}  # before each op

    def regions(self, through_sums: bool) -> Iterator[_Region]:
        network, seen = self.network, set[Tensor]()
        for start in (op.outputs[0] for op in network.graph.ops if network.is_weighted(op)):
            region, is_closed = _Region([] if start in seen else [start], []), start not in seen
            for x in region.tensors:
                is_closed &= x not in network.graph.outputs and x.shape[-1:] == start.shape[-1:]
                is_closed &= x.producer is not None
                for op in [*([x.producer] if x.producer else []), *network.readers.get(x, ())]:
                    if network.is_weighted(op):
                        is_closed &= network.is_homogeneous(op) if x in op.outputs else self._reads_channels(op, x)
                    elif x in (joined := _joined(network, op)) and (through_sums or len(joined) == 2):
                        region.tensors.extend(y for y in dict.fromkeys(joined) if y not in region.tensors)
                    elif op is x.producer:
                        is_closed = False
                    else:
                        region.exits.append((x, op))
            seen.update(region.tensors)
            if is_closed:
                yield region

    def _reads_channels(self, op: Op, x: Tensor) -> bool:
        return self.network.filter(op).shape[self.network.axis(op, "in")] == x.shape[-1]

    def try_region(self, region: _Region, may_add_ops: bool) -> None:
        network = self.network
        layers = [(x, op) for x in region.tensors for op in network.readers.get(x, ()) if network.is_weighted(op)]
        if not layers or not self.rescaled.keys().isdisjoint(region.tensors):
            return
        if (factors := self._factors(region, layers)) is None:
            return
        adds_an_op = not all(self._is_scaling(op) for _, op in region.exits)
        is_worth_it = may_add_ops and sum(self._error_saved(x, op, factors) for x, op in layers) >= _WORTH_AN_OP
        if adds_an_op and not is_worth_it:
            return
        for x in region.tensors:
            self.rescaled[x] = x, factors
            if x.producer and network.is_weighted(x.producer):
                self._scale(x.producer, "filter", self.network.axis(x.producer, "out"), 1 / factors)
                self._scale(x.producer, "bias", 0, 1 / factors)
        for _, op in layers:
            self._scale(op, "filter", self.network.axis(op, "in"), factors)
        for x, op in region.exits:
            self._restore(x, op, factors)

    def _factors(self, region: _Region, layers: list[tuple[Tensor, Op]]) -> Array | None:
        reach = np.max([np.maximum(-self.observer.lows[x], self.observer.highs[x]) for x in region.tensors], 0)
        # With one value a sample, too little is known of a channel.
        if not 0 < reach.max() < np.inf or region.tensors[0].count == len(reach):
            return None
        factors = reach / reach.max()
        if any(self.network.mixes_channels(op) for _, op in layers):
            # Half the way, as a logarithm: such a layer's weights pay for what the activations gain.
            factors = np.sqrt(factors).clip(_SMALLEST_IF_MIXED)
        return np.asarray(np.rint(factors * _STEPS).clip(_FEWEST_STEPS) / _STEPS, np.float32)

    def _error_saved(self, x: Tensor, layer: Op, factors: Array) -> float:
        network, observer, filter = self.network, self.observer, self.network.filter(layer)
        gains = np.square(np.moveaxis(filter.data, network.axis(layer, "in"), 0)).reshape(len(factors), -1).sum(1)
        evened = (observer.highs[x] / factors).max() - (observer.lows[x] / factors).min()
        saved = gains @ (np.ptp(observer.min_max(x)) ** 2 - (evened * factors) ** 2)
        own = filter.shape[network.axis(layer, "out")] * np.ptp(observer.min_max(*layer.outputs)) ** 2
        return float(saved / (own + 1e-30))

    def _scale(self, op: Op, name: str, axis: int, factors: Array) -> None:
        if (tensor := self.network.operand(op, name)) is not None:
            scaled = np.moveaxis(np.moveaxis(tensor.data, axis, -1) * factors, -1, axis)
            op.inputs = self.network.with_operands(op, **{name: Tensor.of(scaled)})

    def _product(self, x: Tensor, factors: Array, origin: Origin) -> Op:
        ops = macro_ops(self.network.workspace, origin, self.restores, x, Tensor.of(factors))
        if len(ops) != 1:
            raise RuleError(f"the macro `{self.restores}` must emit one op, and emits {len(ops)}")
        return ops[0]

    def _is_scaling(self, op: Op) -> bool:
        return op.kind == self.scaling_kind and _is_pointwise(self.network, op)

    def _restore(self, x: Tensor, reader: Op, factors: Array) -> None:
        if self._is_scaling(reader):
            reader.inputs = [y if y is None or y is x else Tensor.of(y.data * factors) for y in reader.inputs]
            return
        product = self._product(x, factors, reader.origin)
        [true] = product.outputs
        self.added.setdefault(reader, []).append(product)
        self.rescaled[true] = x, 1
        reader.inputs = [true if y is x else y for y in reader.inputs]
