"""Names and their values while a rule runs, and what a rule may ask of the engine."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from ..graph import Dim, Tensor
from .table import OpTable
from .values import Budget, Refusal

CONSTANTS = {"pi": math.pi, "inf": math.inf, "nan": math.nan}

Function: TypeAlias = Callable[..., Any]  # takes the caller's Context, then the arguments as written


class Context(ABC):
    """The graph under construction, as rules see it."""

    budget: Budget
    functions: Mapping[str, Function]
    table: OpTable
    uses: Mapping[Tensor | None, int]  # how many ops read each tensor; known only while rewriting

    @abstractmethod
    def operate(self, symbol: str, *operands: Any) -> Any:
        """Applies an operator to operands of which one is a tensor."""

    @abstractmethod
    def values(self, value: Any) -> Any:
        """A tensor's elements as nested lists; any other value as it is."""

    @abstractmethod
    def tensor(self, value: Any, dtype: str | None = None) -> Tensor:
        """Numbers or sizes as a tensor."""

    @abstractmethod
    def expect(self, condition: Dim) -> None:
        """Notes that the source runs only at sizes for which `condition` is not zero."""

    def call(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        if name not in self.functions:
            raise Refusal(f"the rules define no `{name}`")
        return self.functions[name](self, *arguments, **keywords)


class Lazy:
    """A name that is worked out when it is first read. `force` stores the value in the scope."""

    __slots__ = ("force",)

    def __init__(self, force: Callable[[Scope], None]) -> None:
        self.force = force


class Scope:
    __slots__ = ("context", "names", "parent")

    def __init__(self, context: Context, names: dict[str, Any], parent: Scope | None = None) -> None:
        self.context, self.names, self.parent = context, names, parent

    def value(self, name: str) -> Any:
        scope: Scope | None = self
        while scope is not None:
            if name in scope.names:
                value = scope.names[name]
                if type(value) is not Lazy:
                    return value
                # In the scope that defined it, so that its ops do not land in a branch that reads it.
                value.force(scope)
                return scope.names[name]
            scope = scope.parent
        return CONSTANTS[name] if name in CONSTANTS else self.context.functions[name]

    def function(self, name: str) -> Function:
        """Called names and value names are separate: only a callable value hides a function."""
        scope: Scope | None = self
        while scope is not None:
            local = scope.names.get(name)
            if callable(local):
                return local  # type: ignore[no-any-return]
            scope = scope.parent
        return self.context.functions.get(name) or self.value(name)
