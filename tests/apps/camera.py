"""Real pictures, small models that take them, and MediaPipe as their judge."""

import functools
import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.models import model, noise

from convkit.frontend.reader import Model
from convkit.validate import Oracle

SIZE = 32
IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
NAMES = ["cat", "dog", "tree frog", "café", "no"]
# MediaPipe reports its use to Google, so it runs without a network.
OFFLINE = ["unshare", "--map-root-user", "--net"]


@functools.cache
def photos(count=16, size=SIZE):
    """Crops of the photograph that comes with matplotlib."""
    if not (package := importlib.util.find_spec("matplotlib")):
        pytest.skip("matplotlib is not installed")
    photo = Image.open(Path(package.origin).parent / "mpl-data" / "sample_data" / "grace_hopper.jpg")
    corners = np.random.default_rng(0).integers(0, 350, (count, 2)).tolist()
    return np.stack([photo.crop((x, y, x + 160, y + 160)).resize((size, size)) for x, y in corners])


def saved_photos(folder, pictures=None):
    folder.mkdir()
    for i, picture in enumerate(photos() if pictures is None else pictures):
        Image.fromarray(picture).save(folder / f"{i}.png")
    return folder


def network(head="classes", kind="float", batch=1, padding="pads = [1, 1, 1, 1]", first="x = Identity(image)", **more):
    """A convolution, and then `classes` for the whole picture, or `maps` with a score for each pixel."""
    shape, body = {
        "classes": (f"{batch}, 5", "p = GlobalAveragePool(r) f = Flatten(p) scores = MatMul(f, dense)"),
        "maps": (f"{batch}, 5, {SIZE}, {SIZE}", "scores = Conv(r, mix)"),
    }[head]
    dtype = {"float": np.float32, "float16": np.float16, "double": np.float64}[kind]
    weights = {"w": noise(8, 3, 3, 3) / 3, "dense": noise(8, 5, seed=1), "mix": noise(5, 8, 1, 1, seed=2), **more}
    return model(
        f"""({kind}[{batch}, 3, {SIZE}, {SIZE}] image) => ({kind}[{shape}] scores) {{
            {first} c = Conv<{padding}>(x, w) r = Relu(c) {body} }}""",
        **{name: np.asarray(x, dtype) for name, x in weights.items()},
    )


def normalised(pictures, mean=(0,), std=(1,), bgr=False):
    """As the source takes them, with the channels first."""
    return np.moveaxis((pictures[..., :: -1 if bgr else 1] / 255 - mean) / std, -1, 1).astype(np.float32)


def source_results(proto, pictures, **flags):
    oracle = Oracle(Model(proto))
    return np.concatenate([oracle.run({"image": x[None].copy()})["scores"] for x in normalised(pictures, **flags)])


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def with_mediapipe(script, folder):
    """Runs a script that uses MediaPipe, and gives what it prints."""
    if not importlib.util.find_spec("mediapipe"):
        pytest.skip("mediapipe is not installed")
    if sys.platform != "linux" or subprocess.run(" ".join([*OFFLINE, "true"]), shell=True).returncode:
        pytest.skip("MediaPipe cannot be kept off the network here")
    run = subprocess.run([*OFFLINE, sys.executable, "-c", script], cwd=folder, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-2000:]
    return run.stdout
