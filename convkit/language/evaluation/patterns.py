"""Compiles the pattern of a `match` into a matcher over the lowered graph."""

import ast
import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple, TypeAlias

from ...ir import Op, Tensor
from ..specs.ops import OpSpec
from . import syntax
from .expressions import compiled
from .scope import Context, Scope
from .values import Value

_ROUNDING = 2e-6  # how far, relatively, a constant may be from the number in a pattern
_HALF_ROUNDING = 2**-11


class Match(NamedTuple):
    names: dict[str, Any]
    ops: tuple[Op, ...]
    context: Context


Matcher: TypeAlias = Callable[[Tensor | None, Match], Iterator[Match]]


class Pattern(NamedTuple):
    kinds: list[str]  # of the root
    needs: list[frozenset[str]]  # for a quick no: the root must read an op of each of these sets
    matcher: Callable[[], Matcher]  # made on first use, which most patterns never get
    names: list[str]


class Patterns:
    """Compiles patterns. A matcher keeps no context, so it serves any graph under the same rules."""

    def __init__(self, context: Context) -> None:
        self.table, self.operators, self.context = context.table, context.operators, context
        self._by_trait: dict[str, list[str]] = {}
        for name, op in self.table.items():
            for trait in op.traits:
                self._by_trait.setdefault(trait, []).append(name)

    def compile(self, text: str) -> Pattern:
        tree = syntax.parse(text.strip())
        _, operands, keywords = self._parts(tree)
        needs = [self._roots(operand) for operand in (*operands, *(keyword.value for keyword in keywords))]
        names = [name for name in syntax.names_in(tree) if name not in self.table]
        matcher = cache(lambda: self._matcher(tree))
        return Pattern(self._roots(tree), [frozenset(kinds) for kinds in needs if kinds], matcher, names)

    def _roots(self, node: ast.expr) -> list[str]:
        """The ops that a piece of a pattern can match; none if it asks for no op."""
        if not isinstance(node, ast.BoolOp):
            return self._kinds(self._parts(node)[0])
        alternatives = [self._roots(value) for value in node.values]
        return list(dict.fromkeys(kind for kinds in alternatives for kind in kinds)) if all(alternatives) else []

    def _kinds(self, name: str) -> list[str]:
        return [name] if name in self.table else self._by_trait.get(name, [])

    def _parts(self, node: ast.expr) -> tuple[str, list[ast.expr], list[ast.keyword]]:
        """The op or trait that a piece of a pattern asks for, if any, with its operands and options."""
        if _is_literal(node):
            return "", [], []
        match node:
            case ast.Call(func=ast.Name(id=name)):
                return name, node.args, node.keywords
            case ast.BinOp(left=left, op=op, right=right) | ast.Compare(left=left, ops=[op], comparators=[right]):
                return self.operators.get(syntax.SYMBOLS[type(op)], {}).get("match", ""), [left, right], []
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return self.operators.get("negative", {}).get("match", ""), [operand], []
        return "", [], []

    def _matcher(self, node: ast.expr) -> Matcher:
        if isinstance(node, ast.Name):
            return lambda tensor, match: _bound(match, node.id, tensor)
        if isinstance(node, ast.BoolOp):
            choices = [self._matcher(value) for value in node.values]
            return lambda tensor, match: (found for choice in choices for found in choice(tensor, match))
        if _is_literal(node):
            wanted = self._literal(node)
            return lambda tensor, match: iter([match] if _holds_constant(tensor, wanted) else [])
        name, operands, keywords = self._parts(node)
        kinds = set(self._kinds(name))
        rest = ast.unparse(operands[-1].value) if operands and isinstance(operands[-1], ast.Starred) else None
        matchers = [self._matcher(operand) for operand in (operands[:-1] if rest else operands)]
        operand_names = {name for kind in kinds for name in self.table[kind].operands}
        named = {keyword.arg: self._matcher(keyword.value) for keyword in keywords if keyword.arg in operand_names}
        options = self._options([keyword for keyword in keywords if keyword.arg not in named])

        def match_op(tensor: Tensor | None, match: Match) -> Iterator[Match]:
            op = tensor.producer if tensor else None
            # An op with several results matches only by its name, and only as the root.
            if op is None or op.kind not in kinds or (len(op.outputs) > 1 and (match.ops or name != op.kind)):
                return
            spec, extra = match.context.table[op.kind], op.inputs[len(matchers) :]
            others = {} if rest else dict(zip(list(spec.operands)[len(matchers) :], extra, strict=False))
            if (
                len(op.inputs) < len(matchers)
                or not named.keys() <= others.keys()
                or (spec.variadic and extra and not rest)
            ):
                return
            inputs = [*op.inputs[: len(matchers)], *map(others.pop, named)]
            names = match.names | ({rest: extra} if rest else {})
            if name != op.kind:  # the name of a trait calls the op that had it
                names |= {name: match.context.functions[op.kind], **spec.facts}
            for settled in options(spec, op, others, Match(names, (*match.ops, op), match.context)):
                yield from _in_turn([*matchers, *named.values()], inputs, settled)
                if "commutative" in spec.traits and op.inputs[0] is not op.inputs[1]:
                    other = dict(zip(op.inputs, op.inputs[::-1], strict=True))
                    yield from _in_turn([*matchers, *named.values()], [other[x] for x in inputs], settled)

        return match_op

    def _options(self, keywords: list[ast.keyword]) -> Callable[..., Iterator[Match]]:
        """An option is bound to a name, equals a literal, goes to `**others`, or else must have its default."""
        bound = {k.arg: k.value.id for k in keywords if isinstance(k.value, ast.Name)}
        literals = {k.arg: self._literal(k.value) for k in keywords if k.arg not in bound}

        def match_options(spec: OpSpec, op: Op, operands: dict[str, Value], match: Match) -> Iterator[Match]:
            others = dict(operands)
            if None not in bound and any(operands.values()):
                return
            for key, value in op.options.items():
                if key in bound:
                    if match.names.setdefault(bound[key], value) != value:
                        return
                elif key not in literals and None in bound:
                    others[key] = value
                elif value != literals.get(key, spec.options[key]):
                    return
            yield from _bound(match, bound[None], others) if None in bound else (match,)

        return match_options

    def _literal(self, node: ast.expr) -> Any:
        return compiled(ast.unparse(node))(Scope(self.context, {}))


def _is_literal(node: ast.expr) -> bool:
    return not syntax.names_in(node)


def _bound(match: Match, name: str, value: object) -> Iterator[Match]:
    if name not in match.names:
        yield Match(match.names | {name: value}, match.ops, match.context)
    elif match.names[name] is value or (not isinstance(value, Tensor) and match.names[name] == value):
        yield match


def _in_turn(matchers: list[Matcher], inputs: list[Tensor | None], match: Match) -> Iterator[Match]:
    if not matchers:
        yield match
        return
    for partial in matchers[0](inputs[0], match):
        yield from _in_turn(matchers[1:], inputs[1:], partial)


def _holds_constant(tensor: Tensor | None, wanted: Any) -> bool:
    if tensor is None or not tensor.is_constant:
        return tensor is None and wanted is None
    if isinstance(wanted, list):
        return tensor.shape[:1] == (len(wanted),) and tensor.data.tolist() == wanted
    if wanted is None or tensor.count != 1:
        return False
    # Exact numbers must match exactly, or else `x * 1` would swallow a small scale.
    tolerance = 0 if wanted * 2 == int(wanted * 2) else _HALF_ROUNDING if tensor.declared == "f16" else _ROUNDING
    return math.isclose(tensor.data.item(), wanted, rel_tol=tolerance)
