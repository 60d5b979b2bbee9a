"""The command line."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.models import model, noise, saved

from convkit.cli import main

ROOT = Path(__file__).parents[2]


@pytest.fixture
def convkit(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that holds the example model, and gives its status and what it printed."""
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / "make_model.py"))["main"](Path("m.onnx"))

    def run(line, *more):
        try:
            status = main([*line.split(), *map(str, more)])
        except SystemExit as stop:
            status = stop.code
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", ["wrote m.tflite", "kB", "11 in", "1 transpose left", "worst error", "validated on 2 samples"]),
        ("-o other.tflite --target tflite", ["wrote other.tflite"]),
        ("--shape image=4,3,32,32", ["probabilities: f32[4, 10]"]),
        ("--dim batch=1 --io-layout nhwc", ["image: f32[1, 32, 32, 3]", "0 transposes left"]),
        ("--inputs flat --outputs logits", ["flat: f32[batch, 16]", "logits: f32[batch, 10]"]),
        ("--data in.npz --io-layout nhwc", ["validated on 3 samples"]),
        ("--no-validate", ["not validated"]),
    ],
)
def test_run(convkit, flags, words):
    np.savez("in.npz", image=noise(3, 1, 3, 32, 32))
    status, printed = convkit(f"run m.onnx {flags}")
    assert status == 0, printed
    assert all(word in printed for word in words), printed


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("", 2, "COMMAND"),
        ("run", 2, "MODEL"),
        ("run m.onnx --shape image", 2, "should look like"),
        ("run m.onnx --dim bach=1", 2, "did you mean `batch`"),
        ("run m.onnx --target tflight", 2, "did you mean `tflite`"),
        ("run m.onnx --outputs logit", 2, "did you mean `logits`"),
        ("run m.onnx -o m.onnx", 2, "a file that this command reads"),
        ("run m.onnx out.tflite", 2, "-o out.tflite"),
        ("run absent.onnx", 1, "absent.onnx cannot be read"),
        ("run absent m.onnx", 1, "absent does not exist"),
        ("run m.onnx -o absent/m.tflite", 1, "does not exist"),
        ("run m.onnx --data absent.npz", 1, "absent.npz"),
        ("exec m.onnx --data absent.npz", 1, "m.onnx"),
    ],
)
def test_failures_leave_nothing(convkit, line, status, words):
    got, printed = convkit(line)
    assert got == status
    assert words in printed
    assert os.listdir() == ["m.onnx"]


def test_exec(convkit, tmp_path):
    saved(model("(float[n] x) => (y) { y = Tanh(x) }"), tmp_path)
    assert convkit("run model.onnx")[0] == 0
    for x in (noise(5), noise(3, 5)):
        np.savez("in.npz", x=x)
        assert convkit("exec model.tflite --data in.npz -o out.npz")[0] == 0
        np.testing.assert_allclose(np.load("out.npz")["y"], np.tanh(x), atol=1e-6)


def test_check(convkit):
    assert convkit("check", ROOT / "examples" / "quick_gelu") == (0, "1 example run, 0 problems\n")


def test_the_same_model_gives_the_same_bytes(convkit):
    for seed in "12":
        environment = os.environ | {"PYTHONHASHSEED": seed, "PYTHONPATH": str(ROOT)}
        subprocess.run([sys.executable, "-m", "convkit", "run", "m.onnx", "-o", seed], env=environment, check=True)
    assert Path("1").read_bytes() == Path("2").read_bytes()


def test_a_long_stage_shows_on_a_terminal(monkeypatch):
    pty = pytest.importorskip("pty")
    from select import select

    from convkit.cli.terminal import progress

    screen, terminal = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    with open(terminal, "w") as stream, open(screen, "rb", buffering=0) as shown, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        text = b""
        with progress() as show:
            show("lowering")
            while b"lowering" not in text and select([shown], [], [], 60)[0]:
                text += shown.read(4096)
    assert b"lowering" in text


def test_the_summary_groups_outputs_that_differ_only_in_a_number(convkit):
    outputs = ", ".join(f"float[4] key_{i}" for i in range(5))
    nodes = " ".join(f"key_{i} = Mul(x, k{i})" for i in range(5))
    factors = {f"k{i}": np.float32(i + 1) for i in range(5)}
    proto = model(f"(float[4] x) => ({outputs}, float[4] y) {{ {nodes} y = Neg(x) }}", **factors)
    Path("many.onnx").write_bytes(proto.SerializeToString())
    np.savez("in.npz", x=np.float32([1, -2, 0.5, 0]))
    status, printed = convkit("run many.onnx --data in.npz")
    assert status == 0, printed
    assert [line for line in printed.splitlines() if line.startswith("  output")] == [
        "  output  5 x key_*: f32[4], worst error 0 in values up to 10",
        "  output  y: f32[4], worst error 0 in values up to 2",
    ]


def test_a_random_output_is_said_to_be_random_and_given_no_error(convkit):
    proto = model("(float[64] x) => (float[64] y, float[64] z) { n = RandomNormalLike(x) y = Add(x, n) z = Neg(x) }")
    Path("noisy.onnx").write_bytes(proto.SerializeToString())
    for line in ("run noisy.onnx", "verify noisy.onnx noisy.tflite"):
        status, printed = convkit(line)
        assert status == 0, printed
        y, z = (line for line in printed.splitlines() if line.startswith("  output"))
        assert "depends on random numbers" in y and "worst error" not in y and "worst error 0 " in z
        assert "the source draws random numbers" in printed
