"""The float16, dynamic and int4 modes, which store only the weights in fewer bits."""

import math
from collections.abc import Callable
from functools import cache, partial

from ..builder import Workspace
from ..fidelity import worst
from ..fidelity.inputs import with_altered_copies
from ..ir import Deferred, Graph, Op, Tensor
from .calibrate.calibration import Inputs, calibrate, keep_samples, shuffled
from .calibrate.eligibility import unreached
from .calibrate.standardization import standardize_inputs
from .materialize.plan import QuantizationPlan
from .materialize.tflite import materialize
from .materialize.weight_formats import Operands, WeightFormat, WeightQuantizer, with_inputs
from .network import Network, Perturbation
from .outcome import Dataset, Outcome, Settings, low_sqnr_error, old_runtime_notes, remedies, unreached_note
from .search.evaluator import SqnrEvaluator
from .search.fitting import fit_weights
from .search.measurement import measure
from .search.sensitivity import fewest, sensitivities

_SCORED_SAMPLES = 8
# By mode, the format that each op starts with, and the one that it gets when it is widened.
_FORMATS = {
    "float16": (WeightFormat.FLOAT16, WeightFormat.FLOAT),
    "dynamic": (WeightFormat.DYNAMIC_INT8, WeightFormat.INT8),
    "int4": (WeightFormat.DYNAMIC_INT4, WeightFormat.INT8),
}


def quantize_weights(
    graph: Graph, workspace: Workspace, settings: Settings, dataset: Dataset, progress: Callable[[str], None]
) -> Outcome:
    samples = shuffled(keep_samples(dataset.read()))
    standardize_inputs(Network(graph, workspace), samples if dataset.are_real else [], for_integers=False)
    network, (narrow, wide) = Network(graph, workspace), _FORMATS[settings.mode or ""]
    quantizer = WeightQuantizer(network, requantizes=settings.mode == "int4")
    plan = {op: quantizer.operands(op, narrow) for op in network.ops if quantizer.takes(op, narrow)}
    notes = list(old_runtime_notes(quantizer.lacks, "those weights have 8 bits, or fewer scales"))
    if not samples:
        return Outcome(materialize(network, QuantizationPlan(operands=plan)).graph, notes=notes)
    is_fitted = settings.mode == "int4" and dataset.are_real and len(samples) > 1
    if not is_fitted and not network.outermost:  # or else any sample may be the one that takes a branch
        samples = samples[:_SCORED_SAMPLES]
    calibration = calibrate(network, samples, dataset.signal)
    scored = calibration.held_out if is_fitted else samples
    evaluator = SqnrEvaluator(network, calibration.signals, with_altered_copies(scored) if dataset.are_real else scored)
    if is_fitted:
        progress("fitting weights")
        plan = _fitted(evaluator, quantizer, plan, calibration.fitting)
    if settings.mode != "float16":
        for part, parent in unreached(network, calibration).items():
            if unmeasured := [op for op in part.all_ops() if op in plan]:
                plan |= {op: quantizer.operands(op, wide) for op in unmeasured}
                notes.append(unreached_note(parent))
    progress("measuring")
    outcome = measure(materialize(network, QuantizationPlan(operands=plan)), evaluator, dataset)
    if not outcome.reaches(settings.min_sqnr):
        progress("finding the layers to widen")
        outcome = _widened(evaluator, plan, cache(partial(quantizer.operands, format=wide)), outcome, settings, dataset)
    outcome.notes += notes
    return outcome


def _score(evaluator: SqnrEvaluator, plan: dict[Op, Operands], floor: float = -math.inf) -> float:
    return worst(evaluator.simulate(_perturbation(plan), floor))


def _fitted(
    evaluator: SqnrEvaluator, quantizer: WeightQuantizer, plan: dict[Op, Operands], samples: list[Inputs]
) -> dict[Op, Operands]:
    """Fits 4-bit weights to the samples, and keeps them if the held-out samples gain by that."""
    network, format = evaluator.network, WeightFormat.DYNAMIC_INT4
    layers = [op for op in plan if network.is_weighted(op) and not any(x and x.is_tied for x in op.inputs)]
    weights = fit_weights(network, {op: quantizer.bits(op, format) for op in layers}, {}, samples)
    fitted = plan | {op: quantizer.operands(op, format, weights[op]) for op in layers}
    best = _score(evaluator, fitted)
    return fitted if best > _score(evaluator, plan, best) else plan


def _widened(
    evaluator: SqnrEvaluator,
    plan: dict[Op, Operands],
    widen: Callable[[Op], Operands],
    outcome: Outcome,
    settings: Settings,
    dataset: Dataset,
) -> Outcome:
    """Widens the fewest of the most sensitive layers that take `outcome` to the least SQNR."""
    network, wanted, count = evaluator.network, settings.min_sqnr or 0, 0
    samples = evaluator.samples[: _SCORED_SAMPLES if network.outermost else evaluator.enough_samples]
    sensitivity = sensitivities(
        evaluator, {op: _perturbation({op: operands}) for op, operands in plan.items()}, samples
    )
    ranked = list(sensitivity)

    def widened(count: int) -> dict[Op, Operands]:
        return plan | {op: widen(op) for op in ranked[:count]}

    def is_enough(aim: float, count: int) -> bool:
        return _score(evaluator, widened(count), aim) >= aim

    while not outcome.reaches(wanted):
        if count == len(ranked):
            blamed = {op.origin.main_node: decibels for op, decibels in sensitivity.items()}
            raise low_sqnr_error(outcome, wanted, blamed, remedies(settings, network.workspace.rules.target, dataset))
        # The simulation has fewer samples than the file is measured on, so it has only to gain what is missing.
        enough = fewest(partial(is_enough, _score(evaluator, widened(count)) + outcome.shortfall(wanted)), len(ranked))
        count = min(max(enough or len(ranked), count * 5 // 4 + 1), len(ranked))
        outcome = measure(materialize(network, QuantizationPlan(operands=widened(count))), evaluator, dataset)
    outcome.widened = list(dict.fromkeys(op.origin.main_node for op in ranked[:count]))
    return outcome


def _perturbation(plan: dict[Op, Operands]) -> Perturbation:
    return Perturbation({}, {op: with_inputs(op, _with_float_table(*operands)) for op, operands in plan.items()})


def _with_float_table(table: Tensor | None, *others: Tensor | None) -> Operands:
    """No kernel picks float rows from a quantized table, so the simulation dequantizes all of it."""
    if table and table.quantization:
        return [Tensor("f32", table.shape, Deferred(lambda: table.dequantize(table.data), 1)), *others]
    return [table, *others]
