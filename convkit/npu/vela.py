"""Runs Arm's compiler, Vela, on a written file."""

import csv
import importlib.util
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from ..errors import ConvkitError, UsageError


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
        return [*shlex.split(own), *shlex.split(given)]  # of two values for one option, Vela takes the later
    except ValueError as error:
        raise UsageError(f"--vela: {error}") from None


def compile_with_vela(model: Path, output: Path, options: list[str]) -> Estimate:
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copyfile(model, Path(folder, "model.tflite"))
        command = [sys.executable, "-P", "-m", "ethosu.vela", str(copy), *options, "--output-dir", folder]
        run = subprocess.run(command, capture_output=True, text=True, errors="replace")
        on_cpu, tables = re.search(r"CPU operators = (\d+)", run.stdout), list(Path(folder).glob("*_summary_*.csv"))
        compiled = Path(folder, "model_vela.tflite")
        if run.returncode or not (on_cpu and tables and compiled.exists()):
            last = (run.stdout + run.stderr).strip().splitlines()[-3:]
            raise ConvkitError("\n  ".join(["Vela gave no compiled .tflite:", *last]))
        shutil.copyfile(compiled, output)
        row = next(csv.DictReader(tables[0].read_text().splitlines()))
    cycles, sram = round(float(row["cycles_total"])), round(float(row["sram_memory_used"]) * 1024)
    return Estimate(row["accelerator_configuration"], cycles, sram, int(on_cpu[1]))
