"""The float16, dynamic and int4 modes, which store only the weights in fewer bits."""

import math
from collections.abc import Callable
from functools import cache, partial

from ..builder import Workspace
from ..fidelity import worst
from ..fidelity.inputs import with_altered_copies
from ..ir import Graph, Op
from .calibrate.calibration import Inputs, calibrate, keep_samples, shuffled
from .calibrate.eligibility import unreached
from .calibrate.standardization import standardize_inputs
from .materialize.materializer import Materialized
from .materialize.plan import QuantizationPlan
from .materialize.tflite import materialize
from .materialize.weight_formats import Operands, WeightFormat, WeightQuantizer, simulated
from .network import Network
from .outcome import Dataset, Outcome, Settings, low_sqnr_error, old_runtime_notes, remedies, unreached_note
from .search.evaluator import SqnrEvaluator
from .search.fitting import fit_weights
from .search.measurement import measure
from .search.sensitivity import fewest, sensitivities
from .source_blocks import has_source_blocks, keep_source_blocks

_SCORED_SAMPLES = 8
_WORTH_WIDENING_ALL = 1  # dB; for less, the next format starts from the layers as they were
_WIDENED_SHARES = 1 / 16, 1 / 4  # of the layers that came in blocks; each try takes a whole measurement
# By mode, the format that each op starts with, and those that it gets when it is widened.
_FORMATS = {
    "float16": (WeightFormat.FLOAT16, WeightFormat.FLOAT),
    "dynamic": (WeightFormat.DYNAMIC_INT8, WeightFormat.INT8, WeightFormat.FLOAT16),
    "int4": (WeightFormat.DYNAMIC_INT4, WeightFormat.DYNAMIC_INT8, WeightFormat.INT8, WeightFormat.FLOAT16),
}


def quantize_weights(
    graph: Graph, workspace: Workspace, settings: Settings, dataset: Dataset, progress: Callable[[str], None]
) -> Outcome:
    samples = shuffled(keep_samples(dataset.read()))
    standardize_inputs(Network(graph, workspace), samples if dataset.are_real else [], for_integers=False)
    network, (narrow, *wider) = Network(graph, workspace), _FORMATS[settings.mode or ""]
    quantizer = WeightQuantizer(network, requantizes=settings.mode == "int4")
    kept = {op for op in network.ops if settings.keeps_blocks and has_source_blocks(op, graph, workspace)}
    chosen = [op for op in network.ops if settings.quantizes(op) and op not in kept]
    plan = {op: quantizer.operands(op, narrow) for op in chosen if quantizer.takes(op, narrow)}
    notes = list(old_runtime_notes(quantizer.lacks, "those weights have 8 bits, or fewer scales"))
    exact: list[str] = []  # the nodes of those that are widened

    def materialized(plan: dict[Op, Operands]) -> Materialized:
        result = materialize(network, QuantizationPlan(operands=plan))
        if kept:
            keep_source_blocks(result.graph, workspace, exact)
        return result

    def measured(plan: dict[Op, Operands]) -> Outcome:
        return measure(materialized(plan), evaluator, dataset)

    if not samples:
        return Outcome(materialized(plan).graph, notes=notes)
    is_fitted = settings.fits_weights and settings.mode != "float16" and dataset.are_real and len(samples) > 1
    if not is_fitted and not network.outermost:  # or else any sample may be the one that takes a branch
        samples = samples[:_SCORED_SAMPLES]
    calibration = calibrate(network, samples, dataset.signal)
    scored = calibration.held_out if is_fitted else samples
    evaluator = SqnrEvaluator(network, calibration.signals, with_altered_copies(scored) if dataset.are_real else scored)
    if is_fitted and plan:
        progress("fitting weights")
        plan = _fitted(evaluator, quantizer, plan, narrow, calibration.fitting)
    if settings.mode != "float16":
        for part, parent in unreached(network, calibration).items():
            if unmeasured := [op for op in part.all_ops() if op in plan]:
                plan |= {op: quantizer.operands(op, WeightFormat.INT8) for op in unmeasured}
                notes.append(unreached_note(parent))
    progress("measuring")
    outcome = measured(plan)
    wanted = settings.min_sqnr or 0
    widened: dict[Op, float] = {}  # with the SQNR that each alone keeps
    sensitivity: dict[Op, float] = {}  # under the present plan
    for format in wider:
        if plan and not outcome.reaches(settings.min_sqnr):
            progress("finding the layers to widen")
            sensitivity = sensitivity or _sensitivities(evaluator, plan)
            widen = cache(partial(quantizer.operands, format=format))
            after, more = _widened(evaluator, plan, sensitivity, widen, outcome, wanted, measured)
            if after.reaches(wanted) or after.shortfall(wanted) < outcome.shortfall(wanted) - _WORTH_WIDENING_ALL:
                outcome, plan, widened = after, plan | {op: widen(op) for op in more}, widened | more
                sensitivity = {}
    # Their noise comes from rounding their inputs, so those with the worst results of their own go first.
    nodes = {op.origin.node for op in kept if network.is_weighted(op)}
    noisiest = sorted(filter(nodes.__contains__, outcome.layers), key=outcome.layers.__getitem__)
    for count in sorted({math.ceil(share * len(noisiest)) for share in _WIDENED_SHARES} - {0, len(noisiest)}):
        if not outcome.reaches(settings.min_sqnr):
            progress("finding the layers to widen")
            exact[:] = noisiest[:count]
            outcome = measured(plan)
    if not outcome.reaches(settings.min_sqnr):
        noisy = sensitivity | widened
        blamed = {op.origin.main_node: noisy[op] for op in sorted(noisy, key=noisy.__getitem__)}
        raise low_sqnr_error(outcome, wanted, blamed, remedies(settings, workspace.rules.target, dataset))
    outcome.widened = list(dict.fromkeys([*(op.origin.main_node for op in widened), *exact]))
    outcome.notes += notes
    return outcome


def _score(evaluator: SqnrEvaluator, plan: dict[Op, Operands], floor: float = -math.inf) -> float:
    return worst(evaluator.simulate(simulated(plan), floor))


def _fitted(
    evaluator: SqnrEvaluator,
    quantizer: WeightQuantizer,
    plan: dict[Op, Operands],
    format: WeightFormat,
    samples: list[Inputs],
) -> dict[Op, Operands]:
    """Fits the weights to the samples, and keeps them if the held-out samples gain by that."""
    network = evaluator.network
    layers = [op for op in plan if network.is_weighted(op) and not any(x and x.is_tied for x in op.inputs)]
    in_blocks = {op for op in layers if quantizer.has_blocks(op, format)}
    weights = fit_weights(network, {op: quantizer.bits(op, format) for op in layers}, {}, samples, in_blocks=in_blocks)
    fitted = plan | {op: quantizer.operands(op, format, weights[op]) for op in layers}
    best = _score(evaluator, fitted)
    return fitted if best > _score(evaluator, plan, best) else plan


def _sensitivities(evaluator: SqnrEvaluator, plan: dict[Op, Operands]) -> dict[Op, float]:
    samples = evaluator.samples[: _SCORED_SAMPLES if evaluator.network.outermost else evaluator.enough_samples]
    return sensitivities(evaluator, {op: simulated({op: operands}) for op, operands in plan.items()}, samples)


def _widened(
    evaluator: SqnrEvaluator,
    plan: dict[Op, Operands],
    sensitivity: dict[Op, float],
    widen: Callable[[Op], Operands],
    outcome: Outcome,
    wanted: float,
    measured: Callable[[dict[Op, Operands]], Outcome],
) -> tuple[Outcome, dict[Op, float]]:
    """Widens the fewest of the most sensitive layers that take `outcome` to the least SQNR, or else all of them.

    Returns the new outcome, and the sensitivity of each widened layer.
    """
    ranked, count = list(sensitivity), 0

    def widened(count: int) -> dict[Op, Operands]:
        return plan | {op: widen(op) for op in ranked[:count]}

    def is_enough(aim: float, count: int) -> bool:
        return _score(evaluator, widened(count), aim) >= aim

    while not outcome.reaches(wanted) and count < len(ranked):
        # The simulation has fewer samples than the file is measured on, so it has only to gain what is missing.
        enough = fewest(partial(is_enough, _score(evaluator, widened(count)) + outcome.shortfall(wanted)), len(ranked))
        count = min(max(enough or len(ranked), count * 5 // 4 + 1), len(ranked))
        outcome = measured(widened(count))
    return outcome, {op: sensitivity[op] for op in ranked[:count]}
