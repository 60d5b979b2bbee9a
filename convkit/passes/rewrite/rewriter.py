"""Applies the rewrites of one stage until none fits. The matcher, not the rule, sees to safety."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from ...builder.builder import Builder
from ...builder.exactness import needed_exactly
from ...builder.provenance import Applied
from ...builder.workspace import Workspace
from ...errors import RuleError
from ...ir import Graph, Op, Origin, Size, Tensor, Undecided
from ...language import Rules
from ...language.definitions import Rewrite
from ...language.evaluation.bodies import Failures, as_list, evaluate, unmet
from ...language.evaluation.patterns import Match, Pattern, Patterns
from ...language.evaluation.scope import Scope
from ...language.evaluation.values import Refusal
from ...language.paths import is_packaged
from ...language.specs.legality import why_illegal
from ...language.specs.stages import Stage

_DEEPEST_CASCADE = 64  # rewrites of what a rewrite emitted
_MOST_SWEEPS = 8
_MOST_RULES_IN_ORIGIN, _MOST_NODES_IN_ORIGIN = 8, 64


class Alternative(NamedTuple):
    """One of a rewrite's patterns."""

    pattern: Pattern
    body: Rewrite
    unbound: dict[str, None]  # a name that only another alternative has reads as None


def _alternatives_of(rules: Rules) -> Callable[[Rewrite], list[Alternative]]:
    patterns = Patterns(Builder(Workspace(rules)))

    @cache
    def alternatives(body: Rewrite) -> list[Alternative]:
        own = [patterns.compile(text) for text in body.patterns]
        unbound = dict.fromkeys(name for pattern in own for name in pattern.names)
        return [Alternative(pattern, body, unbound) for pattern in own]

    return alternatives


def _rewrites_by_root(workspace: Workspace, stage: Stage) -> dict[str, list[Alternative]]:
    index: dict[str, list[Alternative]] | None = workspace.cache.answers.get(stage)
    if index is None:
        alternatives_of, index = workspace.rules.derived(_alternatives_of), {}
        for body in (body for body in workspace.rules.active_rewrites if stage in body.stages):
            for alternative in alternatives_of(body):
                for kind in alternative.pattern.kinds:
                    index.setdefault(kind, []).append(alternative)
        workspace.cache.answers[stage] = index
    return index


def rewrite_forward(graph: Graph, workspace: Workspace, stage: Stage) -> bool:
    """Applies a stage's rewrites from the inputs on, until none fits. Returns whether any did."""
    revisit = None
    for sweep in range(_MOST_SWEEPS):
        rewriter = Rewriter(graph, workspace, stage)
        rewriter.sweep(revisit)
        revisit = rewriter.revisit()
        if not revisit:
            return sweep > 0 or rewriter.has_changed
    return True


def suspect(origin: Origin, workspace: Workspace) -> Applied | None:
    """Of the optional rewrites that led to a wrong op, the one that is most likely at fault."""
    nodes, found = {origin.node}, []
    for applied in reversed(workspace.provenance.rewrites_applied):
        if applied.node in nodes:
            nodes.update(applied.matched)
            found += [applied] if applied.rule.at in origin.rules and applied.rule.is_optional else []
    return min(found, key=lambda x: (is_packaged(x.rule.at), not x.rule.regroups), default=None)


def _nodes_of(ops: tuple[Op, ...]) -> tuple[str, ...]:
    nodes = dict.fromkeys(node for op in ops for node in (*op.origin.fused, op.origin.node) if node)
    return tuple(nodes)[-_MOST_NODES_IN_ORIGIN:]


def _check_order(needed: list[Op], later: set[Op]) -> None:
    """Equal ops are emitted once, so rewrites that bring back an op which they replaced close a cycle."""
    for op in needed:
        for tensor in op.inputs:
            if tensor and tensor.producer and tensor.producer in later:
                raise _endless(op, tensor.producer)
        later.remove(op)


def _endless(*ops: Op) -> RuleError:
    rules = dict.fromkeys(at for op in ops for at in op.origin.rules[-3:])
    return RuleError(f"these rewrites undo each other without end: {', '.join(rules)}")


class Rewriter:
    """One sweep from the inputs on. What a rewrite emits is matched in turn, before the sweep goes on."""

    def __init__(self, graph: Graph, workspace: Workspace, stage: Stage) -> None:
        self.graph, self.workspace, self.stage = graph, workspace, stage
        self.builder = Builder(workspace, inputs=graph.inputs)
        self.index = _rewrites_by_root(workspace, stage)
        self.uses = graph.count_uses()
        self.builder.uses, self.has_changed = self.uses, False
        self._replaced: dict[Tensor | None, Tensor] = {}
        self._blocked_by: dict[Op, list[tuple[Tensor, int]]] = {}
        self._kept: list[Op] = []
        self._grown: set[Op] = set()  # these grow further only in the next sweep, when all others have had their share
        self._postponed: set[Op] = set()
        self._exact = needed_exactly(graph, workspace)
        has_floats = any(x.dtype[0] == "f" for x in graph.inputs)
        self._names = {
            "integers": workspace.integers,
            "nan_free": not has_floats or workspace.rules.target.finite_math,
        }
        self._waiting: dict[Op, tuple[int, bool]] = {}  # emitted and not yet visited: depth, and whether due

    def sweep(self, only: set[Op] | None = None) -> None:
        for op in self.graph.ops:
            self._visit(op, 0, only is None or op in only)
        self.graph.outputs = [self._current(tensor) for tensor in self.graph.outputs]
        self.graph.ops = self._kept
        self.graph.prune()
        if self.has_changed:
            _check_order(self.graph.ops, set(self._kept))

    def revisit(self) -> set[Op]:
        """The postponed ops, and those whose match failed only on a result's other uses, of which some have gone."""
        freed = {op for op, blocks in self._blocked_by.items() if any(self.uses[x] < uses for x, uses in blocks)}
        return freed | self._postponed

    def successors(self) -> dict[Tensor, Tensor]:
        return {tensor: self._current(tensor) for tensor in self._replaced if tensor}

    def replacement(self, op: Op) -> list[Tensor] | None:
        if op.kind not in self.index:
            return None
        producers = {x.producer.kind for x in op.inputs if x is not None and x.producer is not None}
        for rule in self.index[op.kind]:
            if any(map(producers.isdisjoint, rule.pattern.needs)):
                continue
            for match in rule.pattern.matcher()(op.outputs[0], Match({}, (), self.builder)):
                if self._frees_inner_ops(rule, op, match) and (results := self._apply(rule, op, match)):
                    return results
        return None

    def _current(self, tensor: Any) -> Any:
        while tensor in self._replaced:
            tensor = self._replaced[tensor]
        return tensor

    def _visit_waiting(self, op: Op | None) -> None:
        if op and op in self._waiting:
            self._visit(op, *self._waiting.pop(op))

    def _visit(self, op: Op, depth: int, is_due: bool = True) -> None:
        # The builder emits equal ops once, so a rewrite may have been handed one that still waits for its turn.
        for tensor in op.inputs if self._waiting else ():
            self._visit_waiting(self._current(tensor).producer if tensor else None)
        if self._replaced and not self._replaced.keys().isdisjoint(op.inputs):
            op.inputs, is_due = [self._current(x) for x in op.inputs], True
        if depth > _DEEPEST_CASCADE:
            raise _endless(op)
        self.workspace.begin(op.origin)
        results = self.replacement(op) if is_due and op.outputs else None
        emitted = self._commit(op, results)
        self._waiting |= dict.fromkeys(emitted, (depth + 1, results is not None))
        for new_op in emitted:
            self._visit_waiting(new_op)
        if not results:
            self._kept.append(op)
            for output in op.outputs:
                self.builder.size_tensors.note(output)

    def _commit(self, op: Op, results: list[Tensor] | None) -> list[Op]:
        """Gives the new ops. Those of a refused rewrite stay too, unused, as the builder may hand them out again."""
        emitted, self.builder.ops = self.builder.ops, []
        for old, new in zip(op.outputs, results or (), strict=False):
            self._hand_over(old, self._current(new))
        for new_op in emitted:
            self.uses.update(new_op.inputs)
        if results and op.outputs[0] in self._exact:
            self._exact.update(results, *(new_op.outputs for new_op in emitted))
        if results:
            self.has_changed = True
            self._release(op)
        return emitted

    def _hand_over(self, old: Tensor, new: Tensor) -> None:
        self._replaced[old] = new
        self.uses[new] += self.uses.pop(old, 0)
        if new.producer and self.uses[new] and new.source is None:
            new.source = old.source
        if new.producer and new.sizes is None:
            new.shape = tuple(a if type(b) is Size else b for a, b in zip(old.shape, new.shape, strict=True))

    def _release(self, op: Op) -> None:
        pending = [op]
        while pending:
            for tensor in pending.pop().inputs:
                self.uses[tensor] -= 1
                if tensor and tensor.producer and not any(self.uses[x] > 0 for x in tensor.producer.outputs):
                    pending += [tensor.producer] if self.uses[tensor] == 0 else []

    def _frees_inner_ops(self, rule: Alternative, root: Op, match: Match) -> bool:
        """Whether nothing outside the match needs its inner results, which would then be computed twice."""
        if rule.body.shared:
            return True
        ops = set(match.ops)
        for op in ops - {root}:
            result = op.outputs[0]
            inside = sum(other.inputs.count(result) for other in ops)
            if self.uses[result] > inside and "cheap" not in self.workspace.rules.ops[op.kind].traits:
                self._blocked_by.setdefault(root, []).append((result, self.uses[result]))
                self._decline(rule, match, f"the result of {op.kind} is also used elsewhere (see `shared`)")
                return False
        return True

    def _decline(self, rule: Alternative, match: Match, reason: str) -> None:
        nodes = (op.origin.node for op in match.ops)
        self.workspace.log(nodes, "not rewritten", f"`{rule.body.name}` matches, but {reason}", rule.body.at)

    def _apply(self, rule: Alternative, op: Op, match: Match) -> list[Tensor] | None:
        old, builder, provenance = op.outputs[0], self.builder, self.workspace.provenance
        if old.sizes is not None and not self.stage.rewrites_sizes:
            return None
        if (rule.body.at, op.origin.node) in self.workspace.disabled_rewrites:
            self._decline(rule, match, "validation found that it changes the result here")
            return None
        if old in self._exact and rule.body.regroups:
            self._decline(rule, match, "it rounds differently, and this result must stay bit-exact")
            return None
        rules = [at for inner in match.ops[::-1] for at in inner.origin.rules]
        origin, nodes = provenance.origin, [x.origin.node for x in match.ops]
        layers = (x.origin.main_node for x in match.ops if "weighted" in builder.table[x.kind].traits)
        rules = [*list(dict.fromkeys(rules))[-_MOST_RULES_IN_ORIGIN:], rule.body.at]
        fused = _nodes_of(match.ops[::-1]) if self.workspace.journal else ()
        provenance.origin = Origin(origin.node, tuple(rules), next(layers, origin.layer), fused=fused)
        start, failed = len(builder.ops), Failures()
        try:
            names = {"exact": old in self._exact} | self._names | rule.unbound | match.names | {"result": old}
            chosen = rule.body.choose(Scope(builder, names), failed)
            if chosen is None:
                if self.workspace.journal:
                    self._decline(rule, match, "; ".join(unmet(guard) for _, guard in failed))
                return None
            growth = evaluate(rule.body.grows, chosen[1])
            if not isinstance(growth, int | float):
                raise Refusal(f"`grows` must give a number, not {growth!r}")
            if growth > self.workspace.growth.bytes_left:
                self._decline(rule, match, f"the file may not grow by {growth} more bytes (see `growth`)")
                return None
            if growth and op in self._grown:
                self._postponed.add(op)
                return None
            value = evaluate(chosen[0].emit, chosen[1])
            results = [builder.local(builder.tensor(x)) for x in (as_list(value) if op.outputs[1:] else [value])]
            if len(results) != len(op.outputs):
                raise Refusal(f"{op.kind} has {len(op.outputs)} results, and it gives {len(results)}")
        except Undecided as undecided:
            self._decline(rule, match, str(undecided))
            return None
        except (Refusal, RecursionError) as error:
            cause = error if isinstance(error, Refusal) else "its steps call each other without end"
            raise RuleError(
                f"the rewrite `{rule.body.name}` ({rule.body.at}) fails on {origin.node}: {cause}"
            ) from None
        finally:
            provenance.origin = origin
        table = self.workspace.rules.ops
        if self.stage.follows_legalization and any(why_illegal(table[x.kind], x) for x in builder.ops[start:]):
            self._decline(rule, match, "the runtime would refuse what it emits")
            return None
        for old, new in zip(op.outputs, results, strict=True):
            # A constant in the pattern may have broadcast the result to more axes than the replacement has.
            # And a size that was open must stay so.
            fits = len(new.shape) == len(old.shape) and all(
                a == b or type(a) is Size for a, b in zip(new.shape, old.shape, strict=True)
            )
            if not fits or new.dtype != old.dtype or self._current(new) is old:
                self._decline(rule, match, "it changes nothing" if new is old else f"it gives {new} in place of {old}")
                return None
        if self.workspace.journal:
            before, after = (" ".join(x.kind for x in ops) for ops in (match.ops[::-1], builder.ops[start:]))
            text = f"`{rule.body.name}`: {before} -> {after or 'nothing new'}"
            if set(nodes) != {origin.node}:
                text += f", now under {origin.node}"
            self.workspace.log(nodes, "rewritten", text, rule.body.at)
        provenance.rules_used[rule.body.at] = None
        provenance.rewrites_applied.append(Applied(rule.body, origin.node, nodes))
        provenance.note_approximation(chosen[0], nodes)
        self.workspace.growth.bytes_left -= growth
        self._grown.update(builder.ops[start:] if growth else ())
        return results
