"""Plants faults in the packaged rules. Validation, on inputs of its own making, must catch those that matter.

A fault matters if it changes the result on an example's data. CONVKIT_FAULTS sets how many to plant of each kind
in each converter or graph, CONVKIT_GRAPHS how many random graphs to use, and CONVKIT_SEED draws other faults.
The run through every converter takes a minute, so it is made only if CONVKIT_FAULTS is set.
"""

import ast
import os
from collections import Counter
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from random import Random
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import yaml
from support.random_graphs import random_case

from convkit import arguments, convert, load_rules, run_program
from convkit.builder import Workspace
from convkit.compiler.source import selected
from convkit.errors import ConvkitError, ValidationError
from convkit.examples import build_example
from convkit.execute import control, execute
from convkit.frontend.reader import read_model
from convkit.language.evaluation import bodies
from convkit.language.evaluation.syntax import as_written
from convkit.language.evaluation.values import Refusal
from convkit.lowering import lower
from convkit.passes.legalize import decompose_all
from convkit.programs import samples_of

RULES = load_rules()
FAULTS_EACH = int(os.environ.get("CONVKIT_FAULTS", 1))
GRAPHS = int(os.environ.get("CONVKIT_GRAPHS", 12))
SEED = os.environ.get("CONVKIT_SEED", "")
DRAWS = ("Random", "Bernoulli", "Multinomial", "Dropout")  # their results change without any fault


def formulas_in(value, is_formula=False):
    if isinstance(value, dict):
        for key, item in value.items():
            if key not in ("examples", "when", "requires", "ignores", "name", "about", "match"):
                yield from formulas_in(item, is_formula or key in ("let", "emit", "macros"))
    elif isinstance(value, list):
        for item in value:
            yield from formulas_in(item, is_formula)
    elif is_formula and isinstance(value, str):
        yield value


@cache
def formulas_under(folder):
    folders = [folder, "std"] if folder == "onnx" else [folder]  # converters are built from the general macros
    files = [file for name in folders for file in Path(__file__).parents[2].glob(f"rules/{name}/**/*.yaml")]
    return {text for file in files for text in formulas_in(yaml.load(file.read_text(), yaml.CSafeLoader))}


def spoiled(node, attributes):
    """Each wrong spelling of a piece of a formula, with its kind."""
    text = ast.unparse(node)
    match node:
        case ast.Constant(value=float()):
            yield "a constant off by 1%", f"{text} * 1.01"
        case ast.Constant(value=int(value)) if type(value) is int:
            yield "an axis or a count off by one", repr(value + 1)
        case ast.List(elts=[*others, a, b]):
            yield "swapped axes or items", ast.unparse(ast.List([*others, b, a]))
        case ast.BinOp(left=left, op=ast.Sub() | ast.Div() as op, right=right):
            yield "swapped operands", ast.unparse(ast.BinOp(right, op, left))
        case ast.Call(func=function, args=operands, keywords=[*others, _]):
            yield "a dropped attribute", ast.unparse(ast.Call(function, operands, others))
        case ast.Name(id=name, ctx=ast.Load()) if name in attributes:
            yield "a dropped attribute", repr(attributes[name])
            if isinstance(attributes[name], float):
                yield "a constant off by 1%", f"{text} * 1.01"


def faults_in(formula, attributes):
    source = f"({formula})"
    lines = source.encode().splitlines(keepends=True)
    for node in ast.walk(ast.parse(source, mode="eval")):
        for kind, wrong in spoiled(node, attributes) if isinstance(node, ast.expr) else ():
            before = b"".join([*lines[: node.lineno - 1], lines[node.lineno - 1][: node.col_offset]])
            after = b"".join([lines[node.end_lineno - 1][node.end_col_offset :], *lines[node.end_lineno :]])
            yield kind, f"{before.decode()}({wrong}){after.decode()}"


@contextmanager
def respelled(change):
    compiled = bodies.compiled
    with mock.patch.object(bodies, "compiled", lambda text: compiled(change(text))):
        yield


def lowered_results(example):
    """What the converters alone make of the example, which takes a fraction of a conversion's time."""
    workspace = Workspace(RULES)
    graph = lower(*selected(read_model(example.model), RULES, {}, {}, (), ()), workspace).graph
    decompose_all(graph, workspace)
    feeds = next(samples_of(arguments.samples(example.data), graph)).feeds
    return execute(graph, [feeds[name] for name in graph.input_names], None)


def converted_results(example, file):
    convert(example.model, file, rules=RULES, validate=False)
    return run_program(file, example.data, rules=RULES)[0].values()


def differ(got, want):
    if got.shape != want.shape or want.dtype.kind != "f":
        return not np.array_equal(got, want)
    share = 1e-2 if want.dtype == np.float16 else 1e-3
    typical = np.median(np.abs(want[np.isfinite(want)])) if np.isfinite(want).any() else 0
    return not np.allclose(got, want, rtol=share, atol=share * float(typical) + 1e-6, equal_nan=True)


def is_validated(example):
    try:
        notes = convert(example.model, rules=RULES).notes
    except ValidationError:
        return False
    return not any("gave a wrong result" in note for note in notes)


def trials(example, folder, attributes, file, random):
    """For each fault that matters: its kind, its formula, and whether validation catches it."""
    # Most faults change nothing, and for those in converters the lowered graph shows that.
    results = partial(lowered_results, example) if folder == "onnx" else partial(converted_results, example, file)
    used, faults = {}, {}
    with respelled(lambda text: used.setdefault(text, text)):
        right = results()
    for formula in (text for text in used if as_written(text) in formulas_under(folder)):
        for kind, wrong in faults_in(formula, attributes):
            faults.setdefault(kind, []).append({formula: wrong})
    passes_without_faults = cache(partial(is_validated, example))  # if it needs samples, a refusal proves nothing
    for kind, choices in faults.items():
        for change in random.sample(choices, min(FAULTS_EACH, len(choices))):
            is_caught = None
            with respelled(lambda text, change=change: change.get(text, text)), suppress(ConvkitError, Refusal):
                if any(map(differ, results(), right)) and any(map(differ, converted_results(example, file), right)):
                    is_caught = not is_validated(example)
            if is_caught is not None and passes_without_faults():
                yield kind, *change.values(), is_caught


def in_converters(file):
    for op, converters in sorted(RULES.converters.items()):
        # A private op's rule is its only definition, so its examples test it, and validation cannot.
        for converter in (x for x in converters if not op.startswith(DRAWS) and not x.is_private):
            random, entries = Random(op + SEED), converter.body.examples
            for entry in random.sample(entries, min(FAULTS_EACH, len(entries))):
                example = build_example(converter, entry)
                attributes = converter.newest.attributes
                yield from ((op, *x) for x in trials(example, "onnx", attributes, file, random))


def in_graphs(file):
    """Here a fault may be hidden by the ops that follow it, and may lie in a rewrite."""
    for number in range(GRAPHS):
        case = random_case(random := Random(f"{number}{SEED}"))
        example = SimpleNamespace(model=case.model, data=case.feeds[0])
        for name, folder in (("a converter", "onnx"), ("a rewrite", "rewrites")):
            yield from ((f"graph {number}, {name}", *x) for x in trials(example, folder, {}, file, random))


ON_REQUEST = pytest.mark.skipif("CONVKIT_FAULTS" not in os.environ, reason="it takes a minute; set CONVKIT_FAULTS=1")


@pytest.mark.parametrize(("plant", "least"), [pytest.param(in_converters, 100, marks=ON_REQUEST), (in_graphs, 10)])
def test_validation_catches_planted_faults(plant, least, tmp_path, monkeypatch):
    monkeypatch.setattr(control, "MOST_ITERATIONS", 1000)  # a fault may make a loop endless
    planted, missed = Counter(), []
    for place, kind, formula, is_caught in plant(tmp_path / "model.tflite"):
        planted[kind] += 1
        if not is_caught:
            missed.append(f"{place}, {kind}: {' '.join(formula.split())}")
    print(*missed, f"missed {len(missed)} of {planted.total()}: {dict(planted)}", sep="\n")
    assert planted.total() > least
    assert len(missed) <= 0.05 * planted.total()
