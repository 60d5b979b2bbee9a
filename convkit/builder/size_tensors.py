"""Converts between tensors and symbolic sizes: reads run-time integers as symbols, and computes sizes at run time."""

from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from ..errors import ExecutionError
from ..ir import INTEGER_LIMITS, Array, Dim, Op, Size, Tensor, Undecided, sizes
from ..language.evaluation.functions import bounds_of
from .base import AbstractBuilder
from .folding import can_carry_sizes, known_elements, moved_elements
from .partial_constants import DEEPEST_TRACE, PartialConstants

_REACH = 2**30  # a run-time integer read as a size is clamped to this, which lies beyond any open axis
_FARTHEST_SHIFT = 2**20


class SizeTensors:
    def __init__(self, builder: AbstractBuilder, outer: "SizeTensors | None" = None) -> None:
        self.builder, self._outer = builder, outer  # `outer` is that of the parent graph
        self.is_building = False  # while it is set, ops on sizes are emitted and not folded
        self._readers: dict[Size, tuple[str, Tensor, int]] = {}  # the macro, tensor and position that give a size
        self._built: dict[object, Tensor] = {}
        self._elements: dict[Tensor, Array] = {}
        self._partial_constants = PartialConstants(builder)

    def note(self, tensor: Tensor) -> None:
        """Records which sizes can be read from a tensor of this graph."""
        for axis, size in enumerate(tensor.shape):
            if type(size) is Size and size not in self._readers:
                self._readers[size] = ("size_of", tensor, axis)
        if tensor.sizes is not None:
            self._built.setdefault(_key(tensor.dtype, tensor.sizes), tensor)

    def elements(self, tensor: Tensor, depth: int = 0) -> Array:
        """An integer tensor's elements as sizes. Those that only the run can tell become symbols."""
        if tensor.is_constant or tensor.sizes is not None:
            return known_elements(tensor)
        if tensor.dtype not in INTEGER_LIMITS or not can_carry_sizes("i64", tensor.shape):
            raise Undecided(f"the values of a tensor {tensor} are known only at run time")
        if tensor not in self._elements:
            traced = self._traced(tensor, depth) if depth < DEEPEST_TRACE else None
            self._elements[tensor] = self._symbols(tensor) if traced is None else traced
        return self._elements[tensor]

    def _traced(self, tensor: Tensor, depth: int) -> Array | None:
        """The elements of a tensor that was put together from known and unknown ones, traced through its op."""
        op = tensor.producer
        if op is None:
            return None
        if "moves_data" not in (spec := self.builder.table[op.kind]).traits:
            return self._shifted(op, depth) if "adds" in spec.traits else None
        try:
            arrays = moved_elements(spec, op, lambda x: self.elements(x, depth + 1))
        except (ExecutionError, Undecided):
            return None
        return arrays[op.outputs.index(tensor)] if arrays else None

    def _shifted(self, op: Op, depth: int) -> Array | None:
        """Traces `p + 2` as a size, so that its distance from p stays known. If p is clamped, both exceed any axis."""
        offsets = [x for x in op.inputs if x and x.is_constant and max(map(abs, bounds_of(x))) < _FARTHEST_SHIFT]
        if len(offsets) != 1 or self.is_building:
            return None
        scratch = self.builder.nested()
        operands = [scratch.tensor(self.elements(x, depth + 1), x.dtype) for x in op.inputs if x]
        result: Tensor = scratch.emit(self.builder.table[op.kind], operands, op.options)
        return result.sizes

    def _symbols(self, tensor: Tensor) -> Array:
        low, high = (min(max(limit, -_REACH), _REACH) for limit in bounds_of(tensor))
        name = tensor.source.name if tensor.source else "value"
        elements = self._partial_constants.of(tensor).flatten()
        for i, element in enumerate(elements):
            if element is None:
                elements[i] = sizes.symbol(f"{name}[{i}]", low, high)
                if isinstance(elements[i], Size):
                    self._readers[elements[i]] = ("size_in", tensor, i)
        return elements.reshape(tensor.shape)

    def build(self, dtype: str, elements: Array) -> Tensor:
        """A tensor of this graph that holds these sizes at run time."""
        key = _key(dtype, elements)
        if key not in self._built:
            was_building, self.is_building = self.is_building, True
            try:
                if elements.shape == (1,) and dtype == _type_for(elements[0], dtype):
                    tensor = self._compute(elements[0], dtype)
                else:
                    parts = [self._scalar(x, _type_for(x, dtype)) if isinstance(x, Size) else x for x in elements.flat]
                    tensor = self.builder.call("size_list", parts, list(elements.shape), dtype)
            finally:
                self.is_building = was_building
            tensor.sizes, self._built[key] = elements, tensor
        return self._built[key]

    def _scalar(self, size: Dim, dtype: str) -> Tensor:
        if isinstance(size, Size):
            return self.build(dtype, np.array([size], object))
        least, most = INTEGER_LIMITS[dtype]
        return self.builder.tensor([min(max(size, least + 1), most)], dtype)

    def can_compute(self, size: Dim) -> bool:
        return all(self._is_at_hand(sizes.from_atom(x)) for x in sizes.symbols_in([size]))

    def _is_at_hand(self, size: Dim) -> bool:
        is_here = size in self._readers or _key("i32", np.array([size], object)) in self._built
        return is_here or (self._outer is not None and self._outer._is_at_hand(size))

    def _compute(self, size: Size, dtype: str) -> Tensor:
        """Emits the ops that compute a size. Steps may overflow, since wrapping does not change a result that fits."""
        # Arithmetic on the symbols is preferred, since reading an inner tensor's shape would pin its layout.
        is_symbol = size.atom is not None and size.atom.kind == "symbol"
        if is_symbol or not self.can_compute(size):
            if size in self._readers:
                return self.builder.tensor(self.builder.call(*self._readers[size]), dtype)
            if self._outer and self._is_at_hand(size):
                return self.builder.capture(self._outer._scalar(size, dtype))
            if is_symbol:
                raise Undecided(f"no tensor here has the size {size}")
            for known in (x for x in self._readers if not self.can_compute(x)):  # a subgraph may see only 2 * n
                if (rest := size // known) * known == size and rest != size:
                    return self._combine("product", [known, rest], dtype)
        if atom := size.atom:
            exact = "i32" if all(map(sizes.fits_32_bits, atom.arguments)) else "i64"
            return self.builder.tensor(self._combine(atom.kind, atom.arguments, exact), dtype)
        terms = []
        for monomial, factor in size.terms.items():
            factors = [*map(sizes.from_atom, monomial), *([factor] if factor != 1 or not monomial else [])]
            terms.append(self._combine("product", factors, dtype))
        return reduce(partial(self.builder.call, "size_step", "sum"), terms)

    def _combine(self, kind: str, parts: Sequence[Dim], dtype: str) -> Tensor:
        return reduce(partial(self.builder.call, "size_step", kind), [self._scalar(part, dtype) for part in parts])


def _type_for(size: Dim, wanted: str) -> str:
    """The type that a size is computed in, on its way into a tensor of the wanted type."""
    return "i32" if wanted == "i32" or sizes.fits_32_bits(size) else "i64"


def _key(dtype: str, elements: Array) -> tuple[object, ...]:
    return dtype, elements.shape, *elements.flat
