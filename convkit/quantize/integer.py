"""All-integer networks: tries each technique, keeps what helps on held-out samples, and widens what it must."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..builder import Workspace
from ..errors import ValidationError
from ..ir import Graph, Range
from ..language.specs.stages import FINISH, SIMPLIFY
from ..passes.legalize import replace_too_new_ops
from ..passes.rewrite import rewrite
from . import ranges
from .calibration import Calibration, calibrate, shuffled
from .drafts import Draft
from .eligible import integer_ops, only_for_decisions, unreached
from .equalising import equalised
from .network import Network
from .open_sizes import float_for_sizes
from .outcome import Dataset, Outcome, Settings, remedies, too_rough
from .sharing import Group
from .substitutes import with_integer_kernels
from .trials import Trials
from .units import standardise_inputs, standardise_outputs
from .weights_only import quantize_filters, quantize_unreached
from .widening import by_worth, fewest, harm

_FINE_AS_IT_IS = 25  # dB
_MOST_HALVINGS = 2
_FAR_BEYOND = 2  # times the range of the other samples
_GROWTH = 4  # of the count of widened tensors; each step may fit the weights again


def quantize_all(
    graph: Graph, workspace: Workspace, settings: Settings, dataset: Dataset, progress: Callable[[str], None]
) -> Outcome:
    notes = _legalize(graph, workspace, settings)
    progress("calibrating")
    network, calibration = _calibrated(Network(graph, workspace), settings, dataset)
    ports = (graph.named_inputs | graph.named_outputs).items()
    if uneven := [f"`{name}`" for name, x in ports if x in calibration.floats]:
        notes.append(f"one scale would not fit the offsets or units in {', '.join(uneven)}, so float ops handle those")
    notes += _shrink_float_layers(network, calibration, settings)
    trials, draft = _best_draft(Trials(Network(graph, workspace), calibration, settings), progress)
    progress("leaving room for unseen inputs")
    harms = trials.harms(draft)
    draft = trials.with_headroom(draft, harms)

    wanted, seen, expected = settings.min_sqnr, draft.seen[trials.width], draft.expected[trials.width]
    if calibration.held_out[0] is calibration.fitting[0]:
        notes.append("with one sample, the SQNR is that of the sample that set the ranges")
    is_far = any(np.ptp(span) > _FAR_BEYOND * np.ptp(expected[group]) for group, span in seen.items())
    if is_far and not trials.keeps(draft, wanted):  # no widening makes up for that much clipping
        notes.append(
            f"the SQNR is that of samples that set the ranges. They went far beyond the others, and kept "
            f"{trials.score(draft):.1f} dB while they were held out, so pass more samples"
        )
        draft = replace(draft, expected=draft.seen)
    progress("measuring")
    if not (outcome := trials.outcome(draft, dataset)).reaches(wanted):
        progress("finding the layers to widen")
        outcome = _widened(trials, draft, harms, outcome, dataset)
    outcome.notes += notes
    return outcome


def _legalize(graph: Graph, workspace: Workspace, settings: Settings) -> list[str]:
    """Rebuilds the ops that lack an integer kernel, unless they stay in float anyway. Gives the notes."""
    floats = float_for_sizes(graph, workspace)
    nodes = [op.origin.node for op in graph.all_ops() if op in floats][:1]
    with_integer_kernels(graph, workspace, lambda op: None if op in floats else settings.integers)
    for part in list(graph.walk()):
        rewrite(part, workspace, SIMPLIFY)
        rewrite(part, workspace, FINISH)
        replace_too_new_ops(part, workspace)
    return [f"from {x} on, some ranges follow an open size, and so stay in float; --shape avoids that" for x in nodes]


def _shrink_float_layers(network: Network, calibration: Calibration, settings: Settings) -> list[str]:
    """Gives 8-bit weights to the layers that will not run on integers, in place. Gives the notes."""
    coded, idle = set(integer_ops(network, calibration, settings.integers or "i8")), unreached(network, calibration)
    coded.update(op for part in idle for op in part.all_ops())
    left = (op for op in network.ops if op not in coded and calibration.floats.isdisjoint((*op.inputs, *op.outputs)))
    quantize_filters(network, list(left))
    return quantize_unreached(network, idle)


def _calibrated(network: Network, settings: Settings, dataset: Dataset) -> tuple[Network, Calibration]:
    """With offsets and units kept out of the integers, if the boundary is float."""
    graph, count, calibration = network.graph, len(network.ops), calibrate(network, dataset.read(), dataset.signal)
    if settings.io_type != "f32":
        return network, calibration
    samples = shuffled(calibration.fitting + calibration.held_out)
    bits = 8 if settings.integers == "i8" else 15
    uneven = [x for x in graph.outputs if x in calibration.signals and calibration.signals[x].is_uneven(bits)]
    floats = standardise_outputs(network, uneven, samples)
    floats |= standardise_inputs(Network(graph, network.workspace), samples, for_integers=True)
    if len(graph.all_ops()) != count:
        network = Network(graph, network.workspace)
        calibration = calibrate(network, dataset.read(), dataset.signal)
    return network, calibration._replace(floats=frozenset(floats | only_for_decisions(network)))


def _best_draft(original: Trials, progress: Callable[[str], None]) -> tuple[Trials, Draft]:
    """Never below plain min/max ranges with nearest rounding."""
    progress("choosing ranges")
    trials, draft = _best_ranges(original)
    progress("fitting weights")
    best = trials, trials.fitted(draft)
    for rival, its_ranges in dict.fromkeys([(trials, draft), (original, original.plain)]):
        if rival.beats(nearest := rival.rounded(its_ranges), best[0].score(best[1])):
            best = rival, nearest
    return best


def _best_ranges(trials: Trials) -> tuple[Trials, Draft]:
    """Judged with float weights, whose error fitting mostly takes away, unless a filter gets only one scale."""
    per_channel = trials.settings.per_channel
    # Both steps leave less room for what the samples did not show. Where rounding already costs little,
    # one clipped outlier outweighs all that they can gain.
    is_coarse = trials.width == "i8" and not trials.keeps(trials.plain, _FINE_AS_IT_IS)
    draft = trials.plain if per_channel else trials.rounded(trials.plain)
    if (is_coarse or not per_channel) and (evened := equalised(trials.network, trials.calibration)):
        rival = Trials(*evened, trials.settings)
        other = rival.plain if per_channel else rival.rounded(rival.plain)
        if not trials.keeps(draft, rival.score(other)):
            trials, draft = rival, other
    if is_coarse:
        narrow = {group: span for group, span in draft.expected["i8"].items() if group not in draft.wide}
        scored = {*trials.judge.signals, *(x for op in trials.assembly for x in trials.network.activations(op))}
        cuts = ranges.cuts(trials.network, narrow, scored, trials.calibration.fitting)
        draft = _with_cuts(trials, draft, list(cuts.items()), _MOST_HALVINGS)
    return trials, draft


def _with_cuts(trials: Trials, draft: Draft, cuts: list[tuple[Group, Range]], halvings: int) -> Draft:
    """Takes the cuts if they help. One bad cut can outweigh all others, so otherwise each half gets a chance."""
    if trials.beats(trial := replace(draft, cut=draft.cut | dict(cuts)), trials.score(draft)):
        return trial
    for half in (cuts[: len(cuts) // 2], cuts[len(cuts) // 2 :]) if halvings and len(cuts) > 1 else ():
        draft = _with_cuts(trials, draft, half, halvings - 1)
    return draft


def _widened(trials: Trials, draft: Draft, harms: dict[Group, float], outcome: Outcome, dataset: Dataset) -> Outcome:
    """With the fewest of the tensors most worth widening that reach the least SQNR, which `outcome` falls short of."""
    narrow = {group: decibels for group, decibels in harms.items() if group not in draft.wide}
    ranked = by_worth(trials.network, narrow, trials.few_samples[0])
    wanted = trials.settings.min_sqnr or 0

    def widened(count: int) -> Draft:
        return draft.widened(ranked[:count])

    def is_enough(count: int) -> bool:
        return trials.keeps(widened(count), aim)

    # The simulation has fewer samples than the file is measured on, and none of its kernels' own errors.
    aim, least, most = trials.score(draft) + outcome.shortfall(wanted), 0, 0
    while least < len(ranked):
        most = min(_GROWTH * max(most, 1), len(ranked))
        # Fitted weights make up for noise that widening takes away, so they can hide its gain.
        if draft.is_fitted and not is_enough(most):
            draft = replace(trials.fitted(widened(most)), wide=draft.wide)
        while least < most and (is_enough(most) or most == len(ranked)):
            count = fewest(is_enough, most) or most
            least = min(max(count, 2 * least), most)
            if (outcome := trials.outcome(widened(least), dataset)).reaches(wanted):
                return outcome
            aim = min(trials.score(widened(least)) + outcome.shortfall(wanted), aim + outcome.shortfall(wanted))
    raise _failure(trials, widened(most), outcome, dataset)


def _failure(trials: Trials, draft: Draft, outcome: Outcome, dataset: Dataset) -> ValidationError:
    network, nearest, settings = trials.network, trials.rounded(draft).layers, trials.settings
    changes = {f"the weights of {op.origin.node}": layer.change(network, op) for op, layer in nearest.items()}
    changes |= {network.name(group.members[0]): draft.change(group) for group in draft.groups}
    harms = harm(trials.judge, changes, trials.few_samples)
    return too_rough(
        outcome, settings.min_sqnr or 0, harms, remedies(settings, network.workspace.rules.target, dataset)
    )
