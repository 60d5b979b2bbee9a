"""Chooses the range of each scale group: the observed one, or one that is clipped to lessen the next layer's error.

That clips a range where its consumer saturates, and weighs each channel as the next layer does.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TypeAlias

import numpy as np

from ...ir import Array, Op, QParams, Range, Tensor
from ..network import Network, Perturbation, Values
from .calibration import Inputs, shuffled
from .observer import HEADROOM, MASK_MAGNITUDE, MinMaxObserver
from .scale_groups import ScaleGroup

Ranges: TypeAlias = dict[ScaleGroup, Range]

_SHARES = np.array([1, 0.8, 0.62, 0.47, 0.35, 0.25, 0.17, 0.11, 0.06, 0.03])  # of the observed end
_CLIPPING_WEIGHT = 4  # unseen samples reach further than those at hand
_SAVED_BY_HALVING = 0.75  # of the rounding error
_INSIDE_HALF = 0.495  # of a range: what half the scale holds, wherever the zero point is rounded to
_DEEPEST_REGION = 5
_FEWEST_VALUES = 2**14  # fewer show too little of a tail to clip it
_CLIPPING_SAMPLES, _ROUNDING_SAMPLES, _MASK_SAMPLES = 24, 4, 12
_SHALLOWEST_MASK, _DEEPEST_MASK, _HARMLESS = -16.0, -1024.0, 1e-9


class _FanOut:
    """The fan-out region of a group: the ops from it up to the next layers that mix channels."""

    def __init__(self, network: Network, group: ScaleGroup, scored: Iterable[Tensor] = ()) -> None:
        def passes(op: Op, depth: int) -> int | None:
            if network.mixes_channels(op) or op.subgraphs or any(x.dtype != "f32" for x in op.outputs):
                return None
            return depth if network.form(op).shares_scale else depth + 1 if depth < _DEEPEST_REGION else None

        self.network, self.entries = network, group.entries
        self.ops = [
            op for op in network.downstream(group.entries, passes) if op.outputs[0].dtype == "f32" and not op.subgraphs
        ]
        inside = set(self.ops)
        tensors = [*group.entries, *(x for op in self.ops for x in op.outputs)]
        outputs = {*network.results, *scored}  # scores would go unnoticed beside boxes
        self.ends = {
            x
            for x in tensors
            if x.dtype == "f32" and (x in outputs or not inside.intersection(network.readers.get(x, ())))
        }

    def error(self, values: Values, hook: Callable[[Array], Array]) -> dict[Tensor, float]:
        if self.entries[0] not in values:  # the sample took another branch
            return {}
        ends = self.network.rerun(values, self.ops, Perturbation(dict.fromkeys(self.entries, hook), {}), self.ends)
        return {x: _energy(array - values[x]) for x, array in ends.items()}


class _ErrorMeter:
    """Measures the error at the ends of a region, relative to the energy of each end over some samples."""

    def __init__(self, regions: Iterable[_FanOut], runs: Iterable[Values], count: int) -> None:
        self._energy = dict.fromkeys((x for region in regions for x in region.ends), 1e-30)
        for values in runs:
            for tensor in self._energy.keys() & values.keys():
                self._energy[tensor] += _energy(values[tensor]) / count

    def __call__(self, region: _FanOut, values: Values, hook: Callable[[Array], Array]) -> float:
        with np.errstate(all="ignore"):
            errors = [error / self._energy[x] for x, error in region.error(values, hook).items()]
        return float(np.nan_to_num(sum(errors), nan=np.inf, posinf=np.inf))


def _energy(array: Array) -> float:
    return float(np.vdot(array, array))


def observed_ranges(network: Network, groups: list[ScaleGroup], observer: MinMaxObserver, dtype: str) -> Ranges:
    """The ranges that hold all that was seen, with room for what was not."""
    ranges = {}
    for group in groups:
        members = unclamped(network, group)
        low, high = ranges[group] = observer.min_max(*members)
        if not group.is_whole and not group.constants:
            usual = HEADROOM[dtype] * low, HEADROOM[dtype] * high
            ranges[group] = usual if group.is_delicate else observer.padded_range(members, dtype)
        for table in (constant.data for constant in group.constants):
            ranges[group] = min(ranges[group][0], float(table.min())), max(ranges[group][1], float(table.max()))
    return ranges


def mask_depths(network: Network, ranges: Ranges, samples: list[Inputs]) -> dict[ScaleGroup, float]:
    """Low ends to take in place of the huge values of masks, which only have to be large."""
    regions = {group: _FanOut(network, group) for group, (low, _) in ranges.items() if low < -MASK_MAGNITUDE}
    depths, tries = dict.fromkeys(regions, _SHALLOWEST_MASK), dict.fromkeys(regions, 0)
    for sample in shuffled(samples):
        if min(tries.values(), default=_MASK_SAMPLES) >= _MASK_SAMPLES:  # only those that show a huge value count
            break
        values = network.run(sample)
        meter = _ErrorMeter(regions.values(), [values], 1)
        for group, region in regions.items():
            tries[group] += any(values[x].min(initial=0) < -MASK_MAGNITUDE for x in group.entries if x in values)
            while depths[group] >= _DEEPEST_MASK and meter(region, values, _clipping(0, depths[group])) > _HARMLESS:
                depths[group] *= 2
    return {group: 2 * depth for group, depth in depths.items() if tries[group] and depth >= _DEEPEST_MASK}


def unclamped(network: Network, group: ScaleGroup) -> list[Tensor]:
    return [x for x in group.members if not _is_clamped(network, group, x)]


def _is_clamped(network: Network, group: ScaleGroup, tensor: Tensor) -> bool:
    """Whether only a clamp reads the tensor, so that saturation may as well do the clamping."""
    readers = network.readers.get(tensor, [])
    is_private = len(readers) == 1 and tensor not in network.results
    return is_private and network.is_clamp(readers[0]) and readers[0].outputs[0] in group.members


def choose_clip_ranges(
    network: Network, ranges: Ranges, scored: set[Tensor], samples: list[Inputs], is_symmetric: bool = False
) -> Ranges:
    """Chooses where to clip each 8-bit range. An end that is not worth clipping is infinite."""
    samples = shuffled(samples)[:_CLIPPING_SAMPLES]
    chosen = {group: unsaturated(network, group) for group in ranges}
    regions = _clippable(network, ranges, scored, samples)
    meter = _meter(network, regions, samples)
    searches = {group: _ClipSearch(np.clip(ranges[group], *chosen[group]), is_symmetric) for group in regions}
    for number, sample in enumerate(samples):
        values = network.run(sample)
        for group, search in searches.items():
            error = partial(meter, regions[group], values)
            if number < _ROUNDING_SAMPLES:
                search.rounding.append(error(_rounding(np.ptp(search.ends) / 255 or 1)))
            search.try_on([values[x] for x in group.entries], error)
    for group, search in searches.items():
        low, high = (
            float(end * _SHARES[i]) if i else unclipped
            for i, end, unclipped in zip(search.best(), search.ends, chosen[group], strict=True)
        )
        chosen[group] = low, high
    return chosen


def halved_ranges(
    network: Network, grids: Mapping[ScaleGroup, QParams], scored: set[Tensor], samples: list[Inputs]
) -> Ranges:
    """For scales that are powers of two: the ranges of those that had better take the next finer one, and clip."""
    samples = shuffled(samples)[:_CLIPPING_SAMPLES]
    regions = _clippable(network, grids, scored, samples)
    meter = _meter(network, regions, samples)
    gains = dict.fromkeys(regions, 0.0)
    for values in map(network.run, samples):
        for group, region in regions.items():
            low, high = np.divide(grids[group].range, 2, dtype=np.float32)
            gains[group] += _SAVED_BY_HALVING * meter(region, values, _rounding(grids[group].scale))
            gains[group] -= _CLIPPING_WEIGHT * meter(region, values, partial(np.clip, a_min=low, a_max=high))
    ends = {group: _INSIDE_HALF * np.array(grids[group].range) for group, gain in gains.items() if gain > 0}
    return {group: (float(low), float(high)) for group, (low, high) in ends.items()}


def _clippable(
    network: Network, groups: Iterable[ScaleGroup], scored: set[Tensor], samples: list[Inputs]
) -> dict[ScaleGroup, _FanOut]:
    values = network.run(samples[0])
    sizes = {group: sum(values[x].size for x in group.entries if x in values) * len(samples) for group in groups}
    return {
        group: _FanOut(network, group, scored)
        for group, size in sizes.items()
        if group.has_free_range and group.entries[0] not in network.outermost and size >= _FEWEST_VALUES
    }


def _meter(network: Network, regions: Mapping[ScaleGroup, _FanOut], samples: list[Inputs]) -> _ErrorMeter:
    few = samples[:_ROUNDING_SAMPLES]
    return _ErrorMeter(regions.values(), map(network.run, few), len(few))


class _ClipSearch:
    """Searches for the share of each end of a range to keep. Rounding error grows with the square of the range.

    Clipping error is measured, on each sample only for the shares that look best by then.
    """

    def __init__(self, ends: Array, is_symmetric: bool) -> None:
        self.ends, self.rounding = ends, list[float]()
        self._clipping, self._trials = np.zeros((2, 2, len(_SHARES)))
        self._clipping[np.abs(ends) <= 0.05 * np.ptp(ends), 1:] = np.inf
        below, above = -ends[0] * _SHARES[:, None], ends[1] * _SHARES
        self._widths = (2 * np.maximum(below, above) if is_symmetric else below + above) / max(np.ptp(ends), 1e-30)

    def best(self) -> tuple[int, int]:
        # Two more trials without error keep one hard sample from ruling a share out.
        below, above = np.maximum.accumulate(_CLIPPING_WEIGHT * self._clipping / (self._trials + 2), 1)
        errors = below[:, None] + above + sum(self.rounding) / len(self.rounding) * self._widths**2
        return divmod(int(np.argmin(errors)), len(_SHARES))

    def try_on(self, arrays: list[Array], error: Callable[[Callable[[Array], Array]], float]) -> None:
        reach = -min(x.min(initial=0) for x in arrays), max(x.max(initial=0) for x in arrays)
        tried = {(0, 0), (1, 0)}
        while fresh := set(enumerate(self.best())) - tried:
            tried |= fresh
            for side, i in fresh:
                end = self.ends[side] * _SHARES[i]
                self._clipping[side, i] += error(_clipping(side, end)) if reach[side] > abs(end) else 0
                self._trials[side, i] += 1


def unsaturated(network: Network, group: ScaleGroup) -> Range:
    """The range in which the op table says that some reader still tells values apart."""
    readers = [op for x in group.members for op in network.readers.get(x, ()) if op.outputs[0] not in group.members]
    if not readers or any(x in network.results for x in group.members):
        return -np.inf, np.inf
    lows, highs = zip(*(network.form(op).saturates for op in readers), strict=True)
    return -np.inf if None in lows else min(lows), np.inf if None in highs else max(highs)


def _rounding(step: float) -> Callable[[Array], Array]:
    """Rounds to multiples of `step` without clipping, since a narrower range would not lessen the clipping error."""
    return lambda array: np.rint(array * np.float32(1 / step)) * np.float32(step)


def _clipping(side: int, end: float) -> Callable[[Array], Array]:
    return lambda array: (np.minimum if side else np.maximum)(array, np.float32(end))
