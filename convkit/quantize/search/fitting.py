"""Fits quantized weights to samples, layer by layer, so that each layer makes up for the errors before it."""

import itertools
from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from ...execute import linear_view
from ...ir import Array, Op
from ..calibrate.calibration import Inputs, shuffled
from ..materialize.block_scales import BLOCK, CODES, block_scales
from ..materialize.weights import QuantizedWeights, WeightMatrix, round_in_blocks
from ..network import Hooks, Network, Perturbation, Values
from .gptq import Gptq, Moments, ridge_refit

_Stop: TypeAlias = tuple[Values, Values]  # what a sample holds before a layer, in the float and the quantized network
_MOST_LIVE_BYTES = 2**27  # of all samples at one layer
_MOST_ROW_ELEMENTS, _FEWEST_ROWS, _ROWS_PER_INPUT = 2**24, 3000, 10
_DEEPEST_PART = 600


def fit_weights(
    network: Network,
    bits: Mapping[Op, int],
    hooks: Hooks,
    samples: list[Inputs],
    per_channel: bool = True,
    in_blocks: Container[Op] = (),
) -> dict[Op, QuantizedWeights]:
    """Fits each layer on the inputs of the quantized network so far, to the results of the float one.

    The samples wait side by side at each layer. Where tensors are large, a few give rows enough, so the others
    join later. They cannot wait inside a branch or a loop, so the weights there are rounded to nearest.
    """

    def fit(op: Op, stops: list[_Stop]) -> QuantizedWeights:
        return _fit(network, op, bits[op], stops, per_channel, op in in_blocks)

    layers = {op: fit(op, []) for op in bits if op in network.outermost}
    replacements = {op: layer.replacement(network, op) for op, layer in layers.items()}

    def stops(sample: Inputs) -> Iterator[_Stop]:
        exact = network.feed(sample)
        quantized = {x: hooks[x](array) if x in hooks else array for x, array in exact.items()}
        for op in network.graph.ops:
            if op in bits:
                yield exact, quantized
            network.advance(op, exact)
            network.advance(op, quantized, Perturbation(hooks, replacements))
            quantized.update({x: exact[x] for x in op.outputs if x in network.choices})

    live = [2 * sum(array.nbytes for array in exact.values()) for exact, _ in stops(samples[0])]
    live = list(itertools.accumulate(reversed(live), max))[::-1]  # from each layer on
    waiting, runs = shuffled(samples), list[Iterator[_Stop]]()
    for i, op in enumerate(op for op in network.graph.ops if op in bits):
        room = max(_MOST_LIVE_BYTES // max(live[i], 1), 2)
        runs += [itertools.islice(stops(sample), i, None) for sample in waiting[len(runs) : room]]
        layers[op] = fit(op, list(map(next, runs)))
        replacements[op] = layers[op].replacement(network, op)
    return layers


def _fit(
    network: Network, op: Op, bits: int, stops: list[_Stop], per_channel: bool, in_blocks: bool
) -> QuantizedWeights:
    filter, x = WeightMatrix.of(network, op), network.operand(op, "x")
    assert x is not None

    def nearest() -> QuantizedWeights:
        return round_in_blocks(filter.matrix) if in_blocks else filter.rounded(bits, per_channel)

    pairs = [] if x.is_constant else [(exact[x], quantized[x]) for exact, quantized in stops]
    is_comparable = pairs and all(a.size and a.shape == b.shape for a, b in pairs)
    probe = linear_view(op, pairs[0][0], 1) if is_comparable else None
    if probe is None:
        return nearest()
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
        return nearest()

    aim, gptq = ridge_refit(weights, moments), Gptq(moments.second, moments.rows)
    if in_blocks:
        scale = block_scales(parts.joined(aim)[0], parts.joined(gptq.importance[:, None]).ravel())
        steps, codes = parts.stacked([scale.repeat(BLOCK, -1)[None]]), CODES
        steps[steps == 0] = 1  # where a part is padded
    else:
        scale = filter.scales(parts.joined(aim), bits, per_channel)
        steps, codes = scale.repeat(parts.number, 0), (1 - 2 ** (bits - 1), 2 ** (bits - 1) - 1)
    values = gptq.round(aim, steps, codes)
    correction = moments.mean_drift + ((weights - values * steps) @ moments.mean[..., None])[..., 0]
    bias = correction.reshape(groups, parts.number, -1).sum(1).ravel() + (0 if filter.bias is None else filter.bias)
    if in_blocks:
        return QuantizedWeights(parts.joined(values)[0], scale, bias.astype(np.float32), bits, BLOCK)
    return filter.weights(parts.joined(values), scale, bias.astype(np.float32), bits)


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
