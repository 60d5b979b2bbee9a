"""Reads the files that exporters put beside a language model: its configuration, tokenizer and chat template."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import ConvkitError, ModelError, UsageError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_CONFIGURATIONS = ("generation_config.json", "genai_config.json", "config.json")
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.json")
_TOKENIZER, _TEMPLATE = "tokenizer.json", "chat_template.jinja"
_LONGEST = ("max_position_embeddings", "n_positions", "max_target_positions", "context_length")
EXTRA = 'pip install "convkit[litert-lm]"'


@dataclass(frozen=True)
class ModelFolder:
    folders: tuple[Path, ...] = ()  # each file is taken from the first that has it

    @classmethod
    def named(cls, folder: Path | None) -> "ModelFolder":
        """The one that `--tokenizer` names."""
        if folder and not folder.is_dir():
            raise UsageError(f"--tokenizer takes the folder that holds {_TOKENIZER}, and {folder} is not a folder")
        return cls((folder,) if folder else ())

    def or_beside(self, model: Path | None) -> "ModelFolder":
        """A model hub keeps the files one folder above `onnx/`."""
        beside = model and model.absolute().parent
        above = beside.parent if beside and beside.name == "onnx" else None
        return ModelFolder(tuple(filter(None, (*self.folders, beside, above))))

    @property
    def files(self) -> list[Path]:
        return list(filter(None, map(self._find, (*_CONFIGURATIONS, *_TOKENIZER_SETTINGS, _TOKENIZER, _TEMPLATE))))

    @property
    def longest_context(self) -> int | None:
        return next(self._numbers(*_LONGEST), None)

    @property
    def head_size(self) -> int | None:
        return next(self._numbers("head_size", "head_dim"), None)

    @property
    def start_token(self) -> int | None:
        return next(self._numbers("decoder_start_token_id", "bos_token_id", "eos_token_id"), None)

    @property
    def stop_tokens(self) -> list[int]:
        return list(dict.fromkeys(self._numbers("eos_token_id")))

    @property
    def tokenizer_file(self) -> Path:
        if (file := self._find(_TOKENIZER)) is None:
            where = f"there is none in {self.folders[0]}" if self.folders else "the model has no folder"
            raise ModelError(f"{_TOKENIZER} is needed, and {where}; pass --tokenizer with the folder that has it")
        return file

    @cached_property
    def tokenizer(self) -> "Tokenizer":
        try:
            from tokenizers import Tokenizer
        except ImportError:
            raise ConvkitError(f"reading a tokenizer needs the `tokenizers` package: {EXTRA}") from None
        text = read_text(self.tokenizer_file)
        try:
            tokenizer: Tokenizer = Tokenizer.from_str(text)
        except Exception as error:  # it raises no narrower kind
            raise ModelError(f"{self.tokenizer_file} is not a tokenizer: {error}") from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    @property
    def special_tokens(self) -> dict[str, str]:
        """By the names that a chat template knows them by, such as `bos_token`."""
        texts = {key: x.get("content") if isinstance(x, dict) else x for key, x in self._tokenizer_settings.items()}
        return {key: x for key, x in texts.items() if key.endswith("_token") and key.isidentifier() and type(x) is str}

    @property
    def chat_template(self) -> str | None:
        if file := self._find(_TEMPLATE):
            return read_text(file)
        found = self._tokenizer_settings.get("chat_template")
        if isinstance(found, list):
            found = next((x.get("template") for x in found if isinstance(x, dict) and x.get("name") == "default"), None)
        return found if isinstance(found, str) else None

    @cached_property
    def _tokenizer_settings(self) -> dict[str, Any]:
        return {key: x for name in reversed(_TOKENIZER_SETTINGS) for key, x in self._json(name).items() if x}

    @cached_property
    def _sections(self) -> list[dict[str, Any]]:
        found = list(map(self._json, _CONFIGURATIONS))
        for section in found:
            found += [x for key in ("model", "decoder", "text_config") if isinstance(x := section.get(key), dict)]
        return found

    def _numbers(self, *keys: str) -> Iterator[int]:
        for value in (section.get(key) for key in keys for section in self._sections):
            yield from (x for x in (value if isinstance(value, list) else [value]) if type(x) is int and x >= 0)

    def _find(self, name: str) -> Path | None:
        return next((folder / name for folder in self.folders if (folder / name).is_file()), None)

    def _json(self, name: str) -> dict[str, Any]:
        file = self._find(name)
        try:
            content = json.loads(read_text(file)) if file else {}
        except ValueError as error:
            raise ModelError(f"{file} is not JSON: {error}") from None
        if not isinstance(content, dict):
            raise ModelError(f"{file} should hold a JSON object")
        return content


def read_text(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig")
    except OSError as error:
        raise ModelError(f"{file} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ModelError(f"{file} is not UTF-8 text (see byte {error.start}); save it as UTF-8") from None
