"""For scales that must be powers of two: rescales tensors so that their ranges just fill such a scale's steps.

Rounding a scale up leaves as much as half of the steps unused. Between layers nothing needs a tensor's true values, so
the layer that writes it can enlarge it by what the rounding adds, and those that read it can take that out again.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ...builder import Workspace
from ...ir import Op, Tensor
from ...ir.quantization import next_power_of_two
from ..network import Network
from .calibration import Calibration
from .equalization import Rescaler

_MARGIN = 1.001  # so that no rounding error takes a range past its scale; less than half a step at the top


class Aligned(NamedTuple):
    network: Network
    calibration: Calibration
    origins: dict[Tensor, tuple[Tensor, float]]  # each tensor is that one of the given network, divided by the factor


def align(
    network: Network, calibration: Calibration, scales: Mapping[Tensor, float], workspace: Workspace
) -> Aligned | None:
    """`scales` has those that the tensors would get if any were allowed. The copy belongs to `workspace`."""
    rescaler = _Aligner(network, calibration, opens_ceilings=True)
    originals = {new: old for old, new in rescaler.copies.items()}
    for region in list(rescaler.regions(through_sums=True, by_channel=False)):
        if region.exits or not all(originals[x] in scales for x in region.tensors):
            continue
        wanted = np.array([scales[originals[x]] for x in region.tensors])
        # The top of a clamped tensor's range must be its ceiling, or the clamp would stay as an op.
        is_clamped = [x in rescaler.calibration.capped or rescaler.ceiling(x) is not None for x in region.tensors]
        leaders = (wanted[is_clamped] if any(is_clamped) else wanted) * _MARGIN
        rivals = leaders / next_power_of_two(leaders)
        noises = [np.square(next_power_of_two(wanted / x) * x / wanted).sum() for x in rivals]
        rescaler.rescale(region, np.asarray(rivals[np.argmin(noises)], np.float32))
    if not (finished := rescaler.finished(workspace)):
        return None
    moved = {x: (originals[old], float(factor)) for x, (old, factor) in rescaler.rescaled.items()}
    return Aligned(*finished, {x: (old, 1.0) for x, old in originals.items()} | moved)


class _Aligner(Rescaler):
    def joined(self, op: Op) -> list[Tensor]:
        """One factor for a whole tensor also passes the ops that move its elements to other channels."""
        data = self.network.table[op.kind].data_inputs(op.inputs)
        is_moved = self.network.has(op, "moves_data") and not any(x.is_constant for x in data)
        return [*data, *op.outputs] if is_moved else super().joined(op)
