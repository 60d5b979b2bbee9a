"""Writes a command sequence and what is made from it, and checks the written bytes."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...errors import ExecutionError, ValidationError
from ...samples.reading import Sample
from ...validate.compare import END_TO_END, compare
from .machine import Machine
from .reader import sequence_of
from .sequence import CommandSequence
from .writer import write_sequence


def write_and_check(sequence: CommandSequence, files: Mapping[str, Path], answers: Sequence[Sample]) -> None:
    """`answers` have the outputs that the validated graph gives."""
    with (
        files[".npu.json"].open("w", encoding="ascii", newline="\n") as text,
        files[".npu.bin"].open("wb") as constants,
    ):
        document = write_sequence(sequence, text, constants)
    if ".timvx.cc" in files:
        from ..timvx.source import timvx_source

        files[".timvx.cc"].write_text(timvx_source(document), encoding="ascii", newline="\n")
    if not answers:
        return
    machine = Machine(sequence_of(json.loads(files[".npu.json"].read_bytes()), files[".npu.bin"].read_bytes()))
    for sample in answers:
        try:
            got = machine.run(sample.feeds)
        except ExecutionError as error:
            raise ValidationError(f"the command sequence does not run: {error}") from None
        for name, want in sample.expected.items():
            if (difference := compare(got[name], want, END_TO_END)).share_outside:
                raise ValidationError(f"run in its arena, the command sequence gives a wrong `{name}`: {difference}")
