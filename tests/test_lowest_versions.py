"""convkit on the lowest version of each package that pyproject.toml allows."""

import platform
import re
import sys
import tomllib

import numpy as np
import pytest
from PIL import Image
from support.environments import ROOT, installed
from support.models import model, noise, saved

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
REQUIREMENTS = PROJECT["dependencies"] + [
    x for extra in ("litert", "images") for x in PROJECT["optional-dependencies"][extra]
]
HAS_WHEELS = (sys.platform, platform.machine()) in [("linux", "x86_64"), ("linux", "aarch64"), ("darwin", "arm64")]
# Each of these fails on the release of onnx or ONNX Runtime before the lowest, or on one not much older.
NEWEST_OPS = ["Asinh", "Attention", "MeanVarianceNormalization", "Resize", "SpaceToDepth"]
NEWEST_OPS += ["com.microsoft.GroupQueryAttention", "com.microsoft.MatMulNBits", "com.microsoft.SkipLayerNormalization"]
NETWORK = """(float[n, 3, 8, 8] x) => (float[n, 4, 36] y, bool[n, 2, 2, 6, 6] z) {
    c = Conv(x, w)
    g = com.microsoft.Gelu(c)
    rows = Reshape(g, flat)
    y = LayerNormalization(rows, gain)
    five = Reshape(c, split)
    z = Greater(five, far)
}"""


def lowest(requirement):
    bound = re.match(r"([\w-]+)>=([\d.]+)", requirement)
    assert bound, f"`{requirement}` has no lower bound"
    return f"{bound[1]}=={bound[2]}"


@pytest.mark.skipif(not HAS_WHEELS, reason="LiteRT has no wheel for this platform")
def test_every_command_works_on_the_lowest_versions(tmp_path, monkeypatch):
    environment = installed(PROJECT["requires-python"].removeprefix(">="), list(map(lowest, REQUIREMENTS)))
    monkeypatch.chdir(tmp_path)
    constants = {"flat": [0, 4, 36], "split": [0, 2, 2, 6, 6], "far": np.float32(99)}
    saved(model(NETWORK, w=noise(4, 3, 3, 3) / 5, gain=(36,), **constants), tmp_path)
    np.savez("x.npz", x=noise(2, 3, 8, 8))
    (tmp_path / "photos").mkdir()
    for i, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (6, 8, 8, 3), np.uint8)):
        Image.fromarray(pixels).save(f"photos/{i}.png")

    def convkit(command):
        return environment.run("-m", "convkit", *command.split(), XDG_CACHE_HOME=str(tmp_path / "cache"))

    assert "validated on" in convkit("run model.onnx --report report.html")
    assert "y: float32[2, 4, 36]" in convkit("exec model.tflite --data x.npz")
    assert "agrees" in convkit("verify model.onnx model.tflite --runtime litert")
    assert "SQNR" in convkit("run model.onnx -o int8.tflite --dim n=1 --quantize int8 --data photos")
    assert "agrees" in convkit("verify model.onnx int8.tflite --runtime litert --data photos")
    convkit("init pack")
    assert " 0 problems" in convkit("check pack")
    assert " 0 problems" in convkit("check " + " ".join(f"--op {op}" for op in NEWEST_OPS))
    environment.run("-c", "from rich.console import Console; Console().status('').update('a stage')")
