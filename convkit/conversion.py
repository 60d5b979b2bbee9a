"""The result of a conversion, as `convert` returns it."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from .frontend.graphs import Port
from .ir import Graph
from .passes.legalize import Requirement
from .signatures import Part
from .validate import Validation

if TYPE_CHECKING:
    from .fidelity import Decisions
    from .npu.summary import Placement
    from .npu.tiling.summary import Tiling

_Figure = TypeVar("_Figure")


class Signature(NamedTuple):
    inputs: list[Port]
    outputs: list[Port]

    @classmethod
    def of(cls, graph: Graph) -> "Signature":
        sides = (graph.input_names, graph.inputs), (graph.output_names, graph.outputs)
        return cls(*(list(map(Port.of, *side)) for side in sides))


@dataclass
class Conversion:
    path: Path | None
    content: bytes | None  # the file itself, if it was given no path
    size: int
    inputs: list[Port]
    outputs: list[Port]
    signatures: dict[str, Signature]  # by key, if there are several; `inputs` and `outputs` are those of the first
    source_ops: int
    ops: Counter[str]
    transposes: int
    validation: Validation | None
    notes: list[str]
    sqnr: dict[str, float]  # of a file that loses precision, in dB, by output or by part of one
    decisions: dict[str, "Decisions"]  # of the same, by output
    kl_divergence: float | None  # of a quantized decoder's next token from the source's, in nats
    layer_sqnr: dict[str, float]  # of a quantized model, each node's own
    widened: list[str]
    placement: "Placement | None"  # for a target that takes only some ops
    tiling: "Tiling | None"  # with `max_arena`
    runtime: Requirement | None  # the oldest that runs the file, unless the target has a runtime of its own
    files: list[Path]  # all that were written, `path` first
    contents: dict[str, bytes]  # of the same by suffix, if they were given no path
    files_read: list[Path]  # the model, its external data, the samples and the rules

    @property
    def min_runtime_version(self) -> str | None:
        """As in the file's metadata, like 2.14.0."""
        return ".".join(map(str, self.runtime.release.number)) if self.runtime else None


def described(parts: Sequence[Part], files: dict[str, Path], paths: list[Path], files_read: list[Path]) -> Conversion:
    """The last part's compilation is the one that wrote the files."""

    def keyed(part: Part, text: str) -> str:
        return f"{part.key}: {text}" if len(parts) > 1 else text

    def merged(figures: Callable[[Part], Mapping[str, _Figure] | None]) -> dict[str, _Figure]:
        return {keyed(part, name): x for part in parts for name, x in (figures(part) or {}).items()}

    _, driver, result = parts[-1]
    rules, by_model = driver.options.rules, {part.driver.source.model: part for part in parts}
    source_ops = [op for part in by_model.values() for op in part.source_ops]
    if driver.journal:
        driver.journal.source_ops = source_ops
    contents = {} if paths else {suffix: file.read_bytes() for suffix, file in files.items()}
    graph = result.written if result.writes_tflite or result.signatures else result.graph
    main_suffix, kinds = next(iter(files)), Counter(op.kind for op in graph.all_ops())
    # A channels-first device needs other transposes than the channels-last graph has.
    stored = (
        result.placed.graph if result.placed and graph is result.graph and rules.target.is_channels_first else graph
    )
    validations = [part.driver.validation for part in parts if part.driver.validation]
    worst = merged(lambda part: part.driver.validation.worst if part.driver.validation else None)
    random = {keyed(x, name) for x in parts if x.driver.validation for name in x.driver.validation.random}
    checked = Validation(
        sum(x.samples for x in validations), worst, {note: None for x in validations for note in x.notes}, random
    )
    notes = [_notes(part) for part in parts]
    shared = [note for note in notes[0] if all(note in others for others in notes)]
    fidelities = [part.driver.fidelity for part in parts if part.driver.fidelity]
    return Conversion(
        path=paths[0] if paths else None,
        content=contents.get(main_suffix),
        size=files[main_suffix].stat().st_size,
        inputs=Signature.of(graph).inputs,
        outputs=Signature.of(graph).outputs,
        signatures={key: Signature.of(own) for key, own in result.signatures.items()},
        source_ops=len(source_ops),
        ops=kinds,
        transposes=sum(bool(rules.ops[op.kind].layout.permutation) for op in stored.all_ops()),
        validation=checked if validations else None,
        notes=shared + [keyed(part, x) for part, own in zip(parts, notes, strict=True) for x in own if x not in shared],
        sqnr=merged(lambda part: part.driver.fidelity.sqnr if part.driver.fidelity else None),
        decisions=merged(lambda part: part.driver.fidelity.decisions if part.driver.fidelity else None),
        kl_divergence=next((x.kl for x in fidelities if x.kl is not None), None),
        layer_sqnr=merged(lambda part: part.compilation.outcome.layers if part.compilation.outcome else None),
        widened=[keyed(x, node) for x in parts if x.compilation.outcome for node in x.compilation.outcome.widened],
        placement=result.placed.summary if result.placed else None,
        tiling=result.tiling,
        runtime=result.requirement,
        files=paths,
        contents=contents,
        files_read=files_read,
    )


def _notes(part: Part) -> list[str]:
    _, driver, compilation = part
    notes = [*driver.notes, *compilation.workspace.notes, *(driver.validation.notes if driver.validation else ())]
    if driver.fidelity and driver.options.target.in_float16:
        notes.append("the SQNR is that of a simulation of the device's float16")
    return list(dict.fromkeys(notes))
