"""Finds the values that a model expects in a float input, from the constants that it shifts and scales them by."""

from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..errors import ExecutionError
from ..execute import run_op
from ..ir import Array, Graph, Op, Tensor
from ..language import OpTable

_MOST_OPS = 32
_LARGE_BIAS, _UNEXPLAINED = 1.5, 1 / 3  # the root mean square of a bias that cancels an offset, and its rest
_UNLIKE_UNITS, _MOST_FEATURES = 30, 256  # the ratio of two features' weights; among more features, some are just unused
_AFFINE = frozenset({"broadcasts", "fuses_activation"})


class _Step(NamedTuple):
    op: Op  # a copy, since rewrites change the graph while samples are made
    x: Tensor
    results: list[Tensor]
    moves: bool


def is_picture(x: Tensor) -> bool:
    channels = {3: (3,), 4: (1, 3)}.get(len(x.shape), ())  # [1, steps, features] is a sequence
    return bool(channels) and (x.shape[-3] in channels or x.shape[-1] in channels)


class Normalization:
    """The ops that shift, scale and move an input before its first layer. It is true if they change the values."""

    def __init__(self, graph: Graph, start: Tensor, table: OpTable) -> None:
        self.start, self.steps, reached = start, list[_Step](), {start}
        self.layer: Op | None = None  # the first op with weights that reads what the steps give
        self._graph, self._table = graph, table
        for op in graph.ops:
            if reached.isdisjoint(op.inputs) or len(self.steps) == _MOST_OPS:
                continue
            variables = [x for x in op.inputs if x and not x.is_constant]
            traits = table[op.kind].traits
            self.layer = self.layer or (op if "weighted" in traits else None)
            is_cast = "unary" in traits and table[op.kind].sets_result_type and op.outputs[0].dtype == "f32"
            moves = is_cast or ("moves_data" in traits and "repeats" not in traits)
            if len(variables) == 1 and (moves or traits >= _AFFINE):
                step = _Step(Op(op.kind, list(op.inputs), [], op.options), variables[0], list(op.outputs), moves)
                self.steps += [step._replace(op=Op("", [], [], {}))] if is_cast else [step]
                reached.update(op.outputs)

    def __bool__(self) -> bool:
        return not all(step.moves for step in self.steps)

    def explicit(self, shape: tuple[int, ...]) -> tuple[Array, Array]:
        """The mean and the standard deviation of each element, as the ops before the first layer tell them."""
        mean = self.undone(np.zeros(shape))
        return mean, np.abs(self.undone(np.ones(shape)) - mean)

    def expected(self, shape: tuple[int, ...]) -> tuple[Array, Array]:
        """The same, or those of a scaler that is folded into the first layer."""
        if not self.folded:
            return self.explicit(shape)
        (means, stds), channels = self.folded, self.channels(shape)
        mean = self.undone(means[channels])
        return mean, np.abs(self.undone((means + stds)[channels]) - mean)

    def channels(self, shape: tuple[int, ...]) -> Array:
        """For each element of the input, the channel of the first layer that reads it."""
        channels = np.zeros(shape, np.int64)
        places = {self.start: np.arange(channels.size, dtype=np.float64).reshape(shape)}
        for op, x, results, moves in (step for step in self.steps if step.x in places):
            with suppress(ExecutionError):
                places |= zip(results, _applied(op, x, places[x]) if moves else [places[x]], strict=True)
        if self.layer and (read := places.get(self.layer.first_input)) is not None and channels.size:
            channels.ravel()[read.astype(np.int64) % channels.size] = np.arange(read.shape[-1])
        return channels

    @cached_property
    def folded(self) -> tuple[Array, Array] | None:
        """The mean and the standard deviation of each channel, if the first layer's weights show a folded scaler.

        Such a scaler divides each channel's weights by its standard deviation, and takes the means off in the bias.
        """
        if not self.layer:
            return None
        spec = self._table[self.layer.kind]
        filter, axes = (
            dict(spec.named(self.layer.inputs))["filter"],
            [spec.weight_axis(f"{x}_axis") for x in ("out", "in")],
        )
        if not filter or not filter.is_constant or not filter.count or axes[0] == axes[1]:
            return None
        weights = np.moveaxis(filter.data, axes, (0, -1)).astype(np.float64)
        weights = weights.reshape(len(weights), -1, count := weights.shape[-1])
        if count > _MOST_FEATURES or self.layer.first_input.shape[-1] != count or not np.isfinite(weights).all():
            return None
        norms = np.sqrt(np.square(weights).sum(1).mean(0) * count)
        stds, bias = 1 / np.where(norms > 0, norms, 1), np.nan_to_num(self._bias(self.layer, len(weights)))
        means = np.linalg.lstsq(matrix := weights.sum(1) * stds, -bias, rcond=1e-3)[0]
        size, rest = (np.sqrt(np.square(x).mean()) for x in (bias, bias + matrix @ means))
        has_offsets = size > _LARGE_BIAS and rest < _UNEXPLAINED * size
        has_units = norms.max() > _UNLIKE_UNITS * norms.min(where=norms > 0, initial=np.inf)
        return (means * stds, stds) if has_offsets or has_units else None

    def _bias(self, layer: Op, count: int) -> Array:
        """The layer's own, with a constant that the next op adds or subtracts."""
        own, x = dict(self._table[layer.kind].named(layer.inputs)).get("bias"), layer.outputs[0]
        bias = own.data.astype(np.float64) if own and own.is_constant else np.zeros(count)
        for op in self._graph.ops:
            traits, others = self._table[op.kind].traits, [y for y in op.inputs if y and y is not x]
            if x in op.inputs and all(y.is_constant for y in others):
                if traits >= _AFFINE and [y.count for y in others] == [count]:
                    (at_bias,), (above,) = (_applied(op, x, (bias + n).reshape(others[0].data.shape)) for n in (0, 1))
                    return at_bias.ravel() if np.allclose(above - at_bias, 1) else bias
                x = op.outputs[0] if "moves_data" in traits else x
        return bias

    def undone(self, normalized: Array) -> Array:
        """The input that the model's first ops turn into these values."""
        values = normalized.astype(np.float64).ravel()
        feed, places = values.copy(), np.arange(values.size, dtype=np.float64).reshape(normalized.shape)
        # Each element's place in the input, and what has become of a 0, a 1 and a 2 there.
        traces = {self.start: [places, *(np.full(places.shape, float(n)) for n in range(3))]}
        for op, x, results, moves in (step for step in self.steps if step.x in traces):
            try:
                runs = [_applied(op, x, array) for array in traces[x][not moves :]]
            except ExecutionError:
                continue
            if moves:
                traces |= zip(results, map(list, zip(*runs, strict=True)), strict=True)
                continue
            place, (zero,), (one,), (two,) = traces[x][0], *runs
            with np.errstate(all="ignore"):
                slope = one - zero
                is_affine = place.shape == zero.shape and np.allclose(two - one, slope, 1e-3, 0) and slope.all()
            if is_affine and op.inputs.count(x) == 1 and np.isfinite(slope).all() and (place == np.rint(place)).all():
                traces[results[0]] = [place, zero, one, two]
                indices = place.astype(np.int64) % max(values.size, 1)
                feed[indices] = (values[indices] - zero) / slope
        return feed.reshape(normalized.shape)


def _applied(op: Op, x: Tensor, array: Array) -> list[Array]:
    if not op.kind:
        return [array]
    operands = [None if y is None else array if y is x else y.data for y in op.inputs]
    return run_op(op, [y.astype(np.float64) if y is not None and y.dtype == np.float32 else y for y in operands])
