"""Bodies: `let`, `when`, `requires`, and `emit` or `cases`. Converters, macros and rewrites all have one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

from ...ir import Size, Undecided
from . import syntax
from .expressions import Code, assign, compiled, define
from .scope import Function, Lazy, Scope
from .values import Invalid, Refusal, truth


def as_list(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def evaluate(value: Any, scope: Scope) -> Any:
    """The value of an expression, as YAML gave it."""
    text = value if type(value) is str else syntax.source_of(value)
    try:
        return compiled(text)(scope)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise Refusal(f"`{syntax.one_line(text)}` fails: {error}") from error


def holds(guard: Any, scope: Scope) -> bool:
    """Whether a guard is true at every size."""
    try:
        return truth(evaluate(guard, scope)) is True
    except Undecided:
        return False


def require(conditions: Any, scope: Scope, subject: Callable[[], str]) -> None:
    """Checks what the source model must satisfy in order to run at all."""
    for condition in as_list(conditions):
        flag = truth(evaluate(condition, scope))
        if isinstance(flag, Size):
            scope.context.require(flag)
        elif not flag:
            raise Invalid(f"{subject()} requires `{syntax.source_of(condition)}`")


def function_of(heading: str, definition: Any) -> Callable[[Scope | None], Function]:
    """A macro, or a function in a `let`: a heading, and an expression or a body."""
    name, parameters = syntax.parse_heading(heading)
    return define(name, parameters, _code(definition))


def _code(definition: Any) -> Code:
    """An expression or a body. Most of a rule is never reached, so it is compiled only when it is run."""
    return Body(definition).run if isinstance(definition, dict) else partial(evaluate, definition)


def is_heading(key: str) -> bool:
    return syntax.heading_name(key).isidentifier() and "(" in key


class Body:
    def __init__(self, entry: dict[str, Any], parent: Body | None = None) -> None:
        self.entry, self.parent = entry, parent
        self.at: str = entry.get("at", "")
        self.guards = as_list(entry.get("when"))
        self.cases = [Body(case, self) for case in entry.get("cases", [])]
        self.was_taken = False  # lets a check find the cases that no example reaches

    def leaves(self) -> Iterator[Body]:
        if not self.cases:
            yield self
        for case in self.cases:
            yield from case.leaves()

    def choose(self, outer: Scope, failed: list[tuple[Body, Any]]) -> tuple[Body, Scope] | None:
        """The first case whose guards hold, and its scope. `failed` collects the guards that did not."""
        scope = outer
        if "let" in self.entry:
            scope = Scope(outer.context, self._lazy_names, outer, self)
            for name, close in self._functions.items():
                scope.names[name] = close(scope)
        for guard in self.guards:
            if not holds(guard, scope):
                failed.append((self, guard))
                return None
        if "requires" in self.entry:
            require(self.entry["requires"], scope, lambda: self.at)
        if not self.cases:
            self.was_taken = True
            return self, scope
        return next(filter(None, (case.choose(scope, failed) for case in self.cases)), None)

    def run(self, scope: Scope) -> Any:
        failed: list[tuple[Body, Any]] = []
        chosen = self.choose(scope, failed)
        if chosen is None:
            raise Refusal(describe_failures(failed))
        return evaluate(chosen[0].entry["emit"], chosen[1])

    @cached_property
    def mentioned(self) -> frozenset[str]:
        """The outer names that this case reads or ignores: in its guards, its `emit`, or a `let` that they use."""
        return frozenset(self._free(_names_in(self.entry.get("emit"))))

    def _free(self, inner: set[str]) -> set[str]:
        names = inner | _names_in([self.guards, self.entry.get("requires")])
        unused = dict(self.entry.get("let", {}))
        while used := [key for key in unused if names.intersection(bound_by(key))]:
            names |= _names_in([unused.pop(key) for key in used])
        names -= {name for key in self.entry.get("let", {}) for name in bound_by(key)}
        names |= set(as_list(self.entry.get("ignores")))
        return self.parent._free(names) if self.parent else names

    @cached_property
    def _functions(self) -> dict[str, Callable[[Scope | None], Function]]:
        return {bound_by(k)[0]: function_of(k, v) for k, v in self.entry["let"].items() if is_heading(k)}

    @cached_property
    def _lazy_names(self) -> dict[str, Lazy]:
        def lazy(key: str, value: Any) -> Lazy:
            code = _code(value)
            return Lazy(lambda scope: assign(syntax.parse(key), code(scope), scope), self)

        return {n: lazy(k, v) for k, v in self.entry["let"].items() if not is_heading(k) for n in bound_by(k)}


def bound_by(key: str) -> list[str]:
    """The names that a key of `let` defines."""
    return [syntax.parse_heading(key)[0]] if is_heading(key) else syntax.target_names(syntax.parse(key))


def describe_failures(failed: list[tuple[Body, Any]]) -> str:
    return "; ".join(f"{unmet(guard)} ({body.at})" for body, guard in failed)


def unmet(guard: Any) -> str:
    return f"`{syntax.one_line(guard)}` does not hold"


def _names_in(value: Any) -> set[str]:
    if isinstance(value, dict):
        value = [part for key, part in value.items() if key not in ("at", "name")]
    if isinstance(value, list):
        return set().union(*map(_names_in, value))
    if not isinstance(value, str):
        return set()
    return set(syntax.names_in(syntax.parse(value.strip())))
