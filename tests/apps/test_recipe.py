"""The camera app's recipe runs as it is written."""

import re
import shlex
from pathlib import Path

import pytest
from camera import IMAGENET, NAMES, network, photos, saved_photos, softmax, source_results, with_mediapipe
from PIL import Image
from support.models import saved

from convkit.cli import main

PAGE = (Path(__file__).parents[2] / "docs/recipes/camera-app.md").read_text("utf-8")


def test_the_recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(network(batch="batch"), tmp_path), saved_photos(tmp_path / "photos")
    Path("labels.txt").write_text("\n".join(NAMES), "utf-8")
    Image.fromarray(photos()[0]).save("photo.png")
    blocks = dict(re.findall(r"^```(\w+)\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE))
    for command in blocks["sh"].replace("\\\n", "").splitlines():
        assert main(shlex.split(command)[1:]) == 0
    printed = dict(line.split(": ") for line in with_mediapipe(blocks["python"], tmp_path).splitlines())
    scores = dict(zip(NAMES, softmax(source_results(network(), photos()[:1], **IMAGENET))[0], strict=True))
    assert len(printed) == 3 and next(iter(printed)) == max(scores, key=scores.get)
    assert {name: float(x) for name, x in printed.items()} == pytest.approx({x: scores[x] for x in printed}, abs=0.03)
