"""Virtual environments for the tools that convkit does not depend on."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WORK = ROOT / "build" / "benchmarks"


def environment(name, requirements, python=sys.executable):
    """The folder of programs of an environment, which is made on first use."""
    folder = WORK / "environments" / name
    programs, stamp = folder / "bin", folder / "requirements.txt"
    if not stamp.exists() or stamp.read_text().splitlines() != requirements:
        print(f"installing into {folder}", file=sys.stderr, flush=True)
        subprocess.run([python, "-m", "venv", "--clear", folder], check=True)
        alone = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        subprocess.run([programs / "python", "-m", "pip", "install", "--quiet", *requirements], check=True, env=alone)
        stamp.write_text("\n".join(requirements))
    return programs
