"""Names the precision that an op runs in, from the types of its tensors."""

from collections.abc import Iterable

from ..ir import Op, Tensor
from ..ir.dtypes import NUMPY_TYPES
from ..language import OpSpec


def precision_of(op: Op, spec: OpSpec, in_float16: bool) -> str:
    """Like `int8`, `float32` or `int4 weights`. `in_float16` says that its device computes floats so."""
    read, written = _real_types(x for x in op.inputs if x and not _stored(x)), _real_types(op.outputs)
    if all(x is None or x.is_constant for x in op.inputs) and (weights := _small_weights(op, spec)):
        return weights
    if len(op.inputs) == 1 and read and written and read != written:
        return "conversion"
    if integers := sorted(name for name in read | written if "int" in name):
        return integers[0]  # int16 comes before int8
    if not read | written:
        return "indices and masks"
    return _small_weights(op, spec) or ("float16" if in_float16 else "float32")


def _real_types(tensors: Iterable[Tensor]) -> set[str]:
    """The types of those that stand for real numbers."""
    return {_type_name(x) for x in tensors if x.quantization or x.dtype[0] == "f"}


def _small_weights(op: Op, spec: OpSpec) -> str | None:
    constants = (x for operand in spec.data_inputs(op.inputs) if (x := _stored(operand)))
    small = [x for x in constants if x.quantization or x.dtype == "f16"]
    return f"{_type_name(max(small, key=lambda x: int(x.count)))} weights" if small else None


def _stored(tensor: Tensor) -> Tensor | None:
    """The constant that a tensor is, or that it is dequantized from."""
    operands = tensor.producer.inputs if tensor.producer else ()
    found = operands[0] if len(operands) == 1 else tensor
    return found if found and found.is_constant else None


def _type_name(tensor: Tensor) -> str:
    return "int4" if tensor.quantization and tensor.quantization.bits == 4 else NUMPY_TYPES[tensor.dtype].name
