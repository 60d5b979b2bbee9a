"""Tries drafts of one network on the held-out samples: simulated in float, or built and run on integers."""

import math
from dataclasses import replace
from functools import cached_property
from weakref import WeakKeyDictionary

from ..fidelity import worst
from ..fidelity.inputs import with_altered_copies
from ..ir import Op, Tensor
from . import layers, ranges
from .calibration import Calibration, Inputs, shuffled
from .drafts import Draft, delicate
from .eligible import integer_ops
from .extremes import Extremes
from .grids import HUGE
from .headroom import Headroom, is_tabled, limits
from .judge import Decibels, Judge
from .measuring import measure
from .network import Change, Network
from .outcome import Dataset, Outcome, Settings
from .plans import Plan, runnable, split_outputs
from .realise import realise
from .scoring import assembly, inner_figures
from .sharing import Group, groups
from .widening import harm

_NOTABLE, _HEADROOM_COST = 2, 1.5  # dB
_CAUTION = 0.1


class Trials:
    def __init__(self, network: Network, calibration: Calibration, settings: Settings) -> None:
        self.network, self.calibration, self.settings = network, calibration, settings
        self.width, self.assembly = settings.integers or "i8", assembly(network, calibration.all_extremes)
        self.judge = Judge(network, calibration.signals, with_altered_copies(calibration.held_out))
        self.ops = dict.fromkeys(op for op in integer_ops(network, calibration, self.width) if op not in self.assembly)
        self.plain = self._plain()
        self._known = WeakKeyDictionary[Draft, Decibels]()

    def _plain(self) -> Draft:
        """The ranges that the samples call for, and float weights."""
        network, calibration = self.network, self.calibration
        found = groups(network, self.ops, calibration.all_extremes)
        unsafe = {x for op in self.ops if network.says(op, "wide_when") for x in op.outputs}
        fragile = delicate(network, list(self.ops))
        unsafe |= fragile if self.settings.min_sqnr is not None else set()
        poles = (network.operand(op, name) for op in self.ops for name in network.table[op.kind].singular_in)
        fragile = fragile.union(filter(None, poles))
        for group in found:
            group.is_delicate = not fragile.isdisjoint(group.members)
        wide = (group for group in found if self.width == "i16" or not unsafe.isdisjoint(group.members))
        spans = ranges.observed(network, found, calibration.all_extremes, "i8")
        depths = ranges.mask_depths(network, spans, calibration.fitting + calibration.held_out)

        def by_type(extremes: Extremes) -> dict[str, ranges.Spans]:
            known = [group for group in found if group.members[0] in extremes.lows]  # a branch may be seldom taken
            own = {dtype: spans | ranges.observed(network, known, extremes, dtype) for dtype in ("i8", "i16")}
            return {dtype: {x: (depths.get(x, low), high) for x, (low, high) in own[dtype].items()} for dtype in own}

        operands = {x for op in self.ops for x in network.runtime.centred(op)}
        centred = (group for group in found if not group.is_whole and not operands.isdisjoint(group.members))
        seen, expected = by_type(calibration.all_extremes), by_type(calibration.extremes)
        return Draft(seen, expected, {}, {}, frozenset(wide), frozenset(centred))

    def rounded(self, draft: Draft) -> Draft:
        """With each weight at its nearest code."""
        per_channel = self.settings.per_channel
        nearest = {op: layers.rounded(self.network, op, bits, per_channel) for op, bits in self._bits().items()}
        return replace(draft, layers=nearest, is_fitted=False)

    def fitted(self, draft: Draft) -> Draft:
        samples, per_channel = self.calibration.fitting, self.settings.per_channel
        fitted = layers.fitted(self.network, self._bits(), draft.rounding, samples, per_channel)
        return replace(draft, layers=fitted, is_fitted=True)

    def harms(self, draft: Draft) -> dict[Group, float]:
        """The SQNR with each group alone on its grid."""
        return harm(self.judge, {group: draft.change(group) for group in draft.groups}, self.few_samples)

    @cached_property
    def few_samples(self) -> list[Inputs]:
        """Enough to rank by."""
        return with_altered_copies(shuffled(self.calibration.fitting)[: self.judge.enough_samples])

    def with_headroom(self, draft: Draft, harms: dict[Group, float]) -> Draft:
        network, extremes = self.network, self.calibration.all_extremes
        free = [
            x
            for x in draft.groups
            if not (x.fixed or x.is_whole or x.is_delicate or x.constants or extremes.span(*x.members)[0] < -HUGE)
        ]
        stand_ins = {op: layer.stand_in(network, op) for op, layer in draft.layers.items()}
        of_weights = harm(
            self.judge, {"": Change({}, stand_ins)}, self.calibration.held_out[: self.judge.enough_samples]
        )
        room = Headroom(
            {group: 10 ** (-harms[group] / 10) for group in free},
            draft.wide,
            10 ** (-max(of_weights[""], 0) / 10),
            {group: limits(network, group, extremes) for group in free},
            {group for group in free if is_tabled(network, group)},
        )
        # A few samples may have missed the harm of some tensor.
        cautious = room._replace(share=_CAUTION)
        rivals = (replace(draft, headroom=x) for x in (room, cautious))
        return next((x for x in rivals if self.keeps(x, self.score(draft) - _HEADROOM_COST)), draft)

    def _bits(self) -> dict[Op, int]:
        return {op: self.network.form(op).filter_bits for op in self.ops if self.network.is_weighted(op)}

    def keeps(self, draft: Draft, decibels: float | None) -> bool:
        return decibels is None or self.score(draft, decibels) >= decibels

    def beats(self, draft: Draft, score: float) -> bool:
        return self.score(draft, score) > score

    def score(self, draft: Draft, floor: float = -math.inf) -> float:
        """The worst SQNR. One below `floor` is not worked out in full."""
        return worst(self._simulated(draft, floor))

    def _simulated(self, draft: Draft, floor: float = -math.inf) -> Decibels:
        if draft in self._known:
            return self._known[draft]
        coded = self._plan(draft).widths
        stand_ins = {op: layer.stand_in(self.network, op) for op, layer in draft.layers.items() if op in coded}
        if worst(decibels := self.judge.simulate(Change(draft.rounding, stand_ins), floor)) >= floor:
            self._known[draft] = decibels
        return decibels

    def _plan(self, draft: Draft) -> Plan:
        grids = {tensor: draft.grid(group) for group in draft.groups for tensor in group.members}
        wide = {tensor for group in draft.wide for tensor in group.members}
        widths = {op: "i8" if wide.isdisjoint((*op.inputs, *op.outputs)) else "i16" for op in self.ops}
        if self.width == "i8" and self.settings.widens_to == "f32":
            widths = {op: width for op, width in widths.items() if width == "i8"}
        narrow = {tensor: draft.narrow_grid(group) for group in draft.wide for tensor in group.members}
        return Plan(widths, grids, draft.layers, narrow)

    def outcome(self, draft: Draft, dataset: Dataset) -> Outcome:
        plan, io_type = self._plan(draft), self.settings.io_type
        network, copied, originals = runnable(self.network, plan, self.calibration.fitting + self.calibration.held_out)
        if io_type != "f32":
            assembled = {new for new, old in originals.items() if old.producer in self.assembly}
            network = split_outputs(network, copied, assembled)
        realised = realise(network, copied, io_type)
        twins = {new: originals[old] for new, old in realised.twins.items() if old in originals}
        outcome = measure(realised.graph, twins, self.judge, dataset)
        outcome.islands = realised.islands
        self._allow_for_clipping(draft, outcome)
        if self.width == "i8":
            outcome.widened = list(dict.fromkeys(op.origin.node for op in self.ops if plan.widths.get(op) != "i8"))
        return outcome

    def _allow_for_clipping(self, draft: Draft, outcome: Outcome) -> None:
        """The file's ranges hold every sample. If the held-out ones needed that, unseen inputs will be clipped."""
        sqnr, clipped = outcome.fidelity.sqnr, self._simulated(draft)
        scored = {name: [x] for name, x in self.network.graph.named_outputs.items()} | inner_figures(self.network)
        unclipped = replace(draft, expected=draft.seen)
        for name in filter(scored.__contains__, sqnr):

            def figure(decibels: Decibels, tensors: list[Tensor] = scored[name]) -> float:
                return min((decibels.get(x, math.inf) for x in tensors), default=math.inf)

            if (
                figure(clipped) < sqnr[name] - _NOTABLE
                and figure(clipped) < figure(self._simulated(unclipped)) - _NOTABLE
            ):
                outcome.notes.append(
                    f"`{name}` keeps {sqnr[name]:.1f} dB on these samples. Some went beyond the ranges of the "
                    "others, so its SQNR allows for the clipping of unseen inputs; more samples would help"
                )
                sqnr[name] = figure(clipped)
