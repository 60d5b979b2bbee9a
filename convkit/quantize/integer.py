"""All-integer networks: tries each technique, keeps what helps on held-out samples, and widens what it must."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from ..graph import Graph, Op
from ..passes import Builder, Workspace, quantized_form_says, rewrite
from . import layers, ranges
from .calibration import Extremes, Inputs, calibrate, shuffled, with_faint_copies
from .drafts import Draft, delicate
from .equalising import equalise
from .fidelity import Decibels, Judge, worst
from .grids import Span
from .layers import Layer
from .network import Change, Network
from .outcome import Outcome, Settings, measure, too_rough
from .plans import Plan, runnable, split_outputs
from .realise import realise
from .scoring import scoring
from .sharing import Group, groups
from .substitutes import integer_ops, with_integer_kernels
from .widening import fewest, harm

_REFITTED_COUNTS = (4, 12)  # fitting again is slow, so it is tried with only these many widened
_FINE_AS_IT_IS = 25  # dB
_RANKING_SAMPLES = 3
_MOST_HALVINGS = 3
_FAR_BEYOND = 2  # times the range of the other samples


class IntegerQuantizer:
    def __init__(self, graph: Graph, workspace: Workspace, settings: Settings, progress: Callable[[str], None]) -> None:
        self.workspace, self.settings, self.progress = workspace, settings, progress
        self.width = settings.integers or "i8"
        self.widens_to_float = self.width == "i8" and settings.widens_to == "f32"
        with_integer_kernels(graph, workspace, lambda op: self.width)
        rewrite(graph, workspace, "simplify")
        rewrite(graph, workspace, "finish")
        self.network = Network(graph, workspace.rules.ops)
        self._known = WeakKeyDictionary[Draft, Decibels]()

    def run(self, samples: Iterable[Inputs]) -> Outcome:
        self._calibrate(samples)
        draft, notes, wanted = self._best_draft(), [], self.settings.min_sqnr
        if self.judge.samples[0] is self.fitting[0]:
            notes.append("with one sample, the SQNR is that of the sample that set the ranges")
        is_far = any(np.ptp(draft.seen[group]) > _FAR_BEYOND * np.ptp(draft.expected[group]) for group in self.groups)
        if is_far and not self._keeps(draft, wanted):  # no widening makes up for that much clipping
            notes.append(
                f"the SQNR is that of samples that set the ranges. They went far beyond the others, and kept "
                f"{self._score(draft):.1f} dB while they were held out, so pass more samples"
            )
            draft = replace(draft, expected=draft.seen)
        if not self._keeps(draft, wanted) or not (outcome := self._outcome(draft)).reaches(wanted):
            outcome = self._widened(draft)
        outcome.notes += notes
        return outcome

    def _calibrate(self, samples: Iterable[Inputs]) -> None:
        """Finds the extremes, what to score and which tensors share a grid."""
        self.progress("calibrating")
        network = self.network
        self.fitting, held_out, self.extremes, self.all_extremes = calibrate(network, samples)
        self.scoring = scoring(network, self.all_extremes)
        self.judge = Judge(network, self.scoring, with_faint_copies(held_out))
        self.ops = dict.fromkeys(op for op in integer_ops(network, self.width) if op not in self.scoring.assembly)
        self.groups = groups(network, self.ops, self.all_extremes)

    def _best_draft(self) -> Draft:
        """Starts from plain min/max ranges and nearest rounding, and so never ends below those."""
        self.progress("choosing ranges")
        best = self._plain(self.extremes, self.all_extremes)
        # Both steps leave less room for what the samples did not show. Where rounding already costs little,
        # one clipped outlier outweighs all that they can gain.
        is_coarse = self.width == "i8" and not self._keeps(replace(best, layers={}), _FINE_AS_IT_IS)
        if is_coarse or not self.settings.per_channel:
            best = self._equalised(best)
        if is_coarse:
            best = self._with_cuts(best, list(ranges.cuts(self.network, best.expected, self.fitting).items()))
        self.progress("fitting weights")
        return self._better(self._fitted(best), best)

    def _plain(self, extremes: Extremes, all_extremes: Extremes) -> Draft:
        unsafe = {x for op in self.ops if self._says(op, "wide_when") for x in op.outputs}
        if self.settings.min_sqnr is not None:
            unsafe |= delicate(self.network, list(self.ops), lambda op: self._says(op, "delicate"))
        wide = (group for group in self.groups if self.width == "i16" or not unsafe.isdisjoint(group.members))
        seen, expected = (ranges.observed(self.network, self.groups, x, self.fitting) for x in (all_extremes, extremes))
        return Draft(seen, expected, {}, self._plain_layers(), frozenset(wide))

    def _plain_layers(self) -> dict[Op, Layer]:
        bits = {op: self.network.form(op).get("filter_bits", 8) for op in self.ops if self.network.is_weighted(op)}
        return {op: layers.rounded(self.network, op, bits[op], self.settings.per_channel) for op in bits}

    def _says(self, op: Op, condition: str) -> bool:
        return op in self.ops and quantized_form_says(Builder(self.workspace), op, condition)

    def _equalised(self, plain: Draft) -> Draft:
        """Changes the network's weights for good, if that helps."""
        score, originals = self._score(plain), {op: op.inputs for op in self.network.graph.ops}
        if divisors := equalise(self.network, self.extremes, lambda op: self._says(op, "homogeneous")):
            evened = self._plain(self.extremes.divided(divisors), self.all_extremes.divided(divisors))
            if self._score(evened, score) > score:
                return evened
        for op, inputs in originals.items():
            op.inputs = inputs
        return plain

    def _with_cuts(self, draft: Draft, cuts: list[tuple[Group, Span]], halvings: int = _MOST_HALVINGS) -> Draft:
        """Takes the cuts if they help. One bad cut can outweigh all others, so otherwise each half gets a chance."""
        trial = replace(draft, cut=draft.cut | dict(cuts))
        if self._better(draft, trial) is trial:
            return trial
        for half in (cuts[: len(cuts) // 2], cuts[len(cuts) // 2 :]) if halvings and len(cuts) > 1 else ():
            draft = self._with_cuts(draft, half, halvings - 1)
        return draft

    def _fitted(self, draft: Draft) -> Draft:
        bits = {op: layer.bits for op, layer in draft.layers.items()}
        fitted = layers.fitted(self.network, bits, draft.rounding, self.fitting, self.settings.per_channel)
        return replace(draft, layers=fitted, is_fitted=True)

    def _better(self, likely: Draft, other: Draft) -> Draft:
        score = self._score(likely)
        return other if self._score(other, score) > score else likely

    def _keeps(self, draft: Draft, decibels: float | None) -> bool:
        return decibels is None or self._score(draft, decibels) >= decibels

    def _score(self, draft: Draft, floor: float = -math.inf) -> float:
        return worst(self._simulated(draft, floor))

    def _simulated(self, draft: Draft, floor: float = -math.inf) -> Decibels:
        """In float, on the held-out samples. Figures are not worked out in full once one is below `floor`."""
        if draft in self._known:
            return self._known[draft]
        coded = self._plan(draft).widths
        stand_ins = {op: layer.stand_in(self.network, op) for op, layer in draft.layers.items() if op in coded}
        if worst(decibels := self.judge.simulate(Change(draft.rounding, stand_ins), floor)) >= floor:
            self._known[draft] = decibels
        return decibels

    def _widened(self, draft: Draft) -> Outcome:
        """With the fewest of the most harmful tensors that reach the least SQNR."""
        self.progress("finding the layers to widen")
        wanted = self.settings.min_sqnr or 0
        changes = {group: draft.change(group) for group in self.groups if group not in draft.wide}
        few = with_faint_copies(shuffled(self.fitting)[:_RANKING_SAMPLES])
        ranked = list(harm(self.network, changes, self.scoring, few))

        def needed(start: Draft) -> int | None:
            return fewest(lambda count: self._keeps(start.widened(ranked[:count]), wanted), len(ranked))

        # Fitted weights make up for noise that widening takes away, so they can hide its gain.
        count = needed(draft) or needed(replace(draft, layers=self._plain_layers())) or len(ranked)
        for fewer in _REFITTED_COUNTS if draft.is_fitted else ():
            if 2 * fewer > count:
                break
            refitted = self._fitted(draft.widened(ranked[:fewer]))
            if self._keeps(refitted, wanted):
                draft = replace(refitted, wide=draft.wide)
                count = needed(draft) or fewer
                break
        while True:
            outcome = self._outcome(trial := draft.widened(ranked[:count]))
            if draft.is_fitted and not outcome.reaches(wanted):
                outcome = self._outcome(trial := self._fitted(trial))
            if outcome.reaches(wanted):
                return outcome
            if count == len(ranked):
                raise self._failure(trial, outcome)
            count = min(2 * count, len(ranked))

    def _failure(self, draft: Draft, outcome: Outcome) -> Exception:
        network = self.network
        changes = {
            f"the weights of {op.origin.node}": layer.change(network, op) for op, layer in self._plain_layers().items()
        }
        changes |= {network.name(group.members[0]): draft.change(group) for group in self.groups}
        harms = harm(network, changes, self.scoring, shuffled(self.fitting)[:_RANKING_SAMPLES])
        return too_rough(outcome, self.settings, harms, "16-bit activations do not mend it; try --quantize float16")

    def _plan(self, draft: Draft) -> Plan:
        grids = {tensor: draft.grid(group) for group in self.groups for tensor in group.members}
        wide = {tensor for group in draft.wide for tensor in group.members}
        widths = {op: "i8" if wide.isdisjoint((*op.inputs, *op.outputs)) else "i16" for op in self.ops}
        coded = {op: width for op, width in widths.items() if width == "i8" or not self.widens_to_float}
        return Plan(coded, grids, draft.layers)

    def _outcome(self, draft: Draft) -> Outcome:
        """Builds the draft's integer graph, and measures it."""
        self.progress("measuring")
        plan, io_type = self._plan(draft), self.settings.io_type
        network, copied, originals = runnable(self.network, plan, self.workspace, self.fitting)
        if io_type != "f32":
            assembled = {new for new, old in originals.items() if old.producer in self.scoring.assembly}
            network = split_outputs(network, copied, assembled)
        realised = realise(network, copied, self.workspace, io_type)
        twins = {new: originals[old] for new, old in realised.twins.items() if old in originals}
        outcome = measure(realised.graph, twins, self.judge)
        unseen = self.judge.figures(self._simulated(draft))  # the real ranges know the held-out samples
        outcome.sqnr = {name: min(decibels, unseen.get(name, decibels)) for name, decibels in outcome.sqnr.items()}
        if self.width == "i8":
            outcome.widened = list(dict.fromkeys(op.origin.node for op in self.ops if plan.widths.get(op) != "i8"))
        return outcome
