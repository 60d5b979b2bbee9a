"""Times one file in LiteRT. It runs as a script, so that the memory is the file's own.

`timer.py FILE INPUTS THREADS CALL`: CALL is JSON, which names one of several signatures and its inputs, or is null.

It prints the load time. For each line of its input, it then runs the model that many seconds and prints the times.
"""

import json
import re
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from numpy.typing import NDArray


def peak_bytes() -> int | None:
    """Only Linux tells a process's own peak. Elsewhere it may be that of its parent."""
    status = Path("/proc/self/status")
    found = re.search(r"VmHWM:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return 1024 * int(found[1]) if found else None


def main_graph(interpreter: Interpreter, arrays: list[NDArray[np.generic]]) -> Callable[[], object]:
    slots = [details["index"] for details in interpreter.get_input_details()]
    for slot, array in zip(slots, arrays, strict=True):
        interpreter.resize_tensor_input(slot, array.shape)
    interpreter.allocate_tensors()

    def run() -> None:
        for slot, array in zip(slots, arrays, strict=True):
            if array.size:
                interpreter.set_tensor(slot, array)
        interpreter.invoke()

    return run


def main(file: str, inputs: str, threads: str, call: str) -> None:
    arrays, signature, before = list(np.load(inputs).values()), json.loads(call), peak_bytes()
    start = time.perf_counter()
    interpreter = Interpreter(file, num_threads=int(threads))
    run = (
        partial(
            interpreter.get_signature_runner(signature["key"]), **dict(zip(signature["names"], arrays, strict=True))
        )
        if signature
        else main_graph(interpreter, arrays)
    )
    print(json.dumps({"load": time.perf_counter() - start}), flush=True)
    for seconds in sys.stdin:
        times: list[float] = []
        while not times or sum(times) < float(seconds):
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
        peak = peak_bytes()
        print(json.dumps({"times": times, "memory": peak and before and peak - before}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
