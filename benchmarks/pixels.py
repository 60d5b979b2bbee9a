"""Compares `--pixels` with a float, channels-last input, on the image models of the zoo."""

from pathlib import Path

import numpy as np
from fetch import models
from measuring import apart, milliseconds, pinned_shapes, print_heading, print_row, scratch
from quantization import cases, feeds, in_onnx_runtime, sqnr

_IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
_PLAIN = {"mean": [0], "std": [1]}


def pictures(file):
    """The samples as pixels. Those with negative values were normalised by 0.45 and 0.225."""
    arrays = np.stack([x for sample in feeds(file) for x in sample.values()])
    is_normalised = arrays.min() < 0
    pixels = np.rint(255 * (arrays * 0.225 + 0.45 if is_normalised else arrays)).clip(0, 255)
    return np.moveaxis(pixels, 2, -1).astype(np.uint8, order="C"), _IMAGENET if is_normalised else _PLAIN


def normalised(pixels, flags):
    return ((pixels / 255 - flags["mean"]) / flags["std"]).astype(np.float32)


def compared(case, mode):
    """The SQNR of each file on unseen pictures, and its time with the copy of its input."""
    from ai_edge_litert.interpreter import Interpreter

    import convkit

    (calibration, flags), (unseen, _) = pictures(case.calibration), pictures(case.evaluation)
    ((name, _),) = feeds(case.evaluation)[0].items()
    shapes = {name: list(map(int, shape.split(","))) for name, shape in pinned_shapes(case.model).items()}
    want = in_onnx_runtime(case.model, [{name: np.moveaxis(normalised(x, flags), -1, 1).copy()} for x in unseen])
    forms = [
        ({"io_layout": "nhwc"}, np.moveaxis(normalised(calibration, flags), -1, 2), normalised(unseen, flags)),
        ({"pixels": True, **flags}, calibration, unseen),
    ]
    figures, calls = [], []
    with scratch() as folder:
        for i, (options, data, inputs) in enumerate(forms):
            file, data = Path(folder, f"{i}.tflite"), data if mode else data[:2]
            convkit.convert(case.model, file, shapes=shapes, data=data, quantize=mode, min_sqnr=None, **options)
            runner = Interpreter(str(file), num_threads=1).get_signature_runner()
            got = np.concatenate([x for picture in inputs for x in runner(**{name: picture}).values()])
            figures.append(min(sqnr(case, got, want, None)))
            calls.append(lambda runner=runner, picture=inputs[0]: runner(**{name: picture}))
        return tuple(figures), tuple(milliseconds(calls))


def run(options):
    print_heading("A float input / --pixels", ["Model", "Mode", "SQNR in dB", "Invoke ms"])
    for case in (case for case in cases(models(options)) if not case.is_text):
        for mode in (None, "int8"):
            print_row(case.model.stem, mode or "float", *apart(compared, case, mode) or ["-", "-"])
