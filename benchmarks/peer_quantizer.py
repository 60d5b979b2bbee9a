"""Quantizes a float .tflite by a default recipe of ai-edge-quantizer: `peer_quantizer.py FLOAT SAMPLES RECIPE OUT`.

It runs in the environment of that package.
"""

import sys

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from ai_edge_quantizer import quantizer, recipe

RECIPES = {"dynamic": recipe.dynamic_wi8_afp32, "int8": recipe.static_wi8_ai8}


def samples(file, stacked):
    """By signature, in the file's layout."""
    interpreter, arrays = Interpreter(file), dict(np.load(stacked))
    [key] = interpreter.get_signature_list()
    slots = interpreter.get_signature_runner().get_input_details()
    stored = {
        name: (arrays[name] if arrays[name].shape[1:] == tuple(slot["shape"]) else np.moveaxis(arrays[name], 2, -1))
        for name, slot in slots.items()
    }
    rows = zip(*(array.astype(slots[name]["dtype"], order="C") for name, array in stored.items()), strict=True)
    return {key: [dict(zip(stored, row, strict=True)) for row in rows]}


if __name__ == "__main__":
    source, stacked, name, output = sys.argv[1:]
    tool = quantizer.Quantizer(source, RECIPES[name]())
    tool.quantize(tool.calibrate(samples(source, stacked)) if tool.need_calibration else None).export_model(output)
