"""`convkit bench`: a table of the files, and under it the ops that take each one's time."""

import argparse
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from .terminal import counted, printable

if TYPE_CHECKING:
    from ..bench import Benchmark, OpTime

_OPS_SHOWN = 5
_MOST_SLOWDOWN = 10  # beyond it, a profile shows mostly the profiler's own work


def bench(arguments: argparse.Namespace) -> int:
    from ..bench import bench

    shapes, threads = dict(arguments.shape or ()), arguments.threads
    results = bench(
        arguments.programs,
        threads=threads,
        seconds=arguments.seconds,
        signature=arguments.signature,
        shapes=shapes,
        data=arguments.data,
    )
    lines = [f"LiteRT with XNNPACK, on {counted(threads, 'thread')}", *_table(results)]
    print(printable("\n".join([*lines, *(line for result in results for line in _details(result))])))
    return 0


def _table(results: Sequence["Benchmark"]) -> Iterator[str]:
    rows = [["file", "latency", "speed", "load", "peak memory", "size"]]
    for result in results:
        memory = "-" if result.peak_memory is None else f"{result.peak_memory / 1e6:.1f} MB"
        times = [_time(result.latency), f"{results[0].latency / result.latency:.2f}x", _time(result.load_seconds)]
        rows.append([str(result.path), *times, memory, f"{result.size / 1e6:.2f} MB"])
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *figures in rows:
        yield "  ".join([name.ljust(first), *map(str.rjust, figures, widths)])


def _details(result: "Benchmark") -> Iterator[str]:
    yield f"\n{result.path}, on {', '.join(f'{name} {list(shape)}' for name, shape in result.shapes.items())}"
    if result.why_no_profile:
        yield f"  there is no profile: {result.why_no_profile}"
        return
    total, outside = sum(op.seconds for op in result.ops), [op for op in result.ops if not op.is_delegated]
    is_timed = 0 < total < _MOST_SLOWDOWN * result.latency
    if is_timed:
        for op in result.ops[:_OPS_SHOWN]:
            yield f"  {op.seconds / total:4.0%}  {_time(op.seconds):>9}  {_counted(op)}"
    else:
        yield "  its ops are too short for LiteRT's profiler to time, or run inside loops"
    share = f", {sum(op.seconds for op in outside) / total:.0%}" if is_timed else ""
    yield f"  outside XNNPACK{share}: {', '.join(map(_counted, outside))}" if outside else "  all in XNNPACK"


def _counted(op: "OpTime") -> str:
    return f"{op.count} x {op.name}"


def _time(seconds: float) -> str:
    return f"{1e3 * seconds:.{3 if seconds < 1e-3 else 2 if seconds < 0.1 else 0}f} ms"
