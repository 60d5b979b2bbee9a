"""Adapts a model's chat template to LiteRT-LM, so that a chat has the same tokens there as in transformers."""

import json
import re
from collections.abc import Mapping
from typing import NamedTuple

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ...errors import ModelError
from ...frontend.model_folder import ModelFolder

# LiteRT-LM hands over a message's content as a list of parts, and a text model's template expects text.
_JOIN_PARTS = (
    "{% set convkit = namespace(messages=[]) %}{% for message in messages %}"
    "{% set parts = [{'text': message.content}] if message.content is string else message.content or [] %}"
    "{% set text = parts | selectattr('text', 'defined') | map(attribute='text') | join %}"
    "{% set convkit.messages = convkit.messages + [dict(message, content=text)] %}"
    "{% endfor %}{% set messages = convkit.messages %}"
)
_ONLY_TEXT = "{% for message in messages %}{{ message.content }}{% endfor %}"
_TRAINING_TAGS = re.compile(r"({%[-+]?)\s*(end)?generation\s*([-+]?%})")  # which only transformers knows
_CHAT = [{"role": role, "content": "Hello"} for role in ("user", "assistant", "user")]


class Chat(NamedTuple):
    template: str
    start_token: int | None  # which the runtime puts before the first prompt
    stop_tokens: list[int]
    notes: list[str]

    @classmethod
    def of(cls, folder: ModelFolder) -> "Chat":
        tokenizer, special, notes = folder.tokenizer, folder.special_tokens, list[str]()
        start, template = next(iter(tokenizer.encode("").ids), None), folder.chat_template
        if template is None:
            notes.append(
                "there is no chat_template.jinja, nor one in tokenizer_config.json, so a prompt is only continued"
            )
            template = _ONLY_TEXT
        else:
            template = _TRAINING_TAGS.sub(lambda tag: f"{tag[1]} {'endif' if tag[2] else 'if true'} {tag[3]}", template)
            written, without = _rendered(template, special), special | {"bos_token": ""}
            # transformers adds no start token to a chat. So the runtime may add one only in place of the template's.
            if start is not None and written == f"{tokenizer.id_to_token(start)}{_rendered(template, without)}":
                special = without
            else:
                start = None
        end = tokenizer.token_to_id(special.get("eos_token", ""))
        if not (stops := list(dict.fromkeys([*folder.stop_tokens, *([] if end is None else [end])]))):
            raise ModelError("no stop token is named: give `eos_token_id` in generation_config.json, beside the model")
        names = "".join(
            f"{{% set {name} = {json.dumps(text, ensure_ascii=False)} %}}" for name, text in special.items()
        )
        return cls(names + _JOIN_PARTS + template, start, stops, notes)


def _rendered(template: str, names: Mapping[str, str]) -> str:
    def refuse(message: str) -> None:
        raise TemplateError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.globals.update(raise_exception=refuse, strftime_now=str)
    try:
        return environment.from_string(template).render(names, messages=_CHAT, add_generation_prompt=True)
    except (TemplateError, TypeError, ValueError, ArithmeticError, RecursionError) as error:
        raise ModelError(f"the chat template fails on a short chat: {error}") from None
