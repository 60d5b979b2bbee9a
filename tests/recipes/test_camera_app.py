"""The camera app's recipe runs as it is written."""

from pathlib import Path

import pytest
from apps.camera import IMAGENET, NAMES, network, photos, saved_photos, softmax, source_results, with_mediapipe
from PIL import Image
from recipes.pages import blocks, run_commands
from support.models import saved


def test_the_recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(network(batch="batch"), tmp_path), saved_photos(tmp_path / "photos")
    Path("labels.txt").write_text("\n".join(NAMES), "utf-8")
    Image.fromarray(photos()[0]).save("photo.png")
    run_commands("camera-app")
    [script] = blocks("camera-app", "python")
    printed = dict(line.split(": ") for line in with_mediapipe(script, tmp_path).splitlines())
    scores = dict(zip(NAMES, softmax(source_results(network(), photos()[:1], **IMAGENET))[0], strict=True))
    assert len(printed) == 3 and next(iter(printed)) == max(scores, key=scores.get)
    assert {name: float(x) for name, x in printed.items()} == pytest.approx({x: scores[x] for x in printed}, abs=0.03)
