"""The state of one graph on its way to files. Each pass of the schedule reads it and fills in its own part."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING

from .builder import Workspace
from .description import Description
from .ir import Graph, Source
from .ir.sizes import Atom
from .options import Options
from .passes.legalize import Requirement
from .samples.reading import Sample

if TYPE_CHECKING:
    from .npu.memory.micro import ArenaPlan
    from .npu.placement import PlacedGraph
    from .npu.tiling.summary import Tiling
    from .quantize import Dataset, Outcome, Settings


class Purpose(Enum):
    RESULT = auto()  # its files go to the user
    FLOAT_REFERENCE = auto()  # it shows that the rules are right, before the model is compiled again with quantization
    CANDIDATE = auto()  # one of the quantizer's tries, which is measured


@dataclass
class Compilation:
    options: Options
    workspace: Workspace
    graph: Graph
    purpose: Purpose = Purpose.RESULT
    is_subgraph: bool = False
    gets_integers: bool = False  # the model's activations do, although this subgraph's may not
    backends: Sequence[Backend] = ()
    files: Mapping[str, Path] = field(default_factory=dict)  # by suffix
    stem: str = "model"  # of the files' final names
    description: Description = field(default_factory=Description)  # for the metadata
    progress: Callable[[str], None] = lambda stage: None
    placeholder_sizes: Callable[[], Mapping[Atom, int]] = dict  # what the file declares for open sizes
    samples: Callable[[], Sequence[Sample]] = list  # for a back end to check its files on
    quantization: Settings | None = None
    dataset: Callable[[Compilation], Dataset] | None = None  # for the quantizer

    # What the passes and the back ends find
    channels_last: Sequence[str] = ()  # the inputs and outputs that have become so
    byte_inputs: Sequence[str] = ()  # uint8 ones, which are float until the graph has been quantized
    outcome: Outcome | None = None  # of quantization
    tiling: Tiling | None = None  # if a memory has a limit
    placed: PlacedGraph | None = None
    finalized: Graph = field(default_factory=Graph)  # as the .tflite holds it
    signatures: Mapping[str, Graph] = field(default_factory=dict)  # in its place, if the file has several
    arena: ArenaPlan | None = None  # of TFLite Micro
    requirement: Requirement | None = None
    sources: Mapping[str, Source] = field(default_factory=dict)  # by the name that a tensor has in the .tflite

    @property
    def written(self) -> Graph:
        """All the ops of the .tflite, behind the inputs and outputs of its first signature."""
        first, *others = self.signatures.values() or [self.finalized]
        return replace(first, ops=[op for graph in (first, *others) for op in graph.ops]) if others else first

    @property
    def writes_tflite(self) -> bool:
        return any(".tflite" in backend.suffixes for backend in self.backends)


class Backend(ABC):
    """Writes one kind of file. `convkit.backends` lists them all."""

    suffixes: Sequence[str]

    @classmethod
    @abstractmethod
    def chosen(cls, options: Options, flags: Mapping[str, object]) -> Backend | None:
        """The back end, if the target or the user's `flags` ask for it. Raises a UsageError if it cannot serve."""

    def memory_sizes(self, compilation: Compilation) -> Mapping[str, int]:
        """The bytes that `write` would plan in each memory, if this back end plans any."""
        return {}

    @abstractmethod
    def write(self, compilation: Compilation) -> None:
        """Writes `compilation.files[suffix]` for each of its suffixes."""
