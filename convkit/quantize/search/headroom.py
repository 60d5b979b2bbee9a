"""Spends precision that the outputs do not need on room for inputs that the samples did not show.

Most tensors of a deep network cause little of its noise, and unseen inputs take them to several times their observed
range. So each range is stretched by as much as keeps its own rounding small beside the noise of the whole.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from ...ir import Range
from ..calibrate.observer import MinMaxObserver
from ..calibrate.ranges import unclamped, unsaturated
from ..calibrate.scale_groups import ScaleGroup
from ..network import Network

# Clipping costs the same however fine the steps are, so the budget is a share of the signal, within shares of noise.
_BUDGET, _LEAST_SHARE, _MOST_SHARE = 1e-3, 0.02, 0.15
_MOST = 8.0  # times the range
_WIDENING_GAIN = 2**12  # in noise; less than 8 more bits give, since the noise of a coarse scale is measured too low


class Headroom(NamedTuple):
    noises: Mapping[ScaleGroup, float]  # that each group alone causes in the outputs, as a share of their signal
    wide: Collection[ScaleGroup]  # those that had 16 bits when that was measured
    of_weights: float
    limits: Mapping[ScaleGroup, Range]  # that a range need never pass
    tabled: Collection[ScaleGroup]  # in 16 bits, these index a kernel's table, whose steps widen with the range
    share: float = 1  # of the budget

    def factors(self, wide: Collection[ScaleGroup]) -> dict[ScaleGroup, float]:
        """How far each range is stretched, in a candidate in which these groups have 16 bits."""
        noises = np.array(
            [x / (_WIDENING_GAIN if g in wide and g not in self.wide else 1) for g, x in self.noises.items()]
        )
        noises = noises.clip(1e-30, 1)
        most = noises * [0 if group in wide and group in self.tabled else _MOST**2 - 1 for group in self.noises]
        # All get an equal share of the budget, and what some cannot use goes to the others.
        ordered, total = np.sort(most), noises.sum() + self.of_weights
        budget = self.share * np.clip(_BUDGET, _LEAST_SHARE * total, _MOST_SHARE * total)
        share = np.max((budget - np.cumsum(ordered) + ordered) / np.arange(len(most), 0, -1), initial=0)
        return dict(zip(self.noises, np.sqrt(1 + np.minimum(most, share) / noises).tolist(), strict=True))

    def stretched(self, group: ScaleGroup, span: Range, factor: float) -> Range:
        (low, high), (least, most) = span, self.limits[group]
        return min(low, max(low * factor, least)), max(high, min(high * factor, most))


def range_limits(network: Network, group: ScaleGroup, observer: MinMaxObserver) -> Range:
    """The ends that a range need not pass: where several samples stopped, or where all readers saturate."""
    lows, highs = zip(*map(observer.hard_limits, unclamped(network, group)), strict=True)
    least, most = unsaturated(network, group)
    return max(min(lows), least), min(max(highs), most)


def feeds_lookup_table(network: Network, group: ScaleGroup) -> bool:
    """Whether a nonlinear function reads or writes the group, which a 16-bit kernel looks up in a table."""
    ops = (op for op in network.neighbours(group.members) if not network.is_homogeneous(op))
    return any(network.is_bounded(op) or network.has(op, "unary") for op in ops)
