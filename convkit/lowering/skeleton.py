"""A converter for a node that has none, with all but its `emit` filled in."""

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from ..ir import Tensor
from ..language import signatures

_LISTED = 16  # elements: a larger constant gets random values, and a longer attribute is cut
_OPEN_SIZE = 2


def skeleton(node: onnx.NodeProto, opset: int, operands: Sequence[Any]) -> list[str]:
    """The lines of one item of `converters`. An operand is anything but a tensor if its producer failed too."""
    op = signatures.op_name(node.domain, node.op_type)
    given = {a.name: _attribute(signatures.plain_attribute(a)) for a in node.attribute if not a.ref_attr_name}
    lines, signature = [f"- op: {_text(op)}"], signatures.signature(op, opset)
    if signature is None:
        declared = {"inputs": _names("X", len(node.input)), "outputs": _names("Y", len(node.output))}
        signature = signatures.declared(declared)
        lines.append(f"  inputs: {flow(declared['inputs'])}")
        if given:
            lines.append(f"  attributes: {flow(dict.fromkeys(given))}  # each with its default, if it has one")
        lines.append(f"  outputs: {flow(declared['outputs'])}")
    else:
        newest = signatures.signature(op) or signature
        lines += [f"  # {line}" for line in signatures.describe(newest)]
        given |= {"opset": opset} if newest.since > opset else {}
        given |= {"output_count": len(node.output)} if len(signature.outputs) > 1 or len(node.output) > 1 else {}
    example: dict[str, Any] = {}
    for position, (name, operand) in enumerate(zip(node.input, operands, strict=True)):
        for formal in signature.inputs[position : position + 1] or signature.inputs[-1:] if name else ():
            value = _tensor(operand)
            example[formal.name] = [*example.get(formal.name, []), value] if formal.is_variadic else value
    is_guessed = any(name and not isinstance(x, Tensor) for name, x in zip(node.input, operands, strict=True))
    remark = "  # some shapes are guesses" if is_guessed else ""
    if any(len(values) > _LISTED for a in node.attribute for values in (a.ints, a.floats, a.strings)):
        remark += f"  # lists are cut to {_LISTED} items"
    lines += ["  emit: TODO", "  examples:", f"    - {flow(example | given)}{remark}"]
    if signature.schema is None:
        known = dict.fromkeys(example, "f32[2] = [-1, 2]") | given
        known |= {output.name: "f32[2] = [TODO, TODO]" for output in signature.outputs}
        lines.append(f"    - {flow(known)}  # nothing else runs this op, so state a result")
    return lines


def flow(value: Any) -> str:
    """A value as one line of YAML."""
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_text(key)}: {flow(item)}' for key, item in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(flow, value))}]"
    if isinstance(value, float | np.floating):
        return str(value).replace("inf", ".inf")
    return _text(value) if isinstance(value, str) else json.dumps(value)


def _text(text: str) -> str:
    is_plain = re.fullmatch(r"[A-Za-z_][\w.]*", text, re.ASCII) and text.lower() not in ("true", "false", "null")
    return text if is_plain else json.dumps(text)


def _names(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}{i + 1}" for i in range(count)]


def _tensor(tensor: Any) -> str:
    if not isinstance(tensor, Tensor):
        return "f32[2, 3]"
    symbols = [size for size in dict.fromkeys(tensor.shape) if not isinstance(size, int)]
    names = {size: str(size) if str(size).isidentifier() else f"n{i}" for i, size in enumerate(symbols)}
    sizes = ", ".join(f"{names[size]}={_OPEN_SIZE}" if size in names else str(size) for size in tensor.shape)
    text = f"{'const ' if tensor.is_constant else ''}{tensor.dtype}[{sizes}]"
    is_listed = tensor.is_constant and 0 < int(tensor.count) <= _LISTED
    return f"{text} = [{', '.join(str(x).lower() for x in tensor.data.flat)}]" if is_listed else text


def _attribute(value: Any) -> Any:
    if isinstance(value, list):
        return [_attribute(item) for item in value[:_LISTED]]
    if isinstance(value, onnx.GraphProto):
        return " ".join(onnx.printer.to_text(value).split())
    if isinstance(value, float):
        return np.float32(value)  # so that it prints as it was written
    if isinstance(value, onnx.TensorProto):
        return f"{onnx.helper.tensor_dtype_to_np_dtype(value.data_type)}{list(value.dims)}"
    return value if isinstance(value, int | str) else None
