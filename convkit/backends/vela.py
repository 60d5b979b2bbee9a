"""Runs Arm's compiler, Vela, on a written file."""

import csv
import importlib.util
import mmap
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from ..errors import ConvkitError, UsageError
from .tflite.tables import TableReader


class Estimate(NamedTuple):
    accelerator: str
    cycles: int  # in which an op on the CPU counts for nothing
    sram: int  # bytes
    cpu_ops: int


def vela_options(own: str, given: str) -> list[str]:
    """Fails before any work is done if Vela is missing."""
    if not importlib.util.find_spec("ethosu"):
        raise UsageError("--compile runs Vela, which is not installed: pip install 'convkit[vela]'")
    try:
        given = given.replace("\\", "\\\\") if os.name == "nt" else given  # there it parts a path, and escapes nothing
        return [*shlex.split(own), *shlex.split(given)]  # of two values for one option, Vela takes the later
    except ValueError as error:
        raise UsageError(f"--vela: {error}") from None


def compile_with_vela(model: Path, output: Path, options: list[str]) -> Estimate:
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copyfile(model, Path(folder, "model.tflite"))
        command = [sys.executable, "-P", "-m", "ethosu.vela", str(copy), *options, "--output-dir", folder]
        run = subprocess.run(command, capture_output=True, text=True, errors="replace")
        compiled, tables = Path(folder, "model_vela.tflite"), list(Path(folder).glob("*_summary_*.csv"))
        if run.returncode or not (tables and compiled.exists()):
            last = (run.stdout + run.stderr).strip().splitlines()[-3:]
            last += [f"it was ended by signal {-run.returncode}"] * (run.returncode < 0)
            raise ConvkitError("\n  ".join(["Vela gave no compiled .tflite:", *last]))
        shutil.copyfile(compiled, output)
        row = next(csv.DictReader(tables[0].read_text().splitlines()))
    cycles, sram = round(float(row["cycles_total"])), round(float(row["sram_memory_used"]) * 1024)
    return Estimate(row["accelerator_configuration"], cycles, sram, count_cpu_ops(output))


def count_cpu_ops(compiled: Path) -> int:
    """The main graph's ops outside the command streams. Vela's own count may be that of a subgraph."""
    with compiled.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        file = TableReader(content)
        model = file.root("Model")
        codes = file.tables("OperatorCode", model["operator_codes"])
        ops = file.tables("Operator", file.tables("SubGraph", model["subgraphs"])[0]["operators"])
        return sum(file.string(codes[op["opcode_index"]]["custom_code"]) != "ethos-u" for op in ops)
