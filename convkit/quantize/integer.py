"""All-integer networks: tries each technique, keeps what helps on held-out samples, and widens what it must."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from ..graph import Graph, Op, Tensor
from ..passes import Builder, Workspace, quantized_form_says, rewrite
from . import layers, ranges
from .calibration import Extremes, Inputs, keeping, split, spread
from .equalising import equalise
from .fidelity import Judge, scoring, split_outputs
from .grids import Grid
from .layers import Layer
from .network import Network, Rounding
from .outcome import Outcome, Settings, measure, too_rough
from .ranges import Spans
from .realise import Plan, realise
from .sharing import Group, groups
from .substitutes import has_kernel, with_integer_kernels
from .widening import Change, fewest, harm

_HEADROOM = 2  # 16 bits can spare one for what the samples did not reach
_RANKING_SAMPLES = 3


@dataclass(frozen=True)
class _Draft:
    seen: Spans  # all that the samples reached
    cut: Spans  # what is worth keeping in 8 bits
    layers: dict[Op, Layer]
    wide: frozenset[Group]
    is_fitted: bool = False

    def grid(self, group: Group) -> Grid:
        dtype = "i16" if group in self.wide else "i8"
        if group.fixed and dtype in group.fixed:
            return Grid(dtype, group.fixed[dtype][0], int(group.fixed[dtype][1]))
        low, high = self.seen[group] if group in self.wide else self.cut[group]
        if group.is_whole:
            return Grid.holding_whole_numbers(low, high, dtype)
        headroom = _HEADROOM if group in self.wide else 1
        return Grid.spanning(low * headroom, high * headroom, dtype)

    @property
    def rounding(self) -> Rounding:
        return {tensor: self.grid(group).rounded for group in self.seen for tensor in group.entries}


class IntegerQuantizer:
    def __init__(self, graph: Graph, workspace: Workspace, settings: Settings, progress: Callable[[str], None]) -> None:
        self.workspace, self.settings, self.progress = workspace, settings, progress
        self.width, self.table = settings.integers or "i8", workspace.rules.ops
        with_integer_kernels(graph, workspace, lambda op: self.width)
        rewrite(graph, workspace, "simplify")
        rewrite(graph, workspace, "finish")
        self.network = Network(graph, self.table)

    def run(self, stream: Iterable[Inputs]) -> Outcome:
        self.progress("calibrating")
        kept: list[Inputs] = []
        everything = Extremes(self.network, keeping(stream, kept))
        self.scoring = scoring(self.network, everything)
        ops = [op for op in self.network.graph.ops if op not in self.scoring.assembly]
        self.ops = dict.fromkeys(op for op in ops if has_kernel(self.table, op, self.width))
        self.groups = groups(self.network, self.ops, everything)
        fitting, held_out = split(self.network, kept)
        self.judge = Judge(self.network, self.scoring.names, held_out)

        draft = self._best_draft(fitting, everything)
        outcome = self._outcome(draft, fitting)
        if self.settings.min_sqnr is not None and not outcome.reaches(self.settings.min_sqnr):
            draft, outcome = self._widened(draft, fitting, self.settings.min_sqnr)
        if len(kept) < 2:
            outcome.notes.append("with one sample, the SQNR is that of the sample that set the ranges")
            return outcome
        # The choices stand. Now the held-out samples may inform ranges and weights too, and the figure that was
        # measured without them is kept, as it is what unseen samples can expect.
        self.progress("fitting on all samples")
        final = replace(self._plain(kept, everything), wide=draft.wide)
        final = final if draft.cut is draft.seen else self._searched(final, kept)
        better = self._outcome(self._fitted(final, kept) if draft.is_fitted else final, kept)
        if better.worst < outcome.worst:
            return outcome
        return replace(better, sqnr={name: min(decibels, outcome.sqnr[name]) for name, decibels in better.sqnr.items()})

    def _best_draft(self, samples: list[Inputs], everything: Extremes) -> _Draft:
        """Starts from plain min/max ranges and nearest rounding, and so never ends below those."""
        self.progress("choosing ranges")
        extremes = Extremes(self.network, samples)
        best = self._plain(samples, extremes)
        if self.width == "i8" or not self.settings.per_channel:
            best = self._equalised(best, samples, extremes, everything)
        if self.width == "i8":
            best = max(best, self._searched(best, samples), key=self._simulate)
        self.progress("fitting weights")
        return max(best, self._fitted(best, samples), key=self._simulate)

    def _plain(self, samples: list[Inputs], extremes: Extremes) -> _Draft:
        seen = ranges.observed(self.network, self.groups, extremes, samples)
        builder = Builder(self.workspace)
        unsafe = {x for op in self.ops if quantized_form_says(builder, op, "wide_when") for x in op.outputs}
        if self.settings.min_sqnr is not None:
            unsafe |= self._delicate(builder)
        wide = (group for group in self.groups if self.width == "i16" or not unsafe.isdisjoint(group.members))
        return _Draft(seen, seen, self._plain_layers(), frozenset(wide))

    def _delicate(self, builder: Builder) -> set[Tensor]:
        """A norm's statistics, and the running sum that it reads, where outliers leave 8 bits too few steps."""
        tensors: set[Tensor] = set()
        for op in reversed(self.ops):
            inputs = self.network.activations(op)
            is_affine = self.network.form(op).get("adds") or (
                "broadcasts" in self.table[op.kind].traits and len(inputs) == 1
            )
            if quantized_form_says(builder, op, "delicate") or (is_affine and op.outputs[0] in tensors):
                tensors.update(inputs, op.outputs)
        return tensors

    def _equalised(self, plain: _Draft, samples: list[Inputs], extremes: Extremes, everything: Extremes) -> _Draft:
        score, builder = self._simulate(plain), Builder(self.workspace)
        originals = {op: op.inputs for op in self.network.graph.ops}
        factors = equalise(
            self.network, extremes, lambda op: op in self.ops and quantized_form_says(builder, op, "homogeneous")
        )
        evened = self._plain(samples, extremes.divided(factors)) if factors else plain
        if factors and self._simulate(evened) > score:
            everything.lows, everything.highs = (all_evened := everything.divided(factors)).lows, all_evened.highs
            return evened
        for op, inputs in originals.items():
            op.inputs = inputs
        return plain

    def _searched(self, draft: _Draft, samples: list[Inputs]) -> _Draft:
        return replace(draft, cut=ranges.searched(self.network, draft.seen, samples))

    def _fitted(self, draft: _Draft, samples: list[Inputs]) -> _Draft:
        bits = {op: layer.bits for op, layer in draft.layers.items()}
        fitted = layers.fitted(self.network, bits, draft.rounding, samples, self.settings.per_channel)
        return replace(draft, layers=fitted, is_fitted=True)

    def _simulate(self, draft: _Draft) -> float:
        network, rounding = self.network, draft.rounding
        floats = self._in_float(draft)
        stand_ins = {op: layer.stand_in(network, op) for op, layer in draft.layers.items() if op not in floats}
        return self.judge.noise(
            network.stream(network.feed(x), None, rounding, stand_ins) for x in self.judge.samples
        ).worst()

    def _widened(self, draft: _Draft, samples: list[Inputs], wanted: float) -> tuple[_Draft, Outcome]:
        self.progress("finding the layers to widen")
        network, scored, few = self.network, list(self.scoring.names), spread(samples, _RANKING_SAMPLES)
        narrow = [group for group in self.groups if group not in draft.wide]
        changes = {group: Change(dict.fromkeys(group.entries, draft.grid(group).rounded), {}) for group in narrow}
        ranked = list(harm(network, changes, scored, few))
        trials: dict[int, tuple[_Draft, Outcome]] = {}
        # Fitted weights make up for noise that widening takes away, so they are only a lower bound on its gain.
        count = fewest(lambda n: self._simulate(_with_wide(draft, ranked[:n])) >= wanted, len(ranked)) or len(ranked)
        while True:
            trial = _with_wide(draft, ranked[:count])
            trials[count] = trial, self._outcome(trial, samples)
            if draft.is_fitted and not trials[count][1].reaches(wanted):
                trials[count] = (trial := self._fitted(trial, samples)), self._outcome(trial, samples)
            if trials[count][1].reaches(wanted):
                return trials[count]
            if count == len(ranked):
                break
            count = min(2 * count, len(ranked))
        weights = {op: Change({}, {op: layer.stand_in(network, op)}) for op, layer in self._plain_layers().items()}
        blamed = {op.origin.node: decibels for op, decibels in harm(network, weights, scored, few).items()}
        raise too_rough(trials[count][1], wanted, blamed, "16-bit activations do not mend it; try --quantize float16")

    def _in_float(self, draft: _Draft) -> set[Op]:
        """The widened ops, for a target that has no 16-bit kernels."""
        if self.width != "i8" or self.settings.widens_to != "f32":
            return set()
        wide = {tensor for group in draft.wide for tensor in group.members}
        return {op for op in self.ops if not wide.isdisjoint((*op.inputs, *op.outputs))}

    def _plain_layers(self) -> dict[Op, Layer]:
        bits = {op: self.network.form(op).get("filter_bits", 8) for op in self.ops if self.network.is_weighted(op)}
        return {op: layers.rounded(self.network, op, bits[op], self.settings.per_channel) for op in bits}

    def _outcome(self, draft: _Draft, samples: list[Inputs]) -> Outcome:
        """Builds the draft's integer graph, and measures it."""
        self.progress("measuring")
        grids = {tensor: draft.grid(group) for group in self.groups for tensor in group.members}
        widths = {
            op: "i16" if any(x in grids and grids[x].dtype == "i16" for x in (*op.inputs, *op.outputs)) else "i8"
            for op in self.ops
        }
        floats = self._in_float(draft)
        on_integers = {op: width for op, width in widths.items() if op not in floats}
        network, plan, twins = self._runnable(Plan(on_integers, grids, draft.layers), samples)
        if self.settings.io_type != "f32":
            split_outputs(network.graph, {new for new, old in twins.items() if old.producer in self.scoring.assembly})
        realised = realise(network, plan, self.workspace, self.settings.io_type)
        twins = {new: twins[old] for new, old in realised.twins.items() if old in twins}
        outcome = measure(realised.graph, twins, self.network, self.judge, self.scoring.names)
        if self.width == "i8":
            outcome.widened = list(dict.fromkeys(op.origin.node for op, width in widths.items() if width == "i16"))
        return outcome

    def _runnable(self, plan: Plan, samples: list[Inputs]) -> tuple[Network, Plan, dict[Tensor, Tensor]]:
        """A copy of the network in which widened ops that lack a 16-bit kernel are built from others.

        Also gives its plan, and for each of its tensors the original.
        """
        graph, copies = self.network.graph.copy()
        ops = dict(zip(self.network.graph.ops, graph.ops, strict=True))
        widths = {ops[op]: width for op, width in plan.widths.items()}
        successors = with_integer_kernels(graph, self.workspace, widths.get)
        copies = {old: successors.get(new, new) for old, new in copies.items()}
        network, known = Network(graph, self.table), set(ops.values())
        grids = {copies[x]: grid for x, grid in plan.grids.items()}
        if fresh := [op for op in graph.ops if op not in known]:
            extremes = Extremes(network, samples)
            for tensor in (x for op in fresh for x in op.outputs if x not in grids and x.dtype == "f32"):
                low, high = extremes.span(tensor)
                grids[tensor] = Grid.spanning(_HEADROOM * low, _HEADROOM * high, "i16")
            widths |= dict.fromkeys(fresh, "i16")
        widths = {
            op: next(w for w in (width, "i8") if has_kernel(self.table, op, w))
            for op, width in widths.items()
            if has_kernel(self.table, op, width) or has_kernel(self.table, op, "i8")
        }
        plan = Plan(widths, grids, {ops[op]: layer for op, layer in plan.layers.items()})
        return network, plan, {new: old for old, new in copies.items()}


def _with_wide(draft: _Draft, more: Iterable[Group]) -> _Draft:
    return replace(draft, wide=draft.wide.union(more))
