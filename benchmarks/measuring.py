"""Times processes and calls, and prints tables.

A child starts with its parent's peak memory as its own, so whatever is large runs in a process apart.
"""

import json
import math
import multiprocessing
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from environments import WORK

_LONG_SECONDS = 20  # a run this long is steady enough without a repeat


class Cost(NamedTuple):
    seconds: float = math.nan
    megabytes: float = math.nan


def machine():
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    versions = ", ".join(f"{name} {version(name)}" for name in ("numpy", "onnxruntime", "ai-edge-litert"))
    processor = named[1] if named else platform.machine()
    return f"{processor}, {os.cpu_count()} cores; Python {platform.python_version()}, {versions}"


def scratch():
    """A folder on disk, since the system's temporary one may be in memory."""
    WORK.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(dir=WORK)


def megabytes(usage):
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def process_cost(command, repeats=1, prepare=lambda: None, is_cpu=False):
    """The least time and the highest peak of resident memory. Both are NaN if the command fails."""
    path = os.pathsep.join([str(Path(command[0]).parent), os.environ["PATH"]])
    costs = []
    while len(costs) < repeats and not (costs and costs[0].seconds > _LONG_SECONDS):
        prepare()
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            start = time.perf_counter()
            process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | {"PATH": path})
            _, process.returncode, usage = os.wait4(process.pid, 0)
            seconds = usage.ru_utime + usage.ru_stime if is_cpu else time.perf_counter() - start
            if process.returncode:
                log.seek(0)
                print(f"failed: {' '.join(map(str, command))}\n{log.read()[-300:]}", file=sys.stderr)
                return Cost()
        costs.append(Cost(seconds, megabytes(usage)))
    return Cost(min(cost.seconds for cost in costs), max(cost.megabytes for cost in costs))


def pinned_shapes(model):
    notes = model.with_suffix(".json")
    shapes = json.loads(notes.read_text()).get("shapes", {}) if notes.exists() else {}
    return {name: ",".join(map(str, shape)) for name, shape in shapes.items()}


def convert(model, file, *flags, repeats=1):
    """The cost of `convkit run`, validation included."""
    shapes = [f"--shape={name}={shape}" for name, shape in pinned_shapes(model).items()]
    return process_cost([sys.executable, "-m", "convkit", "run", model, "-o", file, *shapes, *flags], repeats)


def apart(function, *arguments):
    """Calls a function in a fresh process. None if it raises or crashes."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(function, *arguments).result()
        except Exception as error:
            print(f"failed: {function.__name__}: {str(error)[:300]}", file=sys.stderr)
            return None


def milliseconds(calls, seconds=2.0, least_rounds=3):
    """The median time of each call. They take turns, so that a busy machine slows all alike."""
    rounds, stop = [], time.perf_counter() + seconds
    while len(rounds) <= least_rounds or time.perf_counter() < stop:
        rounds.append([])
        for call in calls:
            start = time.perf_counter()
            call()
            rounds[-1].append(1e3 * (time.perf_counter() - start))
    return [statistics.median(times[1:]) for times in zip(*rounds, strict=True)]


def cell(value):
    """A tuple's figures share a cell."""
    if isinstance(value, tuple):
        return " / ".join(map(cell, value))
    if isinstance(value, str):
        return value
    if math.isnan(value):
        return "-"
    return f"{value:,.0f}" if isinstance(value, int) or value >= 100 else f"{value:.{1 if value >= 10 else 2}f}"


def print_heading(title, columns):
    print(f"\n### {title}\n")
    print_row(*columns)
    print(f"|{'---|' * len(columns)}")


def print_row(*values):
    print(f"| {' | '.join(map(cell, values))} |", flush=True)


def print_summary(label, ratios, worst=min):
    """`ratios` are by model, and NaN where one side has no figure."""
    if known := {name: ratio for name, ratio in ratios.items() if not math.isnan(ratio)}:
        name, mean = worst(known, key=known.get), statistics.geometric_mean(known.values())
        print(f"- {label}: {mean:.2f} by geometric mean of {len(known)}; worst {known[name]:.2f} ({name})")
