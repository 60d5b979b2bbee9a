"""Quantizes the weights of a network's layers: each on its own, or fitted to samples from the first to the last."""

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from ..execute import linear_view
from ..ir import Array, Op, Tensor
from ..ir.pages import release_pages
from . import rounding
from .calibration import Inputs, shuffled
from .network import Change, Network, Rounding, Values
from .rounding import Moments

_Stop: TypeAlias = tuple[Values, Values]  # what a sample holds before a layer, in the float and the quantized network
_MOST_LIVE_BYTES = 2**27  # of all samples at one layer


_MOST_ROW_ELEMENTS, _FEWEST_ROWS, _ROWS_PER_INPUT = 2**24, 3000, 10
_DEEPEST_PART = 600


class Layer(NamedTuple):
    codes: Array  # in the filter's shape
    scale: Array  # broadcasts against the codes
    bias: Array | None
    bits: int

    @property
    def filter(self) -> Array:
        return np.multiply(self.codes, self.scale, dtype=np.float32)

    def stand_in(self, network: Network, op: Op) -> Op:
        """The float op that computes what this layer does."""
        bias = None if self.bias is None else Tensor.of(self.bias)
        return Op(op.kind, network.with_operands(op, filter=Tensor.of(self.filter), bias=bias), [], op.options)

    def change(self, network: Network, op: Op) -> Change:
        return Change({}, {op: self.stand_in(network, op)})


class _Filter:
    """A layer's filter as a matrix with one row for each output."""

    def __init__(self, network: Network, op: Op) -> None:
        filter, bias = network.operand(op, "filter"), network.operand(op, "bias")
        assert filter is not None
        self.axis = network.axis(op, "out")
        self._moved = np.moveaxis(filter.data, self.axis, 0)
        self.matrix, self.bias = self._moved.reshape(len(self._moved), -1), bias.data if bias else None

    def layer(self, codes: Array, scale: Array, bias: Array | None, bits: int) -> Layer:
        codes = codes.astype(np.int8, copy=False).reshape(self._moved.shape)
        scale = np.broadcast_to(scale.reshape(-1), len(codes)).reshape(-1, *[1] * (codes.ndim - 1))
        return Layer(np.moveaxis(codes, 0, self.axis), np.moveaxis(scale, 0, self.axis), bias, bits)


def rounded(network: Network, op: Op, bits: int, per_channel: bool = True) -> Layer:
    filter = _Filter(network, op)
    layer = filter.layer(*rounding.nearest(filter.matrix, bits, per_channel), filter.bias, bits)
    release_pages(filter.matrix)
    return layer


def fitted(
    network: Network, bits: Mapping[Op, int], grids: Rounding, samples: list[Inputs], per_channel: bool = True
) -> dict[Op, Layer]:
    """Each layer gets the inputs of the quantized network so far, and aims at the results of the float one.

    The samples wait side by side at each layer. Where tensors are large, a few give rows enough, so the others
    join later. They cannot wait inside a branch or a loop, so the weights there are rounded to their nearest codes.
    """
    layers = {op: rounded(network, op, bits[op], per_channel) for op in bits if op in network.outermost}
    stand_ins = {op: layer.stand_in(network, op) for op, layer in layers.items()}

    def stops(sample: Inputs) -> Iterator[_Stop]:
        exact = network.feed(sample)
        rough = {x: grids[x](array) if x in grids else array for x, array in exact.items()}
        for op in network.graph.ops:
            if op in bits:
                yield exact, rough
            exact.update(zip(op.outputs, network.step(op, exact), strict=True))
            for x, array in zip(op.outputs, network.step(op, rough, Change(grids, stand_ins)), strict=True):
                rough[x] = exact[x] if x in network.choices else grids[x](array) if x in grids else array
            network.drop_spent(op, exact)
            network.drop_spent(op, rough)

    live = [2 * sum(array.nbytes for array in exact.values()) for exact, _ in stops(samples[0])]
    live = list(itertools.accumulate(reversed(live), max))[::-1]  # from each layer on
    waiting, runs = shuffled(samples), list[Iterator[_Stop]]()
    for i, op in enumerate(op for op in network.graph.ops if op in bits):
        room = max(_MOST_LIVE_BYTES // max(live[i], 1), 2)
        runs += [itertools.islice(stops(sample), i, None) for sample in waiting[len(runs) : room]]
        layers[op] = _fit(network, op, bits[op], list(map(next, runs)), per_channel)
        stand_ins[op] = layers[op].stand_in(network, op)
    return layers


def _fit(network: Network, op: Op, bits: int, stops: list[_Stop], per_channel: bool) -> Layer:
    filter, x = _Filter(network, op), network.operand(op, "x")
    assert x is not None
    pairs = [] if x.is_constant else [(exact[x], rough[x]) for exact, rough in stops]
    is_comparable = pairs and all(a.size and a.shape == b.shape for a, b in pairs)
    probe = linear_view(op, pairs[0][0], 1) if is_comparable else None
    if probe is None:
        return rounded(network, op, bits, per_channel)
    groups, _, depth = probe.shape
    parts = _Parts(depth, -(-depth // _DEEPEST_PART))
    rows = min(max(_ROWS_PER_INPUT * parts.depth, _FEWEST_ROWS), _MOST_ROW_ELEMENTS // probe.size) // len(pairs) + 1
    lag, got = (
        parts.stacked([view for array in arrays if (view := linear_view(op, array, rows)) is not None])
        for arrays in ((a - b for a, b in pairs), (b for _, b in pairs))
    )
    weights = parts.stacked([filter.matrix.reshape(groups, -1, depth)])
    moments = Moments.of(got, lag, weights)
    if not np.isfinite(moments.second).all() or not np.isfinite(moments.drift).all():
        return rounded(network, op, bits, per_channel)

    aim = rounding.refitted(weights, moments)
    scale = rounding.scales(parts.joined(aim), bits, per_channel)
    steps = scale.repeat(parts.number, 0)
    codes = rounding.compensating(aim / steps, bits, moments)
    correction = moments.mean_drift + ((weights - codes * steps) @ moments.mean[..., None])[..., 0]
    bias = correction.reshape(groups, parts.number, -1).sum(1).ravel() + (0 if filter.bias is None else filter.bias)
    return filter.layer(parts.joined(codes), scale, bias.astype(np.float32), bits)


class _Parts(NamedTuple):
    """Deals a deep layer's inputs out to parts that are fitted apart, since the work grows with the cube of the depth.

    Each part takes every so many channels, at all the places of a window: neighbours are what is most alike.
    """

    whole: int
    number: int

    @property
    def depth(self) -> int:
        return -(-self.whole // self.number)

    def stacked(self, pieces: list[Array]) -> Array:
        """From [groups, some rows, whole] to [groups * count, all rows, depth]."""
        ends = np.cumsum([piece.shape[1] for piece in pieces])
        result = np.zeros((len(pieces[0]), self.number, ends[-1], self.depth), np.float32)
        for (piece, end), i in itertools.product(zip(pieces, ends, strict=True), range(self.number)):
            own = piece[..., i :: self.number]
            result[:, i, end - own.shape[1] : end, : own.shape[2]] = own
        return result.reshape(-1, *result.shape[2:])

    def joined(self, stacked: Array) -> Array:
        dealt = stacked.reshape(-1, self.number, *stacked.shape[1:]).transpose(0, 2, 3, 1)
        return dealt.reshape(*dealt.shape[:2], -1)[..., : self.whole]
