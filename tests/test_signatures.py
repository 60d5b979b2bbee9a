"""Several models, or one at several sizes, become signatures of one file."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from support.models import decibels, model, noise, saved

import convkit
from convkit.cli import main
from convkit.errors import ConvkitError

WEIGHTS = noise(128, 128) / 10
DENSE = model("(float[n, 128] x) => (float[n, 128] y) { y = MatMul(x, w) }", w=WEIGHTS)
RECTIFIED = model("(float[1, 128] a) => (float[1, 128] b) { y = MatMul(a, w) b = Relu(y) }", w=WEIGHTS)


@pytest.mark.parametrize(("mode", "size", "least"), [(None, 4, 100), ("dynamic", 1, 30), ("int8", 1, 25)])
def test_one_model_at_several_sizes_stores_its_weights_once(mode, size, least):
    data = {f"n_{n}": [{"x": noise(n, 128, seed=i)} for i in range(32)] for n in (2, 5)}
    conversion = convkit.convert(
        DENSE, dims={"n": [2, 5]}, quantize=mode, data=data, io_type="float" if mode == "int8" else None
    )
    assert conversion.size < 1.5 * size * WEIGHTS.size
    for n in 2, 5:
        run, x = Interpreter(model_content=conversion.content).get_signature_runner(f"n_{n}"), noise(n, 128, seed=99)
        assert decibels(run(x=x)["y"], x @ WEIGHTS) > least


def test_several_models_by_the_command_line(tmp_path, capsys):
    dense, rectified = str(saved(DENSE, tmp_path, "dense.onnx")), str(saved(RECTIFIED, tmp_path, "rectified.onnx"))
    file, x = str(tmp_path / "both.tflite"), noise(1, 128)
    assert main(["run", dense, rectified, "-o", file]) == 0
    assert "rectified(a" in capsys.readouterr().out
    assert (tmp_path / "both.tflite").stat().st_size < 1.1 * WEIGHTS.nbytes
    np.savez(tmp_path / "in.npz", a=x)
    assert (
        main(
            [
                "exec",
                file,
                "--signature",
                "rectified",
                "--data",
                str(tmp_path / "in.npz"),
                "-o",
                str(tmp_path / "out.npz"),
            ]
        )
        == 0
    )
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["b"], np.maximum(x @ WEIGHTS, 0), atol=1e-5)
    assert main(["verify", dense, file, "--signature", "dense"]) == 0
    assert main(["verify", rectified, file, "--signature", "dense"]) == 1


@pytest.mark.parametrize(
    ("models", "options", "cause"),
    [
        (DENSE, {"dims": {"n": [2, 2]}}, "two signatures would be called `n_2`"),
        (DENSE, {"dims": {"n": [1, 2]}, "target": "micro"}, "one model at one size"),
        ({"a": DENSE, "b": RECTIFIED}, {"outputs": ["y"]}, "cut one model"),
        ({"a": DENSE, "b": RECTIFIED}, {"dims": {"m": 1}}, "in `a`"),
    ],
)
def test_what_cannot_be_one_file_is_refused(models, options, cause):
    with pytest.raises(ConvkitError, match=cause):
        convkit.convert(models, **options)
