"""Classical models in LiteRT and TFLite Micro, with ONNX Runtime as the only judge."""

import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from classical_models import MODES, SPLITS, forest, in_onnx_runtime, ml_model, ml_node, near_splits
from onnx import helper, numpy_helper
from recipes.pages import page, run_commands
from support.litert import run_litert
from support.models import noise, pack

from convkit import UnsupportedError, ValidationError, convert
from convkit.frontend.class_labels import with_numeric_labels
from convkit.frontend.reader import Model
from convkit.verify import verify

ROWS, CLASSIFIED = "float[n, 3] x", "int64[n] label, float[n, k] scores"


def regressor(attributes, rows=ROWS, **others):
    node = ml_node("TreeEnsembleRegressor", "x", "y", **{"n_targets": 1} | attributes | others)
    return ml_model([node], rows, "float[n, k] y")


def classifier(attributes, **others):
    return ml_model([ml_node("TreeEnsembleClassifier", "x", "label scores", **attributes, **others)], ROWS, CLASSIFIED)


def assert_agrees(proto, x, **options):
    conversion = convert(proto, **{"validate": False} | options)
    for got, want in zip(run_litert(conversion.content, [x]), in_onnx_runtime(proto, x=x), strict=True):
        np.testing.assert_allclose(got, want, 1e-5, 1e-6)
    return conversion


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.mark.parametrize("modes", [MODES[:2], MODES])
def test_branches_at_their_splits(random, modes):
    trees = forest(random, "target", lambda _: [(0, random.normal())], trees=12, modes=modes)
    assert_agrees(regressor(trees), near_splits(random), validate=True)


def test_float64_inputs_compare_with_all_their_digits(random):
    trees = forest(random, "target", lambda _: [(0, random.normal())], trees=12)
    for name in ("nodes_values", "target_weights"):
        trees[f"{name}_as_tensor"] = numpy_helper.from_array(np.array(trees.pop(name)))
    assert_agrees(regressor(trees, "double[n, 3] x"), near_splits(random, np.float64), validate=True)
    widened = regressor(trees)
    widened.graph.node[0].input[0] = "wide"
    widened.graph.node.insert(0, helper.make_node("Cast", ["x"], ["wide"], to=onnx.TensorProto.DOUBLE))
    assert_agrees(widened, near_splits(random))


SHIFT, FACTOR = np.array([5.843, -3.057, 0.1]), np.array([0.825, 0.434, 1.759])


def scalers(form):
    """Nodes from `x` to `scaled`, as skl2onnx exports them for float64."""
    node = helper.make_node
    standard = [node("Sub", ["x", "shift"], ["a"]), node("Div", ["a", "factor"], ["b"])]
    return {
        "standard": [*standard, node("Identity", ["b"], ["scaled"])],
        "cast": [*standard, node("Cast", ["b"], ["scaled"], to=onnx.TensorProto.FLOAT)],
        "scaler": [ml_node("Scaler", "x", "scaled", offset=SHIFT, scale=[1.0] * 3)],
        "columns": [
            node("Mul", ["factor", "x"], ["a"]),
            node("Add", ["a", "shift"], ["b"]),
            ml_node("ArrayFeatureExtractor", "b picked", "c"),
            ml_node("ArrayFeatureExtractor", "x passed", "d"),
            node("Concat", ["d", "c"], ["scaled"], axis=1),
        ],
        "reflected": [node("Sub", ["shift", "x"], ["scaled"])],
    }[form]


def scaled_trees(random, form):
    """A model whose splits are scaled readings, and rows of those readings and the doubles next to them."""
    weights = {"shift": SHIFT, "factor": FACTOR, "picked": [2, 0], "passed": [1]}
    readings = np.round(random.uniform(-9, 9, (4, 3)), 1)
    scaler = ml_model(scalers(form), "double[n, 3] x", "", **weights)
    scaler.graph.output.add(name="scaled")
    splits = [*in_onnx_runtime(scaler, x=readings)[0].ravel(), np.inf, -np.inf, np.nan]
    trees = forest(random, "target", lambda _: [(0, random.integers(99))], 30, 3, modes=MODES[:4], splits=splits)
    for name in ("nodes_values", "target_weights") if form not in ("cast", "scaler") else ():
        trees[f"{name}_as_tensor"] = numpy_helper.from_array(np.array(trees.pop(name)))
    nodes = [*scalers(form), ml_node("TreeEnsembleRegressor", "scaled", "y", n_targets=1, **trees)]
    steps = [*range(-4, 5), *(2**27 * np.arange(-16, 17))]
    rows = [readings + np.spacing(readings) * step for step in steps] + [[[np.nan, np.inf, -np.inf]]]
    return ml_model(nodes, "double[n, 3] x", "float[n, 1] y", **weights), np.concatenate(rows)


@pytest.mark.parametrize("form", ["standard", "cast", "scaler", "columns"])
def test_float64_scalers_are_folded_into_the_splits(random, form):
    proto, x = scaled_trees(random, form)
    assert_agrees(proto, x, validate=form == "standard")


def test_float64_scalers_on_micro(random):
    proto, x = scaled_trees(random, "standard")
    x = x.astype(np.float32)
    [want] = in_onnx_runtime(proto, x=x.astype(np.float64))
    np.testing.assert_array_equal(in_micro(convert(proto, target="micro", validate=False), x)[0], want)


def test_float64_that_moves_a_row_across_a_split_is_refused(random):
    proto, _ = scaled_trees(random, "reflected")
    with pytest.raises(UnsupportedError, match=r"(?s)at the splits of its trees.*--float32.*with float32 inputs"):
        convert(proto)


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize("targets", [1, 3])
def test_aggregates_of_leaves_with_any_votes(random, aggregate, targets):
    def votes(_):
        return [(int(target), random.normal()) for target in random.integers(targets, size=random.integers(1, 3))]

    options = {"n_targets": targets, "aggregate_function": aggregate, "base_values": [0.5, 1, 2][:targets]}
    assert_agrees(regressor(forest(random, "target", votes, trees=2), **options), near_splits(random))


@pytest.mark.parametrize("voted", [[0], [1], [0, 1]])
@pytest.mark.parametrize(
    ("lowest", "base", "transform"),
    [(0, None, "NONE"), (0, [0.1], "LOGISTIC"), (-0.3, [0.1], "NONE"), (-0.3, [0.1, -0.2], "SOFTMAX")],
)
def test_two_classes(random, voted, lowest, base, transform):
    trees = forest(random, "class", lambda _: [(i, random.uniform(lowest, 0.3)) for i in voted], depth=2)
    proto = classifier(trees, classlabels_int64s=[4, 7], base_values=base, post_transform=transform)
    assert_agrees(proto, near_splits(random))


@pytest.mark.parametrize("form", ["boosted", "forest", "sparse"])
def test_many_classes(random, form):
    def votes(tree):
        classes = {"boosted": [tree % 3], "forest": range(3), "sparse": [int(random.integers(3))]}[form]
        return [(i, random.normal(-1)) for i in classes]

    trees = forest(random, "class", votes, trees=6, depth=2)
    assert_agrees(classifier(trees, classlabels_int64s=[4, 7, -1], post_transform="SOFTMAX_ZERO"), near_splits(random))


@pytest.mark.parametrize("classes", [2, 3])
def test_tied_votes_round_as_in_the_source(random, classes):
    def votes(_):
        weights = random.permutation([0.01, 0] if classes == 2 else [0.003, 0.007, 0])
        return list(enumerate(weights))[: 1 if classes == 2 else 3]

    trees = forest(random, "class", votes, trees=100, depth=2)
    assert_agrees(classifier(trees, classlabels_int64s=range(classes)), near_splits(random), validate=True)


def chain(levels, last):
    """One tree whose branches each have a leaf, and the last of which goes on to node `last`."""
    nodes, branches = range(2 * levels + 1), range(levels)
    return {
        "nodes_treeids": [0] * len(nodes),
        "nodes_nodeids": nodes,
        "nodes_featureids": [0] * len(nodes),
        "nodes_modes": ["BRANCH_LT"] * levels + ["LEAF"] * (levels + 1),
        "nodes_values": [float(i) for i in nodes],
        "nodes_truenodeids": [levels + i for i in branches] + [0] * (levels + 1),
        "nodes_falsenodeids": [*branches[1:], last] + [0] * (levels + 1),
        "target_treeids": [0] * (levels + 1),
        "target_nodeids": nodes[levels:],
        "target_ids": [0] * (levels + 1),
        "target_weights": [float(i) for i in nodes[levels:]],
    }


@pytest.mark.parametrize("levels", [1, 70])
def test_a_deep_tree(levels):
    assert_agrees(regressor(chain(levels, 2 * levels)), np.arange(-3, 78, dtype=np.float32).reshape(-1, 3))


def test_trees_that_are_only_a_leaf(random):
    assert_agrees(regressor(forest(random, "target", lambda _: [(0, 2)], depth=0)), noise(4, 3))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (chain(3, 0), "has a cycle"),
        (chain(3, 99), "a node that it lacks"),
        ({"nodes_featureids": [3] * 7}, "a feature that its input lacks"),
        ({"nodes_modes": ["BRANCH"] * 7}, "unknown mode"),
        ({"nodes_values": [0.0]}, "differ in length"),
        ({"target_ids": [1] * 4}, "no such target"),
    ],
)
def test_damaged_trees_are_refused(change, message):
    with pytest.raises(UnsupportedError, match=message):
        convert(regressor(chain(3, 6) | change))


def pipeline(random, labels=("cat", "ant", "bée")):
    """As scikit-learn exports one, on features near 750."""
    trees = forest(random, "class", lambda _: enumerate(random.random(3)), 40, 5, 3, MODES[:1], random.normal(size=50))
    nodes = [
        ml_node("Imputer", "x", "a", imputed_value_floats=[750.0], replaced_value_float=np.nan),
        ml_node("Scaler", "a", "b", offset=[750.0, 700, 800], scale=[0.3, 0.1, 0.7]),
        ml_node("TreeEnsembleClassifier", "b", "c scores", classlabels_strings=labels, **trees),
        helper.make_node("Identity", ["c"], ["label"]),
        ml_node("ZipMap", "scores", "maps", classlabels_strings=labels),
    ]
    return ml_model(nodes, ROWS, "string[n] label, seq(map(string, float)) maps")


def readings():
    return noise(64, 3) * np.float32([3, 10, 1.5]) + np.float32([750, 700, 800])


def assert_classifies(proto, results, x, tolerance=1e-6):
    labels, maps = in_onnx_runtime(proto, x=x)
    assert [("cat", "ant", "bée")[i] for i in results[0]] == list(labels)
    np.testing.assert_allclose(results[1], [[row[name] for name in ("cat", "ant", "bée")] for row in maps], tolerance)


def test_maps_and_strings_become_numbers(random, tmp_path):
    proto = pipeline(random)
    conversion = convert(proto, tmp_path / "model.tflite")
    assert_classifies(proto, run_litert(tmp_path / "model.tflite", [readings()]), readings())
    assert "`label` is an index, where the source gives a string: 'cat', 'ant', 'bée'" in conversion.notes
    assert with_numeric_labels(Model(proto)).of_columns["maps"] == ["cat", "ant", "bée"]
    assert not verify(proto, tmp_path / "model.tflite").problems


def test_strings_in_constants_and_encoders():
    nodes = [
        helper.make_node("ArgMax", ["x"], ["best"], axis=1, keepdims=0),
        helper.make_node("Gather", ["names", "best"], ["label"]),
        helper.make_node("Equal", ["label", "one"], ["is_one"]),
        ml_node("LabelEncoder", "label", "size", keys_strings=["c", "z", "b"], values_int64s=[5, 6, 7]),
        ml_node("LabelEncoder", "best", "word", keys_int64s=[2], values_strings=["last"], default_string="other"),
    ]
    outputs = "string[n] label, bool[n] is_one, int64[n] size, string[n] word"
    proto, x = ml_model(nodes, ROWS, outputs, names=["b", "a", "c"], one=["a"]), noise(20, 3)
    names = with_numeric_labels(Model(proto)).of_indices
    results = zip(proto.graph.output, run_litert(convert(proto).content, [x]), in_onnx_runtime(proto, x=x), strict=True)
    for output, got, want in results:
        assert list(np.take(names[output.name], got) if output.name in names else got) == list(want)


def test_the_advice_for_a_string_input_works():
    nodes = [
        ml_node("OneHotEncoder", "city", "the.city", cats_strings=["a", "b"]),
        ml_node("LinearRegressor", "the.city", "y", coefficients=[1.0, 2]),
    ]
    proto = ml_model(nodes, "string[n] city", "float[n, 1] y")
    with pytest.raises(UnsupportedError, match="`city` holds strings") as refusal:
        convert(proto)
    *_, flag, names = shlex.split(str(refusal.value).splitlines()[-1])
    assert flag == "--inputs"
    assert run_litert(convert(proto, inputs=[names]).content, [np.float32([[0, 1]])])[0] == 2


def test_the_advice_for_a_string_that_is_passed_through_works():
    nodes = [helper.make_node("Identity", ["id"], ["same"]), helper.make_node("Neg", ["x"], ["y"])]
    proto = ml_model(nodes, f"string[n] id, {ROWS}", "string[n] same, float[n, 3] y")
    with pytest.raises(UnsupportedError, match=r"with --outputs y$"):
        convert(proto)
    assert [port.name for port in convert(proto, outputs=["y"]).inputs] == ["x"]


def test_the_scores_of_several_targets_become_outputs():
    nodes = [
        ml_node("LinearClassifier", "x", f"label{k} scores{k}", coefficients=noise(k * 3), **classes)
        for k in (2, 3)
        for classes in [{"intercepts": [0.0] * k, "classlabels_ints": range(k)}]
    ]
    nodes.append(helper.make_node("SequenceConstruct", ["scores2", "scores3"], ["all"]))
    proto, x = ml_model(nodes, ROWS, "seq(float[n, ?]) all, int64[n] label3"), noise(5, 3)
    conversion, (scores, label) = convert(proto), in_onnx_runtime(proto, x=x)
    assert [port.name for port in conversion.outputs] == ["all_0", "all_1", "label3"]
    for got, want in zip(run_litert(conversion.content, [x]), [*scores, label], strict=True):
        np.testing.assert_allclose(got, want, 1e-5, 1e-6)


@pytest.mark.parametrize(
    "fault", ["X=X + 1e-3", "nodes_modes=[m[:8] + 'T' if m != 'LEAF' else m for m in nodes_modes]"]
)
def test_validation_reaches_the_splits_behind_a_scaler(random, tmp_path, fault):
    rules = pack(tmp_path, f'converters: [{{op: ai.onnx.ml.TreeEnsembleClassifier, emit: "overridden({fault})"}}]')
    proto = pipeline(random)
    for name, values in (("offset", [512, 256, 0]), ("scale", [0.25, 0.5, 2])):  # so that inputs can hit the splits
        next(x for x in proto.graph.node[1].attribute if x.name == name).floats[:] = values
    with pytest.raises(ValidationError, match="TreeEnsembleClassifier"):
        convert(proto, rules=[rules])


def test_verify_finds_missing_values_on_the_wrong_side(random, tmp_path):
    trees = forest(random, "target", lambda _: [(0, random.normal())], modes=MODES[:1], splits=SPLITS[1:-2])
    convert(regressor(trees, nodes_missing_value_tracks_true=None), tmp_path / "other.tflite")
    assert verify(regressor(trees), tmp_path / "other.tflite").problems


@pytest.mark.parametrize("mode", ["float16", "int8"])
def test_quantization_leaves_the_splits_exact(random, mode):
    splits = random.normal(size=50)
    trees = forest(random, "target", lambda _: [(0, random.integers(9))], 300, 2, modes=MODES[:1], splits=splits)
    proto, x = regressor(trees), near_splits(random, shape=(8, 3), splits=splits)
    assert_agrees(proto, x, quantize=mode, data={"x": x}, validate=True)


def test_maps_with_dynamic_quantization(random):
    proto = pipeline(random)
    assert_classifies(proto, run_litert(convert(proto, quantize="dynamic").content, [readings()]), readings())


def test_probabilities_of_a_quantized_svm_where_one_class_wins_all():
    machine = {"coefficients": [1.0, -1, -1, 1, 1, -1], "support_vectors": np.eye(3).ravel(), "rho": [0.0] * 3}
    classes = {"classlabels_ints": range(3), "vectors_per_class": [1] * 3, "prob_a": [-9.0] * 3, "prob_b": [0.0] * 3}
    node = ml_node("SVMClassifier", "x", "label scores", kernel_params=[0.0] * 3, **machine, **classes)
    proto, x = ml_model([node], ROWS, CLASSIFIED), noise(64, 3)
    content = convert(proto, quantize="int8", data={"x": x}, min_sqnr=None).content
    assert np.abs(run_litert(content, [x])[1] - in_onnx_runtime(proto, x=x)[1]).mean() < 0.02


def in_micro(conversion, x):
    """The outputs for all rows, which run one at a time."""
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    content, rows = conversion.content or conversion.path.read_bytes(), []
    micro = runtime.Interpreter.from_bytes(content, arena_size=conversion.placement.arena)
    for row in x:
        micro.set_input(row[None], 0)
        micro.invoke()
        rows.append([micro.get_output(i)[0].copy() for i in range(len(conversion.outputs))])
    return [np.array(column) for column in zip(*rows, strict=True)]


def test_labels_on_micro(random, tmp_path):
    proto = pipeline(random)
    conversion = convert(proto, tmp_path / "model.tflite", target="micro", c_source=True)
    assert 'kOutput0Classes[] = {"cat", "ant", "b\\303\\251e", nullptr}' in (tmp_path / "model.h").read_text()
    assert_classifies(proto, in_micro(conversion, readings()), readings())


@pytest.mark.parametrize("depth", [2, 6])
def test_branches_at_their_splits_on_micro(random, depth):
    proto = regressor(forest(random, "target", lambda _: [(0, random.normal())], trees=12, depth=depth))
    x = near_splits(random)
    np.testing.assert_array_equal(in_micro(convert(proto, target="micro"), x)[0], in_onnx_runtime(proto, x=x)[0])


def test_float64_trees_on_micro(random):
    trees = forest(random, "target", lambda _: [(0, random.integers(9))], trees=12, depth=2)
    for name in ("nodes_values", "target_weights"):
        trees[f"{name}_as_tensor"] = numpy_helper.from_array(np.array(trees.pop(name)))
    proto, x = regressor(trees, "double[n, 3] x"), near_splits(random)
    [want] = in_onnx_runtime(proto, x=x.astype(np.float64))
    np.testing.assert_array_equal(in_micro(convert(proto, target="micro"), x)[0], want)


def test_labels_that_float32_cannot_hold_on_micro(random):
    trees = forest(random, "class", lambda _: enumerate(random.random(3)), depth=2)
    proto, x = classifier(trees, classlabels_int64s=[-(2**31), 2**24 + 1, 2**31 - 1]), near_splits(random)
    np.testing.assert_array_equal(in_micro(convert(proto, target="micro"), x)[0], in_onnx_runtime(proto, x=x)[0])


def test_probabilities_of_an_svm_for_nan_on_micro():
    machine = {"coefficients": [1.0, -1], "support_vectors": np.eye(3)[:2].ravel(), "rho": [0.0], "prob_a": [-2.0]}
    classes = {"classlabels_ints": range(2), "vectors_per_class": [1, 1], "prob_b": [0.0]}
    node = ml_node("SVMClassifier", "x", "label scores", kernel_params=[0.0] * 3, **machine, **classes)
    proto, x = ml_model([node], ROWS, CLASSIFIED), np.float32([[np.nan, 0, 1]])
    conversion = convert(proto, target="micro", validate=False)
    np.testing.assert_array_equal(in_micro(conversion, x)[1], in_onnx_runtime(proto, x=x)[1])


def test_a_median_of_predictions_on_micro():
    """As AdaBoostRegressor is exported. Micro gathers indices only as floats, so they must be known to be small."""
    nodes = [
        helper.make_node("TopK", ["x", "k"], ["sorted", "order"]),
        helper.make_node("GatherElements", ["order", "middle"], ["place"], axis=1),
        helper.make_node("GatherElements", ["x", "place"], ["y"], axis=1),
    ]
    proto, x = ml_model(nodes, "float[1, 3] x", "float[1, 1] y", k=[3], middle=[[1]]), noise(9, 3)
    np.testing.assert_array_equal(in_micro(convert(proto, target="micro"), x)[0], np.median(x, 1, keepdims=True))


def test_the_recipe(random, tmp_path, monkeypatch):
    """Its command runs on a pipeline of the same form, and the header has each name that its C++ uses."""
    recipe = "scikit-learn-microcontroller"
    monkeypatch.chdir(tmp_path)
    proto = pipeline(random)
    proto.graph.input[0].name = proto.graph.node[0].input[0] = "X"
    onnx.save(proto, "wine.onnx")
    np.savez("rows.npz", X=np.where(random.random((8, 3)) < 0.2, np.nan, readings()[:8]))
    run_commands(recipe)
    names = set(re.findall(r"\b(?:k(?!TfLite)[A-Z]\w+|model_\w+|OpResolver|RegisterOps)\b", page(recipe)))
    assert {"kModel", "kOutput0Classes"} < names <= set(re.findall(r"\w+", Path("wine.h").read_text()))
