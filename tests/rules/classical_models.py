"""Models of ai.onnx.ml, built by hand, and random tree ensembles."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

MODES = [f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
SPLITS = [-np.inf, -1.5, -0.0, 0.0, 0.1, 0.7, 1.0, 2.0, np.inf, np.nan]


def ml_node(op, inputs, outputs, **attributes):
    return helper.make_node(op, inputs.split(), outputs.split(), domain="ai.onnx.ml", **attributes)


def ml_model(nodes, inputs, outputs, opset=3, **weights):
    """`inputs` and `outputs` are in ONNX's text syntax."""
    header = f'<ir_version: 10, opset_import: ["": 20, "ai.onnx.ml": {opset}]>'
    proto = onnx.parser.parse_model(f"{header} graph ({inputs}) => ({outputs}) {{}}")
    proto.graph.node.extend(nodes)
    proto.graph.initializer.extend(numpy_helper.from_array(np.array(x), name) for name, x in weights.items())
    return proto


def in_onnx_runtime(proto, **feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, feeds)


def forest(random, prefix, votes, trees=4, depth=4, features=3, modes=MODES, splits=SPLITS):
    """The attributes of random trees. `votes(tree)` gives the (target, weight) pairs of a new leaf."""
    nodes, leaves = [], []

    def grow(tree, ids, levels):
        own, place = next(ids), len(nodes)
        nodes.append((tree, own, "LEAF", 0, 0.0, 0, 0, 0))
        if levels == 0 or (levels < depth and random.random() < 0.15):
            leaves.extend((tree, own, target, float(weight)) for target, weight in votes(tree))
        else:
            test = str(random.choice(modes)), int(random.integers(features)), float(random.choice(splits))
            children = grow(tree, ids, levels - 1), grow(tree, ids, levels - 1)
            nodes[place] = (tree, own, *test, int(random.integers(2)), *children)
        return own

    for tree in range(trees):
        grow(tree, iter(range(2 ** (depth + 1))), depth)
    names = "treeids nodeids modes featureids values missing_value_tracks_true truenodeids falsenodeids"
    names = [f"nodes_{x}" for x in names.split()] + [f"{prefix}_{x}" for x in ("treeids", "nodeids", "ids", "weights")]
    return dict(zip(names, [*zip(*nodes, strict=True), *zip(*leaves, strict=True)], strict=True))


def near_splits(random, dtype=np.float32, shape=(300, 3), splits=SPLITS):
    """Rows of splits and their neighbours in both widths, without the subnormal numbers that runtimes flush."""
    values = [np.array(splits, kind) for kind in (dtype, np.float32)]
    values = np.concatenate([y for x in values for y in (x, x, np.nextafter(x, np.inf), np.nextafter(x, -np.inf))])
    return random.choice(np.where(np.abs(values) < 1e-37, 0, values), shape).astype(dtype)
