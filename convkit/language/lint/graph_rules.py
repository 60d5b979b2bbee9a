"""Checks converters and rewrites."""

import ast
from typing import Any

from ...errors import nearest
from .. import signatures
from ..converters import Converter
from ..evaluation import syntax
from ..evaluation.bodies import as_list
from .linter import Linter


def lint_converter(lint: Linter, converter: Converter) -> None:
    entry = converter.entry
    if not converter.versions:
        op, known = entry["op"], signatures.known_ops()
        namesakes = [other for other in known if other.rpartition(".")[2] == op.rpartition(".")[2]]
        hint = f"; did you mean `{namesakes[0]}`?" if namesakes else nearest(op, known)
        if op in known:
            hint = f" in the opsets from {converter.since} to {converter.until}"
        lint.report(op, f"unknown op `{op}`{hint or '; a private op declares its `inputs` and `outputs`'}")
        return
    lint.body(entry, set(converter.defaults), [output.name for output in converter.newest.outputs])


def lint_rewrite(lint: Linter, entry: dict[str, Any]) -> None:
    bound = []
    lint.among(entry.get("targets", []), lint.rules.targets, "target")
    for pattern in as_list(entry["match"]):
        if tree := lint.parsed(pattern):
            names, calls = set(syntax.names_in(tree)), [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
            called = {syntax.dotted_name(call.func) or "" for call in calls}
            lint.line = pattern.line
            _pattern(lint, tree, pattern, is_root=True)
            of_onnx = {name for name in called if name.removeprefix("onnx.") in lint.rules.converters}
            for op in of_onnx - {*lint.rules.ops, *lint.rules.traits}:
                mend = "patterns match TFLite ops, and `convkit explain` shows which a node becomes"
                lint.report(pattern, f"`{op}` is an ONNX op; {mend}")
            lint.among(called - of_onnx, [*lint.rules.ops, *lint.rules.traits], "op or trait")
            for call in calls:
                if (name := syntax.dotted_name(call.func)) in lint.rules.ops:
                    lint.arguments(call, name or "", pattern)
            facts = {fact for op in lint.rules.ops.values() if op.traits & called for fact in op.facts}
            bound.append(names - set(lint.rules.ops) | facts)
    if bound:
        lint.body(entry, set.union(*bound) | {"result", "integers", "nan_free", "exact"})


def _pattern(lint: Linter, node: ast.expr, where: Any, is_root: bool = False) -> None:
    """Reports what could never match, which would leave a rewrite idle without a word."""
    is_leaf = isinstance(node.value if isinstance(node, ast.Starred) else node, ast.Name)
    if is_leaf or not syntax.names_in(node):
        if is_root:
            lint.report(where, "a pattern must start with an op")
        return
    match node:
        case ast.BoolOp(op=ast.Or(), values=parts):
            pass
        case ast.Call():
            parts = [*node.args, *(keyword.value for keyword in node.keywords)]
        case ast.UnaryOp(op=ast.USub()):
            parts = [node.operand]
        case ast.BinOp(left=left, right=right) | ast.Compare(left=left, comparators=[right]):
            parts = [left, right]
        case _:
            parts = []
            lint.report(where, f"`{ast.unparse(node)}` cannot be part of a pattern; bind a name, and use `when`")
    for part in parts:
        _pattern(lint, part, where, is_root and isinstance(node, ast.BoolOp))
