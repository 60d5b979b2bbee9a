"""Checks converters and rewrites."""

from ...errors import nearest
from .. import signatures
from ..converters import OUTPUT_COUNT, USED_OUTPUTS, Converter
from ..specs.parsing import Entry
from .linter import Linter, Parameters


def lint_converter(lint: Linter, converter: Converter, entry: Entry) -> None:
    if not converter.versions:
        op, known = entry["op"], signatures.known_ops()
        namesakes = [other for other in known if other.rpartition(".")[2] == op.rpartition(".")[2]]
        hint = f"; did you mean `{namesakes[0]}`?" if namesakes else nearest(op, known)
        if op in known:
            hint = f" in the opsets from {converter.since} to {converter.until}"
        lint.report(op, f"unknown op `{op}`{hint or '; a private op declares its `inputs` and `outputs`'}")
        return
    group = lint.rules.converters[converter.op]
    overrides = any(
        x.since <= converter.until and converter.since <= x.until for x in group[group.index(converter) + 1 :]
    )
    with lint.overriding(
        Parameters([], [], converter.defaults.keys() - {OUTPUT_COUNT, USED_OUTPUTS}) if overrides else None
    ):
        lint.body(entry, set(converter.defaults), [output.name for output in converter.newest.outputs])


def lint_rewrite(lint: Linter, entry: Entry) -> None:
    lint.among(entry.get("targets", []), lint.rules.targets, "target")
    if (bound := lint.patterns(entry["match"])) is not None:
        lint.body(entry, bound | {"result", "integers", "nan_free", "exact"})
