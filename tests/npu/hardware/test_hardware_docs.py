"""The Kestrel's recipe runs as it is written, and so do the examples of the page on hardware."""

import json
import re
import shlex
import shutil
import subprocess
import textwrap
from pathlib import Path

import numpy as np
import pytest
from support.models import model, noise, pack, saved

from convkit import convert
from convkit.cli import main

HERE, ROOT = Path(__file__).parent, Path(__file__).parents[3]
RECIPE = (ROOT / "docs/recipes/new-npu.md").read_text("utf-8").partition("\n## Part 2")[2]
REFERENCE = (ROOT / "docs/hardware.md").read_text("utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page, re.DOTALL | re.MULTILINE)


def test_the_recipe_quotes_the_example():
    target = (ROOT / "examples/kestrel/target.yaml").read_text("utf-8")
    assert blocks(RECIPE, "yaml")
    for quoted in blocks(RECIPE, "yaml"):
        assert any(textwrap.indent(quoted, " " * depth) in target for depth in (4, 6)), quoted


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler, `cc`, for the firmware")
def test_the_recipes_firmware_gives_the_simulators_bits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples/kestrel", "examples/kestrel")
    proto = model(
        """(float[1, 3, 16, 16] image) => (logits) { a = Conv<pads = [1, 1, 1, 1]>(image, w, b) r = Relu(a)
           p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r) c = Conv(p, v) s = Add(c, p)
           g = GlobalAveragePool(s) f = Flatten(g) logits = Gemm(f, dense, bias) }""",
        w=(8, 3, 3, 3), b=(8,), v=(8, 8, 1, 1), dense=(8, 20), bias=(20,),
    )  # fmt: skip
    saved(proto, tmp_path)
    images = noise(32, 1, 3, 16, 16) + noise(32, 1, 3, 1, 1)
    np.savez("samples.npz", image=images)
    converting, simulating = blocks(RECIPE, "sh")
    for command in converting.splitlines():
        assert main(shlex.split(command)[1:]) == 0

    Path("firmware.c").write_text(*blocks(RECIPE, "c"))
    images[0].tofile("image")
    subprocess.run(["cc", "-I.", "-o", "board", HERE / "board.c", "-lm"], check=True)
    subprocess.run([tmp_path / "board", "model.npu.stream", "model.npu.bin", "image", "logits"], check=True)

    sequence = json.loads(Path("model.npu.json").read_text())
    [output_scale] = sequence["tensors"][sequence["outputs"][0]["tensor"]]["quantization"]["scale"]
    exec(*blocks(RECIPE, "python"), {})
    assert main(shlex.split(simulating)[1:]) == 0
    expected = np.load("expected.npz")["logits"].ravel()
    np.testing.assert_array_equal(np.fromfile("logits", np.float32), expected * output_scale)
    assert len(np.unique(expected)) > 10


def test_the_references_examples_convert_a_model(tmp_path):
    """Each piece is a pack that adds to the first target."""
    whole, *pieces = blocks(REFERENCE, "yaml")
    pieces.append("accepts: {CONV_2D: {encoding: {u32 multipliers: address(multipliers)}}}")
    (tmp_path / "0").mkdir()
    packs = [pack(tmp_path / "0", whole)]
    for i, piece in enumerate(pieces, 1):
        (tmp_path / str(i)).mkdir()
        packs.append(pack(tmp_path / str(i), f"targets:\n  acme:\n{textwrap.indent(piece, '    ')}"))
        if "templates:" in piece:
            for name in re.findall(r"\S+\.j2", piece):
                (packs[-1] / name).write_text(*blocks(REFERENCE, "jinja"))
    proto = model(
        """(float[1, 3, 8, 8] x) => (y) { a = Conv(x, w) t = Tanh(a)
           y = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(t) }""",
        w=noise(4, 3, 3, 3) / 5,
    )
    files = convert(proto, rules=packs, target="acme", data={"x": noise(8, 1, 3, 8, 8)}, fallback=False).contents
    assert b"#define INPUT_X " in files[".h"] and files["_data.c"] == files[".h"]
    assert ", ".join(map(str, files[".npu.stream"])).encode() in files[".h"]
