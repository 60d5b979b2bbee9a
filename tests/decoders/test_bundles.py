"""`--target litert-lm` writes a bundle that chats in LiteRT-LM, with the tokens that the template gives."""

import json

import numpy as np
import pytest
from decoders.tiny import END, TEMPLATE, decoder, exported, source_logits
from jinja2 import Template
from tokenizers import Tokenizer, pre_tokenizers

import convkit
from convkit.backends.litertlm.chat import Chat
from convkit.cli import main
from convkit.errors import ConvkitError
from convkit.frontend.model_folder import ModelFolder
from convkit.verify import verify

litert_lm = pytest.importorskip("litert_lm")


@pytest.mark.parametrize("template", [TEMPLATE, TEMPLATE.replace("{{ bos_token }}", "")], ids=["start", "no start"])
def test_a_bundle_answers_as_its_source_does(tmp_path, template):
    path, bundle = exported(tmp_path, source := decoder(), template), tmp_path / "model.litertlm"
    convkit.convert(path, bundle, target="litert-lm", context=96)
    message = {"role": "user", "content": "Is {{ this }} text?"}
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    prompt = Template(template).render(
        messages=[message], bos_token="<s>", eos_token="</s>", add_generation_prompt=True
    )
    text = tokenizer.encode(prompt, add_special_tokens=False).ids
    known = len(text)
    while len(text) < known + 6 and (token := source_logits(source, np.array(text))[-1].argmax()) != END:
        text.append(token)
    greedy = litert_lm.SamplerConfig(top_k=1, top_p=1.0, temperature=1.0)
    with (
        litert_lm.Engine(
            str(bundle), litert_lm.Backend.CPU(), cache_dir=str(tmp_path), enable_benchmark=True
        ) as engine,
        engine.create_conversation(sampler_config=greedy, max_output_tokens=6) as chat,
    ):
        answer = "".join(part["text"] for part in chat.send_message(message["content"])["content"])
        assert chat.get_benchmark_info().last_prefill_token_count == known
    assert answer == tokenizer.decode(text[known:]) != ""
    assert verify(path, bundle, runtime="litert").kl_divergence < 1e-6


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("tokenizer.json", None, "tokenizer.json is needed"),
        ("tokenizer.json", "{}", "is not a tokenizer"),
        ("config.json", "{", "config.json is not JSON"),
        ("chat_template.jinja", "{% for %}", "the chat template fails"),
        ("chat_template.jinja", "{{ '{}'.format(1) }}", "the Python method `format`, which LiteRT-LM"),
        ("chat_template.jinja", "{{ '-'.join(['a', 'b']) }}", "the Python method `join`"),
        ("chat_template.jinja", "{{ messages[0].content | wordcount }}", "the filter `wordcount`, which LiteRT-LM"),
    ],
)
def test_a_missing_or_broken_file_is_named(tmp_path, file, content, cause):
    path = exported(tmp_path, decoder())
    (tmp_path / file).write_text(content) if content else (tmp_path / file).unlink()
    with pytest.raises(ConvkitError, match=cause):
        convkit.convert(path, tmp_path / "model.litertlm", target="litert-lm")
    assert not list(tmp_path.glob("*.litertlm*"))


def test_later_turns_get_all_that_follows_the_stop_token(tmp_path):
    """The template also marks the last answer, as Qwen3's does, and ends a finished chat, as Phi-3's does."""
    template = (
        "  {% for m in messages %}{{ m.role }}é{{ '?' if loop.last and m.role == 'assistant' else '' }}"
        "{{ m.content.strip() + eos_token }}é~{% endfor %}"
        "{{ 'assistanté' if add_generation_prompt else eos_token }}\n"
    ).replace("é", "Ѐ")
    path, bundle = exported(tmp_path, decoder(), template), tmp_path / "model.litertlm"
    tokenizer = Tokenizer.from_file(file := str(tmp_path / "tokenizer.json"))
    tokenizer.enable_truncation(8), tokenizer.enable_padding(length=64), tokenizer.save(file)
    (tmp_path / "config.json").unlink()
    notes = convkit.convert(path, bundle, target="litert-lm", context=100).notes
    assert f"start token: none; stop tokens: </s> ({END})" in notes
    assert all(any(x in note for note in notes) for x in ("rounded up to 104", "the only stop token"))
    with litert_lm.Engine(str(bundle), litert_lm.Backend.CPU(), cache_dir=str(tmp_path)) as engine:
        assert engine.tokenize("a" * 20) == [ord("a")] * 20
        with engine.create_conversation(max_output_tokens=2) as chat:
            assert chat.render_message_to_string("a") == "userЀa</s>Ѐ~assistantЀ"
            for _ in range(2):
                chat.send_message("a")
                assert chat.render_message_to_string("b") == "Ѐ~userЀb</s>Ѐ~assistantЀ"
        with engine.create_conversation(max_output_tokens=1) as chat:
            chat.send_message("a" * 81)  # 99 tokens


def test_a_turn_gets_no_space_that_the_whole_chat_lacks(tmp_path):
    exported(tmp_path, decoder())
    tokenizer = Tokenizer.from_file(file := str(tmp_path / "tokenizer.json"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("_", prepend_scheme="first")
    tokenizer.save(file)
    packed = Tokenizer.from_str(Chat.of(ModelFolder((tmp_path,))).tokenizer)
    assert packed.encode("user").ids == tokenizer.encode("<s>user", add_special_tokens=False).ids


def test_only_added_tokens_may_lie_beyond_the_vocabulary(tmp_path):
    path, file = exported(tmp_path, decoder()), tmp_path / "tokenizer.json"
    content, tokenizer = json.loads(file.read_text("utf-8")), Tokenizer.from_file(str(file))
    tokenizer.add_special_tokens(["<image>"]), tokenizer.save(str(file))
    assert any("rounded up to 8" in x for x in convkit.convert(path, target="litert-lm", context=1).notes)
    content["model"]["vocab"]["more"] = 288
    file.write_text(json.dumps(content))
    (text := tmp_path / "text.txt").write_text("Some text")
    for options in {"target": "litert-lm"}, {"context": 64, "data": text}:
        with pytest.raises(ConvkitError, match=r"tokenizer\.json has 289 tokens, .* only 288"):
            convkit.convert(path, **options)


def test_verify_takes_one_model(capsys):
    assert main(["verify", "encoder.onnx", "decoder.onnx", "both.tflite"])
    assert "--signature encoder" in capsys.readouterr().err
