"""Reads ONNX models. Large weights stay in their files, which are mapped."""

from __future__ import annotations

import math
import mmap
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from ..errors import ModelError
from ..ir import NUMPY_TYPES, TYPE_NAMES, Array, Deferred, Tensor
from ..ir.pages import mapped, release_pages

_MAPPED_FROM = 2**14  # bytes
_MOST_ATTRIBUTE_FIELDS = 8  # one with more is a list, which in a forest has millions
_WAYS_TO_WEIGHTS: dict[type, dict[int, str]] = {  # fields by number
    onnx.ModelProto: {7: "graph"},
    onnx.GraphProto: {1: "node", 5: "initializer"},
    onnx.NodeProto: {5: "attribute"},
    onnx.AttributeProto: {5: "t"},
    onnx.TensorProto: {4: "float_data", 9: "raw_data"},
}
_OTHER_FORMATS = {  # by how their files start
    rb"....TFL3": "a TFLite file",
    rb"....ORTM": "in ONNX Runtime's own .ort format",
    rb"PK\x03\x04": "a zip archive, as PyTorch and Keras save",
    rb"\x80[\x02-\x05]": "a pickle",
    rb"\x89HDF": "an HDF5 file",
    rb"\x1f\x8b": "a gzip archive",
    rb"GGUF": "a GGUF file",
    rb'.{4}\0{4}\{"': "a safetensors file",
    rb"(?i)\s*<(!doctype )?html": "a web page",
}
_SUB_BYTE_INTEGERS = {"INT4": "i8", "UINT4": "u8", "INT2": "i8", "UINT2": "u8"}


def type_name(element_type: int) -> str:
    """An ONNX element type under convkit's name, or under its own in lower case if convkit has none."""
    if element_type not in onnx.TensorProto.DataType.values() or element_type == onnx.TensorProto.UNDEFINED:
        raise ModelError(f"the model uses the unknown element type {element_type}")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(element_type)
    return TYPE_NAMES.get(dtype) or onnx.TensorProto.DataType.Name(element_type).lower()


def working_type(declared: str) -> str:
    """The type that values of an ONNX type are computed in. Every kind of float is float32."""
    if declared in ("string", "c64", "complex128"):
        raise ModelError(f"tensors of type {declared} are not supported")
    if "float" in declared or declared[0] == "f":
        return "f32"
    return _SUB_BYTE_INTEGERS.get(declared.upper(), declared)


@dataclass(eq=False)
class Model:
    proto: onnx.ModelProto
    folder: Path | None = None  # where the locations of external data start
    own_file: Path | None = None
    _maps: dict[str, mmap.mmap] = field(default_factory=dict)

    @property
    def files(self) -> list[Path]:
        """The model's own file and those of its external data, whether or not the conversion needs them all."""
        if self.folder is None or self.own_file is None:
            return []
        tensors = [x for body in (self.proto.graph, *self.proto.functions) for x in stored_tensors(body)]
        locations = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
        return [self.own_file, *(self.folder / os.fsdecode(location) for location in locations)]

    def array(self, proto: onnx.TensorProto) -> Array:
        """The tensor's elements, in the type that it declares."""
        try:
            if min(proto.dims, default=0) < 0:
                raise ValueError("a size is negative")
            if proto.data_location != onnx.TensorProto.EXTERNAL:
                return onnx.numpy_helper.to_array(proto)
            place = {entry.key: entry.value for entry in proto.external_data}
            file, offset = self._mapped(place.get("location", "")), int(place.get("offset", 0))
            raw = memoryview(file)[offset : offset + int(place.get("length", len(file)))]
            dtype = NUMPY_TYPES.get(type_name(proto.data_type))
            if dtype is None:
                inline = onnx.TensorProto(dims=proto.dims, data_type=proto.data_type, raw_data=bytes(raw))
                return onnx.numpy_helper.to_array(inline)
            count = math.prod(proto.dims)
            if len(raw) < count * dtype.itemsize or offset < 0:
                raise ValueError(f"it has only {len(raw)} bytes")
            return np.frombuffer(file, dtype, count, offset).reshape(proto.dims)
        except (ValueError, TypeError) as error:
            shape, cause = list(proto.dims), str(error).partition(" Failed to")[0]  # onnx goes on to guess why
            raise ModelError(f"the data of `{proto.name}` does not fit its shape {shape}: {cause}") from None

    def tensor(self, proto: onnx.TensorProto) -> Tensor:
        declared = type_name(proto.data_type)
        dtype, array = working_type(declared), self.array(proto)
        if dtype == declared:
            return Tensor.of(array)

        def widened() -> Array:
            with np.errstate(over="ignore"):
                wide = array.astype(NUMPY_TYPES[dtype])
            release_pages(array)
            return wide

        unrounded = array if declared == "f64" else None
        if array.nbytes < _MAPPED_FROM // 8:
            return Tensor(dtype, array.shape, widened(), declared=declared, unrounded=unrounded)
        packed = (Tensor.of(array),) if declared == "f16" else ()
        return Tensor(dtype, array.shape, Deferred(widened, 1), declared=declared, packed=packed, unrounded=unrounded)

    def sparse_tensor(self, proto: onnx.SparseTensorProto) -> Tensor:
        values, indices = self.tensor(proto.values).data, self.array(proto.indices)
        try:
            dense = np.zeros(proto.dims, values.dtype)
            dense[np.unravel_index(indices, proto.dims) if indices.ndim == 1 else tuple(indices.T)] = values
        except (ValueError, IndexError, MemoryError) as error:
            raise ModelError(f"the sparse tensor `{proto.values.name}` cannot be read: {error}") from None
        return Tensor.of(dense)

    def _mapped(self, location: str) -> mmap.mmap:
        if location not in self._maps:
            if self.folder is None:
                raise ModelError(f"the weights are in {location}; pass the model's path, so that they can be found")
            path = self.folder / os.fsdecode(location)
            # A model hub's cache links both the model and its data into one other folder.
            homes = [self.folder.resolve(), *([self.own_file.resolve().parent] if self.own_file else [])]
            if not any(Path(os.path.realpath(path)).is_relative_to(home) for home in homes):
                raise ModelError(f"the external data {location} lies outside the model's folder")
            self._maps[location] = _map(path, "the model's external data")
        return self._maps[location]


def stored_tensors(body: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.TensorProto]:
    """Every initializer and tensor attribute, in subgraphs too."""
    if isinstance(body, onnx.GraphProto):
        yield from body.initializer
        yield from (part for x in body.sparse_initializer for part in (x.values, x.indices))
    for attribute in (x for node in body.node for x in node.attribute):
        if attribute.type == onnx.AttributeProto.TENSOR:
            yield attribute.t
        elif attribute.type == onnx.AttributeProto.SPARSE_TENSOR:
            yield from (attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
        elif attribute.type == onnx.AttributeProto.GRAPH:
            yield from stored_tensors(attribute.g)


def read_model(source: str | os.PathLike[str] | onnx.ModelProto) -> Model:
    if isinstance(source, onnx.ModelProto):
        model, name = Model(source), "the model"
    else:
        path = Path(source)
        file, name = _map(path, "the model"), str(path)
        if file[:24] == b"version https://git-lfs.":
            raise ModelError(f"{path} is a Git LFS pointer, not the model; run `git lfs pull`")
        try:
            model = Model(_parse_without_weights(file, path.name), path.parent, path, {path.name: file})
        except (DecodeError, IndexError) as error:
            if "MaxDepth" in str(error):
                raise ModelError(f"{path} nests its subgraphs more deeply than protobuf allows") from None
            kinds = (f"{kind}," for start, kind in _OTHER_FORMATS.items() if re.match(start, file[:64], re.DOTALL))
            raise ModelError(f"{path} is {next(kinds, 'cut short, or is')} not an ONNX model") from None
    if not model.proto.graph.output or not model.proto.opset_import:
        raise ModelError(f"{name} has no {'opset' if model.proto.graph.output else 'graph with outputs'}")
    return model


def _map(path: Path, what: str) -> mmap.mmap:
    try:
        if path.is_fifo():  # opening it would wait for a writer
            raise ModelError(f"{what} {path} is a pipe; save it to a file")
        with path.open("rb") as file:
            return mapped(file)
    except OSError as error:
        raise ModelError(f"{what} {path} cannot be read: {error.strerror}") from None
    except ValueError:
        raise ModelError(f"{what} {path} is empty") from None


def _parse_without_weights(file: mmap.mmap, name: str) -> onnx.ModelProto:
    """Parses the model, but turns its main graph's large tensors into external data that points back into its file."""

    def parse(message: Any, parsed_to: int, end: int) -> None:
        leads_on = _WAYS_TO_WEIGHTS[type(message)]
        most = _MOST_ATTRIBUTE_FIELDS if type(message) is onnx.AttributeProto else None
        for number, start, content, stop in islice(_fields(file, parsed_to, end), most):
            if number not in leads_on or stop - content < _MAPPED_FROM:
                continue
            message.MergeFromString(file[parsed_to:start])
            parsed_to = start
            if type(message) is not onnx.TensorProto:
                inner = getattr(message, leads_on[number])
                parse(inner.add() if hasattr(inner, "add") else inner, content, stop)
                parsed_to = stop
            elif _is_all_data(message, leads_on[number], stop - content):
                message.MergeFromString(file[stop:end])
                message.data_location = onnx.TensorProto.EXTERNAL
                del message.external_data[:]
                for key, value in {"location": name, "offset": content, "length": stop - content}.items():
                    message.external_data.add(key=key, value=str(value))
                return
        message.MergeFromString(file[parsed_to:end])

    model = onnx.ModelProto()
    parse(model, 0, len(file))
    return model


def _is_all_data(tensor: onnx.TensorProto, field: str, length: int) -> bool:
    """Packed floats are the same bytes as raw ones, but may come in several runs."""
    return field == "raw_data" or (tensor.data_type == onnx.TensorProto.FLOAT and length == 4 * math.prod(tensor.dims))


def _fields(file: mmap.mmap, position: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each protobuf field's number, where it starts, where its content starts, and where it ends."""
    while position < end:
        tag, content = _varint(file, position)
        if tag & 7 == 2:
            length, content = _varint(file, content)
            stop = content + length
        else:
            stop = _varint(file, content)[1] if tag & 7 == 0 else content + {1: 8, 5: 4}.get(tag & 7, end)
        if stop > end or tag < 8:
            raise DecodeError
        yield tag >> 3 if tag & 7 == 2 else 0, position, content, stop
        position = stop


def _varint(file: mmap.mmap, position: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte = file[position]
        value, position = value | (byte & 127) << shift, position + 1
        if byte < 128:
            return value, position
    raise DecodeError
