"""Converts a generated 3 GB model with external data, and runs the file in LiteRT."""

import math
from pathlib import Path

import numpy as np
from measuring import apart, convert, print_heading, print_row, scratch
from runtime import Runner
from scaling import Network

WIDTH = 4096


def add_arguments(parser):
    parser.add_argument("--gigabytes", type=float, default=3, metavar="N", help="the model's size (default: 3)")


def generate(gigabytes, model):
    """Writes a stack of dense layers one at a time, and gives its result as numpy computes it."""
    net, x, data = Network(), "x", model.with_suffix(".data")
    value = net.random.standard_normal((2, WIDTH), np.float32)
    np.savez(model.with_suffix(".npz"), x=value)
    with data.open("wb") as file:
        while file.tell() < gigabytes * 1e9:
            matrix = (net.random.random((WIDTH, WIDTH), np.float32) - 0.5) * math.sqrt(12 / WIDTH)
            weight = net.graph.initializer.add(name=f"w{file.tell()}", dims=matrix.shape)
            weight.data_type, weight.data_location = weight.FLOAT, weight.EXTERNAL
            for key, entry in {"location": data.name, "offset": file.tell(), "length": matrix.nbytes}.items():
                weight.external_data.add(key=key, value=str(entry))
            file.write(matrix.data)
            x, value = net.node("Tanh", net.node("MatMul", x, weight.name)), np.tanh(value @ matrix)
    net.save(model, [x], value.shape)
    return value


def relative_error(file, model, want):
    [got] = Runner(file, model).outputs()
    return f"{np.abs(got - want).max() / np.abs(want).max():.1e}"


def run(options):
    print_heading("A large model", ["Model MB", "Convert s", "Peak MB", "Peak / size", "Relative error in LiteRT"])
    with scratch() as folder:
        model, file = Path(folder, "model.onnx"), Path(folder, "model.tflite")
        want = apart(generate, options.gigabytes, model)
        size, cost = model.with_suffix(".data").stat().st_size / 1e6, convert(model, file)
        print_row(size, *cost, cost.megabytes / size, apart(relative_error, file, model, want) or "does not run")
