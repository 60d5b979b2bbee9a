"""Random graphs where floats break: wide-ranging constants and inputs, thresholds, empty batches and large sizes."""

import math

import numpy as np

from support.drafts import FLOAT, affine, fresh, need, unary
from support.random_graphs import STEPS, conv, linear, random_case

EXACT = "exact"  # names the nodes whose results every runtime must give to the last bit
LARGE_INPUT = 200_000  # elements


def magnitude(g):
    return g.pick(1e-8, 1e-5, 1e-3, 1 / 255, 0.1, 7.0, 255.0, 1e4, 1e6, 1e8)


def wide_affine(g, x):
    c = g.spread_over(x)
    c = g.pick(c + np.sign(c) / 2, np.sign(c), np.float32(1)) * np.float32(magnitude(g))
    kind = g.pick("Add", "Sub", "Mul", "Div")
    return g.op(kind, *((x, c) if kind == "Div" else g.pick((x, c), (x, c), (c, x))))


def scaler(g, x):
    """Standardizes an input whose features have very different means and spreads, some of them none."""
    y = g.add_input(x.shapes)
    mean = g.spread_over(x) * np.float32(g.pick(1, 100, 1e4, 1e6))
    spread = np.asarray(10 ** g.numbers.uniform(-2, 3, mean.shape), np.float32)
    is_constant = g.numbers.random(mean.shape) < 0.2
    for feeds in g.feeds:
        feeds[y.name] = np.asarray(feeds[y.name] * np.where(is_constant, 0, spread) + mean, np.float32)
    spread = np.where(is_constant, np.float32(1e-8), spread)
    centred = g.op("Sub", y, mean)
    scaled = g.op("Div", centred, spread) if g.between(0, 1) else g.op("Mul", centred, 1 / spread)
    return g.pick(linear, conv, affine)(g, scaled)


def guarded_singularity(g, x):
    """A curve that saturates, moved to zero and then kept off it by an epsilon."""
    kind, limit = g.pick(("Elu", 1.0), ("Tanh", 1.0), ("Relu", 0.0), ("Softsign", 1.0))
    # On the way there, runtimes differ in a curve's last bits.
    near_zero = g.op("Add", g.op(kind, g.op("Mul", g.op("Round", fresh(g, x)), g.pick(1.0, 30.0))), limit)
    y = g.op(g.pick("Log", "Sqrt", "Reciprocal"), g.op("Add", near_zero, g.pick(1e-8, 1e-12, 1e-5)))
    return g.op(g.pick("Add", "Mul"), x, y)


def threshold(g, x):
    """Arithmetic on whole numbers, whose results often hit a threshold exactly."""
    y, first, top = g.add_input(x.shapes), len(g.nodes), g.pick(1, 1, 3, 255)
    for feeds in g.feeds:
        is_full = g.numbers.random(feeds[y.name].shape) < 0.9
        feeds[y.name] = np.asarray(np.where(is_full, top, g.numbers.integers(0, top + 1, is_full.shape)), np.float32)
    count = g.pick(3, 7, 10, 41, 49, 255)
    match g.between(0, 3):
        case 0:
            need(2 < x.rank < 6 and x.sizes[1])
            window = [min(g.between(1, 5), *sizes) for sizes in zip(*x.shapes, strict=True)][2:]
            y = g.op("Div", g.op("Conv", y, np.ones([1, x.sizes[1], *window])), float(x.sizes[1] * math.prod(window)))
        case 1:
            need(x.rank and x.sizes[-1])
            y = g.op("Div", g.op("MatMul", y, np.full([x.sizes[-1], g.size()], count, float)), float(count))
        case 2:
            y = g.op("Div", g.op("ReduceSum", g.op("Mul", y, float(count)), g.axes(x)), float(count))
        case 3:
            y = g.op("Sub", g.op("Add", g.op(g.pick("Div", "Mul"), y, float(count)), 0.1), 0.1)
    kind = g.pick("Floor", "Ceil", "GreaterOrEqual", "Greater", "Less", "Equal")
    y = g.op(kind, y) if kind in ("Floor", "Ceil") else g.op("Cast", g.op(kind, y, float(top)), to=FLOAT)
    for node in g.nodes[first:]:
        node.name = f"{EXACT} {node.output[0]}"
    return y


def size_arithmetic(g, x):
    """Beyond 32 bits on the way."""
    size = g.op("Gather", g.op("Shape", x), g.axis(x))
    size = g.op("Mul", size, g.pick(size, 16000, 1_000_003))
    size = g.op("Mul", g.op("Add", size, g.pick(0, -5, 1000)), g.pick(16000, 44100, 3))
    size = g.op(g.pick("Div", "Mod", "Min"), size, g.pick(44100, 7, 2**33))
    return g.op("Add", x, g.op("Cast", g.op("Mod", size, 11), to=FLOAT))


def finite_or(g, x):
    """Replaces the infinities or the NaN that an input's zeros give."""
    y, first = g.add_input(x.shapes), len(g.nodes)
    for feeds in g.feeds:
        feeds[y.name] = np.asarray(np.round(feeds[y.name]))
    kind, top = g.pick(("IsInf", 380.0), ("IsNaN", y))
    quotient = g.op("Div", top, y)
    y = g.op("Where", g.op(kind, quotient), 0.5, quotient)
    for node in g.nodes[first:]:
        node.name = f"{EXACT} {node.output[0]}"
    return g.op("Add", x, unary(g, y))


WIDE_STEPS = STEPS + [wide_affine] * 12 + [scaler, threshold] * 4
WIDE_STEPS += [guarded_singularity, size_arithmetic, finite_or] * 2


def wide_case(random):
    case = random_case(random, WIDE_STEPS)
    if any(node.op_type == "LRN" for node in case.model.graph.node):  # ONNX Runtime's running sum cancels
        return wide_case(random)
    first = case.model.graph.input[0].name
    scale, offset = random.choice([(1, 0), (1, 0), (30, 0), (1e-3, 0), (1e4, 0), (60, 128), (1, 1e3)])
    for feeds in case.feeds:
        feeds[first] = np.asarray(feeds[first] * scale + offset, np.float32)
    return case._replace(further_feeds=list(at_other_sizes(case, random)))


def at_other_sizes(case, random):
    """With an empty batch, and with one long axis. The source need not take either."""
    dims = {x.name: [dim.dim_param for dim in x.type.tensor_type.shape.dim] for x in case.model.graph.input}
    batch, *others = next(iter(dims.values()))

    def resized(name, size):
        feeds = dict(case.feeds[0])
        for key, names in dims.items():
            for axis in (axis for axis, dim in enumerate(names) if dim == name):
                feeds[key] = feeds[key].take(np.arange(size) % feeds[key].shape[axis], axis)
        return feeds

    if any(name not in (batch, *others) for names in dims.values() for name in names if name):
        return  # another input's size follows from these, in a way that is not known here
    kinds = {node.op_type for node in case.model.graph.node}
    if batch and batch not in others and kinds.isdisjoint(["RNN", "GRU", "LSTM"]):  # ONNX Runtime would abort
        yield resized(batch, 0)
    weights = {x.name for x in case.model.graph.initializer}
    is_quadratic = any(node.op_type == "MatMul" and weights.isdisjoint(node.input) for node in case.model.graph.node)
    if (names := [name for name in (batch, *others) if name]) and not is_quadratic:
        name = random.choice(names)
        growth = max(x.size // x.shape[dims[key].index(name)] for key, x in case.feeds[0].items() if name in dims[key])
        if all(x.count(name) < 2 for x in dims.values()):
            yield resized(name, min(LARGE_INPUT // growth, 5000) + random.randrange(4))
