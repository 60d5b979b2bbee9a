"""Partitions, copies, the memory plan, and the two files that hold them."""

import json
import re
from itertools import combinations
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from support.models import model, noise, saved
from support.sequences import Written, device

from convkit import ConvkitError, ModelError, UsageError, ValidationError, convert, list_program, run_program
from convkit.backends.commands import planning
from convkit.cli import main
from convkit.ir import Tensor
from convkit.npu.memory.arena import plan_memory

RESIDUAL = model(
    """(float[1, 4, 6, 8] x) => (y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, w) b = Ceil(a) c = Conv(b, v) t = Tanh(a) d = Add(c, t) y = Add(d, a) }""",
    w=(4, 4, 3, 3),
    v=(4, 4, 1, 1),
)
FEEDS = {"x": noise(1, 4, 6, 8)}


def written(folder, proto=RESIDUAL, **options):
    convert(proto, folder / "m.tflite", target="timvx", **options)
    return folder / "m.npu.json", json.loads((folder / "m.npu.json").read_text())


def source_gives(proto, feeds):
    return onnxruntime.InferenceSession(proto.SerializeToString()).run(None, feeds)


def test_a_cpu_op_inside_a_residual_block_makes_no_cycle(tmp_path):
    path, document = written(tmp_path)
    partitions = document["partitions"]
    assert [[command["op"] for command in part["commands"]] for part in partitions] == [
        ["Conv2d", "Tanh"],
        ["CEIL"],
        ["Conv2d", "Add", "Add"],
    ]
    crossings = [(copy["to"], copy["before"]) for copy in document["copies"]]
    assert crossings == [("device", 0), ("host", 1), ("device", 2), ("host", 3)]  # the skips stay on the device
    roles = [[document["tensors"][c["outputs"][0]]["role"] for c in part["commands"]] for part in partitions]
    assert roles == [["output", "output"], ["input"], ["transient", "transient", "output"]]
    np.testing.assert_allclose(run_program(path, FEEDS)[0]["y"], source_gives(RESIDUAL, FEEDS)[0], 1e-4, 1e-4)


def test_fan_out_and_an_independent_cpu_op_cut_nothing(tmp_path):
    proto = model(
        "(float[2, 4] x) => (y) { a = Relu(x) b = Tanh(a) c = Exp(a) d = Ceil(x) e = Add(b, c) y = Mul(e, d) }"
    )
    assert [part["device"] for part in written(tmp_path, proto)[1]["partitions"]] == ["cpu", "npu"]


def test_control_flow_and_late_sizes_run_on_the_cpu(tmp_path):
    proto = model(
        """(float[6] x) => (y, z) { a = Relu(x) s = ReduceSum(x) c = Greater(s, zero) z = NonZero(a)
           y = If(c) <then_branch = t () => (float[6] p) { p = Neg(a) },
                      else_branch = e () => (float[6] q) { q = Exp(a) }> }""",
        zero=np.float32(0),
    )
    path, _ = written(tmp_path, proto)
    for x in (np.float32([1, -2, 3, 4, 0, 1]), np.float32([1, -9, 3, -4, 0, -1])):
        for got, want in zip(run_program(path, {"x": x})[0].values(), source_gives(proto, {"x": x}), strict=True):
            np.testing.assert_allclose(got, want, 1e-5)


@pytest.mark.parametrize(("width", "views"), [(16, {"Split", "Concat", "Reshape"}), (15, {"Reshape"})])
def test_only_aligned_parts_are_views(tmp_path, width, views):
    proto = model(
        f"""(float[1, {2 * width}] x) => (y) {{ a, b = Split<axis = 1, num_outputs = 2>(x) c = Tanh(a) d = Exp(b)
            e = Concat<axis = 1>(d, c) y = Reshape(e, to) }}""",
        to=[2, width],
    )
    _, document = written(tmp_path, proto)
    assert {command["op"] for command in document["partitions"][0]["commands"] if command.get("view")} == views
    assert all(x["offset"] % 64 == 0 for x in document["tensors"])


def test_a_tensor_in_two_concatenations_is_a_view_in_one(tmp_path):
    proto = model(
        """(float[1, 16] x) => (y, z, twice) { a = Tanh(x) b = Exp(x) c = Sin(x)
           y = Concat<axis = 1>(a, b) z = Concat<axis = 1>(a, c) twice = Concat<axis = 1>(c, c) }"""
    )
    assert list_program(written(tmp_path, proto)[0]).count("# a view") == 1


@pytest.mark.parametrize("seed", range(5))
def test_the_plan_keeps_live_tensors_apart(seed):
    random = np.random.default_rng(seed)
    lives = {Tensor("i8", (int(random.integers(1, 9000)),)): (i, i + int(random.geometric(0.4))) for i in range(60)}
    offsets, size, peak = plan_memory(lives, lambda x: 16)
    for a, b in combinations(lives, 2):
        if lives[a][0] <= lives[b][1] and lives[b][0] <= lives[a][1]:
            assert offsets[a] + a.nbytes <= offsets[b] or offsets[b] + b.nbytes <= offsets[a]
    assert peak == max(sum(x.nbytes for x, (a, b) in lives.items() if a <= i <= b) for i in range(99))
    assert peak <= size <= 1.1 * peak and all(offset % 16 == 0 for offset in offsets.values())


def test_a_bad_plan_gives_a_wrong_answer(tmp_path):
    path, document = written(tmp_path)
    right = run_program(path, FEEDS)[0]["y"]
    skip, other = (document["tensors"][command["outputs"][0]] for command in document["partitions"][0]["commands"])
    other["offset"] = skip["offset"]
    path.write_text(json.dumps(document))
    assert not np.allclose(run_program(path, FEEDS)[0]["y"], right, atol=0.1)


def test_validation_catches_a_bad_plan_and_no_file_appears(tmp_path, monkeypatch):
    def too_short(lives, *rest):
        return plan_memory({x: (first, min(last, first + 1)) for x, (first, last) in lives.items()}, *rest)

    monkeypatch.setattr(planning, "plan_memory", too_short)
    (tmp_path / "m.npu.bin").write_text("older")
    with pytest.raises(ValidationError, match="in its arena, the command sequence gives a wrong `y`"):
        written(tmp_path)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"m.npu.bin": "older"}


def test_a_late_failure_to_rename_puts_the_older_files_back(tmp_path, monkeypatch):
    def replace(file, path, plainly=Path.replace):
        if path.name == "m.timvx.cc":
            raise PermissionError(13, "Permission denied")
        return plainly(file, path)

    (tmp_path / "m.tflite").write_text("older")
    monkeypatch.setattr(Path, "replace", replace)
    with pytest.raises(ConvkitError, match=r"cannot write .*m\.timvx\.cc"):
        written(tmp_path)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"m.tflite": "older"}


@pytest.mark.parametrize(
    ("where", "value", "message"),
    [
        (["version"], 3, "format version 3, and this convkit reads 1 to 2"),
        (["tensors", 0, "memory"], "sram", "tensor 0 is in `sram`, and there is no such memory"),
        (["tensors", 0, "quantization"], {"scale": {"offset": 0, "count": 1 << 30}, "zero_point": [0]}, "end outside"),
        (["partitions", 0, "commands", 0, "means", "tensors", 0], {"tensor": 999}, "there is no tensor 999"),
        (["format"], "other", "not a command sequence"),
        (["tensors", 0, "offset"], 1 << 20, "tensor 0 ends at byte .* outside the arena"),
        (["tensors", 1, "offset"], 1 << 20, "tensor 1 ends at byte .* outside the constants"),
        (["tensors", 0, "offset"], 3, "not a multiple of 64"),
        (["copies", 0, "before"], 99, "a copy comes before partition 99"),
        (["tensors", 0, "offset"], -64, r"damaged: at \$.tensors\[0\].offset"),
        (["tensors", 0, "shape"], [9], "which is not 768 bytes"),
        (["tensors", 0, "memory"], "host", "tensor 0, which is not in the arena"),
        (["partitions", 0, "commands", 0, "inputs"], [999], "there is no tensor 999"),
        (["partitions", 0, "commands", 1, "means", "ops", 0, "op"], "NOPE", "NOPE.*no kernel"),
        (["state"], [{"input": "x", "output": "nope"}], "not a variable"),
        (["copies"], [], "before it is written or copied"),
        (["arena", "size"], 1 << 70, "no room for the arena"),
    ],
)
def test_a_damaged_sequence_gets_a_clear_error(tmp_path, where, value, message):
    path, entry = written(tmp_path, validate=False)
    document = entry
    for key in where[:-1]:
        entry = entry[key]
    entry[where[-1]] = value
    path.write_text(json.dumps(document))
    with pytest.raises(ConvkitError, match=message):
        run_program(path, FEEDS)


def test_damaged_or_missing_files_get_a_clear_error(tmp_path):
    path, _ = written(tmp_path)
    constants = tmp_path / "m.npu.bin"
    constants.write_bytes(constants.read_bytes()[::-1])
    with pytest.raises(ModelError, match=r"m\.npu\.bin is damaged, or does not belong"):
        run_program(path, FEEDS)
    constants.unlink()
    with pytest.raises(ModelError, match=r"m\.npu\.bin cannot be read"):
        run_program(path, FEEDS)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(ModelError, match=r"m\.npu\.json is damaged"):
        list_program(path)


def test_an_output_that_is_listed_twice(tmp_path):
    path, _ = written(tmp_path, model("(float[1, 4] x) => (y, y) { y = Neg(x) }"))
    (result,) = run_program(path, {"x": np.ones((1, 4), np.float32)})
    assert result["y"].tolist() == [[-1] * 4]


COUNTER = model("(float[1, 4] x, float[1, 4] h) => (y, next) { next = Add(h, x) y = Neg(next) }")


def test_state_carries_across_samples_until_it_is_reset(tmp_path):
    np.savez(tmp_path / "in.npz", x=np.ones((5, 1, 4), np.float32))
    assert main(["run", str(saved(COUNTER, tmp_path)), "--target", "timvx", "--state", "h=next"]) == 0
    run = ["exec", str(tmp_path / "model.npu.json"), "--data", str(tmp_path / "in.npz"), "-o", str(tmp_path / "o.npz")]
    for flags, want in (([], [1, 2, 3, 4, 5]), (["--reset-every", "2"], [1, 2, 1, 2, 1])):
        assert main([*run, *flags]) == 0
        assert (-np.load(tmp_path / "o.npz")["y"][:, 0, 0]).tolist() == want


def test_quantized_state_keeps_its_meaning(tmp_path):
    data = [{"x": noise(1, 4, seed=i), "h": 4 * noise(1, 4, seed=50 + i)} for i in range(16)]
    path, document = written(tmp_path, COUNTER, state={"h": "next"}, quantize="int8", io_type="int8", data=data)
    x, h = (document["tensors"][port["tensor"]]["quantization"] for port in document["inputs"])
    results = run_program(path, [{"x": np.full((1, 4), round(1 / x["scale"][0]) + x["zero_point"][0], np.int8)}] * 3)
    sums = [(int(result["next"][0, 0]) - h["zero_point"][0]) * h["scale"][0] for result in results]
    np.testing.assert_allclose(sums, [1, 2, 3], atol=0.25)


def test_state_must_name_matching_ports():
    with pytest.raises(UsageError, match="no output `nxt`; did you mean `next`"):
        convert(COUNTER, target="timvx", state={"h": "nxt"})
    with pytest.raises(UsageError, match="writes none"):
        convert(COUNTER, state={"h": "next"})


def test_the_summary_and_the_listing_give_the_reason(tmp_path, capsys):
    assert main(["run", str(saved(RESIDUAL, tmp_path)), "--target", "timvx"]) == 0
    assert (
        "5 ops in 2 partitions, and 1 op on the CPU\n  CPU     CEIL of Ceil `b`: timvx has" in capsys.readouterr().out
    )
    assert main(["exec", str(tmp_path / "model.npu.json"), "--list"]) == 0
    assert re.search(r"on the CPU\n  t\d+: f32\[8, 6, 4, 1\] @\d+ = CEIL\(t\d+\)  # timvx has", capsys.readouterr().out)


def test_the_guide_to_a_new_npu(tmp_path, monkeypatch, capsys):
    guide = (Path(__file__).parents[2] / "docs/recipes/new-npu.md").read_text("utf-8")
    rules, script = (re.findall(rf"```{kind}\n(.*?)```", guide, re.S)[0] for kind in ("yaml", "sh"))
    assert len(rules.splitlines()) < 60
    monkeypatch.chdir(tmp_path)
    Path("wren").mkdir()
    Path("wren/wren.yaml").write_text(rules)
    proto = model(
        """(float[6, 3, 8, 8] x) => (y) { a = Conv(x, w) s = Sigmoid(a) g = Mul(a, s) b = Conv(g, v) c = Add(b, g)
           m = GlobalAveragePool(c) f = Flatten(m) y = Gemm(f, dense) }""",
        w=(5, 3, 3, 3), v=(5, 5, 1, 1), dense=(5, 7),
    )  # fmt: skip
    saved(proto, tmp_path)
    np.savez("samples.npz", x=noise(8, 6, 3, 8, 8) + noise(8, 6, 3, 1, 1))  # each picture has a colour of its own
    for line in script.splitlines():
        assert main(line.split()[1:]) == 0
    names = re.findall(r" = (\w+)\(", capsys.readouterr().out)
    assert names[:6] == ["conv", "gate", "conv", "add", "copy", "pool_mean"] and names.count("dense") == 2


def test_format_version_1_still_runs():
    """The files are of `next = ceil(swish(conv(x))) + h` in int8, with `h` as state and the swish as `y`."""
    path = Path(__file__).with_name("version1") / "version1.npu.json"
    assert json.loads(path.read_text())["version"] == 1
    _, second = run_program(path, [{"x": noise(1, 2, 4, 4)}] * 2)
    np.testing.assert_allclose(second["y"].ravel()[:4], [3.7441401, -0.1651827, 1.1012177, -0.2202435], atol=1e-6)
    np.testing.assert_allclose(second["next"].ravel()[:4], [8.0824537, 0.0, 4.0412269, 0.0], atol=1e-6)
    assert "= Swish(" in list_program(path)


def test_weights_and_long_lists_of_scales_are_stored_once(tmp_path):
    proto = model("(float[1, 16, 3, 3] x) => (y) { y = Conv(x, w, b) }", w=(512, 16, 2, 2), b=(512,))
    data = [{"x": noise(1, 16, 3, 3, seed=i)} for i in range(8)]
    sequence = Written(tmp_path, proto, target="timvx", quantize="int8", io_type="int8", data=data)
    assert sequence.path.stat().st_size < 4000 and len(sequence.constants) < 512 * (64 + 3 * 4) + 256
    scales = sequence.scales(sequence.tensors[sequence.commands[0]["inputs"][1]])
    assert f"{scales[-1]:.8e}f}}, std::vector<int32_t>(512)" in (tmp_path / "m.timvx.cc").read_text()


def test_a_tensor_may_lie_in_a_further_memory(tmp_path):
    sequence = Written(tmp_path, RESIDUAL, target="timvx")
    want, moved = sequence.run(FEEDS["x"]), sequence.tensors[sequence.commands[0]["outputs"][0]]
    sequence.document["memories"]["sram"] = {"size": moved["size"] + 8, "alignment": 8}
    moved |= {"memory": "sram", "offset": 8, "remark": "a key that this reader does not know"}
    sequence.save()
    assert np.array_equal(sequence.run(FEEDS["x"]), want) and "@sram+8" in list_program(sequence.path)


def test_scales_of_blocks_are_kept(tmp_path):
    proto = model("(float[1, 64] x) => (y) { y = MatMul(x, w) }", w=(64, 24))
    text = "accepts: {}\nquantization: {FULLY_CONNECTED: {block_size: 32}}"
    rules = device(tmp_path, text, "  both: {extends: acme, writes: [tflite, commands]}")
    sequence, x = Written(tmp_path, proto, rules=rules, target="both", quantize="int4", min_sqnr=None), noise(1, 64)
    assert any(tensor.get("quantization", {}).get("block") for tensor in sequence.tensors)
    np.testing.assert_allclose(sequence.run(x), run_program(tmp_path / "m.tflite", {"x": x})[0]["y"], atol=1e-5)
