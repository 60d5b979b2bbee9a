"""A random ONNX graph under construction."""

import math
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET = 22
FLOAT, BOOL = onnx.TensorProto.FLOAT, onnx.TensorProto.BOOL
RUNS = (0, 1)  # every graph is run at two sets of sizes
UNARY = ["Relu", "Relu", "Sigmoid", "Tanh", "Abs", "Neg", "HardSwish", "HardSigmoid", "LeakyRelu", "Elu", "Erf", "Gelu"]
UNARY += ["Softplus", "Softsign", "Mish", "Identity", "Selu", "Celu", "Sin", "Cos", "Atan", "Asinh"]


class Value(NamedTuple):
    name: str
    shapes: list[tuple[int, ...]]  # in each run
    dtype: int = FLOAT

    @property
    def rank(self):
        return len(self.shapes[0])

    @property
    def sizes(self):
        """None where the runs differ."""
        return [a if a == b else None for a, b in zip(*self.shapes, strict=True)]


class Unfit(Exception):
    """The step that was drawn does not fit its operand."""


def need(condition):
    if not condition:
        raise Unfit


class Draft:
    """`random` is a `random.Random`, or the one that hypothesis steers."""

    def __init__(self, random):
        self.random, self.numbers = random, np.random.default_rng(random.randrange(2**16))
        self.nodes, self.weights, self.inputs, self.values = [], {}, [], []
        self.feeds, self.names = [{}, {}], 0
        self.side = random.choice([None, None, 2, 3, 4, 6])  # equal sizes hide a swapped axis from shape checks

    def pick(self, *options):
        return self.random.choice(options)

    def between(self, low, high, count=None):
        return self.random.randint(low, high) if count is None else [self.between(low, high) for _ in range(count)]

    def size(self):
        return self.side or self.pick(3, 1, 2, 4, 5, 6, 7, 8, 9)

    def axis(self, x):
        need(x.rank)
        return self.between(-x.rank, x.rank - 1)

    def axes(self, x):
        need(x.rank)
        return [a - self.pick(0, x.rank) for a in self.random.sample(range(x.rank), self.between(1, min(x.rank, 3)))]

    def noise(self, *shape, scale=1.0):
        need(None not in shape)
        return np.asarray(scale * self.numbers.standard_normal(shape), np.float32)

    def filter(self, *shape):
        need(None not in shape)
        return self.noise(*shape, scale=math.prod(shape[1:]) ** -0.5)

    def spread_over(self, x):
        """A constant that broadcasts to x."""
        kept = self.pick([], [1], [x.rank - 1], [a for a in range(x.rank) if self.pick(True, False)])
        shape = [(size or 1) if a in kept else 1 for a, size in enumerate(x.sizes)]
        return self.noise(*shape[self.between(0, min([*kept, x.rank])) if x.rank else 0 :])

    def name(self):
        self.names += 1
        return f"t{self.names}"

    def add_input(self, shapes):
        x = Value(self.name(), shapes)
        dims = [a if a == b else f"size_{a}_{b}" for a, b in zip(*shapes, strict=True)]
        self.inputs.append(helper.make_tensor_value_info(x.name, FLOAT, dims))
        for run in RUNS:
            self.feeds[run][x.name] = self.noise(*shapes[run])
        return x

    def operand(self, x):
        if x is None or isinstance(x, Value):
            return x
        array = np.asarray(x, np.float32 if np.asarray(x).dtype.kind == "f" else None)
        weight = numpy_helper.from_array(array, self.name())
        self.weights[weight.name] = weight
        return Value(weight.name, [array.shape] * 2, weight.data_type)

    def op(self, kind, *operands, outputs=1, shapes=None, **attributes):
        """Adds a node, if ONNX's own inference accepts it in both runs."""
        operands, names = [self.operand(x) for x in operands], [self.name() for _ in range(outputs)]
        node = helper.make_node(kind, [x.name if x else "" for x in operands], names, **attributes)
        if shapes:
            results = [Value(name, shapes) for name in names]
        else:
            inferred = [self.inferred(node, [x for x in operands if x], run) for run in RUNS]
            results = [
                Value(name, [tuple(d.dim_value for d in types[name].shape.dim) for types in inferred], kind.elem_type)
                for name, kind in inferred[0].items()
            ]
        need(all(min(s, default=1) > 0 and math.prod(s) < 20_000 and len(s) < 7 for x in results for s in x.shapes))
        self.nodes.append(node)
        return results[0] if outputs == 1 else results

    def inferred(self, node, operands, run):
        types = {x.name: helper.make_tensor_type_proto(x.dtype, x.shapes[run]) for x in operands}
        data = {name: self.weights[name] for name in types if name in self.weights}
        try:
            found = onnx.shape_inference.infer_node_outputs(
                onnx.defs.get_schema(node.op_type, OPSET), node, types, data
            )
        except onnx.shape_inference.InferenceError:
            raise Unfit from None
        return {name: found[name].tensor_type for name in node.output}

    def subgraph(self, inputs, build):
        """The nodes that `build` adds, as a graph of their own. Inputs and results are values."""
        first = len(self.nodes)
        ports = [
            [helper.make_tensor_value_info(x.name, x.dtype, [None] * x.rank) for x in side]
            for side in (inputs, build())
        ]
        nodes, self.nodes = self.nodes[first:], self.nodes[:first]
        return helper.make_graph(nodes, self.name(), *ports)

    def partner(self, x, fits):
        """Another tensor for x to meet: an earlier one if any fits, so that the graph branches and joins."""
        earlier = [y for y in self.values if y is not x and all(map(fits, x.shapes, y.shapes))]
        return self.pick(*earlier) if earlier and self.between(0, 5) else self.pick(unary, affine, fresh)(self, x)


def fresh(g, x):
    return g.add_input(x.shapes)


def unary(g, x):
    return g.op(g.pick(*UNARY), x)


def affine(g, x):
    kind, c = g.pick("Mul", "Add", "Sub", "Div", "Max", "Min", "PRelu"), g.spread_over(x)
    if kind in ("Div", "PRelu"):
        return g.op(kind, x, c + np.sign(c) / 2 if kind == "Div" else c)
    return g.op(kind, *g.pick((x, c), (x, c), (c, x)))
