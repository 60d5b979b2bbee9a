"""The signal-to-quantization-noise ratio of one tensor over several samples.

Signal is what varies, so a constant offset is none. Columns of different sizes are scored apart, so that a large one
cannot hide a small one. Noise is the mean error on the quarter of the samples that is worst, since inputs in the field
vary more than a few dozen samples do.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from ..ir import Array

Error: TypeAlias = dict[int | None, Array]  # of one sample: the mean square of each column by axis, and of the whole
_Key = TypeVar("_Key")

_HUGE = 1e30  # a mask's constant is no signal
_FEWEST_ROWS, _FEWEST_SAMPLES = 8, 4  # that tell a column's offset and spread
_FEWEST_FOR_OUTLIERS, _LEAST_USUAL = 32, 0.01  # rows, and a share of the variance below which a column is just sparse
_MOST_SINGLE_COLUMNS = 16  # more are scored in bands
_NEAR, _APART = 3, 8  # the ratio of the spreads in a band: of some dozen columns, and of more
_MOST_NEAR_COLUMNS = 64
_SMALLEST_BAND = 1 / 64  # of the columns; fewer are the dead features that wide outputs have
_SPARSE = 0.45  # mean magnitude over root mean square; below it a column is a feature that seldom fires, and no unit
_CONSTANT = 1e-6  # a spread below this share of the value is float32's own rounding
_CONSTANT_DOUBLE = 1e-10
_SUM_ROUNDING = 2**-22  # of a float32 sum of some hundred terms that starts at the bias, as LiteRT's kernels do
_LARGE_OFFSET = 1.5  # the power of an output with its offset, over that without
_MOST_PARTS = 4
_RARE_WEIGHT = 3
_FEWEST_STEPS = 5  # in a standard deviation, which keep 25 dB
_UNEVEN_GAIN = 4  # what a scale of their own would gain such columns


class _Columns:
    """Running statistics of the slices along one axis, about a value of the first sample."""

    def __init__(self, first: Array) -> None:
        self.origin, self.rows = first[0].astype(np.float64), 0
        self.sums, self.squares, self.magnitudes = np.zeros((3, first.shape[1]))
        self.lows, self.highs = self.origin.copy(), self.origin.copy()

    def add(self, rows: Array) -> None:
        shifted = rows - self.origin
        self.rows += len(rows)
        self.sums += shifted.sum(0)
        self.squares += np.einsum("ij,ij->j", shifted, shifted)
        self.magnitudes += np.abs(rows).sum(0, np.float64)
        self.lows, self.highs = np.minimum(self.lows, rows.min(0)), np.maximum(self.highs, rows.max(0))

    @property
    def means(self) -> Array:
        return np.asarray(self.origin + self.sums / self.rows)

    @property
    def variances(self) -> Array:
        return np.maximum(self.squares - self.sums**2 / self.rows, 0) / max(self.rows - 1, 1)

    @property
    def usual_variances(self) -> Array:
        """The variances, but at most twice those without the furthest value, since one outlier flatters an SQNR."""
        furthest = np.maximum(self.highs - self.means, self.means - self.lows)
        others = self.variances - furthest**2 * self.rows / max(self.rows - 1, 1) ** 2
        is_outlier = (self.rows >= _FEWEST_FOR_OUTLIERS) & (others > _LEAST_USUAL * self.variances)
        return np.where(is_outlier, np.minimum(self.variances, 2 * others), self.variances)


class _Band(NamedTuple):
    """Columns that are scored together."""

    axis: int | None
    columns: Array
    power: float


class Signal:
    """The power of one tensor's signal: what the source's results vary by, in the whole and by column."""

    def __init__(
        self, has_probabilities: bool = False, tells_offsets: bool = True, offset: Array | None = None
    ) -> None:
        """Without `tells_offsets`, the samples are too alike to tell what is constant, and only `offset` is known."""
        self.has_probabilities, self.tells_offsets, self.samples = has_probabilities, tells_offsets, 0
        self._offset, self._constant = offset, _CONSTANT
        self.axes: dict[int | None, _Columns] = {}
        self._elements: _Columns | None = None  # as long as all samples have one shape
        self._shape: tuple[int, ...] = ()

    def add(self, want: Array) -> None:
        if not want.size:
            return
        want = _finite(want, want)
        self._constant = _CONSTANT_DOUBLE if _needs_doubles(want) else self._constant
        if self._offset is not None and self._offset.shape[1:] == want.shape[1:]:
            rest = want - (self._offset if len(self._offset) == len(want) else self._offset[:1])
            if self.samples or want.var() > _LARGE_OFFSET * rest.var():
                want = rest
            else:  # a classifier's bias is as much a signal as the rest of its logits
                self._offset = None
        if not self.samples:
            self.axes = {axis: _Columns(_rows(want, axis)) for axis in _axes(want)}
            self._elements, self._shape = _Columns(want.reshape(1, -1)), want.shape
        elif want.shape != self._shape:
            own = {axis: _rows(want, axis).shape[1] for axis in _axes(want)}
            self.axes = {axis: x for axis, x in self.axes.items() if own.get(axis) == len(x.origin)}
            self._elements = None
        self.samples += 1
        for axis, columns in self.axes.items():
            columns.add(_rows(want, axis))
        if self._elements:
            self._elements.add(want.reshape(1, -1))

    def error(self, got: Array, want: Array) -> Error | None:
        """The mean square errors of one sample, or None if it is empty."""
        if not want.size and not got.size:
            return None
        if got.shape != want.shape:
            return {None: np.array([math.inf])}
        with np.errstate(all="ignore"):
            squares = np.nan_to_num(np.square(_finite(got - want.astype(np.float64), want)), nan=math.inf)
            if _needs_doubles(want):
                squares = squares + np.square(_SUM_ROUNDING * _finite(want, want))
            return {axis: _rows(squares, axis).mean(0) for axis in _axes(want)}

    def sqnr(self, errors: Sequence[Error], samples: int = 0) -> float:
        """The SQNR of the worst band. If the errors are those of only some `samples`, an upper bound."""
        return min(self._by_band(errors, samples), default=math.inf)

    def parts(self, errors: Sequence[Error]) -> list[float]:
        """The SQNR of each run of columns, where probabilities stand beside other values, as scores beside boxes."""
        figures = self._by_band(errors, 0)
        for axis in (axis for axis in self.axes if axis is not None and any(x.axis == axis for x in self._bands)):
            runs = np.cumsum(np.diff(pooled := self._are_probabilities(axis), prepend=pooled[0]))
            own = [(runs[band.columns], x) for band, x in zip(self._bands, figures, strict=True) if band.axis == axis]
            if 0 < runs[-1] < _MOST_PARTS:
                return [min((x for at, x in own if run in at), default=math.inf) for run in range(runs[-1] + 1)]
        return [min(figures, default=math.inf)]

    def by_channel(self) -> tuple[Array, Array]:
        """The mean and the standard deviation of each column of the last axis."""
        columns = self.axes.get(len(self._shape) - 1, self.axes[None])
        return columns.means.astype(np.float32), np.sqrt(columns.variances).astype(np.float32)

    def is_uneven(self, bits: int = 8) -> bool:
        """Whether an offset, or a column in a larger unit, leaves some columns few steps of one common scale."""
        if self.samples < _FEWEST_SAMPLES:
            return False
        reach = max(self.axes[None].highs[0], 0) - min(self.axes[None].lows[0], 0)
        spans = [np.max((self.axes[x.axis].highs - self.axes[x.axis].lows)[x.columns]) for x in self._bands]
        return any(
            reach / 2**bits * _FEWEST_STEPS > math.sqrt(band.power) and reach > _UNEVEN_GAIN * span > 0
            for band, span in zip(self._bands, spans, strict=True)
        )

    def _by_band(self, errors: Sequence[Error], samples: int) -> list[float]:
        if not errors or not self.samples:
            return [] if not errors else [-math.inf]

        def mean(band: _Band, error: Error) -> float:
            own = error.get(band.axis)
            fits = own is not None and len(own) == len(self.axes[band.axis].origin)
            return float(own[band.columns].mean() if fits and own is not None else error[None][0])

        powers = np.array([band.power for band in self._bands])
        with np.errstate(all="ignore"):
            shares = np.array([[mean(band, error) for band in self._bands] for error in errors]) / powers
            count = max((samples or len(errors)) // 4, 1)
            hardest = np.argsort(-shares.sum(1), kind="stable")[:count]
            # A band may have hard samples of its own.
            noises = np.maximum(shares[hardest].sum(0) / count, shares.sum(0) / (samples or len(errors)))
            # An error that only one sample shows may well be several times as common.
            rare = max(count // 16, 1)
            noises = np.maximum(noises, np.sort(shares, 0)[-rare:].sum(0) / (_RARE_WEIGHT * rare))
        return [_decibels(1, noise) for noise in noises]

    @cached_property
    def _bands(self) -> list[_Band]:
        """The groups of columns that are scored. They are fixed once read, so all samples must be added first."""
        bands = [band for axis in self.axes for band in self._bands_along(axis)]
        return [band._replace(power=max(band.power, 1e-300)) for band in bands]

    def _bands_along(self, axis: int | None) -> Iterator[_Band]:
        columns = self.axes[axis]
        if columns.rows < (1 if axis is None else _FEWEST_ROWS):
            return
        variances, means = columns.variances if self.has_probabilities else columns.usual_variances, columns.means
        if self.tells_offsets and self._elements and self.samples >= _FEWEST_ROWS:
            variances = np.minimum(variances, _rows(self._elements.variances.reshape(self._shape), axis).mean(0))
        varies = variances > np.square(self._constant * means)
        if axis is None:
            power = variances[0] if varies[0] else columns.variances[0] + means[0] ** 2
            yield _Band(None, np.zeros(1, int), float(power))
            return
        pooled = self._are_probabilities(axis)
        is_dense = columns.magnitudes / columns.rows >= _SPARSE * np.sqrt(columns.variances + means**2)
        alone = np.flatnonzero(~pooled & varies & is_dense)
        ratio = _NEAR if len(means) <= _MOST_NEAR_COLUMNS else _APART
        levels = np.log(variances[alone] / variances.max()) // (-2 * math.log(ratio))
        keys = alone if len(means) <= _MOST_SINGLE_COLUMNS and self.tells_offsets else levels
        found = [x for key in np.unique(keys) if len(x := alone[keys == key]) >= _SMALLEST_BAND * len(means)]
        if (pooled & varies).any():
            found.append(np.flatnonzero(pooled))
        for own in found:
            yield _Band(axis, own, float(variances[own].mean() + (0 if self.tells_offsets else means[own].var())))

    def _are_probabilities(self, axis: int) -> Array:
        """Marks the columns that hold probabilities, which share one unit, however small some of them stay."""
        return np.asarray(self.has_probabilities & (self.axes[axis].lows >= 0) & (self.axes[axis].highs <= 1))


def _axes(array: Array) -> list[int | None]:
    """The whole, and the axes that may hold columns: ONNX's channels, and the last."""
    return [None, *(axis for axis in {min(1, array.ndim - 1), array.ndim - 1} if axis >= 0 and array.shape[axis] > 1)]


def _rows(array: Array, axis: int | None) -> Array:
    return array.reshape(-1, 1) if axis is None else np.moveaxis(array, axis, -1).reshape(-1, array.shape[axis])


def _finite(array: Array, want: Array) -> Array:
    is_signal = np.abs(want, dtype=np.float64) < _HUGE
    return np.asarray(array if is_signal.all() else np.where(is_signal, array, 0))


def _needs_doubles(array: Array) -> bool:
    with np.errstate(over="ignore"):
        return array.dtype == np.float64 and not np.array_equal(array, array.astype(np.float32), equal_nan=True)


def _decibels(signal: float, noise: float) -> float:
    return math.inf if noise == 0 else 10 * math.log10(max(signal / noise, 1e-30))


def decibels(got: Array, want: Array) -> float:
    """The plain ratio of two arrays, in which an offset counts as signal."""
    with np.errstate(all="ignore"):
        error = got - want.astype(np.float64) if got.shape == want.shape else want
        signal, noise = (float(np.square(_finite(x, want), dtype=np.float64).sum()) for x in (want, error))
    return _decibels(signal, math.inf if math.isnan(noise) else noise)


def worst(figures: Mapping[_Key, float]) -> float:
    return min(figures.values(), default=math.inf)
