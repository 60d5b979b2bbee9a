"""The engine knows no op, imports go one way, and folders stay small."""

import ast
import re
from collections import Counter
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import onnx
import pytest

import convkit

PACKAGE = Path(convkit.__file__).parent
FILES = sorted(file.relative_to(PACKAGE).as_posix() for file in PACKAGE.rglob("*.py"))
# Each part may import only those before it.
LAYERS = (
    "ir errors atomic language execute frontend samples description builder lowering passes fidelity quantize "
    "validate npu arguments runtime_names options compilation backends programs destinations compiler "
    "decoders signatures conversion api examples verify bench report __init__ cli __main__"
)
RUN_LITERT = ("verify/programs.py", "bench/timer.py", "bench/profiler.py")
OPS = {*convkit.load_rules().ops, *(schema.name for schema in onnx.defs.get_all_schemas())}
OPS -= {"Optional"}  # also a kind of parameter in a schema
ENGINE = [file for file in FILES if not file.startswith("execute/")]  # which holds a kernel for each op
MAY_NAME_OPS = {
    "frontend/port_casts.py": "puts Cast nodes around a model, so that ONNX Runtime runs what is converted",
    "decoders/fixed_cache.py": "puts a fixed cache around a decoder, in the model that ONNX Runtime runs too",
    "frontend/class_labels.py": "replaces ZipMap and string labels, in the model that ONNX Runtime runs too",
    "frontend/image_ports.py": "puts --pixels and --softmax around a model, so that ONNX Runtime runs them too",
    "frontend/doubles.py": "casts the outputs of the float32 model back",
    "frontend/selections.py": "--fixed-nms replaces NonMaxSuppression, in the model that ONNX Runtime runs too",
    "validate/oracle/guards.py": "keeps ONNX Runtime from the nodes that it is known to fail on",
    "validate/oracle/unsigned_weights.py": "rewrites the integer ops that ONNX Runtime saturates on some processors",
}
FOLDER_SIZES = Counter(
    file.parent.relative_to(PACKAGE.parent).as_posix()
    for top in ("convkit", "rules", "tests")
    for file in (PACKAGE.parent / top).rglob("[!.]*")
    if file.is_file() and file.suffix != ".pyc"
)


def nodes(file):
    return list(ast.walk(ast.parse((PACKAGE / file).read_bytes())))


def module_name(file):
    return f"convkit/{file}".removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def imports(file):
    """The dotted name of all that a file imports, also inside functions and under TYPE_CHECKING."""
    package = ".".join(["convkit", *file.split("/")[:-1]])
    for node in nodes(file):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def cases(names, failing):
    return [pytest.param(name, marks=pytest.mark.xfail) if name in failing else name for name in names]


@pytest.mark.parametrize("file", ENGINE)
def test_only_the_listed_files_name_ops(file):
    tree = nodes(file)
    prose = {node.value for node in tree if isinstance(node, ast.Expr)}
    exports = [node for node in tree if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__"]
    prose |= {name for node in exports for name in node.value.elts}
    texts = [n.value for n in tree if isinstance(n, ast.Constant) and isinstance(n.value, str) and n not in prose]
    named = {text.removeprefix("onnx.") for text in texts}
    named |= {word for text in texts for word in re.findall(r"\b[A-Z][A-Z0-9_]+\b", text)}
    assert bool(named & OPS) == (file in MAY_NAME_OPS), named & OPS


def test_no_modules_import_each_other():
    modules = {module_name(file): file for file in FILES}
    imported = {
        module: {name if name in modules else name.rpartition(".")[0] for name in imports(file)} - {module}
        for module, file in modules.items()
    }
    assert set(TopologicalSorter(imported).static_order()) >= modules.keys()  # a CycleError lists the modules


@pytest.mark.parametrize("folder", sorted(FOLDER_SIZES))
def test_folders_are_small(folder):
    assert FOLDER_SIZES[folder] <= 15


@pytest.mark.parametrize("file", FILES)
def test_imports_go_one_way(file):
    layers, imported = LAYERS.split(), list(imports(file))
    own = file.split("/")[0].removesuffix(".py")
    assert own in layers, "give the new part its place in LAYERS"
    ours = {name.split(".")[1] for name in imported if name.startswith("convkit.")}
    assert ours <= set(layers[: layers.index(own) + 1])
    barred = {"tensorflow", "torch", *["ai_edge_litert"] * (file not in RUN_LITERT)}
    assert not {name.split(".")[0] for name in imported} & barred


@pytest.mark.parametrize("file", FILES)
def test_nothing_reaches_pythons_evaluator(file):
    assert not {node.id for node in nodes(file) if isinstance(node, ast.Name)} & {"eval", "exec", "__import__"}
