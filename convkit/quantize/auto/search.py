"""Finds the lowest price of noise at which the cheapest assignment keeps the least SQNR."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cache, partial

from ...builder import Workspace
from ...fidelity import worst
from ...ir import Graph, Op, Tensor
from ..calibrate.calibration import Calibration, calibrate, keep_samples, shuffled
from ..calibrate.eligibility import integer_ops, unreached
from ..calibrate.standardization import standardize_inputs
from ..integer import best_ranges, calibrated
from ..kernels import is_too_large
from ..materialize.plan import QuantizationPlan
from ..materialize.tflite import materialize
from ..materialize.weight_formats import Operands, WeightFormat, WeightQuantizer, simulated
from ..materialize.weights import QuantizedWeights, round_to_nearest
from ..network import Network, Perturbation
from ..outcome import Dataset, Outcome, Settings, low_sqnr_error, old_runtime_notes
from ..search.candidate import Candidate, delicate_tensors
from ..search.fitting import fit_weights
from ..search.sensitivity import Part, sensitivities
from ..search.tuner import Tuner
from .assignment import Assigner, Assignment, Noise
from .costs import CostModel

_LEAST_WORTH = 0.02  # of the float time; no noise is added up to the floor for less than this
_PRICE_STEP, _STEPS = 2 ** (1 / 3), 72  # the last step is all float
_NOTABLE_SLACK, _NOTABLE_GAIN = 1, 0.03  # in dB, and as a share of the time
_FITTING_GAIN = 4  # dB that fitted weights are hoped to win back
_TRIAL_WORK, _FITTING_WORK = 2e11, 8e10  # bounds for large models, in the cost of float runs
_FEWEST_RUNS = 3
_NAMES = {
    WeightFormat.DYNAMIC_INT8: "with int8 weights",
    WeightFormat.DYNAMIC_INT4: "with 4-bit weights",
    None: "in float",
}


def quantize_automatically(
    graph: Graph, workspace: Workspace, settings: Settings, dataset: Dataset, progress: Callable[[str], None]
) -> Outcome:
    costs, samples = workspace.rules.target.costs, keep_samples(dataset.read())
    assert costs is not None
    model = CostModel(costs, workspace, graph, samples[0] if samples else ())
    progress("calibrating")
    if dataset.are_real:
        network, calibration = calibrated(Network(graph, workspace), settings, dataset)
    else:
        standardize_inputs(Network(graph, workspace), [], for_integers=False)
        network = Network(graph, workspace)
        if not samples:
            return _unmeasured(network, model)
        calibration = calibrate(network, samples, dataset.signal)

    progress("choosing ranges")
    # Made-up samples give no ranges.
    select = partial(_worth_int8, model) if dataset.are_real else lambda *_: ()
    tuner = Tuner(network, calibration, settings, select, alters_samples=dataset.are_real)
    most_samples = _affordable(_FITTING_WORK, model.of_graph(graph))
    tuner, candidate = best_ranges(tuner, False, most_samples) if tuner.ops else (tuner, tuner.plain)
    return _Search(tuner, candidate, model, progress).run(dataset)


def _worth_int8(model: CostModel, network: Network, calibration: Calibration) -> Collection[Op]:
    """The ops that would run on int8 if noise cost nothing. None if they gain little, as ranges take time."""
    eligible = integer_ops(network, calibration, "i8")
    delicate = _beyond_samples(network).union(delicate_tensors(network, eligible))
    fast = {
        op
        for op in eligible
        if model.has_kernel(op, "i8") and not is_too_large(network.workspace, op, "i8")
        if delicate.isdisjoint((*op.inputs, *op.outputs))
    }
    assigner, without = Assigner(network, model, fast), Assigner(network, model, ())
    best = assigner.assign(0, Noise())
    gain = 1 - assigner.time(best) / without.time(without.assign(0, Noise()))
    return best.int8 if gain > _NOTABLE_GAIN else ()


def _beyond_samples(network: Network) -> set[Tensor]:
    """The tensors whose range no samples can show: it depends on a table's rows, a branch or a count of turns."""
    lookups = (op for op in network.ops if network.form(op).rows_by and op.first_input.is_constant)
    starts = [x for op in network.ops for part in op.subgraphs for x in part.outputs]
    starts += [op.outputs[0] for op in lookups if op.outputs[0].dtype == "f32"]
    return network.computed_from(starts).union(starts)


def _unmeasured(network: Network, model: CostModel) -> Outcome:
    """With no sample at all, the fastest forms that have 8 bits."""
    quantizer, formats = (
        WeightQuantizer(network, requantizes=True),
        dict(Assigner(network, model, ()).assign(0, Noise()).formats),
    )
    plan = QuantizationPlan(operands={op: quantizer.operands(op, formats[op]) for op in network.ops if op in formats})
    return Outcome(materialize(network, plan).graph)


class _Search:
    def __init__(self, tuner: Tuner, ranges: Candidate, model: CostModel, progress: Callable[[str], None]) -> None:
        self.tuner, self.network, self.ranges, self.model, self.progress = tuner, tuner.network, ranges, model, progress
        self.wanted = tuner.settings.min_sqnr or 0
        narrow = tuner.int8_ops(ranges)
        self.assigner, self.quantizer = (
            Assigner(self.network, model, narrow),
            WeightQuantizer(self.network, requantizes=True),
        )
        self.fitted: Mapping[tuple[Op, int], QuantizedWeights] = {}  # by layer and bits
        self._nearest = cache(lambda op, bits: round_to_nearest(self.network, op, bits))
        self._assignment = cache(self._assigned)
        self._candidates: dict[Assignment, Candidate] = {}
        progress("measuring each layer's noise")
        self.noise = self._noise()

    def run(self, dataset: Dataset) -> Outcome:
        if self.tuner.settings.fits_weights and dataset.are_real and len(self.tuner.calibration.fitting) > 1:
            self.progress("fitting weights")
            self._fit(self._assignment(self._lowest_step(self.wanted - _FITTING_GAIN, 0, _STEPS)))
        step, outcome = self._passing(dataset)
        # The file's figure may be higher than the simulation's, which leaves room for a faster try.
        if step and (slack := worst(outcome.fidelity.binding) - self.wanted) > _NOTABLE_SLACK:
            lower = self._lowest_step(self._score(step) - slack + _NOTABLE_SLACK / 2, 0, step)
            time, faster_time = (self.assigner.time(self._assignment(x)) for x in (step, lower))
            if faster_time < (1 - _NOTABLE_GAIN) * time and self._reaches(faster := self._measured(lower, dataset)):
                step, outcome = lower, faster
        return self._described(outcome, self._assignment(step))

    def _passing(self, dataset: Dataset) -> tuple[int, Outcome]:
        """The first step of the price whose file is found to keep the least SQNR."""
        step = self._lowest_step(self.wanted, 0, _STEPS)
        while not self._reaches(outcome := self._measured(step, dataset)):
            if step == _STEPS:
                raise low_sqnr_error(outcome, self.wanted, {}, ["leave out --quantize"])
            # The simulation has fewer samples than the file is measured on, so it has only to gain what is missing.
            aim = self._score(step) + outcome.shortfall(self.wanted)
            dearer = (x for x in range(step, _STEPS) if self._assignment(x) != self._assignment(step))
            step = self._lowest_step(aim, next(dearer, _STEPS), _STEPS)
        return step, outcome

    def _measured(self, step: int, dataset: Dataset) -> Outcome:
        self.progress("measuring")
        candidate = self._candidate(self._assignment(step))
        candidate = self.tuner.with_headroom(candidate, self.sensitivity) if candidate.int8_ops else candidate
        return self.tuner.outcome(candidate, dataset)

    def _reaches(self, outcome: Outcome) -> bool:
        return outcome.reaches(self.tuner.settings.min_sqnr)

    def _score(self, step: int) -> float:
        return self.tuner.score(self._candidate(self._assignment(step)))

    def _noise(self) -> Noise:
        tuner, quantizer = self.tuner, self.quantizer
        layers = {
            op: simulated({op: quantizer.operands(op, WeightFormat.DYNAMIC_INT8)})
            for op in self.assigner.ops_with_formats
        }
        groups = {
            group: self.ranges.perturbation(group) for group in self.ranges.groups if group not in self.ranges.wide
        }
        self.sensitivity = self._sensitivities(groups)
        of_layers = self._sensitivities(layers)
        # No sample shows the noise in a branch that none takes.
        unseen = {op for part in unreached(self.network, tuner.calibration) for op in part.all_ops()}
        weights = {op: 1 if op in unseen else _power(decibels) for op, decibels in of_layers.items()}
        return Noise(weights, {group: _power(decibels) for group, decibels in self.sensitivity.items()})

    def _sensitivities(self, perturbations: Mapping[Part, Perturbation]) -> dict[Part, float]:
        """A larger model gets fewer samples, and then fewer trials."""
        runs = _affordable(_TRIAL_WORK, self.assigner.float_time)
        samples = self.tuner.few_samples[: max(runs // max(len(perturbations), 1), 1)] if perturbations else []
        return sensitivities(self.tuner.evaluator, perturbations, samples, runs)

    def _assigned(self, step: int) -> Assignment:
        if step == _STEPS:
            return Assignment(frozenset(), frozenset())
        least_price = _LEAST_WORTH * self.assigner.float_time / _power(self.wanted)
        return self.assigner.assign(least_price * _PRICE_STEP**step, self.noise)

    def _lowest_step(self, aim: float, start: int, stop: int) -> int:
        """Of the price, whose assignment keeps `aim` in simulation. That of `stop` is taken to."""
        self.progress("choosing the precision of each layer")

        @cache
        def is_enough(assignment: Assignment) -> bool:
            return self.tuner.keeps(self._candidate(assignment), aim)

        low, high = start - 1, start
        while high < stop and not is_enough(self._assignment(high)):
            low, high = high, min(high + 4 * (high - low) + 8, stop)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if is_enough(self._assignment(middle)) else (middle, high)
        return high

    def _candidate(self, assignment: Assignment) -> Candidate:
        if assignment not in self._candidates:
            network, int8, formats = self.network, assignment.int8, dict(assignment.formats)
            weights = {op: self._weights(op, 8) for op in network.ops if op in int8 and network.is_weighted(op)}
            operands = {op: self._operands(op, formats[op]) for op in network.ops if op in formats}
            self._candidates[assignment] = self.ranges.mixed(int8, weights, operands, network)
        return self._candidates[assignment]

    def _weights(self, layer: Op, bits: int) -> QuantizedWeights:
        return self.fitted.get((layer, bits)) or self._nearest(layer, bits)

    def _operands(self, op: Op, format: WeightFormat) -> Operands:
        has_integers = self.network.is_weighted(op) and format is not WeightFormat.FLOAT16
        return self.quantizer.operands(
            op, format, self._weights(op, self.quantizer.bits(op, format)) if has_integers else None
        )

    def _fit(self, assignment: Assignment) -> None:
        """Fits the integer weights of an assignment, and keeps them if the held-out samples gain by that."""
        network, nearest, formats = self.network, self._candidate(assignment), dict(assignment.formats)
        bits = {
            op: self.quantizer.bits(op, formats.get(op, WeightFormat.INT8))
            for op in network.ops
            if op in assignment.int8 or formats.get(op, WeightFormat.FLOAT16) is not WeightFormat.FLOAT16
            if network.is_weighted(op) and not any(x and x.is_tied for x in op.inputs)
        }
        samples = shuffled(self.tuner.calibration.fitting)[: _affordable(_FITTING_WORK, self.assigner.float_time)]
        fitted = fit_weights(network, bits, nearest.hooks, samples) if bits else {}
        before, self._candidates = self._candidates, {}
        self.fitted = {(op, bits[op]): weights for op, weights in fitted.items()}
        if not self.tuner.beats(self._candidate(assignment), self.tuner.score(nearest)):
            self.fitted, self._candidates = {}, before

    def _described(self, outcome: Outcome, assignment: Assignment) -> Outcome:
        formats = {op: format for op, format in assignment.formats if format in _NAMES}
        layers = (op for op in self.network.ops if self.network.is_weighted(op))
        counts = Counter("on int8" if op in assignment.int8 else _NAMES[formats.get(op)] for op in layers)
        speedup = self.model.of_graph(self.network.graph) / max(self.model.of_graph(outcome.graph), 1)
        mix = ", ".join(f"{count} {words}" for words, count in counts.most_common()) or "none"
        notes = [f"layers: {mix}. By the target's cost model that is {speedup:.1f} times as fast as float"]
        if not assignment.int8 and not formats:
            fastest = self._assignment(0)
            notes.append(
                f"no layer is quantized, since no faster mix was found that keeps {self.wanted:g} dB; "
                "a lower --min-sqnr allows more"
                if fastest.int8 or any(format in _NAMES for _, format in fastest.formats)
                else f"no layer is quantized, since none gains enough time for its noise at --min-sqnr {self.wanted:g}"
            )
        if formats:
            notes += old_runtime_notes(self.quantizer.lacks, "those weights have 8 bits, or fewer scales")
        parents = unreached(self.network, self.tuner.calibration).values()
        notes += [f"no sample ran a part of {op.origin.node}, so the SQNR leaves it out" for op in parents]
        return replace(outcome, widened=[], notes=notes + outcome.notes)


def _affordable(work: float, float_time: float) -> int:
    """How many runs of the float network that much work allows."""
    return max(int(work / max(float_time, 1)), _FEWEST_RUNS)


def _power(decibels: float) -> float:
    """Of the noise, as a share of the signal."""
    return 1.0 if math.isnan(decibels) else float(10 ** (-max(decibels, -60) / 10))
