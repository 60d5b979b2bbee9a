"""Parses expressions, and refuses all of Python's syntax that the rule language does not have."""

import ast
import re
from functools import cache

SYMBOLS: dict[type, str] = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//", ast.Mod: "%", ast.Pow: "**",
    ast.MatMult: "@", ast.BitAnd: "&", ast.BitOr: "|", ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=",
    ast.Gt: ">", ast.GtE: ">=", ast.In: "in", ast.NotIn: "not in", ast.Is: "is", ast.IsNot: "is not",
}  # fmt: skip
_ALWAYS_ALLOWED = {
    *SYMBOLS, ast.Name, ast.List, ast.Tuple, ast.Starred, ast.BinOp, ast.UnaryOp, ast.USub, ast.Not, ast.Invert,
    ast.BoolOp, ast.And, ast.Or, ast.Compare, ast.IfExp, ast.keyword, ast.Subscript, ast.Slice, ast.ListComp,
    ast.GeneratorExp, ast.comprehension, ast.Lambda, ast.arg, ast.Dict, ast.DictComp, ast.Attribute, ast.Call,
}  # fmt: skip
LONGEST_EXPRESSION = 10_000
DEEPEST_NESTING = 100
_NUMBER = r"0|-?[1-9]\d*|-?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?"


class BadSyntax(Exception):
    """The text is not an expression of the rule language."""


def source_of(value: object) -> str:
    """The expression that a YAML value spells: YAML may have taken it for a number, a list or a mapping."""
    if isinstance(value, list):
        return f"[{', '.join(map(source_of, value))}]"
    if isinstance(value, dict):
        keys = [key if re.fullmatch(_NUMBER, key) else repr(key) for key in value]
        return "{" + ", ".join(f"{key}: {source_of(x)}" for key, x in zip(keys, value.values(), strict=True)) + "}"
    return value.strip() if isinstance(value, str) else repr(value)


def as_written(text: str) -> str:
    """The text without the suffixes that keep private names to their files."""
    return re.sub(r"(?<=\w)__[0-9a-f]{8}\b", "", text)


def one_line(value: object) -> str:
    return as_written(" ".join(source_of(value).split()))


@cache
def parse(text: str) -> ast.expr:
    if len(text) > LONGEST_EXPRESSION:
        raise BadSyntax(f"an expression may have at most {LONGEST_EXPRESSION} characters")
    try:
        # The brackets let an expression run over several lines.
        return ast.parse(f"({text}\n)", mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise BadSyntax(f"this is not an expression: {getattr(error, 'msg', error)}") from None


def heading_name(text: str) -> str:
    return text.partition("(")[0].strip()


@cache
def parse_heading(text: str) -> tuple[str, ast.arguments]:
    """The name and the parameters of a heading like `pad(x, before, after=0)`."""
    name, _, rest = text.partition("(")
    function = parse(f"lambda {rest.rstrip().removesuffix(')')}: 0")
    if not (name.strip().isidentifier() and rest.rstrip().endswith(")") and isinstance(function, ast.Lambda)):
        raise BadSyntax("a heading looks like `name(x, y)`")
    return name.strip(), function.args


@cache
def names_in(node: ast.AST) -> tuple[str, ...]:
    """Every name in an expression, as written."""
    if type(node) is ast.Name:
        return (node.id,)
    return tuple([name for part in children(node) for name in names_in(part)])


@cache
def children(node: ast.AST) -> tuple[ast.AST, ...]:
    """Far faster than `ast.iter_child_nodes`, and every run after a change walks all the rules twice."""
    found = []
    for field in node._fields:
        value = getattr(node, field)
        if type(value) is list:
            found += value
        elif isinstance(value, ast.AST) and field != "ctx":
            found.append(value)
    return tuple(filter(None, found))


def dotted_name(node: ast.expr) -> str | None:
    if isinstance(node, ast.Attribute):
        owner = dotted_name(node.value)
        return owner and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def target_names(node: ast.expr) -> list[str]:
    """The names that `a` or `a, (b, c)` binds."""
    if isinstance(node, ast.Tuple | ast.List):
        return [name for element in node.elts for name in target_names(element)]
    if not isinstance(node, ast.Name):
        raise BadSyntax(f"`{ast.unparse(node)}` is not a name")
    return [node.id]


def check(node: ast.AST, depth: int = 0) -> None:
    """Raises BadSyntax unless all of `node` is on the whitelist."""
    if depth > DEEPEST_NESTING:
        raise BadSyntax(f"an expression may nest at most {DEEPEST_NESTING} deep")
    match node:
        case _ if type(node) in _ALWAYS_ALLOWED:
            pass
        case ast.Constant(value=value) if not isinstance(value, int | float | str | None):
            raise BadSyntax(f"`{ast.unparse(node)}` is not a value of the rule language")
        case ast.arguments() if node.kwonlyargs or node.kwarg or node.posonlyargs:
            raise BadSyntax("parameters are plain names, names with defaults, and one `*rest`")
        case _ if type(node) not in (ast.Constant, ast.arguments):
            raise BadSyntax(f"Python's {type(node).__name__} syntax is not part of the rule language")
    for child in children(node):
        check(child, depth + 1)
