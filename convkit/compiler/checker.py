"""Holds compilations to their source: validates a float file, and sets up the measurement of a lossy one."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

from ..builder import Workspace
from ..compilation import Compilation
from ..errors import ConvkitError
from ..frontend.doubles import has_doubles
from ..frontend.graphs import Port
from ..frontend.reader import Model
from ..ir import Graph
from ..lowering import Lowered, lower
from ..passes.legalize import decompose_all
from ..programs import runnable
from ..samples.reading import Sample
from ..validate import (
    InputMaker,
    Oracle,
    PrivateOps,
    Reference,
    Validation,
    Validator,
    answered_samples,
    check_large_sizes,
)
from .source import SourceModel

if TYPE_CHECKING:
    from .measurement import Measurement

_VALIDATED_OF_CALIBRATION = 4  # samples
_NEEDS_SAMPLES = (
    "integer quantization needs real inputs for calibration: pass --data with an .npz of stacked samples, "
    "or a folder of .npz, .npy or image files (with --mean and --std). A few dozen are enough"
)


class Checker:
    def __init__(self, source: SourceModel, lowered: Compilation) -> None:
        """Takes the signature and the sizes from `lowered`, on which no pass may have run yet."""
        graph = lowered.graph
        self.source, self.options, self.progress = source, lowered.options, lowered.progress
        self.signature = Graph.between(graph.named_inputs, graph.named_outputs)
        self.maker = InputMaker(graph, lowered.workspace)
        self.oracle = Oracle(source.model, PrivateOps(self.options.rules))
        self.has_doubles = has_doubles(source.model)
        self._answers: list[Sample] | None = None

    def require_calibration_samples(self, has_ranges: bool) -> None:
        settings = self.options.quantization
        if settings and settings.integers and not self.source.read_samples and not has_ranges:
            raise ConvkitError(_NEEDS_SAMPLES)

    def check_calibration_samples(self, lowered: Graph) -> None:
        settings = self.options.quantization
        calibrates = settings and settings.mode != "float16"
        if calibrates and self.source.read_samples and not self.options.trust_data:
            from ..validate.inputs.sample_checks import check_calibration

            check_calibration(lowered, self._users_rows(), self.options.rules.ops)

    @contextmanager
    def source_running(self) -> Iterator[None]:
        """ONNX Runtime works on the first sample meanwhile, on a thread of its own."""
        if self._answers is None:
            self.progress("running the source")
            self.oracle.run_ahead(self._given[0] if self._given else Sample(self.maker.first_feeds(), {}))
        try:
            yield
            self._answered()
        finally:
            self.oracle.release()

    def samples(self) -> list[Sample]:
        """The samples that validation uses, without the implausible ones that only probe for faults."""
        return [sample for sample in self._answered() if not sample.is_probe] if self.options.validate else []

    def validate(self, compilation: Compilation) -> Validation:
        self.progress("validating")
        rules, written = self.options.rules, compilation.finalized
        program, channels_last = runnable(compilation.files[".tflite"], rules), list(compilation.channels_last)
        validator = Validator(program, written, compilation.sources, channels_last, rules.ops, self.oracle, self.lower)
        validation = validator.validate(self._answered())
        check_large_sizes(written, self.maker.search, rules.ops)
        return validation

    @cached_property
    def measurement(self) -> Measurement:
        from .measurement import Measurement

        if self.source.read_samples:
            return Measurement(self.reference, self._users_rows, are_real=True)
        made_up = self.samples()
        made_up += self.maker.further(self.oracle, made_up[0]) if made_up else []
        self.oracle.release()
        return Measurement(self.reference, lambda: made_up, are_real=False)

    @cached_property
    def reference(self) -> Reference:
        return Reference(self.oracle, self.lower().graph, self.options.rules.ops)

    @cached_property
    def _given(self) -> list[Sample] | None:
        read, most = self.source.read_samples, _VALIDATED_OF_CALIBRATION if self.options.quantization else None
        return list(itertools.islice(read(self.signature), most)) if read else None

    def _answered(self) -> list[Sample]:
        """The samples to validate on, with the source's results."""
        if self._answers is None:
            given = None if self._given is None else iter(self._given)
            self._answers = answered_samples(given, self.maker, self.oracle, with_probes=not self.has_doubles)
            if self.has_doubles and not self.options.float32 and self._answers:
                from ..validate.doubles import check_doubles

                at_splits = self.maker.right_at_splits(self.oracle)
                self.oracle.release()
                table, rounds_inputs = self.options.rules.ops, self.options.float32_ports
                check_doubles(self.source.model, self.lower(), self._answers, at_splits, table, rounds_inputs)
        return self._answers

    def _users_rows(self) -> Iterator[Sample]:
        from ..validate.inputs.batches import split_batches

        assert self.source.read_samples is not None
        return split_batches(self.signature, self.source.read_samples(self.signature), lambda: self.reference.lowered)

    def lower(self, part: Model | None = None, ports: list[Port] | None = None) -> Lowered:
        """The source, or a part of it, as the converters alone leave it."""
        workspace = Workspace(self.options.rules)
        lowered = lower(part or self.source.model, self.source.ports if ports is None else ports, workspace)
        decompose_all(lowered.graph, workspace)
        return lowered
