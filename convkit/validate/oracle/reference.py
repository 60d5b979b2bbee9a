"""The results that a lossy program is measured against."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from ...execute import Draws, execute
from ...ir import Array, Graph
from ...language import OpTable
from ...samples.reading import Sample
from .onnx_runtime import NoAnswer
from .oracle import Oracle


@dataclass
class Reference:
    """Gives the source's results, from ONNX Runtime where it can run the source.

    Its random ops cannot be told what to draw. So then the source runs on numpy, as the converters leave it.
    """

    oracle: Oracle
    lowered: Graph
    table: OpTable
    notes: dict[str, None] = field(default_factory=dict)

    @cached_property
    def _draws(self) -> Draws:
        return Draws(self.lowered, self.table)

    def __call__(self, sample: Sample, seed: int) -> Mapping[str, Array]:
        if self._draws.places:
            self.notes["the SQNR is against the float conversion, with the same random numbers in both"] = None
            return self._on_numpy(sample, seed)
        try:
            return self.oracle.completed(sample).expected
        except NoAnswer:
            if not self.lowered.ops:
                raise
            self.notes["ONNX Runtime cannot run the source on every sample, so the float conversion stands in"] = None
            return self._on_numpy(sample, seed) | sample.expected

    def _on_numpy(self, sample: Sample, seed: int) -> dict[str, Array]:
        inputs = [sample.feeds[name] for name in self.lowered.input_names]
        outputs = execute(self.lowered, inputs, None, self._draws.watch(seed))
        return dict(zip(self.lowered.output_names, outputs, strict=True))
