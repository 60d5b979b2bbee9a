"""Turns what a user's pack makes go wrong during a conversion into an error with a file and a line."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import ConvkitError, RuleError, UnsupportedError, ValidationError
from ..ir import Undecided
from .evaluation.syntax import as_written
from .evaluation.values import Refusal
from .hooks import HOOKS
from .rules import Rules

_NAME_IN_THE_MODEL = re.compile(r"\b([A-Z][\w.]*|input|output|tensor) `[^`\n]*`")  # as in Conv `blocks.0/conv`
_CODE = re.compile(r"`[^`\n]*`|\w+\(")


def _mentioned(message: str, rules: Rules) -> set[str]:
    """The ops in a message, their traits, and the words of its code. A macro's name may be a plain word of the rest."""
    text = _NAME_IN_THE_MODEL.sub(r"\1", message)
    ops = set(re.findall(r"\w+", text)) & rules.ops.keys()
    return ops.union(re.findall(r"\w+", " ".join(_CODE.findall(text))), *(rules.ops[op].traits for op in ops))


@contextmanager
def located_failures(rules: Rules) -> Iterator[None]:
    """Adds to an error where the pack defines the ops and macros that it names, and which hooks it replaces."""
    hooks = {name for name in rules.own_names.keys() & HOOKS.keys() if rules.macros[name].replaced}

    def places(message: str, suspects: set[str]) -> str:
        names = suspects | _mentioned(message, rules) & rules.own_names.keys()
        found = sorted(name for name in names if f"({rules.own_names[name]})" not in message)
        return message + "".join(f"\n`{as_written(name)}` is defined at {rules.own_names[name]}" for name in found)

    try:
        yield
    except (RuleError, UnsupportedError, ValidationError) as error:
        error.args = (places(error.args[0], hooks),)
        raise
    except (Refusal, Undecided) as refusal:
        raise RuleError(places(f"a rule fails: {refusal}", hooks)) from None
    except (ConvkitError, OSError, MemoryError):
        raise
    except Exception as error:
        # The engine trusts what hooks and the op table give, so a wrong value may only show much later.
        if not (suspects := rules.own_names.keys() & {*HOOKS, *rules.ops}):
            raise
        raise RuleError(places(f"the conversion fails with {error!r}, perhaps for one of these:", suspects)) from error
