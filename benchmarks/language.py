"""Converts a language model to bundles, and measures their speed in LiteRT-LM and their KL divergence."""

import statistics
import subprocess
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from environments import WORK, environment
from measuring import Cost, apart, print_heading, print_row, process_cost, scratch

EXPORTER = ["optimum-onnx==0.1.0", "onnxruntime"]
TEXT = " ".join(" ".join(topics.values()).split()[:4000])
DECODED, SCORED = 64, 512  # tokens


def add_arguments(parser):
    about = "a name on Hugging Face, or the folder of an export"
    parser.add_argument("--decoder", default="HuggingFaceTB/SmolLM2-135M-Instruct", help=about)
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--prompt", type=int, default=128, help="tokens before the first that is generated")
    parser.add_argument("--bundle", type=Path, action="append", default=[], help="another tool's, to measure too")


def exported(name, task):
    """The folder of a model's export by optimum."""
    folder = Path(name) if Path(name).is_dir() else WORK / "exports" / Path(name).name
    if not list(folder.glob("*.onnx")):
        command = [environment("optimum", EXPORTER) / "optimum-cli", "export", "onnx", "--model", name, "--task", task]
        subprocess.run([*command, folder], check=True, stdout=sys.stderr)
    return folder


def speeds(bundle, prompt_tokens, cache):
    """Tokens for each second of processor time on one thread, in prefill and in decode, after a warm-up."""
    import litert_lm

    litert_lm.set_min_log_severity(litert_lm.LogSeverity.ERROR)
    settings = {"apply_prompt_template": False, "sampler_config": litert_lm.SamplerConfig(top_k=1)}
    backend = litert_lm.Backend.CPU(thread_count=1)
    with litert_lm.Engine(str(bundle), backend, cache_dir=cache, enable_benchmark=True) as engine:
        prompt = engine.detokenize(engine.tokenize(TEXT)[: prompt_tokens - (engine.bos_token_id is not None)])
        for count in 2, DECODED:
            with engine.create_session(max_output_tokens=count, **settings) as session:
                clock = [time.process_time()]
                for phase in (lambda: session.run_prefill([prompt]), session.run_decode):
                    phase()
                    clock.append(time.process_time())
                counts = session.get_benchmark_info()
    return [counts.last_prefill_token_count, counts.last_decode_token_count] / np.diff(clock)


def source_logits(folder):
    """The tokens of the text, and what ONNX Runtime expects after each."""
    import onnxruntime
    from tokenizers import Tokenizer

    tokens = np.array([Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids[:SCORED]])
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    known = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "position_ids": np.arange(SCORED)[None]}
    feeds = {
        x.name: known[x.name] if x.name in known else np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32)
        for x in session.get_inputs()
    }
    return tokens[0], session.run(["logits"], feeds)[0][0]


def fidelity(bundle, tokens, want):
    """The KL divergence, and the percentage of likeliest tokens that agree."""
    from ai_edge_litert.interpreter import Interpreter

    from convkit.backends.litertlm import unpacked
    from convkit.fidelity.tokens import TokenAgreement

    with scratch() as folder:
        decode = Interpreter(str(unpacked(bundle, Path(folder)))).get_signature_runner("decode")
        feeds = {name: np.zeros(x["shape"], x["dtype"]) for name, x in decode.get_input_details().items()}
        agreement = TokenAgreement()
        for position, token in enumerate(tokens):
            is_seen = np.arange(feeds["mask"].size) <= position
            feeds["mask"][:] = is_seen if feeds["mask"].dtype == bool else np.where(is_seen, 0, -1e30)
            feeds["tokens"][:], feeds["input_pos"][:] = token, position
            feeds |= decode(**feeds)
            agreement.add(feeds.pop("logits"), want[position])
    return f"{agreement.kl:.3f}", 100 * agreement.top1.share


def run(options):
    folder = exported(options.decoder, "text-generation-with-past")
    columns = ["Bundle", "MB", "Prefill tokens/s", "Decode tokens/s", "KL", "Top-1 %", "Convert CPU s / MB"]
    print_heading(f"{folder.name}: context {options.context}, prompt {options.prompt}", columns)
    with scratch() as work:
        costs = {}
        for mode in "dynamic", "int4":
            flags = ["--target=litert-lm", f"--quantize={mode}", f"--context={options.context}"]
            command = [sys.executable, "-m", "convkit", "run", folder / "model.onnx", *flags]
            bundle = Path(work, f"{mode}.litertlm")
            costs[bundle] = process_cost([*command, "-o", bundle], is_cpu=True)
        bundles = [bundle for bundle in [*costs, *options.bundle] if bundle.exists()]
        rounds = [[apart(speeds, x, options.prompt, work) for x in bundles] for _ in range(options.repeats)]
        for bundle, turns in zip(bundles, zip(*rounds, strict=True), strict=True):
            rates = map(statistics.median, zip(*turns, strict=True))
            quality = apart(scored, bundle, folder)
            print_row(bundle.stem, bundle.stat().st_size / 1e6, *rates, *quality, costs.get(bundle, Cost()))


def scored(bundle, folder):
    return fidelity(bundle, *source_logits(folder))
