"""Bodies: `match`, `let`, `when`, `requires`, and `emit` or `cases`. Converters, macros and rewrites all have one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, TypeAlias

from ...ir import Size, Tensor, Undecided
from ..specs.parsing import Definition, Entry, Expression, one_or_many, place_of
from . import syntax
from .expressions import Code, assign, compiled, define
from .patterns import Match, Matcher, Patterns
from .scope import Context, Function, Lazy, Scope
from .values import Invalid, Refusal, Value, truth

Failures: TypeAlias = list[tuple["Body", Expression | None]]  # the cases that were passed over, each with its guard


def as_list(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def evaluate(value: object, scope: Scope) -> Any:
    """The value of an expression, as YAML gave it."""
    text = value if type(value) is str else syntax.source_of(value)
    try:
        return compiled(text)(scope)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise Refusal(f"`{syntax.one_line(text)}` fails: {error}{place_of(value)}") from error
    except (Refusal, Undecided) as refusal:
        _locate(refusal, value)
        raise


def _locate(refusal: Exception, expression: object) -> None:
    """Adds the line of an expression in a user's pack, unless the message has an inner one from that file."""
    if (place := place_of(expression)) and place.rpartition(":")[0] not in str(refusal):
        refusal.args = (f"{refusal}{place}",)


def holds(guard: object, scope: Scope) -> bool:
    """Whether a guard is true at every size."""
    try:
        return truth(evaluate(guard, scope)) is True
    except Undecided:
        return False
    except Refusal as refusal:
        _locate(refusal, guard)
        raise


def require(conditions: object, scope: Scope, subject: Callable[[], str]) -> None:
    """Checks what the source model must satisfy in order to run at all."""
    for condition in as_list(conditions):
        flag = truth(evaluate(condition, scope))
        if isinstance(flag, Size):
            scope.context.require(flag)
        elif not flag:
            raise Invalid(f"{subject()} requires `{syntax.one_line(condition)}`{place_of(condition)}")


def definition_of(value: Definition) -> Expression | Body:
    if not isinstance(value, dict):
        return value
    is_plain = value.keys() <= {"about", "at", "emit"}  # and so faster to call
    return emit if is_plain and isinstance(emit := value["emit"], str) else Body(value)


def function_of(heading: str, definition: Expression | Body) -> Callable[[Scope | None], Function]:
    """A macro, or a function in a `let`: a heading, and an expression or a body."""
    name, parameters = syntax.parse_heading(heading)
    return define(name, parameters, _code(definition))


def _code(definition: Expression | Body) -> Code:
    """Most of a rule is never reached, so it is compiled only when it is run."""
    return definition.run if isinstance(definition, Body) else partial(evaluate, definition)


def is_heading(key: str) -> bool:
    return syntax.heading_name(key).isidentifier() and "(" in key


class Body:
    """docs/language.md explains each field, under the name of its key."""

    def __init__(self, entry: Entry, parent: Body | None = None) -> None:
        self.parent = parent
        self.at: str = entry.get("at", "")
        self.name: str = entry.get("name", "")
        self.is_disabled: bool = entry.get("is_disabled", False)
        self.approximates: str = entry.get("approximates", parent.approximates if parent else "")
        self.matches: dict[str, Sequence[str]] = {}  # for each subject, its alternative patterns
        if isinstance(entry.get("match"), dict):
            self.matches = {subject: one_or_many(patterns) for subject, patterns in entry["match"].items()}
        self.lets = {key: definition_of(value) for key, value in entry["let"].items()} if "let" in entry else {}
        self.guards: list[Expression] = as_list(entry.get("when"))
        self.requires: Expression | None = entry.get("requires")
        self.ignores: Sequence[str] = one_or_many(entry.get("ignores"))
        self.emit: Expression | dict[str, Expression] | None = entry.get("emit")
        self.cases = [Body(case, self) for case in entry.get("cases", ())]
        self.examples: Sequence[Entry] = entry.get("examples", ())
        self.examples_at: Sequence[str] = entry.get("examples_at", ())
        self.was_taken = False  # lets a check find the cases that no example reaches
        self._matchers: dict[str, Matcher] = {}

    def leaves(self) -> Iterator[Body]:
        if not self.cases:
            yield self
        for case in (case for case in self.cases if not case.is_disabled):
            yield from case.leaves()

    def choose(self, outer: Scope, failed: Failures) -> tuple[Body, Scope] | None:
        """The first case whose patterns match and whose guards hold, and its scope. `failed` collects the others."""
        if self.is_disabled:
            failed.append((self, None))
            return None
        if not self.matches:
            return self._guarded(self._scope(outer, {}) if self.lets else outer, failed)
        absent = dict.fromkeys(self._names_in_patterns - outer.context.table.keys())
        for names in self._bindings(outer, list(self.matches), {}, failed):
            if chosen := self._guarded(self._scope(outer, absent | names), failed):
                return chosen
        return None

    def run(self, scope: Scope) -> object:
        failed: Failures = []
        chosen = self.choose(scope, failed)
        if chosen is None:
            raise Refusal(describe_failures(failed))
        return evaluate(chosen[0].emit, chosen[1])

    @cached_property
    def _names_in_patterns(self) -> set[str]:
        return _names_in(list(self.matches.values()))

    def _scope(self, outer: Scope, matched: Mapping[str, Value]) -> Scope:
        scope = Scope(outer.context, self._lazy_names, outer, self)
        scope.names.update(matched)
        for name, close in self._functions.items():
            scope.names[name] = close(scope)
        return scope

    def _guarded(self, scope: Scope, failed: Failures) -> tuple[Body, Scope] | None:
        for guard in self.guards:
            if not holds(guard, scope):
                failed.append((self, guard))
                return None
        if self.requires is not None:
            require(self.requires, scope, lambda: self.at)
        if not self.cases:
            self.was_taken = True
            return self, scope
        return next(filter(None, (case.choose(scope, failed) for case in self.cases)), None)

    def _bindings(
        self, outer: Scope, subjects: list[str], names: dict[str, Value], failed: Failures
    ) -> Iterator[dict[str, Value]]:
        """Every way in which the subjects match their patterns, one after the other."""
        if not subjects:
            yield names
            return
        subject, context, is_matched = subjects[0], outer.context, False
        earlier = _names_in([self.matches[done] for done in list(self.matches)[: -len(subjects)]])
        tensor = evaluate(subject, self._scope(outer, dict.fromkeys(earlier - context.table.keys()) | names))
        if subject in self._lazy_names:
            names = names | {subject: tensor}  # so that it is not worked out again, from names that a pattern hides
        if isinstance(tensor, Tensor):
            for pattern in self.matches[subject]:
                for match in self._matcher(pattern, context)(tensor, Match(names, (), context)):
                    context.budget.spend(10)
                    is_matched = True
                    yield from self._bindings(outer, subjects[1:], match.names, failed)
        if not is_matched:
            failed.append((self, f"{subject} matches {' or '.join(self.matches[subject])}"))

    def _matcher(self, pattern: str, context: Context) -> Matcher:
        if pattern not in self._matchers:
            self._matchers[pattern] = Patterns(context).compile(pattern).matcher()
        return self._matchers[pattern]

    @cached_property
    def mentioned(self) -> frozenset[str]:
        """The outer names that this case reads or ignores: in its guards, its `emit`, or a `let` that they use."""
        return frozenset(self._free(_names_in(self.emit)))

    def _free(self, inner: set[str]) -> set[str]:
        names = self._through_lets(inner | _names_in([self.guards, self.requires]))
        for subject, patterns in reversed(self.matches.items()):
            names = names - _names_in(patterns) | self._through_lets(_names_in(subject))
        names.update(self.ignores)
        return self.parent._free(names) if self.parent else names

    def _through_lets(self, names: set[str]) -> set[str]:
        unused = dict(self.lets)
        while used := [key for key in unused if names.intersection(bound_by(key))]:
            names |= _names_in([unused.pop(key) for key in used])
        return names - {name for key in self.lets for name in bound_by(key)}

    @cached_property
    def _functions(self) -> dict[str, Callable[[Scope | None], Function]]:
        return {bound_by(k)[0]: function_of(k, v) for k, v in self.lets.items() if is_heading(k)}

    @cached_property
    def _lazy_names(self) -> dict[str, Lazy]:
        def lazy(key: str, code: Code) -> Lazy:
            return Lazy(lambda scope: assign(syntax.parse(key), code(scope), scope), self)

        return {n: lazy(k, _code(v)) for k, v in self.lets.items() if not is_heading(k) for n in bound_by(k)}


def bound_by(key: str) -> list[str]:
    """The names that a key of `let` defines."""
    return [syntax.parse_heading(key)[0]] if is_heading(key) else syntax.target_names(syntax.parse(key))


def describe_failures(failed: Failures) -> str:
    return "; ".join(f"{unmet(guard)} ({body.at})" for body, guard in failed)


def unmet(guard: object) -> str:
    return "the case is disabled" if guard is None else f"`{syntax.one_line(guard)}` does not hold"


def _names_in(value: object) -> set[str]:
    if isinstance(value, Body):
        value = [[*value.matches], value.lets, value.guards, value.requires, value.ignores, value.emit, value.cases]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return set().union(*map(_names_in, value))
    if not isinstance(value, str):
        return set()
    return set(syntax.names_in(syntax.parse(value.strip())))
