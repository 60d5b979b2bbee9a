"""Checks every expression of a rule set: its syntax, its names, and the arguments of its calls."""

import ast
import inspect
from collections.abc import Collection, Iterable
from itertools import pairwise
from typing import Any, NamedTuple

from ..errors import nearest
from ..graph import NUMPY_TYPES
from . import signatures, syntax
from .bodies import as_list, bound_by, is_heading
from .converters import OUTPUT_COUNT, Converter
from .functions import FUNCTIONS
from .problems import Problem
from .rules import Document, Rules
from .scope import CONSTANTS
from .table import OpSpec
from .targets import listed

_OP_EXPRESSIONS = (
    "shape",
    "shapes",
    "dtype",
    "requires",
    "unchanged_when",
    "value",
    "on_sizes",
    "bounds",
    "one_by_one",
)
_OP_EXPRESSIONS_AFTER = ("version", "index_limit", "means")
_OF_ANY_OP = {"op", "operands", "outputs", "result"}
_OF_AN_EDGE = {"x", "position", "producer", "consumer", "producers", "consumers", "state"}
_ENGINE_TRAITS = ("max_batch", "pad_input_to", "alignment")
_CONTROL_FUNCTIONS = {
    "branch": ["condition", "then", "otherwise"],
    "loop": ["condition", "body", "state"],
    "at_hand": ["size"],
    "input_ranks": ["graph"],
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
        self.callables |= {name: Parameters(names, names) for name, names in _CONTROL_FUNCTIONS.items()}
        self.callables |= {name: _of_op(spec) for name, spec in rules.ops.items()}
        for op, (converter, *_) in rules.converters.items():
            if converter.versions:
                self.callables[op if "." in op else f"onnx.{op}"] = _of_converter(converter)

    def problems(self, documents: list[Document]) -> list[Problem]:
        for document in (document for pack in self.rules.packs for document in pack):
            self.file = document["file"]
            for heading in document.get("macros", {}):
                if parsed := self._heading(heading):
                    self.callables[parsed[0]] = _of_heading(parsed[1])
        converters = {id(c.entry): c for by_op in self.rules.converters.values() for c in by_op}
        for document in documents:
            self.file = document["file"]
            for heading, definition in document.get("macros", {}).items():
                self._function(heading, definition, set())
            for entry in document.get("converters", []):
                self._converter(converters[id(entry)])
            for entry in document.get("rewrites", []):
                self._rewrite(entry)
            for name, entry in document.get("ops", {}).items():
                self._op(name, entry)
            for name, entry in document.get("quantization", {}).items():
                self._quantization(name, entry)
            for operator in document.get("operators", {}).values():
                self._among(as_list(operator.get("emit")), self.callables, "macro or op")
                self._among(as_list(operator.get("match")), self.rules.ops, "op")
            for name, entry in document.get("targets", {}).items():
                self._target(name, entry)
        return self.found

    def _report(self, where: Any, message: str, lines_down: int = 0) -> None:
        self.found.append(Problem(self.file, getattr(where, "line", self.line) + lines_down, message))

    def _among(self, words: Iterable[Any], allowed: Collection[str], what: str) -> None:
        for word in words:
            if word not in allowed:
                self._report(word, f"unknown {what} `{word}`{nearest(str(word), allowed)}")

    def _converter(self, converter: Converter) -> None:
        entry = converter.entry
        if not converter.versions:
            op, known = entry["op"], signatures.known_ops()
            namesakes = [other for other in known if other.rpartition(".")[2] == op.rpartition(".")[2]]
            hint = f"; did you mean `{namesakes[0]}`?" if namesakes else nearest(op, known)
            if op in known:
                hint = f" in the opsets from {converter.since} to {converter.until}"
            self._report(op, f"unknown op `{op}`{hint or '; a private op declares its `inputs` and `outputs`'}")
            return
        self._body(entry, set(converter.defaults), [output.name for output in converter.newest.outputs])

    def _rewrite(self, entry: dict[str, Any]) -> None:
        bound = []
        self._among(entry.get("targets", []), self.rules.targets, "target")
        for pattern in as_list(entry["match"]):
            if tree := self._parsed(pattern):
                names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
                called = {syntax.dotted_name(node.func) or "" for node in ast.walk(tree) if isinstance(node, ast.Call)}
                self.line = pattern.line
                self._pattern(tree, pattern, is_root=True)
                of_onnx = {name for name in called if name.removeprefix("onnx.") in self.rules.converters}
                for op in of_onnx - {*self.rules.ops, *self.rules.traits}:
                    mend = "patterns match TFLite ops, and `convkit explain` shows which a node becomes"
                    self._report(pattern, f"`{op}` is an ONNX op; {mend}")
                self._among(called - of_onnx, [*self.rules.ops, *self.rules.traits], "op or trait")
                for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
                    if (name := syntax.dotted_name(call.func)) in self.rules.ops:
                        self._arguments(call, name or "", pattern)
                facts = {fact for op in self.rules.ops.values() if op.traits & called for fact in op.entry["facts"]}
                bound.append(names - set(self.rules.ops) | facts)
        if bound:
            self._body(entry, set.union(*bound) | {"result", "integers"})

    def _pattern(self, node: ast.expr, where: Any, is_root: bool = False) -> None:
        """Reports what could never match, which would leave a rewrite idle without a word."""
        is_leaf = isinstance(node.value if isinstance(node, ast.Starred) else node, ast.Name)
        if is_leaf or not any(isinstance(inner, ast.Name) for inner in ast.walk(node)):
            if is_root:
                self._report(where, "a pattern must start with an op")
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
                self._report(where, f"`{ast.unparse(node)}` cannot be part of a pattern; bind a name, and use `when`")
        for part in parts:
            self._pattern(part, where, is_root and isinstance(node, ast.BoolOp))

    def _op(self, name: Any, own: dict[str, Any]) -> None:
        spec, self.line = self.rules.ops[name], name.line
        self._among(own.get("traits", []), self.rules.traits, "trait")
        self._among(own.get("types", []), NUMPY_TYPES, "type")
        self._among(spec.operands.values(), [*NUMPY_TYPES, "T", "index", "state", "any"], "operand type")
        names = {*spec.operands, *spec.options, "T", "integers"}
        self._among(own.get("defaults", {}), spec.operands, "operand")
        self._among(own.get("fields", {}), spec.options, "option")
        for role in ("follows", "axis", "per_axis", "regroups", "permutes"):
            self._among(as_list(spec.layout.get(role)), names, "operand or option")
        if not {"shape", "shapes", "means"} & set(spec.entry):
            self._report(name, f"`{name}` needs a `shape`, or a trait or `means` that gives it one")
        inherited = [key for key in spec.entry if key not in own]
        for key in (*_OP_EXPRESSIONS, *_OP_EXPRESSIONS_AFTER):
            for value in as_list(spec.entry.get(key)) if key == "requires" else [spec.entry.get(key)]:
                # What a trait gives is reported at the op, which is in this file.
                text = str(syntax.source_of(value)) if key in inherited else value
                self._expression(text, names | {"result"} if key in _OP_EXPRESSIONS_AFTER else names)
        for value in [*spec.entry["defaults"].values(), spec.layout.get("when")]:
            self._expression(value, names)

    def _quantization(self, name: Any, form: dict[str, Any]) -> None:
        self.line = name.line
        self._among([name], self.rules.ops, "op")
        if spec := self.rules.ops.get(name):
            types = spec.entry["quantized"].get("types")
            if types is None:
                self._report(name, f"the quantization of `{name}` needs `types`")
            self._among(form.get("types", []), NUMPY_TYPES, "type")
            self._among([*form.get("narrow", []), *form.get("hybrid", {})], spec.operands, "operand")
            self._among(as_list(form.get("transposed_by")), spec.options, "option")
            for key in ("scale", "bias"):
                if isinstance(form.get(key), dict) and set(form[key]) != set(types or ()):
                    self._report(name, f"`{key}` needs one entry for each of `types`")
            self._expression(form.get("version"), {*spec.operands, *spec.options, "T", "result"})

    def _target(self, name: Any, own: dict[str, Any]) -> None:
        target, self.line = self.rules.targets[name], name.line
        self._among(as_list(own.get("extends")), self.rules.targets, "target")
        if own.get("extends") in self.rules.targets and name in self.rules.targets[own["extends"]]["lineage"]:
            self._report(name, f"`{name}` extends itself")
        if "accepts" not in target and set(target.get("writes", ())) - {"tflite"}:
            self._report(name, f"`{name}` writes commands, and so needs `accepts`")
        if "timvx-source" in target.get("writes", ()) and "commands" not in target["writes"]:
            self._report(name, f"`{name}` writes `timvx-source`, which reads the constants of `commands`")
        for narrow, wider in own.get("widen", {}).items():
            self._among([narrow, *wider], NUMPY_TYPES, "type")
        self._among(own.get("quantize", {}).get("variants", {}).values(), self.rules.targets, "target")
        self._among(own.get("skips", []), [body.entry["name"] for body in self.rules.rewrites], "rewrite")
        for kind, form in own.get("quantization", {}).items():
            self._among([kind], self.rules.ops, "op")
            self._among(form.get("types", []), NUMPY_TYPES, "type")
        self._terms(own, _OF_ANY_OP)
        for trait in own.get("traits", {}).values():
            if isinstance(trait, list) and all(isinstance(item, str) for item in trait):
                self._specs([*trait], also=("input", "output", "constant", "memory"))
            else:
                self._expression(trait, _OF_ANY_OP)
        for key, terms in own.get("accepts", {}).items():
            self.line = key.line
            for spec in self._specs(listed(key)) if terms is not False else ():
                names = {*spec.operands, *spec.options, "T", *_OF_ANY_OP}
                self._terms(terms, names)
                self._among(terms.get("traits", {}), [*target.get("traits", {}), *_ENGINE_TRAITS], "trait")
                self._among(terms.get("operands", []), spec.operands, "operand")
                for part in (terms.get(part) for part in ("traits", "attributes", "as")):
                    for value in part.values() if isinstance(part, dict) else ():
                        self._expression(value, names)
        for rule in filter(None, own.get("edges", {}).values()):
            for value in [*as_list(rule["when"]), rule.get("insert")]:
                self._expression(value, _OF_AN_EDGE)
                for node in ast.walk(self._parsed(value) or ast.Pass()):
                    if isinstance(node, ast.Attribute) and syntax.dotted_name(node.value) in ("producer", "consumer"):
                        self.line = getattr(value, "line", self.line)
                        self._among([node.attr], [*target.get("traits", {}), *_OF_ANY_OP], "trait")

    def _terms(self, terms: dict[str, Any], names: set[str]) -> None:
        self._among(terms.get("types", []), NUMPY_TYPES, "type")
        for guard in [*terms.get("needs", {}).values(), *terms.get("needs_quantized", {}).values()]:
            self._expression(guard, names)

    def _specs(self, words: list[str], also: Collection[str] = ()) -> list[OpSpec]:
        """The ops with these names, in any letter case."""
        specs = {name.lower(): spec for name, spec in self.rules.ops.items()}
        self._among([word for word in words if word.lower() not in [*specs, *also]], self.rules.ops, "op")
        return [specs[word.lower()] for word in words if word.lower() in specs]

    def _body(self, entry: dict[str, Any], outer: set[str], outputs: Collection[str] = ()) -> None:
        self.line = getattr(entry, "line", self.line)
        names = set(outer)
        lets = {}
        for key, value in entry.get("let", {}).items():
            try:
                names.update(bound_by(key))
                lets[key] = value
            except syntax.BadSyntax as error:
                self._report(key, str(error))
        for key, value in lets.items():
            if is_heading(key):
                self._function(key, value, names)
            else:
                self._definition(value, names - set(bound_by(key)))
        self._among(as_list(entry.get("ignores")), outer, "input or attribute")
        emit = entry.get("emit")
        if isinstance(emit, dict):
            self._among(emit, outputs, "output")
        emitted = emit.values() if isinstance(emit, dict) else [emit]
        for value in [*(x for key in ("when", "requires", "grows") for x in as_list(entry.get(key))), *emitted]:
            self._expression(value, names)
        for earlier, case in pairwise(entry.get("cases", [])):
            if not {"when", "cases"} & set(earlier):
                self._report(case, "this case is never reached: the one before it has no `when`")
        for case in entry.get("cases", []):
            self._body(case, names, outputs)

    def _definition(self, definition: Any, names: set[str]) -> None:
        if isinstance(definition, dict):
            self._body(definition, names)
        else:
            self._expression(definition, names)

    def _heading(self, heading: str) -> tuple[str, ast.arguments] | None:
        try:
            parsed = syntax.parse_heading(heading)
            syntax.check(parsed[1])
        except syntax.BadSyntax as error:
            self._report(heading, str(error))
            return None
        return parsed

    def _function(self, heading: str, definition: Any, outer: set[str]) -> None:
        if parsed := self._heading(heading):
            self._definition(definition, outer | _parameter_names(parsed[1]))

    def _parsed(self, value: Any) -> ast.expr | None:
        try:
            tree = syntax.parse(syntax.source_of(value))
            syntax.check(tree)
        except syntax.BadSyntax as error:
            self._report(value, str(error))
            return None
        return tree

    def _expression(self, value: Any, names: set[str]) -> None:
        if tree := self._parsed(value):
            try:
                self._names(tree, names, value)
            except syntax.BadSyntax as error:
                self._report(value, str(error))

    def _names(self, node: ast.AST, names: set[str], where: Any) -> None:
        children = list(ast.iter_child_nodes(node))
        match node:
            case ast.Name(id=name) if not any(name in x for x in (names, CONSTANTS, self.rules.macros, self.rules.ops)):
                known = sorted(name for name in names if name != OUTPUT_COUNT)
                hint = nearest(name, names) or f"; the names here are {', '.join(known) or 'none'}"
                self._report(where, f"unknown name `{name}`{hint}", node.lineno - 1)
            case ast.Lambda(args=parameters):
                names = names | _parameter_names(parameters)
            case ast.ListComp(elt=element, generators=loops) | ast.GeneratorExp(elt=element, generators=loops):
                for loop in loops:
                    self._names(loop.iter, names, where)
                    names = names | set(syntax.target_names(loop.target))
                children = [element, *(test for loop in loops for test in loop.ifs)]
            case ast.Call():
                children.remove(node.func)
                name = syntax.dotted_name(node.func) or ""
                if name not in names and name not in self.callables:
                    hint = nearest(name, self.callables)
                    self._report(where, f"unknown function, macro or op `{name}`{hint}", node.lineno - 1)
                elif name not in names:
                    self._arguments(node, name, where)
        for child in children:
            self._names(child, names, where)

    def _arguments(self, call: ast.Call, name: str, where: Any) -> None:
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
            self._report(where, message, call.lineno - 1)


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
    required = [name for name in spec.operands if name not in spec.entry["defaults"] and name != spec.variadic]
    required += [name for name, default in spec.options.items() if default is None]
    return Parameters(list(spec.operands), required, spec.options, spec.variadic is not None)


def _of_converter(converter: Converter) -> Parameters:
    inputs = converter.newest.inputs
    required = [formal.name for formal in inputs if not formal.is_optional and not formal.is_variadic]
    keywords = [*converter.newest.attributes, OUTPUT_COUNT]
    return Parameters([formal.name for formal in inputs], required, keywords, any(p.is_variadic for p in inputs))
