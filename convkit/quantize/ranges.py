"""Chooses each group's range by the error that it causes in the next layer.

That cuts a range where its consumer saturates, and weighs each channel as the next layer does.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from ..graph import Array, Op, Tensor
from .calibration import Extremes, Inputs, shuffled
from .grids import HUGE, Grid, Span
from .network import Network, Values
from .sharing import Group

Spans: TypeAlias = dict[Group, Span]

_SHARES = np.array([1, 0.8, 0.62, 0.47, 0.35, 0.25, 0.17, 0.11, 0.06, 0.03])  # of the observed end
_CLIPPING_WEIGHT = 4  # unseen samples reach further than those at hand
_DEEPEST_CONE = 5
_CLIPPING_SAMPLES, _ROUNDING_SAMPLES = 24, 4
_CUTS, _HARMLESS = [16, 32, 64, 128, 256, 512, 1024], 1e-9


class _Cone:
    """The ops from a group up to the next layers that mix channels."""

    def __init__(self, network: Network, group: Group) -> None:
        def passes(op: Op, depth: int) -> int | None:
            facts = network.table[op.kind].entry["facts"]
            if network.is_weighted(op) and facts["in_axis"] != facts["out_axis"]:
                return None
            if any(x.dtype != "f32" for x in op.outputs):
                return None
            return depth if network.form(op).get("scale") == "same" else depth + 1 if depth < _DEEPEST_CONE else None

        self.network, self.entries = network, group.entries
        self.ops = [
            op for op in network.downstream(group.entries, passes) if op.outputs[0].dtype == "f32" and not op.subgraphs
        ]
        inside = set(self.ops)
        tensors = [*group.entries, *(x for op in self.ops for x in op.outputs)]
        outputs = network.graph.outputs
        self.ends = {
            x
            for x in tensors
            if x.dtype == "f32" and (x in outputs or not inside.intersection(network.readers.get(x, ())))
        }

    def error(self, values: Values, change: Callable[[Array], Array]) -> dict[Tensor, float]:
        run = self.network.stream(values, self.ops, dict.fromkeys(self.entries, change))
        return {x: _energy(array - values[x]) for x, array in dict(run).items() if x in self.ends}


class _Meter:
    """Errors at the ends of a cone, each relative to the energy of its tensor over all samples."""

    def __init__(self, network: Network, cones: list[_Cone], samples: list[Inputs]) -> None:
        self._energy = dict.fromkeys((x for cone in cones for x in cone.ends), 1e-30)
        for sample in samples:
            for tensor, array in network.run(sample):
                if tensor in self._energy:
                    self._energy[tensor] += _energy(array) / len(samples)

    def __call__(self, cone: _Cone, values: Values, change: Callable[[Array], Array]) -> float:
        with np.errstate(all="ignore"):
            errors = [error / self._energy[x] for x, error in cone.error(values, change).items()]
        return float(np.nan_to_num(sum(errors), nan=np.inf, posinf=np.inf))


def _energy(array: Array) -> float:
    return float(np.vdot(array, array))


def observed(network: Network, groups: list[Group], extremes: Extremes, samples: list[Inputs]) -> Spans:
    """The ranges that hold all that was seen, less the huge values of masks, which only have to be large."""
    spans = {
        group: extremes.span(*(x for x in group.members if not _is_clamped(network, group, x))) for group in groups
    }
    for group in groups:
        for table in (constant.data for constant in group.constants):
            spans[group] = min(spans[group][0], float(table.min())), max(spans[group][1], float(table.max()))
    cones = {group: _Cone(network, group) for group in groups if spans[group][0] < -HUGE}
    samples = shuffled(samples)[:_CLIPPING_SAMPLES] if cones else []
    meter, needed = _Meter(network, list(cones.values()), samples), dict.fromkeys(cones, 0)
    for sample in samples:
        values = dict(network.run(sample))
        for group, cone in cones.items():
            while needed[group] < len(_CUTS) and meter(cone, values, _clipping(0, -_CUTS[needed[group]])) > _HARMLESS:
                needed[group] += 1
    return spans | {group: (-2.0 * _CUTS[i], spans[group][1]) for group, i in needed.items() if i < len(_CUTS)}


def _is_clamped(network: Network, group: Group, tensor: Tensor) -> bool:
    """Whether only a clamp reads the tensor, so that the grid may as well do the clamping."""
    readers = network.readers.get(tensor, [])
    is_private = len(readers) == 1 and tensor not in network.graph.outputs
    return is_private and network.is_clamp(readers[0]) and readers[0].outputs[0] in group.members


def cuts(network: Network, spans: Spans, samples: list[Inputs]) -> Spans:
    """Where 8-bit ranges had better end. An end that is not worth cutting is infinite.

    Rounding error grows with the square of a range; clipping error is measured.
    """
    chosen = {group: _unsaturated(network, group) for group in spans}
    spans = {group: (max(low, chosen[group][0]), min(high, chosen[group][1])) for group, (low, high) in spans.items()}
    cones = {group: _Cone(network, group) for group in spans if not (group.fixed or group.constants or group.is_whole)}
    samples = shuffled(samples)[:_CLIPPING_SAMPLES]
    few = samples[:_ROUNDING_SAMPLES]
    meter, rounding = _Meter(network, list(cones.values()), few), dict.fromkeys(cones, 0.0)
    for sample in few:
        values = dict(network.run(sample))
        for group, cone in cones.items():
            rounding[group] += meter(cone, values, Grid.spanning(*spans[group], "i8").rounded) / len(few)

    clipping = {group: np.zeros((2, len(_SHARES))) for group in cones}
    for sample in samples:
        values = dict(network.run(sample))
        for group, cone in cones.items():
            width = spans[group][1] - spans[group][0]
            for side, (end, errors) in enumerate(zip(spans[group], clipping[group], strict=True)):
                errors[1:] += np.inf if abs(end) <= 0.05 * width else 0
                reach = max(abs(float((np.max if side else np.min)(values[x], initial=0))) for x in cone.entries)
                for i, share in enumerate(_SHARES[1:], 1):
                    if errors[i] > rounding[group]:
                        errors[i:] = np.inf  # no range can win that back
                        break
                    if reach > abs(end * share):
                        errors[i] += _CLIPPING_WEIGHT * meter(cone, values, _clipping(side, end * share)) / len(samples)

    for group, (below, above) in clipping.items():
        low, high = spans[group]
        widths = (high * _SHARES - low * _SHARES[:, None]) / max(high - low, 1e-30)
        row, column = np.unravel_index(np.argmin(below[:, None] + above + rounding[group] * widths**2), widths.shape)
        least, most = chosen[group]
        chosen[group] = float(low * _SHARES[row]) if row else least, float(high * _SHARES[column]) if column else most
    return chosen


def _unsaturated(network: Network, group: Group) -> Span:
    """The range in which the op table says that some reader still tells values apart."""
    readers = [op for x in group.members for op in network.readers.get(x, ()) if op.outputs[0] not in group.members]
    if not readers or any(x in network.graph.outputs for x in group.members):
        return -np.inf, np.inf
    lows, highs = zip(*(network.form(op).get("saturates", [None, None]) for op in readers), strict=True)
    return -np.inf if None in lows else min(lows), np.inf if None in highs else max(highs)


def _clipping(side: int, end: float) -> Callable[[Array], Array]:
    return lambda array: (np.minimum if side else np.maximum)(array, np.float32(end))
