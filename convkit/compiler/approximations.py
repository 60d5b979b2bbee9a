"""Holds a compilation with approximations to a baseline that has the same ones, and no other optional rewrite."""

from collections.abc import Callable
from dataclasses import replace

from ..builder.provenance import Provenance
from ..compilation import Compilation
from ..errors import ValidationError
from ..options import Options
from ..passes.legalize import decompose_all
from ..programs import runnable
from ..validate import Validator
from ..validate.approximated import Baseline
from .checker import Checker
from .schedule import BEFORE_QUANTIZATION, compile


def validate_approximated(compilation: Compilation, checker: Checker, lower: Callable[[Options], Compilation]) -> None:
    """Finds the faults that only show on an approximation's result, which a compilation by exact rules never has."""
    rules, provenance = compilation.options.rules, compilation.workspace.provenance
    needed = _approximating_rewrites(provenance)
    kept = rules.with_rewrites(lambda rule: rule.at in needed or not rule.is_optional)
    plain = lower(replace(compilation.options, rules=kept, channels_last=False))
    if needed:
        compile(plain, BEFORE_QUANTIZATION)
    decompose_all(plain.graph, plain.workspace)
    baseline, samples = Baseline(checker.source.model, plain.graph), checker.samples()
    try:
        for sample in samples:
            baseline.check_shapes(sample)
    except ValidationError as error:
        raise ValidationError(f"{error}\n  it is approximated by: {', '.join(provenance.approximations)}") from None
    if plain.workspace.provenance.approximations != provenance.approximations:
        compilation.workspace.note("rewrites of the approximated nodes are not validated; only --min-sqnr checks them")
        return
    program, channels_last = runnable(compilation.files[".tflite"], rules), list(compilation.channels_last)
    written, sources = compilation.finalized, compilation.sources
    Validator(program, written, sources, channels_last, rules.ops, baseline, checker.lower).validate_steps(samples)


def _approximating_rewrites(provenance: Provenance) -> set[str]:
    """The file and line of each that may have approximated, and of those that made what it matched."""
    found, nodes = set[str](), set[str]()
    for applied in reversed(provenance.rewrites_applied):
        if applied.node in nodes or any(case.approximates for case in applied.rule.leaves()):
            found.add(applied.rule.at)
            nodes.update(applied.matched)
    return found
