"""TFLite metadata and label files, judged by MediaPipe."""

import importlib.util
import io
import json
import pickle
import re
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from camera import IMAGENET, NAMES, network, photos, softmax, source_results, with_mediapipe
from support.models import decibels, model, saved

from convkit import ModelError, UsageError, convert
from convkit.samples.labels import read_labels

CLIENT = """
import pathlib, pickle
import mediapipe as mp, numpy as np
from mediapipe.tasks.python import BaseOptions, vision

pictures = [mp.Image(mp.ImageFormat.SRGB, x) for x in np.load("photos.npy")]
found = {}
for path in pathlib.Path().glob("*.tflite"):
    task, base = path.stem.split("_")[0], BaseOptions(model_asset_path=str(path))
    if task == "classifier":
        with vision.ImageClassifier.create_from_options(vision.ImageClassifierOptions(base)) as own:
            results = [own.classify(x).classifications[0].categories for x in pictures]
            found[path.stem] = [{x.category_name: x.score for x in result} for result in results]
    elif task == "embedder":
        with vision.ImageEmbedder.create_from_options(vision.ImageEmbedderOptions(base)) as own:
            found[path.stem] = np.stack([own.embed(x).embeddings[0].embedding for x in pictures])
    else:
        options = vision.ImageSegmenterOptions(base, output_category_mask=True)
        with vision.ImageSegmenter.create_from_options(options) as own:
            results = [own.segment(x) for x in pictures]
            scores = np.array([[mask.numpy_view().squeeze() for mask in x.confidence_masks] for x in results])
            found[path.stem] = own.labels, scores, np.stack([x.category_mask.numpy_view().squeeze() for x in results])
pathlib.Path("found.pickle").write_bytes(pickle.dumps(found))
"""
FORMS = {
    "pixels": {**IMAGENET, "pixels": True},
    "bgr": {**IMAGENET, "pixels": True, "bgr": True},
    "float": {"mean": [0.4], "std": [0.3], "io_layout": "nhwc"},  # MediaPipe has no mean for each channel
    "int8": {**IMAGENET, "pixels": True, "quantize": "int8"},
}


@pytest.fixture(scope="module")
def in_mediapipe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mediapipe")
    np.save(folder / "photos.npy", photos())
    for form, options in FORMS.items():
        options = {**options, "data": photos()[:, None] if "quantize" in options else None}
        convert(network(batch="n"), folder / f"classifier_{form}.tflite", softmax=True, labels=NAMES, **options)
        convert(network(), folder / f"embedder_{form}.tflite", **options)
        convert(network("maps"), folder / f"segmenter_{form}.tflite", softmax=True, labels=NAMES, **options)
    with_mediapipe(CLIENT, folder)
    return pickle.loads((folder / "found.pickle").read_bytes())


def test_mediapipes_tasks_agree_with_the_source(in_mediapipe):
    for form, options in FORMS.items():
        flags = {"mean": options["mean"], "std": options["std"], "bgr": "bgr" in options}
        is_exact = "quantize" not in options
        logits, maps = (source_results(network(head), photos(), **flags) for head in ("classes", "maps"))
        scores = [[result[name] for name in NAMES] for result in in_mediapipe[f"classifier_{form}"]]
        labels, masks, classes = in_mediapipe[f"segmenter_{form}"]
        assert labels == NAMES
        for got, want in (
            (scores, softmax(logits)),
            (in_mediapipe[f"embedder_{form}"], logits),
            (masks, softmax(maps, 1)),
        ):
            assert decibels(got, want) > (90 if is_exact else 25), form
        assert np.mean(classes == maps.argmax(1)) > (0.999 if is_exact else 0.95)


def described(content):
    """The metadata as the schema's own generated code reads it, and the associated files."""
    from ai_edge_litert.schema_py_generated import ModelT

    schema, file = metadata_schema(), ModelT.InitFromPackedBuf(content)
    (buffer,) = (file.buffers[x.buffer].data.tobytes() for x in file.metadata if x.name == b"TFLITE_METADATA")
    assert buffer[4:8] == b"M001"
    archive = zipfile.ZipFile(io.BytesIO(content))
    return schema.ModelMetadataT.InitFromPackedBuf(buffer), {x: archive.read(x).decode() for x in archive.namelist()}


def metadata_schema():
    """Loaded by its path, since MediaPipe itself is slow to import."""
    if not (package := importlib.util.find_spec("mediapipe")):
        pytest.skip("mediapipe is not installed")
    path = Path(package.origin).parent / "tasks" / "metadata" / "metadata_schema_py_generated.py"
    spec = importlib.util.spec_from_file_location("metadata_schema", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.mark.parametrize("names", [str(dict(enumerate(NAMES))), json.dumps(NAMES), ", ".join(NAMES)])
def test_what_the_source_says_carries_over(names):
    proto, properties = network(), {"author": "Ada", "license": "MIT", "names": names, "min_runtime_version": "9"}
    onnx.helper.set_model_props(proto, properties)
    proto.doc_string, proto.model_version, proto.graph.output[0].doc_string = "Finds pets.", 3, "Logits."
    conversion = convert(proto, io_layout="nhwc", **IMAGENET)
    about, files = described(conversion.content)
    assert (about.description, about.version, about.author, about.license) == (b"Finds pets.", b"3", b"Ada", b"MIT")
    assert json.loads(files["metadata.json"]) == properties and files["labels.txt"].splitlines() == NAMES
    ((image,), (scores,)) = (
        about.subgraphMetadata[0].inputTensorMetadata,
        about.subgraphMetadata[0].outputTensorMetadata,
    )
    np.testing.assert_allclose(image.processUnits[0].options.std, np.multiply(IMAGENET["std"], 255), rtol=1e-6)
    assert scores.description.startswith(b"Logits.") and scores.associatedFiles[0].type == 2
    assert convert(proto, io_layout="nhwc", **IMAGENET).content == conversion.content


def test_a_model_that_says_nothing_gets_no_metadata():
    assert b"TFLITE_METADATA" not in convert(network()).content


def test_string_labels_name_the_indices_and_the_columns():
    proto = model(
        """(float[n, 2] x) => (string[n] label, float[n, 2] p) {
            label, p = ai.onnx.ml.LinearClassifier<classlabels_strings = ["no", "yes"], intercepts = [0.0, 1.0],
                                                   coefficients = [1.0, 2.0, 3.0, -4.0]>(x) }""",
        '"": 20, "ai.onnx.ml": 3',
    )
    about, files = described(convert(proto).content)
    assert [x.associatedFiles[0].type for x in about.subgraphMetadata[0].outputTensorMetadata] == [3, 2]
    assert files == {"labels.txt": "no\nyes\n"}


def test_labels_must_fit_the_classes(tmp_path):
    with pytest.raises(UsageError, match="there are 6 labels, and `scores` has 5 classes; if the first, `backgr"):
        convert(network("maps"), labels=["background", *NAMES])
    detector = convert(model("(float[1, 9, 20] x) => (float[1, 9, 20] y) { y = Relu(x) }"), labels=NAMES)
    assert described(detector.content)[0].associatedFiles[0].name == b"labels.txt"
    (path := tmp_path / "labels.tflite").write_text("\n".join(NAMES))
    with pytest.raises(UsageError):
        convert(saved(network(), tmp_path), path, labels=path)


def test_micros_header_has_the_labels_as_text_and_not_the_archive():
    contents = convert(network(), target="micro", c_source=True, labels=NAMES).contents
    header = contents[".h"].decode()
    assert 'kOutput0Classes[] = {"cat", "dog", "tree frog"' in header
    stored = bytes.fromhex("".join(re.findall(r"0x(\w\w),", header)))
    assert contents[".tflite"].startswith(stored + b"PK\x03\x04")


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        ("txt", "cat\ndog\ntree frog\ncafé\nno"),
        ("txt", "\ufeffcat \r\ndog\r\ntree frog\r\ncafé\r\nno\r\n\r\n"),
        ("txt", "cat\ndog\ntree frog\ncafé\nno\n".encode("utf-16")),
        ("txt", "0 cat\n1 dog\n\n2 tree frog\n4: no\n3\tcafé\n"),
        ("txt", "1. cat\n2. dog\n3. tree frog\n4. café\n5. no\n"),
        ("txt", str(dict(enumerate(NAMES)))),
        ("json", json.dumps(NAMES)),
        ("json", json.dumps({"size": 3, "id2label": dict(reversed(list(enumerate(NAMES))))})),
        ("json", json.dumps({i: [f"n{i}", name] for i, name in enumerate(NAMES)})),
        ("json", json.dumps({name: NAMES.index(name) for name in sorted(NAMES)})),
        ("json", json.dumps({"categories": [{"id": i, "name": name} for i, name in enumerate(NAMES)]})),
        ("yaml", "nc: 5\nnames: [cat, dog, tree frog, café, no]"),
        ("csv", "index,mid,display_name\n" + "".join(f'{i},/m/{i},"{name}"\n' for i, name in enumerate(NAMES))),
        ("csv", "sep=;\nMy pets;\nClass;Name\n1;dog\n0;cat\n;\n2;tree frog\n3;café\n4;no\n"),
        ("csv", ",".join(NAMES)),
    ],
    ids=range(15),
)
def test_label_files_as_people_save_them(suffix, content, tmp_path):
    (path := tmp_path / f"labels.{suffix}").write_bytes(content.encode() if isinstance(content, str) else content)
    assert read_labels(path) == NAMES


@pytest.mark.parametrize("names", [["20 mph", "30 mph"], ["0", "1", "2"], ["1 euro", "2 euro", "5 euro"], ["[a]", "b"]])
def test_names_may_look_like_something_else(names, tmp_path):
    (path := tmp_path / "labels.txt").write_text("\n".join(names))
    assert read_labels(path) == names


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        ("txt", b"cat\n\ndog", "the line after `cat` is empty"),
        ("txt", b"caf\xe9", "not UTF-8"),
        ("txt", b" \n", "no name"),
        ("json", b'{"0": "a", "999999999": "b"}', "not class indices"),
        ("json", b'["a", ', "neither JSON"),
        ("csv", b"a,b\nc,d", "several columns"),
    ],
)
def test_a_doubtful_label_file_is_refused(suffix, content, message, tmp_path):
    (path := tmp_path / f"labels.{suffix}").write_bytes(content)
    with pytest.raises(ModelError, match=message):
        read_labels(path)
