"""Gives the source model as the user asked for it: cut, and with sizes pinned."""

import contextlib
from collections.abc import Mapping, Sequence
from functools import partial

import onnx

from ..builder import Workspace
from ..errors import UnsupportedError
from ..frontend.checks import check_model
from ..frontend.graphs import Port, cut, input_ports, with_zeros_open
from ..frontend.reader import Model
from ..ir import NUMPY_TYPES, Tensor
from ..language import Rules
from ..lowering import lower

Shapes = Mapping[str, Sequence[int | str]]


def selected(
    model: Model,
    rules: Rules,
    shapes: Shapes,
    dims: Mapping[str, int],
    inputs: Sequence[str],
    outputs: Sequence[str],
) -> tuple[Model, list[Port]]:
    check_model(model.proto)
    choose = partial(_chosen, rules=rules, shapes=shapes, dims=dims, ends=(inputs, outputs))
    if (opened := with_zeros_open(model)) is not model:
        with contextlib.suppress(UnsupportedError):  # a list of no axes, for one, has to be taken at its word
            part, ports = choose(opened)
            lower(part, ports, Workspace(rules))
            return part, ports
    return choose(model)


def _chosen(
    model: Model, rules: Rules, shapes: Shapes, dims: Mapping[str, int], ends: tuple[Sequence[str], Sequence[str]]
) -> tuple[Model, list[Port]]:
    inputs, outputs = ends
    if not inputs and not outputs:
        return model, input_ports(model, shapes, dims)
    part = cut(model, inputs, outputs)
    ports = input_ports(model, {name: shape for name, shape in shapes.items() if name not in inputs}, dims)
    own = {port.name for port in ports}
    inner = [name for name in inputs if name not in own]
    found = _lowered_tensors(model, ports, inner, rules)
    for value in part.proto.graph.input:
        if tensor := found.get(value.name):
            shape = [size if isinstance(size, int) else str(size) for size in tensor.shape]
            dtype = value.type.tensor_type.elem_type or onnx.helper.np_dtype_to_tensor_dtype(NUMPY_TYPES[tensor.dtype])
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(dtype, None if value.name in shapes else shape))
        elif not value.type.tensor_type.elem_type:
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    kept = part.proto.graph.input
    dim_names = {dim.dim_param for value in kept for dim in value.type.tensor_type.shape.dim}
    shapes = {value.name: shapes[value.name] for value in kept if value.name in shapes}
    return part, input_ports(part, shapes, {name: size for name, size in dims.items() if name in dim_names})


def _lowered_tensors(model: Model, ports: list[Port], names: list[str], rules: Rules) -> dict[str, Tensor]:
    """Learns the types and shapes of inner tensors. What leads to them may be just what cannot be converted."""
    with contextlib.suppress(UnsupportedError):
        if names:
            head = cut(model, (), names)
            needed = {value.name for value in head.proto.graph.input}
            graph = lower(head, [port for port in ports if port.name in needed], Workspace(rules)).graph
            return dict(zip(names, graph.outputs, strict=True))
    return {}
