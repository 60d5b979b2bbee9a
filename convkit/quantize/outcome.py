"""What a quantized run is asked for, and what it gives."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from ..errors import ValidationError
from ..execute import execute
from ..graph import Array, Graph, Op, Tensor
from ..language import OpTable
from .calibration import Inputs
from .fidelity import Judge, Noise
from .grids import Grid, real_values
from .network import Network

_LAYERS_BLAMED = 5


@dataclass(frozen=True)
class Settings:
    mode: str | None
    min_sqnr: float | None = 12.0
    io_type: str = "f32"
    per_channel: bool = True
    widens_to: str = "i16"  # or f32, for a target without 16-bit kernels

    @property
    def integers(self) -> str | None:
        """The type of the activations, in the all-integer modes."""
        return {"int8": "i8", "int16x8": "i16"}.get(self.mode or "")


@dataclass
class Outcome:
    graph: Graph
    sample: Inputs  # one that the graph was measured on, in float
    sqnr: dict[str, float]  # by output, or by part of one
    layers: dict[str, float]  # the SQNR after each node, in running order
    widened: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def worst(self) -> float:
        return min(self.sqnr.values(), default=math.inf)

    def reaches(self, decibels: float | None) -> bool:
        return decibels is None or self.worst >= decibels


def as_fed(graph: Graph, sample: Inputs) -> Inputs:
    """Float samples in the types that a graph takes."""
    return [Grid.of(x).codes(array) if x.quantization else array for x, array in zip(graph.inputs, sample, strict=True)]


def measure(
    graph: Graph, twins: Mapping[Tensor, Tensor], network: Network, judge: Judge, names: Mapping[Tensor, str]
) -> Outcome:
    """Runs the quantized graph itself, with the runtime's own arithmetic, on the judge's samples."""
    noise = judge.noise(_run(graph, twins, network.table, sample, judge.scored) for sample in judge.samples).decibels()
    by_layer, exact = Noise(), dict(network.stream(network.feed(judge.samples[0])))
    for tensor, array in _run(graph, twins, network.table, judge.samples[0], None):
        if tensor.dtype == "f32" and tensor.producer:
            by_layer.add(tensor, array, exact[tensor])
    layers = {network.name(tensor): decibels for tensor, decibels in by_layer.decibels().items()}
    return Outcome(graph, judge.samples[0], {name: noise[x] for x, name in names.items() if x in noise}, layers)


def _run(
    graph: Graph, twins: Mapping[Tensor, Tensor], table: OpTable, sample: Inputs, wanted: set[Tensor] | None
) -> Iterator[tuple[Tensor, Array]]:
    seen = {}

    def watch(op: Op, results: list[Array]) -> list[Array]:
        for tensor, array in zip(op.outputs, results, strict=True):
            if tensor in twins and (wanted is None or twins[tensor] in wanted):
                seen[twins[tensor]] = np.asarray(real_values(tensor, array))
        return results

    execute(graph, as_fed(graph, sample), table, watch)
    return iter(seen.items())


def too_rough(outcome: Outcome, wanted: float, harm: Mapping[str, float], remedy: str) -> ValidationError:
    name = min(outcome.sqnr, key=outcome.sqnr.__getitem__)
    blamed = [f"  {layer}: {decibels:.1f} dB when it alone is quantized" for layer, decibels in harm.items()]
    lines = [f"`{name}` keeps at best {outcome.worst:.1f} dB, and --min-sqnr asks for {wanted:g}. Most at fault:"]
    return ValidationError("\n".join([*lines, *blamed[:_LAYERS_BLAMED], f"{remedy}, or lower --min-sqnr"]))
