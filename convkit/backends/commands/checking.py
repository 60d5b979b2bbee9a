"""Runs a written command sequence in its arena, and compares it with the graph that it was made from."""

import json
from pathlib import Path

from ...compilation import Compilation
from ...errors import ExecutionError, ValidationError
from ...execute import prepared
from ...language.specs.ops import any_has
from ...npu.state import with_state_requantized
from ...passes.layout import as_stored
from ...passes.legalize import decompositions_as_kernels
from ...quantize import as_fed
from ...validate.compare import END_TO_END, compare
from .machine import Machine
from .reader import sequence_of


def check_in_arena(compilation: Compilation, listing: Path, constants: Path) -> None:
    graph, workspace, samples = compilation.graph, compilation.workspace, compilation.samples()
    if not samples or any_has("random", graph.all_ops(), workspace.rules.ops):
        return
    inputs = [as_fed(graph, as_stored(graph, sample.feeds, compilation.channels_last)) for sample in samples]
    with decompositions_as_kernels(workspace):
        answers = list(map(prepared(with_state_requantized(graph, workspace), None), inputs))
    machine = Machine(sequence_of(json.loads(listing.read_bytes()), constants.read_bytes()))
    for arrays, wanted in zip(inputs, answers, strict=True):
        try:
            got = machine.run(dict(zip(graph.input_names, arrays, strict=True)))
        except ExecutionError as error:
            raise ValidationError(f"the command sequence does not run: {error}") from None
        for name, want in zip(graph.output_names, wanted, strict=True):
            if (difference := compare(got[name], want, END_TO_END)).share_outside:
                raise ValidationError(f"run in its arena, the command sequence gives a wrong `{name}`: {difference}")
