"""Picks the precision of every op, so that time plus a price times noise is least.

An op with float activations picks its weights' format on its own. Which ops run on int8 is a minimum cut, since a
tensor is converted where its neighbours differ, and is rounded if any of them is on int8.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ...ir import Op, Tensor
from ...passes.layout import mincut
from ..calibrate.scale_groups import ScaleGroup
from ..materialize.weight_formats import WeightFormat, WeightQuantizer
from ..network import Network
from .costs import CostModel


class _Format(NamedTuple):
    kernel: str
    bits_read: int  # of each weight, at each run
    bits_stored: int
    noise: float  # as a multiple of that of the 8-bit hybrid form, half of which comes from its rounded input


_FORMATS = {
    WeightFormat.FLOAT: _Format("f32", 32, 32, 0),
    WeightFormat.FLOAT16: _Format("f32", 32, 16, 1 / 1000),
    WeightFormat.INT8: _Format("f32", 32, 8, 1 / 2),
    WeightFormat.DYNAMIC_INT8: _Format("hybrid", 8, 8, 1),
    WeightFormat.DYNAMIC_INT4: _Format("int4", 4, 4, 100),
}
_INT8 = _Format("i8", 8, 8, 1 / 2)


class Assignment(NamedTuple):
    int8: frozenset[Op]
    formats: frozenset[tuple[Op, WeightFormat]]  # of the other ops whose weights do not stay float


@dataclass
class Noise:
    """What each part alone adds to the outputs, as a share of their signal."""

    weights: Mapping[Op, float] = field(default_factory=dict)  # in the 8-bit hybrid form
    activations: Mapping[ScaleGroup, float] = field(default_factory=dict)  # on int8


class Assigner:
    def __init__(self, network: Network, model: CostModel, int8_ops: Collection[Op]) -> None:
        """`int8_ops` are those that may run on int8."""
        self.network, self.model, self._quantizer = network, model, WeightQuantizer(network, requantizes=True)
        self._times = {op: {x: self._time(op, _FORMATS[x]) for x in self._formats_of(op)} for op in network.ops}
        self._int8_times = {op: self._time(op, _INT8) for op in network.ops if op in int8_ops}

    @property
    def float_time(self) -> float:
        return sum(times[WeightFormat.FLOAT] for times in self._times.values())

    @property
    def ops_with_formats(self) -> list[Op]:
        return [op for op, times in self._times.items() if len(times) > 1]

    def time(self, assignment: Assignment) -> float:
        int8, formats = assignment.int8, dict(assignment.formats)
        ops = (
            self._int8_times[op] if op in int8 else times[formats.get(op, WeightFormat.FLOAT)]
            for op, times in self._times.items()
        )
        converted = (x for x in self._activations(int8) if not int8.issuperset(self._ends(x)))
        return sum(ops) + sum(map(self.model.of_conversion, converted)) + 1

    def assign(self, price: float, noise: Noise) -> Assignment:
        """`price` is the time that noise as large as the signal is worth. Weights of unknown noise keep 8 bits."""

        def total(op: Op, format: WeightFormat) -> float:
            if format is WeightFormat.DYNAMIC_INT4 and op not in noise.weights:
                return float("inf")
            return self._times[op][format] + price * _FORMATS[format].noise * noise.weights.get(op, 0)

        best = {op: min(times, key=lambda format: total(op, format)) for op, times in self._times.items()}
        gains = {
            op: total(op, best[op]) - time - price * _INT8.noise * noise.weights.get(op, 0)
            for op, time in self._int8_times.items()
        }
        int8 = self._cut(gains, {group: price * own for group, own in noise.activations.items()})
        formats = (pair for pair in best.items() if pair[0] not in int8 and pair[1] is not WeightFormat.FLOAT)
        return Assignment(int8, frozenset(formats))

    def _cut(self, gains: Mapping[Op, float], rounding: Mapping[ScaleGroup, float]) -> frozenset[Op]:
        """The ops on int8, which are the source side."""
        network, flow = self.network, mincut.Network()
        vertices = {op: flow.add_node() for op in gains}
        for op, gain in gains.items():
            flow.charge([vertices[op]], abs(gain), on_source_side=gain < 0)
        for tensor in self._activations(gains):
            ends = self._ends(tensor)
            members, time = [vertices[op] for op in ends if op in vertices], self.model.of_conversion(tensor)
            # With ends on both sides it pays twice, and otherwise once. A float that is fixed takes one of those.
            flow.charge(members, time, on_source_side=True)
            if len(members) == len(ends):
                flow.charge(members, time, on_source_side=False)
        for group, time in rounding.items():
            if members := [vertices[op] for op in network.neighbours(group.members) if op in vertices]:
                flow.charge(members, time, on_source_side=True)
        side = flow.source_side()
        return frozenset(op for op, vertex in vertices.items() if vertex in side)

    def _activations(self, ops: Collection[Op]) -> list[Tensor]:
        network = self.network
        tensors = (x for op in network.ops if op in ops for x in (*network.activations(op), *op.outputs))
        return [x for x in dict.fromkeys(tensors) if x.dtype == "f32"]

    def _ends(self, tensor: Tensor) -> list[Op | None]:
        """Its producer and its readers. None stands for the float boundary of its graph."""
        readers = (op for op in self.network.readers.get(tensor, ()) if not self.network.reads_sizes(op))
        return list(dict.fromkeys([tensor.producer, *readers, *([None] if tensor in self.network.results else [])]))

    def _formats_of(self, op: Op) -> list[WeightFormat]:
        network, quantizer, formats = self.network, self._quantizer, [WeightFormat.FLOAT]
        if not quantizer.takes(op, WeightFormat.INT8):
            return formats
        if not network.is_weighted(op):  # a table, whose rows are dequantized as they are picked
            return formats if len(op.first_input.packed) > 1 else [*formats, WeightFormat.INT8]
        # The runtime dequantizes stored weights again whenever a size changes.
        if not any(x.has_open_size for x in network.graph.inputs) and not network.filter(op).packed:
            formats += [WeightFormat.FLOAT16, WeightFormat.INT8]
        if self.model.has_kernel(op, "hybrid"):
            formats.append(WeightFormat.DYNAMIC_INT8)
        if self.model.has_kernel(op, "int4") and quantizer.bits(op, WeightFormat.DYNAMIC_INT4) == 4:
            formats.append(WeightFormat.DYNAMIC_INT4)
        return formats

    def _time(self, op: Op, format: _Format) -> float:
        weights = sum(int(x.count) for x in self.network.table[op.kind].data_inputs(op.inputs) if x.is_constant)
        in_file = self.model.costs.file_byte * weights * format.bits_stored / 8
        return self.model.of_op(op, format.kernel, format.bits_read) + in_file
