"""The report: its JSON against the schema, and its page in a browser."""

import html
import json
import re
import shutil
import subprocess
from pathlib import Path

import jsonschema
import numpy as np
import onnx
import pytest
from support.models import model, noise, pack, saved

from convkit.cli import main

SCHEMA = json.loads((Path(__file__).parents[2] / "schemas" / "report.schema.json").read_bytes())
BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
MARKUP = "</script><img src=x onerror=\"document.title='run'\">{{ 7 * 7 }}"
NET = "(float[1, 3, 8, 8] x) => (y) { c = Conv(x, w) s = Tanh(c) y = Conv(s, v) }"
DEVICE = "targets: {small: {extends: accelerator, writes: [tflite, commands], accepts: {'CONV_2D, TRANSPOSE': {}}}}"


def reported(folder, proto, *options):
    reports = ["--report", folder / "r.json", "--report", folder / "r.html"]
    assert main([*map(str, ["run", *options, saved(proto, folder), *reports])]) == 0
    report = json.loads((folder / "r.json").read_bytes())
    jsonschema.validate(report, SCHEMA)
    return report


def net():
    return model(NET, w=(4, 3, 3, 3), v=(2, 4, 1, 1))


def shown(folder, fragment):
    """The page's elements once its script has run. The browser can resolve no host."""
    if BROWSER is None:
        pytest.skip("no Chromium is installed")
    options = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--dump-dom"]
    options += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={folder / 'profile'}"]
    address = f"{(folder / 'r.html').as_uri()}#{fragment}"
    page = subprocess.run([BROWSER, *options, address], capture_output=True, check=True, timeout=300).stdout.decode()
    return re.sub(r"<script.*?</script>", "", page, flags=re.DOTALL)


def test_a_float_model(tmp_path):
    report = reported(tmp_path, net())
    assert (report["ops_before"], report["transposes"]) == ({"Conv": 2, "Tanh": 1}, 2)
    assert [op["reads"] for op in report["ops"]] == [[], [0], [1], [2], [3]]
    assert all(re.fullmatch(r"rules/.*\.yaml:\d+", rule) for op in report["ops"] for rule in op["rules"])
    assert report["arena"]["live_bytes"][:2] == [2 * 768, 768 + 576]
    assert not re.search(r"https?:|\b(src|href)=|url\(", (tmp_path / "r.html").read_text("utf-8"))


def test_a_quantized_model_on_a_device(tmp_path):
    np.savez(tmp_path / "in.npz", x=noise(4, 1, 3, 8, 8))
    options = ["--target", "small", "--quantize", "int8", "--data", tmp_path / "in.npz", pack(tmp_path, DEVICE)]
    report = reported(tmp_path, net(), *options)
    (tanh,) = (op for op in report["ops"] if op["op"] == "TANH")
    assert (tanh["device"], tanh["cpu_reason"]) == ("cpu", "small has no such op")
    assert report["placement"]["npu_partitions"] == 2 and report["arena"]["bytes"] > 0
    page = shown(tmp_path, f"op={report['ops'].index(tanh)}")
    assert '<b class="cpu">TANH</b>' in page and '<b class="npu">CONV_2D</b>' in page
    for words in ["the CPU: small has no such op", "dB after", "Peak:", "The device's arena has"]:
        assert words in page


def test_names_stay_text(tmp_path):
    proto = net()
    proto.graph.node[1].name = proto.graph.node[2].output[0] = proto.graph.output[0].name = MARKUP
    reported(tmp_path, proto)
    page = shown(tmp_path, "op=2")
    assert "<title>run" not in page and not re.search(r"<img", re.sub(r'title="[^"]*"', "", page))
    assert f"<td>Tanh `{html.escape(MARKUP, quote=False)}`</td>" in page


def test_five_thousand_nodes_draw_few_rows_and_all_can_be_found(tmp_path):
    proto = model("(float[4] t0) => (t5000) {}")
    for i in range(5000):
        proto.graph.node.append(onnx.helper.make_node(["Tanh", "Cos"][i % 2], [f"t{i}"], [f"t{i + 1}"]))
    reported(tmp_path, proto, "--no-validate")
    page = shown(tmp_path, "op=4321")
    assert "5000 of 5000 ops" in page and ">Cos `t4322`</span>" in page
    assert page.count('class="row') < 100
    assert "1 of 5000 ops" in shown(tmp_path, "filter=cos+t4998")


@pytest.mark.parametrize(("op", "report"), [("acme.Odd", "r.json"), ("Neg", "absent/r.json")])
def test_a_failure_leaves_neither_file(tmp_path, op, report):
    source = saved(model(f"(float[2] x) => (y) {{ y = {op}(x) }}"), tmp_path)
    assert main(["run", str(source), "--report", str(tmp_path / report)]) == 1
    assert list(tmp_path.iterdir()) == [source]
