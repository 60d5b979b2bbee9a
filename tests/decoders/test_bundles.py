"""`--target litert-lm` writes a bundle that chats in LiteRT-LM, with the tokens that the template gives."""

import numpy as np
import pytest
from decoders.tiny import END, TEMPLATE, decoder, exported, source_logits
from jinja2 import Template
from tokenizers import Tokenizer

import convkit
from convkit.errors import ConvkitError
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
    ],
)
def test_a_missing_or_broken_file_is_named(tmp_path, file, content, cause):
    path = exported(tmp_path, decoder())
    (tmp_path / file).write_text(content) if content else (tmp_path / file).unlink()
    with pytest.raises(ConvkitError, match=cause):
        convkit.convert(path, tmp_path / "model.litertlm", target="litert-lm")
    assert not list(tmp_path.glob("*.litertlm*"))
