"""Names and their values while a rule runs, and what a rule may ask of the engine."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

from ...ir import Dim, Tensor
from ..specs.ops import OpTable
from .values import Budget, Function, Refusal, Value

__all__ = ["CONSTANTS", "Constant", "Context", "Function", "Lazy", "Scope"]

CONSTANTS = {"pi": math.pi, "inf": math.inf, "nan": math.nan}


class Context(ABC):
    """The graph under construction, as rules see it."""

    budget: Budget
    functions: Mapping[str, Function]
    table: OpTable
    operators: Mapping[str, Mapping[str, str]]
    uses: Mapping[Tensor | None, int]  # how many ops read each tensor; known only while rewriting

    @abstractmethod
    def operate(self, symbol: str, *operands: Value) -> object:
        """Applies an operator to operands of which one is a tensor."""

    @abstractmethod
    def values(self, value: object) -> Any:
        """A tensor's elements as nested lists; any other value as it is."""

    @abstractmethod
    def tensor(self, value: object, dtype: str | None = None) -> Tensor:
        """Numbers or sizes as a tensor."""

    @abstractmethod
    def expect(self, condition: Dim) -> None:
        """Notes that the source is likely to need sizes for which `condition` is not zero."""

    @abstractmethod
    def require(self, condition: Dim) -> None:
        """Notes that the source runs at no other sizes."""

    def call(self, name: str, *arguments: object, **keywords: object) -> Any:
        if name not in self.functions:
            raise Refusal(f"the rules define no `{name}`")
        return self.functions[name](self, *arguments, **keywords)


class Constant:
    """A named constant among a context's functions. It is worked out when it is first read."""

    def __init__(self, code: Callable[[Scope], Value]) -> None:
        self._code, self._found = code, list[Value]()

    def value(self, context: Context) -> Value:
        if not self._found:
            self._found.append(context.budget.nested(self._code, Scope(context, {})))
        return self._found[0]

    def __call__(self, context: Context, /, *arguments: Value, **keywords: Value) -> object:
        if not callable(function := self.value(context)):
            raise TypeError("this constant is not a function")
        return function(context, *arguments, **keywords)


class Lazy:
    """A name that is worked out when it is first read. `force` stores its value in the scope that defines it."""

    __slots__ = ("definer", "force")

    def __init__(self, force: Callable[[Scope], None], definer: object = None) -> None:
        self.force, self.definer = force, definer


class Scope:
    """Holds a copy of all the names around it, since names are read far more often than scopes are made."""

    __slots__ = ("context", "definer", "names", "parent")

    def __init__(
        self, context: Context, names: dict[str, Any], parent: Scope | None = None, definer: object = None
    ) -> None:
        self.context, self.parent, self.definer = context, parent, definer
        self.names: dict[str, Any] = parent.names | names if parent else names

    def value(self, name: str) -> object:
        if name not in self.names:
            found = CONSTANTS[name] if name in CONSTANTS else self.context.functions[name]
            return found.value(self.context) if isinstance(found, Constant) else found
        value = self.names[name]
        if type(value) is Lazy:
            # It is worked out where it was defined, so that its ops do not land in a branch that reads it.
            owner = self
            while owner.definer is not value.definer and owner.parent:
                owner = owner.parent
            if owner.names[name] is value:
                value.force(owner)
            value = self.names[name] = owner.names[name]
        return value
