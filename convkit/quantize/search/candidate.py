"""A candidate: one choice of ranges, bit widths and weights for an all-integer network."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from ...ir import Array, Op, QParams, Tensor
from ...language.specs.targets import QuantizationPolicy
from ..calibrate.ranges import Ranges
from ..calibrate.scale_groups import ScaleGroup
from ..materialize.weight_formats import Operands
from ..materialize.weights import QuantizedWeights
from ..network import Hooks, Network, Perturbation
from .headroom import Headroom

# In steps: what turns rounding to nearest into a rounding that errs to one side. With scales that are powers of two,
# half of a sum's results are ties. The next layer's bias makes up for that only if the simulation shows it.
_NUDGES: dict[str | None, float] = {"half_up": 2**-10, "floor": 2**-10 - 0.5}


@dataclass(frozen=True, eq=False)
class Candidate:
    seen: dict[str, Ranges]  # by type, the ranges that all the samples call for
    expected: dict[str, Ranges]  # the same without the held-out ones
    clip_ranges: Ranges  # beyond which nothing is worth keeping in 8 bits
    weights: dict[Op, QuantizedWeights]  # other layers keep their float weights
    wide: frozenset[ScaleGroup]  # those with 16 bits
    symmetric: frozenset[ScaleGroup]  # whose zero point must be 0
    policy: QuantizationPolicy
    is_fitted: bool = False
    headroom: Headroom | None = None

    # Of a mix of precisions
    int8_ops: frozenset[Op] | None = None  # all other ops have float activations
    operands: Mapping[Op, Operands] = field(default_factory=dict)  # of those, with their weights in some format
    float_groups: frozenset[ScaleGroup] = frozenset()  # which no integer op reads or writes

    @cached_property
    def _stretch(self) -> dict[ScaleGroup, float]:
        return self.headroom.factors(self.wide) if self.headroom else {}

    @property
    def groups(self) -> list[ScaleGroup]:
        return [group for group in self.seen["i8"] if group not in self.float_groups]

    def qparams(self, group: ScaleGroup) -> QParams:
        return self._qparams(group, self.seen)

    def int8_qparams(self, group: ScaleGroup) -> QParams:
        """The parameters for an 8-bit kernel or port beside a 16-bit tensor, without the headroom of 16 bits."""
        return self.policy.conformed(QParams.from_range(*self.seen["i8"][group], "i8"))

    def _qparams(self, group: ScaleGroup, ranges: dict[str, Ranges]) -> QParams:
        dtype = "i16" if group in self.wide else "i8"
        low, high = ranges[dtype][group]
        if group.fixed and dtype in group.fixed:
            return QParams(dtype, group.fixed[dtype][0], int(group.fixed[dtype][1]))
        if group in self.clip_ranges and group not in self.wide:
            low, high = max(low, self.clip_ranges[group][0]), min(high, self.clip_ranges[group][1])
        if self.headroom and group in self._stretch:
            factor = self._stretch[group]
            if self.policy.power_of_two:  # a little more would double the step
                factor = 2 ** math.floor(math.log2(factor))
            low, high = self.headroom.stretched(group, (low, high), factor)
        ceiling = group.ceiling if dtype == "i8" else math.inf
        high = min(high, ceiling)
        if group in self.symmetric and dtype == "i8":
            return self.policy.conformed(QParams.symmetric_int8(max(-low, high)))
        own = self.policy.conformed((QParams.power_of_two if group.is_whole else QParams.from_range)(low, high, dtype))
        is_beyond = self.policy.power_of_two and own.range[1] > ceiling + own.scale / 2
        return own._replace(scale=own.scale / 2) if is_beyond else own

    def perturbation(self, group: ScaleGroup) -> Perturbation:
        """Fake-quantizes a group. It clips at the range without the held-out samples, which stand for unseen ones."""
        qparams = self.qparams(group)
        hook = partial(qparams.fake_quantize, clip=self._qparams(group, self.expected).range)
        hooks: dict[Tensor, Callable[[Array], Array]] = dict.fromkeys(group.entries, hook)
        if self.policy.power_of_two and self.policy.rounding in _NUDGES:
            nudge = np.float32(_NUDGES[self.policy.rounding] * qparams.scale)
            hooks |= dict.fromkeys(group.without_bias, lambda real: hook(real + nudge))
        return Perturbation(hooks, {})

    @property
    def hooks(self) -> Hooks:
        return Perturbation.merged([self.perturbation(group) for group in self.groups]).hooks

    def mixed(
        self,
        int8_ops: frozenset[Op],
        weights: dict[Op, QuantizedWeights],
        operands: Mapping[Op, Operands],
        network: Network,
    ) -> "Candidate":
        """The same ranges, for only some of the ops."""
        unused = frozenset(group for group in self.groups if int8_ops.isdisjoint(network.neighbours(group.members)))
        return replace(self, weights=weights, int8_ops=int8_ops, operands=operands, float_groups=unused)

    def widened(self, more: Iterable[ScaleGroup]) -> "Candidate":
        return replace(self, wide=self.wide.union(more))


def delicate_tensors(network: Network, ops: list[Op]) -> set[Tensor]:
    """Finds a norm's statistics and the running sum that it reads, where outliers leave 8 bits too few steps."""
    tensors: set[Tensor] = set()
    for op in reversed(ops):
        inputs = network.activations(op)
        is_affine = network.form(op).adds or (network.has(op, "broadcasts") and len(inputs) == 1)
        is_second_step = network.has(op, "reduces") and any(x.producer and x.producer.kind == op.kind for x in inputs)
        if network.holds(op, network.form(op).delicate) or ((is_affine or is_second_step) and op.outputs[0] in tensors):
            tensors.update(inputs, op.outputs)
    return tensors
