"""Converts each model with convkit and with onnx2tf, and runs both files in LiteRT."""

import math
import shutil
from pathlib import Path

from environments import environment
from fetch import models
from measuring import (
    apart,
    convert,
    milliseconds,
    pinned_shapes,
    print_heading,
    print_row,
    print_summary,
    process_cost,
    scratch,
)
from runtime import Runner

PEER = "onnx2tf==2.6.9"


def add_arguments(parser):
    parser.add_argument("--peer", type=Path, metavar="PATH", help="an onnx2tf program to use, in place of a new one")


def peer_program(options):
    return options.peer.absolute() if options.peer else environment("onnx2tf", [PEER], "3.12") / "onnx2tf"


def convert_with_peer(program, model, folder, repeats):
    """Writes model_float32.tflite. The peer changes the file that it is given, so each run gets a copy."""
    shapes = [f"{name}:{shape}" for name, shape in pinned_shapes(model).items()]
    command = [program, "-i", folder / "model.onnx", "-o", folder, "-n", *(["-ois", *shapes] if shapes else [])]
    return process_cost(command, repeats, lambda: shutil.copyfile(model, folder / "model.onnx"))


def structure(file, model):
    return Runner(file, model).structure()


def invoke_times(files, model):
    return dict(zip(files, milliseconds([Runner(file, model) for file in files]), strict=True))


def race(model, program, repeats):
    """Each figure as a pair: convkit's, then the peer's."""
    with scratch() as name:
        folder = Path(name)
        files = [folder / "convkit.tflite", folder / "model_float32.tflite"]
        costs = [convert(model, files[0], "--io-layout=nhwc", repeats=repeats)]
        costs += [convert_with_peer(program, model, folder, repeats)]
        structures = {file: apart(structure, file, model) if file.exists() else None for file in files}
        running = [file for file in files if structures[file]]
        times = (running and apart(invoke_times, running, model)) or {}
        rows = [
            (*cost, times.get(file, math.nan), *(structures[file] or [math.nan] * 3), megabytes(file))
            for cost, file in zip(costs, files, strict=True)
        ]
    return list(zip(*rows, strict=True))


def megabytes(file):
    return file.stat().st_size / 1e6 if file.exists() else math.nan


def run(options):
    paths, program = models(options), peer_program(options)
    columns = ["Convert s", "Peak MB", "Invoke ms", "Ops", "Elements transposed", "Ops outside XNNPACK", "File MB"]
    print_heading("convkit / onnx2tf", ["Model", *columns])
    rows = {}
    for model in paths:
        rows[model.stem] = race(model, program, options.repeats)
        print_row(model.stem, *rows[model.stem])
    print()
    for i, what in enumerate(["conversion time", "peak memory", "invoke time"]):
        print_summary(f"onnx2tf's {what} over convkit's", {name: row[i][1] / row[i][0] for name, row in rows.items()})
