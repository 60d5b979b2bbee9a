"""Wraps a decoder in ONNX nodes that give it a cache of fixed size. ONNX Runtime can run the result, for validation."""

import math
from collections.abc import Iterable
from itertools import combinations

import numpy as np
import onnx
from onnx.helper import make_node, make_tensor_value_info

from ..errors import UnsupportedError
from ..frontend.graphs import Port, add_function, cut, default_opset, with_graph
from ..frontend.reader import Model
from ..ir import NUMPY_TYPES, Dim, sizes
from ..ir.pages import release_pages
from .roles import Roles, without_ring_buffers

TOKENS, POSITIONS, LOGITS = "tokens", "input_pos", "logits"
_DOMAIN, _OLDEST_OPSET = "convkit.cache", 13
_HEADING = '<domain: "convkit.cache", opset_import: ["": {opset}]>'
# The rules have a converter for each of these. Their bodies are what validation runs.
_FUNCTIONS = [
    """Step <context> (tokens, input_pos) => (start, positions, ones) {{
        zero = Constant <value = int64[1] {{0}}> ()
        one = Constant <value = int64[1] {{1}}> ()
        positions = Cast <to = 7> (input_pos)
        start = Slice(positions, zero, one)
        length = Shape(positions)
        filled = Add(start, length)
        sizes = Concat <axis = 0> (one, filled)
        ones = ConstantOfShape <value = int64[1] {{1}}> (sizes)
    }}""",
    """Read <axis, to> (cache, start) => (past) {{
        zero = Constant <value = int64[1] {{0}}> ()
        along = Constant <value_int: int = @axis> ()
        axes = Unsqueeze(along, zero)
        filled = Slice(cache, zero, start, axes)
        past = Cast <to: int = @to> (filled)
    }}""",
    """Write <axis> (cache, present) => (updated) {{
        zero = Constant <value = int64[1] {{0}}> ()
        far = Constant <value = int64[1] {{2147483647}}> ()
        along = Constant <value_int: int = @axis> ()
        axes = Unsqueeze(along, zero)
        sizes = Shape(present)
        filled = Gather(sizes, axes)
        rest = Slice(cache, filled, far, axes)
        floats = Cast <to = 1> (present)
        updated = Concat <axis: int = @axis> (floats, rest)
    }}""",
]
_SMALLEST_TIED, _BLOCK_ROWS = 2**16, 256


def with_fixed_cache(model: Model, roles: Roles, context: int, longest: int) -> tuple[Model, list[Port]]:
    """The decoder for up to `longest` tokens at a time, and its inputs. Its outputs are the logits and the caches."""
    if default_opset(model) < _OLDEST_OPSET:
        raise UnsupportedError(f"--context needs a model of opset {_OLDEST_OPSET} or later")
    model = cut(
        _branch(without_ring_buffers(model), roles, has_past=True),
        (),
        [roles.logits, *(cache.present for cache in roles.caches)],
    )
    graph, int32, float32 = model.proto.graph, onnx.TensorProto.INT32, onnx.TensorProto.FLOAT
    declared = {x.name: x for x in graph.input}
    types = {name: x.type.tensor_type.elem_type for name, x in declared.items()}
    start, positions, ones, first_axis = (f"{_DOMAIN}/{name}" for name in ("start", "positions", "ones", "axes"))
    before = [
        make_node("Step", [TOKENS, POSITIONS], [start, positions, ones], domain=_DOMAIN, context=context),
        make_node("Constant", [], [first_axis], value_ints=[0]),
        make_node("Unsqueeze", [positions, first_axis], [f"{positions}/2"]),
    ]
    sources = {port.name: f"{positions}/2" if len(port.shape or ()) == 2 else positions for port in roles.positions}
    sources |= {roles.tokens.name: TOKENS} | ({roles.mask.name: ones} if roles.mask else {})
    before += [make_node("Cast", [x], [name], to=types[name]) for name, x in sources.items() if name in types]
    after = [make_node("Cast", [roles.logits], [f"{_DOMAIN}/{LOGITS}"], to=float32)]
    is_float32 = graph.output[0].type.tensor_type.elem_type == float32
    outputs = [make_tensor_value_info(roles.logits if is_float32 else after[0].output[0], float32, None)]
    length = sizes.symbol("length", 1, longest) if longest > 1 else 1
    ports = [Port(TOKENS, "i32", (1, length)), Port(POSITIONS, "i32", (length,))]
    inputs = [make_tensor_value_info(TOKENS, int32, [1, None]), make_tensor_value_info(POSITIONS, int32, [None])]
    for cache in roles.caches:
        past, updated, shape = cache.past.name, f"{cache.name}/updated", cache.shape(context)
        before.append(make_node("Read", [cache.name, start], [past], domain=_DOMAIN, axis=cache.axis, to=types[past]))
        after.append(make_node("Write", [cache.name, cache.present], [updated], domain=_DOMAIN, axis=cache.axis))
        inputs.append(make_tensor_value_info(cache.name, float32, shape))
        outputs.append(make_tensor_value_info(updated, float32, shape))
        ports.append(Port(cache.name, "f32", tuple(shape)))
    others = [port for port in for_one_sequence(roles.others) if port.name in declared]
    nodes, weights = _with_tied_weights(model)
    inputs += [declared[port.name] for port in others]
    model = with_graph(model, onnx.helper.make_graph([*before, *nodes, *after], graph.name, inputs, outputs, weights))
    for function in _FUNCTIONS:
        add_function(model, _HEADING + function)
    del model.proto.opset_import[1 - len(_FUNCTIONS) :]
    return model, [*ports, *others]


def for_one_sequence(ports: Iterable[Port]) -> list[Port]:
    """The ports with a batch of 1. Other sizes of one name become one symbol, as a decoder's layers have them."""
    symbols: dict[str, Dim] = {}

    def size(axis: int, old: Dim) -> Dim:
        return old if isinstance(old, int) else symbols.setdefault(str(old), sizes.symbol(str(old), 1)) if axis else 1

    return [port._replace(shape=port.shape and tuple(map(size, range(len(port.shape)), port.shape))) for port in ports]


def cross_attention(model: Model, roles: Roles) -> Model:
    """The part of a merged decoder's first step that works out the encoder's keys and values."""
    model = cut(_branch(model, roles, has_past=False), (), list(roles.cross.values()))
    graph, steps = model.proto.graph, {x.name: x for x in (roles.tokens, roles.mask, *roles.positions) if x}
    for port in (steps[x.name] for x in graph.input if x.name in steps):  # which it reads only for the batch size
        one = np.ones([1] * len(port.shape or ()), NUMPY_TYPES[str(port.dtype)])
        graph.initializer.append(onnx.numpy_helper.from_array(one, port.name))
    return cut(model, (), list(roles.cross.values()))


def _branch(model: Model, roles: Roles, has_past: bool) -> Model:
    """A merged decoder with only one of its two branches. Any other model is returned as it is."""
    if roles.switch is None:
        return model
    model, nodes = with_graph(model, model.proto.graph), list[onnx.NodeProto]()
    graph = model.proto.graph
    for node in graph.node:
        if node.op_type != "If" or node.input[0] != roles.switch.name:
            nodes.append(node)
            continue
        [arm] = (x.g for x in node.attribute if x.name == ("then_branch" if has_past else "else_branch"))
        graph.initializer.extend(arm.initializer)
        renamed = ((x.name, name) for x, name in zip(arm.output, node.output, strict=True) if x.name != name)
        nodes += [*arm.node, *(make_node("Identity", [inner], [outer]) for inner, outer in renamed)]
    value = onnx.numpy_helper.from_array(np.full([1] * len(roles.switch.shape or ()), has_past))
    nodes.insert(0, make_node("Constant", [], [roles.switch.name], value=value))
    inputs = [x for x in graph.input if x.name != roles.switch.name]
    return with_graph(model, onnx.helper.make_graph(nodes, graph.name, inputs, graph.output, graph.initializer))


def _with_tied_weights(model: Model) -> tuple[list[onnx.NodeProto], list[onnx.TensorProto]]:
    """The nodes and the weights. Exporters store a tied embedding twice, the second time transposed."""
    graph = model.proto.graph
    tables = {node.input[0] for node in graph.node if node.op_type == "Gather"}
    matrices = [x for x in graph.initializer if len(x.dims) == 2 and math.prod(x.dims) >= _SMALLEST_TIED]
    pairs = (sorted(pair, key=lambda x: x.name not in tables) for pair in combinations(matrices, 2))
    copies = {
        b.name: a.name for a, b in pairs if a.name in tables and b.name not in tables and _is_transpose(model, a, b)
    }
    nodes = [make_node("Transpose", [table], [copy], perm=[1, 0]) for copy, table in copies.items()]
    return [*nodes, *graph.node], [x for x in graph.initializer if x.name not in copies]


def _is_transpose(model: Model, a: onnx.TensorProto, b: onnx.TensorProto) -> bool:
    if a.dims != b.dims[::-1] or a.data_type != b.data_type:
        return False
    rows, columns = model.array(a), model.array(b).T
    is_equal = all(
        np.array_equal(rows[i : i + _BLOCK_ROWS], columns[i : i + _BLOCK_ROWS])
        for i in range(0, len(rows), _BLOCK_ROWS)
    )
    release_pages(rows)
    return is_equal
