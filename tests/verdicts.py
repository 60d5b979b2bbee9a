"""What becomes of a random graph: its converted files are run, and compared with ONNX Runtime."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from litert import run_litert

from convkit import convert, run_program
from convkit.errors import ExecutionError, UnsupportedError, ValidationError


def source_of(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def mismatch(case, conversion, rules, answers, tolerance):
    """How a file departs from the answers, if it does. This shares nothing with convkit's own comparison."""
    moved = [note.partition(": ")[2].split(", ") for note in conversion.notes if note.startswith("channels-last")]

    def stored(port, array):
        return np.ascontiguousarray(np.moveaxis(array, 1, -1)) if moved and port.name in moved[0] else array

    for feeds, wanted, kernels in zip(case.feeds, answers, (["reference", "xnnpack"], ["xnnpack"]), strict=False):
        for runner, run in runners(conversion, rules, kernels):
            try:
                results = run([stored(x, feeds[x.name]) for x in conversion.inputs])
            except (RuntimeError, ValueError, ExecutionError) as error:
                return f"{runner} fails: {error}"
            for port, got, want in zip(conversion.outputs, results, wanted, strict=True):
                want = stored(port, want)
                if got.shape != want.shape:
                    return f"{port.name} under {runner} has the shape {got.shape}, not {want.shape}"
                if not np.allclose(got, want, rtol=10 * tolerance, atol=tolerance * max(abs(want).max(), 0.1)):
                    return f"{port.name} under {runner} is off by {abs(got - want).max()} of {abs(want).max()}"
    return ""


def runners(conversion, rules, kernel_sets):
    """LiteRT lacks a target's custom ops, so a file with those runs on numpy."""
    if any(rules.ops[kind].entry.get("custom") for kind in conversion.ops):
        yield "the executor", partial(run_on_numpy, conversion, ".tflite")
    elif ".tflite" in conversion.contents:
        for kernels in kernel_sets:
            yield kernels, lambda inputs, kernels=kernels: run_litert(conversion.contents[".tflite"], inputs, kernels)
    if rules.target.get("plans_memory"):
        yield "TFLite Micro", partial(run_in_micro, conversion)
    if ".npu.json" in conversion.contents:
        yield "the command sequence", partial(run_on_numpy, conversion, ".npu.json")


def run_in_micro(conversion, inputs):
    """Only this runtime follows the file's plan for its arena."""
    from tflite_micro import runtime

    micro = runtime.Interpreter.from_bytes(conversion.content, arena_size=conversion.placement.arena)
    for position, array in enumerate(inputs):
        micro.set_input(array, position)
    micro.invoke()
    return [micro.get_output(position) for position in range(len(conversion.outputs))]


def run_on_numpy(conversion, program, inputs):
    with tempfile.TemporaryDirectory() as folder:
        for suffix, content in conversion.contents.items():
            Path(folder, f"model{suffix}").write_bytes(content)
        feeds = {port.name: array for port, array in zip(conversion.inputs, inputs, strict=True)}
        (results,) = run_program(Path(folder, f"model{program}"), feeds)
    return [results[port.name] for port in conversion.outputs]


def first_sizes(case):
    """The model's open sizes, as they are in the first run."""
    axes = (
        (x.name, axis, dim) for x in case.model.graph.input for axis, dim in enumerate(x.type.tensor_type.shape.dim)
    )
    return {dim.dim_param: case.feeds[0][name].shape[axis] for name, axis, dim in axes if dim.dim_param}


def outcome(case, rules, target="tflite", validate=False, tolerance=1e-4):
    """A verdict and its reason. With `validate`, a right file must also pass validation."""
    options = {"rules": rules, "target": target}
    if rules.targets[target].get("fixed_sizes"):
        case, options["dims"] = case._replace(feeds=case.feeds[:1]), first_sizes(case)
    try:
        source = source_of(case.model)
        answers = [source.run(None, feeds) for feeds in case.feeds]
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        return "no answer", str(error)
    alarm = ""
    try:
        try:
            conversion = convert(case.model, io_layout=case.io_layout, validate=validate, **options)
        except ValidationError as error:
            alarm, conversion = str(error), convert(case.model, io_layout=case.io_layout, validate=False, **options)
    except UnsupportedError as error:
        return "refused", str(error)
    if problem := mismatch(case, conversion, rules.for_target(target), answers, tolerance):
        return "caught" if alarm else "wrong", f"{problem} {alarm}"
    return "false alarm" if alarm else "right", alarm
