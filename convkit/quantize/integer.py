"""All-integer networks: tries each technique, keeps what helps on held-out samples, and widens what it must."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from ..errors import ValidationError
from ..graph import Graph
from ..passes import Workspace, rewrite, suit_oldest_runtime
from . import ranges
from .calibration import Inputs, calibrate, shuffled, with_faint_copies
from .drafts import Draft
from .equalising import equalised
from .grids import Span
from .network import Network
from .outcome import Outcome, Settings, too_rough
from .sharing import Group
from .substitutes import with_integer_kernels
from .trials import Trials
from .widening import by_worth, fewest, harm

_FINE_AS_IT_IS = 25  # dB
_RANKING_SAMPLES = 3
_MOST_HALVINGS = 2
_FAR_BEYOND = 2  # times the range of the other samples
_GROWTH = 4  # of the count of widened tensors; each step may fit the weights again


def quantize_all(
    graph: Graph, workspace: Workspace, settings: Settings, samples: Iterable[Inputs], progress: Callable[[str], None]
) -> Outcome:
    with_integer_kernels(graph, workspace, lambda op: settings.integers)
    rewrite(graph, workspace, "simplify")
    rewrite(graph, workspace, "finish")
    suit_oldest_runtime(graph, workspace)
    progress("calibrating")
    network = Network(graph, workspace)
    calibration = calibrate(network, samples)
    trials, draft = _best_draft(Trials(network, calibration, settings), progress)

    notes, wanted = [], settings.min_sqnr
    if calibration.held_out[0] is calibration.fitting[0]:
        notes.append("with one sample, the SQNR is that of the sample that set the ranges")
    is_far = any(np.ptp(span) > _FAR_BEYOND * np.ptp(draft.expected[group]) for group, span in draft.seen.items())
    if is_far and not trials.keeps(draft, wanted):  # no widening makes up for that much clipping
        notes.append(
            f"the SQNR is that of samples that set the ranges. They went far beyond the others, and kept "
            f"{trials.score(draft):.1f} dB while they were held out, so pass more samples"
        )
        draft = replace(draft, expected=draft.seen)
    progress("measuring")
    if not trials.keeps(draft, wanted) or not (outcome := trials.outcome(draft)).reaches(wanted):
        progress("finding the layers to widen")
        outcome = _widened(trials, draft, wanted or 0)
    outcome.notes += notes
    return outcome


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
        narrow = {group: span for group, span in draft.expected.items() if group not in draft.wide}
        cuts = ranges.cuts(trials.network, narrow, trials.judge.scoring.tensors, trials.calibration.fitting)
        draft = _with_cuts(trials, draft, list(cuts.items()), _MOST_HALVINGS)
    return trials, draft


def _with_cuts(trials: Trials, draft: Draft, cuts: list[tuple[Group, Span]], halvings: int) -> Draft:
    """Takes the cuts if they help. One bad cut can outweigh all others, so otherwise each half gets a chance."""
    if trials.beats(trial := replace(draft, cut=draft.cut | dict(cuts)), trials.score(draft)):
        return trial
    for half in (cuts[: len(cuts) // 2], cuts[len(cuts) // 2 :]) if halvings and len(cuts) > 1 else ():
        draft = _with_cuts(trials, draft, half, halvings - 1)
    return draft


def _widened(trials: Trials, draft: Draft, wanted: float) -> Outcome:
    """With the fewest of the tensors most worth widening that reach the least SQNR."""
    changes = {group: draft.change(group) for group in draft.seen if group not in draft.wide}
    few = with_faint_copies(shuffled(trials.calibration.fitting)[:_RANKING_SAMPLES])
    ranked = by_worth(trials.network, harm(trials.network, changes, trials.judge.scoring, few), few[0])

    def widened(count: int) -> Draft:
        return draft.widened(ranked[:count])

    least = most = 0
    while most < len(ranked):
        most = min(_GROWTH * max(most, 1), len(ranked))
        # Fitted weights make up for noise that widening takes away, so they can hide its gain.
        if draft.is_fitted and not trials.keeps(widened(most), wanted):
            draft = replace(trials.fitted(widened(most)), wide=draft.wide)
        count = fewest(lambda count: trials.keeps(widened(count), wanted), most) or most + 1
        while least < most and count <= most:  # a kernel's own arithmetic may need more than the simulation does
            least = min(max(count, 2 * least), most)
            if (outcome := trials.outcome(widened(least))).reaches(wanted):
                return outcome
    raise _failure(trials, widened(most))


def _failure(trials: Trials, draft: Draft) -> ValidationError:
    network, nearest = trials.network, trials.rounded(draft).layers
    changes = {f"the weights of {op.origin.node}": layer.change(network, op) for op, layer in nearest.items()}
    changes |= {network.name(group.members[0]): draft.change(group) for group in draft.seen}
    harms = harm(network, changes, trials.judge.scoring, shuffled(trials.calibration.fitting)[:_RANKING_SAMPLES])
    remedy = "16-bit activations do not mend it; try --quantize float16"
    return too_rough(trials.outcome(draft), trials.settings, harms, remedy)
