"""The engine knows no op, and imports go one way."""

import ast
import re
from importlib.util import resolve_name
from pathlib import Path

import onnx
import pytest

import convkit

PACKAGE = Path(convkit.__file__).parent
FILES = sorted(file.relative_to(PACKAGE).as_posix() for file in PACKAGE.rglob("*.py"))
# Each part may import only those before it.
LAYERS = (
    "ir errors atomic language execute frontend samples builder lowering passes fidelity quantize validate npu "
    "arguments runtime_names options compilation backends programs destinations compiler api examples verify report "
    "__init__ cli __main__"
)
OPS = {*convkit.load_rules().ops, *(schema.name for schema in onnx.defs.get_all_schemas())}
OPS -= {"Optional"}  # also a kind of parameter in a schema


def nodes(file):
    return list(ast.walk(ast.parse((PACKAGE / file).read_bytes())))


@pytest.mark.parametrize(
    "file",
    [file for file in FILES if not file.startswith(("execute/", "backends/tflite/", "frontend/", "validate/oracle/"))],
)
def test_no_op_is_named(file):
    tree = nodes(file)
    prose = {node.value for node in tree if isinstance(node, ast.Expr)}
    exports = [node for node in tree if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__"]
    prose |= {name for node in exports for name in node.value.elts}
    texts = [n.value for n in tree if isinstance(n, ast.Constant) and isinstance(n.value, str) and n not in prose]
    named = {text.removeprefix("onnx.") for text in texts}
    named |= {word for text in texts for word in re.findall(r"\b[A-Z][A-Z0-9_]+\b", text)}
    assert not named & OPS


@pytest.mark.parametrize("file", FILES)
def test_imports_go_one_way(file):
    layers, package = LAYERS.split(), ".".join(["convkit", *file.split("/")[:-1]])
    imported = []
    for node in nodes(file):
        if isinstance(node, ast.Import):
            imported += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            imported += [f"{module}.{alias.name}" for alias in node.names]
    own = file.split("/")[0].removesuffix(".py")
    assert own in layers, "give the new part its place in LAYERS"
    ours = {name.split(".")[1] for name in imported if name.startswith("convkit.")}
    assert ours <= set(layers[: layers.index(own) + 1])
    barred = {"tensorflow", "torch", *["ai_edge_litert"] * (file != "verify/programs.py")}  # for --runtime litert
    assert not {name.split(".")[0] for name in imported} & barred


@pytest.mark.parametrize("file", FILES)
def test_nothing_reaches_pythons_evaluator(file):
    assert not {node.id for node in nodes(file) if isinstance(node, ast.Name)} & {"eval", "exec", "__import__"}
