"""Runs each file in a process of its own. They take turns, so that a busy machine slows all alike."""

import json
import math
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from .. import arguments
from ..backends.tflite.reader import chosen_key, signature_keys
from ..errors import ExecutionError, UsageError, flag, nearest
from ..ir import NUMPY_TYPES, Array, Graph, Size
from ..language import Rules
from ..options import PathLike
from ..programs import Data, samples_of
from ..verify.programs import open_program

_ROUNDS = 10
_FAILS = " does not run in LiteRT: "
_NAMES = {"Invalid Unary Op": "Lookup table"}  # XNNPACK has no name for a chain of int8 ops that it fused


@dataclass
class OpTime:
    name: str  # XNNPACK's operator, or else the file's op
    count: int
    seconds: float  # of all of them, in one run
    is_delegated: bool


@dataclass
class Benchmark:
    path: Path
    size: int  # bytes
    shapes: dict[str, tuple[int, ...]]  # of the inputs that it ran on
    load_seconds: float
    times: list[float] = field(default_factory=list)  # of each run, in seconds
    peak_memory: int | None = None  # bytes beyond those of the idle runtime; None unless on Linux
    ops: list[OpTime] = field(default_factory=list)  # slowest first
    why_no_profile: str | None = None

    @property
    def latency(self) -> float:
        """The median, in seconds."""
        return statistics.median(self.times)


def bench(
    programs: Sequence[PathLike],
    *,
    threads: int = 1,
    seconds: float = 2.0,
    signature: str | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    data: Data | None = None,
) -> list[Benchmark]:
    """Runs each file for about `seconds`: on the first sample of `data`, or else on seeded noise."""
    if threads < 1 or not 0 < seconds < math.inf:
        raise UsageError("the threads and the seconds must be finite, and more than 0")
    if shapes and data is not None:
        raise UsageError("the samples of --data have their own shapes, so leave out --shape")
    paths = [arguments.path("program", program) for program in programs]
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        results, timers, commands = [], [], []
        for number, path in enumerate(paths):
            graph = open_program(path, "litert", Rules([]), signature).graph
            inputs, keys = _inputs(path, graph, arguments.shapes(shapes), data), signature_keys(path)
            np.savez(saved := Path(folder, f"{number}.npz"), *inputs.values())
            key = chosen_key(path, keys, signature)
            call = {"key": key, "index": keys.index(key), "names": list(inputs)} if len(keys) > 1 else None
            commands.append([str(path), str(saved), str(threads), json.dumps(call)])
            timers.append(timer := stack.enter_context(_script("timer.py", commands[-1])))
            sizes = {name: array.shape for name, array in inputs.items()}
            results.append(Benchmark(path, path.stat().st_size, sizes, timer.answer()["load"]))
            timer.answer(0)  # the first run fills caches
        for _ in range(_ROUNDS):
            for result, timer in zip(results, timers, strict=True):
                turn = timer.answer(seconds / _ROUNDS)
                result.times, result.peak_memory = result.times + turn["times"], turn["memory"]
        stack.close()
        for result, command in zip(results, commands, strict=True):
            _profile(result, command)
    return results


def _inputs(
    path: Path, signature: Graph, shapes: Mapping[str, Sequence[int | str]], data: Data | None
) -> dict[str, Array]:
    ports = signature.named_inputs
    if data is not None:
        feeds = next(samples_of(arguments.samples(data), signature)).feeds
        return {name: feeds[name] for name in ports}
    for name in shapes.keys() - ports.keys():
        raise UsageError(f"--shape: {path} has no input `{name}`{nearest(name, ports)}")
    random, arrays = np.random.default_rng(0), {}
    batch = next((shape[0] for name, shape in shapes.items() if shape and Size in map(type, ports[name].shape[:1])), 1)
    for name, port in ports.items():
        # An open first axis is a batch. Any other size decides the time, and so is the user's to give.
        shape = shapes.get(name, [batch if axis == 0 and type(n) is Size else n for axis, n in enumerate(port.shape)])
        pairs = zip(shape, port.shape, strict=False)
        if len(shape) != len(port.shape) or not all(
            type(n) is int and (n == own or type(own) is Size) for n, own in pairs
        ):
            wanted = ",".join(str(size) if isinstance(size, int) else "SIZE" for size in port.shape)
            problem = f"cannot be {list(shape)}" if name in shapes else "needs its sizes"
            raise UsageError(f"in {path}, `{name}` {problem}: pass {flag('--shape', f'{name}={wanted}')}, or --data")
        # Ones are valid ids, counts and masks.
        sizes, is_real = [int(size) for size in shape], port.dtype[0] == "f" or port.quantization
        values = random.uniform(0, 100 if port.quantization else 1, sizes) if is_real else np.ones(sizes)
        arrays[name] = np.asarray(values).astype(NUMPY_TYPES[port.dtype])
    return arrays


def _profile(result: Benchmark, command: list[str]) -> None:
    try:
        with _script("profiler.py", command) as profiler:
            events = profiler.answer()
    except ExecutionError as error:
        result.why_no_profile = f"LiteRT's profiler fails on it ({str(error).partition(_FAILS)[2]})"
        return
    counts, microseconds = Counter[tuple[str, bool]](), Counter[tuple[str, bool]]()
    for name, is_delegated, time in events:
        counts[name, is_delegated] += 1
        microseconds[name, is_delegated] += time
    result.ops = [
        OpTime(_NAMES.get(name, name), counts[name, is_delegated], time / 1e6, is_delegated)
        for (name, is_delegated), time in microseconds.most_common()
    ]


class _Script(NamedTuple):
    file: str
    process: "subprocess.Popen[str]"
    log: IO[str]

    def answer(self, request: float | None = None) -> Any:
        """The next line that the script prints, as JSON."""
        assert self.process.stdin and self.process.stdout
        if request is not None:
            print(request, file=self.process.stdin, flush=True)
        if line := self.process.stdout.readline():
            return json.loads(line)
        status = self.process.wait()
        self.log.seek(0)
        cause = f"it was ended by signal {-status}" if status < 0 else self.log.read().strip().rpartition("\n")[2]
        raise ExecutionError(f"{self.file}{_FAILS}{cause}")


@contextmanager
def _script(name: str, command: list[str]) -> Iterator[_Script]:
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        line = [sys.executable, "-P", str(Path(__file__).with_name(name)), *command]
        with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True) as process:
            try:
                yield _Script(command[0], process, log)
            finally:
                process.kill()
