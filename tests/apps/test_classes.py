"""Labels land on their own classes, and `--softmax` gives probabilities."""

import numpy as np
import onnx
import pytest
from camera import network, photos, softmax
from support.litert import run_litert
from support.models import model, noise

from convkit import ModelError, UsageError, convert
from convkit.samples.labels import read_labels

PETS = ["cat", "dog", "fox"]
ML = '"": 20, "ai.onnx.ml": 3'


def read(suffix, text, folder):
    (path := folder / f"labels.{suffix}").write_text(text.replace("|", "\n"))
    return read_labels(path)


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("csv", ",name,class_id|0,dog,1|1,cat,0|2,fox,2"),
        ("csv", ",label,name|0,1,dog|1,0,cat|2,2,fox"),
        ("csv", ",0|0,cat|1,dog|2,fox"),
        ("csv", "id,name|1.0,dog|0.0,cat|2.0,fox"),
        ("csv", "id,name|101,cat|102,dog|107,fox"),
        ("csv", "ClassId,SignName|1,dog|0,cat|2,fox"),
        ("csv", "name,r,g,b|cat,0,0,0|dog,128,0,0|fox,64,1,1"),
        ("csv", "name,count|cat,30|dog,1|fox,40"),
        ("csv", "1;dog|0;cat|2;fox"),
        ("csv", "name|cat|dog|fox"),
        ("txt", "dog: 1|cat: 0|fox: 2"),
        ("txt", "dog\t1|cat\t0|fox\t2"),
        ("txt", "1) cat|2) dog|3) fox"),
        ("txt", "1 - dog|0 - cat|2 - fox"),
        ("txt", "1 cat|2 dog|3 fox"),
    ],
)
def test_ids_give_the_order_and_other_numbers_do_not(suffix, text, tmp_path):
    assert read(suffix, text, tmp_path) == PETS


@pytest.mark.parametrize(
    "text",
    ["1.5 mm|2.5 mm", "1 star|2 stars|3 stars", "2 wheeler|1 wheeler", "level 1|level 0", "1:30|2:45", "0 - 2|1 - 9"],
)
def test_a_number_may_be_part_of_a_name(text, tmp_path):
    assert read("txt", text, tmp_path) == text.split("|")


@pytest.mark.parametrize(
    ("suffix", "text", "message"),
    [
        ("csv", "id,name|1,dog|0,cat|,fox", "`fox` has no whole number in column `id`"),
        ("csv", "name,count|cat,3|dog,1|fox,2", "column `count` may or may not hold"),
        ("csv", ",name|1,cat|0,dog|2,fox", "column 1 may or may not hold"),
        ("csv", "index,id,name|0,1,dog|1,0,cat", "`index` and `id` number the classes differently"),
        ("csv", "id,name|9,dog|7,cat", "start at 7 and are not sorted"),
        ("txt", "dog 1|cat 0|fox 2", "index or part of its name"),
        ("txt", "1 day|2 days|3 weeks", "index or part of its name"),
        ("txt", "1: dog|0: cat|fox", "`fox` has none"),
        ("yaml", "names:|  0: cat|  1: dog|  1: fox", "the key `1` occurs 2 times"),
        ("json", '{"0": "cat", "1": "dog", "1": "fox"}', "the key `1` occurs 2 times"),
        ("txt", "{0: 'cat', 1: 'dog', 1: 'fox'}", "the key `1` occurs 2 times"),
    ],
)
def test_an_ambiguous_file_is_refused(suffix, text, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        read(suffix, text, tmp_path)


def linear(classes, count=3):
    kind = "string" if "strings" in classes else "int64"
    return model(
        f"""(float[1, 1] x) => ({kind}[1] label, float[1, {count}] p) {{
            label, p = ai.onnx.ml.LinearClassifier<classlabels_{classes}, intercepts = {[0.0] * count},
                                                   coefficients = {[1.0, 2.0, -4.0][:count]}>(x) }}""",
        ML,
    )


def best(tail):
    head = "(float[1, 3] x) => (int64[1] label, float[1, 3] p) { p = Neg(x) i = ArgMax<axis = 1, keepdims = 0"
    return model(f"{head}{tail} }}", one=[1], same=[0, 1, 2], other=[2, 0, 1])


@pytest.mark.parametrize(
    ("proto", "is_index"),
    [
        (linear("ints = [0, 1, 2]"), True),
        (linear("ints = [1, 2, 3]"), False),
        (linear('strings = ["a", "b", "c"]'), True),
        (best(", select_last_index = 1>(p) label = Identity(i)"), True),
        (best(">(p) label = Gather(same, i)"), True),
        (best(">(p) label = Gather(other, i)"), False),
        (best(">(p) label = Add(i, one)"), False),
    ],
    ids=range(7),
)
def test_only_an_index_gets_the_labels(proto, is_index):
    conversion = convert(proto, target="micro", c_source=True, int32=True, labels=PETS)
    header = conversion.contents[".h"].decode()
    assert 'kOutput1Classes[] = {"cat", "dog", "fox", nullptr}' in header
    assert ("kOutput0Classes" in header) == ('kOutput0Classes[] = {"cat", "dog", "fox"' in header) == is_index
    assert (b"The index of a class." in conversion.content) == is_index
    assert any("`label` is not a class's index" in note for note in conversion.notes) != is_index


def test_the_models_own_names_in_another_order_are_refused():
    onnx.helper.set_model_props(described := best(">(p) label = Identity(i)"), {"names": "['dog', 'cat', 'fox']"})
    for proto in (linear('strings = ["dog", "cat", "fox"]'), described):
        with pytest.raises(UsageError, match="class 0 is `dog` in the model, and `cat` in the labels"):
            convert(proto, labels=PETS)


@pytest.mark.parametrize("op", ["LogSoftmax", "Tanh"])
def test_a_softmax_follows_what_gives_no_probabilities(op):
    proto, x = model(f"(float[2, 4] x) => (float[2, 4] y) {{ y = {op}(x) }}"), noise(2, 4)
    (got,) = run_litert(convert(proto, softmax=True).content, [x])
    np.testing.assert_allclose(got, softmax(np.tanh(x) if op == "Tanh" else x), atol=1e-6)


def test_a_trees_probabilities_get_no_softmax():
    proto = model(
        """(float[n, 1] x) => (int64[n] label, float[n, 3] p) {
            label, p = ai.onnx.ml.TreeEnsembleClassifier<classlabels_int64s = [0, 1, 2], nodes_treeids = [0, 0, 0],
                nodes_nodeids = [0, 1, 2], nodes_featureids = [0, 0, 0], nodes_values = [0.0, 0.0, 0.0],
                nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"], nodes_truenodeids = [1, 0, 0],
                nodes_falsenodeids = [2, 0, 0], class_treeids = [0, 0, 0], class_nodeids = [1, 1, 2],
                class_ids = [0, 1, 2], class_weights = [0.25, 0.75, 1.0]>(x) }""",
        ML,
    )
    conversion = convert(proto, softmax=True)
    assert run_litert(conversion.content, [np.float32([[-1], [1]])])[1].tolist() == [[0.25, 0.75, 0], [0, 0, 1]]
    assert "already holds probabilities" in conversion.notes[0]
    assert "SOFTMAX" in convert(linear("ints = [0, 1, 2]"), softmax=True).ops


def test_pixels_with_every_size_open():
    body = "c = Conv<pads = [1, 1, 1, 1]>(x, k) p = GlobalAveragePool(c) y = Flatten(p)"
    proto = model(f"(float[n, 3, h, w] x) => (float[n, 4] y) {{ {body} }}", k=(4, 3, 3, 3))
    (got,) = run_litert(convert(proto, pixels=True).content, [photos()[:2]])
    (want,) = run_litert(convert(proto).content, [np.moveaxis(photos()[:2] / np.float32(255), -1, 1).copy()])
    np.testing.assert_allclose(got, want, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dims": {"batch": 1}}, "all sizes are fixed, so leave out --dim"),
        ({"labels": ["a,b"]}, "there is one label, `a,b`"),
        ({"labels": list("abcd")}, "if the model has a background class, add a label"),
        ({"pixels": True, "shapes": {"image": [1, 20, 24, 3]}}, "ONNX model's layout.*image=1,3,20,24"),
    ],
)
def test_a_refusal_says_what_to_do(options, message):
    with pytest.raises(UsageError, match=message):
        convert(network(), **options)


def test_auto_says_why_it_quantizes_nothing():
    proto = model("(float[1, 256] x) => (float[1, 256] y) { y = MatMul(x, w) }", w=(256, 256))
    notes = convert(proto, quantize="auto", min_sqnr=100).notes
    assert any("no layer is quantized" in note and "--min-sqnr" in note for note in notes)
