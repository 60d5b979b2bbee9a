"""Says why the runtime would refuse an op: for its type, its rank, or its quantization parameters."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ...ir import INTEGER_LIMITS, Op, Quantization, Tensor
from .ops import OpSpec
from .quantization import QuantizationSpec

_BIAS_SCALE_SLACK = 0.02  # in output steps


def why_illegal(spec: OpSpec, op: Op) -> str | None:
    if dtype := unsupported_type(spec, op):
        return f"{spec.name} has no kernel for {dtype}"
    if spec.max_rank is not None and any(len(x.shape) > spec.max_rank for x in (*op.inputs, *op.outputs) if x):
        return f"{spec.name} takes at most {spec.max_rank} axes"
    if op.is_quantized and (fault := next(_quantization_faults(spec, op), None)):
        return f"{spec.name} {fault}"
    return None


def unsupported_type(spec: OpSpec, op: Op) -> str | None:
    """The op's data type, if that is not quantized and the runtime has no kernel for it."""
    if spec.types is None or op.is_quantized:
        return None
    data = spec.data_inputs(op.inputs)
    return data[0].dtype if data and data[0].dtype not in spec.types else None


def _quantization_faults(spec: OpSpec, op: Op) -> Iterator[str]:
    """What is wrong with a quantized op. Each check relies on those before it, so read only the first."""
    form = spec.quantized
    if not form.has_kernel:
        if "any" not in spec.operands.values():  # control flow only hands tensors on
            yield "has no quantized kernel"
        return
    if form.reads_codes:
        return
    data = [(name, tensor) for name, tensor in spec.named(op.inputs) if tensor and spec.operands[name] == "T"]
    if form.converts:
        yield from _conversion(form, data[0][1], op.outputs[0])
        return
    roles = {*form.narrow, *form.hybrid, *(["bias"] if form.bias else ())}
    apart = {name: tensor for name, tensor in data if name in roles}
    activations = [tensor for name, tensor in data if name not in roles]
    dtype = (activations or op.outputs)[0].dtype
    if dtype == "f32" and form.hybrid:
        yield from _hybrid(spec, op, apart, activations + op.outputs)
        return
    if dtype not in form.types:
        yield f"has no kernel for quantized {dtype}"
    results = [tensor for tensor in op.outputs if not spec.sets_result_type or tensor.dtype == dtype]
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


def _parameter_faults(tensor: Tensor, bits: Sequence[int], per_channel: bool) -> Iterator[str]:
    if tensor.quantization is None:
        yield f"needs a scale for {tensor}"
        return
    scale, zero_point, axis, width, block = tensor.quantization
    if block:
        yield f"cannot take {tensor} in blocks"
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
    yield from _parameter_faults(tensor, [8], per_channel=False)


def _conversion(form: QuantizationSpec, x: Tensor, result: Tensor) -> Iterator[str]:
    for tensor in (x, result):
        if tensor.dtype in form.types:
            per_channel = result.dtype == "f32" and tensor.dtype != "i16"
            yield from _parameter_faults(tensor, _widths(form, tensor.dtype), per_channel)
        elif tensor.dtype != "f32":
            yield f"has no kernel for {tensor.dtype}"
    if {x.dtype, result.dtype} == {"u8", "i16"}:
        yield f"has no kernel from {x.dtype} to {result.dtype}"


def _widths(form: QuantizationSpec, dtype: str) -> list[int]:
    return [8, 4] if dtype in form.int4 else [8]


def _symmetric(spec: OpSpec, name: str, tensor: Tensor, transposed: bool = False) -> Iterator[str]:
    scale, zero_point, axis, *_ = _parameters(tensor)
    wanted = spec.weight_axis("out_axis", -2 if transposed else -1) % len(tensor.shape)
    if zero_point.any():
        yield f"needs a zero point of 0 for {name}"
    if scale.size > 1 and axis % len(tensor.shape) != wanted:
        yield f"needs the scales of {name} along axis {wanted}"


def _weights(spec: OpSpec, form: QuantizationSpec, name: str, tensor: Tensor, dtype: str) -> Iterator[str]:
    if tensor.dtype != "i8" and (name in form.narrow or tensor.dtype != dtype):
        yield f"needs {name} as i8, not {tensor.dtype}"
    yield from _parameter_faults(tensor, _widths(form, dtype), per_channel=bool(form.bias))
    if form.bias:
        yield from _symmetric(spec, name, tensor)
    elif dtype == "i16" and name in form.hybrid and _pair(tensor)[1]:
        yield f"needs a zero point of 0 for {name}"


def _hybrid(spec: OpSpec, op: Op, apart: dict[str, Tensor], floats: list[Tensor]) -> Iterator[str]:
    form = spec.quantized
    ((name, widths),) = form.hybrid.items()
    weights = apart.pop(name)
    if weights.dtype != "i8" or any(tensor.dtype != "f32" for tensor in (*floats, *apart.values())):
        yield f"needs {name} as i8 and all else as f32 in its dynamic-range kernel"
    if weights.quantization and weights.quantization.block and form.block_size:
        yield from _blocks(form, name, weights)
        return
    yield from _parameter_faults(weights, widths, per_channel=True)
    yield from _symmetric(spec, name, weights, bool(form.transposed_by and op.options[form.transposed_by]))
    scale, _, _, bits, _ = _parameters(weights)
    cases = ("always", "grouped") if floats[0].shape[-1] != weights.shape[-1] else ("always",)
    if form.hybrid_per_channel in cases and scale.size != floats[-1].shape[-1]:
        yield f"needs a scale for each channel of {name} in its dynamic-range kernel"
    if form.hybrid_max_rank is not None and len(floats[-1].shape) > form.hybrid_max_rank:
        yield f"takes at most {form.hybrid_max_rank} axes in its dynamic-range kernel"
    if form.even_int4_rows and bits == 4 and math.prod(weights.shape[1:]) % 2:
        yield f"needs rows of even length in a {name} of 4 bits"


def _blocks(form: QuantizationSpec, name: str, weights: Tensor) -> Iterator[str]:
    scale, zero_point, _, bits, block = _parameters(weights)
    if bits != 4 or not weights.is_constant or zero_point.any():
        yield f"takes blocks only in a constant {name} of 4 bits without zero points"
    if block % 2 or scale.ndim != 2 or weights.shape != (len(scale), scale.shape[1] * block):
        yield f"needs each row of {name} to be whole blocks of an even size"
    if len(scale) < form.fewest_block_rows:
        yield f"needs at least {form.fewest_block_rows} rows in a {name} with blocks"
    if form.bias and not scale.min(initial=1) > 0:  # a lookup takes any
        yield f"needs positive scales for {weights}"


def _bias(form: QuantizationSpec, x: Tensor, weights: Tensor, bias: Tensor, result: Tensor) -> Iterator[str]:
    allowed = dict.fromkeys([form.bias[x.dtype], *form.other_bias.get(x.dtype, [])])
    if bias.dtype not in allowed:
        yield f"needs a bias of {' or '.join(allowed)} for {x.dtype}, not {bias.dtype}"
    if bias.quantization is None or bias.quantization.zero_point.any():
        yield "needs a scale and a zero point of 0 for its bias"
    error = np.abs(_parameters(bias).scale - _pair(x)[0] * _parameters(weights).scale.astype(np.float64))
    if (error > _BIAS_SCALE_SLACK * _pair(result)[0]).any():
        yield "needs the scale of its bias to be that of x times that of the filter"


def _scales(form: QuantizationSpec, dtype: str, activations: list[Tensor], results: list[Tensor]) -> Iterator[str]:
    if form.shares_scale and len({_pair(tensor) for tensor in activations + results}) > 1:
        yield "needs one scale and zero point for its operands and results"
    if form.fixed_scale and _pair(results[0]) != form.fixed_scale[dtype]:
        yield "needs a result with the scale {} and the zero point {}".format(*form.fixed_scale[dtype])
    limit = form.gain_below.get(dtype)
    if limit and max(_pair(tensor)[0] for tensor in activations) >= limit * _pair(results[0])[0]:
        yield f"needs the scales of its operands to be less than {limit} times that of its result"
