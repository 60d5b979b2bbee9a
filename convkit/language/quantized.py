"""Holds an op on quantized tensors to the `quantization` section of the op table."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from ..graph import INTEGER_LIMITS, Op, Quantization, Tensor

if TYPE_CHECKING:
    from .table import OpSpec

_BIAS_SCALE_SLACK = 0.02  # in output steps


def objections(spec: OpSpec, op: Op) -> Iterator[str]:
    """What is wrong with a quantized op. Each check relies on those before it, so read only the first."""
    form = spec.entry.get("quantized")
    if form is None:
        if "any" not in spec.operands.values():  # control flow only hands tensors on
            yield "has no quantized kernel"
        return
    if form.get("reads_codes"):
        return
    data = [(name, tensor) for name, tensor in spec.named(op.inputs) if tensor and spec.operands[name] == "T"]
    if form.get("converts"):
        yield from _conversion(form, data[0][1], op.outputs[0])
        return
    roles = {*form.get("narrow", ()), *form.get("hybrid", ()), *(["bias"] if "bias" in form else ())}
    apart = {name: tensor for name, tensor in data if name in roles}
    activations = [tensor for name, tensor in data if name not in roles]
    dtype = (activations or op.outputs)[0].dtype
    if dtype == "f32" and "hybrid" in form:
        yield from _hybrid(spec, op, apart, activations + op.outputs)
        return
    if dtype not in form["types"]:
        yield f"has no kernel for quantized {dtype}"
    results = [tensor for tensor in op.outputs if "dtype" not in spec.entry or tensor.dtype == dtype]
    for tensor in activations + results:
        yield from _activation(tensor, dtype)
    for name, tensor in apart.items():
        if name != "bias":
            yield from _weights(spec, form, name, tensor, dtype)
    if "bias" in apart:
        yield from _bias(form, activations[0], apart["filter"], apart["bias"], results[0])
    yield from _scales(form, dtype, activations, results)


def _parameters(tensor: Tensor) -> Quantization:
    assert tensor.quantization is not None
    return tensor.quantization


def _pair(tensor: Tensor) -> tuple[float, int]:
    scale, zero_point, *_ = _parameters(tensor)
    return float(np.float32(scale.item())), int(zero_point.item())


def _codes(tensor: Tensor, bits: list[int], per_channel: bool) -> Iterator[str]:
    if tensor.quantization is None:
        yield f"needs a scale for {tensor}"
        return
    scale, zero_point, axis, width = tensor.quantization
    low, high = INTEGER_LIMITS[tensor.dtype] if tensor.dtype != "i16" else (0, 0)
    if not (np.isfinite(scale) & (np.asarray(scale, np.float32) > 0)).all():
        yield f"needs positive scales for {tensor}"
    if ((zero_point < low) | (zero_point > high)).any():
        yield f"needs a zero point {f'from {low} to {high}' if high else 'of 0'} for {tensor}"
    if scale.size > 1 and not per_channel:
        yield f"takes only one scale for {tensor}"
    if scale.size > 1 and tensor.shape[axis:][:1] != (scale.size,):
        yield f"has {scale.size} scales for axis {axis} of {tensor}"
    if width not in bits or (width == 4 and not (tensor.is_constant and tensor.dtype == "i8")):
        yield f"cannot take {tensor} with {width} bits"


def _activation(tensor: Tensor, dtype: str) -> Iterator[str]:
    if tensor.dtype != dtype:
        yield f"cannot mix {tensor.dtype} with quantized {dtype}"
    yield from _codes(tensor, [8], per_channel=False)


def _conversion(form: dict[str, Any], x: Tensor, result: Tensor) -> Iterator[str]:
    for tensor in (x, result):
        if tensor.dtype in form["types"]:
            is_unpacked = result.dtype == "f32"
            yield from _codes(tensor, _widths(form, tensor.dtype), per_channel=is_unpacked and tensor.dtype != "i16")
        elif tensor.dtype != "f32":
            yield f"has no kernel for {tensor.dtype}"
    if {x.dtype, result.dtype} == {"u8", "i16"}:
        yield f"has no kernel from {x.dtype} to {result.dtype}"


def _widths(form: dict[str, Any], dtype: str) -> list[int]:
    return [8, 4] if dtype in form.get("int4", ()) else [8]


def _symmetric(spec: OpSpec, name: str, tensor: Tensor, transposed: bool = False) -> Iterator[str]:
    scale, zero_point, axis, _ = _parameters(tensor)
    wanted = spec.entry["facts"].get("out_axis", -2 if transposed else -1) % len(tensor.shape)
    if zero_point.any():
        yield f"needs a zero point of 0 for {name}"
    if scale.size > 1 and axis % len(tensor.shape) != wanted:
        yield f"needs the scales of {name} along axis {wanted}"


def _weights(spec: OpSpec, form: dict[str, Any], name: str, tensor: Tensor, dtype: str) -> Iterator[str]:
    if tensor.dtype != "i8" and (name in form.get("narrow", ()) or tensor.dtype != dtype):
        yield f"needs {name} as i8, not {tensor.dtype}"
    yield from _codes(tensor, _widths(form, dtype), per_channel="bias" in form)
    if "bias" in form:
        yield from _symmetric(spec, name, tensor)
    elif dtype == "i16" and name in form.get("hybrid", ()) and _pair(tensor)[1]:
        yield f"needs a zero point of 0 for {name}"


def _hybrid(spec: OpSpec, op: Op, apart: dict[str, Tensor], floats: list[Tensor]) -> Iterator[str]:
    form = spec.entry["quantized"]
    ((name, widths),) = form["hybrid"].items()
    weights = apart.pop(name)
    if weights.dtype != "i8" or any(tensor.dtype != "f32" for tensor in (*floats, *apart.values())):
        yield f"needs {name} as i8 and all else as f32 in its hybrid form"
    yield from _codes(weights, widths, per_channel=True)
    yield from _symmetric(spec, name, weights, bool(op.options.get(form.get("transposed_by"))))
    scale, _, _, bits = _parameters(weights)
    cases = ("always", "grouped") if floats[0].shape[-1] != weights.shape[-1] else ("always",)
    if form.get("hybrid_per_channel") in cases and scale.size != floats[-1].shape[-1]:
        yield f"needs a scale for each channel of {name} in its hybrid form"
    if len(floats[-1].shape) > form.get("hybrid_max_rank", math.inf):
        yield f"takes at most {form['hybrid_max_rank']} axes in its hybrid form"
    if form.get("even_int4_rows") and bits == 4 and math.prod(weights.shape[1:]) % 2:
        yield f"needs rows of even length in a {name} of 4 bits"


def _bias(form: dict[str, Any], x: Tensor, weights: Tensor, bias: Tensor, result: Tensor) -> Iterator[str]:
    allowed = dict.fromkeys([form["bias"][x.dtype], *form.get("other_bias", {}).get(x.dtype, [])])
    if bias.dtype not in allowed:
        yield f"needs a bias of {' or '.join(allowed)} for {x.dtype}, not {bias.dtype}"
    if bias.quantization is None or bias.quantization.zero_point.any():
        yield "needs a scale and a zero point of 0 for its bias"
    error = np.abs(_parameters(bias).scale - _pair(x)[0] * _parameters(weights).scale.astype(np.float64))
    if (error > _BIAS_SCALE_SLACK * _pair(result)[0]).any():
        yield "needs the scale of its bias to be that of x times that of the filter"


def _scales(form: dict[str, Any], dtype: str, activations: list[Tensor], results: list[Tensor]) -> Iterator[str]:
    rule = form.get("scale")
    if rule == "same" and len({_pair(tensor) for tensor in activations + results}) > 1:
        yield "needs one scale and zero point for its operands and results"
    if isinstance(rule, dict) and list(_pair(results[0])) != rule[dtype]:
        yield "needs a result with the scale {} and the zero point {}".format(*rule[dtype])
    limit = form.get("gain_below", {}).get(dtype)
    if limit and max(_pair(tensor)[0] for tensor in activations) >= limit * _pair(results[0])[0]:
        yield f"needs the scales of its operands to be less than {limit} times that of its result"
