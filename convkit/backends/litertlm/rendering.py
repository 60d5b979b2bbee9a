"""Renders a chat template as transformers does, and refuses what MiniJinja, LiteRT-LM's engine, lacks."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ...errors import ModelError

QUESTION, ANSWER = "convkit-question", "convkit-answer"
_CHAT = [
    {"role": role, "content": text} for role, text in [("user", "Hello"), ("assistant", ANSWER), ("user", QUESTION)]
]
# MiniJinja has no Python methods. LiteRT-LM rewrites these as filters and tests. It swaps the operands of `join`.
_METHODS = {"endswith", "items", "lstrip", "replace", "rstrip", "split", "startswith", "strip"}
_MISSING_FILTERS = ["center", "filesizeformat", "forceescape", "random", "striptags", "truncate", "urlencode"]
_MISSING_FILTERS += ["urlize", "wordcount", "wordwrap", "xmlattr"]


class _Environment(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        found = super().getattr(obj, attribute)
        if isinstance(obj, str | dict | list) and attribute not in _METHODS and hasattr(obj, attribute):
            return partial(_lacks, f"the Python method `{attribute}`")
        return found


def rendered(template: str, names: Mapping[str, str]) -> str:
    """A chat of three messages, which ends in ANSWER and QUESTION. Both engines fail only in a branch that runs."""

    def refuse(message: str) -> None:
        raise TemplateError(message)

    environment = _Environment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    environment.globals.update(raise_exception=refuse, strftime_now=str)
    environment.filters.update({name: partial(_lacks, f"the filter `{name}`") for name in _MISSING_FILTERS})
    try:
        return environment.from_string(template).render(names, messages=_CHAT, add_generation_prompt=True)
    except (TemplateError, TypeError, ValueError, ArithmeticError, RecursionError) as error:
        raise ModelError(f"the chat template fails on a short chat: {error}") from None


def _lacks(what: str, /, *arguments: object, **named: object) -> NoReturn:
    raise ModelError(
        f"the chat template uses {what}, which LiteRT-LM's template engine lacks; "
        "write the template without it, as chat_template.jinja beside the model"
    )
