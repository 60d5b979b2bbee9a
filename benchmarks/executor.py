"""Times the numpy executor beside ONNX Runtime and LiteRT's reference kernels."""

import math
from pathlib import Path

import numpy as np
from fetch import models
from measuring import apart, convert, milliseconds, print_heading, print_row, print_summary, scratch
from runtime import Runner

_CONVOLUTIONAL_FROM = 10  # convolutions


def add_arguments(parser):
    parser.add_argument("--threads", type=int, default=1, metavar="N", help="for the executor and ONNX Runtime")


def times(file, model, count):
    import onnx
    import onnxruntime

    import convkit
    from convkit.backends.tflite.reader import read_tflite
    from convkit.execute import prepared, threads

    settings = onnxruntime.SessionOptions()
    threads.single_threaded_blas()  # from here on, as on the command line
    threads.CORES = settings.intra_op_num_threads = count
    settings.log_severity_level = 3
    settings.add_session_config_entry("session.force_spinning_stop", "1")  # or it would slow the executor's turn
    session, feeds = onnxruntime.InferenceSession(model, settings), dict(np.load(model.with_suffix(".npz")))
    table = convkit.load_rules().ops
    graph, reference = read_tflite(file, table), Runner(file, model, is_reference=True)
    executor, inputs = prepared(graph, table), list(reference.inputs.values())
    ours, theirs = milliseconds([lambda: executor(inputs), lambda: session.run(None, feeds)])
    nodes = onnx.load(model, load_external_data=False).graph.node  # rewrites may turn one convolution into many
    is_convolutional = sum(node.op_type == "Conv" for node in nodes) >= _CONVOLUTIONAL_FROM
    return ours, theirs, milliseconds([reference], 0, 1)[0] if is_convolutional else math.nan


def run(options):
    paths, rows = models(options), {}
    columns = ["Model", "Executor ms", "ONNX Runtime ms", "Reference kernels ms"]
    print_heading(f"The executor, on {options.threads} thread{'s' * (options.threads > 1)}", columns)
    for model in paths:
        with scratch() as folder:
            convert(model, file := Path(folder, "model.tflite"), "--io-layout=nhwc")
            rows[model.stem] = (file.exists() and apart(times, file, model, options.threads)) or [math.nan] * 3
        print_row(model.stem, *rows[model.stem])
    print()
    print_summary("the executor's time over ONNX Runtime's", {name: x[0] / x[1] for name, x in rows.items()}, max)
    print_summary("the reference kernels' time over the executor's", {name: x[2] / x[0] for name, x in rows.items()})
