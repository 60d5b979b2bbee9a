"""The way through: lower, optimise, write and validate in float, and then the same again quantized."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from . import passes
from .errors import ConvkitError, ValidationError
from .execute import check_sizes, execute
from .formats.onnx_graphs import Port
from .formats.onnx_reader import Model
from .formats.samples import Sample
from .formats.tflite_reader import read_tflite
from .formats.tflite_writer import write_tflite
from .graph import Array, Graph, Source
from .language import Rules
from .language.table import any_has
from .validate import InputMaker, Oracle, Validation, Validator, answered_samples

if TYPE_CHECKING:
    from .npu.compiler import Compiler
    from .npu.placement import Placement
    from .quantize import Outcome, Settings

_VALIDATED_OF_CALIBRATION = 4  # samples
_NEEDS_SAMPLES = (
    "integer ranges are measured on real inputs, and noise would give a bad model: pass --data with an .npz of "
    "stacked samples, or a folder of .npz, .npy or image files (with --mean and --std). Some dozens are enough"
)


@dataclass
class Pipeline:
    source: Model
    ports: list[Port]
    rules: Rules
    compiler: Compiler | None  # for a target that takes only some ops
    io_layout: str
    data: Callable[[Graph], Iterator[Sample]] | None  # reads the user's samples afresh, for a graph's signature
    progress: Callable[[str], None]
    journal: passes.Journal | None = None
    notes: list[str] = field(default_factory=list)
    validation: Validation | None = None
    outcome: Outcome | None = None
    placement: Placement | None = None

    def run(self, file: Path, validate: bool, settings: Settings | None) -> Graph:
        """Writes `file`, and gives the graph that it holds."""
        self.progress("lowering")
        workspace = passes.Workspace(self.rules, self.journal)
        graph = passes.lower(self.source, self.ports, workspace).graph
        check_sizes(graph)
        signature = Graph(graph.inputs, graph.outputs, [], graph.input_names, graph.output_names)
        came_quantized = any_has("encodes", graph.ops, self.rules.ops)
        if settings and settings.integers and not self.data and not came_quantized:
            raise ConvkitError(_NEEDS_SAMPLES)
        if self.data and self.compiler and self.compiler.state:
            from .npu.compiler import check_state
            from .npu.streams import with_state

            check_state(signature, self.compiler.state)
            self.data = partial(with_state, self.data, self.source, self.compiler.state)
        maker, oracle, samples = InputMaker(graph, workspace), Oracle(self.source), []
        if validate:
            self.progress("running the source")
            most = _VALIDATED_OF_CALIBRATION if settings else None
            given = itertools.islice(self.data(signature), most) if self.data else None
            samples = answered_samples(given, maker, oracle)

        self.progress("optimising")
        channels_last = self._simplify(graph, workspace)
        self._hand_to_journal(graph, workspace)
        written, sources = self._write(graph, workspace, maker, file)
        if validate:
            self.progress("validating")
            self.validation = Validator(
                runnable(file, self.rules), written, sources, channels_last, self.rules.ops, oracle, self._lower_again
            ).validate(samples)
        self.notes += [*workspace.notes, *(self.validation.notes if self.validation else ())]
        if self.io_layout == "nhwc":
            self.notes.append(f"channels-last: {', '.join(channels_last) or 'nothing is image-like'}")
        if settings or came_quantized:
            data = self.data(signature) if self.data else iter(samples)
            if quantized := self._quantize(file, settings, data, validate):
                return quantized
        if self.compiler:
            self.compiler.repair(graph, workspace)
            feeds = [_as_stored(graph, sample, channels_last) for sample in samples[:_VALIDATED_OF_CALIBRATION]]
            self.placement = self.compiler.finish(graph, workspace, feeds)
        return written

    def _hand_to_journal(self, graph: Graph, workspace: passes.Workspace) -> None:
        """The journal follows the graph that is to be written, through the changes that it has yet to undergo."""
        if self.journal and workspace.journal:
            self.journal.events, self.journal.graph = workspace.journal.events, graph
            workspace.journal = self.journal

    def _simplify(self, graph: Graph, workspace: passes.Workspace) -> list[str]:
        """Gives the names of the inputs and outputs that became channels-last."""
        channels_last = passes.make_images_channels_last(graph, workspace) if self.io_layout == "nhwc" else []
        if self.compiler:
            self.compiler.simplify(graph, workspace)
        else:
            passes.simplify(graph, workspace, self.rules.target)
        return channels_last

    def _write(
        self, graph: Graph, workspace: passes.Workspace, maker: InputMaker, file: Path
    ) -> tuple[Graph, dict[str, Source]]:
        """Gives the graph as the file holds it."""
        self.progress("writing")
        graph = self.compiler.for_tflite(graph, workspace) if self.compiler else graph
        passes.seal(graph, workspace)
        offsets = self.compiler.plan(graph, workspace) if self.compiler else None
        file.unlink(missing_ok=True)  # a graph that was read from it may still map it
        with file.open("x+b") as stream:
            return graph, write_tflite(
                graph, stream, self.rules.ops, passes.versions(workspace), maker.search.smallest(), offsets
            )

    def _lower_again(self, part: Model | None = None, ports: list[Port] | None = None) -> passes.Lowered:
        workspace = passes.Workspace(self.rules)
        lowered = passes.lower(part or self.source, self.ports if ports is None else ports, workspace)
        passes.expand_meanings(lowered.graph, workspace)
        return lowered

    def _quantize(
        self, file: Path, settings: Settings | None, samples: Iterator[Sample], validate: bool
    ) -> Graph | None:
        """Starts from the source again, since integers call for other rewrites than floats do."""
        from .quantize import Settings, as_fed, quantize

        settings = settings or Settings(None)
        workspace = passes.Workspace(self.rules, self.journal and passes.Journal())
        graph = passes.lower(self.source, self.ports, workspace).graph
        came_quantized = any_has("encodes", graph.ops, self.rules.ops)
        workspace.integers = "i8" if came_quantized else settings.integers
        maker, channels_last = InputMaker(graph, workspace), self._simplify(graph, workspace)

        is_marked = any_has("marks_grid", graph.ops, self.rules.ops)
        if settings.integers and not self.data and not is_marked:
            raise ConvkitError(_NEEDS_SAMPLES)
        feeds = (_as_stored(graph, sample, channels_last) for sample in samples)
        with contextlib.ExitStack() as stack:
            if self.compiler:
                quantize = stack.enter_context(self.compiler.quantizing(workspace, quantize))
            self.outcome = outcome = quantize(graph, workspace, settings, feeds, self.data is not None, self.progress)
            if outcome is None:
                if settings.mode:
                    self.notes.append("the model came quantized, and none of its ops can run on integers")
                return None
            inputs = as_fed(outcome.graph, outcome.sample) if outcome.sqnr else None
            measured = inputs and execute(outcome.graph, inputs, None)
        self.notes += outcome.notes
        self._hand_to_journal(outcome.graph, workspace)
        if self.compiler:
            self.compiler.repair(outcome.graph, workspace)
            self.placement = self.compiler.finish(outcome.graph, workspace, [inputs] if inputs and validate else [])
            if "tflite" not in self.rules.target.get("writes", ["tflite"]):
                return outcome.graph
        written, _ = self._write(outcome.graph, workspace, maker, file)
        if inputs and measured:
            results = execute(runnable(file, self.rules), inputs, self.rules.ops)
            if not all(map(_is_same, results, measured)):
                raise ValidationError("the written file does not give the results that were measured for it")
        return written


def _as_stored(graph: Graph, sample: Sample, channels_last: list[str]) -> list[Array]:
    return [
        np.ascontiguousarray(sample.feeds[name].transpose(passes.CHANNELS_LAST))
        if name in channels_last
        else sample.feeds[name]
        for name in graph.input_names
    ]


def runnable(file: Path, rules: Rules) -> Graph:
    graph = read_tflite(file, rules.ops)
    passes.expand_meanings(graph, passes.Workspace(rules))
    return graph


def _is_same(got: Array, want: Array) -> bool:
    largest = np.abs(want[np.isfinite(want)], dtype=np.float64).max(initial=0)
    return got.shape == want.shape and np.allclose(got, want, 0, 1e-4 * largest, equal_nan=True)
