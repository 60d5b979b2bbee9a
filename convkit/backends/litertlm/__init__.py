"""Packs a decoder's .tflite with its tokenizer and its chat settings, as a .litertlm for LiteRT-LM."""

import tempfile
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from ...compilation import Backend, Compilation
from ...errors import ConvkitError, ModelError
from ...frontend.model_folder import EXTRA, ModelFolder
from ...options import Options
from ..tflite import TFLiteBackend


class LiteRtLmBackend(Backend):
    suffixes = (".litertlm",)

    def __init__(self, folder: ModelFolder) -> None:
        """Reads all that it needs, so that a missing file is named before the long work starts."""
        from .chat import Chat

        _require_builder()
        self.chat = Chat.of(folder)

    @classmethod
    def chosen(cls, options: Options, flags: Mapping[str, object]) -> Backend | None:
        return cls(options.folder) if "litertlm" in options.target.writes else None

    def write(self, compilation: Compilation) -> None:
        if not compilation.writes_tflite:
            TFLiteBackend().write(compilation)
        compilation.requirement = None  # LiteRT-LM brings its own runtime
        compilation.workspace.notes.update(dict.fromkeys(self.chat.notes))
        self._pack(compilation.files[".tflite"], compilation.options.context, compilation.files[".litertlm"])

    def _pack(self, model: Path, context: int | None, file: Path) -> None:
        from litert_lm_builder.litertlm_builder import LitertLmFileBuilder, TfLiteModelType
        from litert_lm_builder.runtime.proto.llm_metadata_pb2 import LlmMetadata

        metadata = LlmMetadata(max_num_tokens=context, jinja_prompt_template=self.chat.template)
        metadata.llm_model_type.generic_model.SetInParent()
        if self.chat.start_token is not None:
            metadata.start_token.token_ids.ids.append(self.chat.start_token)
        for token in self.chat.stop_tokens:
            metadata.stop_tokens.add().token_ids.ids.append(token)
        with tempfile.TemporaryDirectory() as folder, file.open("wb") as stream:  # the builder takes only paths
            settings, tokenizer = Path(folder, "metadata.pb"), Path(folder, "tokenizer.json")
            settings.write_bytes(metadata.SerializeToString())
            tokenizer.write_bytes(self.chat.tokenizer.encode())
            builder = LitertLmFileBuilder().add_llm_metadata(str(settings)).add_hf_tokenizer(str(tokenizer))
            builder.add_tflite_model(str(model), TfLiteModelType.PREFILL_DECODE).build(stream)


def unpacked(bundle: Path, folder: Path) -> Path:
    """Unpacks a bundle into the folder, and returns its .tflite."""
    _require_builder()
    from litert_lm_builder.litertlm_builder import unpack

    try:
        unpack(str(bundle), str(folder))
        [model] = folder.glob("*prefill_decode*.tflite")
    except Exception as error:  # the builder's errors share no narrower base
        raise ModelError(f"{bundle} is no bundle with one language model: {error}") from None
    return model


def _require_builder() -> None:
    if not find_spec("litert_lm_builder"):
        raise ConvkitError(f"a .litertlm needs Google's litert-lm-builder: {EXTRA}")
