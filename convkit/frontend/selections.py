"""Gives each NonMaxSuppression of a model a result of fixed size, and an output that counts its true rows."""

import onnx

from ..errors import UnsupportedError, UsageError
from .graphs import add_function, default_opset, label, reads, with_graph
from .reader import Model

# The rules have a converter for this function. Its body is what validation runs.
_PADDED = """
<domain: "convkit", opset_import: ["": {opset}]>
PaddedNonMaxSuppression <center_point_box> (boxes, scores, limit, overlap, floor) => (rows, found) {{
    selected = NonMaxSuppression <center_point_box: int = @center_point_box> (boxes, scores, limit, overlap, floor)
    zero = Constant <value = int64[1] {{0}}> ()
    one = Constant <value = int64[1] {{1}}> ()
    two = Constant <value = int64[1] {{2}}> ()
    sizes = Shape(scores)
    batch = Gather(sizes, zero)
    classes = Gather(sizes, one)
    total = Gather(sizes, two)
    is_lower = Less(limit, total)
    each = Where(is_lower, limit, total)
    lists = Mul(batch, classes)
    room = Mul(lists, each)
    selected_sizes = Shape(selected)
    length = Gather(selected_sizes, zero)
    spare = Sub(room, length)
    pads = Concat <axis = 0> (zero, zero, spare, zero)
    padded = Pad(selected, pads)
    rows = Cast <to = 6> (padded)
    found = Cast <to = 6> (length)
}}"""
_OLDEST_OPSET = 11
# What is known to leave a true row unaffected by the rows that pad.
_ROW_BY_ROW = (
    "Add Cast Clip Concat Div Gather GatherND Identity Mul Reshape Slice Split Squeeze Sub Transpose Unsqueeze"
)


def with_padded_selections(model: Model) -> tuple[Model, list[str]]:
    """Pads each selection to a fixed size. Returns the new model, and the names of the outputs that count rows."""
    model = with_graph(model, model.proto.graph)
    graph, make = model.proto.graph, onnx.helper
    nodes, counts, padded = list[onnx.NodeProto](), list[str](), set[str]()
    taken = {name for node in graph.node for name in (*node.input, *node.output)}

    def fresh(name: str) -> str:
        return fresh(f"{name}_") if name in taken else name

    def constant(name: str, value: float) -> str:
        nodes.append(make.make_node("Constant", [], [fresh(name)], value=make.make_tensor("", 1, [1], [value])))
        return fresh(name)

    for node in graph.node:
        if padded.intersection(reads(node)):
            if node.op_type not in _ROW_BY_ROW.split():
                raise UnsupportedError(
                    f"--fixed-nms: the rows that pad a selection would change the result of {label(node)};"
                    " end the model before it with --outputs"
                )
            padded.update(node.output)
        if node.op_type != "NonMaxSuppression":
            nodes.append(node)
            continue
        name, (boxes, scores, limit, overlap, floor) = node.output[0], [*node.input, "", "", ""][:5]
        if not limit or default_opset(model) < _OLDEST_OPSET:
            raise UnsupportedError(f"--fixed-nms: {label(node)} needs a limit, and opset {_OLDEST_OPSET} or later")
        is_last = not any(name in reads(other) for other in graph.node)  # devices lack 64-bit integers
        operands = [boxes, scores, limit, overlap or constant(f"{name}_overlap", 0)]
        operands.append(floor or constant(f"{name}_floor", float("-inf")))
        rows, centred = name if is_last else fresh(f"{name}_rows"), any(x.i for x in node.attribute)
        counts.append(fresh(f"{name}_count"))
        nodes.append(
            make.make_node("PaddedNonMaxSuppression", operands, [rows, counts[-1]], node.name, None, "convkit")
        )
        nodes[-1].attribute.append(make.make_attribute("center_point_box", int(centred)))
        if not is_last:
            nodes.append(make.make_node("Cast", [rows], [name], to=onnx.TensorProto.INT64))
        padded.add(name)
        for value in (value for value in graph.output if value.name == name and is_last):
            value.type.tensor_type.elem_type = onnx.TensorProto.INT32
    if not counts:
        raise UsageError("--fixed-nms: the model's main graph has no NonMaxSuppression")
    for value in (value for value in graph.output if value.name in padded):
        value.type.tensor_type.ClearField("shape")
    copies = [onnx.NodeProto.FromString(node.SerializeToString()) for node in nodes]
    del graph.node[:], graph.value_info[:]
    graph.node.extend(copies)
    graph.output.extend(make.make_tensor_value_info(name, onnx.TensorProto.INT32, [1]) for name in counts)
    add_function(model, _PADDED)
    return model, counts
