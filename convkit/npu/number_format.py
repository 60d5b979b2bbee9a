"""Holds quantized ops to the number format that a target declares. The quantizer aims for it, and this is the proof."""

import math

from ..builder import Builder
from ..builder.inference import evaluated_for
from ..ir import INTEGER_LIMITS, Op, Tensor
from ..ir.quantization import next_power_of_two


def unmet_number_format(op: Op, builder: Builder) -> str | None:
    """What the device needs and the op lacks, in words that complete "it needs"."""
    policy, spec = builder.workspace.rules.target.quantize, builder.table[op.kind]
    converted = spec.data_inputs(op.inputs) if spec.quantized.converts else []  # any scale may be converted from
    for x in (*op.inputs, *op.outputs):
        if not x or not x.quantization or x in converted:
            continue
        scale, zero_point = x.quantization.scale, x.quantization.zero_point
        if policy.symmetric and (zero_point != (sum(INTEGER_LIMITS[x.dtype]) + 1) // 2).any():
            return "zero points of 0"
        if policy.power_of_two and (next_power_of_two(scale) != scale).any():
            return "scales that are powers of two"
    if policy.accumulator and spec.quantized.terms is not None:
        largest_term = math.prod(map(_largest_centered, spec.data_inputs(op.inputs)))
        if evaluated_for(builder, op, spec.quantized.terms) * largest_term >= 2 ** (policy.accumulator - 1):
            return f"sums that cannot overflow {policy.accumulator} bits"
    return None


def _largest_centered(x: Tensor) -> int:
    if not x.quantization:
        return 0
    least, most = INTEGER_LIMITS[x.dtype]
    return int(max(most - x.quantization.zero_point.min(), x.quantization.zero_point.max() - least))
