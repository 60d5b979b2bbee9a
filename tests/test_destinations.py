"""Where files are written, and that no command writes over what it reads."""

import os
import stat
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.models import model, noise, pack

import convkit
from convkit.cli import main


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    proto = model("(float[1, 200] x) => (y) { y = MatMul(x, w) }", w=(200, 200))
    onnx.save(proto, "m.onnx", save_as_external_data=True, location="weights.json")
    Path("samples").mkdir()
    np.savez("samples/a.npz", x=noise(1, 200))
    pack(tmp_path, "macros: {'same_again(x)': x}")


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize(
    "command",
    [
        "run m.onnx -o weights.json",
        "run m.onnx -o ./samples/../m.onnx",
        "run m.onnx -o link",
        "run m.onnx -o twin",
        "run m.onnx --report weights.json",
        "run m.onnx --data samples -o samples/a.npz",
        "run pack m.onnx -o pack/mine.yaml",
        "run m.onnx -o r.json --report r.json",
        "run m.onnx --report r.html --report ./r.html",
        "run m.onnx --target timvx --report m.npu.json",
        "exec m.tflite --data samples/a.npz -o m.tflite",
        "exec m.tflite --data samples -o samples/a.npz",
        "exec m.npu.json --data samples -o m.npu.bin",
    ],
)
def test_a_clash_of_paths_is_wrong_usage_and_changes_nothing(command):
    convkit.convert("m.onnx", target="timvx")
    os.symlink("weights.json", "link")
    os.link("m.onnx", "twin")
    before = contents()
    assert main(command.split()) == 2
    assert contents() == before


def test_a_folder_gets_files_named_after_the_model():
    assert main(["run", "m.onnx", "-o", "samples"]) == 0
    assert main(["run", "m.onnx", "-o", "new/deep/", "--target", "timvx", "--report", "new/deep/r.json"]) == 0
    assert main(["exec", "samples/m.tflite", "--data", "samples", "-o", "results/"]) == 0
    assert sorted(os.listdir("new/deep")) == ["m.npu.bin", "m.npu.json", "m.tflite", "m.timvx.cc", "r.json"]
    assert np.load("results/m.npz")["y"].shape == (1, 200)


def test_a_failed_run_leaves_no_new_folder():
    assert main(["run", "m.onnx", "-o", "new/deep/", "--quantize", "int8"]) == 1
    assert not Path("new").exists()


@pytest.mark.parametrize("exists", [True, False])
def test_a_link_stays_and_its_target_is_written(exists):
    if exists:
        Path("samples/real").touch(0o600)
    os.symlink("samples/real", "out.tflite")
    size = convkit.convert("m.onnx", "out.tflite").size
    assert Path("out.tflite").is_symlink() and Path("samples/real").stat().st_size == size
    assert not exists or stat.S_IMODE(Path("samples/real").stat().st_mode) == 0o600


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("mode", [None, "dynamic"])
def test_no_file_is_renamed_or_deleted_while_it_is_mapped(mode, monkeypatch):
    """Windows would refuse that."""
    touched = []

    def checking(real):
        def call(path, *rest, **options):
            touched.append(os.path.realpath(path) in Path("/proc/self/maps").read_text())
            return real(path, *rest, **options)

        return call

    for name in ("replace", "unlink"):
        monkeypatch.setattr(os, name, checking(getattr(os, name)))
    convkit.convert("m.onnx", quantize=mode)
    os.unlink("weights.json")
    assert len(touched) > 2 and not any(touched)


def test_an_open_file_of_samples_is_not_overwritten(tmp_path):
    path = tmp_path / "open.npz"
    np.savez(path, x=noise(4))
    before = path.read_bytes()
    with np.load(path) as data, pytest.raises(convkit.UsageError):
        convkit.convert(model("(float[4] x) => (y) { y = Neg(x) }"), path, data=data)
    assert path.read_bytes() == before
