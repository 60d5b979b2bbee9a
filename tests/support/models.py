"""Small ONNX models written in ONNX's text syntax, and rule packs written in place."""

import textwrap

import numpy as np
import onnx

from convkit import convert
from support.litert import assert_litert_agrees

OPSETS = '"": 20, "com.microsoft": 1, "acme": 1'


def model(text, opsets=OPSETS, **weights):
    """`text` is a graph without its name, then any functions. A weight is an array, or the shape of a random one."""
    proto = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{opsets}]> graph {text}")
    for seed, (name, value) in enumerate(weights.items()):
        array = noise(*value, seed=seed + 1) if isinstance(value, tuple) else np.asarray(value)
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return proto


def noise(*shape, seed=0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32))


def saved(proto, folder, name="model.onnx"):
    onnx.save(proto, folder / name)
    return folder / name


def pack(folder, text, name="pack", extends=True):
    """A pack of one file, `mine.yaml`, whose first line is the one that says `extends`."""
    (folder / name).mkdir(exist_ok=True)
    first = "extends: builtin\n" if extends else "# alone\n"
    (folder / name / "mine.yaml").write_text(first + textwrap.dedent(text).lstrip("\n"))
    return folder / name


def converted(proto, **options):
    """Converts with validation, and checks in LiteRT too. The inputs are floats, and open sizes are 3."""
    conversion = convert(proto, **options)
    shapes = {x.name: [dim.dim_value or 3 for dim in x.type.tensor_type.shape.dim] for x in proto.graph.input}
    feeds = {name: noise(*shape, seed=100 + i) for i, (name, shape) in enumerate(shapes.items())}
    assert_litert_agrees(conversion.content, proto, options.get("data", feeds))
    return conversion


def decibels(got, want):
    """The ratio of signal to error."""
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    return 10 * np.log10(np.square(want).sum() / max(np.square(got - want).sum(), 1e-30))
