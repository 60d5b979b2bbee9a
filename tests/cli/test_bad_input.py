"""Bad input gets exit 1 and a cause, and harms nothing. Ordinary input just works. All through the command line."""

import errno
import json
import os
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.models import model, noise, pack

from convkit import ConvkitError, ModelError, convert, load_rules, run_program
from convkit.atomic import all_staged
from convkit.cli import main
from convkit.language import loading
from convkit.validate.oracle import guards

resource = pytest.importorskip("resource")
ROOT = Path(__file__).parents[2]
RELU = "(float[2, 3] x) => (y) { y = Relu(x) }"
DENSE = model("(float[2, 3] x) => (y) { y = MatMul(x, w) }", w=(3, 3))
FUNCTION = '<domain: "acme", opset_import: ["": 20, "acme": 1]> '
TOO_LARGE = "more than the 4,294,967,296 elements"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    onnx.save(DENSE, "m.onnx")
    np.savez("in.npz", x=noise(8, 2, 3))


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.fixture
def refused(capsys):
    """Gives the message of a command that must exit with 1 and change no file."""

    def run(line):
        Path("m.tflite").write_text("old")
        before = contents()
        assert main(line.split()) == 1
        assert contents() == before
        return capsys.readouterr().err

    return run


def in_process(line, prelude="", file_size=resource.RLIM_INFINITY, **environment):
    """Runs a command in a process of its own, with a cap on memory and processor time."""
    caps = {"AS": 2**33, "CPU": 60, "FSIZE": file_size} if sys.platform == "linux" else {"FSIZE": file_size}
    code = [f"resource.setrlimit(resource.RLIMIT_{name}, ({cap}, {cap}))" for name, cap in caps.items()]
    code = "\n".join(["import os, resource, convkit.cli", *code, prelude, "raise SystemExit(convkit.cli.main())"])
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | environment
    return subprocess.run([sys.executable, "-c", code, *line.split()], env=environment, capture_output=True, text=True)


def summed(nodes):
    constants = "int64[2] s = {1000000, 1000000}, float[1] k0 = {1}, float one = {1}, float far = {1e12}"
    return model(f"(float[1] x) => (y) <{constants}> {{ {nodes} z = ReduceSum(k) y = Add(x, z) }}")


def with_weight(location=None, **fields):
    proto = model("(float[4] x) => (y) { y = Add(x, w) }")
    weight = proto.graph.initializer.add(**{"name": "w", "data_type": onnx.TensorProto.FLOAT, "dims": [4]} | fields)
    if location:
        weight.data_location = onnx.TensorProto.EXTERNAL
        weight.external_data.add(key="location", value=location)
    return proto


def nested(depth):
    proto = model("(float[1] x, bool c) => (y) { y = If(c) }")
    node = proto.graph.node[0]
    for _ in range(depth):
        node = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g.node.add(op_type="If")
    return proto


DOUBLING = " ".join(f"k{i + 1} = Concat<axis=0>(k{i}, k{i})" for i in range(40)) + " k = Identity(k40)"
CALLS = "(float[1] x) => (y) { y = acme.F0(x) }"
FORKS = "".join(f"{FUNCTION} F{i}(p) => (q) {{ a = acme.F{i + 1}(p) q = acme.F{i + 1}(a) }}" for i in range(40))
BAD_MODELS = {
    "pickle": (pickle.dumps({"weights": [1]}), "is a pickle"),
    "zip": (b"PK\3\4" + bytes(30), "is a zip archive"),
    "tflite": (b"\x1c\0\0\0TFL3" + bytes(30), "is a TFLite file"),
    "zeros": (bytes(10**6), "not an ONNX model"),
    "not text": (model(RELU).SerializeToString().replace(b"Relu", b"Rel\xff"), "is not UTF-8"),
    "one name twice": (model("(float[4] x) => (y) { y = Neg(x) y = Abs(x) }"), "2 tensors that are named `y`"),
    "deep": (nested(34), "nests its subgraphs"),
    "short weights": (with_weight(raw_data=bytes(4)), "`w` does not fit its shape [4]"),
    "negative size": (with_weight(raw_data=bytes(16), dims=[-1]), "a size is negative"),
    "outside": (with_weight("../outside.bin"), "outside the model's folder"),
    "linked outside": (with_weight("link"), "outside the model's folder"),
    "link to itself": (with_weight("loop"), "loop cannot be read"),
    "pipe": (with_weight("pipe"), "is a pipe"),
    "fill": (summed("k = ConstantOfShape(s)"), TOO_LARGE),
    "expand": (summed("k = Expand(x, s)"), TOO_LARGE),
    "range": (summed("k = Range(one, far, one)"), "too many for an axis"),
    "doubling": (summed(DOUBLING), TOO_LARGE),
    "input": (model("(float[n, 1000000, 1000000] x) => (y) { y = Relu(x) }"), "the input `x` is too large"),
    "recursion": (model(CALLS + FUNCTION + "F0(p) => (q) { a = acme.F0(p) q = acme.F0(a) }"), "`F0` calls itself"),
    "forking calls": (model(CALLS + FORKS), "more than 2,000,000 nodes"),
    "parts": (model("(float[n] x) => (a, b, c) { a, b, c = Split<num_outputs=2>(x) }"), "requires `(num_outputs"),
    "least by -1": (
        model("(int32[2] x) => (y) <int32 a = {-2147483648}, int32 b = {-1}> { q = Div(a, b) y = Add(x, q) }"),
        "Div `q` divides -2147483648 by -1",
    ),
    "absent zero point": (
        model(
            "(uint8[4] x) => (y) <float s = {1}, uint8 z = {0}> "
            '{ y = com.microsoft.QLinearConcat<axis=0>(s, z, x, s, "") }'
        ),
        "requires `all(x is not None",
    ),
}


@pytest.mark.parametrize("case", BAD_MODELS)
def test_bad_models(refused, case):
    proto, cause = BAD_MODELS[case]
    Path("m.onnx").write_bytes(proto if isinstance(proto, bytes) else proto.SerializeToString())
    Path("../outside.bin").write_bytes(bytes(16))
    os.symlink("../outside.bin", "link")
    os.symlink("loop", "loop")
    os.mkfifo("pipe")
    assert cause in refused("run m.onnx")


@pytest.mark.parametrize("op", ["QLinearLeakyRelu", "QLinearSigmoid"])
def test_a_node_that_would_abort_onnx_runtime_converts_and_stays_as_it_was(op):
    proto = model(f"(int8[4] x) => (y) <float s = {{0.031}}, int8 z = {{0}}> {{ y = com.microsoft.{op}(x, s, z, s) }}")
    assert convert(proto).validation.samples
    assert len(proto.graph.node[0].input) == 4


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ("converters: [{op: Relu, emit: 'X + SUM(FILL([10**5, 10**6], 0.0), [0, 1])'}]", TOO_LARGE),
        ("converters: [{op: Relu, let: {a: b + X, b: a}, emit: a}]", "without end"),
        ("rewrites: [{name: grow, match: RELU(x), emit: RELU(RELU(x) + x)}]", "without end"),
        ("rewrites: [{name: deep, match: RELU(x), let: {f(y): f(y)}, emit: f(x)}]", "without end"),
        ("macros: &loop {f(x): *loop}", "aliases expanded"),
        ("macros: {<<: 3}", "`<<` takes a mapping"),
        ("macros: &loop {<<: *loop}", "aliases expanded"),
        ("macros:\n\tf(x): x", "indented with a tab"),
        ("macros:\xa0x\nops:", "no-break space"),
        ("```", "Markdown fence"),
        ("macros: " + "[" * 10**5, "nest"),
        ("rewrites: [{name: r, match: RELU(x), emit: x, shared: maybe}]", "`shared` must be true or false"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_rules(refused, rules, cause):
    onnx.save(model(RELU), "m.onnx")
    Path("r.yaml").write_text(f"extends: builtin\n{rules}", "utf-8")
    assert cause in refused("run r.yaml m.onnx")


def test_bad_data(refused):
    Path("pickled.npy").write_bytes(pickle.dumps(noise(2, 3)))
    assert "is a pickle" in refused("run m.onnx --data pickled.npy")
    np.save("nan.npy", np.full((2, 3), np.nan))
    assert "only NaN" in refused("run m.onnx --data nan.npy")
    samples = noise(9, 2, 3)
    samples[6, 0, 0] = np.nan
    np.save("nan.npy", samples)
    for mode in ("int8", "int4"):
        assert "sample 7 holds NaN" in refused(f"run m.onnx --data nan.npy --quantize {mode}")
    with pytest.raises(ModelError, match=r"x has the shape \[3\]"):
        convert(DENSE, data={"x": noise(3)})


@pytest.mark.parametrize("command", ["exec PROGRAM --data in.npz -o m.tflite", "verify m.onnx PROGRAM"])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: b"", "not a TFLite file"),
        (lambda content: content[:200], "damaged or truncated"),
        (lambda content: b"\xff\xff\xff\x7f" + content[4:], "an offset points outside the file"),
    ],
)
def test_bad_tflite_files(refused, command, damage, cause):
    Path("bad.tflite").write_bytes(damage(convert(DENSE, validate=False).content))
    assert cause in refused(command.replace("PROGRAM", "bad.tflite"))


def test_a_program_that_asks_for_terabytes_as_it_runs():
    text = "(int64[2] s) => (y) { k = ConstantOfShape(s) y = ReduceSum(k) }"
    convert(model(text), "fill.tflite", validate=False)
    with pytest.raises(ConvkitError, match=TOO_LARGE):
        run_program("fill.tflite", {"s": np.array([10**6, 10**6])})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"offset": 0.0}, "not of type 'integer'"),
        ({"quantization": {"scale": [1], "zero_point": [0, 0]}}, "do not fit"),
    ],
)
def test_bad_sequences(refused, change, cause):
    path = convert("m.onnx", "s", target="timvx", validate=False).path.with_name("s.npu.json")
    document = json.loads(path.read_text())
    document["tensors"][0] |= change
    path.write_text(json.dumps(document))
    assert cause in refused("exec s.npu.json --list")
    assert cause in refused("verify m.onnx s.npu.json")


def test_a_command_that_writes_to_a_constant(refused):
    convert("m.onnx", "s", target="timvx", validate=False)
    document = json.loads(Path("s.npu.json").read_text())
    constant = next(x["id"] for x in document["tensors"] if x["role"] == "constant")
    document["partitions"][0]["commands"][0]["outputs"] = [constant]
    Path("s.npu.json").write_text(json.dumps(document))
    assert "writes to a constant" in refused("exec s.npu.json --data in.npz")


# Interruptions


def old_outputs():
    for name in ("m.tflite", "m.npu.json", "m.npu.bin"):
        Path(name).write_text("old")
    return contents()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_signal_while_writing(number):
    before = old_outputs()
    prelude = f"""
import signal, convkit.backends.commands.writer
signal.signal(signal.SIGINT, signal.default_int_handler)
convkit.backends.commands.writer.write_sequence = lambda *_: os.kill(os.getpid(), {number})"""
    process = in_process("run m.onnx --target timvx", prelude)
    after = contents()
    if number == signal.SIGKILL:
        assert after != before and main(["run", "m.onnx", "--data", "absent.npz"]) == 1  # the next run tidies up
        after = contents()
    assert process.returncode == (-number if number == signal.SIGKILL else 128 + number)
    assert (after, process.stderr) == (before, "")


def test_a_run_leaves_the_hidden_files_of_another_that_is_still_at_work():
    with all_staged([Path("other.tflite")]) as (file,):
        file.write_text("new")
        assert main(["run", "m.onnx"]) == 0
    assert Path("other.tflite").read_text() == "new"


def loop_while(condition):
    body = f"b (int64 i, bool c, float[1] v) => (bool d, float[1] w) {{ w = Add(v, v) d = {condition} }}"
    return model(f'(float[1] x) => (y) <bool t = {{1}}, float top = {{99}}> {{ y = Loop<body = {body}>("", t, x) }}')


def test_a_source_that_loops_for_ever(refused, monkeypatch):
    monkeypatch.setattr(guards, "MOST_ITERATIONS", 1000)
    onnx.save(loop_while("Identity(c)"), "m.onnx")
    assert "Loop `y` is still running after 1,000 iterations" in refused("run m.onnx")
    onnx.save(loop_while("Less(w, top)"), "m.onnx")  # it ends only for a positive input
    np.save("negative.npy", np.float32([-1]))
    assert "is still running" in refused("run m.onnx --data negative.npy")
    assert convert("m.onnx").validation.samples


def test_samples_that_would_kill_onnx_runtime(refused):
    arms = "then_branch = a () => (p) { p = Div(x, z) }, else_branch = b () => (q) { q = Neg(x) }"
    onnx.save(model(f"(int64[2] x, int64[1] z, bool c) => (y) {{ y = If<{arms}>(c) }}"), "m.onnx")
    np.savez("in.npz", x=[3, -(2**63)], z=[-1], c=True)
    assert f"Div `p` divides {-(2**63)} by -1" in refused("run m.onnx --data in.npz")


def test_a_faulty_rewrite_ends_a_long_run_of_the_source(refused, monkeypatch):
    monkeypatch.setattr(guards, "MOST_ITERATIONS", 2**62)
    onnx.save(loop_while("Identity(c)"), "m.onnx")
    pack(Path(), "rewrites: [{name: mine, match: x + x, emit: 'x / [][0]'}]")
    assert "the rewrite `mine`" in refused("run pack m.onnx")


def test_a_long_run_of_the_source_can_be_stopped():
    onnx.save(loop_while("Identity(c)"), "m.onnx")
    before = contents()
    prelude = """
import onnxruntime, signal, threading
convkit.validate.oracle.guards.MOST_ITERATIONS = -1
run = onnxruntime.InferenceSession.run
stop = threading.Timer(0.1, signal.pthread_kill, [threading.get_ident(), signal.SIGTERM])
onnxruntime.InferenceSession.run = lambda *arguments: stop.start() or run(*arguments)"""
    assert in_process("run m.onnx", prelude).returncode == 128 + signal.SIGTERM
    assert contents() == before


@pytest.mark.parametrize("stop_after", range(7))
def test_a_stop_between_renames_never_mixes_old_and_new_files(monkeypatch, stop_after):
    before, rename, calls = old_outputs(), Path.replace, []
    paths = [Path(name) for name in ("m.tflite", "fresh", "m.npu.json", "m.npu.bin")]

    def interrupted(source, target):
        calls.append(rename(source, target))
        if len(calls) <= stop_after + 1:  # this is what a kill would leave
            present = [path.read_text() for path in paths if path.exists()]
            assert len(set(present)) <= 1 and (not paths[0].exists() or len(present) == len(paths))
        if len(calls) == stop_after + 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt), all_staged(paths) as files:
        for file in files:
            file.write_text("new")
    assert contents() == before | ({path.name: b"new" for path in paths} if stop_after == 6 else {})


@pytest.mark.parametrize(("flags", "room"), [("--target timvx", 100), ("--report r.html", 4000)])
def test_a_full_disk(flags, room):
    before = old_outputs()
    process = in_process(f"run m.onnx {flags}", file_size=room)
    assert process.returncode == 1 and process.stderr.startswith("error: cannot write")
    assert os.strerror(errno.EFBIG) in process.stderr
    assert contents() == before


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_too_little_memory():
    onnx.save(model("(float[60000, 60000] x) => (y) { y = Relu(x) }"), "m.onnx")
    process = in_process("run m.onnx")
    assert process.returncode == 1 and process.stderr.startswith("error: there is not enough memory")


# The cache


def test_parallel_runs_share_a_cache_that_stays_small(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "cache")
    monkeypatch.setattr(loading, "_MOST_CACHED", 2)
    for number in range(4):
        Path(f"{number}.yaml").write_text(f"macros: {{f(): {number}}}")
    numbers = [0, 0, 1, 1, 2, 2, 3, 3] * 3
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda number: load_rules([f"{number}.yaml"]).macros["f"][1], numbers)) == numbers
    Path("last.yaml").write_text("macros: {}")
    load_rules(["last.yaml"])
    assert len(os.listdir("cache/convkit")) == 2


# Names, and ordinary files


@pytest.mark.parametrize("line", ["run m.onnx --report r.html", "explain m.onnx", "run m.onnx --data in.npz"])
def test_names_stay_text(capsys, line):
    proto = model(RELU)
    proto.graph.input[0].name = proto.graph.node[0].input[0] = "\x1b[2J\x9b\u202e\r</script><b>"
    proto.graph.node[0].name = "\x1b]0;title\x07<img src=x>"
    onnx.save(proto, "m.onnx")
    main(line.split())
    printed = "".join(capsys.readouterr())
    assert "\\x1b" in printed and printed.replace("\n", "").isprintable()
    for page in Path().glob("*.html"):
        assert "</script><b>" not in page.read_text() and "<img src=x>" not in page.read_text()


def test_a_name_that_the_terminal_cannot_encode():
    proto = model(RELU)
    proto.graph.output[0].name = proto.graph.node[0].output[0] = "出力"
    onnx.save(proto, "m.onnx")
    process = in_process("run m.onnx --no-validate", PYTHONIOENCODING="ascii")
    assert process.returncode == 0 and "\\u51fa" in process.stdout


def test_ordinary_files_just_work():
    rules = """extends: builtin  # größer als ε
converters:
  - {op: acme.Shift, inputs: [X], attributes: {by: 1e-5, mode: on}, when: [mode == 'on'], emit: X + by}
rewrites:
  - &twice {name: no, match: NEG(NEG(x)), emit: x, shared: on, regroups: No}
  - {<<: [{shared: off}, *twice], name: merged}
ops:
  Twice: {custom: yes, operands: {x: T}, shape: shape(x), means: x + x}
"""
    Path("my rules").mkdir()
    Path("my rules/a b.yml").write_text(rules, "utf-8-sig", newline="\r\n")
    text = "(float[3] x, float[3] w) => (y) { s = acme.Shift(x) y = Mul(s, w) }"
    onnx.save(model(text, w=np.full(3, 1e5, np.float32)), "my model.onnx")
    np.savez("my data.npz", x=np.zeros(3, np.float64), y=np.ones(3))
    assert main(["run", "my rules", "my model.onnx", "--data", "my data.npz"]) == 0
    loaded = load_rules(["my rules"])
    rewrite = loaded.packs[-1][0]["rewrites"][0]
    assert (rewrite["name"], rewrite["shared"], rewrite["regroups"]) == ("no", True, False)
    assert loaded.packs[-1][0]["rewrites"][1] == rewrite | {
        "name": "merged",
        "shared": False,
        "at": "my rules/a b.yml:6",
    }
    assert loaded.ops["Twice"].custom is True
