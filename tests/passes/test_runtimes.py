"""Files in a real TensorFlow Lite 2.14: they run there and are right, or it declines to load them."""

import json
import platform
import sys

import numpy as np
import pytest
import tflite
from execute.test_integer_kernels import FORMS, ROUNDS, Draw, written
from execute.test_integer_kernels import graph_of as graph_around
from support.environments import installed
from support.litert import run_litert
from support.models import decibels, model, noise, pack, saved
from support.other_runtime import DECLINED
from support.quantized import RULES, answers, classifier, float_ops, graph_of, quantized, samples, weights

from convkit import RuleError, UnsupportedError, UsageError, convert, load_rules
from convkit.builder import Workspace
from convkit.cli import main
from convkit.examples import rewrites
from convkit.examples.building import build_example
from convkit.examples.checking import subjects
from convkit.execute import execute
from convkit.passes.legalize import Runtime
from convkit.runtime_names import release_named
from convkit.validate.compare import END_TO_END, compare

KERNELS = ("xnnpack", "optimized")  # the reference set of 2.14 lacks even ROUND
PARTS = 4
ONE = np.float32(1)


@pytest.fixture(scope="module")
def old():
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        pytest.skip("tflite-runtime has no wheel for this platform")
    return installed("3.11", ["tflite-runtime==2.14.0", "numpy==1.26.4"])


def differences(old, cases):
    """Between 2.14 and the newest LiteRT, for names with a file and its inputs."""
    runs = [(name, file, feeds, kernels) for name, file, feeds in cases for kernels in KERNELS]
    for (name, file, feeds, kernels), got in zip(runs, old.results([run[1:] for run in runs]), strict=True):
        if isinstance(got, str):
            yield f"{name} under {kernels}: {got}"
            continue
        # Only XNNPACK keeps infinities, and 2.14 hands it fewer ops, so either newer result will do.
        newer = ([*map(compare, got, run_litert(file, feeds, one), [END_TO_END] * len(got))] for one in KERNELS)
        if all(any(x.share_outside for x in found) for found in newer):
            yield f"{name} under {kernels}: {got}"


def old_sqnr(old, conversion, proto, data=None):
    data = data or samples(proto, 4, seed=1)
    jobs = [(conversion.content, list(one.values()), kernels) for kernels in KERNELS for one in data]
    results = old.results(jobs)
    assert not [result for result in results if isinstance(result, str)]
    got = np.split(np.concatenate([result[0] for result in results]), len(KERNELS))
    return min(decibels(one, answers(proto, data)[0]) for one in got)


def metadata(conversion):
    file = tflite.Model.GetRootAs(conversion.content)
    entries = map(file.Metadata, range(file.MetadataLength()))
    return {x.Name().decode(): file.Buffers(x.Buffer()).DataAsNumpy().tobytes() for x in entries}


def test_no_detections_run_through_a_convolution(old):
    text = """(float[3, 4, 5, 5] crops, float[3] scores) => (y) {
        kept = Greater(scores, one) x = Compress<axis = 0>(crops, kept) y = Conv(x, k) }"""
    content = convert(model(text, one=ONE, k=(2, 4, 3, 3))).content
    cases = [(str(score), content, [noise(3, 4, 5, 5), np.float32([0, score, 0])]) for score in (0, 2)]
    assert list(differences(old, cases)) == []


@pytest.mark.parametrize("part", range(PARTS))
def test_the_examples_of_the_converters_run(old, part):
    cases = []
    for subject in [subject for subject in subjects(RULES) if subject.converter][part::PARTS]:
        for number, entry in enumerate(subject.converter.body.examples, 1):
            example = build_example(subject.converter, entry)
            conversion = convert(example.model, rules=RULES, shapes=example.empty_shapes, validate=False)
            assert conversion.min_runtime_version <= "2.14.0", (subject.name, number, conversion.runtime.reasons)
            is_random = any("random" in RULES.ops[kind].traits for kind in conversion.ops)
            if not is_random and all(x.dtype != "u16" for x in conversion.inputs):  # its Python cannot pass uint16
                feeds = [example.data[x.name] for x in conversion.inputs]
                cases.append((f"example {number} of {subject.name}", conversion.content, feeds))
    assert len(cases) > 100
    # The one limit that docs/runtimes.md lists: 2.14 cannot transpose an empty batch that it is fed.
    cases = [case for case in cases if not (case[0].endswith("RoiAlign") and not case[2][1].size)]
    assert list(differences(old, cases)) == []


def test_the_examples_of_the_rewrites_run(old, monkeypatch):
    graphs, cases = [], []
    monkeypatch.setattr(rewrites, "execute", lambda *call: graphs.append(call[:2]) or execute(*call))
    monkeypatch.setattr(rewrites, "_check_under_stress", lambda *_: None)  # slow, and other tests see to it
    for body in RULES.for_target("xnnpack").active_rewrites:
        for number, entry in enumerate(body.examples, 1):
            if "target" not in entry:
                rewrites.check_rewrite(RULES, body, entry)
                graph, feeds = graphs[-1]  # as it was rewritten
                if all(x.dtype != "u16" for x in graph.inputs):
                    cases.append((f"example {number} of {body.name}", written(graph), feeds))
    assert len(cases) > 100
    assert list(differences(old, cases)) == []


def test_the_table_knows_which_quantized_forms_run(old):
    runtime, cases = Runtime(Workspace(RULES.for_target("tflite"))), []
    for kind, form in FORMS.items():
        for dtype in form.types + ["f32"] * bool(form.hybrid):
            for op in (Draw(kind, dtype, turn).op() for turn in range(ROUNDS)):
                if not runtime.lack(op):
                    graph, feeds = graph_around(op)
                    cases.append((op, (written(graph), feeds, "xnnpack")))
    assert len(cases) > 800
    for (op, job), got in zip(cases, old.results([job for _, job in cases]), strict=True):
        assert not isinstance(got, str), f"{op}: {got}"
        want = run_litert(*job)[0].astype(np.float64)
        allowed = 0.02 * max(np.abs(want).max(), 6) if op.outputs[0].dtype == "f32" else 2
        assert np.abs(got[0] - want).max() <= allowed, op


BROADCASTS = {
    **{op: f"y = {op}(a, b)" for op in ("Add", "Sub", "Mul", "Div", "Max", "Min")},
    **{op: f"c = {op}(a, b) y = Cast <to = 1> (c)" for op in ("Equal", "Less", "GreaterOrEqual")},
    "Pow": "c = Abs(a) y = Pow(c, b)",
    "Mod": "y = Mod <fmod = 1> (a, b)",
    "And": "p = Less(a, one) q = Less(b, one) c = And(p, q) y = Cast <to = 1> (c)",
    "Where": "p = Less(a, one) y = Where(p, a, b)",
    "squared difference": "c = Sub(a, b) y = Mul(c, c)",
    "integer Mul": "p = Cast <to = 6> (a) q = Cast <to = 6> (b) c = Mul(p, q) y = Cast <to = 1> (c)",
    "Softmax": "c = Add(a, b) y = Softmax <axis = 2> (c)",
    "InstanceNormalization": "c = Add(a, b) y = InstanceNormalization(c, gain, gain)",
}
SHAPES = [
    ("2, 3, 2, 3, 4", "4"),
    ("n, 3, 2, 3, 4", "3, 2, 1, 1"),
    ("2, 1, 2, 1, 4", "3, 1, 3, 1"),
    ("n, 3, 2, 3, 2, 4", "n, 1, 1, 3, 2, 1"),
    ("2, 3, 1, 3, 1, 4", "2, 1, 2, 1, 2, 1"),
]


@pytest.mark.parametrize("name", BROADCASTS)
def test_broadcasts_over_five_and_six_axes_run(old, name):
    cases = []
    for a, b in SHAPES:
        open_sizes = ", ".join("?" for _ in a.split(","))
        text = f"(float[{a}] a, float[{b}] b) => (float[{open_sizes}] y) {{ {BROADCASTS[name]} }}"
        proto = model(text, one=ONE, gain=(3,))
        cases.append((f"[{a}] with [{b}]", convert(proto, rules=RULES).content, list(samples(proto, 1)[0].values())))
    assert list(differences(old, cases)) == []


def test_float16_inputs_survive_a_graph_that_xnnpack_gives_up_on(old):
    proto = model(
        "(float16[2, 3] x, int32[2, 3] n) => (float16[2, 3] y, int32[3, 2] t) { y = Abs(x) t = Transpose(n) }"
    )
    feeds = [noise(2, 3).astype(np.float16), np.arange(6, dtype=np.int32).reshape(2, 3)]
    assert list(differences(old, [("it", convert(proto, rules=RULES).content, feeds)])) == []


def test_axes_are_merged_only_where_the_oldest_runtime_needs_it():
    scaled, compared = (
        model(f"(float[2, 3, 4, 5, 6] x) => ({kind}[2, 3, 4, 5, 6] y) {{ y = {op}(x, k) }}", k=(6,))
        for kind, op in [("float", "Mul"), ("bool", "Less")]
    )
    assert convert(scaled, rules=RULES).ops == {"MUL": 1}
    assert convert(compared, rules=RULES).ops == {"LESS": 1, "RESHAPE": 2}
    assert convert(compared, rules=RULES, oldest_runtime="2.22").ops == {"LESS": 1}


QUANTIZED = {
    "layer norm": ("a = MatMul(x, w) y = LayerNormalization(a, gain)", {"w": weights(16, 16), "gain": (16,)}),
    "softplus": ("y = Softplus(x)", {}),
    "division": ("y = Softsign(x)", {}),
    "logarithm at zero": ("a = Abs(x) b = Add(a, tiny) y = Log(b)", {"tiny": ONE / 4}),
    "gelu": ("y = Gelu(x)", {}),
    "sum": ("y = ReduceSum(x, axes)", {"axes": [2]}),
    "prelu": ("y = PRelu(x, slope)", {"slope": (16,)}),
    "tile": ("y = Tile(x, times)", {"times": [1, 2, 1, 1, 1]}),
    "softmax": ("y = Softmax(x)", {}),
    "log softmax": ("y = LogSoftmax(x)", {}),
    "product": ("a = Relu(x) t = Transpose <perm = [0, 1, 2, 4, 3]> (a) y = MatMul(x, t)", {}),
    "gain": ("a = Tanh(x) y = Mul(a, gain)", {"gain": (2, 1, 6, 1)}),
    "mean": ("a = Abs(x) y = ReduceMean(a)", {}),
}


@pytest.mark.parametrize(("mode", "version", "least"), [("int8", None, 22), ("int16x8", "2.14", 38)])
@pytest.mark.parametrize("name", QUANTIZED)
def test_integer_files_run(old, name, mode, version, least):
    body, constants = QUANTIZED[name]
    proto = model(f"(float[2, 2, 3, 6, 16] x) => (float[a, b, c, d, e] y) {{ {body} }}", **constants)
    conversion = quantized(proto, mode, oldest_runtime=version)
    assert conversion.min_runtime_version <= "2.14.0"
    assert old_sqnr(old, conversion, proto) > least


def test_widened_layers_run_and_keep_their_fast_bias(old):
    conversion = quantized(proto := classifier(4), min_sqnr=26)
    assert any(op.kind == "CONV_2D" and op.inputs[0].dtype == "i16" for op in graph_of(conversion).ops)
    assert all(op.inputs[2].dtype == "i32" for op in graph_of(conversion).ops if op.kind == "CONV_2D")
    assert old_sqnr(old, conversion, proto) > 42


@pytest.mark.parametrize(
    ("mode", "body", "steps"),
    [
        ("int8", "y = Log(a)", 0),
        ("int8", "y = Sqrt(a)", 0),
        ("int16x8", "y = Log(a)", 3),
        ("int16x8", "y = Sqrt(a)", 3),
        ("int16x8", "y = Gelu(x)", 3),
    ],
)
def test_a_lookup_gives_what_the_newer_kernel_does(old, mode, body, steps):
    proto = model(f"(float[n, 500] x) => (float[n, 500] y) {{ b = Abs(x) a = Add(b, tiny) {body} }}", tiny=ONE / 16)
    older, newer = (quantized(proto, mode, min_sqnr=None, oldest_runtime=version) for version in ("2.14", "2.22"))
    assert "GATHER" in older.ops and "GATHER" not in newer.ops and not float_ops(older)
    x, step = 2 * noise(9, 500), graph_of(newer).ops[-1].inputs[0].quantization.scale.item()
    (got,), want = old.results([(older.content, [x], "optimized")])[0], run_litert(newer.content, [x], "optimized")[0]
    assert (np.rint(np.abs(got - want) / step) <= steps + 0.002 * np.abs(want) / step * bool(steps)).all()


def test_a_float_island_is_named_with_the_release_that_avoids_it():
    proto = model("(float[4, 8] x) => (float[8, 16] y) { y = Tile(x, times) }", times=[2, 2])
    (note,) = (note for note in quantized(proto, "int16x8", oldest_runtime="2.14").notes if "runtime" in note)
    assert "TILE on int16" in note and "--oldest-runtime 2.22" in note
    newer = quantized(proto, "int16x8", oldest_runtime="2.22")
    assert (float_ops(newer), newer.min_runtime_version) == ([], "2.22.0")
    assert not any("runtime" in note for note in newer.notes)


def test_a_product_stays_on_integers_with_its_second_operand_centred():
    proto = model("(float[2, 8, 8] x, float[2, 8, 8] z) => (float[2, 8, 8] y) { a = Relu(z) y = MatMul(x, a) }")
    for version, zero_point in [(None, 0), ("2.22", -128)]:
        (op,) = (op for op in graph_of(quantized(proto, oldest_runtime=version)).ops if op.kind == "BATCH_MATMUL")
        assert op.inputs[1].quantization.zero_point.tolist() == [zero_point]


LAYERS = {
    "dense": model("(float[2, 64] x) => (float[2, 32] y) { y = MatMul(x, w) }", w=(64, 32)),
    "deep": model("(float[2, 4096] x) => (float[2, 8] y) { y = MatMul(x, w) }", w=(4096, 8)),
    "conv": model("(float[1, 8, 6, 6] x) => (float[1, 8, 4, 4] y) { y = Conv(x, w) }", w=(8, 8, 3, 3)),
    "up": model(
        "(float[1, 8, 4, 4] x) => (float[1, 8, 9, 12] y) { y = ConvTranspose <strides = [2, 3]> (x, w) }",
        w=(8, 8, 3, 3),
    ),
    "table": model("(int64[3] x) => (float[3, 64] y) { y = Gather(w, x) }", w=(9, 64)),
}


@pytest.mark.parametrize(
    ("layer", "mode", "needed"),
    [
        ("dense", "dynamic", "2.17.0"),
        ("dense", "int4", "2.22.0"),
        ("deep", "int16x8", "2.19.0"),
        ("conv", "int4", "2.19.0"),
        ("up", "dynamic", "2.19.0"),
        ("table", "dynamic", "2.18.0"),
        ("table", "int4", "2.20.0"),
    ],
)
def test_a_mode_names_the_runtime_that_it_needs_or_keeps_to_the_one_asked_for(old, layer, mode, needed):
    proto = LAYERS[layer]
    data = [{"x": np.array([8, 0, 3])}] if layer == "table" else samples(proto)
    best, plain = (quantized(proto, mode, data=data, oldest_runtime=version) for version in (None, "2.14"))
    assert best.min_runtime_version == needed
    assert metadata(best) == {"min_runtime_version": needed.encode().ljust(16, b"\0")}
    assert old.results([(best.content, list(data[0].values()), "xnnpack")])[0].startswith(DECLINED)
    assert old_sqnr(old, plain, proto, data[:4]) > 30
    assert plain.size < 0.75 * convert(proto, rules=RULES).size


def test_the_newest_runtime_takes_every_marker_and_the_old_one_none(old, tmp_path):
    proto, x = model("(float[3] x) => (float[3] y) { y = Neg(x) }"), noise(3)
    for release in (release for release in RULES.releases if release.marker):
        text = f'releases: {{"{release.name}": {{gains: {{at all: {{ops: [NEG]}}}}}}}}'
        conversion = convert(proto, rules=pack(tmp_path, text))
        assert conversion.runtime.reasons == ["NEG at all"]
        assert np.array_equal(run_litert(conversion.content, [x])[0], -x)
        assert old.results([(conversion.content, [x], "xnnpack")])[0].startswith(DECLINED)


def test_an_op_without_an_older_form_is_refused_by_name(tmp_path):
    rules = pack(tmp_path, 'releases: {"2.17": {gains: {at all: {ops: [NEG]}}}}')
    with pytest.raises(UnsupportedError, match=r"TensorFlow Lite 2\.16 is too old.*\n.*Neg.*: NEG at all needs 2\.17"):
        convert(model("(float[3] x) => (float[3] y) { y = Neg(x) }"), rules=rules, oldest_runtime="2.16")


def test_the_summary_and_the_report_name_the_runtime(tmp_path, capsys):
    report = tmp_path / "report.json"
    assert main(["run", str(saved(LAYERS["dense"], tmp_path)), "--quantize", "dynamic", "--report", str(report)]) == 0
    line = "runtime TensorFlow Lite 2.17 or LiteRT 1.0.1, or later, for FULLY_CONNECTED version 12"
    assert line in capsys.readouterr().out
    assert json.loads(report.read_text())["min_runtime_version"] == "2.17.0"


def test_a_device_with_its_own_runtime_names_none():
    conversion = convert(LAYERS["dense"], rules=RULES, target="micro")
    assert conversion.min_runtime_version is None and "min_runtime_version" not in metadata(conversion)
    with pytest.raises(UsageError, match="`micro` does not"):
        convert(LAYERS["dense"], rules=RULES, target="micro", oldest_runtime="2.14")


@pytest.mark.parametrize(
    ("release", "spellings"),
    [
        ("2.14", ["2.14", "2.14.0", "v2.14", "2.14.1", "TFLite 2.14", "tflite-runtime==2.14.0", "tf2.14"]),
        ("2.18", ["1.0.1", "litert-1.1", "LiteRT 1.0.1"]),
        ("2.20", ["1.4.0", "litert-1.4", "ai-edge-litert==1.4.0"]),
        ("2.22", ["2.1.6", "litert-2.2"]),
        (RULES.releases[-1].name, ["2.99", "litert-9.0"]),
    ],
)
def test_versions_are_read_as_users_type_them(release, spellings):
    assert {release_named(text, RULES.releases).name for text in spellings} == {release}


@pytest.mark.parametrize(
    ("version", "complaint"),
    [
        ("2.5", "from 2.13 on, and 2.5 is older; if you mean the LiteRT package, say litert-2.5"),
        ("tflite-2.0.2", "2.0.2 is older$"),
        ("litert-0.9", "no LiteRT as old"),
        ("latest", "a version like 2.14"),
        ("2", "a version like 2.14"),
        (2.2, "takes text"),
    ],
)
def test_other_versions_are_wrong_usage(version, complaint):
    with pytest.raises(UsageError, match=complaint):
        convert(LAYERS["dense"], rules=RULES, oldest_runtime=version)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('releases: {"2.15": {versions: {LOGG: 2}}}', "unknown op `LOGG`"),
        ('releases: {"2.15": {gains: {odd: {ops: [NEG], when: rank(y) > 1}}}}', "`y`"),
        ("releases: {next: {}}", "should be a version"),
        ('targets: {mine: {extends: tflite, oldest_runtime: "2.9"}}', "unknown release `2.9`"),
    ],
)
def test_mistakes_in_the_releases_are_reported(tmp_path, text, complaint):
    with pytest.raises(RuleError, match=complaint):
        load_rules([pack(tmp_path, text)])
