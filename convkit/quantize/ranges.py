"""Chooses each group's range by the error that it causes in the next layer.

That cuts a range where its consumer saturates, and weighs each channel as the next layer does.
"""

import itertools
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeAlias

import numpy as np

from ..ir import Array, Op, Range, Tensor
from .calibration import Inputs, shuffled
from .extremes import Extremes
from .grids import HEADROOM, HUGE
from .network import Change, Network, Values
from .sharing import Group

Spans: TypeAlias = dict[Group, Range]

_SHARES = np.array([1, 0.8, 0.62, 0.47, 0.35, 0.25, 0.17, 0.11, 0.06, 0.03])  # of the observed end
_CLIPPING_WEIGHT = 4  # unseen samples reach further than those at hand
_DEEPEST_CONE = 5
_FEWEST_VALUES = 2**14  # fewer show too little of a tail to cut it
_CLIPPING_SAMPLES, _ROUNDING_SAMPLES, _MASK_SAMPLES = 24, 4, 12
_SHALLOWEST_MASK, _DEEPEST_MASK, _HARMLESS = -16.0, -1024.0, 1e-9


class _Cone:
    """The ops from a group up to the next layers that mix channels."""

    def __init__(self, network: Network, group: Group, scored: Iterable[Tensor] = ()) -> None:
        def passes(op: Op, depth: int) -> int | None:
            if network.mixes_channels(op) or op.subgraphs or any(x.dtype != "f32" for x in op.outputs):
                return None
            return depth if network.form(op).shares_scale else depth + 1 if depth < _DEEPEST_CONE else None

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

    def error(self, values: Values, change: Callable[[Array], Array]) -> dict[Tensor, float]:
        if self.entries[0] not in values:  # the sample took another branch
            return {}
        run = self.network.stream(values, self.ops, Change(dict.fromkeys(self.entries, change), {}))
        return {x: _energy(array - values[x]) for x, array in run if x in self.ends}


class _Meter:
    """Errors at the ends of a cone, each relative to the energy of its tensor over all samples."""

    def __init__(self, cones: Iterable[_Cone], runs: list[Iterable[tuple[Tensor, Array]]]) -> None:
        self._energy = dict.fromkeys((x for cone in cones for x in cone.ends), 1e-30)
        for tensor, array in itertools.chain(*runs):
            if tensor in self._energy:
                self._energy[tensor] += _energy(array) / len(runs)

    def __call__(self, cone: _Cone, values: Values, change: Callable[[Array], Array]) -> float:
        with np.errstate(all="ignore"):
            errors = [error / self._energy[x] for x, error in cone.error(values, change).items()]
        return float(np.nan_to_num(sum(errors), nan=np.inf, posinf=np.inf))


def _energy(array: Array) -> float:
    return float(np.vdot(array, array))


def observed(network: Network, groups: list[Group], extremes: Extremes, dtype: str) -> Spans:
    """The ranges that hold all that was seen, with room for what was not."""
    spans = {}
    for group in groups:
        members = unclamped(network, group)
        low, high = spans[group] = extremes.span(*members)
        if not group.is_whole and not group.constants:
            usual = HEADROOM[dtype] * low, HEADROOM[dtype] * high
            spans[group] = usual if group.is_delicate else extremes.range(members, dtype)
        for table in (constant.data for constant in group.constants):
            spans[group] = min(spans[group][0], float(table.min())), max(spans[group][1], float(table.max()))
    return spans


def mask_depths(network: Network, spans: Spans, samples: list[Inputs]) -> dict[Group, float]:
    """Low ends to take in place of the huge values of masks, which only have to be large."""
    cones = {group: _Cone(network, group) for group, (low, _) in spans.items() if low < -HUGE}
    depths, tries = dict.fromkeys(cones, _SHALLOWEST_MASK), dict.fromkeys(cones, 0)
    for sample in shuffled(samples):
        if min(tries.values(), default=_MASK_SAMPLES) >= _MASK_SAMPLES:  # a branch may be seldom taken
            break
        values = dict(network.run(sample))
        meter = _Meter(cones.values(), [values.items()])
        for group, cone in cones.items():
            tries[group] += group.entries[0] in values
            while depths[group] >= _DEEPEST_MASK and meter(cone, values, _clipping(0, depths[group])) > _HARMLESS:
                depths[group] *= 2
    return {group: 2 * depth for group, depth in depths.items() if depth >= _DEEPEST_MASK}


def unclamped(network: Network, group: Group) -> list[Tensor]:
    return [x for x in group.members if not _is_clamped(network, group, x)]


def _is_clamped(network: Network, group: Group, tensor: Tensor) -> bool:
    """Whether only a clamp reads the tensor, so that the grid may as well do the clamping."""
    readers = network.readers.get(tensor, [])
    is_private = len(readers) == 1 and tensor not in network.results
    return is_private and network.is_clamp(readers[0]) and readers[0].outputs[0] in group.members


def cuts(network: Network, spans: Spans, scored: set[Tensor], samples: list[Inputs]) -> Spans:
    """Where 8-bit ranges had better end. An end that is not worth cutting is infinite."""
    samples = shuffled(samples)[:_CLIPPING_SAMPLES]
    chosen = {group: unsaturated(network, group) for group in spans}
    values = dict(network.run(samples[0]))
    sizes = {group: sum(values[x].size for x in group.entries if x in values) * len(samples) for group in spans}
    cones = {
        group: _Cone(network, group, scored)
        for group in spans
        if not (group.fixed or group.constants or group.is_whole or group.entries[0] in network.outermost)
        if sizes[group] >= _FEWEST_VALUES
    }
    meter = _Meter(cones.values(), [network.run(sample) for sample in samples[:_ROUNDING_SAMPLES]])
    searches = {group: _Search(np.clip(spans[group], *chosen[group])) for group in cones}
    for number, sample in enumerate(samples):
        values = dict(network.run(sample))
        for group, search in searches.items():
            error = partial(meter, cones[group], values)
            if number < _ROUNDING_SAMPLES:
                search.rounding.append(error(_stepping(np.ptp(search.ends) / 255 or 1)))
            search.try_on([values[x] for x in group.entries], error)
    for group, search in searches.items():
        low, high = (
            float(end * _SHARES[i]) if i else uncut
            for i, end, uncut in zip(search.best(), search.ends, chosen[group], strict=True)
        )
        chosen[group] = low, high
    return chosen


class _Search:
    """For the share of each end of a range to keep. Rounding error grows with the square of what is left.

    Clipping error is measured, on each sample only for the shares that look best by then.
    """

    def __init__(self, ends: Array) -> None:
        self.ends, self.rounding = ends, list[float]()
        self._clipping, self._trials = np.zeros((2, 2, len(_SHARES)))
        self._clipping[np.abs(ends) <= 0.05 * np.ptp(ends), 1:] = np.inf
        self._widths = (ends[1] * _SHARES - ends[0] * _SHARES[:, None]) / max(np.ptp(ends), 1e-30)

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


def unsaturated(network: Network, group: Group) -> Range:
    """The range in which the op table says that some reader still tells values apart."""
    readers = [op for x in group.members for op in network.readers.get(x, ()) if op.outputs[0] not in group.members]
    if not readers or any(x in network.results for x in group.members):
        return -np.inf, np.inf
    lows, highs = zip(*(network.form(op).saturates for op in readers), strict=True)
    return -np.inf if None in lows else min(lows), np.inf if None in highs else max(highs)


def _stepping(step: float) -> Callable[[Array], Array]:
    """Does not clip: what lies beyond a saturated end is no error that a narrower range would lessen."""
    return lambda array: np.rint(array * np.float32(1 / step)) * np.float32(step)


def _clipping(side: int, end: float) -> Callable[[Array], Array]:
    return lambda array: (np.minimum if side else np.maximum)(array, np.float32(end))
