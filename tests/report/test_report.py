"""The facts of a report. `reported` checks each against the schema."""

import re

import pytest
from report import examples
from support.models import model, saved

from convkit import convert
from convkit.cli import main
from convkit.report import Journal, report_of


def only(report, kind):
    (op,) = (op for op in report["ops"] if op["op"] == kind)
    return op


def test_a_float_model(reported):
    report, page = reported("plain")
    assert (report["target"], report["device_name"], report["quantization"]) == ("tflite", None, None)
    assert (report["ops_before"]["Conv"], report["transposes"]) == (2, 2)
    assert report["ops_in_file"] == report["ops_after"]
    assert [op["reads"] for op in report["ops"]] == [[], [0], [1], [2], [1, 3], [4]]
    assert all(re.fullmatch(r"rules/.*\.yaml:\d+", rule) for op in report["ops"] for rule in op["rules"])
    assert report["arena"]["live_bytes"][:2] == [2 * 768, 768 + 576]
    assert report["outputs"][0]["max_error"] < 1e-4
    assert not re.search(r"https?://(?!www.w3.org/2000/svg)|\b(src|href)=|url\(", page.read_text("utf-8"))


def test_an_op_names_its_layer_and_the_nodes_fused_into_it(reported):
    head = reported("plain")[0]["ops"][1]
    assert (head["node"], head["layer"], head["fused"]) == ("Relu `act`", "Conv `conv_head`", ["Relu `act`"])
    assert head["options"]["activation"] == "RELU" and head["has_weights"]


def test_a_quantized_model_on_a_device(reported):
    report, _ = reported("on_device")
    tanh = next(op for op in report["ops"] if op["op"] == "TANH")
    assert (tanh["device"], tanh["cpu_reason"], tanh["partition"]) == ("cpu", "small has no such op", None)
    assert report["placement"] == {"npu_ops": len(report["ops"]) - 3, "cpu_ops": 3, "npu_partitions": 2}
    assert report["arena"]["bytes"] > 0 and report["quantization"] == "int8"
    assert [only(report, kind)["precision"] for kind in ("QUANTIZE", "LOGISTIC")] == ["conversion", "int8"]


def test_the_precision_of_each_op(reported):
    report, _ = reported("widened")
    softmax = only(report, "SOFTMAX")
    assert softmax["widened"] and softmax["precision"] != "int8" and report["widened"] == [softmax["layer"]]
    assert only(report, "TANH")["precision"] == "int8" and not only(report, "TANH")["widened"]
    report, _ = reported("small_weights")
    assert [only(report, kind)["precision"] for kind in ("FULLY_CONNECTED", "TANH")] == ["float16 weights", "float32"]
    assert only(reported("on_gpu")[0], "TANH")["precision"] == "float16"


def test_each_signature_has_its_own_ops_and_nodes(reported):
    report, _ = reported("signatures")
    keys = [(x["key"], x["model"], x["inputs"][0]["type"]) for x in report["signatures"]]
    assert keys == [
        ("a_length_2", "a.onnx", "f32[2, 4]"),
        ("a_length_8", "a.onnx", "f32[8, 4]"),
        ("b", "b.onnx", "f32[3]"),
    ]
    assert [op["signature"] for op in report["ops"]] == [0, 0, 1, 1, 2, 2, 2]
    assert [op["reads"] for op in report["ops"]] == [[], [0], [], [2], [], [4], [4, 5]]
    assert [node["signatures"] for node in report["nodes"] if node["node"] == "Tanh `t`"] == [[0], [1]]
    assert sum(report["ops_before"].values()) == 5 and report["ops_after"] == report["ops_in_file"]
    assert all(x["outputs"][0]["max_error"] < 1e-5 for x in report["signatures"])


def test_a_decoder_has_its_prefill_and_decode_graphs(reported):
    report, _ = reported("decoder")
    assert [x["key"] for x in report["signatures"]] == ["decode", "prefill_8"]
    assert report["ops_after"] == report["ops_in_file"]
    assert all(report["ops"][i]["signature"] == op["signature"] for op in report["ops"] for i in op["reads"])


def test_explain_goes_through_each_signature(tmp_path, capsys):
    assert main(["explain", *map(str, examples.signatures(tmp_path)), "--node", "t"]) == 0
    lines = [
        " ".join(line.split()) for line in capsys.readouterr().out.splitlines() if "ends as" in line or "The" in line
    ]
    assert lines[2:4] == ["The signature `a_length_8`", "ends as TANH(f32[8, 4]) -> f32[8, 4]"] and len(lines) == 6


def test_a_journal_can_be_used_again():
    journal = Journal()
    for op in ("Tanh", "Abs"):
        conversion = convert(model(f"(float[2] x) => (y) {{ y = {op}(x) }}"), journal=journal, validate=False)
    assert report_of(conversion, journal)["ops_after"] == {"ABS": 1}


@pytest.mark.parametrize(("op", "report"), [("acme.Odd", "r.json"), ("Neg", "absent/r.json")])
def test_a_failure_leaves_neither_file(tmp_path, op, report):
    source = saved(model(f"(float[2] x) => (y) {{ y = {op}(x) }}"), tmp_path)
    assert main(["run", str(source), "--report", str(tmp_path / report)]) == 1
    assert list(tmp_path.iterdir()) == [source]
