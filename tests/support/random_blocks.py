"""Steps of a random graph that take several nodes: layers as exporters spell them, indexing and control flow."""

import math

import numpy as np
import onnx

from support.drafts import BOOL, FLOAT, Value, affine, fresh, need, unary

INT64 = onnx.TensorProto.INT64


def spelled_activation(g, x):
    def gated(gate):
        return g.op("Mul", *g.pick((x, gate), (gate, x)))

    match g.between(0, 5):
        case 0:
            return g.op("Mul", gated(g.op("Add", g.op("Erf", g.op("Div", x, math.sqrt(2))), 1.0)), 0.5)
        case 1:
            inner = g.op("Add", x, g.op("Mul", g.op("Pow", x, 3.0), 0.044715))
            return g.op("Mul", gated(g.op("Add", g.op("Tanh", g.op("Mul", inner, math.sqrt(2 / math.pi))), 1.0)), 0.5)
        case 2:
            return g.op("Div", gated(g.op("Clip", g.op("Add", x, 3.0), 0.0, 6.0)), g.pick(6.0, 6.0, 5.0))
        case 3:
            return gated(g.op("Tanh", g.op("Softplus", x)))
        case 4:
            return g.op("Max", x, g.op("Mul", x, g.pick(0.2, 1.5, -0.5)))
    return g.op("Sub", g.op("Relu", x), g.op("Mul", g.op("Relu", g.op("Neg", x)), g.spread_over(x)))


def spelled_norm(g, x):
    axes = g.pick([-1], [-1], g.axes(x))
    centred = g.op("Sub", x, g.op("ReduceMean", x, axes)) if g.between(0, 1) else x
    square = g.op("Pow", centred, 2.0) if g.between(0, 1) else g.op("Mul", centred, centred)
    spread = g.op("Sqrt", g.op("Add", g.op("ReduceMean", square, axes), 0.05))
    y = g.op("Div", centred, spread) if g.between(0, 1) else g.op("Mul", centred, g.op("Reciprocal", spread))
    return g.op("Mul", y, g.spread_over(x))


def other_norm(g, x):
    need(x.rank > 2 and x.sizes[1])
    if g.between(0, 1):
        return g.op("LpNormalization", g.op("Add", g.op("Abs", x), 0.1), axis=g.axis(x), p=g.between(1, 2))
    groups = g.pick(*(n for n in range(1, x.sizes[1] + 1) if x.sizes[1] % n == 0))
    scale, bias = g.noise(x.sizes[1]), g.noise(x.sizes[1])
    return g.op("GroupNormalization", x, scale, bias, num_groups=groups, epsilon=0.05, shapes=x.shapes)


def positive_curve(g, x):
    return g.op(g.pick("Log", "Sqrt", "Reciprocal", "Exp", "Cosh"), g.op("Add", g.op("Sigmoid", x), 0.3))


def several(g, x):
    return g.op(g.pick("Sum", "Mean", "Max"), x, g.partner(x, tuple.__eq__), g.spread_over(x))


def attention(g, x):
    need(x.rank > 1)
    width = g.size()
    q, k, v = (g.op("MatMul", x, g.filter(width, x.sizes[-1]).T) for _ in range(3))
    scores = g.op("MatMul", q, g.op("Transpose", k, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2]))
    scores = g.op("Mul", scores, width**-0.5)
    if x.sizes[-2] and g.between(0, 1):
        hidden, least = np.triu(np.ones([x.sizes[-2]] * 2, bool), 1), g.pick(-1e4, -3.4e38, -np.inf)
        masked = g.op("Where", hidden, least, scores) if g.between(0, 1) else None
        scores = masked or g.op("Add", scores, np.where(hidden, least, 0))
    return g.op("MatMul", g.op("Softmax", scores), v)


def recurrent(g, x):
    need(x.rank == 3)
    (kind, gates), width = g.pick(("LSTM", 4), ("GRU", 3), ("RNN", 1)), g.size()
    direction = g.pick("forward", "reverse", "bidirectional")
    rows = (1 + (direction == "bidirectional"), gates * width)
    weights = [g.filter(*rows, x.sizes[2]), g.filter(*rows, width), g.noise(rows[0], 2 * rows[1])]
    options = {"linear_before_reset": g.between(0, 1)} if kind == "GRU" else {}
    return g.pick(*g.op(kind, x, *weights, hidden_size=width, direction=direction, outputs=2, **options))


def chosen_by_data(g, x):
    """The choice is made on an input, which is exact on both sides."""
    axis, keys = g.axis(x), fresh(g, x)
    if g.between(0, 1):
        return g.op("GatherElements", x, g.op(g.pick("ArgMax", "ArgMin"), keys, axis=axis), axis=axis)
    if g.between(0, 1):
        return g.op("Mul", x, g.op("Hardmax", keys, axis=axis))
    mask = g.op(g.pick("And", "Or", "Xor"), g.op("Greater", keys, -0.5), g.op("Not", g.op("LessOrEqual", keys, 0.5)))
    return g.op("Where", mask, x, 0.5) if g.between(0, 1) else g.op("Mul", x, g.op("Cast", mask, to=FLOAT))


def scatter(g, x):
    axis = g.axis(x)
    least = [min(sizes) for sizes in zip(*x.shapes, strict=True)]
    reduction = g.pick("none", "add", "mul", "max")
    if g.between(0, 1):
        places = g.numbers.random(least).argsort(axis).take(range(g.between(1, least[axis])), axis)
        return g.op("ScatterElements", x, places, g.noise(*places.shape), axis=axis, reduction=reduction)
    rows = g.numbers.permutation(least[0])[: g.between(1, least[0]), None]
    updates = unary(g, g.op("GatherND", x, rows[::-1]))
    return g.op("ScatterND", x, rows, updates, reduction=reduction)


def positions(g, x):
    axis = g.axis(x) % x.rank
    count = g.op("Gather", g.op("Shape", x), axis)
    ramp = g.op(
        "Cast", g.op("Range", 0, count, 1, shapes=[(s[axis],) for s in x.shapes])._replace(dtype=INT64), to=FLOAT
    )
    ramp = g.op("Unsqueeze", ramp, list(range(1, x.rank - axis))) if axis < x.rank - 1 else ramp
    return g.op(g.pick("Add", "Mul"), x, g.op("Cos", ramp))


def warp(g, x):
    need(x.rank == 4 and x.sizes[0])
    grid = g.noise(x.sizes[0], g.size(), g.size(), 2)
    padding = g.pick("zeros", "border", "reflection")
    return g.op("GridSample", x, grid, padding_mode=padding, align_corners=g.between(0, 1))


def rounded(g, x):
    """Only an input is rounded, since both sides must round the same numbers."""
    y = fresh(g, x)
    if g.between(0, 1):
        return g.op("Add", x, g.op("Cast", g.op("Cast", y, to=onnx.TensorProto.FLOAT16), to=FLOAT))
    return g.op("Add", x, g.op(g.pick("Ceil", "Sign", "ThresholdedRelu", "Shrink"), y))


def choice(g, x):
    condition = g.op("Greater", g.op("ReduceMean", x, keepdims=0), 0.01)
    arms = {arm: g.subgraph([], lambda: [unary(g, affine(g, x))]) for arm in ("then_branch", "else_branch")}
    return g.op("If", condition, shapes=x.shapes, **arms)


def loop(g, x):
    turn, going, state = Value(g.name(), [(), ()], INT64), Value(g.name(), [(), ()], BOOL), Value(g.name(), x.shapes)
    body = g.subgraph(
        [turn, going, state], lambda: [g.op("Identity", going), g.op("Add", g.op("Tanh", affine(g, state)), x)]
    )
    return g.op("Loop", g.pick(1, 2, 3), np.array(True), x, shapes=x.shapes, body=body)


def scan(g, x):
    need(x.rank > 1)
    first = g.op("Gather", x, 0)
    state, row = Value(g.name(), first.shapes), Value(g.name(), first.shapes)

    def step():
        after = g.op("Add", g.op("Mul", state, 0.5), unary(g, row))
        return [after, unary(g, after)]

    options = {"body": g.subgraph([state, row], step), "scan_input_directions": [g.between(0, 1)]}
    return g.op("Scan", first, x, outputs=2, shapes=x.shapes, num_scan_inputs=1, **options)[1]


BLOCKS = [spelled_activation, spelled_activation, spelled_norm, spelled_norm, other_norm, positive_curve, several]
BLOCKS += [attention, recurrent, chosen_by_data, scatter, positions, warp, rounded, choice, loop, scan]
