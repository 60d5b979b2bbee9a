"""Converts scikit-learn forests of 500 trees of depth 12, and times one row in LiteRT and ONNX Runtime."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter
from environments import environment
from measuring import print_heading, print_row, process_cost, scratch

TRAINING = """
import sys, numpy, skl2onnx
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
X, y = make_classification(6000, 20, n_informative=12, n_classes=3, random_state=0)
X, rows = X.astype("float32"), int(sys.argv[3])
forest = RandomForestClassifier(500, max_depth=12, random_state=0).fit(X[:rows], y[:rows])
open(sys.argv[1], "wb").write(skl2onnx.to_onnx(forest, X[:1]).SerializeToString())
numpy.save(sys.argv[2], X[5000:])
"""


def microseconds(predict, rows, repeats):
    """The CPU time for a row."""
    times = []
    for _ in range(repeats + 1):
        start = time.process_time()
        for row in rows:
            predict(row)
        times.append(1e6 * (time.process_time() - start) / len(rows))
    return min(times)


def predictors(model, file):
    """For ONNX Runtime and LiteRT, on one thread, a function from a row to its label and probabilities."""
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session, interpreter = onnxruntime.InferenceSession(model, settings), Interpreter(str(file), num_threads=1)
    interpreter.allocate_tensors()
    [source], results = interpreter.get_input_details(), interpreter.get_output_details()

    def in_litert(row):
        interpreter.set_tensor(source["index"], row)
        interpreter.invoke()
        return [interpreter.get_tensor(result["index"]) for result in results]

    return lambda row: session.run(None, {"X": row}), in_litert


def agree(want, got):
    return np.array_equal(want[0], got[0]) and list(want[1][0].values()) == got[1][0].tolist()


def run(options):
    python = environment("scikit-learn", ["scikit-learn==1.9.1", "skl2onnx==1.20.0"]) / "python"
    columns = ["Trained on", "Convert CPU s / peak MB", "File MB", "A new row µs", "The same row µs", "Equal results"]
    print_heading("Forests of 500 trees of depth 12, in ONNX Runtime / LiteRT", columns)
    for training_rows in (1000, 5000):
        with scratch() as folder:
            model, file, samples = (Path(folder, name) for name in ("forest.onnx", "forest.tflite", "rows.npy"))
            subprocess.run([python, "-c", TRAINING, model, samples, str(training_rows)], check=True)
            command = [sys.executable, "-m", "convkit", "run", model, "-o", file]
            cost = process_cost(command, options.repeats, is_cpu=True)
            rows, both = list(np.load(samples)[:, None]), predictors(model, file)
            sizes = tuple(path.stat().st_size / 1e6 for path in (model, file))
            times = [
                tuple(microseconds(predict, fed, options.repeats) for predict in both)
                for fed in (rows, rows[:1] * len(rows))
            ]
            equal = sum(agree(*(predict(row) for predict in both)) for row in rows)
            print_row(f"{training_rows:,} rows", cost, sizes, *times, f"{equal:,} of {len(rows):,}")
