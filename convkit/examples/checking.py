"""Checks each converter and rewrite on its examples."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from .. import passes
from ..api import Conversion, convert
from ..errors import ConvkitError, RuleError, UsageError, nearest
from ..execute import execute
from ..graph import Graph, Tensor, Undecided, sizes
from ..language import Rules
from ..language.bodies import Body, as_list, evaluate
from ..language.converters import Converter
from ..language.scope import Scope
from ..language.values import Refusal
from ..npu.compiler import Compiler
from ..quantize.substitutes import with_integer_kernels
from ..validate.compare import END_TO_END, compare
from .building import ARRAY, Example, build_example, operand_of


def check_rules(
    rules: Rules, only: Collection[str] = (), also: Callable[[Example, Conversion], None] | None = None
) -> tuple[list[str], int]:
    """What is wrong with the last pack's converters and rewrites, and how many examples were run."""
    own = {
        id(entry)
        for document in rules.packs[-1]
        for key in ("converters", "rewrites")
        for entry in document.get(key, [])
    }
    converters = [c for group in rules.converters.values() for c in group if id(c.entry) in own]
    subjects: list[tuple[str, Body, Converter | None]] = [(c.entry["op"], c.body, c) for c in converters]
    subjects += [(body.entry["name"], body, None) for body in rules.rewrites if id(body.entry) in own]
    for name in set(only) - {name for name, *_ in subjects}:
        raise UsageError(f"the pack has no converter or rewrite `{name}`{nearest(name, [s[0] for s in subjects])}")
    findings, count = [], 0
    for name, body, converter in (subject for subject in subjects if not only or subject[0] in only):
        for case in body.leaves():
            case.was_taken = False
        for number, entry in enumerate(body.entry.get("examples", []), 1):
            count += 1
            try:
                if converter is None:
                    _check_rewrite(rules, body, entry)
                    continue
                example = build_example(converter, entry)
                conversion = convert(example.model, rules=rules, data=example.data)
                if also:
                    also(example, conversion)
            except ConvkitError as error:
                findings.append(f"{body.at}: example {number} of `{name}`: {error}")
        findings += [
            f"{case.at}: no example of `{name}` reaches this case" for case in body.leaves() if not case.was_taken
        ]
    return findings, count


def _check_rewrite(rules: Rules, body: Body, entry: dict[str, Any]) -> None:
    """Builds the example's graph, and checks that the rewrite changes it and keeps its result."""
    rules = rules.for_target(entry.get("target") or body.entry.get("targets", ["tflite"])[0])
    entry, random = dict(entry), np.random.default_rng(0)
    text = entry.pop("graph", as_list(body.entry["match"])[0])
    operands = {k: operand_of(v, None, random) for k, v in entry.items() if isinstance(v, str) and ARRAY.fullmatch(v)}
    symbols: dict[str, Any] = {}
    inputs = {
        name: Tensor(
            Tensor.of(x.array).dtype,
            tuple(symbols.setdefault(s, sizes.symbol(s)) if isinstance(s, str) else s for s in x.shape),
        )
        for name, x in operands.items()
        if x.shape is not None
    }
    workspace = passes.Workspace(rules)
    names = entry | {name: Tensor.of(operand.array) for name, operand in operands.items()} | inputs

    def build() -> Graph:
        builder = passes.Builder(workspace, inputs=list(inputs.values()))
        try:
            results = [builder.tensor(x) for x in as_list(evaluate(text, Scope(builder, names)))]
            return builder.graph(list(inputs.values()), results)
        except (Refusal, Undecided) as refusal:
            raise RuleError(str(refusal)) from None

    feeds, original, graph = [operands[name].array for name in inputs], build(), build()
    passes.expand_meanings(original, workspace)
    before = execute(original, feeds, {name: spec.without_limits() for name, spec in rules.ops.items()})
    workspace.integers = entry.get("integers")
    if "accepts" in rules.target:
        Compiler({}).simplify(graph, workspace)
    else:
        passes.optimise(graph, workspace, rules.target)
    if workspace.integers:
        with_integer_kernels(graph, workspace, lambda op: workspace.integers)
    passes.expand_meanings(graph, workspace)
    if body.at not in workspace.rules_used:
        raise RuleError(f"the rewrite does not fire; the graph ends up as {[op.kind for op in graph.ops]}")
    for got, want in zip(execute(graph, feeds, rules.ops), before, strict=True):
        if (difference := compare(got, want, END_TO_END)).share_outside:
            raise RuleError(f"the rewrite changes the result: {difference}")
