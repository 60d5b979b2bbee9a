"""Runs a .tflite file in LiteRT, the judge of what the executor and the writer should do."""

import os

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

KERNEL_SETS = {
    "reference": OpResolverType.BUILTIN_REF,
    "optimized": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "xnnpack": OpResolverType.AUTO,
}


def run_litert(model, inputs, kernels="xnnpack"):
    """Runs a path or the bytes of a file, with inputs and outputs in the order of its main graph."""
    source = {"model_content": model} if isinstance(model, bytes) else {"model_path": os.fspath(model)}
    interpreter = Interpreter(**source, num_threads=1, experimental_op_resolver_type=KERNEL_SETS[kernels])
    feeds = list(zip(interpreter.get_input_details(), inputs, strict=True))
    for details, array in feeds:
        if tuple(details["shape"]) != array.shape:
            interpreter.resize_tensor_input(details["index"], array.shape)
    interpreter.allocate_tensors()
    for details, array in feeds:
        if array.size:
            interpreter.set_tensor(details["index"], array)
    interpreter.invoke()
    # get_tensor refuses an empty result whose size was worked out at run time.
    return [
        interpreter.get_tensor(details["index"])
        if all(details["shape"])
        else np.empty(details["shape"], details["dtype"])
        for details in interpreter.get_output_details()
    ]
