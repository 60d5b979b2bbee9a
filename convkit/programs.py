"""Runs and lists converted files, on the user's samples."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from numpy.typing import ArrayLike

from . import arguments
from .arguments import Samples
from .backends.tflite.metadata import recorded
from .backends.tflite.reader import read_tflite
from .builder import Workspace
from .errors import ExecutionError, ModelError, UsageError
from .execute import prepared
from .ir import NUMPY_TYPES, Array, Graph
from .language import Rules
from .options import Packs, PathLike, loaded
from .passes.legalize import decompose_all
from .samples.pictures import NO_IMAGES, is_picture
from .samples.reading import Pixels, Sample, checked_samples, read_samples, sample_files

Data: TypeAlias = PathLike | Array | Mapping[str, ArrayLike] | Iterable[Array | Mapping[str, ArrayLike]]


def run_program(
    program: PathLike,
    data: Data,
    *,
    rules: Packs = (),
    signature: str | None = None,
    reset_every: int | None = None,
    mean: Sequence[float] = (),
    std: Sequence[float] = (),
    bgr: bool = False,
) -> list[dict[str, Array]]:
    """Runs a converted file on numpy, and gives the outputs for each sample.

    A command sequence carries its state from one sample to the next, and zeroes it after every `reset_every` samples.
    """
    program, samples = arguments.path("program", program), arguments.samples(data)
    pixels = arguments.pixels(mean, std, bgr)
    if program.suffix == ".json":
        return _run_sequence(program, samples, pixels, reset_every)
    rules = loaded(rules)
    graph = runnable(program, rules, signature)
    if not pixels and has_pictures(samples) and all(x.dtype[0] == "f" for x in graph.inputs):
        pixels = recorded(program).pixels
    execute, results = prepared(graph, rules.ops), []
    for sample in samples_of(samples, graph, pixels):
        try:
            arrays = execute([sample.feeds[name] for name in graph.input_names])
        except MemoryError:
            raise ExecutionError("the program needs more memory than there is") from None
        results.append(dict(zip(graph.output_names, arrays, strict=True)))
    return results


def list_program(program: PathLike) -> str:
    """A command sequence as text."""
    from .backends.commands.listing import listing
    from .backends.commands.reader import read_sequence

    if not os.fspath(program).endswith(".json"):
        raise UsageError(f"only a command sequence can be listed, and {program} is not an .npu.json file")
    return listing(read_sequence(Path(program)))


def runnable(file: Path, rules: Rules, signature: str | None = None) -> Graph:
    """Reads a .tflite, and decomposes the ops that the executor has no kernel for."""
    graph = read_tflite(file, rules.ops, signature)
    decompose_all(graph, Workspace(rules))
    return graph


def files_of(data: Samples | None) -> list[Path]:
    return sample_files(data) if isinstance(data, Path) else []


def has_pictures(data: Samples | None) -> bool:
    return any(map(is_picture, files_of(data)))


def samples_of(data: Samples, graph: Graph, pixels: Pixels | None = None, mixed: bool = False) -> Iterator[Sample]:
    if pixels and not isinstance(data, Path):
        raise UsageError(NO_IMAGES)
    inputs = {name: (NUMPY_TYPES[x.dtype], x.shape) for name, x in graph.named_inputs.items()}
    outputs = {name: len(x.shape) for name, x in graph.named_outputs.items()}
    return (
        read_samples(data, inputs, outputs, pixels, mixed)
        if isinstance(data, Path)
        else checked_samples(data, inputs, outputs)
    )


def _run_sequence(
    program: Path, data: Samples, pixels: Pixels | None, reset_every: int | None
) -> list[dict[str, Array]]:
    from .backends.commands.machine import Machine
    from .backends.commands.reader import read_sequence

    sequence = read_sequence(program)

    def read(names: list[str]) -> list[Sample]:
        signature = Graph.between({name: sequence.inputs[name] for name in names}, sequence.outputs)
        return list(samples_of(data, signature, pixels))

    try:
        samples = read([name for name in sequence.inputs if name not in sequence.state])
    except ModelError as error:
        try:
            samples = read(list(sequence.inputs))  # they may set the state themselves
        except ModelError:
            raise error from None
    machine, results = Machine(sequence), []
    for number, sample in enumerate(samples):
        if reset_every and number % reset_every == 0:
            machine.reset()
        results.append(machine.run(sample.feeds))
    return results
