"""Transcribes recordings with whisper-tiny as one file, beside ONNX Runtime. The samples are those of the zoo."""

import re
import sys
import time
from difflib import SequenceMatcher
from pathlib import Path

import numpy as np
from environments import ROOT
from fetch import models
from language import exported
from measuring import apart, print_heading, print_row, process_cost, scratch
from quantization import cases

PROMPT, STOP, CONTEXT = [50258, 50259, 50359, 50363], 50257, 224  # English, without timestamps


def add_arguments(parser):
    parser.add_argument("--whisper", default="openai/whisper-tiny", help="as --decoder")


def in_onnx_runtime(folder):
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    encoder, decoder = (onnxruntime.InferenceSession(file, settings) for file in sources(folder))
    pasts = [x for x in decoder.get_inputs() if x.name.startswith("past")]

    def tokens(features, prompt, stop, most):
        feeds = {x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32) for x in pasts}
        feeds["encoder_hidden_states"], found = encoder.run(None, {"input_features": features})[0], []
        while len(prompt) + len(found) < most and found[-1:] != [stop]:
            step = {"input_ids": np.array([found[-1:] or prompt]), "use_cache_branch": np.array([bool(found)])}
            logits, *present = decoder.run(None, feeds | step)
            feeds |= {x.name: new for x, new in zip(pasts, present, strict=True) if "decoder" in x.name or not found}
            found.append(int(logits[0, -1].argmax()))
        return found

    return tokens


def as_in_the_recipe(file):
    page, client = (ROOT / "docs/recipes/speech.md").read_text("utf-8"), {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], client)
    return client["Transcriber"](file).tokens


def sources(folder):
    return [folder / "encoder_model.onnx", folder / "decoder_model_merged.onnx"]


def transcribed(path, recordings):
    """The tokens of each recording, and the processor's seconds for all, after a warm-up."""
    tokens = in_onnx_runtime(path) if path.is_dir() else as_in_the_recipe(path)
    [features] = np.load(recordings).values()
    tokens(features[0], PROMPT, STOP, CONTEXT)
    start = time.process_time()
    return [tokens(x, PROMPT, STOP, CONTEXT) for x in features], time.process_time() - start


def run(options):
    folder = exported(options.whisper, "automatic-speech-recognition-with-past")
    [case] = cases(models(type(options)(**vars(options) | {"only": ["whisper_encoder"]})))
    columns = ["File", "MB", "Seconds a recording", "Equal transcripts", "Equal tokens %", "Convert CPU s / MB"]
    print_heading(folder.name, columns)
    want, seconds = apart(transcribed, folder, case.evaluation)
    print_row("ONNX Runtime", sum(x.stat().st_size for x in sources(folder)) / 1e6, seconds / len(want), "", "", "")
    for mode in "float", "dynamic", "int4":
        with scratch() as work:
            file, samples = Path(work, "whisper.tflite"), Path(work, "samples.npy")
            np.save(samples, *np.load(case.calibration).values())
            flags = [f"--context={CONTEXT}", f"--data={samples}"]
            flags += [] if mode == "float" else [f"--quantize={mode}"]
            command = [sys.executable, "-m", "convkit", "run", *sources(folder), *flags, "-o", file]
            cost = process_cost(command, is_cpu=True)
            got, seconds = apart(transcribed, file, case.evaluation)
            pairs = list(zip(got, want, strict=True))
            equal = f"{sum(a == b for a, b in pairs)} of {len(pairs)}"
            share = 100 * np.mean([SequenceMatcher(None, a, b, autojunk=False).ratio() for a, b in pairs])
            print_row(mode, file.stat().st_size / 1e6, seconds / len(want), equal, share, cost)
