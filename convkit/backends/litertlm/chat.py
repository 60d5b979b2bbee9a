"""Adapts a model's chat template to LiteRT-LM, so that a chat has the same tokens there as in transformers."""

import json
import re
from typing import NamedTuple

from ...errors import ModelError
from ...frontend.model_folder import ModelFolder
from .rendering import ANSWER, QUESTION, rendered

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


class Chat(NamedTuple):
    template: str
    tokenizer: str  # as JSON, without the truncation and padding that its file may ask for
    start_token: int | None  # which the runtime puts before the first prompt
    stop_tokens: list[int]
    notes: list[str]

    @classmethod
    def of(cls, folder: ModelFolder) -> "Chat":
        tokenizer, special, notes = folder.tokenizer, folder.special_tokens, list[str]()
        start, template = next(iter(tokenizer.encode("").ids), None), folder.chat_template
        end, packed = tokenizer.token_to_id(special.get("eos_token", "")), tokenizer.to_str()
        if not (stops := list(dict.fromkeys([*folder.stop_tokens, *([] if end is None else [end])]))):
            raise ModelError("no stop token is named: give `eos_token_id` in generation_config.json, beside the model")
        if not folder.stop_tokens:
            notes.append(
                "the only stop token is the tokenizer's `eos_token`; if answers end in another, "
                "give `eos_token_id` in generation_config.json"
            )
        if template is None:
            notes.append(
                "there is no chat_template.jinja, nor one in tokenizer_config.json, so a prompt is only continued"
            )
            template = _ONLY_TEXT
        else:
            template = _TRAINING_TAGS.sub(lambda tag: f"{tag[1]} {'endif' if tag[2] else 'if true'} {tag[3]}", template)
            written, without = rendered(template, special), special | {"bos_token": ""}
            # transformers adds no start token to a chat. So the runtime may add one only in place of the template's.
            if start is not None and written == f"{tokenizer.id_to_token(start)}{rendered(template, without)}":
                special = without
            else:
                start = None
            if written.startswith(tuple(x.content for x in tokenizer.get_added_tokens_decoder().values())):
                packed = _without_first_space(packed)  # in a whole chat, no word is the first
            ends = list(filter(None, map(tokenizer.id_to_token, stops)))
            template = _ending_at_stop(template.removesuffix("\n"), written, ends)  # Jinja2 drops that newline too
        first, *last = ("none" if x is None else f"{tokenizer.id_to_token(x)} ({x})" for x in (start, *stops))
        notes.append(f"start token: {first}; stop tokens: {', '.join(last)}")
        names = "".join(f"{{% set {name} = {_literal(text)} %}}" for name, text in special.items())
        return cls(names + _JOIN_PARTS + template, packed, start, stops, notes)


def _ending_at_stop(template: str, written: str, stops: list[str]) -> str:
    """Makes a finished chat end where the cache does: at the stop token of the last answer.

    LiteRT-LM renders the history without a generation prompt, takes that text to be in the cache, and feeds only what
    the new message adds. So the history is rendered as if a question followed, and cut where that question's turn
    starts. This also keeps it a prefix where a template writes the last message differently from earlier ones.
    """
    if not (between := re.search(f"{ANSWER}(.*?){QUESTION}", written, re.DOTALL)):
        return template
    opening = re.split("|".join(map(re.escape, stops)) or "$^", between[1], maxsplit=1)[-1]
    cut = (
        f"{{% set parts = text | split({_literal(opening)}) | list %}}"
        f"{{% set text = parts[:-1] | join({_literal(opening)}) if parts | length > 1 else text %}}"
    )
    return (
        "{% set convkit_ended = not add_generation_prompt and messages and messages[-1].role == 'assistant' %}"
        f"{{% set messages = messages + ([dict(role='user', content='{QUESTION}')] if convkit_ended else []) %}}"
        f"{{% set convkit_text %}}\n{template}{{{{ '' }}}}{{% endset %}}"
        f"{{% if convkit_ended %}}{{% set text = (convkit_text | split('{QUESTION}') | list)[:-1] "
        f"| join('{QUESTION}') %}}{cut if opening else ''}{{{{ text }}}}{{% else %}}{{{{ convkit_text }}}}{{% endif %}}"
    )


def _without_first_space(tokenizer: str) -> str:
    """Some tokenizers put a space before a text's first word. The runtime encodes each turn as a text of its own."""
    content = json.loads(tokenizer)
    splitter = content.get("pre_tokenizer") or {}
    for step in splitter.get("pretokenizers", [splitter]):
        if step.get("prepend_scheme") == "first":
            step["prepend_scheme"] = "never"
    return json.dumps(content, ensure_ascii=False)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
