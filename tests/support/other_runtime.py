"""Runs files in whichever runtime this Python has: `python other_runtime.py JOBS RESULTS`.

A job is a file's bytes, its inputs and a kernel set. Its result is the outputs, or words for what went wrong. Arrays
travel as plain values, since the two sides may have different major versions of numpy.
"""

import importlib.util
import os
import pickle
import sys

import numpy as np

DECLINED = "declined"
KERNEL_SETS = {"reference": "BUILTIN_REF", "optimized": "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "xnnpack": "AUTO"}
MODULES = ("tflite_runtime.interpreter", "ai_edge_litert.interpreter", "tensorflow.lite.python.interpreter")


def packed(array):
    return array.dtype.str, array.shape, array.tobytes()


def unpacked(plain):
    dtype, shape, content = plain
    return np.frombuffer(content, dtype).reshape(shape)


def run(runtime, content, inputs, kernels):
    resolver = runtime.OpResolverType[KERNEL_SETS[kernels]]
    try:
        interpreter = runtime.Interpreter(model_content=content, num_threads=1, experimental_op_resolver_type=resolver)
    except ValueError as error:
        return f"{DECLINED}: {error}"
    feeds = list(zip(interpreter.get_input_details(), map(unpacked, inputs), strict=True))
    try:
        for details, array in feeds:
            if tuple(details["shape"]) != array.shape:
                interpreter.resize_tensor_input(details["index"], array.shape)
        interpreter.allocate_tensors()
        for details, array in feeds:
            if array.size:
                interpreter.set_tensor(details["index"], array)
        interpreter.invoke()
        return [
            packed(interpreter.get_tensor(x["index"]) if all(x["shape"]) else np.empty(x["shape"], x["dtype"]))
            for x in interpreter.get_output_details()
        ]
    except (ValueError, RuntimeError) as error:
        return f"failed: {error}"


def run_all(runtime, jobs):
    """A child works through the jobs, and another takes over after the one that kills it."""
    results = []
    while len(results) < len(jobs):
        reader, writer = os.pipe()
        if not (child := os.fork()):
            with open(writer, "wb") as pipe:
                for job in jobs[len(results) :]:
                    pickle.dump(run(runtime, *job), pipe)
                    pipe.flush()
            os._exit(0)
        os.close(writer)
        with open(reader, "rb") as pipe:
            while pipe.peek(1):
                results.append(pickle.load(pipe))
        if status := os.waitpid(child, 0)[1]:
            results.append(f"aborted with status {os.waitstatus_to_exitcode(status)}")
    return results


if __name__ == "__main__":
    name = next(name for name in MODULES if importlib.util.find_spec(name.partition(".")[0]))
    with open(sys.argv[1], "rb") as source, open(sys.argv[2], "wb") as target:
        pickle.dump(run_all(importlib.import_module(name), pickle.load(source)), target)
