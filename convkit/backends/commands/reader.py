"""Reads a command sequence back from its two files, and refuses whatever would reach outside them."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import ModelError
from ...ir import NUMPY_TYPES, Arithmetic, Array, Graph, Layout, Op, Origin, Quantization, Source, Tensor, sizes
from ...language.paths import DATA
from ...npu.dma.descriptors import Descriptor
from .sequence import (
    ARENA,
    FORMAT,
    VERSION,
    Address,
    Command,
    CommandSequence,
    Copy,
    Memory,
    Partition,
    lists_fastest_first,
)

Document = dict[str, Any]


def read_sequence(path: Path) -> CommandSequence:
    constants = path.with_suffix(".bin")
    try:
        document = json.loads(path.read_bytes())
        document = _checked(document, path)
        data = constants.read_bytes()
        if {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()} != document["constants"]:
            raise ModelError(f"{constants} is damaged, or does not belong to {path.name}; convert the model again")
        return sequence_of(document, data)
    except OSError as error:
        raise ModelError(f"{error.filename} cannot be read: {error.strerror}") from None
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ModelError(f"{path} is damaged: {error}") from None


def sequence_of(document: Document, constants: bytes) -> CommandSequence:
    """Builds a sequence from a document that keeps to the schema. Checking that would take longer than a run."""
    return _Reader(document, constants).sequence()


def _checked(document: object, path: Path) -> Document:
    import jsonschema

    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ModelError(f"{path} is not a command sequence")
    if document.get("version") == 1:
        document = _from_version_1(document)
    if (version := document.get("version")) != VERSION:
        raise ModelError(f"{path} has the format version {version}, and this convkit reads 1 to {VERSION}")
    schema = json.loads((DATA / "schemas" / "command-sequence.schema.json").read_bytes())
    integers = jsonschema.Draft4Validator.TYPE_CHECKER  # later drafts take 1.0 for one
    validator = jsonschema.validators.extend(jsonschema.Draft202012Validator, type_checker=integers)  # type: ignore[no-untyped-call]
    if error := next(validator(schema).iter_errors(document), None):
        raise ValueError(f"at {error.json_path}, {error.message[-200:]}")
    return document


def _from_version_1(document: Document) -> Document:
    """Version 1 had only the arena. It spelled out every scale and each command's tensors, which 2 still allows."""
    return document | {"version": 2, "memories": {}}


def scales_of(quantization: Document, constants: bytes) -> Array:
    scale = quantization["scale"]
    if isinstance(scale, list):
        return np.array(scale, np.float32)
    if scale["offset"] + 4 * scale["count"] > len(constants):
        raise ValueError(f"the scales at byte {scale['offset']} end outside the constants")
    return np.frombuffer(constants, "<f4", scale["count"], scale["offset"])


def _quantization(x: Tensor, scale: Array, zero_point: Array, axis: int, given: Document) -> Quantization:
    if block := given.get("block"):
        if len(x.shape) == 2 and x.shape[1] % block == 0 and scale.shape == (x.count // block,):
            return Quantization.in_blocks(scale.reshape(x.shape[0], -1), block)
    else:
        count = x.shape[axis] if scale.size > 1 and 0 <= axis < len(x.shape) else 1
        zero_point = zero_point.repeat(scale.size) if zero_point.shape == (1,) else zero_point
        if scale.shape == zero_point.shape == (count,):
            return Quantization(scale, zero_point, axis, given.get("bits", 8))
    raise ValueError(f"the scales and zero points of a tensor {x} do not fit its shape")


def _pick(tensors: list[Tensor], numbers: list[int]) -> list[Tensor]:
    if max(numbers, default=-1) >= len(tensors):
        raise ValueError(f"there is no tensor {max(numbers)}")
    return [tensors[number] for number in numbers]


def _descriptor(entry: Document, command: Command) -> Descriptor:
    given: Document = {key: tuple(own) if isinstance(own, list) else own for key, own in entry.items()}
    dma = Descriptor(*(given[key] for key in Descriptor._fields))
    subject, tensors = f"{command.op} of {command.node}", [*command.inputs, *command.outputs]
    if len(command.inputs) != 1 or len(command.outputs) != 1 or command.means:
        raise ValueError(f"{subject} is a DMA, and so needs one input, one output and no `means`")
    sides = (dma.source_offset, dma.source_strides), (dma.target_offset, dma.target_strides)
    for x, (offset, strides) in zip(tensors, sides, strict=True):
        if len(strides) != len(dma.counts):
            raise ValueError(f"{subject} needs a stride for each count")
        end = offset + dma.length + sum((count - 1) * stride for count, stride in zip(dma.counts, strides, strict=True))
        if x.has_open_size or end > x.nbytes:
            raise ValueError(f"{subject} reaches byte {end} of a tensor {x}, which is outside it")
    if dma.bytes > command.outputs[0].nbytes:
        raise ValueError(f"{subject} writes {dma.bytes} bytes, which is more than its output has")
    return dma


class _Reader:
    def __init__(self, document: Document, constants: bytes) -> None:
        self.document, self.constants = document, constants
        self.addresses: dict[Tensor, Address] = {}
        self.tensors: list[Tensor] = []
        listed = {ARENA: document[ARENA]} | document["memories"]
        self.memories = {name: Memory(own["size"], own["alignment"]) for name, own in listed.items()}

    def sequence(self) -> CommandSequence:
        document, entries = self.document, self.document["tensors"]
        if [entry.get("id") for entry in entries] != list(range(len(entries))):
            raise ValueError("the tensors are not numbered in order")
        self.tensors = tensors = [self._tensor(entry, lists_fastest_first(document["axis_order"])) for entry in entries]
        inputs, outputs = (
            {port["name"]: _pick(tensors, [port["tensor"]])[0] for port in document[side]}
            for side in ("inputs", "outputs")
        )
        state = {pair["input"]: pair["output"] for pair in document["state"]}
        for name, update in state.items():
            if inputs.get(name) not in self.addresses or repr(inputs[name]) != repr(outputs.get(update)):
                raise ValueError(f"`{name}` is not a variable that `{update}` can be written to")
        partitions = [
            Partition(
                part["device"],
                _pick(tensors, part["inputs"]),
                _pick(tensors, part["outputs"]),
                [self._command(entry, tensors) for entry in part["commands"]],
            )
            for part in document["partitions"]
        ]
        copies: list[list[Copy]] = [[] for _ in range(len(partitions) + 1)]
        for copy in document["copies"]:
            if copy["before"] > len(partitions):
                raise ValueError(f"a copy comes before partition {copy['before']}, and there are {len(partitions)}")
            copies[copy["before"]].append(Copy(_pick(tensors, [copy["tensor"]])[0], copy["to"]))
        on_device = [
            x for part in partitions if part.device == "npu" for c in part.commands for x in c.inputs + c.outputs
        ]
        for x in [*(x for x in on_device if not x.is_constant), *(copy.tensor for own in copies for copy in own)]:
            if x not in self.addresses:
                raise ValueError(f"the device uses tensor {tensors.index(x)}, which is not in the arena")
        if any(command.dma for part in partitions if part.device == "cpu" for command in part.commands):
            raise ValueError("a partition on the CPU has a DMA")
        roles = {x: entry.get("role", "transient") for x, entry in zip(tensors, entries, strict=True)}
        return CommandSequence(
            document["target"], document["axis_order"], self.memories,
            inputs, outputs, state, roles, self.addresses, partitions, copies,
        )  # fmt: skip

    def _tensor(self, entry: Document, is_reversed: bool = False) -> Tensor:
        shape = [sizes.symbol() if size is None else size for size in entry["shape"]]
        x = Tensor(entry["type"], tuple(shape[::-1] if is_reversed else shape))
        x.source = Source(entry["name"]) if "name" in entry else None
        if given := entry.get("quantization"):
            axis = len(shape) - 1 - given["axis"] if is_reversed and "axis" in given else given.get("axis", 0)
            scale, zero_point = scales_of(given, self.constants), np.array(given["zero_point"], np.int64)
            x.quantization = _quantization(x, scale, zero_point, axis, given)
        if given := entry.get("arithmetic"):
            x.arithmetic = Arithmetic(given["rounding"], given.get("accumulator"))
        if entry["memory"] == "host":
            return x
        subject = f"tensor {entry['id']}" if "id" in entry else "a constant"
        if "layout" in entry:
            x.layout = Layout.named(entry["layout"])
            if len(shape) != 4 or is_reversed or entry["memory"] == "constants":
                raise ValueError(f"{subject} has a layout, and is no channels-last image that the device holds")
        offset, room = (
            entry["offset"],
            (self.memories | {"constants": Memory(len(self.constants), 1)}).get(entry["memory"]),
        )
        if room is None:
            raise ValueError(f"{subject} is in `{entry['memory']}`, and there is no such memory")
        if None in entry["shape"] or entry["size"] != x.nbytes:
            raise ValueError(f"{subject} is {x}, which is not {entry['size']} bytes")
        if offset + x.nbytes > room.size:
            raise ValueError(
                f"{subject} ends at byte {offset + x.nbytes}, outside the {entry['memory']} of {room.size}"
            )
        if offset % room.alignment:
            raise ValueError(f"{subject} is at byte {offset}, which is not a multiple of {room.alignment}")
        if entry["memory"] != "constants":
            self.addresses[x] = Address(entry["memory"], offset)
        else:
            x.content = np.ndarray(x.shape, NUMPY_TYPES[x.dtype], self.constants, offset)
        return x

    def _command(self, entry: Document, tensors: list[Tensor]) -> Command:
        inputs, outputs = _pick(tensors, entry["inputs"]), _pick(tensors, entry["outputs"])
        if ("means" in entry or "dma" in entry) and any(x.is_constant for x in outputs):
            raise ValueError(f"{entry['op']} of {entry['node']} writes to a constant")
        means = self._graph(entry["means"], entry["node"]) if "means" in entry else None
        if means and len(means.outputs) != len(outputs):
            raise ValueError(
                f"{entry['op']} of {entry['node']} has {len(outputs)} outputs, and means {len(means.outputs)}"
            )
        reason, is_fused = entry.get("reason"), entry.get("fused", False)
        command = Command(entry["op"], inputs, outputs, entry["attributes"], means, entry["node"], reason, is_fused)
        return command._replace(dma=_descriptor(entry["dma"], command)) if "dma" in entry else command

    def _graph(self, entry: Document, node: str) -> Graph:
        tensors = [
            replace(_pick(self.tensors, [own["tensor"]])[0], content=None) if "tensor" in own else self._tensor(own)
            for own in entry["tensors"]
        ]
        graph = Graph(_pick(tensors, entry["inputs"]), _pick(tensors, entry["outputs"]))
        for op in entry["ops"]:
            options = {name: self._value(value, node) for name, value in op["options"].items()}
            inputs = [None if number is None else _pick(tensors, [number])[0] for number in op["inputs"]]
            graph.ops.append(Op(op["op"], inputs, _pick(tensors, op["outputs"]), options, Origin(node)))
        return graph

    def _value(self, value: object, node: str) -> object:
        if isinstance(value, dict):
            return self._graph(value["graph"], node) if "graph" in value else float(value["float"])
        return [self._value(item, node) for item in value] if isinstance(value, list) else value
