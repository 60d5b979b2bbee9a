"""Runs the written file on numpy and compares it with the source. On a mismatch, finds the rule at fault."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NoReturn

import numpy as np

from ..errors import ExecutionError, ValidationError
from ..execute import execute
from ..ir import Array, Graph, Op, Origin, Source
from ..language import OpTable
from ..language.paths import is_packaged
from ..language.specs.ops import any_has
from ..lowering import Lowered
from ..passes.layout import CHANNELS_LAST, as_stored
from ..samples.reading import Sample
from .blame import Blame, named
from .compare import END_TO_END, ONE_STEP, Difference, compare, is_informative
from .inputs.maker import InputMaker
from .oracle.onnx_runtime import NoAnswer
from .oracle.oracle import Oracle
from .oracle.private_ops import PrivateOps
from .stepwise import SOURCE_DOES_NOT_RUN, Counterparts, Divergence, Trace, random_tensors

_WAYS_OUT = "pass samples with --data (arrays named after outputs are the expected results), or pass --no-validate"


class RewriteFault(ValidationError):
    """Every converter is right, and the op from `origin` is wrong after the rewrites."""

    def __init__(self, message: str, origin: Origin) -> None:
        super().__init__(message)
        self.origin = origin


def answered_samples(
    given: Iterator[Sample] | None, maker: InputMaker, oracle: Oracle, with_probes: bool = False
) -> list[Sample]:
    """The given samples, or else made-up ones, with the source's results. Frees ONNX Runtime's session."""
    try:
        samples = maker.samples(oracle) if given is None else [oracle.completed(sample) for sample in given]
        samples += maker.probes(oracle) if with_probes and given is None else []
    except NoAnswer as error:
        what = "found no inputs that the source model runs on" if given is None else "cannot run the source model"
        raise ValidationError(f"validation {what}: {error}\n  {_WAYS_OUT}") from None
    finally:
        oracle.release()
    is_fed_nan = given is not None and any(np.isnan(x).any() for sample in samples for x in sample.feeds.values())
    results = [x for sample in samples for x in sample.expected.values() if x.size]
    if is_fed_nan and results and all(np.isnan(x).all() for x in results):
        raise ValidationError("the samples hold NaN, and the source gives only NaN for them, so they can show no fault")
    return samples


@dataclass
class Validation:
    samples: int = 0
    worst: dict[str, Difference] = field(default_factory=dict)  # by output
    notes: dict[str, None] = field(default_factory=dict)
    random: set[str] = field(default_factory=set)  # the outputs whose error comes from drawing other random numbers


@dataclass
class Validator:
    """Compares a float file's outputs with the source's, and goes node by node where they differ or tell little."""

    program: Graph  # as read back from the written bytes
    written: Graph  # what those were written from, which still knows each op's origin
    sources: Mapping[str, Source] | None  # by the name that a tensor has in the file; None if it was never written
    channels_last: list[str]
    table: OpTable
    oracle: Oracle
    lower_again: Callable[..., Lowered]  # the source, or else a model and its inputs
    result: Validation = field(default_factory=Validation)
    _ran: set[Op] = field(default_factory=set)

    def validate(self, samples: Iterable[Sample]) -> Validation:
        for sample in samples:
            self._check(sample)
            if not sample.is_given and (private := self._private_ops_run):
                self.result.notes[private.note] = None
            self.result.samples += not sample.is_probe
        if not self.result.samples:
            raise ValidationError(f"there is no sample to validate on\n  {_WAYS_OUT}")
        why = f"no sample took it, of the {self.result.samples} that validation ran"
        for op, original in zip(self.program.all_ops(), self.written.all_ops(), strict=False):
            if op in self._ran and any(graph.ops and graph.ops[0] not in self._ran for graph in op.subgraphs):
                self.result.notes[f"one of the branches of {original.origin.node} is not validated: {why}"] = None
        return self.result

    def validate_steps(self, samples: Iterable[Sample]) -> None:
        """Compares node by node only, with an oracle that shares the file's converters."""
        sources = self._counterparts()
        for sample in samples:
            inputs = as_stored(self.program, sample.feeds, self.channels_last)
            trace = Trace(self.oracle, sample.feeds, [source.name for group in sources.values() for source in group])
            if found := trace.first_divergence(self.program, inputs, self.table, sources):
                problem = f"`{found.name}` is wrong: {found.problem}" if found.name else found.problem
                raise self._rewrite_fault([problem, "the approximations do not account for that"], found)

    @property
    def _private_ops_run(self) -> PrivateOps | None:
        private = self.oracle.private_ops
        return private if private and private.unchecked else None

    def _check(self, sample: Sample) -> None:
        inputs = as_stored(self.program, sample.feeds, self.channels_last)
        try:
            outputs = execute(self.program, inputs, self.table, self._note_run)
        except ExecutionError as error:
            self._blame(sample, f"the converted model does not run: {error}", None)
        got = dict(zip(self.program.output_names, outputs, strict=True))
        want = {name: self._as_stored(name, array) for name, array in sample.expected.items()}
        differences = {name: compare(got[name], want[name], END_TO_END) for name in want}
        wrong = [name for name, difference in differences.items() if difference.share_outside]
        if wrong or not (sample.is_probe or all(is_informative(want[name], differences[name].error) for name in want)):
            problem = f"the output `{wrong[0]}` is wrong: {differences[wrong[0]]}" if wrong else ""
            try:
                self._check_stepwise(sample, inputs, problem)
            except NoAnswer:  # all there is to go by is the expected arrays
                if any(compare(got[name], want[name], ONE_STEP).share_outside for name in wrong):
                    raise self._without_source(problem) from None
        if not sample.is_probe:
            random = random_tensors(self.program, self.table) if wrong else set()
            self.result.random.update(name for name in wrong if self.program.named_outputs[name] in random)
            for name, difference in differences.items():
                self.result.worst[name] = max(difference, self.result.worst.get(name, difference))

    def _note_run(self, op: Op, results: list[Array]) -> list[Array]:
        self._ran.add(op)
        return results

    def _as_stored(self, name: str, array: Array) -> Array:
        return array.transpose(CHANNELS_LAST) if name in self.channels_last and array.ndim == 4 else array

    def _counterparts(self) -> Counterparts:
        own = {x: x.source for op in self.program.ops for x in op.outputs if x.source}
        if self.sources is not None:
            own = {x: self.sources[source.name] for x, source in own.items() if source.name in self.sources}
        sources = {x: [source] for x, source in own.items()}
        for name, tensor in zip(self.program.output_names, self.program.outputs, strict=True):
            sources.setdefault(tensor, []).append(Source(name, CHANNELS_LAST if name in self.channels_last else None))
        return sources

    def _check_stepwise(self, sample: Sample, inputs: list[Array], problem: str) -> None:
        sources = self._counterparts()
        trace = Trace(self.oracle, sample.feeds, [source.name for group in sources.values() for source in group])
        if found := trace.first_divergence(self.program, inputs, self.table, sources):
            first = f"`{found.name}` is wrong: {found.problem}" if found.name else found.problem
            self._blame(sample, problem or first, found)
        if not sample.is_probe and (lines := Blame(self.lower_again, self.table).explain_faint(self.oracle, trace)):
            raise ValidationError("\n  ".join(["a step whose result is near zero is wrong on other inputs", *lines]))
        is_random = any_has("random", self.program.all_ops(), self.table)
        if problem and sample.is_given and not is_random:
            for name, expected in sample.expected.items():
                if (difference := compare(np.asarray(trace.values[name]), expected, ONE_STEP)).share_outside:
                    if self._private_ops_run:
                        raise self._without_source(problem, "every node agrees with the source, but for private ops")
                    raise ValidationError(f"the source model does not give the expected `{name}` either: {difference}")
        if trace.overruled and not sample.is_probe:
            note = f"ONNX Runtime differs at `{trace.overruled[0]}`, where onnx.reference agrees with the conversion"
            self.result.notes[note] = None
        elif problem and not sample.is_probe:
            cause = "draws random numbers" if is_random else "amplifies rounding errors"
            self.result.notes[f"the source {cause}, so it was compared node by node"] = None

    def _blame(self, sample: Sample, problem: str, in_file: Divergence | None) -> NoReturn:
        """Raises an error that names the rule at fault: a converter, or if all of those are right, a rewrite."""
        try:
            lines = Blame(self.lower_again, self.table).explain(self.oracle, sample.feeds, self.lower_again())
        except NoAnswer:
            raise self._without_source(problem) from None
        if not lines and in_file and in_file.op:
            lines += [f"every converter is right, and `{in_file.name}` diverges after layout and rewrites"]
            raise self._rewrite_fault([problem, *lines], in_file)
        raise ValidationError("\n  ".join([problem, *lines]))

    def _rewrite_fault(self, lines: list[str], found: Divergence) -> ValidationError:
        if not found.op or len(self.program.ops) != len(self.written.ops):  # an op was decomposed in reading
            return ValidationError("\n  ".join(lines))
        op = self.written.ops[self.program.ops.index(found.op)]
        # The fault may lie in any op since the last tensors that were compared, such as the one before a transpose.
        step = [op]
        for later in step:
            earlier = (x.producer for x in later.inputs if x and x.producer and not x.source)
            step += [x for x in dict.fromkeys(earlier) if x not in step and x.origin.node == op.origin.node]
        origin = op.origin._replace(rules=tuple(dict.fromkeys(at for x in step[::-1] for at in x.origin.rules)))
        lines = [*lines, f"its node is {origin.node}", *named("last changed", origin.rules[::-1])]
        return RewriteFault("\n  ".join(lines), origin)

    def _without_source(self, problem: str, finding: str = SOURCE_DOES_NOT_RUN) -> ValidationError:
        """The error for when the source cannot run. It names the rules that the user added as suspects."""
        own = {at: None for op in self.written.all_ops() for at in op.origin.rules if not is_packaged(at)}
        advice = f"try `convkit check` on the added rules that were involved: {', '.join(list(own)[:8])}"
        lines = [problem, finding]
        return ValidationError("\n  ".join([*lines, advice] if own else lines))
