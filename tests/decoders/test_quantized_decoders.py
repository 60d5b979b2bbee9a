"""A quantized decoder is held to its KL divergence, and the printed figure is what LiteRT gives."""

from pathlib import Path

import pytest
from decoders.tiny import App, decoder, divergence, exported, source_logits, tokens
from onnxruntime.quantization import quantize_dynamic

import convkit
from convkit.errors import ConvkitError

CONTEXT = 64


def in_litert(source, conversion):
    text = tokens(CONTEXT)
    return divergence(App(conversion.content).decoded(text), source_logits(source, text))


@pytest.mark.parametrize(("mode", "most"), [("dynamic", 0.001), ("int4", 0.05)])
def test_the_printed_divergence_holds_on_other_text(mode, most):
    conversion = convkit.convert(source := decoder(), context=CONTEXT, quantize=mode)
    assert not conversion.widened
    assert conversion.kl_divergence / 2 < in_litert(source, conversion) < min(most, conversion.kl_divergence * 2)


def test_one_large_channel_does_not_cost_the_others_their_bits():
    conversion = convkit.convert(source := decoder(outlier=100), context=CONTEXT, quantize="dynamic")
    assert not conversion.widened
    assert in_litert(source, conversion) < 0.002


def test_layers_are_widened_to_meet_the_limit():
    conversion = convkit.convert(source := decoder(), context=CONTEXT, quantize="int4", max_kl=0.002)
    assert conversion.widened
    assert in_litert(source, conversion) < 0.004
    with pytest.raises(ConvkitError, match="--max-kl allows 1e-09"):
        convkit.convert(source, context=8, quantize="dynamic", max_kl=1e-9)
    with pytest.raises(ConvkitError, match="even with every layer widened"):  # float16 has no samples to rank them by
        convkit.convert(source, context=8, quantize="float16", max_kl=1e-15)


def test_samples_may_be_a_text_file(tmp_path):
    path, text = exported(tmp_path, decoder()), tmp_path / "text.txt"
    text.write_text(Path(__file__).read_text(), "utf-8-sig")
    assert "of --data" in "".join(convkit.convert(path, context=CONTEXT, quantize="dynamic", data=text).notes)
    text.write_text("a" * 1000)
    with pytest.raises(ConvkitError, match="only 1 different"):
        convkit.convert(path, context=CONTEXT, quantize="dynamic", data=text)


def test_without_a_context_the_cache_still_holds_no_noise():
    conversion = convkit.convert(decoder(), quantize="dynamic")
    assert any("text that the source generated" in note for note in conversion.notes)
    assert conversion.sqnr["logits"] > 25


@pytest.mark.parametrize(("attention", "has_prefill"), [("concat", True), ("acausal", False)])
def test_the_noise_of_a_quantized_source_is_told_from_a_missing_mask(tmp_path, attention, has_prefill):
    path = exported(tmp_path, decoder(attention, outlier=20))
    quantize_dynamic(path, path)
    conversion = convkit.convert(path, context=16)
    assert ("prefill_8" in conversion.signatures) == has_prefill
