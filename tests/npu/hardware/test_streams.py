"""Commands as bit fields, and a pack's own templates."""

import json
import re
import struct

import numpy as np
import pytest
from support.models import model, noise, pack

from convkit import RuleError, UnsupportedError, UsageError, convert, load_rules
from convkit.backends.templates import sandbox

TARGET = """
targets:
  acme:
    extends: accelerator
    writes: [commands, stream]
    memories: {arena: {base: 4096}, constants: {base: 65536}}
    accepts:
      FULLY_CONNECTED:
        as: dense
        tables: {steps: "tensor([7, 8, 9], 'i16')"}
        encoding: %s
    stream: %s
    templates: %s
"""
DENSE = "(float[1, 300] x) => (y) { y = Gemm(x, w) }"


def converted(folder, encoding="{u8 opcode: 1}", stream="{}", template=None, text=DENSE, suffix=".h", name="m.h.j2"):
    rules = pack(folder, TARGET % (encoding, stream, json.dumps({suffix: name} if template is not None else {})))
    (rules / "m.h.j2").write_text(template or "")
    proto = model(text, w=(300, 4)) if isinstance(text, str) else text
    return convert(proto, rules=rules, target="acme").contents


@pytest.mark.parametrize(
    ("stream", "want"),
    [("{}", "ea 4b 11"), ("{word: 32}", "ea 4b 11 00"), ("{byte_order: big, word: 32}", "5d 96 28 00")],
)
def test_fields_fill_the_bytes_in_order(tmp_path, stream, want):
    encoding = "{u3 opcode: 2, i5 shift: -3, u9 depth: 'shape(x)[1] + 31 * (%s)', 'u2[2] pair': [%s]}"
    encoding %= ("False", "1, 1") if "big" in stream else ("True", "0, 2")
    assert converted(tmp_path, encoding, stream)[".npu.stream"] == bytes.fromhex(want)


def test_addresses_lead_to_the_tensors_and_the_tables(tmp_path):
    encoding = "[{u32 x: address(x), u32 filter: address(filter)}, {u32 steps: address(steps), f32 half: 0.5}]"
    files = converted(tmp_path, encoding, "{header: {u16 n: commands, u16 size: bytes}, footer: {u8 end: 255}}")
    count, size, x, filter, steps, half, end = struct.unpack("<HHIIIfB", files[".npu.stream"])
    document, constants = json.loads(files[".npu.json"]), files[".npu.bin"]
    assert (count, size, half, end) == (1, 16, 0.5, 255) and x == 4096 + document["tensors"][0]["offset"]
    assert np.frombuffer(constants, "<i2", 3, steps - 65536).tolist() == [7, 8, 9]
    np.testing.assert_array_equal(
        np.frombuffer(constants, "<f4", 1200, filter - 65536), noise(300, 4, seed=1).T.ravel()
    )
    assert document["partitions"][0]["stream"] == {"offset": 0, "size": 21}


@pytest.mark.parametrize(
    ("encoding", "error", "message"),
    [
        ("{u8 n: 'shape(x)[1]'}", UnsupportedError, "`n` of dense (FULLY_CONNECTED) of Gemm `y` overflows: it is 300"),
        ("{u8 n: -1}", UnsupportedError, "u8 holds 0 to 255"),
        ("{i4 n: 8}", UnsupportedError, "i4 holds -8 to 7"),
        ("{f16 n: 1e9}", UnsupportedError, "which no f16 holds"),
        ("{f16 n: 1e-9}", UnsupportedError, "underflows: it is 1e-09, which f16 rounds to 0"),
        ("{f16 n: -1e-7}", UnsupportedError, "which f16 rounds to -1.192e-07"),
        ("{u8 n: 1.5}", RuleError, "must be a whole number, not 1.5"),
        ("{u8 n: activation}", RuleError, "must be a whole number, not 'NONE'"),
        ("{'u16[3] n': shape(x)}", RuleError, "must be a list of 3, not [1, 300]"),
        ("{u32 n: address(3)}", RuleError, "3 has no place"),
        ("{u65 n: 1}", RuleError, "`u65 n` is not a field"),
        ("{u8 n: adress(x)}", RuleError, "did you mean `address`"),
    ],
)
def test_a_field_that_does_not_fit_is_an_error(tmp_path, encoding, error, message):
    with pytest.raises(error, match=re.escape(message)):
        converted(tmp_path, encoding)


def test_zero_and_exact_subnormals_fit_a_float_field(tmp_path):
    stream = converted(tmp_path, "{f16 zero: 0, f16 least: 2.0 ** -24}")[".npu.stream"]
    assert stream == bytes.fromhex("0000 0100")


def test_a_command_without_an_encoding_is_named(tmp_path):
    rules = pack(tmp_path, "targets: {acme: {extends: accelerator, writes: [commands, stream], accepts: {TANH: {}}}}")
    with pytest.raises(RuleError, match="has no `encoding` for TANH of Tanh `y`"):
        convert(model("(float[3] x) => (y) { y = Tanh(x) }"), rules=rules, target="acme")


def test_names_from_the_model_stay_text(tmp_path):
    proto, hostile = model(DENSE, w=(300, 4)), '*/ "\n#error {{ 7 * 7 }}'
    proto.graph.input[0].name = proto.graph.node[0].input[0] = hostile
    proto.graph.output[0].name = proto.graph.node[0].output[0] = hostile + "!"
    template = """{% set name = inputs[0].name %}
{{ name }} {{ outputs[0].name }} {{ name | c_string }} {{ name | tojson }}
{{ [name] }} {{ "%s" | format(name) }} {{ name ~ "" }} {{ partitions }} {{ tensors | pprint }}"""
    first, rest = converted(tmp_path, template=template, text=proto)[".h"].decode().split("\n", 1)
    assert first.startswith(r'_error_7_7_ _error_7_7__2 "\052/ \042\012\043error ')
    assert json.loads(first[first.index('" "') + 2 :]) == hostile
    assert "*/" not in first + rest and "#error" not in rest and "49" not in first


def test_a_template_reads_the_sequence_and_includes_its_neighbours(tmp_path):
    (tmp_path / "pack" / "parts").mkdir(parents=True)
    (tmp_path / "pack" / "parts" / "op.j2").write_text("{{ command.op }}@{{ tensors[command.inputs[1]].address }} ")
    template = """{% for command in partitions[0].commands %}{% include "parts/op.j2" %}{% endfor %}
{% for byte in stream_bytes %}{{ loop.length }}:{{ byte }}{% endfor %}"""
    assert converted(tmp_path, template=template, suffix="_data.c")["_data.c"] == b"dense@65536 1:1"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("\n{{ target.__class__.__mro__ }}", "m.h.j2:2 fails: access to attribute '__class__'"),
        ("{{ inputs[0].name._text }}", "is unsafe"),
        ("{{ tensors.clear() }}", "is unsafe"),
        ("{% include '../outside.j2' %}", "is not a .j2 file in or below"),
        ("{% include 'link.j2' %}", "is not a .j2 file in or below"),
        ("{% include 'mine.yaml' %}", "is not a .j2 file in or below"),
        ("{% include 'absent.j2' %}", "there is no file"),
        ("{{ tensor }}", "'tensor' is undefined"),
        ("\n\n{% for %}", "m.h.j2:3 fails"),
        ("{{ 1 // 0 }}", "by zero"),
        ("{{ 9 ** 999999999 }}", "more than 4096 bits"),
        ("{{ 'a' * 10 ** 12 }}", "steps"),
        ("{% for a in constant_bytes %}{% for b in constant_bytes %}{% endfor %}{% endfor %}", "steps"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "steps|recursion"),
    ],
)
def test_a_template_stays_in_its_sandbox(tmp_path, monkeypatch, template, message):
    monkeypatch.setattr(sandbox, "MOST_STEPS", 10_000)
    (tmp_path / "pack").mkdir()
    (tmp_path / "outside.j2").write_text("not the pack's")
    (tmp_path / "pack" / "link.j2").symlink_to(tmp_path / "outside.j2")
    with pytest.raises(RuleError, match=message):
        converted(tmp_path, template=template)


@pytest.mark.parametrize("suffix", ["/../up.h", ".h/x.c", "..", "", ".npu.bin", ".h.j2"])
def test_a_template_writes_only_beside_the_output(tmp_path, suffix):
    with pytest.raises(RuleError, match=r"not the end of an output's name|convkit writes itself"):
        load_rules([pack(tmp_path, TARGET % ("{}", "{}", json.dumps({suffix: "m.h.j2"})))])


def test_a_template_cannot_replace_the_model(tmp_path):
    rules = pack(tmp_path, TARGET % ("{}", "{}", "{.onnx: m.j2}"))
    (rules / "m.j2").write_text("")
    (tmp_path / "m.onnx").write_bytes(model(DENSE, w=(300, 4)).SerializeToString())
    with pytest.raises(UsageError, match="is a file that this command reads"):
        convert(tmp_path / "m.onnx", rules=rules, target="acme")
