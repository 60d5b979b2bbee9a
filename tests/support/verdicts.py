"""What becomes of a random graph: its converted files are run, and compared with ONNX Runtime."""

import re
import tempfile
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnxruntime

from convkit import convert, run_program
from convkit.errors import ConvkitError, ExecutionError, ValidationError
from support.litert import run_compiled, run_litert
from support.models import decibels
from support.rounded_source import with_all_outputs, with_last_bits_changed, with_rounding_noise

# Of weights and of activations. Tables and curves on 16 bits are not exact to the last ones.
BITS = {"float16": (11, 16), "dynamic": (8, 8), "int4": (4, 8), "int8": (8, 8), "int16x8": (8, 11)}
BITS |= {"auto": (4, 8)}
SETTINGS = ["tflite", "gpu", "micro", "timvx", "neuropilot", "gna", "ethos-u55", "ethos-u65", "ethos-u85"]
SETTINGS += ["edgetpu"]
SETTINGS += [f"tflite:{mode}" for mode in BITS]
SETTINGS += ["gpu:float16", "gpu:int8", "micro:int8", "micro:int16x8", "timvx:int8", "ethos-u55:int16x8"]
SETTINGS += ["neuropilot:int8", "neuropilot:int16x8", "neuropilot:int4"]
CALIBRATION_SAMPLES = 8
NOISY_DRAWS = 3
TIMES_THE_NOISE = 5
LAST_BIT_DRAWS, TIMES_THE_LAST_BITS = 12, 16


def source_of(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def mismatch(case, conversion, rules, answers, gap):
    """How a file departs from the answers, if it does. This shares nothing with convkit's own comparison."""
    moved = [note.partition(": ")[2].split(", ") for note in conversion.notes if note.startswith("channels-last")]

    def stored(port, array):
        return np.ascontiguousarray(np.moveaxis(array, 1, -1)) if moved and port.name in moved[0] else array

    for runner, run in runners(conversion, rules):
        try:
            results = run([[stored(x, feeds[x.name]) for x in conversion.inputs] for feeds in case.feeds])
        except (RuntimeError, ValueError, ExecutionError) as error:
            return "wrong", f"{runner} fails: {error}"
        for position, port in enumerate(conversion.outputs):
            got, want = [x[position] for x in results], [stored(port, x[position]) for x in answers]
            if [x.shape for x in got] != [x.shape for x in want]:
                return "wrong", f"{port.name} under {runner} has another shape, as {got[-1].shape} for {want[-1].shape}"
            if problem := gap(position, got, want, partial(stored, port)):
                verdict = "coarse" if is_admitted(conversion, port.name, got, want) else "wrong"
                return verdict, f"{port.name} under {runner} {problem}"
    return "right", ""


def is_admitted(conversion, output, results, answers):
    """Whether the summary gives the output's SQNR as about this low, or says that a close call may go the other way."""
    measured = decibels(*(np.concatenate([x.ravel() for x in arrays]) for arrays in (results, answers)))
    stated = [(name, figure) for name, figure in conversion.sqnr.items() if re.split("[ :]", name)[0] == output]
    return any("(" in name or figure < measured + 6 for name, figure in stated)


def float_gap(tolerance, position, results, answers, stored):
    for got, want in zip(results, answers, strict=True):
        if not np.allclose(got, want, rtol=10 * tolerance, atol=tolerance * max(abs(want).max(), 0.1)):
            return f"is off by {abs(got - want).max()} of {abs(want).max()}"
    return ""


def wide_gap(case, answers):
    """Holds each value to its own size, and allows more only where rounding moves the source that far."""

    @cache
    def noise():
        exposed = with_all_outputs(case.model)
        source, names = source_of(exposed), [x.name for x in exposed.graph.output]
        traces = [dict(zip(names, source.run(None, feeds), strict=True)) for feeds in case.feeds]
        floats = {name for name, array in traces[0].items() if array.dtype == np.float32} | set(case.feeds[0])
        products = [x.output[0] for x in case.model.graph.node if x.op_type in ("Mul", "Pow", "MatMul", "Conv")]
        if not all(np.isfinite(trace[name]).all() for trace in traces for name in products):
            raise OverflowError
        noisy = source_of(with_last_bits_changed(case.model, floats))
        draws = [[noisy.run(None, feeds) for _ in range(LAST_BIT_DRAWS)] for feeds in case.feeds]
        return [
            [np.max([abs(run[i] - want) for run in runs], 0) for i, want in enumerate(wanted)]
            for runs, wanted in zip(draws, answers, strict=True)
        ]

    def gap(position, results, wanted, stored):
        for sample, (got, want) in enumerate(zip(results, wanted, strict=True)):
            with np.errstate(all="ignore"):
                outside = ~np.isclose(got, want, 1e-4, 1e-30)
                if outside.any():
                    allowed = TIMES_THE_LAST_BITS * np.nan_to_num(stored(noise()[sample][position]), nan=np.inf)
                    outside &= ~(abs(got - want) <= allowed + 1e-4 * abs(want))
            if outside.any():
                share = f"{outside.sum()} of {outside.size} values of sample {sample}"
                return f"differs in {share}: {got[outside][0]} should be {want[outside][0]}"
        return ""

    return gap


def with_further_feeds(case, source):
    """Those that the source runs on, with finite results."""
    feeds = list(case.feeds)
    for further in case.further_feeds:
        with suppress(Exception):
            feeds += [further] * all(np.isfinite(x).all() for x in source.run(None, further))
    return case._replace(feeds=feeds)


def root_mean_square(arrays):
    return np.sqrt(np.mean(np.concatenate([np.square(x, dtype=np.float64).ravel() for x in arrays])))


def quantized_gap(case, answers, bits):
    """Allows a multiple of the error that the source has with noise of that many bits on all of its tensors."""
    exposed, traces, random = with_all_outputs(case.model), {}, np.random.default_rng(0)
    source, names = source_of(exposed), [x.name for x in exposed.graph.output]
    for feeds in case.feeds:
        for name, array in [*feeds.items(), *zip(names, source.run(None, feeds), strict=True)]:
            if array.dtype == np.float32:
                traces.setdefault(name, []).append(array)
    errors = []
    for _ in range(NOISY_DRAWS):
        noisy = source_of(with_rounding_noise(case.model, traces, *bits, random))
        for feeds, wanted in zip(case.feeds, answers, strict=True):
            results = noisy.run(None, {f"{name} exact": x for name, x in feeds.items()})
            errors.append(
                [np.nan_to_num(got - want, posinf=0, neginf=0) for got, want in zip(results, wanted, strict=True)]
            )

    def gap(position, results, answers, stored):
        # A close call that goes the other way spoils a sample or two, and a fault all that take its path.
        error = sorted(root_mean_square([got - want]) for got, want in zip(results, answers, strict=True))[-3]
        plain, size = root_mean_square(x[position] for x in errors), root_mean_square(answers)
        if error <= TIMES_THE_NOISE * plain + size * 2.0 ** -bits[1] + 1e-6:
            return ""
        return f"is off by {error:.3g} of {size:.3g}, where plain rounding gives {plain:.3g}"

    return gap


def runners(conversion, rules):
    """LiteRT lacks a target's custom ops, so a file with those runs on numpy."""
    ports = [*conversion.inputs, *conversion.outputs]
    if any(rules.ops[kind].custom for kind in conversion.ops):
        yield "the executor", partial(run_on_numpy, conversion, ".tflite")
    elif ".tflite" in conversion.contents:
        for kernels in ("reference", "xnnpack"):
            yield kernels, partial(run_in_litert, conversion, kernels)
        if not rules.target.is_device and all(type(n) is int for x in ports for n in x.shape):
            yield "CompiledModel", lambda samples: [run_compiled(conversion.content, x) for x in samples]
    if rules.target.plans_memory:
        yield "TFLite Micro", lambda samples: [run_in_micro(conversion, inputs) for inputs in samples]
    if ".npu.json" in conversion.contents:
        yield "the command sequence", partial(run_on_numpy, conversion, ".npu.json")


def run_in_litert(conversion, kernels, samples):
    return [run_litert(conversion.contents[".tflite"], inputs, kernels) for inputs in samples]


def run_in_micro(conversion, inputs):
    """Only this runtime follows the file's plan for its arena."""
    from tflite_micro import runtime

    micro = runtime.Interpreter.from_bytes(conversion.content, arena_size=conversion.placement.arena)
    for position, array in enumerate(inputs):
        micro.set_input(array, position)
    micro.invoke()
    return [micro.get_output(position) for position in range(len(conversion.outputs))]


def run_on_numpy(conversion, program, samples):
    with tempfile.TemporaryDirectory() as folder:
        for suffix, content in conversion.contents.items():
            Path(folder, f"model{suffix}").write_bytes(content)
        feeds = [{port.name: x for port, x in zip(conversion.inputs, inputs, strict=True)} for inputs in samples]
        runs = run_program(Path(folder, f"model{program}"), feeds)
    return [[results[port.name] for port in conversion.outputs] for results in runs]


def first_sizes(case):
    """The model's open sizes, as they are in the first run."""
    axes = (
        (x.name, axis, dim) for x in case.model.graph.input for axis, dim in enumerate(x.type.tensor_type.shape.dim)
    )
    return {dim.dim_param: case.feeds[0][name].shape[axis] for name, axis, dim in axes if dim.dim_param}


def with_more_samples(case):
    random = np.random.default_rng(0)
    like = case.feeds * (CALIBRATION_SAMPLES // len(case.feeds))
    return case._replace(
        feeds=[{k: np.asarray(random.standard_normal(x.shape), x.dtype) for k, x in f.items()} for f in like]
    )


def outcome(case, rules, target="tflite", quantize=None, validate=False, tolerance=1e-4):
    """A verdict and its reason. With `validate`, a right file must also pass validation."""
    options = {"rules": rules, "target": target, "quantize": quantize, "io_layout": case.io_layout}
    rules = rules.for_target(target)
    if rules.target.fixed_sizes:
        case, options["dims"] = case._replace(feeds=case.feeds[:1]), first_sizes(case)
    if mode := quantize or rules.target.quantize.implied:
        case = with_more_samples(case)  # it is judged on these too, so that no value is out of range
        options |= {"data": case.feeds, "io_type": "float"}
    try:
        source = source_of(case.model)
        if case.further_feeds and not mode and "dims" not in options:
            case = with_further_feeds(case, source)
        answers = [source.run(None, feeds) for feeds in case.feeds]
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        return "no answer", str(error)
    if not all(np.isfinite(x).all() for results in answers for x in results):
        return "no answer", "the source overflows"
    alarm = ""
    try:
        try:
            conversion = convert(case.model, validate=validate, **options)
        except ValidationError as error:
            alarm, conversion = str(error), convert(case.model, validate=False, **options)
    except ConvkitError as error:
        return "refused", str(error)
    gap = partial(float_gap, tolerance) if case.further_feeds is None else wide_gap(case, answers)
    gap = quantized_gap(case, answers, BITS[mode]) if mode else gap
    try:
        verdict, problem = mismatch(case, conversion, rules, answers, gap)
    except OverflowError:  # on the way to finite results
        return "no answer", "the source overflows"
    if problem:
        return "caught" if alarm else verdict, f"{problem} {alarm}"
    return "false alarm" if alarm else "right", alarm
