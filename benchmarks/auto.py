"""Times `--quantize auto` beside float and the peers' quantized files, each with the SQNR that it keeps."""

import math
import shutil
import subprocess
from pathlib import Path

import numpy as np
from environments import WORK, environment
from fetch import models
from measuring import apart, convert, milliseconds, print_heading, print_row, print_summary, scratch
from quantization import cases, feeds, in_onnx_runtime, sqnr
from race import convert_with_peer, peer_program
from runtime import Runner

QUANTIZER = "ai-edge-quantizer==0.10.0"
FLOOR = 18  # dB that a peer's file must keep to count
PEERS = ["onnx2tf float", "Peer dynamic", "Peer int8"]


def peer_files(case, options):
    """They are kept, since they take minutes to make. An empty file marks a recipe that fails."""
    folder = WORK / "peers" / case.model.stem
    floats, *quantized = files = [folder / f"{name}.tflite" for name in ("float", "dynamic", "int8")]
    if not floats.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with scratch() as work:
            convert_with_peer(peer_program(options), case.model, Path(work), 1)
            made = Path(work, "model_float32.tflite")
            shutil.copyfile(made, floats) if made.exists() else floats.touch()
    for file in (file for file in quantized if not file.exists()):
        python, script = environment("quantizer", [QUANTIZER]) / "python", Path(__file__).with_name("peer_quantizer.py")
        subprocess.run([python, script, floats, case.calibration, file.stem, file], capture_output=True)
        file.touch()
    return files


def source_results(case):
    return in_onnx_runtime(case.model, feeds(case.evaluation))


def kept(case, file, want):
    """The SQNR on the evaluation samples: of a detector's scores, and of a text model's real tokens."""
    runner, inputs, results = Runner(file, case.model), feeds(case.evaluation), []
    for sample in inputs:
        runner.feed(sample)
        results.append(runner.outputs()[0])
    got = np.concatenate(results)
    got = got if got.shape == want.shape else np.moveaxis(got, -1, 1)
    if case.is_text:
        real = np.concatenate([sample["attention_mask"] for sample in inputs]) > 0
        got, want = got[real], want[real]
    return sqnr(case, got, want, inputs)[-1]


def times(files, model, threads):
    """One file runs at a time, since the idle threads of another would spin. The least of three turns counts."""
    turns = [[milliseconds([Runner(file, model, threads=threads)], 0.4)[0] for file in files] for _ in range(3)]
    return dict(zip(files, np.min(turns, 0).tolist(), strict=True))


def measured(case, options):
    """The cost of converting with auto. Then for each file, its SQNR and its times on one thread and on two."""
    with scratch() as folder:
        own = [Path(folder, "float.tflite"), Path(folder, "auto.tflite")]
        convert(case.model, own[0], "--io-layout=nhwc")
        cost = convert(case.model, own[1], "--io-layout=nhwc", "--quantize=auto", f"--data={case.calibration}")
        files, want = [*peer_files(case, options), *own], apart(source_results, case)
        decibels = {file: apart(kept, case, file, want) for file in files if file.exists() and file.stat().st_size}
        running = [file for file in decibels if decibels[file] is not None]
        one, two = (apart(times, running, case.model, threads) for threads in (1, 2))
    return cost, [(one[x], two[x], decibels[x]) if x in running else (math.nan,) * 3 for x in files]


def run(options):
    columns = ["Model", *PEERS, "convkit float", "convkit auto", "Convert s / MB"]
    print_heading("Milliseconds on one thread / on two / dB", columns)
    rows = {}
    for case in cases(models(options)):
        cost, rows[case.model.stem] = measured(case, options)
        peer, *quantized, floats, auto = rows[case.model.stem]
        print_row(case.model.stem, peer[:2], *quantized, floats[:2], auto, cost)
    print()
    for i, threads in enumerate(["one thread", "two threads"]):
        rivals = {
            "onnx2tf's float": lambda row, i=i: row[0][i],
            "convkit's float": lambda row, i=i: row[-2][i],
            f"the fastest peer that keeps {FLOOR} dB": lambda row, i=i: min(
                (file[i] for file in row[: len(PEERS)] if file[2] >= FLOOR), default=math.nan
            ),
        }
        for name, time in rivals.items():
            print_summary(f"{name} over auto, {threads}", {model: time(x) / x[-1][i] for model, x in rows.items()})
