"""Converts generated graphs of 1,000 to 100,000 nodes."""

from pathlib import Path

import numpy as np
from measuring import apart, convert, print_heading, print_row, scratch

CHANNELS, WIDTH = 4, 50


def add_arguments(parser):
    parser.add_argument("--nodes", type=int, action="append", metavar="N", help="default: 1000, 10000 and 100000")
    parser.add_argument("--graph", action="append", choices=GRAPHS, help="take only these kinds of graph")


class Network:
    """Every tensor has one shape, every weight is a new one, and values neither grow nor die away."""

    def __init__(self):
        import onnx

        self.onnx, self.graph, self.random = onnx, onnx.GraphProto(name="graph"), np.random.default_rng(0)

    def node(self, op, *inputs, **attributes):
        name = f"t{len(self.graph.node)}"
        self.graph.node.append(self.onnx.helper.make_node(op, inputs, [name], **attributes))
        return name

    def weight(self, array):
        name = f"w{len(self.graph.initializer)}"
        self.graph.initializer.append(self.onnx.numpy_helper.from_array(array.astype(np.float32), name))
        return name

    def shifted(self, x):
        return self.node("Add", x, self.weight(self.random.normal(0, 0.5, (CHANNELS, 1, 1))))

    def convolved(self, x):
        kernel, bias = self.random.normal(0, 0.1, (CHANNELS, CHANNELS, 3, 3)), self.random.normal(0, 1, CHANNELS)
        return self.node("Conv", x, self.weight(kernel), self.weight(bias), pads=[1] * 4)

    def save(self, path, outputs, shape, output_shape=None):
        helper = self.onnx.helper
        self.graph.input.append(helper.make_tensor_value_info("x", self.onnx.TensorProto.FLOAT, shape))
        shape = output_shape or shape
        self.graph.output.extend(helper.make_tensor_value_info(y, self.onnx.TensorProto.FLOAT, shape) for y in outputs)
        model = helper.make_model(self.graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
        self.onnx.save(model, path)


def residual_layer(net, lanes):
    """Each lane adds a convolution of its neighbour to itself."""
    lanes = lanes if len(lanes) > 1 else lanes * WIDTH
    branches = [net.node("Relu", net.convolved(x)) for x in [*lanes[1:], lanes[0]]]
    return [net.node("Tanh", net.node("Add", x, branch)) for x, branch in zip(lanes, branches, strict=True)]


# Each adds a layer to a list of tensors.
GRAPHS = {
    "elementwise": lambda net, x: [net.node("Tanh", net.shifted(*x))],
    "transposes": lambda net, x: [net.node("Tanh", net.shifted(net.node("Transpose", *x, perm=[0, 2, 3, 1])))],
    "convolutions": lambda net, x: [net.node("Relu", net.convolved(*x))],
    "residual": residual_layer,
}


def generate(kind, nodes, path):
    net, tensors = Network(), ["x"]
    while len(net.graph.node) < nodes:
        tensors = GRAPHS[kind](net, tensors)
    net.save(path, tensors, [1, *[CHANNELS] * 3])


def run(options):
    counts = options.nodes or [1_000, 10_000, 100_000]
    print_heading("Scaling: seconds / peak MB", ["Graph", *(f"{count:,} nodes" for count in counts)])
    for kind in options.graph or GRAPHS:
        costs = []
        for count in counts:
            with scratch() as folder:
                apart(generate, kind, count, model := Path(folder, "model.onnx"))
                costs.append(convert(model, model.with_suffix(".tflite"), repeats=options.repeats))
        print_row(kind, *costs)
