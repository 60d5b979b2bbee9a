"""Spends precision that the outputs do not need on room for inputs that the samples did not show.

Most tensors of a deep network cause little of its noise, and unseen inputs take them to several times their observed
range. So each range is stretched by as much as keeps its own rounding small beside the noise of the whole.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from ..ir import Range
from .extremes import Extremes
from .network import Network
from .ranges import unclamped, unsaturated
from .sharing import Group

# Clipping costs the same however fine the steps are, so the budget is a share of the signal, within shares of noise.
_BUDGET, _LEAST_SHARE, _MOST_SHARE = 1e-3, 0.02, 0.15
_MOST = 8.0  # times the range
_WIDENING_GAIN = 2**12  # in noise; less than 8 more bits give, since a coarse grid's harm is measured too low


class Headroom(NamedTuple):
    noises: Mapping[Group, float]  # that each group alone causes in the outputs, as a share of their signal
    wide: Collection[Group]  # those that had 16 bits when that was measured
    of_weights: float
    limits: Mapping[Group, Range]  # that a range need never pass
    tabled: Collection[Group]  # in 16 bits, these index a kernel's table, whose steps widen with the range
    share: float = 1  # of the budget

    def factors(self, wide: Collection[Group]) -> dict[Group, float]:
        """For a draft in which these groups have 16 bits."""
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

    def stretched(self, group: Group, span: Range, factor: float) -> Range:
        (low, high), (least, most) = span, self.limits[group]
        return min(low, max(low * factor, least)), max(high, min(high * factor, most))


def limits(network: Network, group: Group, extremes: Extremes) -> Range:
    """An end stays where several samples stopped at it, or where no reader tells larger values apart."""
    lows, highs = zip(*map(extremes.limits, unclamped(network, group)), strict=True)
    least, most = unsaturated(network, group)
    return max(min(lows), least), min(max(highs), most)


def is_tabled(network: Network, group: Group) -> bool:
    ops = (op for x in group.members for op in (x.producer, *network.readers.get(x, ())) if op)
    is_curve = (network.is_bounded(op) or network.has(op, "unary") for op in ops if not network.says(op, "homogeneous"))
    return any(is_curve)
