"""Turns checked expressions into closures. Nothing is ever handed to Python's own evaluator."""

import ast
from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

from ...ir import Size, Tensor
from . import syntax
from .scope import Context, Function, Lazy, Scope
from .values import OPERATORS, Key, Record, Refusal, Value, as_key, look_up, negation, select, truth

Code: TypeAlias = Callable[[Scope], Any]
_UNREAD = Lazy(lambda _: None)


@cache
def compiled(text: str) -> Code:
    return _compile(syntax.parse(text.strip()))


def items_of(context: Context, value: Value) -> list[Any]:
    """What a loop or a `*` takes from `value`."""
    items = value if type(value) is list else list(context.values(value))
    context.budget.spend(len(items))
    return items


def assign(target: ast.expr, value: Value, scope: Scope) -> None:
    if type(target) is ast.Name:
        scope.names[target.id] = value
        return
    assert isinstance(target, ast.Tuple | ast.List)
    items = items_of(scope.context, value)
    if len(items) != len(target.elts):
        raise Refusal(f"`{ast.unparse(target)}` takes {len(target.elts)} values, not {len(items)}")
    for element, item in zip(target.elts, items, strict=True):
        assign(element, item, scope)


def define(name: str, parameters: ast.arguments, body: Code) -> Callable[[Scope | None], Function]:
    """A function of the rule language, waiting for the scope that it closes over."""
    names = [parameter.arg for parameter in parameters.args]
    rest = parameters.vararg.arg if parameters.vararg else None
    defaults = dict(zip(names[::-1], map(_compile, parameters.defaults[::-1]), strict=False))

    def close(parent: Scope | None) -> Function:
        def call(context: Context, /, *arguments: Value, **keywords: Value) -> object:
            context.budget.spend(10)
            scope = Scope(context, dict(zip(names, arguments, strict=False)), parent)
            if len(arguments) == len(names) and not keywords and not rest:
                return context.budget.nested(body, scope)
            if rest:
                scope.names[rest] = list(arguments[len(names) :])
            for missing in names[len(arguments) :]:
                if missing not in keywords and missing not in defaults:
                    raise Refusal(f"`{syntax.as_written(name)}` needs `{missing}`")
                scope.names[missing] = keywords.pop(missing) if missing in keywords else defaults[missing](scope)
            if keywords or (len(arguments) > len(names) and not rest):
                raise Refusal(f"`{syntax.as_written(name)}` takes only {', '.join(names) or 'nothing'}")
            return context.budget.nested(body, scope)

        return call

    return close


def _compile(node: ast.expr) -> Code:
    match node:
        case ast.Constant(value=value):
            return lambda _: value
        case ast.Name(id=name):
            return _name(name)
        case ast.List(elts=elements) | ast.Tuple(elts=elements):
            return _list(elements)
        case ast.BinOp(left=left, op=op, right=right):
            return _binary(syntax.SYMBOLS[type(op)], _compile(left), _compile(right))
        case ast.Compare():
            return _comparison(node)
        case ast.UnaryOp():
            return _unary(node)
        case ast.BoolOp(op=op, values=operands):
            return _logic(isinstance(op, ast.And), [_compile(operand) for operand in operands])
        case ast.IfExp(test=test, body=body, orelse=orelse):
            return _choice(_compile(test), _compile(body), _compile(orelse))
        case ast.Call():
            return _call(node)
        case ast.Attribute(value=owner, attr=field):
            return _field(_compile(owner), field)
        case ast.Dict():
            return _mapping(node)
        case ast.DictComp(key=key, value=item, generators=loops):
            pairs = _comprehension(ast.ListComp(ast.List([key, item]), loops))
            return lambda scope: {as_key(k): x for k, x in pairs(scope)}
        case ast.Subscript():
            return _subscript(node)
        case ast.ListComp() | ast.GeneratorExp():
            return _comprehension(node)
        case ast.Lambda(args=parameters, body=body):
            return define("lambda", parameters, _compile(body))
    raise syntax.BadSyntax(f"`{ast.unparse(node)}` is not allowed here")


def _name(name: str) -> Code:
    def run(scope: Scope) -> object:
        value = scope.names.get(name, _UNREAD)
        return scope.value(name) if type(value) is Lazy else value

    return run


def _list(elements: list[ast.expr]) -> Code:
    parts = [(True, _compile(e.value)) if isinstance(e, ast.Starred) else (False, _compile(e)) for e in elements]
    match parts:  # most lists are the few arguments of a call, and a loop would double what they cost
        case [(False, a)]:
            return lambda scope: [a(scope)]
        case [(False, a), (False, b)]:
            return lambda scope: [a(scope), b(scope)]

    def run(scope: Scope) -> list[Value]:
        items = []
        for starred, code in parts:
            if starred:
                items += items_of(scope.context, code(scope))
            else:
                items.append(code(scope))
        return items

    return run


def _mapping(node: ast.Dict) -> Code:
    entries = [(key and _compile(key), _compile(value)) for key, value in zip(node.keys, node.values, strict=True)]

    def run(scope: Scope) -> Value:
        mapping: dict[Key, Value] = {}
        for key, value in entries:
            mapping |= {as_key(key(scope)): value(scope)} if key else {**value(scope)}
        scope.context.budget.spend(len(mapping))
        return mapping

    return run


def _field(owner: Code, name: str) -> Code:
    def run(scope: Scope) -> object:
        value = owner(scope)
        if isinstance(value, Tensor | Size | list | str | int | float | None):
            raise TypeError(f"only a record has fields, such as `{name}`")
        return value.field(name) if type(value) is Record else value[name]  # or an end of an edge, with its traits

    return run


def _binary(symbol: str, left: Code, right: Code) -> Code:
    plain = OPERATORS[symbol]
    takes_tensors = symbol not in ("is", "is not", "in", "not in")

    def run(scope: Scope) -> object:
        a, b = left(scope), right(scope)
        if takes_tensors and (type(a) is Tensor or type(b) is Tensor):
            return scope.context.operate(symbol, a, b)
        return plain(scope.context.budget, a, b)

    return run


def _comparison(node: ast.Compare) -> Code:
    sides = [_compile(side) for side in (node.left, *node.comparators)]
    links = [_binary(syntax.SYMBOLS[type(op)], sides[i], sides[i + 1]) for i, op in enumerate(node.ops)]
    return _logic(True, links)


def _unary(node: ast.UnaryOp) -> Code:
    operand = _compile(node.operand)
    if isinstance(node.op, ast.Not):
        return lambda scope: negation(truth(operand(scope)))
    symbol = "negative" if isinstance(node.op, ast.USub) else "~"

    def run(scope: Scope) -> object:
        value = operand(scope)
        if type(value) is Tensor:
            return scope.context.operate(symbol, value)
        return negation(truth(value)) if symbol == "~" else -value

    return run


def _logic(is_and: bool, operands: list[Code]) -> Code:
    if len(operands) == 1:
        return operands[0]
    first, rest = operands[0], _logic(is_and, operands[1:])

    def run(scope: Scope) -> object:
        value = first(scope)
        flag = truth(value)
        if isinstance(flag, Size):
            return select(flag, rest(scope), 0) if is_and else select(flag, 1 if flag is value else value, rest(scope))
        return rest(scope) if flag == is_and else value

    return run


def _choice(test: Code, yes: Code, no: Code) -> Code:
    def run(scope: Scope) -> object:
        flag = truth(test(scope))
        if isinstance(flag, Size):
            return select(flag, yes(scope), no(scope))
        return yes(scope) if flag else no(scope)

    return run


def _call(node: ast.Call) -> Code:
    name = syntax.dotted_name(node.func) or ""
    callee, arguments = _compile(node.func), _list(node.args)
    keywords = [(keyword.arg, _compile(keyword.value)) for keyword in node.keywords]

    def run(scope: Scope) -> object:
        # Called names and value names are separate: only a callable value hides a function.
        function = scope.names.get(name)
        if not callable(function):
            function = scope.context.functions.get(name) or callee(scope)
        if not keywords:
            return function(scope.context, *arguments(scope))
        positional, named = arguments(scope), dict[str, Value]()
        for key, code in keywords:
            named.update(code(scope) if key is None else {key: code(scope)})
        return function(scope.context, *positional, **named)

    return run


def _subscript(node: ast.Subscript) -> Code:
    def key(part: ast.expr) -> Code:
        if not isinstance(part, ast.Slice):
            return _compile(part)
        return _list([limit or ast.Constant(None) for limit in (part.lower, part.upper, part.step)])

    parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
    target, keys, is_slice = _compile(node.value), [key(part) for part in parts], isinstance(parts[0], ast.Slice)

    def run(scope: Scope) -> object:
        value = target(scope)
        if type(value) is Tensor:
            return scope.context.call("subscript", value, [code(scope) for code in keys])
        if len(keys) > 1:
            raise TypeError("only a tensor takes several indices")
        if is_slice:
            scope.context.budget.spend(len(value))
            return value[slice(*keys[0](scope))]
        return look_up(value, keys[0](scope)) if isinstance(value, dict) else value[keys[0](scope)]

    return run


def _comprehension(node: ast.ListComp | ast.GeneratorExp) -> Code:
    element = _compile(node.elt)
    loops = [(loop.target, _compile(loop.iter), [_compile(test) for test in loop.ifs]) for loop in node.generators]

    def collect(outer: Scope, level: int, results: list[Value]) -> list[Value]:
        target, source, tests = loops[level]
        scope = Scope(outer.context, {}, outer)
        for item in items_of(outer.context, source(outer)):
            assign(target, item, scope)
            for test in tests:
                if not truth(test(scope)):
                    break
            else:
                if level + 1 < len(loops):
                    collect(scope, level + 1, results)
                else:
                    results.append(element(scope))
        return results

    return lambda scope: collect(scope, 0, [])
