"""`--context` turns a decoder's past and present into buffers, whose results in LiteRT are the source's."""

import numpy as np
import onnx
import pytest
from decoders.tiny import App, decoder, encoder_and_decoder, exported, merged_logits, source_logits, tokens
from support.models import model, noise, pack

import convkit
from convkit.cli import main
from convkit.cli.terminal import summary
from convkit.errors import ConvkitError, ValidationError

CONTEXT = 100  # no multiple of attention's blocks


@pytest.mark.parametrize(
    ("attention", "window"), [("concat", 0), ("concat", 9), ("fused", 0), ("fused", 9), ("biased", 0)]
)
def test_prefill_and_decode_give_the_logits_of_the_source(attention, window):
    source, text = decoder(attention, window), tokens(CONTEXT)
    conversion = convkit.convert(source, context=CONTEXT)
    assert list(conversion.signatures) == ["decode", "prefill_8", "prefill_32"]
    assert conversion.ops["DYNAMIC_UPDATE_SLICE"] == 3 * 4
    assert any("slower" in note for note in conversion.notes) == (attention == "biased")
    app = App(conversion.content)
    app.call("prefill_32", text[:32], 0)
    app.call("prefill_8", text[32:40], 32)
    app.call("prefill_32", [*text[40:45], *[0] * 27], 40)  # padded
    np.testing.assert_allclose(app.decoded(text, 45), source_logits(source, text)[45:], atol=1e-4)
    for key, length, position in ("decode", 1, CONTEXT), ("prefill_8", 8, CONTEXT - 7), ("decode", 1, -1):
        with pytest.raises(RuntimeError):
            app.call(key, text[:length], position)


def test_a_source_without_a_causal_mask_gets_no_prefill():
    source, text = decoder("acausal"), tokens(20)
    conversion = convkit.convert(source, context=20)
    assert list(conversion.signatures) == ["decode"]
    np.testing.assert_allclose(App(conversion.content).decoded(text), source_logits(source, text, 1), atol=1e-4)


def test_an_encoder_and_a_merged_decoder_become_one_file():
    encoder, merged = encoder_and_decoder()
    conversion = convkit.convert({"encoder": encoder, "decoder": merged}, context=12, dims={"batch_size": 1})
    assert set(conversion.signatures) == {"encoder", "cross_attention", "decode"}
    labels = [line.split()[0] for line in summary(conversion).splitlines()]
    assert labels.count("cache") == labels.count("encoder") == 2
    app, audio, text = App(conversion.content), noise(1, 5, 8), tokens(12)
    hidden = app.runners["encoder"](input_features=audio)["last_hidden_state"]
    app.state |= app.runners["cross_attention"](encoder_hidden_states=hidden)
    np.testing.assert_allclose(app.decoded(text), merged_logits(merged, hidden, text), atol=1e-4)


def test_a_wrong_rule_for_the_cache_is_caught(tmp_path):
    rules = """
    macros:
      causal_mask(filled, queries, window, seen, hidden, sizes):
        emit: RESHAPE(SELECT_V2(CAUSAL_MASK([filled], [queries], [filled], window=40), seen, hidden), sizes)
    """
    with pytest.raises(ValidationError):
        convkit.convert(decoder(), context=CONTEXT, rules=[pack(tmp_path, rules)])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"context": 1100}, "more than the 1024 positions"),
        ({"context": 0}, "context"),
        ({"context": 8, "quantize": "int8"}, "use --quantize dynamic or int4"),
        ({"context": 8, "target": "micro"}, "the target `micro`"),
        ({"context": 8, "state": {"past_0_key": "presnet_0_key"}}, "present_0_key"),
        ({"context": 8, "tokenizer": "nowhere"}, "not a folder"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(tmp_path, options, cause):
    with pytest.raises(ConvkitError, match=cause):
        convkit.convert(exported(tmp_path, decoder()), **options)


def test_a_model_without_a_cache_is_told_how_to_get_one():
    with pytest.raises(ConvkitError, match="-with-past"):
        convkit.convert(model("(float[2] x) => (float[2] y) { y = Relu(x) }"), context=8)


def test_verify_tells_a_file_from_another_model(tmp_path, capsys):
    path = str(exported(tmp_path, decoder()))
    assert main(["run", path, "--context", "48", "-o", file := str(tmp_path / "model.tflite")]) == 0
    assert len(capsys.readouterr().out.splitlines()) < 12
    assert main(["verify", path, file, "--runtime", "litert"]) == 0
    exported(tmp_path, decoder(window=3))
    assert main(["verify", path, file, "--runtime", "litert"]) == 1


def test_caches_with_other_names_are_paired_by_the_user():
    source, text = decoder(), tokens(8)
    renamed = onnx.compose.add_prefix(source, "x", rename_inputs=False, rename_initializers=False)
    state = {x.name.replace("xpresent", "past"): x.name for x in renamed.graph.output[1:]}
    app = App(convkit.convert(renamed, context=8, state=state).content)
    np.testing.assert_allclose(app.decoded(text), source_logits(source, text), atol=1e-4)
