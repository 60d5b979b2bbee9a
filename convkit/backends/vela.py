"""`--compile`: runs Arm's compiler, Vela, on the written .tflite."""

import csv
import importlib.util
import mmap
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from .. import arguments
from ..compilation import Backend, Compilation
from ..errors import ConvkitError, UnsupportedError, UsageError
from ..npu.summary import VelaEstimate
from ..options import Options
from .tflite.metadata import Metadata
from .tflite.tables import TableReader


@dataclass
class VelaBackend(Backend):
    arguments: list[str]
    suffixes = ("_vela.tflite",)

    @classmethod
    def chosen(cls, options: Options, flags: Mapping[str, object]) -> Backend | None:
        if not flags["compile"] and not flags["vela"]:
            return None
        if options.target.vela is None:
            name = options.target.name
            raise UsageError(f"--compile runs Vela, which is for the ethos targets, and the target is `{name}`")
        return cls(vela_options(options.target.vela, arguments.text("vela", flags["vela"])))

    def write(self, compilation: Compilation) -> None:
        assert compilation.placed is not None
        estimate = compile_with_vela(compilation.files[".tflite"], compilation.files["_vela.tflite"], self.arguments)
        with compilation.files["_vela.tflite"].open("r+b") as compiled:  # Vela keeps the metadata, but not its files
            Metadata(compilation.description, [compilation.finalized]).append_files(compiled)
        compilation.placed.summary.vela = estimate
        if estimate.cpu_ops and not compilation.options.fallback:
            raise UnsupportedError(f"Vela leaves {estimate.cpu_ops} ops to the CPU, which --no-fallback forbids")


def vela_options(own: str, given: str) -> list[str]:
    """Vela's command-line arguments: the target's, then the user's. Fails early if Vela is missing."""
    if not importlib.util.find_spec("ethosu"):
        raise UsageError("--compile runs Vela, which is not installed: pip install 'convkit[vela]'")
    try:
        given = given.replace("\\", "\\\\") if os.name == "nt" else given  # there it parts a path, and escapes nothing
        return [*shlex.split(own), *shlex.split(given)]  # of two values for one option, Vela takes the later
    except ValueError as error:
        raise UsageError(f"--vela: {error}") from None


def compile_with_vela(model: Path, output: Path, options: list[str]) -> VelaEstimate:
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copyfile(model, Path(folder, "model.tflite"))
        command = [sys.executable, "-P", "-m", "ethosu.vela", str(copy), *options, "--output-dir", folder]
        run = subprocess.run(command, capture_output=True, text=True, errors="replace")
        compiled, tables = Path(folder, "model_vela.tflite"), list(Path(folder).glob("*_summary_*.csv"))
        if run.returncode or not (tables and compiled.exists()):
            last = (run.stdout + run.stderr).strip().splitlines()[-3:]
            if run.returncode < 0:
                last.append(f"it was ended by signal {-run.returncode}")
            raise ConvkitError("\n  ".join(["Vela gave no compiled .tflite:", *last]))
        shutil.copyfile(compiled, output)
        row = next(csv.DictReader(tables[0].read_text().splitlines()))
    cycles, sram = round(float(row["cycles_total"])), round(float(row["sram_memory_used"]) * 1024)
    return VelaEstimate(row["accelerator_configuration"], cycles, sram, count_cpu_ops(output))


def count_cpu_ops(compiled: Path) -> int:
    """The main graph's ops outside the command streams. Vela's own count may be that of a subgraph."""
    with compiled.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        file = TableReader(content)
        model = file.root("Model")
        codes = file.tables("OperatorCode", model["operator_codes"])
        ops = file.tables("Operator", file.tables("SubGraph", model["subgraphs"])[0]["operators"])
        return sum(file.string(codes[op["opcode_index"]]["custom_code"]) != "ethos-u" for op in ops)
