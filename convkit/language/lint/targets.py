"""Checks a target: what it accepts, its traits and its edges."""

import ast
import pkgutil
from collections.abc import Collection
from pathlib import Path
from typing import Literal

from ...ir import NUMPY_TYPES
from ..documents import Text
from ..evaluation import syntax
from ..evaluation.bodies import as_list
from ..specs.ops import OpSpec
from ..specs.parsing import Entry
from ..specs.targets import ENGINE_TRAITS, listed
from .hardware import lint_command, lint_hardware, lint_layouts
from .linter import Linter

_OF_ANY_OP = {"op", "operands", "outputs", "result", "batch"}
_OF_AN_EDGE = {"x", "position", "producer", "consumer", "producers", "consumers", "state"}
_NUMBER_FORMATS = Path(__file__).parents[2] / "npu" / "numbers"  # listed, since importing them would form a cycle


def lint_target(lint: Linter, name: Text, own: Entry) -> None:
    target, lint.line = lint.rules.targets[name], name.line
    lint.among([*as_list(own.get("extends")), *own.get("rewrites_of", [])], lint.rules.targets, "target")
    if own.get("extends") in lint.rules.targets and name in lint.rules.targets[own["extends"]].lineage:
        lint.report(name, f"`{name}` extends itself")
    if not target.is_device and "commands" in target.writes:
        lint.report(name, f"`{name}` writes commands, and so needs `accepts`")
    if "timvx-source" in target.writes and "commands" not in target.writes:
        lint.report(name, f"`{name}` writes `timvx-source`, which reads the constants of `commands`")
    for narrow, wider in own.get("widen", {}).items():
        lint.among([narrow, *wider], NUMPY_TYPES, "type")
    lint.among([*own.get("narrow", {}), *own.get("narrow", {}).values()], NUMPY_TYPES, "type")
    lint.among(own.get("quantize", {}).get("variants", {}).values(), lint.rules.targets, "target")
    lint.among(as_list(own.get("quantize", {}).get("restores")), lint.callables, "macro")
    if number_format := own.get("quantize", {}).get("format"):
        lint.among([number_format], [x.name for x in pkgutil.iter_modules([str(_NUMBER_FORMATS)])], "number format")
    if target.quantize.format and not target.quantize.implied and not target.abstract:
        lint.report(name, f"`{name}` has a number format, and so needs `quantize.implied`")
    if isinstance(layers := own.get("quantize", {}).get("per_channel"), list):
        lint.among(layers, lint.rules.ops, "op")
    if target.quantize.rounding and "tflite" in target.writes and not target.abstract:
        lint.report(name, f"`{name}` has a `rounding`, which a .tflite cannot hold; let it write only `commands`")
    if (
        any(terms.packs for terms in target.accepts.values())
        and "commands" not in target.writes
        and not target.abstract
    ):
        lint.report(name, f"`{name}` packs weights, and so must write `commands`")
    if own.get("oldest_runtime"):
        lint.among([own["oldest_runtime"]], [release.name for release in lint.rules.releases], "release")
    lint.among(own.get("skips", []), [body.name for body in lint.rules.rewrites], "rewrite")
    for kind, form in own.get("quantization", {}).items():
        lint.among([kind], lint.rules.ops, "op")
        lint.among(form.get("types", []), NUMPY_TYPES, "type")
    for key, kernels in (own.get("costs") or {}).get("ops", {}).items():
        lint.line = key.line
        lint.among(listed(key), lint.rules.ops, "op")
        for spec in filter(None, map(lint.rules.ops.get, listed(key))):
            for cost in kernels.values():
                lint.expression(cost, {*spec.operands, *spec.options, "T", "result"})
    lint_hardware(lint, name, own)
    _terms(lint, own, _OF_ANY_OP)
    for trait in own.get("traits", {}).values():
        if isinstance(trait, list) and all(isinstance(item, str) for item in trait):
            _specs(lint, [*trait], also=("input", "output", "constant", "memory"))
        else:
            lint.expression(trait, _OF_ANY_OP)
    for key, terms in own.get("accepts", {}).items():
        _accepted(lint, key, terms, target.traits)
    for rule in filter(None, own.get("edges", {}).values()):
        _edge(lint, rule, target.traits)


def _accepted(lint: Linter, key: Text, terms: Entry | Literal[False], traits: Collection[str]) -> None:
    lint.line = key.line
    if terms is False:
        return
    for spec in _specs(lint, listed(key)):
        names = {*spec.operands, *spec.options, "T", *_OF_ANY_OP}
        _terms(lint, terms, names)
        lint_command(lint, terms, spec, names)
        lint.among(terms.get("traits", {}), [*traits, *ENGINE_TRAITS], "trait")
        lint.among([*terms.get("operands", []), *terms.get("packs", {})], spec.operands, "operand")
        for packing in terms.get("packs", {}).values():
            lint.expression(packing["pack"], names)
            lint.expression(packing["unpack"], {*names, "packed"})
        for part in (terms.get(part) for part in ("traits", "attributes", "as")):
            for value in part.values() if isinstance(part, dict) else ():
                lint.expression(value, names)


def _edge(lint: Linter, rule: Entry, traits: Collection[str]) -> None:
    for value in [*as_list(rule["when"]), rule.get("insert")]:
        lint.expression(value, _OF_AN_EDGE)
        for node in ast.walk(lint.parsed(value) or ast.Pass()):
            if isinstance(node, ast.Attribute) and syntax.dotted_name(node.value) in ("producer", "consumer"):
                lint.line = getattr(value, "line", lint.line)
                lint.among([node.attr], [*traits, *_OF_ANY_OP], "trait")


def _terms(lint: Linter, terms: Entry, names: set[str]) -> None:
    lint.among(terms.get("types", []), NUMPY_TYPES, "type")
    lint_layouts(lint, terms.get("layouts", []))
    lint.expression(terms.get("cycles", 0), {*names, "multiplications"})
    for guard in [*terms.get("needs", {}).values(), *terms.get("needs_quantized", {}).values()]:
        lint.expression(guard, names)


def _specs(lint: Linter, words: list[str], also: Collection[str] = ()) -> list[OpSpec]:
    """The ops with these names, in any letter case."""
    specs = {name.lower(): spec for name, spec in lint.rules.ops.items()}
    lint.among([word for word in words if word.lower() not in [*specs, *also]], lint.rules.ops, "op")
    return [specs[word.lower()] for word in words if word.lower() in specs]
