"""Checks expressions and bodies: their syntax, their names, and the arguments of their calls."""

import ast
import inspect
from collections.abc import Collection, Iterable
from itertools import pairwise
from typing import Any, NamedTuple

from ...errors import nearest
from ..converters import OUTPUT_COUNT, Converter
from ..evaluation import syntax
from ..evaluation.bodies import as_list, bound_by, is_heading
from ..evaluation.functions import FUNCTIONS
from ..evaluation.scope import CONSTANTS
from ..problems import Problem
from ..rules import Rules
from ..specs.ops import OpSpec

_FUNCTIONS_OF_PASSES = {
    "is_declared": ["size", "usual", "axis"],
    "branch": ["condition", "then", "otherwise"],
    "loop": ["condition", "body", "state"],
    "at_hand": ["size"],
    "input_ranks": ["graph"],
    "inexact": ["x"],
}


class Parameters(NamedTuple):
    positional: list[str]
    required: list[str]
    keywords: Collection[str] = ()
    takes_more: bool = False


class Linter:
    def __init__(self, rules: Rules) -> None:
        self.rules, self.file, self.line = rules, "", 1
        self.found: list[Problem] = []
        self.callables = {name: _of_function(function) for name, function in FUNCTIONS.items()}
        self.callables |= {name: Parameters(names, names) for name, names in _FUNCTIONS_OF_PASSES.items()}
        self.callables |= {name: _of_op(spec) for name, spec in rules.ops.items()}
        for op, (converter, *_) in rules.converters.items():
            if converter.versions:
                self.callables[op if "." in op else f"onnx.{op}"] = _of_converter(converter)
        for document in (document for pack in rules.packs for document in pack):
            self.file = document["file"]
            for heading in document.get("macros", {}):
                if parsed := self._heading(heading):
                    self.callables[parsed[0]] = _of_heading(parsed[1])

    def report(self, where: Any, message: str, lines_down: int = 0) -> None:
        self.found.append(Problem(self.file, getattr(where, "line", self.line) + lines_down, message))

    def among(self, words: Iterable[Any], allowed: Collection[str], what: str) -> None:
        for word in words:
            if word not in allowed:
                self.report(word, f"unknown {what} `{word}`{nearest(str(word), allowed)}")

    def body(self, entry: dict[str, Any], outer: set[str], outputs: Collection[str] = ()) -> None:
        self.line = getattr(entry, "line", self.line)
        names = set(outer)
        lets = {}
        for key, value in entry.get("let", {}).items():
            try:
                names.update(bound_by(key))
                lets[key] = value
            except syntax.BadSyntax as error:
                self.report(key, str(error))
        for key, value in lets.items():
            if is_heading(key):
                self.function(key, value, names)
            else:
                self._definition(value, names - set(bound_by(key)))
        self.among(as_list(entry.get("ignores")), outer, "input or attribute")
        emit = entry.get("emit")
        if isinstance(emit, dict):
            self.among(emit, outputs, "output")
        emitted = emit.values() if isinstance(emit, dict) else [emit]
        for value in [*(x for key in ("when", "requires", "grows") for x in as_list(entry.get(key))), *emitted]:
            self.expression(value, names)
        for earlier, case in pairwise(entry.get("cases", [])):
            if not {"when", "cases"} & set(earlier):
                self.report(case, "this case is never reached: the one before it has no `when`")
        for case in entry.get("cases", []):
            self.body(case, names, outputs)

    def function(self, heading: str, definition: Any, outer: set[str]) -> None:
        if parsed := self._heading(heading):
            self._definition(definition, outer | _parameter_names(parsed[1]))

    def expression(self, value: Any, names: set[str]) -> None:
        if tree := self.parsed(value):
            try:
                self._names(tree, names, value)
            except syntax.BadSyntax as error:
                self.report(value, str(error))

    def parsed(self, value: Any) -> ast.expr | None:
        try:
            tree = syntax.parse(syntax.source_of(value))
            syntax.check(tree)
        except syntax.BadSyntax as error:
            self.report(value, str(error))
            return None
        return tree

    def arguments(self, call: ast.Call, name: str, where: Any) -> None:
        wanted = self.callables[name]
        usage = f"{name}({', '.join([*wanted.positional, *['...'] * wanted.takes_more])})"
        allowed = [*wanted.positional, *wanted.keywords]
        keywords = [keyword.arg for keyword in call.keywords]
        count = sum(not isinstance(argument, ast.Starred) for argument in call.args)
        messages = [f"`{name}` has no `{k}`{nearest(k, allowed)}" for k in keywords if k and k not in allowed]
        if count > len(wanted.positional) and not wanted.takes_more:
            messages.append(f"too many arguments: `{usage}` takes {len(wanted.positional)}, not {count}")
        if count == len(call.args) and None not in keywords and not messages:
            given = [*wanted.positional[:count], *keywords]
            messages += [f"`{usage}` needs `{missing}`" for missing in wanted.required if missing not in given]
        for message in messages:
            self.report(where, message, call.lineno - 1)

    def _definition(self, definition: Any, names: set[str]) -> None:
        if isinstance(definition, dict):
            self.body(definition, names)
        else:
            self.expression(definition, names)

    def _heading(self, heading: str) -> tuple[str, ast.arguments] | None:
        try:
            parsed = syntax.parse_heading(heading)
            syntax.check(parsed[1])
        except syntax.BadSyntax as error:
            self.report(heading, str(error))
            return None
        return parsed

    def _names(self, node: ast.AST, names: set[str], where: Any) -> None:
        if type(node) is ast.Constant or (type(node) is ast.Name and node.id in names):
            return
        children = syntax.children(node)
        match node:
            case ast.Name(id=name) if not any(name in x for x in (CONSTANTS, self.rules.macros, self.rules.ops)):
                known = sorted(name for name in names if name != OUTPUT_COUNT)
                hint = nearest(name, names) or f"; the names here are {', '.join(known) or 'none'}"
                self.report(where, f"unknown name `{name}`{hint}", node.lineno - 1)
            case ast.Lambda(args=parameters):
                names = names | _parameter_names(parameters)
            case ast.ListComp(elt=element, generators=loops) | ast.GeneratorExp(elt=element, generators=loops):
                for loop in loops:
                    self._names(loop.iter, names, where)
                    names = names | set(syntax.target_names(loop.target))
                children = (element, *(test for loop in loops for test in loop.ifs))
            case ast.Call():
                children = children[1:]
                name = syntax.dotted_name(node.func) or ""
                if name not in names and name not in self.callables:
                    hint = nearest(name, self.callables)
                    self.report(where, f"unknown function, macro or op `{name}`{hint}", node.lineno - 1)
                elif name not in names:
                    self.arguments(node, name, where)
        for child in children:
            self._names(child, names, where)


def _parameter_names(parameters: ast.arguments) -> set[str]:
    return {parameter.arg for parameter in (*parameters.args, parameters.vararg) if parameter}


def _of_heading(parameters: ast.arguments) -> Parameters:
    names = [parameter.arg for parameter in parameters.args]
    return Parameters(names, names[: len(names) - len(parameters.defaults)], (), parameters.vararg is not None)


def _of_function(function: Any) -> Parameters:
    _, *parameters = inspect.signature(function).parameters.values()
    plain = [p for p in parameters if p.kind is not p.VAR_POSITIONAL]
    return Parameters([p.name for p in plain], [p.name for p in plain if p.default is p.empty], (), plain != parameters)


def _of_op(spec: OpSpec) -> Parameters:
    required = [name for name in spec.operands if name not in spec.defaults and name != spec.variadic]
    required += [name for name, default in spec.options.items() if default is None]
    return Parameters(list(spec.operands), required, spec.options, spec.variadic is not None)


def _of_converter(converter: Converter) -> Parameters:
    inputs = converter.newest.inputs
    required = [formal.name for formal in inputs if not formal.is_optional and not formal.is_variadic]
    keywords = [*converter.newest.attributes, OUTPUT_COUNT]
    return Parameters([formal.name for formal in inputs], required, keywords, any(p.is_variadic for p in inputs))
