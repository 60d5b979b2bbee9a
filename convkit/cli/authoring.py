"""The commands for those who write rules. Each imports what it needs, which a plain run does not."""

import argparse
import sys
import tempfile
from pathlib import Path

from ..builder import Journal
from ..errors import ConvkitError
from ..language import load_rules
from .commands import converted
from .terminal import counted, printable, progress

_NOT_COMPARED = {"refused": "refused by a guard", "invalid": "not valid", "crashed": "crashed or hung"}


def init(arguments: argparse.Namespace) -> int:
    from ..examples.starting import start_pack

    file = start_pack(Path(arguments.folder))
    print(printable(f"wrote {file}\nedit it, and then run `convkit check {arguments.folder}`"))
    return 0


def check(arguments: argparse.Namespace) -> int:
    from ..examples import check_rules

    rules, only = load_rules(arguments.rules), arguments.op or ()
    warnings = list[str]()
    findings, examples = check_rules(rules, only, warn=warnings.append)
    parts = [f"{counted(examples, 'example')} run"]
    if arguments.fuzz:
        from ..examples.fuzzing import fuzz_rules

        with progress() as show_stage:
            broken, tally = fuzz_rules(rules, arguments.fuzz, only, arguments.seed, show_stage)
        findings += broken
        parts.append(f"{tally['right'] + tally['wrong']} random ones compared")
        parts += [f"{tally[verdict]} {words}" for verdict, words in _NOT_COMPARED.items() if tally[verdict]]
    for text in [*(f"warning: {warning}" for warning in warnings), *(f"error: {finding}" for finding in findings)]:
        print(printable(f"{text}\n"), file=sys.stderr)
    parts.append(counted(len(findings), "problem"))
    if warnings:
        parts.append(counted(len(warnings), "warning"))
    print(", ".join(parts))
    return 1 if findings else 0


def explain(arguments: argparse.Namespace) -> int:
    from ..report.explanation import explanation
    from ..report.facts import nodes_of, report_of

    journal = Journal()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            conversion = converted(arguments, Path(folder, "model.tflite"), journal, validate=False)
        except ConvkitError:
            if journal.events and not arguments.node:  # what was done until then may show why
                print(printable(explanation({"nodes": nodes_of(journal.events)})), flush=True)
            raise
    print(printable(explanation(report_of(conversion, journal), arguments.node or ())))
    return 0


def ops(arguments: argparse.Namespace) -> int:
    from ..report.support import entry_of, support_table

    rules = load_rules(arguments.rules)
    entries = [entry_of(rules, name) for name in arguments.op or ()]
    print(printable("\n\n".join(entries) or support_table(rules, arguments.target)))
    return 0
