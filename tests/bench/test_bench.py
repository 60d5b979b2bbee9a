"""`convkit bench`. No test here depends on how long anything takes."""

import numpy as np
import pytest
from support.models import model, noise

from convkit import ExecutionError, ModelError, UsageError, convert
from convkit.bench import bench
from convkit.cli import main

TEXT = "(float[1, n, 64] x, int64[3] picks) => (y) { a = MatMul(x, w) b = Gather <axis = 1> (a, picks) y = Tanh(b) }"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, proto = tmp_path_factory.mktemp("bench"), model(TEXT, w=(64, 64))
    return [convert(proto, folder / f"{mode}.tflite", quantize=mode).path for mode in (None, "dynamic")]


def test_files_are_measured_side_by_side(files):
    results = bench(files, seconds=0.02, shapes={"x": [1, 50, 64]}, threads=2)
    for result, file in zip(results, files, strict=True):
        assert (result.path, result.size) == (file, file.stat().st_size)
        assert result.shapes == {"x": (1, 50, 64), "picks": (3,)}
        assert len(result.times) >= 10 and result.latency > 0 and result.load_seconds > 0
        assert "GATHER" in [op.name for op in result.ops if not op.is_delegated]
    layers = [next(op.name for op in result.ops if op.name.startswith("Fully Connected")) for result in results]
    assert ["QC8W" in name for name in layers] == [False, True]


def test_the_command_prints_a_table_and_the_ops(files, tmp_path, capsys):
    np.savez(tmp_path / "in.npz", x=noise(1, 7, 64), picks=np.int64([0, 6, 2]))
    assert main(["bench", *map(str, files), "--seconds", "0.01", "--data", str(tmp_path / "in.npz")]) == 0
    heading, columns, first, second, *details = capsys.readouterr().out.splitlines()
    assert heading.endswith("on 1 thread") and columns.split()[:2] == ["file", "latency"]
    assert first.startswith(str(files[0])) and "1.00x" in first and second.startswith(str(files[1]))
    assert f"{files[0]}, on x [1, 7, 64], picks [3]" in details
    assert sum(line.startswith("  outside XNNPACK") and "GATHER" in line for line in details) == 2


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({}, UsageError, "--shape x=1,SIZE,64"),
        ({"shapes": {"z": [1]}}, UsageError, "no input `z`"),
        ({"threads": 0}, UsageError, "more than 0"),
        ({"shapes": {"x": [1, 5, 63]}}, UsageError, "cannot be"),
        ({"shapes": {"x": [1, 0, 64]}}, ExecutionError, "does not run in LiteRT"),  # there is nothing to pick
        ({"seconds": float("inf")}, UsageError, "finite"),
    ],
)
def test_what_cannot_run_is_named(files, options, error, cause):
    with pytest.raises(error, match=cause):
        bench(files[:1], **{"seconds": 0.01} | options)


def test_a_file_that_is_no_model_is_named(tmp_path):
    (tmp_path / "text.tflite").write_text("not a model")
    with pytest.raises(ModelError, match=r"text\.tflite"):
        bench([tmp_path / "text.tflite"])
