"""Runs only a graph's arithmetic on sizes, at sizes far too large to run the rest at."""

from contextlib import suppress

import numpy as np

from ..errors import ExecutionError, ValidationError
from ..execute import run_op
from ..ir import NUMPY_TYPES, Array, Graph, Tensor, Undecided, sizes
from ..ir.sizes import Atom
from ..language import OpTable
from .inputs.size_search import SizeSearch

_ELEMENTS = (2**18 + 5, 2**27 - 3)  # about as many in an input
_FEW = 64


def check_large_sizes(graph: Graph, search: SizeSearch, table: OpTable) -> None:
    if search.symbols:
        for elements in _ELEMENTS:
            _check(graph, search.with_elements(elements), table)


def _check(graph: Graph, given: dict[Atom, int], table: OpTable) -> None:
    known, arrays = dict(given), dict[Tensor | None, Array | None]({None: None})
    for op in graph.ops:
        with suppress(ExecutionError, Undecided):  # these sizes need not suit the model
            shapes = [[sizes.evaluate(size, known) for size in x.shape] for x in op.outputs]
            if any(size < 0 or size > sizes.LARGEST_OPEN_SIZE for shape in shapes for size in shape):
                return
            if table[op.kind].reads_only_shape and op.first_input not in arrays:
                shape = [sizes.evaluate(size, known) for size in op.first_input.shape]
                operands: list[Array | None] = [np.broadcast_to(np.zeros((), bool), shape)]
            elif all(x in arrays or (x and x.is_constant and int(x.count) <= _FEW) for x in op.inputs):
                operands = [x.data if x and x.is_constant else arrays[x] for x in op.inputs]
            else:
                continue
            if op.subgraphs or op.is_quantized or any(0 not in x and np.prod(x, dtype=float) > _FEW for x in shapes):
                continue
            for tensor, array in zip(op.outputs, run_op(op, operands), strict=True):
                arrays[tensor] = array
                if tensor.sizes is not None and not np.array_equal(array, wanted := _evaluated(tensor, known)):
                    at = ", ".join({f"{symbol} = {size}": None for symbol, size in given.items()})
                    problem = f"with {at}, the sizes {array.tolist()} should be {wanted.tolist()}"
                    raise ValidationError(f"{problem}\n  they are computed for {op.origin.node}")


def _evaluated(tensor: Tensor, known: dict[Atom, int]) -> Array:
    """The sizes that a tensor should hold. They wrap around in its type, as a term of a sum may."""
    assert tensor.sizes is not None
    values = [sizes.evaluate(size, known) % 2**64 for size in tensor.sizes.flat]
    return np.array(values, np.uint64).astype(NUMPY_TYPES[tensor.dtype]).reshape(tensor.sizes.shape)
