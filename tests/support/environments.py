"""Installs packages apart from the ones under test, once, and runs Python on only those."""

import hashlib
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

from support.other_runtime import packed, unpacked

ROOT = Path(__file__).parents[2]
CACHE = ROOT / "build" / "environments"


class Environment(NamedTuple):
    python: str
    site: Path

    def run(self, *arguments, **variables):
        """With -S, Python sees no package but these."""
        variables |= {"PYTHONPATH": os.pathsep.join(map(str, [self.site, ROOT])), "OPENBLAS_NUM_THREADS": "1"}
        done = subprocess.run(
            [self.python, "-S", *arguments], env=os.environ | variables, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def results(self, jobs):
        """For each file with its inputs and a kernel set: the outputs in this runtime, or what went wrong."""
        with tempfile.TemporaryDirectory() as folder:
            asked, answered = Path(folder, "jobs"), Path(folder, "results")
            asked.write_bytes(
                pickle.dumps([(file, list(map(packed, feeds)), kernels) for file, feeds, kernels in jobs])
            )
            self.run(Path(__file__).with_name("other_runtime.py"), asked, answered)
            return [x if isinstance(x, str) else list(map(unpacked, x)) for x in pickle.loads(answered.read_bytes())]


def python_of(version):
    if version == "{}.{}".format(*sys.version_info):
        return sys.executable
    found = shutil.which(f"python{version}")
    if not found or subprocess.run([found, "-c", ""], capture_output=True).returncode:
        pytest.skip(f"these wheels are for Python {version}, which is not installed")
    return found


def installed(version, requirements):
    python = python_of(version)
    site = CACHE / hashlib.sha256(repr([version, requirements]).encode()).hexdigest()[:16]
    if not site.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-compile"]
            pip += ["--no-warn-conflicts", "--only-binary=:all:", "--python-version", version]
            subprocess.run([*pip, "--target", Path(folder, "site"), *requirements], check=True)
            try:
                Path(folder, "site").rename(site)
            except OSError:
                if not site.exists():  # or else another worker was faster
                    raise
    return Environment(python, site)
