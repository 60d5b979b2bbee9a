"""Checks that a macro which replaces another, or is a hook, takes the same arguments."""

from collections.abc import Iterator
from contextlib import suppress

from ..evaluation import syntax
from ..hooks import HOOKS
from ..problems import Problem
from ..rules import Rules, macros_of


def changed_signatures(rules: Rules) -> Iterator[Problem]:
    earlier = {name: (heading, "that the engine calls") for name, (heading, _) in HOOKS.items()}
    for pack in rules.packs:
        fitting = {}
        for heading, _, at, _ in macros_of(pack):
            with suppress(syntax.BadSyntax):  # which the linter reports
                name, _ = syntax.parse_heading(heading)
                wanted, place = earlier.get(name, (heading, ""))
                if _signature(heading) == _signature(wanted):
                    fitting[name] = heading, f"at {at}"
                else:
                    fault = f"`{name}` has another signature than the {'hook' if name in HOOKS else 'macro'}"
                    mend = f"keep that signature, or call yours `_{name}`, which is private to its file"
                    yield Problem.at(at, f"{fault} {wanted} {place}; {mend}")
        earlier |= fitting


def _signature(heading: str) -> tuple[int, list[str], bool]:
    """The number of required parameters, the names of the optional ones, and whether it takes more."""
    _, parameters = syntax.parse_heading(heading)
    required = len(parameters.args) - len(parameters.defaults)
    return required, [parameter.arg for parameter in parameters.args[required:]], parameters.vararg is not None
