"""Fuzzes one of convkit's parsers with atheris. Any exception but a ConvkitError is a finding, and so is a hang.

    pip install atheris
    python scripts/fuzz.py onnx /tmp/fuzz -max_total_time=120

Further arguments go to libFuzzer. The first input that gives each finding is kept in the folder.
"""

import argparse
import contextlib
import json
import sys
import traceback
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["convkit"]):
    import numpy as np
    import onnx

    import convkit
    from convkit.backends.commands import machine  # noqa: F401
    from convkit.frontend import reader
    from convkit.language import documents
    from convkit.language.evaluation import syntax

GRAPHS = [
    """(float[1, 2, 4, 4] x) => (y) <float[2, 2, 1, 1] w = {1, 2, 3, 4}, int64[2] s = {1, -1}> {
        c = Conv<strides=[1, 1], pads=[0, 0, 0, 0]>(x, w) r = Relu(c) p = MaxPool<kernel_shape=[2, 2]>(r)
        f = Reshape(p, s) y = Softmax<axis=1>(f) }""",
    """(float[1, 2, 4, 4] x) => (y) <float zero = {0}> { s = ReduceSum<keepdims=0>(x) c = Less(s, zero)
        y = If<then_branch = a () => (t) { t = Neg(x) }, else_branch = b () => (e) { e = Exp(x) }>(c) }""",
    """(float[n, 2, 4, 4] x) => (y) { s = Shape(x) o = ConstantOfShape<value=float[1] {2}>(s)
        t = local.Twice<by=0.5>(o) a, b = Split<axis=1, num_outputs=2>(t) y = Concat<axis=1>(a, x, b) }
        <domain: "local", opset_import: ["": 20]> Twice<by>(p) => (q) { q = Elu<alpha: float = @by>(p) }""",
]
EXPRESSIONS = [
    "MAXIMUM(X, alpha * X) if alpha < 1 else onnx.Neg(X[:, ::-1, None])",
    "RESHAPE(X * fold(lambda s, i: s + i ** 2, 0, range(4)), [*shape(X)[:-1], -1])",
    "X + sum([a // b % 3 for a, b in zip(sorted([3, 1]), (2, 5)) if a in [1] and not b is None])",
    "X * tensor(values(FILL([2], 1.5))[0], dtype(X)) - len(split(join(['a', 'b'], '.'), '.'))",
]
HEADER = '<ir_version: 10, opset_import: ["": 20, "local": 1]> graph '
ROOT = Path(__file__).parent.parent
MODELS = [onnx.parser.parse_model(HEADER + text) for text in GRAPHS]
LEAKY = onnx.parser.parse_model(HEADER + "(float[n, 3] x) => (y) { y = LeakyRelu(x) }")
SAMPLE = {"x": np.ones((1, 2, 4, 4), np.float32)}
RULES = convkit.load_rules()


def expressions(folder):
    def run(content):
        text = content.decode(errors="replace")
        with contextlib.suppress(syntax.BadSyntax):
            syntax.check(syntax.parse(text))
            rule = f"{{op: LeakyRelu, ignores: [X, alpha], emit: {json.dumps(text)}}}"
            convert_with(folder, f"extends: builtin\nconverters: [{rule}]".encode())

    return [text.encode() for text in EXPRESSIONS], run


def rule_files(folder):
    seeds = [ROOT / "convkit/examples/starter.yaml", ROOT / "examples/quick_gelu/rules.yaml"]
    table = b"""extends: builtin
macros: {twice(x): {let: {"a, b": "[x, x]"}, cases: [{when: [rank(x) > 1], emit: a + b}, {emit: x}]}}
ops: {RELU: {traits: [elementwise], types: [f32]}}
rewrites: [{name: r, stage: finish, match: x + x, emit: x * 2}]
targets: {t: {extends: tflite}}
converters: [{op: LeakyRelu, since: 6, ignores: [alpha], emit: twice(RELU(X))}]"""
    return [table, *(seed.read_bytes() for seed in seeds)], lambda content: convert_with(folder, content)


def convert_with(folder, rule_file):
    path, problems = folder / "rules.yaml", []
    path.write_bytes(rule_file)
    if documents.read_document(path, str(path), problems) is None:
        raise convkit.RuleError(*map(str, problems))  # far sooner than after loading the packaged rules
    convkit.convert(LEAKY, rules=path, validate=False)


def models(folder):
    reader._MAPPED_FROM = 8  # so that the scanner descends into small models too

    def run(content):
        (folder / "model.onnx").write_bytes(content)
        convkit.convert(folder / "model.onnx", rules=RULES, validate=False)

    return [model.SerializeToString() for model in MODELS], run


def programs(folder):
    def run(content):
        (folder / "model.tflite").write_bytes(content)
        convkit.run_program(folder / "model.tflite", SAMPLE, rules=RULES)

    quantized = convkit.convert(MODELS[0], rules=RULES, quantize="int8", data=SAMPLE, min_sqnr=None)
    return [quantized.content, *(convkit.convert(model, rules=RULES).content for model in MODELS)], run


def sequences(folder):
    """Random bytes seldom stay JSON, so each three of them pick a value in a sound document and its replacement."""
    options = {"target": "timvx", "quantize": "int8", "data": SAMPLE, "min_sqnr": None}
    convkit.convert(MODELS[0], folder / "model", rules=RULES, **options)
    path = folder / "model.npu.json"
    sound = path.read_text()

    def places(value):
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            yield value, key
            yield from places(value[key])

    def run(content):
        document = json.loads(sound)
        found = list(places(document))
        others = [None, [], {}, -1, 0, 1, 2, 3, 64, 2**31, 2**70, 0.5, 1.0, "", "host", "arena", "cpu", "f32", [0, 0]]
        for high, low, choice in list(zip(content[::3], content[1::3], content[2::3], strict=False))[:3]:
            owner, key = found[(256 * high + low) % len(found)]
            owner[key] = json.loads(json.dumps(others[choice % len(others)]))
        path.write_text(json.dumps(document))
        convkit.list_program(path)
        convkit.run_program(path, SAMPLE)

    return [bytes(3)], run


PARSERS = {"expressions": expressions, "rules": rule_files, "onnx": models, "tflite": programs, "sequence": sequences}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parser", choices=PARSERS)
    parser.add_argument("folder", type=Path)
    arguments, flags = parser.parse_known_args()
    folder, seen = arguments.folder / arguments.parser, set()
    (folder / "corpus").mkdir(parents=True, exist_ok=True)
    seeds, run = PARSERS[arguments.parser](folder)
    for number, seed in enumerate(seeds):
        (folder / "corpus" / f"seed-{number}").write_bytes(seed)

    def try_one(content):
        try:
            with contextlib.suppress(convkit.ConvkitError):
                run(content)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            name = f"finding-{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}"
            if name not in seen:
                seen.add(name)
                (folder / name).write_bytes(content)
                print(name, *traceback.format_exception(error, limit=-3), file=sys.stderr)

    atheris.Setup([sys.argv[0], str(folder / "corpus"), "-timeout=30", f"-artifact_prefix={folder}/", *flags], try_one)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
