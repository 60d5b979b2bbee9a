"""Cross-layer equalisation: evens out the channels between layers, whose weights make up for it."""

from collections.abc import Callable

import numpy as np

from ..graph import Array, Op, Tensor
from .calibration import Extremes
from .network import Network

_SMALLEST_FACTOR = 1 / 16  # a channel that the samples left quiet may not stay so


def equalise(network: Network, extremes: Extremes, is_homogeneous: Callable[[Op], bool]) -> dict[Tensor, Array]:
    """Gives new operands to the layers around each region that can be rescaled, and says what each was divided by."""
    divisors: dict[Tensor, Array] = {}

    def scale(op: Op, name: str, axis: int, factors: Array) -> None:
        op.inputs = operands = list(op.inputs)
        place = list(network.table[op.kind].operands).index(name)
        if (tensor := operands[place]) is not None:
            operands[place] = Tensor.of(np.moveaxis(np.moveaxis(tensor.data, axis, -1) * factors, -1, axis))

    for region in _regions(network, is_homogeneous):
        reach = np.max([np.maximum(-extremes.lows[x], extremes.highs[x]) for x in region], 0)
        if not 0 < reach.max() < np.inf:
            continue
        # Half the way, as a logarithm: the next layer's weights pay for what the activations gain.
        factors = np.sqrt(reach / reach.max()).clip(_SMALLEST_FACTOR, 1).astype(np.float32)
        for tensor in region:
            divisors[tensor] = factors
            if tensor.producer and network.is_weighted(tensor.producer):
                out_axis = network.table[tensor.producer.kind].entry["facts"]["out_axis"]
                scale(tensor.producer, "filter", out_axis, 1 / factors)
                scale(tensor.producer, "bias", 0, 1 / factors)
            for reader in filter(network.is_weighted, network.readers[tensor]):
                scale(reader, "filter", network.table[reader.kind].entry["facts"]["in_axis"], factors)
    return divisors


def _regions(network: Network, is_homogeneous: Callable[[Op], bool]) -> list[list[Tensor]]:
    """Sets of tensors that layers give and take, joined by ops that hand a scale per channel on."""
    regions, seen = [], set[Tensor]()
    for start in (op.outputs[0] for op in network.graph.ops if network.is_weighted(op)):
        region, is_closed = [start] if start not in seen else [], True
        seen.add(start)
        for tensor in region:
            is_closed &= tensor not in network.graph.outputs and tensor.shape[-1:] == start.shape[-1:]
            is_closed &= tensor.producer is not None
            for op in [*([tensor.producer] if tensor.producer else []), *network.readers.get(tensor, ())]:
                if network.is_weighted(op):
                    is_closed &= is_homogeneous(op) if tensor in op.outputs else _reads_channels(network, op, tensor)
                elif is_homogeneous(op):
                    joined = [
                        x for x in (*network.table[op.kind].data_inputs(op.inputs), *op.outputs) if x not in region
                    ]
                    region += dict.fromkeys(joined)
                    seen.update(joined)
                else:
                    is_closed = False
        if region and is_closed:
            regions.append(region)
    return regions


def _reads_channels(network: Network, op: Op, tensor: Tensor) -> bool:
    filter = network.operand(op, "filter")
    return filter is not None and filter.shape[network.table[op.kind].entry["facts"]["in_axis"]] == tensor.shape[-1]
