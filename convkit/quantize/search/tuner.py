"""Makes and scores the candidates for one network: simulated in float, or materialized and run on integers."""

import math
from collections.abc import Callable, Collection, Container
from dataclasses import replace
from functools import cached_property
from weakref import WeakKeyDictionary

from ...fidelity import worst
from ...fidelity.inputs import with_altered_copies
from ...fidelity.softmax import final_logits
from ...ir import Op, Tensor
from ..calibrate.calibration import Calibration, Inputs, shuffled
from ..calibrate.eligibility import integer_ops
from ..calibrate.observer import MASK_MAGNITUDE, MinMaxObserver
from ..calibrate.ranges import Ranges, mask_depths, observed_ranges
from ..calibrate.scale_groups import ScaleGroup, scale_groups
from ..calibrate.scored_tensors import inner_figures, output_joining_ops
from ..materialize.plan import QuantizationPlan, decompose_widened, split_outputs
from ..materialize.tflite import materialize
from ..materialize.weight_formats import simulated
from ..materialize.weights import round_to_nearest
from ..network import Network, Perturbation
from ..outcome import Dataset, Outcome, Settings
from .candidate import Candidate, delicate_tensors
from .evaluator import Decibels, SqnrEvaluator
from .fitting import fit_weights
from .headroom import Headroom, feeds_lookup_table, range_limits
from .measurement import measure
from .sensitivity import sensitivities

_NOTABLE, _HEADROOM_COST = 2, 1.5  # dB
_CAUTION = 0.1


class Tuner:
    def __init__(
        self,
        network: Network,
        calibration: Calibration,
        settings: Settings,
        select_ops: Callable[[Network, Calibration], Collection[Op]] | None = None,
        alters_samples: bool = True,
    ) -> None:
        """`select_ops` gives the ops that are to run on integers, if not all that can."""
        self.network, self.calibration, self.settings, self.select_ops = network, calibration, settings, select_ops
        self.width, self.joining_ops = settings.integers or "i8", output_joining_ops(network, calibration.full_observer)
        held_out = with_altered_copies(calibration.held_out) if alters_samples else calibration.held_out
        self.evaluator = SqnrEvaluator(network, calibration.signals, held_out)
        chosen = set(select_ops(network, calibration) if select_ops else integer_ops(network, calibration, self.width))
        self.ops = dict.fromkeys(op for op in network.ops if op in chosen and op not in self.joining_ops)
        self.plain = self._plain()
        self._known = WeakKeyDictionary[Candidate, Decibels]()

    def _plain(self) -> Candidate:
        """The candidate with min/max ranges and float weights."""
        network, calibration = self.network, self.calibration
        found = scale_groups(network, self.ops, calibration.full_observer, self.settings.byte_inputs)
        unsafe = {x for op in self.ops if network.holds(op, network.form(op).wide_when) for x in op.outputs}
        fragile = delicate_tensors(network, list(self.ops))
        unsafe |= fragile if self.settings.min_sqnr is not None else set()
        poles = (network.operand(op, name) for op in self.ops for name in network.table[op.kind].singular_in)
        fragile = fragile.union(filter(None, poles))
        for group in found:
            group.is_delicate = not fragile.isdisjoint(group.members)
            group.ceiling = _lowest_limit(calibration.capped.intersection(group.members))
        wide = (group for group in found if self.width == "i16" or not unsafe.isdisjoint(group.members))
        spans = observed_ranges(network, found, calibration.full_observer, "i8")
        depths = mask_depths(network, spans, calibration.samples)

        def by_type(observer: MinMaxObserver) -> dict[str, Ranges]:
            known = [group for group in found if group.members[0] in observer.lows]  # a branch may be seldom taken
            own = {dtype: spans | observed_ranges(network, known, observer, dtype) for dtype in ("i8", "i16")}
            return {dtype: {x: (depths.get(x, low), high) for x, (low, high) in own[dtype].items()} for dtype in own}

        operands = {x for op in self.ops for x in network.runtime.centred(op)}
        centred = (group for group in found if not group.is_whole and not operands.isdisjoint(group.members))
        seen, expected = by_type(calibration.full_observer), by_type(calibration.observer)
        return Candidate(seen, expected, {}, {}, frozenset(wide), frozenset(centred), network.policy)

    def rounded(self, candidate: Candidate) -> Candidate:
        """Gives a candidate weights that are rounded to nearest."""
        per_channel = self.settings.per_channel
        nearest = {op: round_to_nearest(self.network, op, bits, per_channel) for op, bits in self._bits().items()}
        return replace(candidate, weights=nearest, is_fitted=False)

    def fitted(self, candidate: Candidate) -> Candidate:
        if not self.settings.fits_weights:
            return self.rounded(candidate)
        samples, per_channel = self.calibration.fitting, self.settings.per_channel
        fitted = fit_weights(self.network, self._bits(), candidate.hooks, samples, per_channel)
        return replace(candidate, weights=fitted, is_fitted=True)

    def group_sensitivities(self, candidate: Candidate) -> dict[ScaleGroup, float]:
        """The SQNR with each group alone quantized."""
        return sensitivities(self.evaluator, {x: candidate.perturbation(x) for x in candidate.groups}, self.few_samples)

    @cached_property
    def few_samples(self) -> list[Inputs]:
        """Enough samples to rank groups by."""
        return with_altered_copies(shuffled(self.calibration.fitting)[: self.evaluator.enough_samples])

    def with_headroom(self, candidate: Candidate, sensitivity: dict[ScaleGroup, float]) -> Candidate:
        """Stretches the ranges for unseen inputs, if that costs little SQNR."""
        network, observer = self.network, self.calibration.full_observer
        masks = {x for x in candidate.groups if observer.min_max(*x.members)[0] < -MASK_MAGNITUDE}
        free = [x for x in candidate.groups if x.has_free_range and not x.is_delicate and x not in masks]
        weights = Perturbation({}, self._replacements(candidate, candidate.weights))
        samples = self.calibration.held_out[: self.evaluator.enough_samples]
        [of_weights] = sensitivities(self.evaluator, {"weights": weights}, samples).values()
        room = Headroom(
            {group: 10 ** (-sensitivity[group] / 10) for group in free},
            candidate.wide,
            10 ** (-max(of_weights, 0) / 10),
            {group: range_limits(network, group, observer) for group in free},
            {group for group in free if feeds_lookup_table(network, group)},
        )
        # A few samples may have missed the sensitivity of some tensor.
        cautious = room._replace(share=_CAUTION)
        rivals = (replace(candidate, headroom=x) for x in (room, cautious))
        return next((x for x in rivals if self.keeps(x, self.score(candidate) - _HEADROOM_COST)), candidate)

    def _replacements(self, candidate: Candidate, layers: Container[Op]) -> dict[Op, Op]:
        """The float ops that simulate the candidate's weights: in these integer layers, and in all float ones."""
        integer = {op: x.replacement(self.network, op) for op, x in candidate.weights.items() if op in layers}
        return {**integer, **simulated(candidate.operands).replacements}

    def _bits(self) -> dict[Op, int]:
        return {op: self.network.form(op).filter_bits for op in self.ops if self.network.is_weighted(op)}

    def keeps(self, candidate: Candidate, decibels: float | None) -> bool:
        return decibels is None or self.score(candidate, decibels) >= decibels

    def beats(self, candidate: Candidate, score: float) -> bool:
        return self.score(candidate, score) > score

    def score(self, candidate: Candidate, floor: float = -math.inf) -> float:
        """The worst SQNR. One below `floor` is not worked out in full."""
        return worst(self._simulated(candidate, floor))

    def _simulated(self, candidate: Candidate, floor: float = -math.inf) -> Decibels:
        if candidate in self._known:
            return self._known[candidate]
        replacements = self._replacements(candidate, self._plan(candidate).widths)
        if worst(decibels := self.evaluator.simulate(Perturbation(candidate.hooks, replacements), floor)) >= floor:
            self._known[candidate] = decibels
        return decibels

    def _plan(self, candidate: Candidate) -> QuantizationPlan:
        qparams = {tensor: candidate.qparams(group) for group in candidate.groups for tensor in group.members}
        narrow = self.int8_ops(candidate)
        widths = {op: "i8" if op in narrow else "i16" for op in self.ops}
        if candidate.int8_ops is not None or (self.width == "i8" and self.settings.widens_to == "f32"):
            widths = {op: width for op, width in widths.items() if width == "i8"}
        in_int8 = {tensor: candidate.int8_qparams(group) for group in candidate.wide for tensor in group.members}
        return QuantizationPlan(widths, qparams, candidate.weights, in_int8, dict(candidate.operands))

    def int8_ops(self, candidate: Candidate) -> Collection[Op]:
        if candidate.int8_ops is not None:
            return candidate.int8_ops
        wide = {tensor for group in candidate.wide for tensor in group.members}
        return {op for op in self.ops if wide.isdisjoint((*op.inputs, *op.outputs))}

    def outcome(self, candidate: Candidate, dataset: Dataset) -> Outcome:
        """Materializes a candidate and measures its file."""
        plan, io_type = self._plan(candidate), self.settings.io_type
        network, copied, originals = decompose_widened(self.network, plan, self.calibration.samples)
        if io_type != "f32":
            assembled = {new for new, old in originals.items() if old.producer in self.joining_ops}
            network = split_outputs(network, copied, assembled)
        materialized = materialize(network, copied, io_type)
        counterparts = {new: originals[old] for new, old in materialized.counterparts.items() if old in originals}
        outcome = measure(materialized._replace(counterparts=counterparts), self.evaluator, dataset)
        self._allow_for_clipping(candidate, outcome)
        if self.width == "i8":
            widened = (op for op in self.ops if plan.widths.get(op) != "i8")
            outcome.widened = list(dict.fromkeys(op.origin.main_node for op in widened))
        return outcome

    def _allow_for_clipping(self, candidate: Candidate, outcome: Outcome) -> None:
        """Lowers the SQNR where held-out samples went beyond the other samples' ranges, as unseen inputs will."""
        sqnr, clipped = outcome.fidelity.sqnr, self._simulated(candidate)
        scored = {name: [x] for name, x in self.network.graph.named_outputs.items()} | inner_figures(self.network)
        scored |= {name: [x] for name, x in final_logits(self.network.graph, self.network.table).items()}
        unclipped = replace(candidate, expected=candidate.seen)

        def figure(decibels: Decibels, name: str) -> float:
            return min((decibels.get(x, math.inf) for x in scored[name]), default=math.inf)

        for name in filter(scored.__contains__, sqnr):
            own = figure(clipped, name)
            if own < sqnr[name] - _NOTABLE and own < figure(self._simulated(unclipped), name) - _NOTABLE:
                outcome.notes.append(
                    f"`{name}` has {sqnr[name]:.1f} dB on these samples, but some exceed the calibration ranges of the "
                    "others. The SQNR above allows for the clipping of unseen inputs; more samples would help"
                )
                sqnr[name] = own


def _lowest_limit(capped: frozenset[Tensor]) -> float:
    operands = (x for result in capped if result.producer for x in result.producer.inputs)
    return min((float(x.data.min()) for x in operands if x and x.is_constant), default=math.inf)
