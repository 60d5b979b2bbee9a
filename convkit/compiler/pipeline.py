"""The way through: lower, optimise, write and validate in float, and then the same again quantized."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ..backends.tflite.writer import RuntimeStamp, write_tflite
from ..builder import Journal, Workspace
from ..errors import ConvkitError
from ..execute import check_sizes
from ..frontend.doubles import has_doubles, with_float32
from ..frontend.graphs import Port
from ..frontend.reader import Model
from ..ir import Array, Graph, Source
from ..language import Rules
from ..language.specs.ops import any_has
from ..lowering import Lowered, lower
from ..passes.layout import as_stored, make_images_channels_last
from ..passes.legalize import Requirement, Runtime, expand_meanings, running_meanings
from ..passes.rewrite import suspect
from ..passes.schedule import seal, simplify
from ..programs import runnable
from ..samples.reading import Sample
from ..validate import (
    InputMaker,
    Oracle,
    Reference,
    RewriteFault,
    Validation,
    Validator,
    answered_samples,
    check_large_sizes,
)

if TYPE_CHECKING:
    from ..fidelity import Fidelity
    from ..npu.compiler import Compiler
    from ..npu.placement import Placement
    from ..quantize import Outcome, Settings
    from .measurement import Measurement

_VALIDATED_OF_CALIBRATION = 4  # samples
_MOST_FAULTY_REWRITES = 16  # each costs a whole conversion
_NEEDS_SAMPLES = (
    "integer ranges are measured on real inputs, and noise would give a bad model: pass --data with an .npz of "
    "stacked samples, or a folder of .npz, .npy or image files (with --mean and --std). Some dozens are enough"
)


class _Draft(NamedTuple):
    """A graph on its way from the source to a file."""

    graph: Graph
    workspace: Workspace
    maker: InputMaker
    channels_last: list[str]  # the inputs and outputs that have become so


@dataclass
class Pipeline:
    source: Model
    ports: list[Port]
    rules: Rules
    wants_channels_last: bool
    data: Callable[[Graph], Iterator[Sample]] | None  # reads the user's samples afresh, for a graph's signature
    progress: Callable[[str], None]
    journal: Journal | None = None
    compiler: Compiler | None = None  # for a target that takes only some ops
    min_sqnr: float | None = 12.0
    trusts_data: bool = False
    notes: list[str] = field(default_factory=list)
    fidelity: Fidelity | None = None  # of a file that loses precision
    validation: Validation | None = None
    outcome: Outcome | None = None
    placement: Placement | None = None
    requirement: Requirement | None = None  # of the file that was written last
    _accepts_float32: bool = False
    _faulty: set[tuple[str, str]] = field(default_factory=set)  # as in a workspace

    def fix_sizes(self) -> None:
        from ..npu.fixed_sizes import with_batch_explained, with_fixed_sizes

        ports, notes = with_fixed_sizes(self.ports, self.rules.target.name)
        if self.data and notes:
            self.data = partial(with_batch_explained, self.data, self.ports, notes[0])
        self.ports = ports
        self.notes += notes

    def pad_selections(self) -> None:
        from ..frontend.selections import with_padded_selections

        self.source, counts = with_padded_selections(self.source)
        self.notes += [f"`{name}` counts the selected boxes, and the rows after those only pad" for name in counts]

    def narrow_ports(self) -> None:
        from ..frontend.int32_ports import with_int32_ports

        self.source, self.ports, names = with_int32_ports(self.source, self.ports)
        self.notes += [f"`{name}` is int32, where the source has int64" for name in names]

    def narrow_doubles(self) -> None:
        if has_doubles(self.source):
            self.source, self._accepts_float32 = with_float32(self.source), True

    def run(self, file: Path, validate: bool, settings: Settings | None) -> Graph:
        """Writes `file`, and gives the graph that it holds."""
        draft = self._lower(self.journal)
        graph = draft.graph
        signature = Graph.between(graph.named_inputs, graph.named_outputs)
        came_quantized = any_has("encodes", graph.ops, self.rules.ops)
        self._require_samples(settings, came_quantized)
        self._feed_state(signature)
        self._check_calibration(graph, signature, None if came_quantized else settings)
        self.notes += ["float64 is computed as float32"] * self._has_doubles
        samples, written = list[Sample](), None
        if validate:  # only a float graph can be held to the source exactly, so this goes through one in any case
            samples = self._run_source(draft, signature, settings, meanwhile=partial(self._simplify, draft))
            self._check_doubles(samples)
            draft, written = self._write_valid_floats(draft, file, samples)
            samples = [sample for sample in samples if not sample.is_probe]
        if settings or came_quantized:
            measurement = self._measurement(signature, draft, samples)
            if quantized := self._write_quantized(file, settings, came_quantized, measurement, validate):
                return quantized
        if written is None:
            self._simplify(draft)
            written = self._write_floats(draft, file, None)
        checked = samples[:_VALIDATED_OF_CALIBRATION]
        self._place(draft, (as_stored(draft.graph, x.feeds, draft.channels_last) for x in checked))
        if self._computes_in_half and validate:
            self.progress("measuring")
            measurement = self._measurement(signature, draft, samples)
            self.fidelity = measurement.of(runnable(file, self.rules), draft.channels_last)
            measurement.check_half(self.fidelity, self.min_sqnr)
        return written

    def _lower(self, journal: Journal | None) -> _Draft:
        self.progress("lowering")
        workspace = Workspace(self.rules, journal)
        workspace.faulty = self._faulty
        graph = lower(self.source, self.ports, workspace).graph
        check_sizes(graph)
        return _Draft(graph, workspace, InputMaker(graph, workspace), [])

    def _require_samples(self, settings: Settings | None, has_ranges: bool) -> None:
        if settings and settings.integers and not self.data and not has_ranges:
            raise ConvkitError(_NEEDS_SAMPLES)

    def _feed_state(self, signature: Graph) -> None:
        if self.data and self.compiler and self.compiler.state:
            from ..npu.state import check_state, with_state

            check_state(signature, self.compiler.state)
            self.data = partial(with_state, self.data, self.source, self.compiler.state)

    def _check_calibration(self, graph: Graph, signature: Graph, settings: Settings | None) -> None:
        if self.data and settings and (settings.integers or settings.mode == "int4") and not self.trusts_data:
            from ..validate.inputs.sample_checks import check_calibration

            check_calibration(graph, self._rows(self.data, signature), self.rules.ops)

    def _rows(self, data: Callable[[Graph], Iterator[Sample]], signature: Graph) -> Iterator[Sample]:
        from ..validate.inputs.batches import split_batches

        return split_batches(signature, data(signature), lambda: self._reference.lowered)

    @cached_property
    def _reference(self) -> Reference:
        return Reference(self._oracle, self._as_lowered().graph, self.rules.ops)

    @property
    def _computes_in_half(self) -> bool:
        return self.rules.target.computes_in == "f16"

    def _measurement(self, signature: Graph, draft: _Draft, made_up: list[Sample]) -> Measurement:
        from .measurement import Measurement

        in_half = self.compiler.takes(draft.workspace) if self.compiler and self._computes_in_half else None
        self.notes += ["the SQNR is that of a simulation of the device's float16"] * bool(in_half)
        if self.data:
            return Measurement(self._reference, partial(self._rows, self.data, signature), True, in_half)
        made_up = made_up + (draft.maker.further(self._oracle, made_up[0]) if made_up else [])
        self._oracle.release()
        return Measurement(self._reference, lambda: made_up, False, in_half)

    def _run_source(
        self, draft: _Draft, signature: Graph, settings: Settings | None, meanwhile: Callable[[], None]
    ) -> list[Sample]:
        self.progress("running the source")
        most = _VALIDATED_OF_CALIBRATION if settings else None
        given = itertools.islice(self.data(signature), most) if self.data else None
        self._oracle.chores.append(meanwhile)
        samples = answered_samples(given, draft.maker, self._oracle, with_probes=not self._has_doubles)
        self._oracle.do_chores()
        return samples

    @cached_property
    def _oracle(self) -> Oracle:
        return Oracle(self.source)

    @cached_property
    def _has_doubles(self) -> bool:
        return has_doubles(self.source)

    def _check_doubles(self, samples: list[Sample]) -> None:
        if self._has_doubles and not self._accepts_float32 and samples:
            from ..validate.doubles import check_doubles

            check_doubles(self.source, self._as_lowered(), samples, self.rules.ops)

    def _simplify(self, draft: _Draft) -> None:
        self.progress("optimising")
        if self.wants_channels_last:
            draft.channels_last.extend(make_images_channels_last(draft.graph, draft.workspace))
            self.notes.append(f"channels-last: {', '.join(draft.channels_last) or 'nothing is image-like'}")
        if self.compiler:
            self.compiler.simplify(draft.graph, draft.workspace)
        else:
            simplify(draft.graph, draft.workspace, self.rules.target)
        self.notes += draft.workspace.notes

    def _write_valid_floats(self, draft: _Draft, file: Path, samples: list[Sample]) -> tuple[_Draft, Graph]:
        """Starts again without an optional rewrite, where that makes the file wrong."""
        first_fault = None
        while True:
            try:
                return draft, self._write_floats(draft, file, samples)
            except RewriteFault as fault:
                first_fault = first_fault or fault
                applied = suspect(fault.origin, draft.workspace)
                if applied is None or len(self._faulty) == _MOST_FAULTY_REWRITES:
                    raise first_fault from None
            self._faulty.add((applied.rule.at, applied.node))
            rewrite = f"the rewrite `{applied.rule.entry['name']}` ({applied.rule.at})"
            self.notes.append(f"{applied.node} is converted without {rewrite}, which gave a wrong result there")
            draft = self._lower(self.journal and Journal())
            self._simplify(draft)

    def _write_floats(self, draft: _Draft, file: Path, samples: list[Sample] | None) -> Graph:
        self._hand_to_journal(draft)
        written, sources = self._write(draft, file)
        if samples is not None:
            self.progress("validating")
            program, table = runnable(file, self.rules), self.rules.ops
            validator = Validator(program, written, sources, draft.channels_last, table, self._oracle, self._as_lowered)
            self.validation = validator.validate(samples)
            check_large_sizes(written, draft.maker.search, table)
            self.notes += self.validation.notes
        return written

    def _write_quantized(
        self, file: Path, settings: Settings | None, came_quantized: bool, measurement: Measurement, validate: bool
    ) -> Graph | None:
        """Starts from the source again, since integers call for other rewrites than floats do."""
        from ..quantize import Dataset, Settings, as_fed, quantize

        settings = settings or Settings(None)
        draft = self._lower(self.journal and Journal())
        draft.workspace.integers = "i8" if came_quantized else settings.integers
        draft.workspace.growth = 0  # who quantizes wants a small file
        self._simplify(draft)
        self._require_samples(settings, any_has("marks_grid", draft.graph.ops, self.rules.ops))
        dataset = Dataset(
            partial(measurement.inputs, draft.graph, draft.channels_last),
            measurement.are_real,
            measurement.evaluator.signal,
            partial(self._measure_candidate, measurement, draft, file.with_name(f"{file.name}.candidate")),
        )
        quantize = self.compiler.quantizer(draft.workspace, quantize) if self.compiler else quantize
        with running_meanings(draft.workspace):
            self.outcome = outcome = quantize(draft.graph, draft.workspace, settings, dataset, self.progress)
        if outcome is None:
            if settings.mode:
                self.notes.append("the model came quantized, and none of its ops can run on integers")
            return None
        self.fidelity = outcome.fidelity
        self.notes += [*outcome.notes, *self._reference.notes]
        draft = draft._replace(graph=outcome.graph)
        self._hand_to_journal(draft)
        self._place(draft, [as_fed(outcome.graph, outcome.sample)] if outcome.sample and validate else [])
        return self._write(draft, file)[0] if self._writes_tflite else outcome.graph

    @property
    def _writes_tflite(self) -> bool:
        return "tflite" in self.rules.target.writes

    def _measure_candidate(self, measurement: Measurement, draft: _Draft, file: Path, graph: Graph) -> Fidelity:
        """Takes a copy of the graph through the steps that the chosen one will take, and measures its file."""
        draft = draft._replace(graph=graph.copy()[0])
        journal, draft.workspace.journal = draft.workspace.journal, None
        try:
            if self.compiler:
                self.compiler.repair(draft.graph, draft.workspace)
            if not self._writes_tflite:  # a command sequence is held to this graph, bit for bit
                return measurement.of(draft.graph, draft.channels_last, is_tflite=False)
            self._write(draft, file)
            self.progress("measuring")
            return measurement.of(runnable(file, self.rules), draft.channels_last)
        finally:
            draft.workspace.journal = journal
            file.unlink(missing_ok=True)

    def _hand_to_journal(self, draft: _Draft) -> None:
        """The journal follows the graph that is to be written, through the changes that it has yet to undergo."""
        if self.journal and draft.workspace.journal:
            self.journal.events, self.journal.graph = draft.workspace.journal.events, draft.graph
            draft.workspace.journal = self.journal

    def _place(self, draft: _Draft, feeds: Iterable[list[Array]]) -> None:
        if self.compiler:
            self.compiler.repair(draft.graph, draft.workspace)
            self.placement = self.compiler.finish(draft.graph, draft.workspace, list(feeds))

    def _write(self, draft: _Draft, file: Path) -> tuple[Graph, dict[str, Source]]:
        """Gives the graph as the file holds it."""
        self.progress("writing")
        workspace = draft.workspace
        graph = self.compiler.for_tflite(draft.graph, workspace) if self.compiler else draft.graph
        seal(graph, workspace)
        offsets = self.compiler.plan(graph, workspace) if self.compiler else None
        runtime, sizes = Runtime(workspace), draft.maker.search.smallest()
        self.requirement = needed = runtime.requirement(graph)
        stamp = needed and RuntimeStamp(needed.release.number, needed.marker)
        file.unlink(missing_ok=True)
        with file.open("x+b") as stream:
            return graph, write_tflite(graph, stream, self.rules.ops, runtime.version, sizes, offsets, stamp)

    def _as_lowered(self, part: Model | None = None, ports: list[Port] | None = None) -> Lowered:
        """The source, or a part of it, as the converters alone leave it."""
        workspace = Workspace(self.rules)
        lowered = lower(part or self.source, self.ports if ports is None else ports, workspace)
        expand_meanings(lowered.graph, workspace)
        return lowered
