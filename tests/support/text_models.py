"""Models in ONNX's text syntax, converted once and run in LiteRT on several inputs."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx

import convkit
from convkit.backends.tflite.reader import read_tflite
from support.litert import assert_litert_agrees


def parse(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21, "local": 1]> model {text}')


def floats(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def converted(text, *samples, **options):
    """Checks one file against ONNX Runtime on each sample, and gives its graph."""
    model = parse(text)
    samples = [{name: np.asarray(value) for name, value in sample.items()} for sample in samples]
    with TemporaryDirectory() as folder:
        path = Path(folder, "model.tflite")
        convkit.convert(model, path, data=samples[0], **options)
        for sample in samples:
            assert_litert_agrees(path.read_bytes(), model, sample)
        return read_tflite(path, convkit.load_rules().ops)


def kinds(graph):
    return [op.kind for op in graph.all_ops()]
