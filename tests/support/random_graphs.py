"""Random ONNX graphs of several ops."""

import math
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

from support.drafts import FLOAT, OPSET, Draft, Unfit, affine, fresh, need, unary
from support.random_blocks import BLOCKS

REDUCTIONS = ["ReduceMean", "ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL2", "ReduceLogSumExp"]
REDUCTIONS += ["ReduceL1", "ReduceSumSquare"]


def clip(g, x):
    return g.op("Clip", x, *g.pick((0.0, 6.0), (-1.0, 1.0), (0.0, 1.0), (None, 0.5), (-0.3, None), (0.0, None)))


def binary(g, x):
    y = g.partner(x, lambda a, b: all(m == n or 1 in (m, n) for m, n in zip(a[::-1], b[::-1], strict=False)))
    return g.op(g.pick("Add", "Add", "Mul", "Sub", "Max", "Min"), *g.pick((x, y), (y, x)))


def gate(g, x):
    source = g.pick(lambda g, x: x, lambda g, x: g.op("ReduceMean", x, g.axes(x)))(g, x)
    return g.op("Mul", x, g.op(g.pick("Sigmoid", "HardSigmoid"), source))


def select(g, x):
    return g.op("Where", g.op(g.pick("Greater", "Less"), x, g.spread_over(x)), unary(g, x), g.spread_over(x))


def window(g, x):
    spatial = x.rank - 2
    need(1 <= spatial <= 3)
    kernel = g.pick([1] * spatial, [3] * spatial, g.between(1, 4, spatial))
    pads = g.pick([k // 2 for k in kernel] * 2, [0] * 2 * spatial, [g.between(0, k - 1) for k in kernel * 2])
    padding = g.pick({"pads": pads}, {"pads": pads}, {"pads": pads}, {"auto_pad": g.pick("SAME_UPPER", "SAME_LOWER")})
    strides = g.pick([1] * spatial, [2] * spatial, g.between(1, 3, spatial))
    dilations = g.pick([1] * spatial, [1] * spatial, g.between(1, 2, spatial))
    if "auto_pad" in padding:  # beyond this, ONNX Runtime refuses the node or departs from the specification
        dilations, strides = [1] * spatial, list(map(min, strides, kernel))
    reach = [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
    need(all(n >= r for shape in x.shapes for n, r in zip(shape[2:], reach, strict=True)))
    return {"kernel_shape": kernel, "strides": strides, "dilations": dilations, **padding}


def conv(g, x):
    options = window(g, x)
    channels = x.sizes[1]
    need(channels)
    group = g.pick(1, 1, channels, g.pick(*(n for n in range(1, channels + 1) if channels % n == 0)))
    each = g.pick(channels // group, g.size() if group == 1 else 2)
    bias = g.pick(g.noise(each * group), None)
    if g.between(0, 4):
        weight = g.filter(each * group, channels // group, *options["kernel_shape"])
        return g.op("Conv", x, weight, bias, group=group, **options)
    if "pads" in options:
        options["output_padding"] = [g.between(0, s - 1) for s in options["strides"]]
    return g.op("ConvTranspose", x, g.filter(channels, each, *options["kernel_shape"]), bias, group=group, **options)


def pool(g, x):
    if not g.between(0, 4):
        need(2 < x.rank < 6)
        return g.op(g.pick("GlobalAveragePool", "GlobalMaxPool"), x)
    options = window(g, x)
    options["ceil_mode"] = g.between(0, 1) if "pads" in options else 0
    if not g.between(0, 7):
        return g.op("LpPool", x, p=g.between(1, 3), **options)
    if g.between(0, 1):
        return g.op("MaxPool", x, **options)
    return g.op("AveragePool", x, count_include_pad=g.between(0, 1), **options)


def resize(g, x):
    need(x.rank == 4)
    scales = [1.0, 1.0, *g.pick([2.0, 2.0], [g.pick(0.5, 1.0, 2.0, 3.0) for _ in range(2)])]
    coordinates = g.pick("half_pixel", "asymmetric", "pytorch_half_pixel", "align_corners")
    options = g.pick({"mode": "linear"}, {"mode": "linear"}, {"mode": "cubic"}, {"nearest_mode": "floor"}, {})
    if not g.between(0, 2):
        sizes = g.between(2, 9, 2)
        return g.op("Resize", x, None, None, sizes, axes=[2, 3], coordinate_transformation_mode=coordinates, **options)
    return g.op("Resize", x, None, scales, coordinate_transformation_mode=coordinates, **options)


def pad(g, x):
    mode, axes = g.pick("constant", "constant", "reflect", "edge", "wrap"), g.axes(x)
    widths = [g.between(0, min(2, *(shape[a] - 1 for shape in x.shapes))) for a in axes * 2]
    return g.op("Pad", x, widths, g.pick(None, None, 1.5) if mode == "constant" else None, axes, mode=mode)


def transpose(g, x):
    need(x.rank > 1)
    last, first = [0, *range(2, x.rank), 1], [0, x.rank - 1, *range(1, x.rank - 1)]
    return g.op("Transpose", x, perm=g.pick(last, first, g.random.sample(range(x.rank), x.rank)))


def reshape(g, x):
    """Merges some neighbouring axes and splits them anew, with the other sizes measured as exporters do."""
    need(x.rank)
    start = g.between(0, x.rank - 1)
    stop = g.between(start + 1, x.rank)
    counts = [math.prod(shape[start:stop]) for shape in x.shapes]
    factor = g.pick(*(n for n in range(1, 17) if math.gcd(*counts) % n == 0))
    middle = g.pick([-1], [factor, -1], [-1, factor])
    shapes = [
        (*shape[:start], *(count // -math.prod(middle) if n < 0 else n for n in middle), *shape[stop:])
        for shape, count in zip(x.shapes, counts, strict=True)
    ]
    if None not in x.sizes[stop:] and g.between(0, 2):
        return g.op("Reshape", x, [0] * start + middle + x.sizes[stop:])
    parts = [g.op("Shape", x, end=start)] * (start > 0) + [middle]
    parts += [g.op("Shape", x, start=stop)] if stop < x.rank else []
    return g.op("Reshape", x, g.op("Concat", *parts, axis=0), shapes=shapes)


def shuffle(g, x):
    need(x.rank == 4 and None not in x.sizes[1:] and x.sizes[1] % 2 == 0)
    halves = g.op("Reshape", x, [0, *g.pick([2, -1], [-1, 2]), *x.sizes[2:]])
    return g.op("Reshape", g.op("Transpose", halves, perm=[0, 2, 1, 3, 4]), [0, *x.sizes[1:]])


def blocks(g, x):
    need(x.rank == 4)
    if x.sizes[1] and x.sizes[1] % 4 == 0:
        return g.op("DepthToSpace", x, blocksize=2, mode=g.pick("DCR", "CRD"))
    need(all(n % 2 == 0 for shape in x.shapes for n in shape[2:]))
    return g.op("SpaceToDepth", x, blocksize=2)


def unit_axes(g, x):
    units = [a for a, size in enumerate(x.sizes) if size == 1]
    if units and g.between(0, 2):
        return g.op("Squeeze", x, [g.pick(*units)])
    if g.between(0, 2):
        return g.op("Unsqueeze", x, [g.between(-x.rank - 1, x.rank)])
    return g.op("Flatten", x, axis=g.axis(x))


def repeat(g, x):
    need(x.rank)
    if 1 in x.sizes:
        return g.op("Expand", x, [g.size() if size == 1 else 1 for size in x.sizes])
    return g.op("Tile", x, [g.pick(1, 1, 2) for _ in x.sizes])


def concat(g, x):
    axis = g.axis(x)

    def fits(a, b):
        return len(a) == len(b) and all(a[i] == b[i] for i in range(len(a)) if i != axis % len(a))

    return g.op("Concat", *g.random.sample([x, g.partner(x, fits), g.partner(x, fits)], g.between(2, 3)), axis=axis)


def split(g, x):
    axis = g.axis(x)
    need(all(shape[axis] > 1 for shape in x.shapes))
    cut = x.sizes[axis] and g.pick(None, g.between(1, x.sizes[axis] - 1))
    lengths, options = ([[cut, x.sizes[axis] - cut]], {}) if cut else ([], {"num_outputs": 2})
    first, second = g.op("Split", x, *lengths, axis=axis, outputs=2, **options)
    g.values.append(first)
    return second


def cut(g, x):
    axes = g.axes(x)
    forward = [(g.pick(0, 1, -2, -3), g.pick(2**63 - 1, -1, 2, 4), g.pick(1, 1, 2)) for _ in axes]
    starts, ends, steps = zip(*(g.pick(r, r, r, (-1, -(2**63), g.pick(-1, -2))) for r in forward), strict=True)
    return g.op("Slice", x, starts, ends, axes, steps)


def gather(g, x):
    axis = g.axis(x)
    size = min(shape[axis] for shape in x.shapes)
    return g.op("Gather", x, g.numbers.integers(-size, size, g.pick((), (1,), (g.size(),), (2, 2))), axis=axis)


def reduce(g, x):
    return g.op(g.pick(*REDUCTIONS), x, g.axes(x), keepdims=g.between(0, 1))


def along_axis(g, x):
    kind, axis = g.pick("Softmax", "Softmax", "LogSoftmax", "CumSum"), g.axis(x)
    return g.op(kind, x, axis, reverse=g.between(0, 1)) if kind == "CumSum" else g.op(kind, x, axis=axis)


def norm(g, x):
    need(x.rank > 1)
    kind = g.pick("BatchNormalization", "BatchNormalization", "LayerNormalization", "InstanceNormalization")
    if kind == "LayerNormalization":
        axis = g.pick(-1, -1, g.axis(x))
        return g.op(kind, x, g.noise(*x.sizes[axis:]), g.noise(*x.sizes[axis:]), axis=axis, epsilon=0.01)
    scale, bias, mean, spread = (g.noise(x.sizes[1]) for _ in range(4))
    need(x.rank > 2 or kind == "BatchNormalization")
    return g.op(kind, x, scale, bias, *[mean, abs(spread) + 0.3] * (kind == "BatchNormalization"), epsilon=0.01)


def linear(g, x):
    need(x.rank)
    weight = g.filter(g.size(), x.sizes[-1])
    if x.rank == 2 and g.between(0, 1):
        return g.op("Gemm", x, weight, g.noise(len(weight)), transB=1, alpha=g.pick(1.0, 0.5), beta=g.pick(1.0, 2.0))
    if x.rank > 1 and not g.between(0, 3):
        return g.op("MatMul", g.filter(g.size(), x.sizes[-2]), x)
    return g.op("MatMul", x, weight.T)


def product(g, x):
    need(x.rank > 1)
    y = g.op("Transpose", g.partner(x, tuple.__eq__), perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
    return g.op("Div", g.op("MatMul", *g.pick((x, y), (y, x))), 3.0)


def whole_numbers(g, x):
    """Rounds an input, which is exact on both sides, and computes with the integers."""
    scaled = g.op(g.pick("Mul", "Div"), g.op("Mul", g.op("Round", g.op("Mul", fresh(g, x), 9.0)), 7.0), 14.0)
    whole = g.op("Cast", g.op("Floor", scaled), to=onnx.TensorProto.INT64)
    for _ in range(g.between(1, 3)):
        whole = g.op(g.pick("Add", "Mul", "Div", "Mod", "Max"), whole, g.pick(2, 3, -5))
    return g.op("Add", x, g.op("Sin", g.op("Cast", g.op("Mod", whole, 11), to=FLOAT)))


def rare(g, x):
    kind, axis = g.pick("TopK", "GatherElements", "Trilu", "Pow", "LRN", "Einsum"), g.axis(x)
    least = [min(sizes) for sizes in zip(*x.shapes, strict=True)]
    if kind == "TopK":
        return g.op(kind, x, [g.between(1, least[axis])], axis=axis, largest=g.between(0, 1), outputs=2)[0]
    if kind == "GatherElements":
        return g.op(kind, x, g.numbers.integers(-least[axis], least[axis], least), axis=axis)
    if kind == "Pow":
        return g.op(kind, g.op("Add", g.op("Abs", x), 0.5), g.pick(2.0, 0.5, -0.5, -1.0, 1.3))
    need(x.rank == 4)
    if kind == "Einsum":
        equation = g.pick("abcd,ed->abce", "abcd,ed->aecb", "abcd,ed->cbe")
        return g.op("Einsum", x, g.filter(g.size(), x.sizes[3]), equation=equation)
    return g.op(kind, x, size=3, alpha=0.1) if kind == "LRN" else g.op(kind, x, g.between(-1, 1), upper=g.between(0, 1))


STEPS = [unary, affine, binary, conv] * 4 + [transpose, reshape, pool, concat, linear, norm] * 2
STEPS += [clip, gate, select, resize, pad, pad, shuffle, blocks, unit_axes, repeat, split, cut, gather, reduce]
STEPS += [along_axis, product, whole_numbers, rare, rare, *BLOCKS]


class Case(NamedTuple):
    model: onnx.ModelProto
    feeds: list[dict[str, np.ndarray]]
    io_layout: str
    further_feeds: list[dict[str, np.ndarray]] | None = None  # of a graph with wide-ranging values

    def __repr__(self):
        return f"{self.io_layout} layout, {onnx.printer.to_text(self.model)}"


def random_case(random, steps=STEPS, ending=None):
    g = Draft(random)
    sizes = [g.pick(1, 2, g.size()), *(g.size() for _ in range(g.pick(3, 3, 3, 3, 2, 2, 1, 4)))]
    open_axes = g.pick([], [], [0], [0, 2, 3], [g.between(0, len(sizes) - 1)])
    others = [size + g.between(1, 3) * (axis in open_axes) for axis, size in enumerate(sizes)]
    g.values.append(g.add_input([tuple(sizes), tuple(others)]))
    wanted = g.between(3, 12)
    for _ in range(4 * wanted):
        count = len(g.nodes)
        try:
            g.values.append(g.pick(*steps)(g, g.values[-1] if g.between(0, 3) else g.pick(*g.values)))
        except Unfit:
            del g.nodes[count:]
        if len(g.values) > wanted:
            break
    if len(g.values) == 1:  # no step fits an input that large
        return random_case(random, steps, ending)
    g.values += [ending(g, g.values[-1])] if ending else []
    read = {name for node in g.nodes for name in node.input}
    results = [x for x in g.values[1:] if x.name not in read or not g.between(0, 7)]
    outputs = [helper.make_tensor_value_info(x.name, FLOAT, None) for x in results]
    graph = helper.make_graph(g.nodes, "random", g.inputs, outputs, g.weights.values())
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=10)
    return Case(model, g.feeds, g.pick("onnx", "nhwc"))
