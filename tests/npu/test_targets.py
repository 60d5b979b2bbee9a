"""The machinery that a target's data drives, on made-up targets."""

import numpy as np
import pytest
from support.models import model, noise, pack
from support.sequences import Written, device

from convkit import ModelError, RuleError, UnsupportedError, UsageError, convert, list_program, load_rules, run_program


def compiled(folder, proto, text, more="", **options):
    conversion = convert(proto, folder / "m.npu.json", rules=device(folder, text, more), target="acme", **options)
    return conversion, list_program(conversion.path)


def test_a_failed_guard_gives_its_words_as_the_reason(tmp_path):
    proto = model("(float[2, 9] x) => (y) { a = Relu(x) b = Tanh(a) y = Sin(b) }")
    text = "accepts: {relu: {}, TANH: {needs: {rows of at most 8: 'shape(x)[1] <= 8'}}}"
    conversion, _ = compiled(tmp_path, proto, text)
    assert conversion.placement.cpu_ops == [
        ("TANH", "Tanh `b`", "on acme the op needs rows of at most 8"),
        ("SIN", "Sin `y`", "acme has no such op"),
    ]
    with pytest.raises(UnsupportedError, match=r"(?s)--no-fallback.*Tanh `b`: on acme the op needs rows of at most 8"):
        compiled(tmp_path, proto, text, fallback=False)


def test_a_target_changes_what_it_inherits(tmp_path):
    rules = pack(
        tmp_path,
        """
        targets:
          one: {extends: accelerator, abstract: true, accepts: {"RELU, TANH, SIN": {needs: {luck: false}}}}
          two: {extends: one, accepts: {Relu: {needs: {luck: true}}, SIN: false}}
        """,
    )
    proto = model("(float[2, 9] x) => (y) { a = Relu(x) b = Tanh(a) y = Sin(b) }")
    placement = convert(proto, rules=rules, target="two").placement
    assert [reason for *_, reason in placement.cpu_ops] == ["on two the op needs luck", "two has no such op"]
    with pytest.raises(UsageError, match="only for others to extend"):
        convert(proto, rules=rules, target="one")


def test_mistakes_in_a_target_are_found_at_load(tmp_path):
    text = """
        accepts: {CONV2D: {}, RELU: {needs: {small: rank(z) < 3}, traits: {max_bach: 1}}}
        traits: {activation: [rellu]}
        edges: {wide: {when: producer.bits == 32}}
    """
    with pytest.raises(RuleError) as error:
        load_rules([device(tmp_path, text)])
    for mistake in ("op `CONV2D`", "name `z`", "trait `max_bach`", "op `rellu`", "trait `bits`"):
        assert f"unknown {mistake}" in str(error.value)


def test_a_refused_rewrite_touches_only_refused_ops_of_its_target(tmp_path):
    more = "rewrites: [{name: mine, targets: [acme], stage: refused, match: ABS(x), emit: 'MAXIMUM(x, -x)'}]"
    proto = model("(float[4] x, float[9] z) => (a, b) { a = Abs(x) b = Abs(z) }")
    text = "accepts: {'MAXIMUM, NEG': {}, ABS: {needs: {few: count(x) < 5}}}"
    assert compiled(tmp_path, proto, text, more)[0].ops == {"ABS": 1, "MAXIMUM": 1, "NEG": 1}
    assert convert(proto, rules=tmp_path / "pack").ops == {"ABS": 2}
    useless = "accepts: {NEG: {}}"
    assert compiled(tmp_path, proto, useless, more)[0].ops == {"ABS": 2}


def test_axes_are_merged_to_meet_a_rank_limit(tmp_path):
    proto = model("(float[2, 3, 4, 5] x) => (y) { y = Add(x, w) }", w=(5,))
    conversion, listing = compiled(tmp_path, proto, "accepts: {RESHAPE: {}, ADD: {max_rank: 2}}")
    assert not conversion.placement.cpu_ops
    assert "f32[24, 5] @" in listing


def test_a_batch_is_split_unless_there_is_state(tmp_path):
    proto = model("(float[5, 6] x, float[5, 6] h) => (y) { a = MatMul(x, w) y = Add(a, h) }", w=(6, 6))
    text = "accepts: {'SLICE, CONCATENATION, ADD': {}, FULLY_CONNECTED: {traits: {max_batch: 2}}}"
    conversion, _ = compiled(tmp_path, proto, text)
    assert conversion.ops["FULLY_CONNECTED"] == 3 and not conversion.placement.cpu_ops
    with pytest.raises(UnsupportedError, match=r"MatMul `a`.*batch of at most 2.*with state"):
        compiled(tmp_path, proto, text, state={"h": "y"})


def test_inputs_are_padded_with_zero_weights(tmp_path):
    proto = model("(float[1, 5] x) => (y) { y = MatMul(x, w) }", w=(5, 3))
    conversion, listing = compiled(tmp_path, proto, "accepts: {PAD: {}, FULLY_CONNECTED: {traits: {pad_input_to: 8}}}")
    assert not conversion.placement.cpu_ops and "f32[1, 8]" in listing


WIDTHS = """
    accepts: {'FULLY_CONNECTED, TANH, NARROW, WIDEN': {}}
    traits: {activation: [tanh, Narrow], bits: "32 if op in ['FULLY_CONNECTED', 'WIDEN'] else 16"}
    edges: {narrow: {when: [producer.bits == 32, not consumer.activation], insert: NARROW(x)}, %s}
"""
IDENTITIES = "ops: {NARROW: {traits: [unary], means: x + 0}, WIDEN: {traits: [unary], means: x * 1}}"


def test_edges_are_repaired_and_readers_share_a_repair(tmp_path):
    proto = model(
        "(float[1, 4] x) => (y, z) { t = Tanh(x) a = MatMul(t, w) y = MatMul(a, u) z = MatMul(a, v) }",
        w=(4, 2), u=(2, 4), v=(2, 4),
    )  # fmt: skip
    widen = "widen: {when: [producer.bits == 16, consumer.activation], insert: WIDEN(x)}"
    _, listing = compiled(tmp_path, proto, WIDTHS % widen, IDENTITIES)
    assert (listing.count("= WIDEN("), listing.count("= NARROW(")) == (1, 3)


@pytest.mark.parametrize("rule", ["{when: consumer.activation}", "{when: consumer.op == 'TANH', insert: NARROW(x)}"])
def test_an_edge_that_stays_broken_refuses_the_model(tmp_path, rule):
    with pytest.raises(UnsupportedError, match="Tanh `y`: hopeless"):
        compiled(tmp_path, model("(float[1, 4] x) => (y) { y = Tanh(x) }"), WIDTHS % f"hopeless: {rule}", IDENTITIES)


def test_an_open_batch_becomes_one_and_other_sizes_are_refused(tmp_path):
    conversion, _ = compiled(tmp_path, model("(float[n, 4] x) => (y) { y = Relu(x) }"), "accepts: {RELU: {}}")
    assert conversion.inputs[0].shape == (1, 4) and "`n` became 1" in conversion.notes[0]
    with pytest.raises(UnsupportedError, match=r"with --dim seq=SIZE --dim 'x\[2\]=SIZE'$"):
        compiled(tmp_path, model("(float[seq, batch, ?] x) => (y) { y = Relu(x) }"), "accepts: {RELU: {}}")


def test_samples_of_a_larger_batch_are_told_that_it_became_one(tmp_path):
    proto, text = model("(float[4, batch] x) => (y) { y = Relu(x) }"), "accepts: {RELU: {}}"
    with pytest.raises(ModelError, match=r"(?s)shape \[4, 3\].*`batch` became 1.*--dim"):
        compiled(tmp_path, proto, text, data={"x": noise(4, 3)})
    with pytest.raises(ModelError, match=r"shape \[3, 3\], but the model has \[4, batch\][^\n]*$"):
        compiled(tmp_path, proto, text, data={"x": noise(3, 3)})
    conversion, _ = compiled(tmp_path, proto, text, data={"x": noise(4, 3)}, dims={"batch": 3})
    assert conversion.inputs[0].shape == (4, 3)


def test_a_target_implies_its_quantization(tmp_path):
    proto = model("(float[1, 8] x) => (y) { y = MatMul(x, w) }", w=(8, 4))
    text = "accepts: {FULLY_CONNECTED: {types: [i8]}}\nquantize: {implied: int8, io_type: int8, per_channel: false}"
    conversion, _ = compiled(tmp_path, proto, text, data={"x": noise(16, 1, 8)[0]})
    assert conversion.inputs[0].dtype == "i8" and not conversion.placement.cpu_ops
    assert '"axis"' not in conversion.path.read_text()
    assert run_program(conversion.path, {"x": np.ones((1, 8), np.int8)})[0]["y"].dtype == np.int8


def test_an_unknown_number_format_is_refused(tmp_path):
    text = "accepts: {RELU: {}}\nquantize: {implied: int8, format: posits}"
    with pytest.raises(RuleError, match="unknown number format `posits`"):
        compiled(tmp_path, model("(float[4] x) => (y) { y = Relu(x) }"), text, data={"x": noise(4)})


def test_a_command_sequence_keeps_its_largest_partitions(tmp_path):
    proto = model("(float[1, 8] x) => (y) { a = Relu(x) b = Sin(a) c = MatMul(b, w) d = Sin(c) y = Relu(d) }", w=(8, 8))
    conversion, _ = compiled(tmp_path, proto, "accepts: {'RELU, FULLY_CONNECTED': {}}\nmax_partitions: 1")
    assert (conversion.placement.partitions, conversion.placement.device_ops) == (1, 1)
    assert [op for op, _, reason in conversion.placement.cpu_ops if "only 1 partition" in reason] == ["RELU", "RELU"]


FUSED_LAYER = """
ops:
  LAYER:
    traits: [weighted]
    operands: {x: T, filter: T, bias: T}
    layout: fixed
    shape: "[1, 3, 3, count(bias)]"
    means: MAX_POOL_2D(%s(CONV_2D(x, RESHAPE(filter, [count(bias), 1, 1, -1]), bias)), window=[2, 2], stride=[2, 2])
quantization: {LAYER: {types: [i8], narrow: [filter], bias: {i8: i32}}}
macros: {as_is(x): x}
rewrites:
  - name: layer
    targets: [acme]
    match: MAX_POOL_2D(%s, window=[2, 2], stride=[2, 2])
    emit: LAYER(x, RESHAPE(w, %s), b)
"""


@pytest.mark.parametrize(
    ("activation", "stored", "numbers"),
    [
        ("ABS", [32, 1, 1, 64], ""),
        ("ABS", [32, 64], "quantize: {implied: int8}"),
        ("ABS", [32, 64], "quantize: {implied: int8, rounding: half_up, power_of_two: true}"),
        ("as_is", [4, 8, 64], "quantize: {implied: int8}"),  # packed, so that no axis has the channels
    ],
)
def test_a_fused_command_runs_on_its_stored_weights(tmp_path, activation, stored, numbers):
    node, pattern = ("Abs", "ABS(CONV_2D(x, w, b))") if activation == "ABS" else ("Identity", "CONV_2D(x, w, b)")
    proto = model(
        f"""(float[1, 64, 6, 6] x) => (y) {{ a = Conv(x, w, b) r = {node}(a)
            y = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r) }}""",
        w=(32, 64, 1, 1), b=(32,),
    )  # fmt: skip
    rules = device(tmp_path, f"accepts: {{LAYER: {{}}}}\n{numbers}", FUSED_LAYER % (activation, pattern, stored))
    data = [{"x": noise(1, 64, 6, 6, seed=i)} for i in range(8)]
    sequence = Written(tmp_path, proto, rules=rules, target="acme", data=data, min_sqnr=20)
    (layer,) = (command for command in sequence.commands if command["op"] == "LAYER")
    filter, before = sequence.tensors[layer["inputs"][1]], sequence.run(data[0]["x"])
    assert len(sequence.constants) < 1.4 * filter["size"]
    sequence.overwrite(filter, 0)
    assert (sequence.run(data[0]["x"]) != before).mean() > 0.9
