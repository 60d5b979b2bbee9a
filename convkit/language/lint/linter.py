"""Checks expressions and bodies: their syntax, their names, and the arguments of their calls."""

import ast
import inspect
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from ...errors import nearest
from ..converters import OUTPUT_COUNT, OVERRIDDEN, USED_OUTPUTS, Converter
from ..evaluation import syntax
from ..evaluation.bodies import as_list, bound_by, is_heading
from ..evaluation.functions import FUNCTIONS
from ..evaluation.scope import CONSTANTS, Function
from ..private_names import suffix_of
from ..problems import Problem
from ..rules import Rules
from ..specs.ops import OpSpec
from ..specs.parsing import Entry, bodies_in, texts_in

_FUNCTIONS_OF_PASSES = {
    "precomputed": ["function"],
    "is_declared": ["size", "usual", "axis"],
    "branch": ["condition", "then", "otherwise"],
    "loop": ["condition", "body", "state"],
    "at_hand": ["size"],
    "input_ranks": ["graph"],
    "inexact": ["x"],
    "integer_activations": [],
    "integer_weights": [],
    "left_to_hybrid_kernels": [],
    "target_lists": ["op"],
    "will_be_quantized": [],
    "will_be_tiled": [],
    "device_is_channels_first": [],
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

    @contextmanager
    def overriding(self, parameters: Parameters | None) -> Iterator[None]:
        """Lets a rule call the one that it overrides, if there is one."""
        usual = self.callables
        self.callables = usual | {OVERRIDDEN: parameters} if parameters else usual
        yield
        self.callables = usual

    def macro(self, heading: str, definition: object) -> None:
        macro, at = self.rules.macros.get(syntax.heading_name(heading)), f"{self.file}:{getattr(heading, 'line', 0)}"
        while macro and macro.at != at:
            macro = macro.replaced
        parameters = None
        if macro and macro.replaced:
            with suppress(syntax.BadSyntax):  # which is reported at that macro
                parameters = _of_heading(syntax.parse_heading(macro.replaced.heading)[1])
        with self.overriding(parameters):
            self.function(heading, definition, set())

    def report(self, where: object, message: str, lines_down: int = 0) -> None:
        self.found.append(Problem(self.file, getattr(where, "line", self.line) + lines_down, message))

    def among(self, words: Iterable[object], allowed: Collection[str], what: str) -> None:
        for word in words:
            if word not in allowed:
                self.report(word, f"unknown {what} `{word}`{nearest(str(word), allowed)}")

    def body(self, entry: Entry, outer: set[str], outputs: Collection[str] = ()) -> None:
        self.line = getattr(entry, "line", self.line)
        names = set(outer)
        lets = {}
        for key, value in entry.get("let", {}).items():
            try:
                names.update(bound_by(key))
                lets[key] = value
            except syntax.BadSyntax as error:
                self.report(key, str(error))
        if isinstance(entry.get("match"), dict):
            for subject, patterns in entry["match"].items():
                self.expression(subject, names)
                bound = self.patterns(patterns) or set()
                for name in bound & {name for key in lets for name in bound_by(key)}:
                    self.report(subject, f"`{name}` is both in the pattern and under `let`; rename one")
                names |= bound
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
            if not {"when", "match", "cases"} & set(earlier):
                self.report(case, "this case is never reached: the one before it has no `when`")
        for case in entry.get("cases", []):
            self.body(case, names, outputs)

    def patterns(self, alternatives: object) -> set[str] | None:
        """The names that the alternatives of a `match` bind. None if none of them can be parsed."""
        bound, rules = [], self.rules
        for pattern in as_list(alternatives):
            if tree := self.parsed(pattern):
                names, calls = set(syntax.names_in(tree)), [x for x in ast.walk(tree) if isinstance(x, ast.Call)]
                called = {syntax.dotted_name(call.func) or ast.unparse(call.func) for call in calls}
                self.line = pattern.line
                self._pattern(tree, pattern, is_root=True)
                of_onnx = {name for name in called if name.removeprefix("onnx.") in rules.converters}
                for op in of_onnx - {*rules.ops, *rules.traits}:
                    mend = "patterns match TFLite ops, and `convkit explain` shows which a node becomes"
                    self.report(pattern, f"`{op}` is an ONNX op; {mend}")
                self.among(called - of_onnx, [*rules.ops, *rules.traits], "op or trait")
                for call in calls:
                    if (name := syntax.dotted_name(call.func)) in rules.ops:
                        self.arguments(call, name or "", pattern)
                for name in names & rules.constants.keys():
                    self.report(pattern, f"a pattern cannot read the constant `{name}`; bind a name, and use `when`")
                facts = {fact for op in rules.ops.values() if op.traits & called for fact in op.facts}
                bound.append(names - set(rules.ops) | facts)
        return set.union(*bound) if bound else None

    def _pattern(self, node: ast.expr, where: object, is_root: bool = False) -> None:
        """Reports what could never match, which would leave a rule idle without a word."""
        is_leaf = isinstance(node.value if isinstance(node, ast.Starred) else node, ast.Name)
        if is_leaf or not syntax.names_in(node):
            if is_root:
                self.report(where, "a pattern must start with an op")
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
                self.report(where, f"`{ast.unparse(node)}` cannot be part of a pattern; bind a name, and use `when`")
        for part in parts:
            self._pattern(part, where, is_root and isinstance(node, ast.BoolOp))

    def constant(self, name: str, value: object) -> None:
        self.line = getattr(name, "line", self.line)
        if not name.isidentifier():
            self.report(name, f"`{name}` is not a name")
        elif name in self.callables or name in CONSTANTS:
            self.report(name, f"`{name}` is already a function, macro or op; rename the constant")
        self.expression(value, set())
        needed, pending = set[str](), [name]
        while pending:
            with suppress(syntax.BadSyntax):
                read = set(_read_at_once(syntax.parse(syntax.source_of(self.rules.constants[pending.pop()]))))
                pending += read & self.rules.constants.keys() - needed
                needed |= read
        if name in needed:
            self.report(name, f"the constant `{name}` depends on itself")

    @cached_property
    def _fields(self) -> set[str]:
        """Those that any rule gives to a new record."""
        fields = set[str]()
        for text in (holder[key] for holder, key in texts_in(self.rules.packs) if "record" in holder[key]):
            with suppress(syntax.BadSyntax):
                for call in ast.walk(syntax.parse(text.strip())):
                    if isinstance(call, ast.Call) and syntax.dotted_name(call.func) == "record" and not call.args:
                        fields.update(keyword.arg for keyword in call.keywords if keyword.arg)
        return fields

    def _field(self, name: str, where: object, lines_down: int) -> None:
        if name not in self._fields:
            hint = nearest(name, self._fields) or "; a dot reads a record's field, or names an op as in `onnx.Add`"
            self.report(where, f"no record has a field `{name}`{hint}", lines_down)

    def function(self, heading: str, definition: object, outer: set[str]) -> None:
        if parsed := self._heading(heading):
            self._definition(definition, outer | _parameter_names(parsed[1]))

    def expression(self, value: object, names: set[str]) -> None:
        if tree := self.parsed(value):
            try:
                self._names(tree, names, value)
            except syntax.BadSyntax as error:
                self.report(value, str(error))

    def parsed(self, value: object) -> ast.expr | None:
        try:
            tree = syntax.parse(syntax.source_of(value))
            syntax.check(tree)
        except syntax.BadSyntax as error:
            self.report(value, str(error))
            return None
        return tree

    def arguments(self, call: ast.Call, name: str, where: object) -> None:
        wanted = self.callables[name]
        usage = f"{name}({', '.join([*wanted.positional, '...'] if wanted.takes_more else wanted.positional)})"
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

    def _hint(self, name: str, known: Iterable[str]) -> str:
        if name == OVERRIDDEN:
            return "; only a converter or a macro that overrides one of an earlier pack can call it"
        own = {other.removesuffix(suffix_of(self.file)) for other in known}
        hidden = {other for other in own if syntax.as_written(other) != other}
        if name in map(syntax.as_written, hidden):
            return "; it is private to another file"
        return nearest(name, sorted(own - hidden))

    def _definition(self, definition: object, names: set[str]) -> None:
        if isinstance(definition, dict):
            self.body(definition, names)
            for body in (body for body in bodies_in(definition) if "approximates" in body):
                self.report(
                    body["approximates"], "`approximates` belongs on a converter, a rewrite or one of their cases"
                )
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

    def _names(self, node: ast.AST, names: set[str], where: object) -> None:
        if type(node) is ast.Constant or (type(node) is ast.Name and node.id in names):
            return
        children, rules = syntax.children(node), self.rules
        match node:
            case ast.Name(id=name) if not any(name in x for x in (CONSTANTS, rules.constants, rules.macros, rules.ops)):
                known = sorted(name for name in names if name not in (OUTPUT_COUNT, USED_OUTPUTS))
                hint = (
                    self._hint(name, [*names, *rules.constants]) or f"; the names here are {', '.join(known) or 'none'}"
                )
                self.report(where, f"unknown name `{name}`{hint}", node.lineno - 1)
            case ast.Lambda(args=parameters):
                names = names | _parameter_names(parameters)
            case ast.Attribute(value=owner) if syntax.dotted_name(owner) not in ("producer", "consumer"):
                self._field(node.attr, where, node.lineno - 1)
            case ast.Call(func=ast.Name(id="record")) if "record" not in names and "record" not in rules.macros:
                children = children[1:]
                if len(node.args) > 1 or not (node.args or all(keyword.arg for keyword in node.keywords)):
                    self.report(where, "`record` takes at most one record to copy, and then fields by name")
                for keyword in node.keywords:
                    if keyword.arg:
                        self._field(keyword.arg, where, keyword.lineno - 1)
            case ast.ListComp(generators=loops) | ast.GeneratorExp(generators=loops) | ast.DictComp(generators=loops):
                for loop in loops:
                    self._names(loop.iter, names, where)
                    names = names | set(syntax.target_names(loop.target))
                children = (*children[: -len(loops)], *(test for loop in loops for test in loop.ifs))
            case ast.Call() if name := syntax.dotted_name(node.func) or "":
                if name in self.callables and name not in names:
                    children = children[1:]
                    self.arguments(node, name, where)
                elif (root := name.partition(".")[0]) not in names and root not in rules.constants:
                    children = children[1:]
                    hint = self._hint(name, [*self.callables, *names])
                    self.report(where, f"unknown function, macro or op `{name}`{hint}", node.lineno - 1)
        for child in children:
            self._names(child, names, where)


def _read_at_once(node: ast.AST) -> Iterator[str]:
    """The names in an expression, without those that only a later call of a lambda reads."""
    if isinstance(node, ast.Name):
        yield node.id
    elif not isinstance(node, ast.Lambda):
        for child in syntax.children(node):
            yield from _read_at_once(child)


def _parameter_names(parameters: ast.arguments) -> set[str]:
    return {parameter.arg for parameter in (*parameters.args, parameters.vararg) if parameter}


def _of_heading(parameters: ast.arguments) -> Parameters:
    names = [parameter.arg for parameter in parameters.args]
    return Parameters(names, names[: len(names) - len(parameters.defaults)], (), parameters.vararg is not None)


def _of_function(function: Function) -> Parameters:
    _, *parameters = inspect.signature(function).parameters.values()
    plain = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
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
