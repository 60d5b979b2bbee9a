"""Tries drafts of one network on the held-out samples: simulated in float, or built and run on integers."""

import math
from dataclasses import replace
from weakref import WeakKeyDictionary

from ..graph import Op
from . import layers, ranges
from .calibration import Calibration, with_faint_copies
from .drafts import Draft, delicate
from .fidelity import Decibels, Judge, worst
from .network import Change, Network
from .outcome import Outcome, Settings, measure
from .plans import Plan, runnable, split_outputs
from .realise import realise
from .scoring import scoring
from .sharing import groups
from .substitutes import integer_ops


class Trials:
    def __init__(self, network: Network, calibration: Calibration, settings: Settings) -> None:
        self.network, self.calibration, self.settings = network, calibration, settings
        self.width = settings.integers or "i8"
        self.judge = Judge(network, scoring(network, calibration.all_extremes), with_faint_copies(calibration.held_out))
        self.ops = dict.fromkeys(op for op in integer_ops(network, self.width) if op not in self.judge.scoring.assembly)
        self.plain = self._plain()
        self._known = WeakKeyDictionary[Draft, Decibels]()

    def _plain(self) -> Draft:
        """Min/max ranges, and float weights."""
        network, (fitting, _, extremes, all_extremes) = self.network, self.calibration
        found = groups(network, self.ops, all_extremes)
        unsafe = {x for op in self.ops if network.says(op, "wide_when") for x in op.outputs}
        if self.settings.min_sqnr is not None:
            unsafe |= delicate(network, list(self.ops))
        wide = (group for group in found if self.width == "i16" or not unsafe.isdisjoint(group.members))
        both = [ranges.observed(network, found, x) for x in (all_extremes, extremes)]
        depths = ranges.mask_depths(network, both[0], fitting)
        seen, expected = ({x: (depths.get(x, low), high) for x, (low, high) in spans.items()} for spans in both)
        operands = {x for op in self.ops for x in network.runtime.centred(op)}
        centred = (group for group in found if not group.is_whole and not operands.isdisjoint(group.members))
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

    def _bits(self) -> dict[Op, int]:
        return {op: self.network.form(op).get("filter_bits", 8) for op in self.ops if self.network.is_weighted(op)}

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
        grids = {tensor: draft.grid(group) for group in draft.seen for tensor in group.members}
        wide = {tensor for group in draft.wide for tensor in group.members}
        widths = {op: "i8" if wide.isdisjoint((*op.inputs, *op.outputs)) else "i16" for op in self.ops}
        if self.width == "i8" and self.settings.widens_to == "f32":
            widths = {op: width for op, width in widths.items() if width == "i8"}
        return Plan(widths, grids, draft.layers)

    def outcome(self, draft: Draft) -> Outcome:
        plan, io_type = self._plan(draft), self.settings.io_type
        network, copied, originals = runnable(self.network, plan, self.calibration.fitting)
        if io_type != "f32":
            assembled = {new for new, old in originals.items() if old.producer in self.judge.scoring.assembly}
            network = split_outputs(network, copied, assembled)
        realised = realise(network, copied, io_type)
        twins = {new: originals[old] for new, old in realised.twins.items() if old in originals}
        outcome = measure(realised.graph, twins, self.judge)
        outcome.islands = realised.islands
        unseen = self.judge.figures(self._simulated(draft))  # the real ranges know the held-out samples
        outcome.sqnr = {name: min(decibels, unseen.get(name, decibels)) for name, decibels in outcome.sqnr.items()}
        if self.width == "i8":
            outcome.widened = list(dict.fromkeys(op.origin.node for op in self.ops if plan.widths.get(op) != "i8"))
        return outcome
