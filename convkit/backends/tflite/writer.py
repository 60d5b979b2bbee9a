"""Writes a graph as a .tflite file: the flatbuffer first, and the large constants after it."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import BinaryIO, NamedTuple

import numpy as np

from ...errors import RuleError, UnsupportedError
from ...ir import NUMPY_TYPES, Array, Deferred, Dim, Graph, Op, Quantization, Shape, Size, Source, Tensor, sizes
from ...ir.sizes import Atom
from ...language.specs.ops import OpSpec, OpTable
from .options import OptionsWriter
from .schema import (
    ABSENT,
    ALIGNMENT,
    BLOCKWISE,
    DTYPES,
    FREE,
    IDENTIFIER,
    INT4,
    OPERATORS,
    SCHEMA_VERSION,
    SIGNATURE_KEY,
)
from .tables import TableBuilder
from .weights import LENGTH_BYTES, WeightStream, pack_nibbles

# A larger file locates its weights by `Buffer.offset`, which TFLite Micro does not read.
LARGEST_FLATBUFFER = 2**31 - 2
_LARGEST_INLINE_CONSTANT = 256
_PLACEHOLDER_TRIALS = [2**power for power in range(10)]
# Upper bounds on what is built after the weights are streamed.
_BUFFER_TABLE_BYTES, _MODEL_TABLE_BYTES = 24, 128
_VERSION_BYTES = 16


class RuntimeStamp(NamedTuple):
    """The oldest runtime that runs a file."""

    version: tuple[int, ...]
    # No runtime reads that version, but each looks up every operator code, used or not. So one that older runtimes
    # lack makes them decline a file that they would misread.
    marker: tuple[str, int] | None


def write_tflite(
    signatures: Graph | Mapping[str, Graph],
    file: BinaryIO,
    table: OpTable,
    version: Callable[[Op], int],
    placeholders: Mapping[Atom, int] | None = None,
    offsets: Mapping[Tensor, int] | None = None,
    stamp: RuntimeStamp | None = None,
    metadata: Mapping[str, bytes] | None = None,
) -> dict[str, Source]:
    """Writes one graph, or several by their signature keys, to an empty file that can seek and be read.

    `placeholders` gives the values that symbols take in the declared shapes. `offsets` is a plan of TFLite Micro's
    arena, for a graph without subgraphs. Returns the first graph's sources by written name.
    """
    graphs = {SIGNATURE_KEY: signatures} if isinstance(signatures, Graph) else signatures
    declared = {size: n for graph in graphs.values() for size, n in _declared_sizes(graph, placeholders or {}).items()}
    return _Writer(table, version, declared).write(graphs, file, offsets or {}, stamp, dict(metadata or {}))


def _tensors_of(graph: Graph) -> list[Tensor]:
    used = (tensor for op in graph.ops for tensor in (*op.inputs, *op.outputs) if tensor is not None)
    return list(dict.fromkeys(itertools.chain(graph.inputs, used, graph.outputs)))


def _declared_sizes(graph: Graph, placeholders: Mapping[Atom, int]) -> dict[Dim, int]:
    """A value for each symbolic size, such that the shapes agree and, if possible, none is empty."""
    shapes = {tensor.shape for nested in graph.walk() for tensor in _tensors_of(nested)}
    symbolic = {size for shape in shapes for size in shape if isinstance(size, Size)}
    symbols = sizes.symbols_in(symbolic)

    def values_at(trial: int) -> dict[Dim, int]:
        known = {atom: min(max(trial, atom.low), atom.high) for atom in symbols} | dict(placeholders)
        return {size: sizes.evaluate(size, known) for size in symbolic}

    fewest_empty = min(_PLACEHOLDER_TRIALS, key=lambda trial: sum(value < 1 for value in values_at(trial).values()))
    return {size: max(1, value) for size, value in values_at(fewest_empty).items()}


def _is_int4(tensor: Tensor) -> bool:
    return tensor.quantization is not None and tensor.quantization.bits == 4


def _elements(constant: Tensor) -> Array:
    elements = np.asarray(constant.data, NUMPY_TYPES[constant.dtype])
    if not _is_int4(constant):
        return elements
    if elements.min(initial=0) < -8 or elements.max(initial=0) > 7:
        raise UnsupportedError(f"the values of {constant} do not fit in 4 bits")
    return pack_nibbles(elements)


def _block_scales(weights: Tensor) -> Tensor | None:
    """The scales of block-wise weights are a tensor of their own, which no op reads."""
    if weights.quantization is None or not weights.quantization.block:
        return None
    scale = weights.quantization.scale
    return Tensor("f16", scale.shape, Deferred(lambda: scale.astype(np.float16), 1))


class _Writer:
    def __init__(self, table: OpTable, version: Callable[[Op], int], declared: dict[Dim, int]) -> None:
        self._table, self._version, self._declared = table, version, declared
        self._builder = TableBuilder()
        self._options = OptionsWriter(self._builder, self._add_subgraph)
        self._graphs: list[Graph] = []
        self._opcodes: dict[tuple[str, int], int] = {}
        self._shapes: dict[Shape, dict[str, int]] = {}
        self._names: set[str] = set()
        self._serials = itertools.count()
        self._buffers = [self._builder.table("Buffer")]  # the runtime keeps buffer 0 for "no data"
        self._inline: dict[bytes, int] = {b"": 0}  # Vela refuses an empty buffer
        self._streamed: dict[Tensor, list[int]] = {}  # the Tensor tables that wait for each large constant
        self._block_scales = cache(_block_scales)  # so that signatures share them

    def write(
        self,
        signatures: Mapping[str, Graph],
        file: BinaryIO,
        offsets: Mapping[Tensor, int],
        stamp: RuntimeStamp | None,
        metadata: dict[str, bytes],
    ) -> dict[str, Source]:
        builder, keys = self._builder, list(signatures)
        self._graphs += signatures.values()
        titles = ["main" if key == SIGNATURE_KEY else key for key in keys]
        subgraphs, names = list[int](), list[dict[Tensor, str]]()
        while (index := len(subgraphs)) < len(self._graphs):
            if index < len(keys):  # each signature may use the same names
                self._names.clear()
            names.append(self._name_tensors(self._graphs[index]))
            title = titles[index] if index < len(keys) else f"subgraph{index}"
            subgraphs.append(self._subgraph(self._graphs[index], names[index], title))
        tensors = [tensor for own in names for tensor in own]
        if stamp:
            metadata["min_runtime_version"] = ".".join(map(str, stamp.version)).encode().ljust(_VERSION_BYTES, b"\0")
        if stamp and stamp.marker:
            self._opcodes.setdefault(stamp.marker, len(self._opcodes))
        model = {
            "version": SCHEMA_VERSION,
            "operator_codes": builder.tables([self._operator_code(*opcode) for opcode in self._opcodes]),
            "subgraphs": builder.tables(subgraphs),
            "description": builder.string("convkit"),
            "signature_defs": builder.tables([self._signature(key, i, names[i]) for i, key in enumerate(keys)]),
        }
        if offsets:  # a version, a subgraph and a count come first, and -1 is for a tensor that is not planned
            plan = np.array([1, 0, len(tensors), *(offsets.get(x, -1) for x in tensors)], "<i4")
            metadata["OfflineMemoryAllocation"] = plan.tobytes()
        if metadata:
            model["metadata"] = builder.tables([self._metadata(*entry) for entry in metadata.items()])
        # Which constants are equal is known only once they are streamed, so room is left for all of them.
        size = builder.size + len(IDENTIFIER) + _MODEL_TABLE_BYTES + _BUFFER_TABLE_BYTES * len(self._streamed)
        size += LENGTH_BYTES * (len(self._buffers) + len(self._streamed))
        size += -size % ALIGNMENT
        self._stream_weights(file, size)
        root = builder.table("Model", **model, buffers=builder.tables(self._buffers))
        file.seek(0)
        file.write(builder.finish(root, size))
        file.seek(0, 2)
        file.flush()
        return {name: tensor.source for tensor, name in names[0].items() if tensor.source}

    def _metadata(self, name: str, content: bytes) -> int:
        return self._builder.table("Metadata", name=self._builder.string(name), buffer=self._inline_buffer(content))

    def _add_subgraph(self, graph: Graph) -> int:
        # Each use gets its own copy, because the runtime keeps one set of shapes per subgraph.
        self._graphs.append(graph)
        return len(self._graphs) - 1

    def _name_tensors(self, graph: Graph) -> dict[Tensor, str]:
        """Each tensor of `graph` in the order of its index, with a name that is unique in its signature."""
        tensors = _tensors_of(graph)
        names = dict.fromkeys([*tensors, *filter(None, map(self._block_scales, tensors))], "")
        boundary = [
            *zip(graph.inputs, graph.input_names, strict=False),
            *zip(graph.outputs, graph.output_names, strict=False),
        ]
        self._assign_names(names, boundary)
        self._names.update(name for _, name in boundary)  # a tensor's second name must not mean another tensor
        self._assign_names(names, [(tensor, tensor.source.name) for tensor in names if tensor.source])
        for tensor in names:
            while not names[tensor]:
                stem = f"{tensor.source.name}_" if tensor.source else "t"
                self._assign_names(names, [(tensor, f"{stem}{next(self._serials)}")])
        return names

    def _assign_names(self, names: dict[Tensor, str], preferred: Iterable[tuple[Tensor, str]]) -> None:
        for tensor, name in preferred:
            if not names[tensor] and name not in self._names:
                names[tensor] = name
                self._names.add(name)

    def _subgraph(self, graph: Graph, names: dict[Tensor, str], name: str) -> int:
        builder = self._builder
        indices: dict[Tensor | None, int] = {None: ABSENT, **{tensor: index for index, tensor in enumerate(names)}}
        return builder.table(
            "SubGraph",
            tensors=builder.tables([self._tensor(*named, indices) for named in names.items()]),
            inputs=builder.numbers([indices[tensor] for tensor in graph.inputs]),
            outputs=builder.numbers([indices[tensor] for tensor in graph.outputs]),
            operators=builder.tables([self._operator(op, indices) for op in graph.ops]),
            name=builder.string(name),
        )

    def _signature(self, key: str, subgraph: int, names: dict[Tensor, str]) -> int:
        builder, graph = self._builder, self._graphs[subgraph]
        indices = {tensor: index for index, tensor in enumerate(names)}

        def tensor_maps(tensors: list[Tensor], keys: list[str]) -> int:
            pairs = zip(tensors, keys or [names[tensor] for tensor in tensors], strict=True)
            return builder.tables(
                [builder.table("TensorMap", name=builder.string(key), tensor_index=indices[t]) for t, key in pairs]
            )

        return builder.table(
            "SignatureDef",
            inputs=tensor_maps(graph.inputs, graph.input_names),
            outputs=tensor_maps(graph.outputs, graph.output_names),
            signature_key=builder.string(key),
            **({"subgraph_index": subgraph} if subgraph else {}),
        )

    def _tensor(self, tensor: Tensor, name: str, indices: Mapping[Tensor | None, int]) -> int:
        fields = {"name": self._builder.string(name), **self._shape(tensor.shape)}
        if tensor.quantization is not None and tensor.quantization.block:
            fields["quantization"] = self._blocks(indices[self._block_scales(tensor)], tensor.quantization.block)
        elif tensor.quantization is not None:
            fields["quantization"] = self._quantization(tensor.quantization, len(tensor.shape))
        has_data = tensor.is_constant and not tensor.is_variable
        is_streamed = has_data and tensor.nbytes > _LARGEST_INLINE_CONSTANT
        if has_data:
            fields["buffer"] = 0 if is_streamed else self._inline_buffer(_elements(tensor).tobytes())
        table = self._builder.table(
            "Tensor",
            **fields,
            type=INT4 if _is_int4(tensor) else DTYPES[tensor.dtype],
            is_variable=tensor.is_variable,
            has_rank=True,
        )
        if is_streamed:
            self._streamed.setdefault(tensor, []).append(table)
        return table

    def _shape(self, shape: Shape) -> dict[str, int]:
        if shape not in self._shapes:
            declared = [self._declared[size] if isinstance(size, Size) else size for size in shape]
            if max(declared, default=0) > sizes.LARGEST_SIZE:
                raise UnsupportedError(f"the shape {declared} has a size that does not fit TFLite's 32 bits")
            signature = [FREE if isinstance(size, Size) else size for size in shape]
            self._shapes[shape] = {"shape": self._builder.numbers(declared)}
            if FREE in signature:
                self._shapes[shape]["shape_signature"] = self._builder.numbers(signature)
        return self._shapes[shape]

    def _quantization(self, quantization: Quantization, rank: int) -> int:
        scale, zero_point = np.broadcast_arrays(np.ravel(quantization.scale), np.ravel(quantization.zero_point))
        return self._builder.table(
            "QuantizationParameters",
            scale=self._builder.numbers(scale.tolist(), "f"),
            zero_point=self._builder.numbers(zero_point.astype(np.int64).tolist(), "q"),
            quantized_dimension=quantization.axis % rank if scale.size > 1 else 0,
        )

    def _blocks(self, scales: int, block: int) -> int:
        details = self._builder.table("BlockwiseQuantization", scales=scales, zero_points=ABSENT, block_size=block)
        return self._builder.table("QuantizationParameters", details_type=BLOCKWISE, details=details)

    def _inline_buffer(self, content: bytes) -> int:
        if content not in self._inline:
            data = self._builder.vector(content, len(content), ALIGNMENT)
            self._inline[content] = self._add_buffer(data=data)
        return self._inline[content]

    def _add_buffer(self, **fields: int) -> int:
        self._buffers.append(self._builder.table("Buffer", **fields))
        return len(self._buffers) - 1

    def _stream_weights(self, file: BinaryIO, start: int) -> None:
        stream = WeightStream(file, start)
        positions = {constant: stream.store(_elements(constant)) for constant in self._streamed}
        buffers: dict[int, int] = {}
        for constant, position in positions.items():
            if position not in buffers:
                # The builder counts offsets back from `start`, so a vector beyond it has a negative one.
                inside = {"data": start - (position - LENGTH_BYTES)}
                outside = {
                    "offset": position,
                    "size": (constant.nbytes + 1) // 2 if _is_int4(constant) else constant.nbytes,
                }
                buffers[position] = self._add_buffer(**(inside if stream.end <= LARGEST_FLATBUFFER else outside))
            for table in self._streamed[constant]:
                self._builder.replace("Tensor", table, "buffer", buffers[position])

    def _operator(self, op: Op, indices: dict[Tensor | None, int]) -> int:
        spec = self._table[op.kind]
        if not spec.custom and op.kind not in OPERATORS:
            mend = "say `custom: true` to write it as a custom op"
            raise RuleError(f"{op.kind} is not a TFLite builtin; {mend}{op.origin.place}")
        inputs = [indices[tensor] for tensor in op.inputs]
        if inputs and inputs[-1] == ABSENT and _may_omit_last_operand(spec):
            inputs.pop()
        return self._builder.table(
            "Operator",
            opcode_index=self._opcodes.setdefault((op.kind, self._version(op)), len(self._opcodes)),
            inputs=self._builder.numbers(inputs),
            outputs=self._builder.numbers([indices[tensor] for tensor in op.outputs]),
            **self._options.write(op, spec),
        )

    def _operator_code(self, kind: str, version: int) -> int:
        custom = {"custom_code": self._builder.string(kind)} if self._table[kind].custom else {}
        code = OPERATORS["CUSTOM" if custom else kind]
        old_code = min(code, OPERATORS["PLACEHOLDER_FOR_GREATER_OP_CODES"])
        return self._builder.table(
            "OperatorCode", **custom, version=version, builtin_code=code, deprecated_builtin_code=old_code
        )


def _may_omit_last_operand(spec: OpSpec) -> bool:
    """Whether an absent last operand gets no slot. Only kernels with an optional bias count their inputs."""
    return list(spec.operands)[-1:] == ["bias"] and spec.may_lack("bias")
