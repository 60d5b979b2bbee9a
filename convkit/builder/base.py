"""The interface of the builder, for the modules that the builder itself is made of."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Self

from ..ir import Dim, Graph, Tensor
from ..language import OpSpec
from ..language.evaluation.scope import Context
from .workspace import Workspace


class AbstractBuilder(Context):
    workspace: Workspace
    captures: dict[Tensor, Tensor]  # a tensor of the parent, and the input that stands for it here
    assumed: dict[object, bool]  # the conditions of enclosing branches
    is_precomputing = False  # so that ops on constants of any size are worked out at once
    runs_always = False  # so that what it finds out about sizes holds everywhere

    @abstractmethod
    def emit(self, spec: OpSpec, operands: Sequence[object], keywords: Mapping[str, object]) -> Any:
        """Emits or folds an op. Returns its output, or the list of them if its entry has `shapes`."""

    @abstractmethod
    def nested(self, inputs: Sequence[Tensor] = ()) -> Self:
        """A builder for a subgraph."""

    @abstractmethod
    def arm(self) -> Self:
        """A builder for a subgraph that runs at most once, and so reuses what this graph has computed."""

    @abstractmethod
    def capture(self, outer: Tensor) -> Tensor:
        """The input of this subgraph that stands for a tensor of its parent."""

    @abstractmethod
    def can_compute(self, size: Dim) -> bool:
        """Whether this graph can compute a size at run time."""

    @abstractmethod
    def graph(self, inputs: list[Tensor], outputs: Sequence[Tensor]) -> Graph:
        """The finished graph, without the ops that no output needs."""
