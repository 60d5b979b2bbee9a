"""Reads a .tflite file, from convkit or another tool, as a graph.

Large constants are read from the file when they are needed. Nothing stays mapped or open, since Windows could then
neither rename nor delete it.
"""

import mmap
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from ...errors import ModelError, UsageError
from ...ir import NUMPY_TYPES, Array, Deferred, Graph, Op, Quantization, Source, Tensor, sizes
from ...language.specs.ops import OpSpec, OpTable
from .options import OptionsReader
from .schema import (
    ABSENT,
    BLOCKWISE,
    DTYPES,
    FREE,
    IDENTIFIER,
    INT4,
    OPERATORS,
    OPTION_UNIONS,
    SCHEMA_VERSION,
    SIGNATURE_KEY,
    TENSOR_TYPES,
    names_by_code,
)
from .tables import TableReader
from .weights import unpack_nibbles

_Item = TypeVar("_Item")
_LARGEST_HELD = 2**16  # bytes
_COMPOSITE_TABLE = "StableHLOCompositeOptions"
_COMPOSITE = OPTION_UNIONS["builtin_options2"][_COMPOSITE_TABLE]
_OPERATOR_NAMES, _DTYPE_NAMES = names_by_code(OPERATORS), names_by_code(DTYPES) | {INT4: "i8"}


def read_tflite(path: Path, table: OpTable, signature: str | None = None) -> Graph:
    """The graph of one signature. It need not be named if the file has only one, or a default one."""
    return _read(path, table, lambda reader: reader.read(signature))


def signature_keys(path: Path) -> list[str]:
    return _read(path, {}, lambda reader: list(reader.signatures))


def metadata_entry(path: Path, name: str) -> bytes | None:
    return _read(path, {}, lambda reader: reader.metadata(name))


def chosen_key(path: Path, keys: Sequence[str], wanted: str | None) -> str:
    key = wanted or (keys[0] if len(keys) == 1 else SIGNATURE_KEY)
    if key not in keys:
        problem = f"has no signature `{wanted}`" if wanted else "has several signatures"
        raise UsageError(f"{path} {problem}; pass --signature with one of {', '.join(keys)}")
    return key


def _read(path: Path, table: OpTable, part: Callable[["_Reader"], _Item]) -> _Item:
    try:
        with path.open("rb") as file:
            if file.read(8)[4:] != IDENTIFIER:
                raise ModelError(f"not a TFLite file: it lacks the identifier {IDENTIFIER.decode()}")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                return part(_Reader(path, TableReader(content), table))
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except struct.error as error:
        raise ModelError(f"{path} is damaged or truncated: an offset points outside the file") from error
    except (ValueError, OverflowError) as error:
        raise ModelError(f"{path} is damaged or truncated: {error}") from error
    except RecursionError as error:
        raise ModelError(f"{path}: its subgraphs are nested too deeply") from error
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from error


def _pick(items: Sequence[_Item], index: int, what: str) -> _Item:
    if not 0 <= index < len(items):
        raise ValueError(f"it refers to {what} {index}, but has {len(items)}")
    return items[index]


def _name(tensor: Tensor) -> str:
    assert tensor.source is not None
    return tensor.source.name


class _Reader:
    def __init__(self, path: Path, file: TableReader, table: OpTable) -> None:
        self._path, self._file, self._table = path, file, table
        self._model = file.root("Model")
        if self._model["version"] != SCHEMA_VERSION:
            raise ModelError(f"its schema version is {self._model['version']}, not {SCHEMA_VERSION}")
        self._opcodes = [self._opcode(code) for code in file.tables("OperatorCode", self._model["operator_codes"])]
        self._buffers = file.tables("Buffer", self._model["buffers"])
        self._subgraphs = file.tables("SubGraph", self._model["subgraphs"])
        self._options = OptionsReader(file, self._graph)
        self._graphs: dict[int, Graph | None] = {}  # None while it is being read
        self._shapes: dict[int, tuple[int, ...]] = {}
        defined = file.tables("SignatureDef", self._model["signature_defs"])
        self.signatures = {file.string(signature["signature_key"]): signature for signature in defined}
        self.signatures = self.signatures or {SIGNATURE_KEY: {"subgraph_index": 0, "inputs": 0, "outputs": 0}}

    def read(self, key: str | None) -> Graph:
        signature = self.signatures[chosen_key(self._path, list(self.signatures), key)]
        graph = self._graph(signature["subgraph_index"])
        subgraph = self._subgraphs[signature["subgraph_index"]]
        graph.input_names = self._boundary_names(graph.inputs, subgraph["inputs"], signature["inputs"])
        graph.output_names = self._boundary_names(graph.outputs, subgraph["outputs"], signature["outputs"])
        return graph

    def metadata(self, name: str) -> bytes | None:
        entries = self._file.tables("Metadata", self._model["metadata"])
        buffers = (_pick(self._buffers, x["buffer"], "buffer") for x in entries if self._file.string(x["name"]) == name)
        return next((self._file.bytes(buffer["data"]) for buffer in buffers), None)

    def _boundary_names(self, tensors: list[Tensor], indices: int, tensor_maps: int) -> list[str]:
        # Other tools sort the signature by name, so the order comes from the subgraph.
        names: dict[int, list[str]] = {}
        for entry in reversed(self._file.tables("TensorMap", tensor_maps)):
            names.setdefault(entry["tensor_index"], []).append(self._file.string(entry["name"]))
        boundary = zip(self._file.numbers(indices), tensors, strict=True)
        return [names[index].pop() if names.get(index) else _name(tensor) for index, tensor in boundary]

    def _opcode(self, fields: dict[str, int]) -> OpSpec | str:
        """The op's entry in the table, or else its description: only an op that is used is refused."""
        code = max(fields["builtin_code"], fields["deprecated_builtin_code"])
        is_custom = code == OPERATORS["CUSTOM"]
        kind = self._file.string(fields["custom_code"]) if is_custom else _OPERATOR_NAMES.get(code, f"number {code}")
        spec = self._table.get(kind)
        if spec is not None and bool(spec.custom) == is_custom:
            return spec
        return f"{'custom op' if is_custom else 'op'} {kind}"

    def _graph(self, index: int) -> Graph:
        if index not in self._graphs:
            self._graphs[index] = None
            self._graphs[index] = self._read_graph(_pick(self._subgraphs, index, "subgraph"))
        graph = self._graphs[index]
        if graph is None:
            raise ModelError(f"its subgraphs form a cycle: subgraph {index} runs itself")
        return graph

    def _read_graph(self, fields: dict[str, int]) -> Graph:
        file = self._file
        entries = file.tables("Tensor", fields["tensors"])
        tensors = [self._tensor(entries, index) for index in range(len(entries))]
        graph = Graph(
            [_pick(tensors, index, "tensor") for index in file.numbers(fields["inputs"])],
            [_pick(tensors, index, "tensor") for index in file.numbers(fields["outputs"])],
            [op for operator in file.tables("Operator", fields["operators"]) for op in self._ops(operator, tensors)],
        )
        _check_order(graph)
        return graph

    def _ops(self, fields: dict[str, int], tensors: list[Tensor]) -> list[Op]:
        spec = _pick(self._opcodes, fields["opcode_index"], "operator code")
        inputs = [None if i == ABSENT else _pick(tensors, i, "tensor") for i in self._file.numbers(fields["inputs"])]
        outputs = [_pick(tensors, index, "tensor") for index in self._file.numbers(fields["outputs"])]
        if not isinstance(spec, str):
            return [self._op(spec, fields, inputs, outputs)]
        if fields["builtin_options2_type"] != _COMPOSITE or not fields["builtin_options2"]:
            raise ModelError(f"the {spec} is not in the op table")
        options = self._file.table(_COMPOSITE_TABLE, fields["builtin_options2"])
        return _inlined(self._graph(options["decomposition_subgraph_index"]), inputs, outputs)

    def _op(self, spec: OpSpec, fields: dict[str, int], inputs: list[Tensor | None], outputs: list[Tensor]) -> Op:
        if not outputs:
            raise ModelError(f"{spec.name} has no output")
        if len(inputs) != len(spec.operands):
            inputs += _omitted_operands(spec, len(inputs))
        op = Op(spec.name, inputs, outputs, {})
        op.options = self._options.read(fields, spec, op)
        return op

    def _tensor(self, entries: list[dict[str, int]], index: int) -> Tensor:
        fields = entries[index]
        name = self._file.string(fields["name"]) or f"tensor{index}"
        if fields["type"] not in _DTYPE_NAMES:
            type_name = names_by_code(TENSOR_TYPES).get(fields["type"], fields["type"])
            raise ModelError(f"the tensor {name} has the type {type_name}, which convkit does not read")
        if fields["sparsity"]:
            raise ModelError(f"the tensor {name} is sparse, which convkit does not read")
        shape = self._shape(fields["shape"])
        tensor = Tensor(
            _DTYPE_NAMES[fields["type"]], shape, source=Source(name), is_variable=bool(fields["is_variable"])
        )
        bits = 4 if fields["type"] == INT4 else 8
        if fields["quantization"]:
            tensor.quantization = self._quantization(name, shape, fields["quantization"], bits, entries)
        if fields["buffer"]:
            tensor.content = self._content(tensor, shape, _pick(self._buffers, fields["buffer"], "buffer"))
        if tensor.content is None and (signature := self._file.numbers(fields["shape_signature"])):
            if len(signature) != len(shape):
                raise ValueError(f"the tensor {name} has a shape and a shape signature of different ranks")
            pairs = zip(shape, signature, strict=True)
            tensor.shape = tuple(sizes.symbol() if free == FREE else size for size, free in pairs)
        if bits == 4 and not (tensor.quantization and tensor.is_constant):
            raise ModelError(f"the tensor {name} has the type INT4, which convkit reads only as quantized weights")
        return tensor

    def _shape(self, position: int) -> tuple[int, ...]:
        if position not in self._shapes:
            shape = self._shapes[position] = self._file.numbers(position)
            if min(shape, default=0) < 0:
                raise ValueError(f"the shape {list(shape)} has a negative size")
        return self._shapes[position]

    def _content(self, tensor: Tensor, shape: tuple[int, ...], buffer: dict[str, int]) -> Array | Deferred | None:
        start, size = (buffer["offset"], buffer["size"]) if buffer["offset"] > 1 else self._file.extent(buffer["data"])
        if not size:
            return None
        if start + size > len(self._file.content):
            raise ValueError(f"the data of {_name(tensor)} runs past the end of the file")
        if tensor.quantization and tensor.quantization.bits == 4 and size == (tensor.nbytes + 1) // 2:
            packed = Tensor("u8", (size,), self._array("u8", (size,), start, size))
            return Deferred(lambda: unpack_nibbles(packed.data, shape), 1)
        if size != tensor.nbytes:
            raise ValueError(f"{_name(tensor)} is {tensor}, but has {size} bytes of data")
        return self._array(tensor.dtype, shape, start, size)

    def _array(self, type_name: str, shape: tuple[int, ...], start: int, size: int) -> Array | Deferred:
        dtype, path = NUMPY_TYPES[type_name], self._path
        if size <= _LARGEST_HELD:
            return np.ndarray(shape, dtype, self._file.content[start : start + size])
        return Deferred(lambda: np.fromfile(path, dtype, size // dtype.itemsize, offset=start).reshape(shape), 1)

    def _quantization(
        self, name: str, shape: tuple[int, ...], position: int, bits: int, entries: list[dict[str, int]]
    ) -> Quantization | None:
        fields = self._file.table("QuantizationParameters", position)
        if fields["details_type"] == BLOCKWISE and fields["details"]:
            return self._blocks(
                name, shape, self._file.table("BlockwiseQuantization", fields["details"]), bits, entries
            )
        if fields["details_type"]:
            raise ModelError(f"the tensor {name} has custom quantization, which convkit does not read")
        scale = np.array(self._file.numbers(fields["scale"], "f"), np.float32)
        zero_point = np.array(self._file.numbers(fields["zero_point"], "q"), np.int64)
        if not scale.size:
            return None
        axis = fields["quantized_dimension"] if scale.size > 1 and len(shape) > 1 else 0
        fits_axis = scale.size == 1 or (0 <= axis < len(shape) and shape[axis] == scale.size)
        if not fits_axis or zero_point.size not in (1, scale.size):
            raise ValueError(f"the scales and zero points of {name} do not fit its shape")
        return Quantization(scale, np.broadcast_to(zero_point, scale.shape), axis, bits)

    def _blocks(
        self, name: str, shape: tuple[int, ...], details: dict[str, int], bits: int, entries: list[dict[str, int]]
    ) -> Quantization:
        block, entry = details["block_size"], _pick(entries, details["scales"], "tensor")
        if bits != 4 or len(shape) != 2 or self._file.numbers(details["block_shape"]) not in ((), (1, block)):
            raise ModelError(f"the tensor {name} has blocks, which convkit reads only in the rows of a 4-bit matrix")
        if details["zero_points"] != ABSENT:
            raise ModelError(f"the blocks of {name} have zero points, which LiteRT ignores")
        if entry["type"] != DTYPES["f16"]:
            raise ModelError(f"the scales of the blocks of {name} are not float16, which LiteRT needs")
        scales = self._tensor(entries, details["scales"])
        if block < 1 or shape[1] % block or not scales.is_constant or scales.count != shape[0] * shape[1] // block:
            raise ValueError(f"the blocks and scales of {name} do not fit its shape")
        return Quantization.in_blocks(scales.data.reshape(shape[0], shape[1] // block), block)


def _inlined(decomposition: Graph, inputs: list[Tensor | None], outputs: list[Tensor]) -> list[Op]:
    """The ops that a composite op stands for, on its own operands and results."""
    inner, _ = decomposition.copy()
    operands, computed = [x for x in inputs if x], {x for x in inner.outputs if x.producer}
    if len(operands) != len(inner.inputs) or not len(outputs) == len(inner.outputs) == len(computed):
        raise ModelError("a composite op has other operands or results than its decomposition reads and computes")
    stand_ins = dict(zip([*inner.inputs, *inner.outputs], [*operands, *outputs], strict=True))
    return [op.rewired(stand_ins) for op in inner.ops]


def _omitted_operands(spec: OpSpec, given: int) -> list[None]:
    if given > len(spec.operands) and not spec.variadic:
        raise ModelError(f"{spec.name} has {given} inputs, but the op table gives it {len(spec.operands)}")
    omitted = [name for name in list(spec.operands)[given:] if name != spec.variadic]
    if required := [name for name in omitted if name not in spec.defaults]:
        raise ModelError(f"{spec.name} lacks its operand {required[0]}")
    return [None] * len(omitted)


def _check_order(graph: Graph) -> None:
    """Every tensor must get its value once, before it is used."""
    ready: set[Tensor | None] = {None, *graph.inputs}

    def require(tensor: Tensor, user: str) -> None:
        if tensor.is_constant or tensor.is_variable:
            return
        if tensor.producer is not None:
            raise ModelError(f"its ops are not in running order: {user} reads {_name(tensor)} before it is computed")
        if tensor.count != 0:
            raise ModelError(f"{user} reads {_name(tensor)}, which has no data and which no op computes")
        # The format cannot tell an empty constant from a tensor without data.
        tensor.content = np.empty([sizes.evaluate(size, {}, 1) for size in tensor.shape], NUMPY_TYPES[tensor.dtype])
        tensor.shape = tensor.content.shape

    for op in graph.ops:
        for operand in op.inputs:
            if operand is not None and operand not in ready:
                require(operand, op.kind)
        for output in op.outputs:
            if output in ready or output.is_constant:
                raise ModelError(f"{op.kind} writes {_name(output)}, which already has a value")
            ready.add(output)
    for output in graph.outputs:
        if output not in ready:
            require(output, "an output")
