"""What a quantized run is asked for, and what it gives."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from ..errors import ValidationError
from ..execute import execute
from ..graph import Array, Graph, Tensor
from ..passes import Need
from .calibration import Inputs
from .fidelity import Judge, Noise, real_tokens, worst
from .grids import Grid, real_values
from .network import Values

_MOST_BLAMED = 5
_BLAMELESS_MARGIN = 20  # dB; a part that alone keeps this much more makes a hundredth of the error allowed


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
    islands: list[tuple[str, Need]] = field(default_factory=list)  # nodes with floats for an old runtime's sake

    @property
    def worst(self) -> float:
        return worst(self.sqnr)

    def reaches(self, decibels: float | None) -> bool:
        return decibels is None or self.worst >= decibels


def concessions(lacks: list[Need], instead: str) -> Iterator[str]:
    """The note on what was given up for the oldest runtime."""
    if lacks:
        release = max((need.release for need in lacks), key=lambda release: release.number)
        missing = ", ".join(dict.fromkeys(need.what for need in lacks))
        yield f"older runtimes lack {missing}, so {instead}; --oldest-runtime {release.name} avoids that"


def as_fed(graph: Graph, sample: Inputs) -> Inputs:
    """Float samples in the types that a graph takes."""
    return [Grid.of(x).codes(array) if x.quantization else array for x, array in zip(graph.inputs, sample, strict=True)]


def measure(graph: Graph, twins: Mapping[Tensor, Tensor], judge: Judge) -> Outcome:
    """Runs the quantized graph itself, with the runtime's own arithmetic, on the judge's samples."""
    network, flips, by_layer = judge.network, dict[Tensor, list[float]](), Noise()

    def run(sample: Inputs, exact: Values) -> Iterable[tuple[Tensor, Array]]:
        scored, tokens = Values(), real_tokens(network, sample)
        every = {} if by_layer.errors else dict(network.run(sample))  # one sample is enough for the layers

        def watched(tensor: Tensor, array: Array) -> Array:
            if (twin := twins.get(tensor)) is None:
                return array
            if twin in judge.scored:
                scored[twin] = np.asarray(real_values(tensor, array))
            if twin in every and twin.dtype == "f32" and twin.producer:
                by_layer.add(twin, np.asarray(real_values(tensor, array)), every[twin], tokens)
            if twin not in network.choices:
                return array
            is_alike = array.shape == exact[twin].shape
            flips.setdefault(twin, []).append(np.sum(array != exact[twin]) / max(array.size, 1) if is_alike else 1)
            return exact[twin]

        inputs = list(map(watched, graph.inputs, as_fed(graph, sample)))
        execute(graph, inputs, network.table, lambda op, results: list(map(watched, op.outputs, results)))
        return scored.items()

    figures = judge.figures(judge.noise(run).decibels())
    layers = {network.name(tensor): decibels for tensor, decibels in by_layer.decibels().items()}
    outcome = Outcome(graph, judge.samples[0], figures, layers)
    if flipped := {network.name(x): np.mean(shares) for x, shares in flips.items() if any(shares)}:
        node = max(flipped, key=flipped.__getitem__)
        outcome.notes.append(f"{flipped[node]:.1%} of the choices of {node} differ, which the SQNR does not count")
    return outcome


def too_rough(outcome: Outcome, settings: Settings, harm: Mapping[str, float], remedy: str) -> ValidationError:
    name, wanted = min(outcome.sqnr, key=outcome.sqnr.__getitem__), settings.min_sqnr or 0
    lines = [f"`{name}` keeps at best {outcome.worst:.1f} dB, and --min-sqnr asks for {wanted:g}. Most at fault:"]
    blamed = [(part, decibels) for part, decibels in harm.items() if decibels < wanted + _BLAMELESS_MARGIN]
    lines += [f"  {part}: {decibels:.1f} dB with nothing else quantized" for part, decibels in blamed[:_MOST_BLAMED]]
    # A kernel's own arithmetic can be at fault too, and that shows only in the real run.
    if first := next((layer for layer, decibels in outcome.layers.items() if decibels < wanted), None):
        lines.append(f"  {first}: the first result to fall short, at {outcome.layers[first]:.1f} dB")
    return ValidationError("\n".join([*lines, f"{remedy}, or lower --min-sqnr"]))
