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


# Ops that every runtime rounds alike, and those that do not round.
IEEE = {"Add", "Sub", "Mul", "Div", "Sqrt", "Reciprocal"}
MOVES = {"Reshape", "Transpose", "Concat", "Split", "Slice", "Gather", "Squeeze", "Unsqueeze", "Flatten", "Identity"}
MOVES |= {"Relu", "Abs", "Neg", "Max", "Min", "Clip", "Where", "Cast", "Round", "Floor", "Ceil", "Sign", "Shape"}
SATURATING = {"Elu", "Tanh"}
LONG_SUMS = ("Reduce", "Global", "Normalization", "Softmax", "CumSum")
LAST_BITS = 2.0**-22


def with_last_bits_changed(model, floats):
    """Each result, and each term of a sum, is off by a rounding or two. What comes out whole stays so."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    nodes = []

    def add(kind, *inputs, **attributes):
        nodes.append(onnx.helper.make_node(kind, inputs, [f"noise {len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def constant(value):
        return add("Constant", value_float=value)

    def noise(x):
        return add("RandomNormalLike", x, scale=LAST_BITS, seed=float(len(nodes)))

    def nudged(x, times):
        return add("Add", x, add("Mul", x, add("Mul", noise(x), times)))

    def drift(node):
        """ONNX Runtime adds term after term, so its error grows with the longest axis."""
        if not any(word in node.op_type for word in LONG_SUMS):
            return constant(1.0)
        longest = add("ReduceMax", add("Cast", add("Shape", node.input[0]), to=onnx.TensorProto.FLOAT), keepdims=0)
        return add("Max", add("Div", longest, constant(32.0)), constant(1.0))

    for node in model.graph.node:
        if node.name.startswith("exact") or node.op_type in MOVES or floats.isdisjoint(node.output):
            nodes.append(node)
            continue
        times = drift(node)
        if node.op_type not in IEEE:
            is_data = [x in floats and (i == 0 or node.op_type == "MatMul") for i, x in enumerate(node.input)]
            node.input[:] = [nudged(x, times) if chosen else x for x, chosen in zip(node.input, is_data, strict=True)]
        nodes.append(node)
        for position, name in [(i, name) for i, name in enumerate(node.output) if name in floats]:
            x = node.output[position] = f"{name} exact"
            if node.op_type in IEEE:
                is_small = add("Less", add("Abs", x), constant(2.0**16))
                y = add("Where", add("And", add("Equal", add("Round", x), x), is_small), x, nudged(x, times))
            else:  # curves are approximations, whose error does not shrink with the result
                y = add("Add", nudged(x, times), noise(x))
            if node.op_type in SATURATING:
                y = add("Where", add("Less", node.input[0], constant(-25.0)), x, y)
            nodes.append(helper.make_node("Identity", [y], [name]))
    for dim in (dim for port in model.graph.input for dim in port.type.tensor_type.shape.dim):
        dim.Clear()  # or ONNX Runtime infers shapes that contradict each other
    graph = onnx.helper.make_graph(nodes, "noisy", model.graph.input, model.graph.output, model.graph.initializer)
    model.graph.CopyFrom(graph)
    model.opset_import[0].version = 21  # the last at which ONNX Runtime draws random numbers
    return model
