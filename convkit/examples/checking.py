"""Checks a pack's converters and rewrites: what they leave unread, and how they do on their examples."""

from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, TypeAlias

import onnx

from ..api import Conversion, convert
from ..errors import ConvkitError, UsageError, ValidationError, nearest
from ..language import Rules, signatures
from ..language.converters import Converter, reads
from ..language.definitions import Rewrite
from ..language.evaluation.bodies import Body
from ..language.failures import located_failures
from ..language.problems import Problem
from ..language.specs.parsing import Entry
from ..lowering.skeleton import flow
from .building import Example, build_example
from .rewrites import LEAST_SQNR, Untried, check_rewrite, plain_example
from .stress import Rounds
from .targets import target_faults

ExtraCheck: TypeAlias = Callable[[Example, Conversion], None]


class Subject(NamedTuple):
    name: str
    body: Body
    converter: Converter | None  # None for a rewrite


def schema_of(converter: Converter) -> Any:
    """None for a private op, which also is one that ONNX Runtime describes and cannot run on a CPU."""
    signature = None if converter.is_private else signatures.signature(converter.op, converter.until)
    return signature and signature.schema


def subjects(rules: Rules, only: Collection[str] = ()) -> list[Subject]:
    """The last pack's converters and rewrites. One that `only` names may also come from an earlier pack."""
    own = {entry["at"] for x in rules.packs[-1] for key in ("converters", "rewrites") for entry in x.get(key, [])}
    every = [Subject(op, c.body, c) for op, group in rules.converters.items() for c in group]
    every += [Subject(body.name, body, None) for body in rules.rewrites]
    chosen = [subject for subject in every if subject.body.at in own and (not only or subject.name in only)]
    for name in only:
        namesakes = [subject for subject in every if subject.name == name]
        if not namesakes:
            raise UsageError(f"the rules have no converter or rewrite `{name}`{nearest(name, [s.name for s in every])}")
        chosen += [] if any(subject.name == name for subject in chosen) else namesakes
    return chosen


def check_rules(
    rules: Rules,
    only: Collection[str] = (),
    also: ExtraCheck | None = None,
    warn: Callable[[str], None] = lambda text: None,
) -> tuple[list[str], int]:
    """What is wrong with the last pack's converters, rewrites and targets, and how many examples were run."""
    chosen, problems, warnings = subjects(rules, only), list[Problem](), list[Problem]()
    for subject in chosen:
        (warnings if _may_grow(subject) else problems).extend(_unread(subject))
        problems += _tried(rules, subject, also, warnings)
    for warning in warnings:
        warn(str(warning))
    findings = [*map(str, problems), *([] if only else target_faults(rules))]
    return findings, sum(len(subject.body.examples) for subject in chosen)


def _may_grow(subject: Subject) -> bool:
    """ONNX Runtime's own ops gain names from one release to the next, which no rule can keep up with."""
    schema = subject.converter and schema_of(subject.converter)
    return bool(schema) and not isinstance(schema, onnx.defs.OpSchema)


def _unread(subject: Subject) -> Iterator[Problem]:
    if subject.converter is None:
        return
    signature, cases = subject.converter.newest, list(subject.body.leaves())
    names = [*(formal.name for formal in signature.inputs), *sorted(signature.attributes)]
    if unread := ", ".join(f"`{name}`" for name in names if not any(reads(case, name) for case in cases)):
        fault = f"`{subject.name}` never reads {unread}, and so refuses a node that sets one"
        yield Problem.at(subject.body.at, f"{fault}; use each, test it under `when`, or list it under `ignores`")


def _tried(rules: Rules, subject: Subject, also: ExtraCheck | None, warnings: list[Problem]) -> Iterator[Problem]:
    name, body, converter = subject
    for case in body.leaves():
        case.was_taken = False
    examples = list(zip(body.examples_at, body.examples, strict=True))
    if not examples:
        entry = plain_example(rules, body) if isinstance(body, Rewrite) else None
        yield Problem.at(body.at, f"`{name}` has no example; add one under `examples`, so that it is tested")
        if entry and (fault := _fault(rules, subject, entry)) and not isinstance(fault, Untried | Rounds):
            yield Problem.at(body.at, f"`{name}` fails on {flow(entry)}\n{fault}")
        return
    faults = [(number, at, _fault(rules, subject, entry, also)) for number, (at, entry) in enumerate(examples, 1)]
    warnings += [Problem.at(body.at, f"`{name}`: {fault}") for *_, fault in faults if isinstance(fault, Rounds)][:1]
    faults = [failed for failed in faults if not isinstance(failed[2], Rounds)]
    for number, at, fault in (failed for failed in faults if failed[2]):
        lines = [line.strip() for line in str(fault).splitlines()]
        is_alone = isinstance(fault, ValidationError) and converter and not schema_of(converter)  # no need to search
        yield Problem.at(at, "\n".join([f"example {number} of `{name}` fails", *(lines[:1] if is_alone else lines)]))
    if any(fault for *_, fault in faults):
        return
    for case in (case for case in body.leaves() if not case.was_taken):
        yield Problem.at(case.at, f"no example of `{name}` reaches this case; add one, or fix the guards")
    if converter and not any(_is_compared(converter, entry) for _, entry in examples):
        wanted = f'{converter.newest.outputs[0].name}: "f32[2] = [0.5, 1]"'
        gap = f"nothing else runs `{name}`, and no example states its result"
        yield Problem.at(body.at, f"{gap}; give one fixed inputs, and an output like `{wanted}`")


def _is_compared(converter: Converter, entry: Entry) -> bool:
    signature = converter.newest
    return bool(schema_of(converter)) or "graph" in entry or any(output.name in entry for output in signature.outputs)


def _fault(rules: Rules, subject: Subject, entry: Entry, also: ExtraCheck | None = None) -> ConvkitError | None:
    try:
        if subject.converter is None:
            assert isinstance(subject.body, Rewrite)
            with located_failures(rules):
                check_rewrite(rules, subject.body, entry)
            return None
        example = build_example(subject.converter, entry)
        is_compared = _is_compared(subject.converter, entry)
        conversion = convert(
            example.model,
            rules=rules,
            shapes=example.empty_shapes,
            data=example.data,
            validate=is_compared,
            min_sqnr=LEAST_SQNR,
        )
        if also and is_compared:
            also(example, conversion)
    except ConvkitError as error:
        return error
    return None
