"""The structure of ONNX graphs: which nodes are needed and in what order, cuts, and the signature."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import onnx

from ..errors import ModelError, UsageError, nearest
from ..ir import Dim, Shape, Tensor, sizes
from .reader import Model, type_name

_SMALLEST_LAYER = 1024  # weights
_NO_NAMES = ("", "?", "-1", "None")


class Port(NamedTuple):
    """An input or an output of the model. A cut may leave the type or the shape unknown."""

    name: str
    dtype: str | None
    shape: Shape | None
    scale: float | None = None  # of a quantized one: real = scale * (stored - zero_point)
    zero_point: int = 0

    @classmethod
    def of(cls, name: str, tensor: Tensor) -> "Port":
        parameters = tensor.quantization[:2] if tensor.quantization else ()
        return cls(name, tensor.dtype, tensor.shape, *(part.item() for part in parameters))


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.type == onnx.AttributeProto.GRAPH)


def all_nodes(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def model_nodes(proto: onnx.ModelProto) -> list[onnx.NodeProto]:
    """All nodes of the graph and of the functions, with those of their subgraphs."""
    return [node for body in (proto.graph, *proto.functions) for node in all_nodes(body.node)]


def label(node: onnx.NodeProto) -> str:
    return f"{node.op_type} `{node.name or next(iter(node.output), '')}`"


def nodes_with_8_bit_weights(model: Model) -> list[str]:
    """Their labels. Tiny layers are left out, which no faster kernel would speed up."""
    graph = model.proto.graph
    graphs = [graph, *(x.g for node in all_nodes(graph.node) for x in node.attribute if x.HasField("g"))]
    is_8_bit = (onnx.TensorProto.INT8, onnx.TensorProto.UINT8)
    tensors = (x for part in graphs for x in part.initializer if x.data_type in is_8_bit)
    weights = {x.name for x in tensors if math.prod(x.dims) >= _SMALLEST_LAYER}
    return [label(node) for node in all_nodes(graph.node) if not weights.isdisjoint(node.input)]


def constant_names(graph: onnx.GraphProto) -> set[str]:
    return {tensor.name for tensor in graph.initializer} | {t.values.name for t in graph.sparse_initializer}


def reads(node: onnx.NodeProto) -> list[str]:
    """The names that a node needs from its graph, with those that its subgraphs capture."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        own = {*constant_names(graph), *(x.name for x in graph.input), *(x for n in graph.node for x in n.output)}
        wanted = [*(name for inner in graph.node for name in reads(inner)), *(x.name for x in graph.output)]
        names += [name for name in wanted if name not in own]
    return names


def needed_nodes(
    nodes: Sequence[onnx.NodeProto], given: Collection[str], outputs: Sequence[str]
) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes that lead from `given` to `outputs`, in running order and else as written, and all that is read."""
    nodes = list(nodes)
    producer = {name: i for i, node in enumerate(nodes) for name in node.output if name and name not in given}
    needs: dict[int, list[int]] = {}
    read, pending = set(outputs), [producer[name] for name in outputs if name in producer]
    while pending:
        if (i := pending.pop()) not in needs:
            names = reads(nodes[i])
            read.update(names)
            needs[i] = [producer[name] for name in names if name in producer]
            pending += needs[i]
    ordered: dict[int, None] = {}
    entered: set[int] = set()
    pending = sorted(needs, reverse=True)
    while pending:
        i = pending[-1]
        waiting = [earlier for earlier in needs[i] if earlier not in ordered]
        if waiting and i in entered:
            raise ModelError(f"the model has a cycle through {label(nodes[i])}")
        entered.add(i)
        pending += waiting
        if not waiting:
            ordered[pending.pop()] = None
    return [nodes[i] for i in ordered], read


def cut(model: Model, inputs: Sequence[str], outputs: Sequence[str]) -> Model:
    """The part of the model between some tensors. Its own inputs stay where they are still needed."""
    graph = model.proto.graph
    declared = {value.name: value for value in (*graph.value_info, *graph.output, *graph.input)}
    names = {*declared, *constant_names(graph), *(name for node in graph.node for name in node.output)}
    for name in (*inputs, *outputs):
        if name not in names:
            raise UsageError(f"the model has no tensor `{name}`{nearest(name, names)}")
    outputs = outputs or [value.name for value in graph.output]
    nodes, read = needed_nodes(graph.node, inputs, outputs)
    if unused := [name for name in inputs if name not in read]:
        raise UsageError(f"no output depends on `{unused[0]}`")
    kept = [x.name for x in graph.input if x.name in read and x.name not in {*inputs, *constant_names(graph)}]

    def described(names: Sequence[str]) -> list[onnx.ValueInfoProto]:
        return [declared.get(name) or onnx.ValueInfoProto(name=name) for name in names]

    weights = [tensor for tensor in graph.initializer if tensor.name in read and tensor.name not in inputs]
    sparse = [tensor for tensor in graph.sparse_initializer if tensor.values.name in read]
    part = onnx.helper.make_graph(
        nodes, graph.name, described([*inputs, *kept]), described(outputs), weights, sparse_initializer=sparse
    )
    return with_graph(model, part)


def with_graph(model: Model, graph: onnx.GraphProto) -> Model:
    source = model.proto
    proto = onnx.ModelProto(
        ir_version=max(source.ir_version, 4), opset_import=source.opset_import, functions=source.functions, graph=graph
    )
    return replace(model, proto=proto)


def default_opset(model: Model) -> int:
    return max((x.version for x in model.proto.opset_import if x.domain in ("", "ai.onnx")), default=0)


def add_function(model: Model, text: str) -> None:
    """Adds a function in ONNX's text format, where `{opset}` stands for the model's opset."""
    function = onnx.parser.parse_function(text.format(opset=default_opset(model)))
    model.proto.functions.append(function)
    model.proto.opset_import.add(domain=function.domain, version=1)
    model.proto.ir_version = max(model.proto.ir_version, 8)


def _size_name(value: onnx.ValueInfoProto, axis: int) -> str:
    name = value.type.tensor_type.shape.dim[axis].dim_param
    return f"{value.name}[{axis}]" if name in _NO_NAMES else str(name)


def open_sizes(inputs: Iterable[onnx.ValueInfoProto]) -> set[str]:
    """By the names that messages give them, and that `--dim` takes."""
    dims = ((value, axis, dim) for value in inputs for axis, dim in enumerate(value.type.tensor_type.shape.dim))
    return {_size_name(value, axis) for value, axis, dim in dims if not dim.HasField("dim_value") or dim.dim_value <= 0}


def port_of(value: onnx.ValueInfoProto, pinned: Mapping[str, int]) -> Port:
    """Describes an input or output. Each open axis gets its own symbol: exporters give one name to unequal sizes."""
    kind = value.type.WhichOneof("value")
    if kind not in (None, "tensor_type"):
        what = kind.removesuffix("_type")
        raise ModelError(f"`{value.name}` is a {what}, and the inputs and outputs of a TFLite file are tensors")
    tensor = value.type.tensor_type

    def size(axis: int, dim: onnx.TensorShapeProto.Dimension) -> Dim:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return dim.dim_value
        name = _size_name(value, axis)
        return pinned[name] if name in pinned else sizes.symbol(name)

    shape = tuple(size(axis, dim) for axis, dim in enumerate(tensor.shape.dim)) if tensor.HasField("shape") else None
    return Port(value.name, type_name(tensor.elem_type) if tensor.elem_type else None, shape)


def with_zeros_open(model: Model) -> Model:
    """Makes input sizes of 0 open. Some exporters mean that, and ONNX Runtime would take the 0 at its word."""

    def zeros(graph: onnx.GraphProto, *others: onnx.ValueInfoProto) -> list[onnx.TensorShapeProto.Dimension]:
        dims = (dim for value in (*graph.input, *others) for dim in value.type.tensor_type.shape.dim)
        return [dim for dim in dims if dim.HasField("dim_value") and dim.dim_value == 0]

    if zeros(model.proto.graph):
        model = with_graph(model, model.proto.graph)
        graph = model.proto.graph
        for dim in zeros(graph, *graph.output, *graph.value_info):
            dim.ClearField("dim_value")
    return model


def input_ports(model: Model, shapes: Mapping[str, Sequence[int | str]], dims: Mapping[str, int]) -> list[Port]:
    """The model's inputs with sizes pinned. A weight that is also listed as an input is a weight."""
    graph, weights = model.proto.graph, constant_names(model.proto.graph)
    values = {value.name: value for value in graph.input if value.name not in weights}
    dim_names = open_sizes(values.values()) | {
        size for shape in shapes.values() for size in shape if isinstance(size, str)
    }
    shapeless = tuple(f"{name}[" for name, value in values.items() if not value.type.tensor_type.HasField("shape"))
    for name in shapes.keys() - values.keys():
        raise UsageError(f"the model has no input `{name}`{nearest(name, values) or f'; it has {list(values)}'}")
    for name in (name for name in dims if name not in dim_names and not name.startswith(shapeless)):
        others = f"; there are {sorted(dim_names)}" if dim_names else "; all sizes are fixed, so leave out --dim"
        raise UsageError(f"no input has a size `{name}`{nearest(name, dim_names) or others}")
    found: dict[str, set[int]] = {}
    for name, shape in shapes.items():
        tensor = values[name].type.tensor_type
        names = (_size_name(values[name], axis) for axis in range(len(tensor.shape.dim)))
        declared = [
            dim.dim_value if dim.dim_value > 0 else dims.get(own, own)
            for own, dim in zip(names, tensor.shape.dim, strict=True)
        ]
        pairs = list(zip(declared, shape, strict=False))
        is_of_other_rank = tensor.HasField("shape") and len(shape) != len(declared)
        if is_of_other_rank or any(isinstance(own, int) and 0 < own != size for own, size in pairs):
            raise UsageError(f"the shape {list(shape)} does not fit the input `{name}`, which is {declared}")
        for own, size in pairs:
            if isinstance(own, str) and isinstance(size, int):
                found.setdefault(own, set()).add(size)
    # A shape pins its named sizes in the other inputs too, unless it shows that a name stands for several.
    pinned = {name: min(given) for name, given in found.items() if len(given) == 1} | dict(dims)

    def shaped(shape: Sequence[int | str]) -> Shape:
        return tuple(pinned.get(size, sizes.symbol(size)) if isinstance(size, str) else size for size in shape)

    ports = [port_of(value, pinned) for value in values.values()]
    return [port._replace(shape=shaped(shapes[port.name])) if port.name in shapes else port for port in ports]
