"""Measures the files of a conversion that loses precision, against the source."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..errors import ValidationError
from ..execute import Draws, execute
from ..execute.half import execute_in_half
from ..fidelity import Evaluator, Fidelity
from ..ir import Array, Graph, Op
from ..passes.dataflow import Dataflow
from ..passes.layout import CHANNELS_LAST, as_stored
from ..quantize import as_fed, real_values
from ..samples.reading import Sample
from ..validate import Reference


@dataclass
class Measurement:
    reference: Reference
    samples: Callable[[], Iterable[Sample]]
    are_real: bool
    in_half: Callable[[Op], bool] | None = None  # for a device that computes in float16, whether it takes an op

    def __post_init__(self) -> None:
        source = Dataflow(self.reference.lowered, self.reference.table)
        self.evaluator = Evaluator(source, self.reference, self.samples, self.are_real)

    def inputs(self, graph: Graph, channels_last: Collection[str]) -> Iterator[list[Array]]:
        return (as_stored(graph, sample.feeds, channels_last) for sample in self.samples())

    def of(self, program: Graph, channels_last: Collection[str], is_tflite: bool = True) -> Fidelity:
        draws, table = Draws(program, self.reference.table), self.reference.table if is_tflite else None
        on_cpu = {op for op in program.all_ops() if self.in_half and not self.in_half(op)}
        compute = partial(execute_in_half, on_cpu=on_cpu) if self.in_half else execute

        def in_source_order(name: str, array: Array) -> Array:
            is_moved = name in channels_last or name.rpartition(":")[0] in channels_last  # a part, like its whole
            return array.transpose(np.argsort(CHANNELS_LAST)) if is_moved and array.ndim == 4 else array

        def run(feeds: Mapping[str, Array], seed: int) -> dict[str, Array]:
            results = compute(
                program, as_fed(program, as_stored(program, feeds, channels_last)), table, draws.watch(seed)
            )
            outputs = zip(program.output_names, program.outputs, results, strict=True)
            return {name: in_source_order(name, real_values(x, array)) for name, x, array in outputs}

        try:
            return self.evaluator(run)
        finally:
            self.reference.oracle.release()

    def check_half(self, fidelity: Fidelity, least: float | None) -> None:
        """Refuses a float file that the device's float16 spoils."""
        if shortfall := next(fidelity.shortfalls(least), None):
            advice = "" if self.are_real else "the inputs were made up, so pass real ones with --data, or "
            raise ValidationError(
                f"in the device's float16, {shortfall}\n"
                f"{advice}make the app compute in float32, and pass --min-sqnr off"
            )
