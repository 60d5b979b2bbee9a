"""Turns the examples in rules into arrays and small models."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx

from ..errors import RuleError, nearest
from ..ir import NUMPY_TYPES, Array
from ..language import signatures
from ..language.converters import OUTPUT_COUNT, Converter
from ..language.specs.parsing import Entry

# Like `f32[2, n=3]`, `const i64[4] in 0..9` or `f32[2] = [1, inf]`.
ARRAY = re.compile(r"(const )?(\w+)\[([^\]]*)\](?: in (\S+?)\.\.(\S+)| = (.+))?", re.DOTALL)
_LARGEST_EXAMPLE = 2**24  # elements
_NEWEST_OPSET = 24  # of those that ONNX Runtime runs; an example may ask for a later one


class Operand(NamedTuple):
    array: Array
    shape: list[int | str] | None  # as the model declares it; None for a constant


class Example(NamedTuple):
    model: onnx.ModelProto
    data: dict[str, Array]  # the inputs, and the outputs if the example states them

    @property
    def empty_shapes(self) -> dict[str, list[int | str]]:
        """Of the inputs with a size of 0, which would count as open unless it is pinned."""
        dims = {x.name: x.type.tensor_type.shape.dim for x in self.model.graph.input}
        shapes = {name: [dim.dim_param or dim.dim_value for dim in shape] for name, shape in dims.items()}
        return {name: shape for name, shape in shapes.items() if 0 in shape}


def build_example(converter: Converter, entry: Entry) -> Example:
    try:
        return _built(converter, entry)
    except (ValueError, TypeError, onnx.shape_inference.InferenceError) as error:
        raise RuleError(f"it is not a valid node: {error}") from None


def _built(converter: Converter, entry: Entry) -> Example:
    entry, op = dict(entry), converter.op
    domain, _, op_type = op.rpartition(".")
    newest = 1 if domain else max(_NEWEST_OPSET, converter.versions[-1].since)
    opset = entry.pop("opset", min(converter.until, max(newest, converter.since)))
    if not isinstance(opset, int):
        raise ValueError("`opset` must be a whole number")
    graph = onnx.GraphProto(name="example")
    random, data = np.random.default_rng(0), {}

    def add(name: str, operand: Operand) -> str:
        if operand.shape is None:
            graph.initializer.append(onnx.numpy_helper.from_array(operand.array, name))
        else:
            element_type = onnx.helper.np_dtype_to_tensor_dtype(operand.array.dtype)
            graph.input.append(onnx.helper.make_tensor_value_info(name, element_type, operand.shape))
            data[name] = operand.array
        return name

    if "graph" in entry:
        nodes = _parsed(f"example () => ({entry.pop('outputs', 'y')}) {{ {entry.pop('graph')} }}")
        graph.node.extend(nodes.node)
        outputs = [value.name for value in nodes.output]
        for name, value in entry.items():
            add(name, operand_of(value, None, random))
    else:
        signature = converter.version_at(opset)
        if signature.schema is None and not converter.is_private:  # the cache leaves out the schema
            signature = signatures.signature(converter.op, signature.since) or signature
        inputs = _inputs(signature, entry, add, random)
        formals = signature.first_outputs(entry.pop(OUTPUT_COUNT, signature.usual_output_count))
        outputs = [f"{p.name}_{i}" if p.is_variadic or p.name in inputs else p.name for i, p in enumerate(formals)]
        data |= {
            name: operand_of(entry.pop(name), None, random).array
            for name in outputs
            if name in entry and name not in signature.attributes
        }
        graph.node.append(onnx.helper.make_node(op_type, inputs, outputs, domain=domain))
        graph.node[0].attribute.extend(_attribute(signature, name, value, random) for name, value in entry.items())
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    opsets = [onnx.helper.make_opsetid(*pair) for pair in ({"": _NEWEST_OPSET} | {domain: opset}).items()]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)
    for output, inferred in zip(model.graph.output, onnx.shape_inference.infer_shapes(model).graph.output, strict=True):
        if inferred.type.tensor_type.elem_type:
            output.type.tensor_type.elem_type = inferred.type.tensor_type.elem_type
    return Example(model, data)


def _inputs(
    signature: signatures.Signature,
    entry: dict[str, Any],
    add: Callable[[str, Operand], str],
    random: np.random.Generator,
) -> list[str]:
    """Adds the node's inputs to the graph, and takes them out of `entry`."""
    names, types = [], dict[str, str]()
    for formal in signature.inputs:
        if formal.name not in entry:
            names.append("")
            continue
        value = entry.pop(formal.name)
        for i, item in enumerate(value if formal.is_variadic else [value]):
            operand = operand_of(item, formal.only_type or types.get(formal.type_variable), random)
            if formal.type_variable and not formal.is_variadic:
                types.setdefault(formal.type_variable, operand.array.dtype.name)
            names.append(add(f"{formal.name}_{i}" if formal.is_variadic else formal.name, operand))
    while names and not names[-1]:
        names.pop()
    return names


def _attribute(
    signature: signatures.Signature, name: str, value: Any, random: np.random.Generator
) -> onnx.AttributeProto:
    if name not in signature.attributes:
        allowed = [*signature.attributes, *(formal.name for formal in signature.inputs)]
        hint = nearest(name, allowed) or f"; it has {', '.join(allowed)}"
        raise RuleError(f"the op has no input or attribute `{name}` in this opset{hint}")
    kinds = onnx.AttributeProto
    kind = int(signature.schema.attributes[name].type) if signature.schema else None
    if kind == kinds.GRAPH:
        value = _parsed(value)
    elif kind == kinds.TENSOR:
        value = onnx.numpy_helper.from_array(operand_of(value, None, random).array)
    elif kind in (kinds.FLOAT, kinds.FLOATS):
        value = np.array(value, float).tolist()
    return onnx.helper.make_attribute(name, value, attr_type=kind)


def _parsed(text: str) -> onnx.GraphProto:
    try:
        return onnx.parser.parse_graph(text)
    except onnx.parser.ParseError as error:
        cause = " ".join(error.args[0].decode(errors="replace").split())
        raise RuleError(f"this is not a graph in ONNX's text syntax: {cause}") from None


def operand_of(value: object, dtype: str | None, random: np.random.Generator) -> Operand:
    try:
        if not isinstance(value, str):
            array = np.array(value)
            default = {"f": "f32", "b": "bool"}.get(array.dtype.kind, "i64") if array.size else "i64"
            return Operand(array.astype(_numpy_type(dtype or default)), None)
        if (parts := ARRAY.fullmatch(value.strip())) is None:
            raise ValueError("write it like `f32[2, n=3]`, `const i64[4] in 0..9` or `f32[2] = [1, inf]`")
        is_constant, type_name, axes, low, high, listed = parts.groups()
        named = [axis.strip().rpartition("=") for axis in axes.split(",") if axis.strip()]
        if not all(size.strip().isdecimal() for *_, size in named):
            raise ValueError("each axis needs a number, and a symbolic one is written like `n=3`")
        shape, kind = [int(size) for *_, size in named], _numpy_type(type_name)
        if np.prod(shape, dtype=float) > _LARGEST_EXAMPLE:
            raise ValueError(f"an example may have at most {_LARGEST_EXAMPLE:,} elements")
        is_whole = kind.kind in "iub" or "int" in kind.name
        if listed:
            words = re.findall(r"[^\s,\[\]]+", listed.replace("true", "1").replace("false", "0"))
            array = np.array([int(word) if is_whole else float(word) for word in words], object).reshape(shape)
        elif is_whole:
            least, most = (0, 1) if kind.kind == "b" else (0, 19) if kind.name[0] == "u" else (-9, 9)
            array = random.integers(
                int(low or least), int(high or most), shape, np.uint64 if kind.kind == "u" else int, True
            )
        else:
            array = random.uniform(float(low), float(high), shape) if low else random.standard_normal(shape)
        array = np.asarray(array, kind if kind.kind != "V" else np.float32).astype(kind)
        return Operand(array, None if is_constant else [name or int(size) for name, _, size in named])
    except (ValueError, TypeError, OverflowError) as error:
        raise RuleError(f"`{value}` is not a tensor: {error}") from None


def _numpy_type(name: str) -> np.dtype[Any]:
    return NUMPY_TYPES[name] if name in NUMPY_TYPES else np.dtype(name)
