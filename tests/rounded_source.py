"""A model that rounds its tensors in the plainest way. Its error tells how much a quantized file may be off."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

_MASK = 1e3  # what lies beyond hides a score, and takes no part in a range


def with_all_outputs(model):
    exposed = onnx.ModelProto.FromString(model.SerializeToString())
    del exposed.graph.output[:]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for node in model.graph.node for name in node.output)
    return exposed


def step_of(arrays, bits):
    return max(abs(x[abs(x) < _MASK]).max(initial=1e-6) for x in arrays) / 2 ** (bits - 1)


def with_rounding_noise(model, traces, weight_bits, activation_bits, random):
    """`traces` has each float tensor's values in all samples. Each draw shifts the grids at random."""
    noisy = onnx.ModelProto.FromString(model.SerializeToString())
    graph = noisy.graph
    settings = {name for node in graph.node if node.op_type in ("Resize", "Pow") for name in node.input[1:]}
    for weight in graph.initializer:
        array = numpy_helper.to_array(weight)
        if array.dtype == np.float32 and array.size > 1 and weight.name not in settings:
            noise = random.uniform(-0.5, 0.5, array.shape) * step_of([array], weight_bits)
            weight.CopyFrom(numpy_helper.from_array(np.float32(array + noise), weight.name))

    def disturbed(name, exact):
        step = step_of(traces[name], activation_bits)
        for suffix, value in (("step", step), ("shift", random.random() * step)):
            graph.initializer.append(numpy_helper.from_array(np.array(value, np.float32), f"{name} {suffix}"))
        chain = [("Add", "shift"), ("Div", "step"), ("Round",), ("Mul", "step"), ("Sub", "shift")]
        names = [exact, *(f"{name} {i}" for i in range(len(chain) - 1)), name]
        for i, (kind, *others) in enumerate(chain):
            yield helper.make_node(kind, [names[i], *(f"{name} {other}" for other in others)], [names[i + 1]])

    nodes = []
    for port in graph.input:
        name, port.name = port.name, f"{port.name} exact"
        nodes += disturbed(name, port.name)
    for node in graph.node:
        names = [name for name in node.output if name in traces]
        node.output[:] = [f"{name} exact" if name in names else name for name in node.output]
        nodes += [node, *(added for name in names for added in disturbed(name, f"{name} exact"))]
    noisy.graph.CopyFrom(helper.make_graph(nodes, "noisy", graph.input, graph.output, graph.initializer))
    return noisy
