"""Runs a rewrite on an example: it must fire, come to rest, and keep the result."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from ..builder import Builder, Journal, Workspace
from ..compilation import Compilation
from ..compiler.schedule import BEFORE_QUANTIZATION, compile
from ..errors import ExecutionError, RuleError, UnsupportedError, ValidationError
from ..execute import execute
from ..fidelity.sqnr import decibels
from ..ir import TYPE_NAMES, Array, Dim, Graph, Origin, Tensor, Undecided, sizes
from ..language import Rules
from ..language.definitions import Rewrite
from ..language.evaluation import syntax
from ..language.evaluation.bodies import as_list, evaluate
from ..language.evaluation.scope import Scope
from ..language.evaluation.values import Refusal
from ..language.specs.parsing import Entry
from ..language.specs.stages import CACHE
from ..options import Options
from ..passes.finalize import finalize
from ..passes.legalize import decompose_all
from ..passes.rewrite import rewrite
from ..quantize import with_integer_kernels
from ..validate.compare import END_TO_END, compare
from .building import ARRAY, operand_of
from .stress import Change, Claim, Pair, float_constants, stress

LEAST_SQNR = 0  # dB: on an example, an approximation's error may be as large as the signal
_TURNS_TO_SETTLE = 3


class Untried(RuleError):
    """The example does not put the rewrite to the test."""


def plain_example(rules: Rules, body: Rewrite) -> Entry:
    """A guess for a rewrite that has no example: every name in its pattern is a small tensor."""
    names = syntax.names_in(syntax.parse(body.patterns[0].strip()))
    return {name: "f32[2, 7]" for name in names if name not in rules.ops}


def example_graph(rules: Rules, body: Rewrite, entry: Entry) -> tuple[Callable[[Workspace], Graph], list[Array]]:
    """A function that builds the graph of a rewrite's example, and the inputs to run it on."""
    entry, random = dict(entry), np.random.default_rng(0)
    text = entry.pop("graph", body.patterns[0])
    arrays = {name: value for name, value in entry.items() if isinstance(value, str) and ARRAY.fullmatch(value)}
    try:
        operands = {name: operand_of(value, None, random) for name, value in arrays.items()}
    except RuleError as error:
        raise Untried(str(error)) from None
    if odd := [name for name, operand in operands.items() if operand.array.dtype not in TYPE_NAMES]:
        raise Untried(f"`{odd[0]}` has a type that TFLite lacks")
    symbols: dict[str, Dim] = {}
    inputs = {
        name: Tensor(
            Tensor.of(x.array).dtype,
            tuple(symbols.setdefault(s, sizes.symbol(s)) if isinstance(s, str) else s for s in x.shape),
        )
        for name, x in operands.items()
        if x.shape is not None
    }
    names = entry | {name: Tensor.of(operand.array) for name, operand in operands.items()} | inputs

    def build(workspace: Workspace) -> Graph:
        workspace.begin(Origin("the example"))
        builder = Builder(workspace, inputs=list(inputs.values()))
        try:
            syntax.check(syntax.parse(syntax.source_of(text)))
            results = [builder.tensor(x) for x in as_list(evaluate(text, Scope(builder, names)))]
            graph = builder.graph(list(inputs.values()), results)
            graph.input_names, graph.output_names = list(inputs), [f"result {i}" for i in range(len(results))]
            return graph
        except (Refusal, Undecided, syntax.BadSyntax) as refusal:
            cause = refusal.__cause__
            gap = f"it gives no `{cause.args[0]}`" if isinstance(cause, KeyError) else refusal
            mend = "give each name in the pattern a value, or write an expression under `graph`"
            raise Untried(f"the example cannot be built: {gap}\n{mend}") from None

    return build, [operands[name].array for name in inputs]


def check_rewrite(rules: Rules, body: Rewrite, entry: Entry) -> None:
    """Raises a ConvkitError unless the example shows that the rewrite is right."""
    named = [name for name in rules.targets if name == entry.get("target")]  # or else it is a name in the pattern
    rules = rules.for_target([*named, *(body.targets or ["tflite"])][0])
    rules = rules.with_rewrites(lambda other: other is body or not any(x.approximates for x in other.leaves()))
    build, feeds = example_graph(rules, body, entry)
    journal = Journal()
    workspace = Workspace(rules, journal)
    original, graph, again = (build(workspace) for _ in range(3))
    decompose_all(original, workspace)
    try:
        before = execute(original, feeds, {name: spec.without_limits() for name, spec in rules.ops.items()})
    except ExecutionError as error:
        raise Untried(f"the example does not run: {error}") from None
    workspace = replace(workspace, integers=entry.get("integers"))
    _optimise(graph, workspace, body)
    if body.at not in workspace.provenance.rules_used:
        raise Untried(_why_idle(body, journal, graph))
    approximates = bool(workspace.provenance.approximations)
    for got, want in zip(execute(graph, feeds, rules.ops), before, strict=True):
        if approximates and decibels(got, want) >= LEAST_SQNR:
            continue
        if (difference := compare(got, want, END_TO_END)).share_outside:
            others = {event.at: None for event in journal.events if event.kind == "rewritten" and event.at != body.at}
            also = f"\nthese rewrites were also applied: {', '.join(others)}" if others else ""
            raise ValidationError(f"the rewrite changes the result: {difference}{also}")
    _check_rest(body, again, workspace)
    is_approximate = approximates or workspace.integers or rules.target.quantize.implied
    is_finite = rules.target.finite_math or any(stage.finite_math for stage in body.stages)
    if not is_approximate and not is_finite:
        _check_under_stress(rules, body, build, feeds)


def _check_under_stress(rules: Rules, body: Rewrite, build: Callable[[Workspace], Graph], feeds: list[Array]) -> None:
    """With as few other rewrites as it takes to fire, so that a fault is its own."""
    claim = Claim.REGROUPS if body.regroups else Claim.EXACT
    claim = claim if body.is_optional else Claim.APPROXIMATES
    alone = rules.with_rewrites(lambda other: other is body or not other.is_optional)
    among_exact = rules.with_rewrites(lambda other: other is body or not other.regroups)
    for chosen in (alone, among_exact, rules):
        if _rewritten(chosen, body, build, lambda _, values: values):
            claim = Claim.REGROUPS if chosen is rules and claim is Claim.EXACT else claim
            return stress(partial(_rewritten, chosen, body, build), feeds, rules.ops, claim)


def _optimise(graph: Graph, workspace: Workspace, body: Rewrite) -> None:
    if CACHE in body.stages:  # which the schedule runs only on a decoder
        rewrite(graph, workspace, CACHE)
    compilation = Compilation(Options(workspace.rules), workspace, graph, gets_integers=bool(workspace.integers))
    compile(compilation, BEFORE_QUANTIZATION)
    if not workspace.rules.target.is_device:
        finalize(graph, workspace)
    if workspace.integers:
        with_integer_kernels(graph, workspace, lambda op: workspace.integers)
    decompose_all(graph, workspace)


def _rewritten(rules: Rules, body: Rewrite, build: Callable[[Workspace], Graph], change: Change) -> Pair | None:
    """The example with other constants, before and after. None if the rewrite does not fire then."""
    workspace = Workspace(rules)
    pair = Pair(build(workspace), build(workspace))
    for graph in pair:
        changed = {
            x: Tensor.of(np.asarray(change(i, x.data), np.float32)) for i, x in enumerate(float_constants(graph))
        }
        for op in graph.ops:
            op.inputs = [x and changed.get(x, x) for x in op.inputs]
    decompose_all(pair.before, workspace)
    try:
        _optimise(pair.after, workspace, body)
    except UnsupportedError:
        return None
    return pair if body.at in workspace.provenance.rules_used else None


def _why_idle(body: Rewrite, journal: Journal, graph: Graph) -> str:
    reasons = [event.text for event in journal.events if event.at == body.at]
    earlier = [f"{event.text} ({event.at})" for event in journal.events if event.kind == "rewritten"]
    ending = f"the rewrite does not fire, and the graph ends up as {' '.join(op.kind for op in graph.ops) or 'no op'}"
    return "\n".join([ending, *dict.fromkeys(reasons or earlier)])


def _check_rest(body: Rewrite, graph: Graph, workspace: Workspace) -> None:
    """Rewrites that undo each other may stop for the while, and start again on every later sweep."""
    for stage in (stage for stage in body.stages if stage.is_optional):
        for _ in range(_TURNS_TO_SETTLE):
            workspace.provenance.rules_used.clear()
            rewrite(graph, workspace, stage)
        if body.at in workspace.provenance.rules_used:
            raise ValidationError(
                f"the rewrite loops: it never stops matching, with {', '.join(workspace.provenance.rules_used)}"
            )
