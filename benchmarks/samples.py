"""Samples for the zoo's models: some to calibrate on, and others, from other sources, to evaluate on.

Run in the zoo's environment, as `samples.py FOLDER MODEL.onnx...`, it writes NAME.calib.npz and NAME.eval.npz.
"""

import re
import sys
from functools import partial
from pathlib import Path

import numpy as np

COUNT, RECORDINGS = 64, 16
VOICES = {
    "calib": "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
    "eval": "en/en_US/john/medium/en_US-john-medium.onnx",
}
PHOTOGRAPHS = {
    "calib": ["astronaut", "coffee", "rocket", "camera", "immunohistochemistry", "page", "grass"],
    "eval": ["chelsea", "stereo_motorcycle", "coins", "brick", "text", "hubble_deep_field"],
}


def crops(mean, deviation, part, example):
    """Of scikit-image's photographs: at least half of each side, and half of them mirrored."""
    import skimage

    [(name, like)], random, found = example.items(), np.random.default_rng(0), []
    for photograph in np.resize(PHOTOGRAPHS[part], COUNT):
        pixels = getattr(skimage.data, photograph)()
        pixels = np.atleast_3d(pixels[0] if isinstance(pixels, tuple) else pixels)
        sides = np.array(pixels.shape[:2])
        size = (sides * random.uniform(0.5, 1)).astype(int)
        (top, left), step = random.integers(sides - size + 1), random.choice([1, -1])
        window = skimage.transform.resize(pixels[top:, left:][: size[0], : size[1]][:, ::step], like.shape[2:])
        found.append(np.broadcast_to(np.moveaxis(window, -1, 0), like.shape))
    return {name: ((np.stack(found) - mean) / deviation).astype(np.float32)}


def help_sentences(part, count):
    """Of Python's own help texts, with alternate topics for the two parts."""
    from pydoc_data.topics import topics

    text = " ".join(" ".join(topics[name].split()) for name in sorted(topics)[part == "eval" :: 2])
    found = sorted(set(re.findall(r"(?<=\. )[A-Z][a-z ,]{40,400}\.", text)))
    return np.random.default_rng(0).choice(found, count, replace=False).tolist()


def sentences(part, example):
    import transformers

    chosen, tokenizer = (
        help_sentences(part, COUNT),
        transformers.AutoTokenizer.from_pretrained("Xenova/all-MiniLM-L6-v2"),
    )
    length = example["input_ids"].shape[1]
    tokens = tokenizer(chosen, padding="max_length", truncation=True, max_length=length, return_token_type_ids=True)
    return {name: np.array(tokens[name], np.int64)[:, None] for name in example}


def speech(part, example):
    """Whisper's features of one to four sentences, which another synthetic voice reads for each part."""
    import huggingface_hub
    import piper
    import scipy.signal
    import transformers

    files = [huggingface_hub.hf_hub_download("rhasspy/piper-voices", VOICES[part] + end) for end in ("", ".json")]
    voice, texts = piper.PiperVoice.load(*files), help_sentences(part, 4 * RECORDINGS)
    steady, recordings = piper.SynthesisConfig(noise_scale=0, noise_w_scale=0), []
    for i in range(RECORDINGS):
        chunks = list(voice.synthesize(" ".join(texts[4 * i :][: 1 + i % 4]), steady))
        wave = np.concatenate([chunk.audio_float_array for chunk in chunks])
        recordings.append(scipy.signal.resample_poly(wave, 16000, chunks[0].sample_rate))
    features = transformers.WhisperFeatureExtractor()(recordings, sampling_rate=16000, return_tensors="np")
    return {name: features["input_features"][:, None].astype(np.float32) for name in example}


CLASSIFIERS = ["efficientnet_b0", "mobilenetv2", "mobilenetv3", "resnet18"]
CLASSIFIERS += ["dinov2_small", "resnet50"]
MAKERS = dict.fromkeys(CLASSIFIERS, partial(crops, 0.45, 0.225)) | {
    "yolov8n": partial(crops, 0, 1),
    "minilm": sentences,
    "distilbert": sentences,
    "e5_small": sentences,
    "ppocr_det": partial(crops, 0.5, 0.5),
    "whisper_encoder": speech,
}

if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    for model in map(Path, sys.argv[2:]):
        for part in PHOTOGRAPHS:
            arrays = MAKERS[model.stem](part, dict(np.load(model.with_suffix(".npz"))))
            np.savez(Path(sys.argv[1], f"{model.stem}.{part}.npz"), **arrays)
