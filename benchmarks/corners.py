"""Times each command, quantization and target, through the command line and from Python."""

import json
import resource
import shutil
import sys
import time
from pathlib import Path

import fetch
import numpy as np
from measuring import Cost, apart, cell, megabytes, pinned_shapes, print_heading, print_row, process_cost, scratch
from scaling import Network

SAMPLES = 8
# The side of the image, and the channels and the number of blocks at each size.
MODELS = {"small": (32, [8, 16], 1), "large": (128, [32, 64, 128, 256], 4), "deep": (8, [8], 150)}
# The options of `run`, by their names in Python. Without --min-sqnr, the work does not depend on the weights' luck.
RUNS = {
    "run": {},
    "run --report": {"report": True},
    **{mode: {"quantize": mode} for mode in ("float16", "dynamic", "int4", "int8", "int16x8", "auto")},
    **{target: {"target": target} for target in ("xnnpack", "gpu", "micro", "neuropilot", "timvx")},
    **{target: {"target": target} for target in ("ethos-u55", "edgetpu", "gna")},
    "micro int8": {"target": "micro", "quantize": "int8"},
    "timvx int8": {"target": "timvx", "quantize": "int8"},
}
# Each is given the model, and reads what that run wrote.
READERS = {"exec": "run", "verify": "run", "explain": "run", "exec timvx": "timvx", "verify timvx": "timvx"}


def add_arguments(parser):
    parser.add_argument("--corner", action="append", choices=[*RUNS, *READERS, "authoring"], help="time only these")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine: CPU time, not wall time")


def generate(name, model):
    """A residual classifier, and samples for it."""
    (side, widths, blocks), net = MODELS[name], Network()

    def convolved(x, given, made, kernel, gain=1.0, **attributes):
        shape = (made, given // attributes.get("group", 1), kernel, kernel)
        weights = net.random.normal(0, gain / np.sqrt(np.prod(shape[1:])), shape), net.random.normal(0, 0.1, made)
        return net.node("Conv", x, *map(net.weight, weights), pads=[kernel // 2] * 4, **attributes)

    x = "x"
    for given, made in zip([3, *widths], widths, strict=False):
        x = net.node("Relu", convolved(x, given, made, 3, 1.4, strides=[2, 2]))
        for _ in range(blocks):
            y = net.node("Relu", convolved(net.node("Relu", convolved(x, made, made, 3)), made, made, 1))
            x = net.node("Tanh", net.node("Add", x, net.node("Mul", y, net.weight(np.full((made, 1, 1), 0.5)))))
    x = net.node("Flatten", net.node("GlobalAveragePool", x))
    x = net.node("MatMul", x, net.weight(net.random.normal(0, 1, (widths[-1], 16))))
    net.save(model, [x], [1, 3, side, side], [1, 16])
    np.savez(model.with_suffix(".npz"), x=net.random.standard_normal((SAMPLES, 1, 3, side, side), np.float32))


def program_of(corner, folder):
    """Where a run writes, or what a reader reads."""
    run = READERS.get(corner, corner)
    return folder / f"{run}.{'npu.json' if corner in READERS and run != 'run' else 'tflite'}"


def command_line(corner, model, folder):
    data, program = ["--data", model.with_suffix(".npz")], program_of(corner, folder)
    source = [*(f"--shape={name}={shape}" for name, shape in pinned_shapes(model).items()), model]
    if corner in READERS:
        readers = {"exec": [program, *data], "verify": [*source, program], "explain": source}
        return [command := corner.split()[0], *readers[command]]
    options = [f"--{key}={folder / 'report.html' if key == 'report' else value}" for key, value in RUNS[corner].items()]
    return ["run", *source, "-o", program, *data, "--min-sqnr=off", *options]


def from_python(corner, model, folder, is_cpu):
    """The cost of the call alone, with convkit imported and its rules loaded."""
    import convkit
    from convkit.report import Journal, report_of, write_report
    from convkit.verify import verify

    notes, clock = model.with_suffix(".json"), time.process_time if is_cpu else time.perf_counter
    given = {
        "rules": convkit.load_rules(),
        "shapes": json.loads(notes.read_text()).get("shapes") if notes.exists() else {},
    }
    data, program, start = model.with_suffix(".npz"), program_of(corner, folder), clock()
    if corner.startswith("exec"):
        convkit.run_program(program, data, rules=given["rules"])
    elif corner.startswith("verify"):
        assert not verify(model, program, **given).problems
    elif corner == "explain":
        journal = Journal()
        report_of(convkit.convert(model, folder / "other.tflite", validate=False, journal=journal, **given), journal)
    else:
        options = dict(RUNS[corner])
        journal = Journal() if options.pop("report", False) else None
        result = convkit.convert(model, program, data=data, min_sqnr=None, journal=journal, **given, **options)
        if journal:
            write_report(report_of(result, journal), folder / "report.html")
    return Cost(clock() - start, megabytes(resource.getrusage(resource.RUSAGE_SELF)))


def run(options):
    def cost(*arguments):
        return process_cost([sys.executable, "-m", "convkit", *arguments], is_cpu=options.cpu_time)

    wanted = options.corner or [*RUNS, *READERS, "authoring"]
    corners = [name for name in (*RUNS, *READERS) if name in wanted or name in map(READERS.get, wanted)]
    with scratch() as root:
        cost("ops")  # fills the cache of rules
        if "authoring" in wanted:
            print_heading("Commands without a model: seconds / peak MB", ["Command", "Command line"])
            for words in ("init PACK", "check PACK", "ops", "check --op Conv", "check"):
                print_row(words, cost(*(Path(root, "pack") if word == "PACK" else word for word in words.split())))
        models = fetch.models(options) if options.models else [Path(root, f"{name}.onnx") for name in MODELS]
        for model in models if corners else ():
            if not options.models:
                apart(generate, model.stem, model)
            title = f"{model.stem}, {cell(model.stat().st_size / 1e6)} MB: seconds / peak MB"
            print_heading(title, ["Corner", "Command line", "Python"])
            (folder := Path(root, "results")).mkdir()
            for corner in corners:
                whole = cost(*command_line(corner, model, folder))
                print_row(corner, whole, apart(from_python, corner, model, folder, options.cpu_time) or Cost())
            shutil.rmtree(folder)
