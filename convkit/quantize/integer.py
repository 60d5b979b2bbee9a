"""The int8 and int16x8 modes: tries each technique, keeps what helps on held-out samples, and widens as needed."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..builder import Workspace
from ..errors import ValidationError
from ..ir import Graph, Range, Tensor
from ..language.specs.stages import FINISH, SIMPLIFY
from ..passes.legalize import replace_too_new_ops
from ..passes.rewrite import rewrite
from .calibrate.alignment import align
from .calibrate.calibration import Calibration, calibrate, shuffled
from .calibrate.eligibility import integer_ops, only_for_decisions, unreached
from .calibrate.equalization import can_restore, equalize
from .calibrate.open_sizes import float_for_sizes
from .calibrate.ranges import choose_clip_ranges, halved_ranges
from .calibrate.scale_groups import ScaleGroup
from .calibrate.standardization import float_sources, standardize_inputs, standardize_outputs, uneven_ports
from .kernels import with_integer_kernels
from .materialize.weight_formats import WeightFormat, WeightQuantizer, decompose_table_lookups
from .network import Network, Perturbation
from .outcome import Dataset, Outcome, Settings, low_sqnr_error, remedies, unreached_note
from .search.candidate import Candidate
from .search.sensitivity import fewest, rank_for_widening, sensitivities
from .search.tuner import Tuner

_FINE_AS_IT_IS = 25  # dB
_MOST_HALVINGS = 2
_FAR_BEYOND = 2  # times the range of the other samples
_GROWTH = 4  # of the count of widened tensors; each step may fit the weights again


def quantize_to_integers(
    graph: Graph, workspace: Workspace, settings: Settings, dataset: Dataset, progress: Callable[[str], None]
) -> Outcome:
    notes = _legalize(graph, workspace, settings)
    progress("calibrating")
    network, calibration = calibrated(Network(graph, workspace), settings, dataset)
    if uneven := [f"`{name}`" for name in dict.fromkeys(uneven_ports(network, calibration.floats))]:
        names = ", ".join(uneven)
        notes.append(f"one quantization scale would not fit the offsets or units in {names}, so float ops handle those")
    if settings.io_type == "f32":
        calibration = calibration._replace(floats=calibration.floats | only_for_decisions(network))
    notes += _quantize_float_layers(network, calibration, settings)
    tuner, candidate = _best_candidate(Tuner(Network(graph, workspace), calibration, settings), progress)
    progress("leaving room for unseen inputs")
    sensitivity = tuner.group_sensitivities(candidate)
    candidate = tuner.with_headroom(candidate, sensitivity)

    wanted, seen, expected = settings.min_sqnr, candidate.seen[tuner.width], candidate.expected[tuner.width]
    is_far = any(np.ptp(span) > _FAR_BEYOND * np.ptp(expected[group]) for group, span in seen.items())
    if is_far and not tuner.keeps(candidate, wanted):  # no widening makes up for that much clipping
        notes.append(
            f"the SQNR is measured on the calibration samples. Some lie far outside the others' ranges, and reached "
            f"{tuner.score(candidate):.1f} dB while they were held out, so pass more samples"
        )
        candidate = replace(candidate, expected=candidate.seen)
    progress("measuring")
    if not (outcome := tuner.outcome(candidate, dataset)).reaches(wanted):
        progress("finding the layers to widen")
        shortfall = next(outcome.fidelity.shortfalls(wanted))
        outcome = _widened(tuner, candidate, sensitivity, outcome, dataset)
        outcome.before_widening = shortfall
    outcome.notes += notes
    return outcome


def _legalize(graph: Graph, workspace: Workspace, settings: Settings) -> list[str]:
    """Decomposes the ops that lack an integer kernel, unless they stay in float anyway. Returns the notes."""
    floats = float_for_sizes(graph, workspace)
    can_be_pinned = any(x.has_open_size for x in graph.inputs)
    nodes = [op.origin.node for op in graph.all_ops() if op in floats and can_be_pinned][:1]
    with_integer_kernels(graph, workspace, lambda op: None if op in floats else settings.integers)
    for part in list(graph.walk()):
        rewrite(part, workspace, SIMPLIFY)
        rewrite(part, workspace, FINISH)
        replace_too_new_ops(part, workspace)
    return [f"from {x} on, ops whose range depends on a dynamic size stay in float; --shape avoids that" for x in nodes]


def _quantize_float_layers(network: Network, calibration: Calibration, settings: Settings) -> list[str]:
    """Gives 8-bit weights to the layers that will not run on integers, in place. Returns the notes."""
    quantizer, unreached_parts = WeightQuantizer(network), unreached(network, calibration)
    others = set(integer_ops(network, calibration, settings.integers or "i8"))
    others.update(op for part in unreached_parts for op in part.all_ops())
    for op in network.ops:
        is_layer = network.is_weighted(op) and network.form(op).bias
        is_free = op not in others and calibration.floats.isdisjoint((*op.inputs, *op.outputs))
        if is_layer and is_free and quantizer.takes(op, WeightFormat.INT8):
            op.inputs = quantizer.operands(op, WeightFormat.INT8)
    notes = dict[str, None]()
    for part, parent in unreached_parts.items():
        for op in part.ops:
            if quantizer.takes(op, WeightFormat.INT8):
                op.inputs = quantizer.operands(op, WeightFormat.INT8)
                notes[unreached_note(parent)] = None
        decompose_table_lookups(part, network.workspace)
    return list(notes)


def calibrated(network: Network, settings: Settings, dataset: Dataset) -> tuple[Network, Calibration]:
    """Calibrates the network. With float inputs and outputs, it first standardizes those that need it."""
    graph, count, calibration = network.graph, len(network.ops), calibrate(network, dataset.read(), dataset.signal)
    if settings.io_type != "f32":
        return network, calibration
    samples = shuffled(calibration.samples)
    bits = 15 if settings.integers == "i16" else 8
    outputs = (y for x in graph.outputs for y in ([x] if x in network.signal else float_sources(network, x)))
    uneven = [x for x in dict.fromkeys(outputs) if x in calibration.signals and calibration.signals[x].is_uneven(bits)]
    floats = standardize_outputs(network, uneven, samples)
    floats |= standardize_inputs(Network(graph, network.workspace), samples, for_integers=True)
    if len(graph.all_ops()) != count:
        network = Network(graph, network.workspace)
        calibration = calibrate(network, dataset.read(), dataset.signal)
    return network, calibration._replace(floats=frozenset(floats))


def _best_candidate(original: Tuner, progress: Callable[[str], None]) -> tuple[Tuner, Candidate]:
    """Chooses ranges and weights. The result is never worse than min/max ranges with nearest rounding."""
    progress("choosing ranges")
    is_aligned = original.network.policy.power_of_two and original.width == "i8"
    tuner, candidate = (
        _best_powers_of_two(original) if is_aligned else best_ranges(original, can_restore(original.network))
    )
    progress("fitting weights")
    best = tuner, tuner.fitted(candidate)
    for rival, its_ranges in dict.fromkeys([(tuner, candidate), (original, original.plain)]):
        if rival.beats(nearest := rival.rounded(its_ranges), best[0].score(best[1])):
            best = rival, nearest
    return best


def _best_powers_of_two(original: Tuner) -> tuple[Tuner, Candidate]:
    """Chooses the ranges as if any scale would do, and then rescales the tensors until those are powers of two.

    A tensor that cannot be rescaled gets the power above or below its range, whichever gives the smaller error.
    """
    workspace, settings, select_ops = original.network.workspace, original.settings, original.select_ops
    relaxed = Network(original.network.graph, replace(workspace, rules=workspace.rules.with_any_scales()))
    may_add_ops = can_restore(relaxed)
    free, ranges = best_ranges(Tuner(relaxed, original.calibration, settings, select_ops), may_add_ops, to_align=True)
    narrow = [group for group in ranges.groups if group.has_free_range and group not in ranges.wide]
    scales = {x: ranges.qparams(group).scale for group in narrow for x in group.members}
    if aligned := align(free.network, free.calibration, scales, workspace):
        tuner = Tuner(aligned.network, aligned.calibration, settings, select_ops)
        clips = {x: span for group, span in ranges.clip_ranges.items() for x in group.members}
        origins = {group: aligned.origins[group.members[0]] for group in tuner.plain.groups}
        moved = {group: (clips[x][0] / by, clips[x][1] / by) for group, (x, by) in origins.items() if x in clips}
        candidate = replace(tuner.plain, clip_ranges=moved)
    else:
        tuner, candidate = best_ranges(original, may_add_ops)
    if not tuner.keeps(candidate, _FINE_AS_IT_IS):
        grids = {group: candidate.qparams(group) for group in candidate.groups if group not in candidate.wide}
        halved = halved_ranges(tuner.network, grids, _scored(tuner), tuner.calibration.fitting)
        candidate = _with_clip_ranges(tuner, candidate, list(halved.items()), _MOST_HALVINGS) if halved else candidate
    return tuner, candidate


def _scored(tuner: Tuner) -> set[Tensor]:
    return {*tuner.evaluator.signals, *(x for op in tuner.joining_ops for x in tuner.network.activations(op))}


def best_ranges(
    tuner: Tuner, may_add_ops: bool = True, most_samples: int | None = None, to_align: bool = False
) -> tuple[Tuner, Candidate]:
    """Tries equalization and range clipping. With `to_align`, the scales will be brought to powers of two."""
    # Weights stay float here, since fitting takes most of their error away, unless a filter gets only one scale.
    per_channel = tuner.settings.per_channel
    # Both steps leave less room for what the samples did not show. Where rounding already costs little,
    # one clipped outlier outweighs all that they can gain.
    is_coarse = tuner.width == "i8" and not tuner.keeps(tuner.plain, _FINE_AS_IT_IS)
    candidate = tuner.plain if per_channel else tuner.rounded(tuner.plain)
    is_uneven = tuner.settings.fits_weights and (is_coarse or not per_channel)
    if is_uneven and (evened := equalize(tuner.network, tuner.calibration, may_add_ops, to_align)):
        rival = Tuner(*evened, tuner.settings, tuner.select_ops)
        other = rival.plain if per_channel else rival.rounded(rival.plain)
        if not tuner.keeps(candidate, rival.score(other)):
            tuner, candidate = rival, other
    if is_coarse:
        narrow = {group: span for group, span in candidate.expected["i8"].items() if group not in candidate.wide}
        fitting = tuner.calibration.fitting
        samples = shuffled(fitting)[:most_samples] if most_samples and most_samples < len(fitting) else fitting
        is_symmetric = to_align and tuner.network.policy.symmetric
        clips = choose_clip_ranges(tuner.network, narrow, _scored(tuner), samples, is_symmetric)
        candidate = _with_clip_ranges(tuner, candidate, list(clips.items()), _MOST_HALVINGS)
    return tuner, candidate


def _with_clip_ranges(
    tuner: Tuner, candidate: Candidate, clips: list[tuple[ScaleGroup, Range]], halvings: int
) -> Candidate:
    """Clips the ranges if that helps. One bad range can outweigh all others, so otherwise each half is tried."""
    trial = replace(candidate, clip_ranges=candidate.clip_ranges | dict(clips))
    if tuner.beats(trial, tuner.score(candidate)):
        return trial
    if halvings and len(clips) > 1:
        for half in (clips[: len(clips) // 2], clips[len(clips) // 2 :]):
            candidate = _with_clip_ranges(tuner, candidate, half, halvings - 1)
    return candidate


def _widened(
    tuner: Tuner, candidate: Candidate, sensitivity: dict[ScaleGroup, float], outcome: Outcome, dataset: Dataset
) -> Outcome:
    """Gives 16 bits to the fewest tensors that take `outcome` to the least SQNR."""
    narrow = {group: decibels for group, decibels in sensitivity.items() if group not in candidate.wide}
    ranked = rank_for_widening(tuner.network, narrow, tuner.few_samples[0])
    wanted = tuner.settings.min_sqnr or 0

    def widened(count: int) -> Candidate:
        return candidate.widened(ranked[:count])

    def is_enough(count: int) -> bool:
        return tuner.keeps(widened(count), aim)

    # The simulation has fewer samples than the file is measured on, and none of its kernels' own errors.
    aim, least, most = tuner.score(candidate) + outcome.shortfall(wanted), 0, 0
    while least < len(ranked):
        most = min(_GROWTH * max(most, 1), len(ranked))
        # Fitted weights make up for noise that widening takes away, so they can hide its gain.
        if candidate.is_fitted and not is_enough(most):
            candidate = replace(tuner.fitted(widened(most)), wide=candidate.wide)
        while least < most and (is_enough(most) or most == len(ranked)):
            count = fewest(is_enough, most) or most
            least = min(max(count, 2 * least), most)
            if (outcome := tuner.outcome(widened(least), dataset)).reaches(wanted):
                return outcome
            aim = min(tuner.score(widened(least)) + outcome.shortfall(wanted), aim + outcome.shortfall(wanted))
    raise _failure(tuner, widened(most), outcome, dataset)


def _failure(tuner: Tuner, candidate: Candidate, outcome: Outcome, dataset: Dataset) -> ValidationError:
    network, settings = tuner.network, tuner.settings
    parts = {
        f"the weights of {op.origin.main_node}": Perturbation({}, {op: weights.replacement(network, op)})
        for op, weights in tuner.rounded(candidate).weights.items()
    }
    parts |= {network.name(group.members[0]): candidate.perturbation(group) for group in candidate.groups}
    advice = remedies(settings, network.workspace.rules.target, dataset)
    sensitivity = sensitivities(tuner.evaluator, parts, tuner.few_samples)
    return low_sqnr_error(outcome, settings.min_sqnr or 0, sensitivity, advice)
