"""Quantizes the zoo, and scores each file in LiteRT on samples that the quantizer has not seen."""

import math
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import samples
from environments import WORK, environment
from fetch import REQUIREMENTS, models
from measuring import apart, milliseconds, pinned_shapes, print_heading, print_row, scratch
from runtime import Runner

_RUNS = {
    "int8, --min-sqnr off": {"quantize": "int8", "min_sqnr": None},
    "int16x8, --min-sqnr off": {"quantize": "int16x8", "min_sqnr": None},
    "int8": {"quantize": "int8"},
}
_BOX_ROWS = {"yolov8n": 4}  # the rows after these hold scores, which are judged apart
_QUANTIZED_ELSEWHERE = ["mobilenetv2", "resnet18"]


class Case(NamedTuple):
    model: Path
    calibration: Path
    evaluation: Path

    @property
    def is_text(self):
        return "attention_mask" in np.load(self.calibration)


def cases(paths):
    """Samples beside a model are used as they are. The others are made, for the models of the zoo."""
    for model in paths:
        folder = model.parent if model.with_suffix(".eval.npz").exists() else WORK / "samples"
        case = Case(model, folder / f"{model.stem}.calib.npz", folder / f"{model.stem}.eval.npz")
        if not case.evaluation.exists() and model.stem in samples.MAKERS:
            python = environment("torch", REQUIREMENTS) / "python"
            subprocess.run([python, samples.__file__, folder, model], check=True)
        if case.evaluation.exists():
            yield case


def feeds(file):
    arrays = dict(np.load(file))
    return [dict(zip(arrays, row, strict=True)) for row in zip(*arrays.values(), strict=True)]


def in_onnx_runtime(model, inputs):
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 3
    settings.add_session_config_entry("session.x64quantprecision", "1")  # or its 8-bit sums saturate without VNNI
    session = onnxruntime.InferenceSession(model, settings)
    return np.concatenate([session.run(None, one)[0] for one in inputs])


def sqnr(case, got, want, inputs):
    cuts = [_BOX_ROWS[case.model.stem]] if case.model.stem in _BOX_ROWS else []
    parts = zip(np.split(got, cuts, 1), np.split(want.astype(np.float64), cuts, 1), strict=True)
    return tuple(10 * math.log10(np.square(b).sum() / np.square(a - b).sum()) for a, b in parts)


def cosines(case, got, want, inputs):
    """Between the sentences' embeddings, which are the means over their tokens: the mean, and the worst."""
    mask = np.concatenate([one["attention_mask"] for one in inputs])[..., None]
    got, want = ((x * mask).sum(1) for x in (got, want))
    found = (got * want).sum(1) / np.linalg.norm(got, axis=1) / np.linalg.norm(want, axis=1)
    return f"{found.mean():.4f}", f"{found.min():.4f}"


def measured(case, source, score, options):
    """The score of the first output, the seconds to convert, the widened layers, float ops, and the invoke time."""
    from ai_edge_litert.interpreter import Interpreter

    import convkit
    from convkit.backends.tflite.reader import read_tflite

    shapes = {name: list(map(int, shape.split(","))) for name, shape in pinned_shapes(case.model).items()}
    with scratch() as folder:
        file, start = Path(folder, "model.tflite"), time.perf_counter()
        conversion = convkit.convert(source, file, shapes=shapes, data=case.calibration, **options)
        seconds = time.perf_counter() - start
        ops = read_tflite(file, convkit.load_rules().ops).all_ops()
        floats = sum(any(x and x.dtype == "f32" for x in op.inputs) and op.kind != "QUANTIZE" for op in ops)
        runner, inputs = Interpreter(str(file)).get_signature_runner(), feeds(case.evaluation)
        got = np.concatenate([runner(**one)[conversion.outputs[0].name] for one in inputs])
        figure = score(case, got, in_onnx_runtime(case.model, inputs), inputs)
        return figure, seconds, len(conversion.widened), floats, *milliseconds([Runner(file, case.model)])


def from_qdq(case):
    """The SQNR of the model as ONNX Runtime quantizes it, and then the figures of its conversion."""
    from onnxruntime.quantization import quantize_static

    with scratch() as folder:
        source, pending, inputs = Path(folder, "qdq.onnx"), iter(feeds(case.calibration)), feeds(case.evaluation)
        quantize_static(case.model, source, SimpleNamespace(get_next=lambda: next(pending, None)), per_channel=True)
        own = sqnr(case, in_onnx_runtime(source, inputs), in_onnx_runtime(case.model, inputs), inputs)
        return own, *measured(case._replace(calibration=None), source, sqnr, {})


def run(options):
    found, costs = list(cases(models(options))), ["Seconds", "Widened layers", "Float ops", "Invoke ms"]
    images, failed = [case for case in found if not case.is_text], [math.nan] * 5
    print_heading("Quantized image models", ["Model", "Mode", "SQNR in dB", *costs])
    for case in images:
        for label, flags in _RUNS.items():
            print_row(case.model.stem, label, *apart(measured, case, case.model, sqnr, flags) or failed)
    print_heading("Quantized text models", ["Model", "Mode", "Cosine, mean / worst", *costs])
    for case in (case for case in found if case.is_text):
        for mode in ("dynamic", "int8"):
            print_row(case.model.stem, mode, *apart(measured, case, case.model, cosines, {"quantize": mode}) or failed)
    print_heading("Models that ONNX Runtime quantized", ["Model", "SQNR of the source", "SQNR in LiteRT", *costs])
    for case in (case for case in images if case.model.stem in _QUANTIZED_ELSEWHERE):
        print_row(case.model.stem, *apart(from_qdq, case) or [math.nan, *failed])
