"""Cross-layer equalization: evens out the channels between layers, whose weights make up for it.

A reader that needs the true values, such as the gate of `x * sigmoid(x)`, gets them back by a product.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...builder import Workspace
from ...builder.editor import macro_ops
from ...errors import RuleError
from ...fidelity import decibels
from ...ir import Array, Op, Origin, Tensor
from ...language.specs.quantization import Ceiling
from ..network import Network
from .calibration import Calibration, Inputs
from .observer import Sources

_SMALLEST_IF_MIXED = 1 / 16  # a channel that the samples left quiet may not stay so
_STEPS, _FEWEST_STEPS = 255, 3  # factors are whole steps of an 8-bit constant
_GATE_ENDS = np.array([-1.5, -3, -6.4, -1e4], np.float32)  # where a gate may be shut, and where any is
_SHUT = 1 / 512  # half a step
_SAME = 60  # dB
_WORTH_AN_OP = 2  # error saved at a layer's result, in multiples of what rounding that result causes


class Region(NamedTuple):
    """Tensors that layers give and take, joined by ops that hand a factor for each channel on."""

    tensors: list[Tensor]
    exits: list[tuple[Tensor, Op]]  # the readers that need the true values


def equalize(
    original: Network, calibration: Calibration, may_add_ops: bool, opens_ceilings: bool = False
) -> tuple[Network, Calibration] | None:
    """An equalized copy of the network, which gives the same outputs, or None if there is nothing to even out."""
    equalizer = _Equalizer(original, calibration, opens_ceilings)
    for x, end in _shut_gates(equalizer.network):
        for observer in (equalizer.calibration.observer, equalizer.calibration.full_observer):
            observer.lows[x] = observer.lows[x].clip(end)
    # A sum ties more tensors to the same factors, so a region first gets the chance to end there.
    for region in [*equalizer.regions(through_sums=False), *equalizer.regions(through_sums=True)]:
        equalizer.try_region(region, may_add_ops)
    return equalizer.finished(original.workspace)


def can_restore(network: Network) -> bool:
    """Whether the target runs the op that gives equalized channels their true values again."""
    target = network.workspace.rules.target
    return not target.is_device or _scaling_kind(network) in target.accepts


def _scaling_kind(network: Network) -> str:
    return _product(network, Tensor("f32", (1, 2, 2, 2)), np.array([2, 3], np.float32), Origin()).kind


def _product(network: Network, x: Tensor, factors: Array, origin: Origin) -> Op:
    return _single_op(network, network.policy.restores, x, Tensor.of(factors), origin)


def _single_op(network: Network, macro: str, x: Tensor, constant: Tensor, origin: Origin) -> Op:
    ops = macro_ops(network.workspace, origin, macro, x, constant)
    if len(ops) != 1:
        raise RuleError(f"the macro `{macro}` must emit one op, and emits {len(ops)}")
    return ops[0]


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


class Rescaler:
    """Divides regions of a copy of the network by factors, and lets the layers around them make up for it.

    With `opens_ceilings`, a layer's `ceiling` becomes a clamp of its own, which can be rescaled too.
    """

    def __init__(self, original: Network, calibration: Calibration, opens_ceilings: bool) -> None:
        graph, self.copies = original.graph.copy()
        self.original, self.network, self.opens_ceilings = original, Network(graph, original.workspace), opens_ceilings
        self.calibration = calibration.transferred({new: (old, 1) for old, new in self.copies.items()})
        self.rescaled = Sources()
        self.added: dict[Op, list[Op]] = {}  # before each op
        self.clamps: dict[Op, Op] = {}  # after each layer whose ceiling was opened

    def finished(self, workspace: Workspace) -> tuple[Network, Calibration] | None:
        if not self.rescaled:
            return None
        graph = self.network.graph
        for layer, clamp in self.clamps.items():
            layer.outputs = [clamp.first_input]
        graph.ops = [x for op in graph.ops for x in (*self.added.get(op, ()), op, self.clamps.get(op)) if x]
        network = Network(graph, workspace)
        if not _agree(self.original, network, self.calibration.fitting[0]):
            return None
        unchanged: Sources = {x: (x, 1) for x in self.copies.values()}
        calibration = self.calibration.transferred(unchanged | self.rescaled)
        return network, calibration._replace(capped=calibration.capped | {x.outputs[0] for x in self.clamps.values()})

    def joined(self, op: Op) -> list[Tensor]:
        is_clamp = op.outputs[0] in self.calibration.capped
        return [op.first_input, *op.outputs] if is_clamp else _joined(self.network, op)

    def ceiling(self, x: Tensor) -> Ceiling | None:
        """That of the layer which writes `x`, if it is to be opened."""
        layer = x.producer
        if not (self.opens_ceilings and layer and self.network.is_weighted(layer)):
            return None
        ceiling = self.network.form(layer).ceiling
        return ceiling if ceiling and self.network.holds(layer, ceiling.when) else None

    def regions(self, through_sums: bool, by_channel: bool = True) -> Iterator[Region]:
        network, seen = self.network, set[Tensor]()
        for start in (op.outputs[0] for op in network.graph.ops if network.is_weighted(op)):
            region, is_closed = Region([] if start in seen else [start], []), start not in seen
            for x in region.tensors:
                is_closed &= x not in network.graph.outputs and (not by_channel or x.shape[-1:] == start.shape[-1:])
                is_closed &= x.producer is not None
                for op in [*([x.producer] if x.producer else []), *network.readers.get(x, ())]:
                    if network.is_weighted(op) and x in op.outputs:
                        is_closed &= network.is_homogeneous(op) or self.ceiling(x) is not None
                    elif network.is_weighted(op):
                        is_closed &= not by_channel or self._reads_channels(op, x)
                    elif x in (joined := self.joined(op)) and (through_sums or len(joined) == 2):
                        region.tensors.extend(y for y in dict.fromkeys(joined) if y not in region.tensors)
                    elif op is x.producer:
                        is_closed = False
                    else:
                        region.exits.append((x, op))
            seen.update(region.tensors)
            if is_closed:
                yield region

    def layers(self, region: Region) -> list[tuple[Tensor, Op]]:
        """Those that read the region, each with its operand."""
        readers = self.network.readers
        return [(x, op) for x in region.tensors for op in readers.get(x, ()) if self.network.is_weighted(op)]

    def rescale(self, region: Region, factors: Array) -> None:
        """`factors` has one for each channel, or one in all. The region's exits are left to the caller."""
        network = self.network
        for x in region.tensors:
            self.rescaled[x], writer = (x, factors), x.producer
            if writer and network.is_weighted(writer):
                self._scale(writer, "filter", network.axis(writer, "out"), 1 / factors)
                self._scale(writer, "bias", 0, 1 / factors)
                if ceiling := self.ceiling(x):
                    self._open(writer, ceiling, factors)
            elif writer and x in self.calibration.capped:
                writer.inputs = [Tensor.of(y.data / factors) if y and y.is_constant else y for y in writer.inputs]
        for _, op in self.layers(region):
            self._scale(op, "filter", network.axis(op, "in"), factors)

    def _open(self, layer: Op, ceiling: Ceiling, factors: Array) -> None:
        [x] = layer.outputs
        unlimited, limits = replace(x, source=None), Tensor.of(np.atleast_1d(np.float32(ceiling.at) / factors))
        layer.options = layer.options | dict(ceiling.without)
        clamp = _single_op(self.network, "under_ceiling", unlimited, limits, layer.origin)
        self.clamps[layer], self.rescaled[unlimited] = clamp.rewired({clamp.outputs[0]: x}), (x, factors)

    def _reads_channels(self, op: Op, x: Tensor) -> bool:
        return self.network.filter(op).shape[self.network.axis(op, "in")] == x.shape[-1]

    def _scale(self, op: Op, name: str, axis: int, factors: Array) -> None:
        if (tensor := self.network.operand(op, name)) is not None:
            scaled = np.moveaxis(np.moveaxis(tensor.data, axis, -1) * factors, -1, axis)
            op.inputs = self.network.with_operands(op, **{name: Tensor.of(scaled)})


class _Equalizer(Rescaler):
    def __init__(self, original: Network, calibration: Calibration, opens_ceilings: bool) -> None:
        super().__init__(original, calibration, opens_ceilings)
        self.observer, self.scaling_kind = self.calibration.observer, _scaling_kind(original)

    def try_region(self, region: Region, may_add_ops: bool) -> None:
        layers = self.layers(region)
        if not layers or not self.rescaled.keys().isdisjoint(region.tensors):
            return
        if region.exits and any(map(self.ceiling, region.tensors)):  # its scale could not be brought to the ceiling
            return
        if (factors := self._factors(region, layers)) is None:
            return
        adds_an_op = not all(self._is_scaling(op) for _, op in region.exits)
        is_worth_it = may_add_ops and sum(self._error_saved(x, op, factors) for x, op in layers) >= _WORTH_AN_OP
        if adds_an_op and not is_worth_it:
            return
        self.rescale(region, factors)
        for x, op in region.exits:
            self._restore(x, op, factors)

    def _factors(self, region: Region, layers: list[tuple[Tensor, Op]]) -> Array | None:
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

    def _is_scaling(self, op: Op) -> bool:
        return op.kind == self.scaling_kind and _is_pointwise(self.network, op)

    def _restore(self, x: Tensor, reader: Op, factors: Array) -> None:
        if self._is_scaling(reader):
            reader.inputs = [y if y is None or y is x else Tensor.of(y.data * factors) for y in reader.inputs]
            return
        product = _product(self.network, x, factors, reader.origin)
        [true] = product.outputs
        self.added.setdefault(reader, []).append(product)
        self.rescaled[true] = x, 1
        reader.inputs = [true if y is x else y for y in reader.inputs]
