"""Measures the files of a conversion that loses precision, against the source."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ..backends import TFLiteBackend
from ..compilation import Compilation, Purpose
from ..errors import ValidationError
from ..execute import Draws, execute
from ..execute.half import execute_in_half
from ..fidelity import Evaluator, Fidelity
from ..fidelity.flips import deciding_ops
from ..fidelity.softmax import final_logits
from ..ir import Array, Graph, Op, Tensor
from ..npu.device import Device
from ..passes.dataflow import Dataflow
from ..passes.layout import CHANNELS_LAST, as_stored
from ..programs import runnable
from ..quantize import Dataset, as_fed
from ..samples.reading import Sample
from ..validate import Reference
from .schedule import AFTER_QUANTIZATION, compile


@dataclass
class Measurement:
    """Runs a compilation's file and its source on the same samples."""

    reference: Reference
    samples: Callable[[], Iterable[Sample]]
    are_real: bool

    def __post_init__(self) -> None:
        source = Dataflow(self.reference.lowered, self.reference.table)
        self.evaluator = Evaluator(source, self.reference, self.samples, self.are_real)

    def dataset(self, compilation: Compilation) -> Dataset:
        """What the quantizer calibrates on, and how it has its candidates measured."""
        graph, channels_last = compilation.graph, compilation.channels_last

        def inputs() -> Iterator[list[Array]]:
            return (as_stored(graph, sample.feeds, channels_last) for sample in self.evaluator.samples())

        return Dataset(inputs, self.are_real, self.evaluator.signal, partial(self._of_candidate, compilation))

    def _of_candidate(self, compilation: Compilation, graph: Graph) -> Fidelity:
        """Takes a copy of the graph through the passes that the chosen one will take, and measures its file."""
        file = compilation.files[".tflite"].with_name(f"{compilation.files['.tflite'].name}.candidate")
        candidate = replace(
            compilation,
            graph=graph.copy()[0],
            purpose=Purpose.CANDIDATE,
            workspace=replace(compilation.workspace, journal=None, notes={}),
            backends=[TFLiteBackend()] if compilation.writes_tflite else [],
            files={".tflite": file},
        )
        try:
            compile(candidate, AFTER_QUANTIZATION)
            fidelity = self.of(candidate)
            compilation.workspace.notes.update(dict.fromkeys(fidelity.notes))
            return fidelity
        finally:
            file.unlink(missing_ok=True)

    def of(self, compilation: Compilation) -> Fidelity:
        """Measures the written .tflite. A command sequence is held to its graph bit for bit, so that stands for it."""
        compilation.progress("measuring")
        rules, channels_last = compilation.options.rules, compilation.channels_last
        program = runnable(compilation.files[".tflite"], rules) if compilation.writes_tflite else compilation.graph
        draws, table = Draws(program, rules.ops), rules.ops if compilation.writes_tflite else None
        compute = partial(execute_in_half, on_cpu=_on_cpu(program, compilation)) if rules.target.in_float16 else execute

        def in_source_order(name: str, array: Array) -> Array:
            is_moved = name in channels_last or name.rpartition(":")[0] in channels_last  # a part, like its whole
            return array.transpose(np.argsort(CHANNELS_LAST)) if is_moved and array.ndim == 4 else array

        compared = {x for op in deciding_ops(program, rules.ops) for x in op.inputs if x}
        operands, logits, inner = dict[Tensor, Array](), final_logits(program, rules.ops), dict[str, Array]()

        def watch(seed: int, op: Op, results: list[Array]) -> list[Array]:
            results = draws.of(op, results, seed)
            for x in compared.intersection(op.outputs):
                operands.setdefault(x, x.dequantize(results[op.outputs.index(x)]))
            for name, x in (entry for entry in logits.items() if entry[1] in op.outputs):
                inner[name] = x.dequantize(results[op.outputs.index(x)])
            return results

        def run(feeds: Mapping[str, Array], seed: int) -> dict[str, Array]:
            operands.clear()
            inputs = as_fed(program, as_stored(program, feeds, channels_last))
            results = compute(program, inputs, table, partial(watch, seed) if compared or logits else draws.watch(seed))
            outputs = zip(program.output_names, program.outputs, results, strict=True)
            return {name: in_source_order(name, x.dequantize(array)) for name, x, array in outputs} | inner

        try:
            fidelity = self.evaluator(run, (lambda: list(operands.values())) if compared else None)
        finally:
            self.reference.oracle.release()
        compilation.workspace.notes.update(dict.fromkeys(fidelity.notes))
        return fidelity

    def check_half(self, fidelity: Fidelity, least: float | None) -> None:
        """Refuses a float file that the device's float16 spoils."""
        if shortfall := next(fidelity.shortfalls(least), None):
            advice = "" if self.are_real else "the inputs were random, so pass real ones with --data, or "
            raise ValidationError(
                f"in the device's float16, {shortfall}\n"
                f"{advice}make the app compute in float32, and pass --min-sqnr off"
            )


def _on_cpu(program: Graph, compilation: Compilation) -> set[Op]:
    device = Device(compilation.workspace)
    return {op for op in program.all_ops() if device.refusal(op)}
