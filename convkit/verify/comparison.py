"""Runs a converted program beside its source, compares their outputs, and finds the first node that differs."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from .. import arguments
from ..backends.tflite.metadata import Recorded, recorded
from ..builder import Workspace
from ..compiler.for_apps import ForApps, SampleReader, for_apps
from ..compiler.source import selected
from ..decoders.roles import cache_pairs
from ..description import Description
from ..errors import ConvkitError, UsageError, ValidationError
from ..fidelity import Decisions, Evaluator, decibels, worst
from ..fidelity.evaluator import whole
from ..fidelity.flips import deciding_ops
from ..fidelity.softmax import final_logits
from ..fidelity.tokens import TokenAgreement
from ..frontend.graphs import Port, label, needed_nodes
from ..frontend.model_folder import ModelFolder
from ..frontend.reader import Model, read_model
from ..ir import NUMPY_TYPES, Array, Dim, Graph, Source, Tensor
from ..language import Rules
from ..language.specs.ops import any_has
from ..lowering import lower
from ..options import Options, Packs, PathLike, loaded
from ..passes.dataflow import Dataflow
from ..passes.layout import CHANNELS_LAST
from ..passes.layout.orders import Order, identity, inverse, permuted
from ..passes.legalize import decompose_all
from ..programs import Data, has_pictures, samples_of
from ..samples.pictures import NO_IMAGES
from ..samples.reading import Pixels, Sample
from ..validate import InputMaker, NoAnswer, Oracle, Reference, answered_samples
from ..validate.compare import END_TO_END, Difference, compare
from ..validate.inputs.batches import split_batches
from ..validate.stepwise import SOURCE_DOES_NOT_RUN, Divergence, Trace, random_tensors
from .matching import matched_by_name, orders, paired, parts_of
from .programs import Program, decoder_programs, open_program, tflite_of

_FLOAT_KL = 1e-4  # nats; float16 sources come to a tenth of it
_SAME_TENSOR = 30.0  # dB: above this, two float tensors of one name are taken to mean the same


class Agreement(NamedTuple):
    difference: Difference
    sqnr: float
    order: Order


@dataclass
class Verification:
    samples: int = 0
    outputs: dict[str, Agreement] = field(default_factory=dict)  # the worst of all samples, by the source's name
    sqnr: dict[str, float] = field(default_factory=dict)  # of a lossy program, as in a conversion
    decisions: dict[str, Decisions] = field(default_factory=dict)
    kl_divergence: float | None = None  # of a decoder with a fixed cache
    problems: list[str] = field(default_factory=list)  # none if the program agrees with its source
    notes: dict[str, None] = field(default_factory=dict)
    random: set[str] = field(default_factory=set)  # the outputs whose error comes from drawing other random numbers


def verify(
    model: PathLike | bytes | onnx.ModelProto,
    program: PathLike,
    *,
    runtime: str = "numpy",
    signature: str | None = None,
    rules: Packs = (),
    data: Data | None = None,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    dims: Mapping[str, int] | None = None,
    min_sqnr: float | None = 12.0,
    max_kl: float | None = 0.25,
    tokenizer: PathLike | None = None,
    mean: Sequence[float] = (),
    std: Sequence[float] = (),
    bgr: bool = False,
    pixels: bool = False,
    softmax: bool | Sequence[str] = False,
) -> Verification:
    """Compares a converted file with its source model.

    A float program must agree up to rounding, and a quantized one must reach `min_sqnr` in every output.
    """
    rules, samples = loaded(rules), None if data is None else arguments.samples(data)
    source, ports = selected(
        read_model(arguments.model(model)), rules, arguments.shapes(shapes), arguments.dims(dims), (), ()
    )
    with tflite_of(Path(program)) as file:
        if signature is None and cache_pairs(source, {}) and (programs := decoder_programs(file, runtime, rules)):
            from .decoders import DECODED_TOKENS, agreement

            folder = ModelFolder.named(None if tokenizer is None else Path(tokenizer)).or_beside(source.own_file)
            found = agreement(source, ports, programs, samples, folder, DECODED_TOKENS[runtime])
            return _of_decoder(found, arguments.nats(max_kl) if programs["decode"].is_lossy else _FLOAT_KL)
    opened = open_program(Path(program), runtime, rules, signature)
    asked = Recorded(arguments.pixels(mean, std, bgr), pixels, arguments.softmax(softmax))
    source, ports, read, notes, _ = _as_converted(source, ports, samples, opened, asked, recorded(Path(program)), rules)
    choices = _input_orders(opened.graph, ports)
    failures: list[Verification | ConvkitError] = []
    for layout in dict.fromkeys(tuple(found[end] for found in choices) for end in (0, -1)):
        try:
            comparison = _Comparison(source, opened, rules, list(layout), min_sqnr)
            comparison.result.notes |= dict.fromkeys(notes)
            if not (result := comparison.run(ports, read)).problems:
                return result
            failures.append(result)
        except ConvkitError as error:
            failures.append(error)
    results = [failure for failure in failures if isinstance(failure, Verification)]
    if not results:
        raise next(failure for failure in failures if isinstance(failure, ConvkitError))
    return max(results, key=lambda result: min(x.sqnr for x in result.outputs.values()))


def _as_converted(
    source: Model,
    ports: list[Port],
    data: arguments.Samples | None,
    program: Program,
    asked: Recorded,
    own: Recorded,
    rules: Rules,
) -> ForApps:
    """The source with the steps around it that the user names, or else those that the file says it has."""
    takes_pixels = asked.takes_pixels or own.takes_pixels
    if asked.pixels and not takes_pixels and data is None:
        raise UsageError(NO_IMAGES)
    pixels = asked.pixels or (own.pixels if takes_pixels or has_pictures(data) else None)
    softmax = asked.softmax or own.softmax
    if not isinstance(softmax, bool) and not asked.softmax:  # another signature may have them
        softmax = [name for name in softmax if name in (x.name for x in source.proto.graph.output)]
    options = Options(rules, data=data, pixels=pixels, takes_pixels=takes_pixels, softmax=softmax, trust_data=True)
    read = (
        None
        if data is None
        else partial(samples_of, data, pixels=None if takes_pixels else pixels, mixed=program.is_lossy)
    )
    found = for_apps(source, ports, read, Description(), options)
    notes = [f"the source gets a softmax on `{name}`" for name in found.description.softmax]
    if takes_pixels:
        mean, std, bgr = pixels or Pixels()
        flags = f"--mean {','.join(map(str, mean))} --std {','.join(map(str, std))}{' --bgr' * bgr}"
        notes.insert(0, f"the program takes pixels, and the source gets them with {flags}")
    return found._replace(notes=notes)


def _of_decoder(found: TokenAgreement, most: float | None) -> Verification:
    result = Verification(1, decisions={"logits": found.top1}, kl_divergence=found.kl)
    if most is not None and not found.kl <= most:
        result.problems.append(f"the KL divergence from the source is {found.kl:.3g}, and may be at most {most:g}")
    return result


def _input_orders(program: Graph, ports: list[Port]) -> list[list[tuple[str, Order]]]:
    """For each input of the program, the source's name for it with each axis order that it could be in."""
    shapes = {port.name: port.shape for port in ports}
    choices = []
    for name, tensor in zip(paired(program.input_names, list(shapes), "inputs"), program.inputs, strict=True):
        choices.append([(name, order) for order in orders(shapes[name] or tensor.shape, tensor.shape)])
        if not choices[-1]:
            raise ValidationError(f"the input `{name}` is {tensor}, which does not fit the source's in any axis order")
    return choices


class _Comparison:
    """Compares a program with its source, for one guess at the axis orders of its inputs."""

    def __init__(
        self, source: Model, program: Program, rules: Rules, inputs: list[tuple[str, Order]], min_sqnr: float | None
    ) -> None:
        self.source, self.program, self.rules, self.inputs = source, program, rules, inputs
        self.min_sqnr = -np.inf if min_sqnr is None else min_sqnr
        self.oracle, self.result = Oracle(source), Verification()
        self.parts = parts_of(program.graph.output_names, self.oracle.names)
        outputs = {name: x for name, x in program.graph.named_outputs.items() if name not in self.parts}
        names = paired(
            list(outputs), [name for name in self.oracle.names if name not in self.parts.values()], "outputs"
        )
        self.outputs = dict(zip(names, outputs.values(), strict=True))
        self.is_moved = any(order != identity(len(order)) for _, order in inputs)

    def run(self, ports: list[Port], read: SampleReader | None) -> Verification:
        result, is_lossy = self.result, self.program.is_lossy
        for name, order in self.inputs:
            self._note_order("input", name, order)
        graph, maker = self._lowered(ports)
        given = read(graph) if read else None
        given = split_batches(graph, given, lambda: graph) if given and is_lossy and graph.ops else given
        if not (samples := answered_samples(given, maker, self.oracle)):
            raise ValidationError("there is no sample to compare on")
        if is_lossy:
            self._measure(graph, samples if given else samples + maker.further(self.oracle, samples[0]), bool(given))
            return result
        for sample in samples if given else samples + maker.with_missing_values(self.oracle):
            self._check(sample)
            result.samples += 1
            if result.problems:
                break
        return result

    def _note_order(self, role: str, name: str, order: Order) -> None:
        if order != identity(len(order)):
            self.result.notes[f"the {role} `{name}` has the source's axes in the order {list(order)}"] = None

    def _lowered(self, ports: list[Port]) -> tuple[Graph, InputMaker]:
        """Lowers the source to learn about its inputs and outputs. Its open sizes are taken from the program."""
        pinned, shapes = dict[Dim, Dim](), {port.name: port.shape for port in ports}
        for (name, order), tensor in zip(self.inputs, self.program.graph.inputs, strict=True):
            theirs = permuted(tensor.shape, inverse(order))
            shapes[name] = shape = shapes[name] or theirs
            pinned |= {a: b for a, b in zip(shape, theirs, strict=True) if type(b) is int}
        ports = [port._replace(shape=tuple(pinned.get(x, x) for x in shapes[port.name] or ())) for port in ports]
        workspace = Workspace(self.rules)
        graph = Graph([Tensor(p.dtype or "f32", p.shape or ()) for p in ports], [], [], [port.name for port in ports])
        with contextlib.suppress(ConvkitError):  # lowering only tells more about the inputs and the outputs
            graph = lower(self.source, ports, workspace).graph
        maker = InputMaker(graph, workspace)
        decompose_all(graph, workspace)
        if not graph.outputs:
            graph.output_names = [*self.outputs, *dict.fromkeys(self.parts.values())]
            graph.outputs = [Tensor("f32" if x.quantization else x.dtype, x.shape) for x in self.outputs.values()]
            graph.outputs += [
                Tensor("f32", self.program.graph.named_outputs[f"{name}:0"].shape)
                for name in graph.output_names[len(self.outputs) :]
            ]
        return graph, maker

    def _fed(self, feeds: Mapping[str, Array]) -> list[Array]:
        pairs = zip(self.inputs, self.program.graph.inputs, strict=True)
        return [_stored(feeds[name].transpose(order), x) for (name, order), x in pairs]

    def _record(self, name: str, found: Agreement) -> None:
        before = self.result.outputs.get(name, found)
        self.result.outputs[name] = Agreement(
            max(found.difference, before.difference), min(found.sqnr, before.sqnr), found.order
        )
        self._note_order("output", name, found.order)

    def _check(self, sample: Sample) -> None:
        """Compares a float program's outputs on one sample."""
        results, problems = self.program.run(self._fed(sample.feeds), (), 0), []
        for name, tensor in self.outputs.items():
            self._record(name, found := _agreement(tensor, results[tensor], sample.expected[name], self.is_moved))
            if found.difference.share_outside:
                problems.append(f"the output `{name}` is wrong: {found.difference}")
        self._explain(problems, sample)

    def _measure(self, source: Graph, samples: list[Sample], are_real: bool) -> None:
        """Measures a lossy program's SQNR on all samples together, as a conversion does."""
        result, reference, wanted = self.result, Reference(self.oracle, source, self.rules.ops), dict[str, Array]()
        if not self.program.graph.ops and any_has("random", source.all_ops(), self.rules.ops):
            raise ValidationError("the source draws random numbers, so compare a .tflite with --runtime numpy")

        def answer(sample: Sample, seed: int) -> Mapping[str, Array]:
            wanted.update(reference(sample, seed))
            return wanted

        compared = {x for op in deciding_ops(self.program.graph, self.rules.ops) for x in op.inputs if x and x.producer}
        operands, logits = list[Array](), final_logits(self.program.graph, self.rules.ops)

        def run(feeds: Mapping[str, Array], seed: int) -> dict[str, Array]:
            results = self.program.run(self._fed(feeds), compared.union(logits.values()), seed)
            operands[:] = [x.dequantize(array) for x, array in results.items() if x in compared]
            outputs = {name: _dequantized(x, results[x], wanted[name]) for name, x in self.outputs.items()}
            for name in dict.fromkeys(self.parts.values()):
                outputs[name] = self._joined(name, results, wanted[name])
            inner = {name: x.dequantize(results[x]) for name, x in logits.items()}
            return inner | {name: self._in_source_order(name, x, wanted[name]) for name, x in outputs.items()}

        evaluator = Evaluator(Dataflow(source, self.rules.ops), answer, lambda: samples, are_real)
        fidelity = evaluator(run, operands.copy if compared else None)
        result.samples, result.sqnr, result.decisions = len(samples), fidelity.sqnr, fidelity.decisions
        for name, found in result.outputs.items():
            own = {part: x for part, x in fidelity.sqnr.items() if part == name or part.startswith(f"{name} (part ")}
            result.outputs[name] = found._replace(sqnr=worst(own) if own else found.sqnr)
        result.notes |= reference.notes
        result.notes[f"it is quantized, so each output must reach {self.min_sqnr:g} dB (--min-sqnr)"] = None
        if not are_real:
            result.notes[
                "the inputs were random, and the file was calibrated on others: pass real ones with --data"
            ] = None
        self._explain(list(fidelity.shortfalls(None if self.min_sqnr == -np.inf else self.min_sqnr)), samples[-1])

    def _joined(self, name: str, results: Mapping[Tensor, Array], want: Array) -> Array:
        named = self.program.graph.named_outputs
        parts = {part: _dequantized(named[part], results[named[part]], want) for part in self.parts}
        shapes = [want.shape, want.transpose(CHANNELS_LAST).shape if want.ndim == 4 else want.shape]
        return max((whole(parts, name, shape) for shape in shapes), key=np.size)

    def _in_source_order(self, name: str, got: Array, want: Array) -> Array:
        """Transposes an output to the source's axis order, which the first sample settles."""
        if name in self.result.outputs and len(order := self.result.outputs[name].order) == got.ndim == want.ndim:
            self._record(name, _in_order(got, want, order))
        else:
            self._record(name, _agreement(Tensor.of(got), got, want, self.is_moved))
        order = self.result.outputs[name].order
        return got.transpose(inverse(order)) if len(order) == got.ndim else got

    def _explain(self, problems: list[str], sample: Sample) -> None:
        if not problems:
            return
        try:
            where = self._locate(sample)
        except NoAnswer:
            where = [SOURCE_DOES_NOT_RUN]
        if where:
            self.result.problems = [*problems, *where]
        else:
            random = random_tensors(self.program.graph, self.rules.ops)
            differing = (name for name, found in self.result.outputs.items() if found.difference.share_outside)
            self.result.random.update(name for name in differing if self.outputs[name] in random)
            cause = "draws random numbers" if self.result.random else "amplifies rounding errors"
            self.result.notes[f"the source {cause}, so it was compared node by node"] = None

    def _locate(self, sample: Sample) -> list[str]:
        """Lines that name the first divergence. None if each step is right on the source's own inputs to it."""
        program, fed, ends = self.program, self._fed(sample.feeds), set(self.outputs.values())
        nodes = {name: node for node in self.source.proto.graph.node for name in node.output if name}
        names = matched_by_name(program.inner, nodes) | {x: name for name, x in self.outputs.items()}
        trace, results = Trace(self.oracle, sample.feeds, names.values()), program.run(fed, names, 0)
        found = {
            x: _agreement(x, results[x], want, self.is_moved or x not in ends)
            for x, name in names.items()
            if (want := trace.get(Source(name))) is not None
        }
        least = self.min_sqnr if program.is_lossy else _SAME_TENSOR
        same = [x for x, agreement in found.items() if agreement.sqnr >= least and not agreement.difference.problem]
        # A tensor that differs though a later one agrees only shares a name with the source's.
        informative = [names[x] for x in same if x.dtype != "bool" and results[x].size > 8 and np.ptp(results[x]) > 0]
        _, cleared = needed_nodes(self.source.proto.graph.node, (), informative)
        suspects = [x for x in found if x not in same and (program.is_lossy if x in ends else names[x] not in cleared)]
        wrong = [Divergence(names[x], self._described(found[x])) for x in suspects]
        sources = {x: [Source(names[x], found[x].order)] for x in (*same, *ends) if x in found}
        if program.is_lossy:
            otherwise = (
                f"the loss cannot be traced to a node: on the last sample, each tensor reaches {least:g} dB if its "
                "constant offset counts as signal, which it does not for an output's SQNR"
            )
        else:
            otherwise = "no step differs by more than the source's own noise"
            if not program.graph.ops:
                gaps = {source.name: trace.judge(results[x], source) for x, (source,) in sources.items()}
                wrong += [Divergence(name, str(gap)) for name, gap in gaps.items() if gap]
            elif not (step := trace.first_divergence(program.graph, fed, self.rules.ops, sources, [*names.values()])):
                if not sample.is_given:
                    return []
            elif step.name:
                wrong.append(step)
        compared = f"{len(found)} of the source's {len(nodes)} tensors have one of the same name in the program"
        if not wrong:
            return [otherwise, compared]
        first = min(wrong, key=lambda divergence: list(names.values()).index(divergence.name))
        given_by = f", which {label(nodes[first.name])} gives" if first.name in nodes else ""
        return [f"they first differ at `{first.name}`{given_by}: {first.problem}", compared]

    def _described(self, found: Agreement) -> str:
        is_noisy = self.program.is_lossy and not found.difference.problem
        return f"its SQNR is {found.sqnr:.1f} dB" if is_noisy else str(found.difference)


def _stored(array: Array, tensor: Tensor) -> Array:
    if tensor.quantization and array.dtype.kind == "f":
        return tensor.qparams.quantize(array).copy()
    return array.astype(NUMPY_TYPES[tensor.dtype], order="C")


def _dequantized(tensor: Tensor, got: Array, want: Array) -> Array:
    return tensor.dequantize(got) if want.dtype.kind == "f" else got


def _agreement(tensor: Tensor, got: Array, want: Array, may_be_moved: bool) -> Agreement:
    """Compares a result with the source's, in the axis order that fits best."""
    got = _dequantized(tensor, got, want)
    candidates = orders(want.shape, got.shape, may_be_moved) or [identity(want.ndim)]
    return max((_in_order(got, want, order) for order in candidates), key=lambda agreement: agreement.sqnr)


def _in_order(got: Array, want: Array, order: Order) -> Agreement:
    moved = want.transpose(order)
    return Agreement(compare(got, moved, END_TO_END), decibels(got, moved), order)
