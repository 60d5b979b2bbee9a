"""The settings and the result of quantization, and the messages that explain a result."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ..errors import ValidationError
from ..fidelity import Fidelity, worst
from ..ir import Graph, Op, Tensor
from ..language.specs.targets import Target
from ..passes.legalize import Need
from .calibrate.calibration import Inputs
from .calibrate.scored_tensors import NewSignal

_MOST_BLAMED = 5
_BLAMELESS_MARGIN = 20  # dB; a part that alone keeps this much more makes a hundredth of the error allowed
_LOST_DECISIONS = 6  # dB that a file is taken to fall short by if only its decisions differ


@dataclass(frozen=True)
class Settings:
    mode: str | None
    min_sqnr: float | None = 12.0
    io_type: str = "f32"
    per_channel: bool = True
    widens_to: str = "i16"  # or f32, for a target without 16-bit kernels
    nodes: Collection[str] | None = None  # the only ones whose weights are quantized
    fits_weights: bool = True  # False if they must not depend on the samples, since other signatures share them
    keeps_blocks: bool = False  # whether weights that came in 4-bit blocks get the kernels for those
    byte_inputs: Collection[str] = ()  # float inputs that the file will take as uint8
    may_fall_back: bool = True  # whether a CPU may run what the device does not

    def quantizes(self, op: Op) -> bool:
        return self.nodes is None or op.origin.main_node.partition(" in ")[0] in self.nodes

    @property
    def integers(self) -> str | None:
        """The type of the activations, in the all-integer modes."""
        return {"int8": "i8", "int16x8": "i16"}.get(self.mode or "")


class Dataset(NamedTuple):
    read: Callable[[], Iterable[Inputs]]
    are_real: bool
    signal: NewSignal
    evaluate: Callable[[Graph], Fidelity]  # writes the graph, and runs the file beside the source on every sample


@dataclass
class Outcome:
    graph: Graph
    fidelity: Fidelity = field(default_factory=Fidelity)
    layers: dict[str, float] = field(default_factory=dict)  # each node's own SQNR, in running order
    widened: list[str] = field(default_factory=list)
    before_widening: str | None = None  # how the model fell short then
    notes: list[str] = field(default_factory=list)
    float_fallbacks: list[tuple[str, Need]] = field(default_factory=list)  # nodes whose kernel is too new

    def reaches(self, decibels: float | None) -> bool:
        return not any(self.fidelity.shortfalls(decibels))

    def shortfall(self, decibels: float) -> float:
        missing = decibels - worst(self.fidelity.binding)
        return missing if missing > 0 or self.reaches(decibels) else _LOST_DECISIONS


def old_runtime_notes(lacks: list[Need], instead: str) -> Iterator[str]:
    """The note on what was given up for the oldest runtime."""
    if lacks:
        release = max((need.release for need in lacks), key=lambda release: release.number)
        missing = ", ".join(dict.fromkeys(need.what for need in lacks))
        yield f"older runtimes lack {missing}, so {instead}; --oldest-runtime {release.name} avoids that"


def as_fed(graph: Graph, sample: Inputs) -> Inputs:
    """Quantizes a float sample for those inputs of a graph that are quantized."""
    return [
        x.qparams.quantize(array) if x.quantization else array for x, array in zip(graph.inputs, sample, strict=True)
    ]


def low_sqnr_error(
    outcome: Outcome, wanted: float, sensitivity: Mapping[str, float], remedies: list[str]
) -> ValidationError:
    """The error for a result below --min-sqnr, which names the most sensitive parts."""
    blamed = [(part, decibels) for part, decibels in sensitivity.items() if decibels < wanted + _BLAMELESS_MARGIN]
    lines = [f"  {part}: {decibels:.1f} dB with nothing else quantized" for part, decibels in blamed[:_MOST_BLAMED]]
    # A kernel's own arithmetic can be at fault too, and that shows only in the real run.
    if worst(outcome.layers) < wanted:
        layer = min(outcome.layers, key=outcome.layers.__getitem__)
        lines.append(f"  {layer}: {outcome.layers[layer]:.1f} dB in its own result")
    heading = next(outcome.fidelity.shortfalls(wanted)) + (". Most at fault:" if lines else "")
    return ValidationError("\n".join([heading, *lines, ", or ".join([*remedies, "lower --min-sqnr"])]))


def remedies(settings: Settings, target: Target, dataset: Dataset) -> list[str]:
    """What the user could change for a better SQNR, within what the target can run."""
    found = [] if dataset.are_real else ["the inputs were random, so pass real ones with --data"]
    has_floats = "f32" in (target.every_op.types or ["f32"])
    if settings.io_type != "f32" and (has_floats or settings.may_fall_back):
        found.append("pass --io-type float, since an integer input or output has only one scale")
    if not target.is_device and settings.integers:  # the other modes have widened to float16 already
        found.append("try --quantize float16")
    elif has_floats and not target.quantize.implied:
        found.append("leave out --quantize")
    return found


def unreached_note(parent: Op) -> str:
    return (
        f"no sample ran a part of {parent.origin.node}, so that has 8-bit weights and float activations, "
        "and the SQNR leaves it out; add samples that do"
    )


def name_boundary_ops(graph: Graph) -> None:
    """Lists the ops that come from no node, such as the cast of a float64 input, under their input or output."""
    for side, ports, ops in ("input", graph.named_inputs, graph.ops), ("output", graph.named_outputs, graph.ops[::-1]):
        names: dict[Tensor | None, str] = {x: f"the {side} `{name}`" for name, x in ports.items()}
        for op in ops:
            tensors = (*op.inputs, *op.outputs)
            if not op.origin.node and (name := next(filter(None, map(names.get, tensors)), None)):
                op.origin = op.origin._replace(node=name)
                names |= {x: name for x in tensors if x and not x.is_constant}
