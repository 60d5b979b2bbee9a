"""Virtual environments for the tools that convkit does not depend on."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WORK = ROOT / "build" / "benchmarks"


def environment(name, requirements, version=None):
    """The folder of programs of an environment, which is made on first use."""
    folder = WORK / "environments" / name
    programs, stamp = folder / "bin", folder / "requirements.txt"
    if not stamp.exists() or stamp.read_text().splitlines() != requirements:
        print(f"installing into {folder}", file=sys.stderr, flush=True)
        python = shutil.which(f"python{version}") if version else sys.executable
        chosen = {"PYENV_VERSION": version} if version else {}  # pyenv lists every version, and runs only this one
        if not python or subprocess.call([python, "-m", "venv", "--clear", folder], env=os.environ | chosen):
            sys.exit(f"{name} needs python{version or 3} on PATH, with its venv module")
        alone = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        subprocess.run([programs / "python", "-m", "pip", "install", "--quiet", *requirements], check=True, env=alone)
        stamp.write_text("\n".join(requirements))
    return programs
