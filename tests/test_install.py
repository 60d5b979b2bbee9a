"""Installed outside the checkout, convkit finds its packaged rules."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_converts(tmp_path, origin):
    def run(*command, **options):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True, **options).stdout

    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "dist", "tests", "__pycache__"))
    if origin == "wheel":
        run(*PIP, "wheel", *OFFLINE, source)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        if not shutil.which("git"):
            pytest.skip("git is not installed")
        for step in ("init -q", "add -A", "-c user.name=test -c user.email=test@localhost commit -qm test"):
            run("git", "-C", source, *step.split())
        requirement = f"git+{source.as_uri()}"
    run(*PIP, "install", *OFFLINE, "--target", "site", requirement)
    run(sys.executable, source / "examples" / "make_model.py", "model.onnx")
    source.rename(tmp_path / "gone")

    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    where = run(sys.executable, "-c", "from convkit.language.paths import BUILTIN; print(BUILTIN)", env=environment)
    assert Path(where.strip()) == (tmp_path / "site" / "convkit" / "rules").resolve()
    assert "validated on" in run(
        shutil.which("convkit", path=tmp_path / "site" / "bin"), "run", "model.onnx", env=environment
    )
    assert (tmp_path / "model.tflite").read_bytes()[4:8] == b"TFL3"
