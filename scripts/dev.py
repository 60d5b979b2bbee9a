"""Sets up .venv if it is missing or stale, and runs a task in it. Needs only Python 3.11 or later.

example    convert the example model
test       run the tests; further arguments go to pytest
lint       run ruff and mypy
renew      after a change to rules/, renew the support table and the rules' fingerprint
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
# The tests already have a process on each core. Those that they start would each compile their imports anew.
ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", **os.environ, "PYTHONDONTWRITEBYTECODE": ""}
TASKS = {
    "example": ["examples/make_model.py build/example.onnx", "-m convkit run build/example.onnx"],
    "test": ["-m pytest -n auto --dist worksteal"],
    "lint": ["-m ruff check", "-m ruff format --check", "-m mypy"],
    "renew": ["scripts/renew.py"],
}


def run(*arguments):
    if status := subprocess.call([PYTHON, *arguments], cwd=ROOT, env=ENVIRONMENT):
        sys.exit(status)


def set_up(requirement):
    """Installs once for each state of pyproject.toml."""
    digest = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + f"{ROOT}{requirement}".encode())
    stamp = VENV / f"installed-{digest.hexdigest()[:16]}"
    if stamp.exists() and PYTHON.exists():
        return
    print(f"installing into {VENV}", file=sys.stderr, flush=True)
    venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
    run("-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-compile", "--editable", requirement)
    stamp.touch()


def main(task=None, *extra):
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("convkit needs Python 3.11 or later")
    if task not in TASKS:
        sys.exit(f"usage: python3 scripts/dev.py TASK\n\n{__doc__}")
    set_up("." if task == "example" else ".[dev]")
    *first, last = (command.split() for command in TASKS[task])
    for command in [*first, [*last, *extra]]:
        run(*command)


if __name__ == "__main__":
    main(*sys.argv[1:])
