"""The recipes for a language model and for speech run as they are written, on small models."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from decoders.tiny import END, START, decoder, encoder_and_decoder, exported, merged_logits
from recipes.pages import blocks, run_commands
from support.models import noise
from tokenizers import Tokenizer

PROMPT = {"<s>": "startoftranscript", "<unused258>": "en", "<unused259>": "transcribe", "<unused260>": "notimestamps"}


def test_the_language_model_chats(tmp_path, monkeypatch, capsys):
    pytest.importorskip("litert_lm")
    monkeypatch.chdir(tmp_path)
    (folder := Path("smollm2")).mkdir()
    exported(folder, decoder())
    Path("text.txt").write_text(Path(__file__).read_text())
    run_commands("language-model")
    capsys.readouterr()
    exec(*blocks("language-model", "python"), {})
    answers = capsys.readouterr().out.splitlines()
    assert len(answers) == 2 and all(answers)


def test_whisper_transcribes_as_its_source_does(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path), monkeypatch.syspath_prepend(tmp_path)
    (folder := Path("whisper")).mkdir()
    encoder, merged = encoder_and_decoder()
    exported(folder, merged).rename(folder / "decoder_model_merged.onnx")
    onnx.save(encoder, folder / "encoder_model.onnx")
    vocabulary = (folder / "tokenizer.json").read_text("utf-8")
    for old, new in (PROMPT | {"</s>": "endoftext"}).items():
        vocabulary = vocabulary.replace(old, f"<|{new}|>")
    (folder / "tokenizer.json").write_text(vocabulary, "utf-8")
    np.save("features.npy", features := noise(8, 1, 5, 8))
    run_commands("speech")
    capsys.readouterr()
    client, script = blocks("speech", "python")
    Path("transcriber.py").write_text(client)
    exec(script, {})
    lines, tokenizer, agreed = capsys.readouterr().out.splitlines(), Tokenizer.from_str(vocabulary), 0
    session = onnxruntime.InferenceSession(encoder.SerializeToString())
    for line, recording in zip(lines, features, strict=True):
        [hidden], text = session.run(None, {"input_features": recording}), [START, 258, 259, 260]
        while len(text) < 7 and text[-1] != END:
            text.append(int(merged_logits(merged, hidden, text)[-1].argmax()))
        agreed += line.startswith(tokenizer.decode(text[4:]))
    assert agreed >= 6  # 8-bit weights may turn a close call
