"""Finds the mistakes in rules that their schema cannot."""

from ..evaluation.bodies import as_list
from ..problems import Problem
from ..rules import Document, Rules
from .graph_rules import lint_converter, lint_rewrite
from .linter import Linter
from .macros import changed_signatures
from .op_table import lint_op, lint_quantization, lint_release
from .targets import lint_target


def mistakes(rules: Rules, documents: list[Document]) -> list[Problem]:
    """Those in `documents`, which are among the rules' own."""
    lint = Linter(rules)
    for document in documents:
        lint.file = document["file"]
        for heading, definition in document.get("macros", {}).items():
            lint.macro(heading, definition)
        for name, value in document.get("constants", {}).items():
            lint.constant(name, value)
        for entry in document.get("converters", []):
            lint_converter(lint, rules.converter_of(entry), entry)
        for entry in document.get("rewrites", []):
            lint_rewrite(lint, entry)
        for section, check in (("ops", lint_op), ("quantization", lint_quantization), ("targets", lint_target)):
            for name, entry in document.get(section, {}).items():
                check(lint, name, entry)
        for name, entry in document.get("releases", {}).items():
            lint_release(lint, name, entry)
        for operator in document.get("operators", {}).values():
            lint.among(as_list(operator.get("emit")), lint.callables, "macro or op")
            lint.among(as_list(operator.get("match")), rules.ops, "op")
    return [*lint.found, *changed_signatures(rules)]
