"""The one graph type that every stage from lowering on reads and returns."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from .dtypes import NUMPY_TYPES, TYPE_NAMES, Array
from .layouts import PLAIN, Layout
from .quantization import Arithmetic, QParams, Quantization
from .sizes import Dim, Shape, Size


class Tile(NamedTuple):
    """The tile that an op works on."""

    chain: int
    number: int | None  # in its chain, in running order; None for an op that joins tiles


class Origin(NamedTuple):
    """Where an op came from: its ONNX node, and each rule that had a hand in it as `file:line`."""

    node: str = ""
    rules: tuple[str, ...] = ()
    layer: str = ""  # the node of a layer that was fused into `node`, such as the Gemm before a Relu
    tile: Tile | None = None
    fused: tuple[str, ...] = ()  # the nodes whose ops rewrites have merged into it; kept only for a journal

    @property
    def main_node(self) -> str:
        """The node to name for the op's work and its weights. `node` is the one to name for its result."""
        return self.layer or self.node

    @property
    def place(self) -> str:
        """The end of a message, with the node and the rules."""
        parts = ", ".join(filter(None, [self.node, *self.rules]))
        return f" (from {parts})" if parts else ""


class Source(NamedTuple):
    """The ONNX tensor that a tensor holds, transposed by `order` if there is one."""

    name: str
    order: tuple[int, ...] | None = None
    qparams: QParams | None = None  # if the ONNX tensor is quantized, and this one holds its real values


class Deferred(NamedTuple):
    """A large constant, computed each time it is read so that it is never held in memory."""

    compute: Callable[[], Array]
    depth: int


@dataclass(eq=False, slots=True, weakref_slot=True, repr=False)
class Tensor:
    dtype: str
    shape: Shape
    content: Array | Deferred | None = None
    producer: Op | None = None
    sizes: Array | None = None  # its elements as sizes, if they are known and some are symbolic
    bounds: tuple[int, int] | None = None  # of an integer tensor's elements, if tighter than its type's
    source: Source | None = None
    quantization: Quantization | None = None
    packed: tuple[Tensor, ...] = ()  # of a constant that was stored small: its values, then scale and zero point
    declared: str | None = None  # its type in the ONNX model, where `dtype` stands in for that
    is_tied: bool = False  # a weight that several nodes read, or a view of one
    is_variable: bool = False
    arithmetic: Arithmetic | None = None  # of the op that writes it, if that is not TFLite's
    layout: Layout = PLAIN  # in a device's memory; `shape` stays as it is
    unrounded: Array | None = None  # of a constant that is float64 in the source

    @classmethod
    def of(cls, array: Array) -> Tensor:
        return cls(TYPE_NAMES[array.dtype], array.shape, array)

    @property
    def is_constant(self) -> bool:
        return self.content is not None

    @property
    def has_open_size(self) -> bool:
        return Size in map(type, self.shape)

    @property
    def data(self) -> Array:
        """The elements of a constant; possibly a read-only, strided view of a mapped file."""
        assert self.content is not None
        return self.content.compute() if isinstance(self.content, Deferred) else self.content

    @property
    def qparams(self) -> QParams:
        """The parameters of a tensor that is quantized per tensor."""
        assert self.quantization is not None
        return QParams(self.dtype, self.quantization.scale.item(), self.quantization.zero_point.item())

    def with_qparams(self, qparams: QParams | None) -> Tensor:
        """A new activation like this one, with no producer yet. It is quantized if there are parameters."""
        copy = replace(self, content=None, producer=None, packed=(), quantization=None)
        if qparams:
            copy.dtype, copy.quantization = qparams.dtype, qparams.quantization
        return copy

    def dequantize(self, array: Array) -> Array:
        """The real values of an array that this tensor holds. One that is not quantized is returned as it is."""
        return self.quantization.dequantize(array) if self.quantization else array

    @property
    def count(self) -> Dim:
        return math.prod(self.shape)

    @property
    def fixed_shape(self) -> tuple[int, ...]:
        return tuple(map(int, self.shape))

    @property
    def nbytes(self) -> int:
        count = math.prod(self.layout.stored_shape(self.fixed_shape)) if self.layout.blocks else int(self.count)
        return count * NUMPY_TYPES[self.dtype].itemsize

    def __repr__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(eq=False, slots=True, repr=False)
class Op:
    """`inputs` follow the op table's operands, with None for an absent one. An option may be a Graph."""

    kind: str
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    options: dict[str, Any]
    origin: Origin = field(default=Origin())

    def __post_init__(self) -> None:
        for output in self.outputs:
            output.producer = self

    @property
    def first_input(self) -> Tensor:
        assert self.inputs[0] is not None
        return self.inputs[0]

    @property
    def is_quantized(self) -> bool:
        return any(tensor and tensor.quantization for tensor in (*self.inputs, *self.outputs))

    @property
    def subgraphs(self) -> list[Graph]:
        return [option for option in self.options.values() if isinstance(option, Graph)]

    def rewired(self, stand_ins: Mapping[Tensor, Tensor]) -> Op:
        """The same op on other tensors. It becomes the producer of its results."""
        inputs = [x and stand_ins.get(x, x) for x in self.inputs]
        return Op(self.kind, inputs, [stand_ins.get(x, x) for x in self.outputs], self.options, self.origin)

    def __repr__(self) -> str:
        return f"{self.kind}({', '.join(map(repr, self.inputs))}) -> {', '.join(map(repr, self.outputs))}"


@dataclass(eq=False, slots=True, repr=False)
class Graph:
    """Ops in running order. A subgraph shares only constants with its parent, and has no names."""

    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    input_names: list[str] = field(default_factory=list)
    output_names: list[str] = field(default_factory=list)

    @property
    def named_inputs(self) -> dict[str, Tensor]:
        return dict(zip(self.input_names, self.inputs, strict=True))

    @property
    def named_outputs(self) -> dict[str, Tensor]:
        return dict(zip(self.output_names, self.outputs, strict=True))

    @classmethod
    def between(cls, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> Graph:
        """A signature: a graph without ops."""
        return cls(list(inputs.values()), list(outputs.values()), [], list(inputs), list(outputs))

    def walk(self) -> Iterator[Graph]:
        """This graph and every graph nested in it, parents first."""
        yield self
        for op in self.ops:
            for subgraph in op.subgraphs:
                yield from subgraph.walk()

    def all_ops(self) -> list[Op]:
        return [op for graph in self.walk() for op in graph.ops]

    def count_uses(self) -> Counter[Tensor | None]:
        """How often each tensor is read, by an op or as an output."""
        return Counter([*self.outputs, *(x for op in self.ops for x in op.inputs)])

    def copy(self) -> tuple[Graph, dict[Tensor, Tensor]]:
        """A graph with ops, activations and subgraphs of its own, and the copy of each activation."""
        copies = {tensor: replace(tensor) for tensor in (*self.inputs, *(x for op in self.ops for x in op.outputs))}
        inputs, outputs = ([copies.get(x, x) for x in tensors] for tensors in (self.inputs, self.outputs))
        ops = [op.rewired(copies) for op in self.ops]
        for op in ops:
            for name, subgraph in [x for x in op.options.items() if isinstance(x[1], Graph)]:
                own, inner = subgraph.copy()
                op.options = op.options | {name: own}
                copies |= inner
        return replace(self, inputs=inputs, outputs=outputs, ops=ops), copies

    def prune(self) -> None:
        """Drops the ops that no output needs."""
        needed: set[Tensor | None] = set(self.outputs)
        kept = []
        for op in reversed(self.ops):
            if not needed.isdisjoint(op.outputs):
                needed.update(op.inputs)
                kept.append(op)
        self.ops = kept[::-1]
