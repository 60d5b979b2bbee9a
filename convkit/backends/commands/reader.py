"""Reads a command sequence back from its two files, and refuses whatever would reach outside them."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import ModelError
from ...ir import NUMPY_TYPES, Graph, Op, Origin, Quantization, Source, Tensor, sizes
from ...language.paths import DATA
from .sequence import FORMAT, VERSION, Command, CommandSequence, Copy, Partition, lists_fastest_first

Document = dict[str, Any]


def read_sequence(path: Path) -> CommandSequence:
    constants = path.with_suffix(".bin")
    try:
        document = json.loads(path.read_bytes())
        _check(document, path)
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


def _check(document: object, path: Path) -> None:
    import jsonschema

    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ModelError(f"{path} is not a command sequence")
    if document.get("version") != VERSION:
        raise ModelError(f"{path} has the format version {document.get('version')}, and this convkit reads {VERSION}")
    schema = json.loads((DATA / "schemas" / "command-sequence.schema.json").read_bytes())
    integers = jsonschema.Draft4Validator.TYPE_CHECKER  # later drafts take 1.0 for one
    validator = jsonschema.validators.extend(jsonschema.Draft202012Validator, type_checker=integers)  # type: ignore[no-untyped-call]
    if error := next(validator(schema).iter_errors(document), None):
        raise ValueError(f"at {error.json_path}, {error.message[-200:]}")


def _pick(tensors: list[Tensor], numbers: list[int]) -> list[Tensor]:
    if max(numbers, default=-1) >= len(tensors):
        raise ValueError(f"there is no tensor {max(numbers)}")
    return [tensors[number] for number in numbers]


class _Reader:
    def __init__(self, document: Document, constants: bytes) -> None:
        self.document, self.constants = document, constants
        self.offsets: dict[Tensor, int] = {}

    def sequence(self) -> CommandSequence:
        document, entries = self.document, self.document["tensors"]
        if [entry.get("id") for entry in entries] != list(range(len(entries))):
            raise ValueError("the tensors are not numbered in order")
        tensors = [self._tensor(entry, lists_fastest_first(document["axis_order"])) for entry in entries]
        inputs, outputs = (
            {port["name"]: _pick(tensors, [port["tensor"]])[0] for port in document[side]}
            for side in ("inputs", "outputs")
        )
        state = {pair["input"]: pair["output"] for pair in document["state"]}
        for name, update in state.items():
            if inputs.get(name) not in self.offsets or repr(inputs[name]) != repr(outputs.get(update)):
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
            if x not in self.offsets:
                raise ValueError(f"the device uses tensor {tensors.index(x)}, which is not in the arena")
        roles = {x: entry.get("role", "transient") for x, entry in zip(tensors, entries, strict=True)}
        arena = document["arena"]
        return CommandSequence(
            document["target"], document["axis_order"], arena["alignment"], arena["size"],
            inputs, outputs, state, roles, self.offsets, partitions, copies,
        )  # fmt: skip

    def _tensor(self, entry: Document, is_reversed: bool = False) -> Tensor:
        shape = [sizes.symbol() if size is None else size for size in entry["shape"]]
        x = Tensor(entry["type"], tuple(shape[::-1] if is_reversed else shape))
        x.source = Source(entry["name"]) if "name" in entry else None
        if given := entry.get("quantization"):
            axis = len(shape) - 1 - given["axis"] if is_reversed and "axis" in given else given.get("axis", 0)
            scale, zero_point = np.array(given["scale"], np.float32), np.array(given["zero_point"], np.int64)
            count = x.shape[axis] if scale.size > 1 and 0 <= axis < len(shape) else 1
            if not scale.shape == zero_point.shape == (count,):
                raise ValueError(f"the scales and zero points of a tensor {x} do not fit its shape")
            x.quantization = Quantization(scale, zero_point, axis, given.get("bits", 8))
        if entry["memory"] == "host":
            return x
        offset, room = entry["offset"], self.document[entry["memory"]]
        subject = f"tensor {entry['id']}" if "id" in entry else "a constant"
        if None in entry["shape"] or entry["size"] != x.nbytes:
            raise ValueError(f"{subject} is {x}, which is not {entry['size']} bytes")
        if offset + x.nbytes > room["size"]:
            raise ValueError(
                f"{subject} ends at byte {offset + x.nbytes}, outside the {entry['memory']} of {room['size']}"
            )
        if offset % room.get("alignment", 1):
            raise ValueError(f"{subject} is at byte {offset}, which is not a multiple of {room['alignment']}")
        if entry["memory"] == "arena":
            self.offsets[x] = offset
        else:
            x.content = np.ndarray(x.shape, NUMPY_TYPES[x.dtype], self.constants, offset)
        return x

    def _command(self, entry: Document, tensors: list[Tensor]) -> Command:
        inputs, outputs = _pick(tensors, entry["inputs"]), _pick(tensors, entry["outputs"])
        if "means" in entry and any(x.is_constant for x in outputs):
            raise ValueError(f"{entry['op']} of {entry['node']} writes to a constant")
        means = self._graph(entry["means"], entry["node"]) if "means" in entry else None
        if means and len(means.outputs) != len(outputs):
            raise ValueError(
                f"{entry['op']} of {entry['node']} has {len(outputs)} outputs, and means {len(means.outputs)}"
            )
        return Command(entry["op"], inputs, outputs, entry["attributes"], means, entry["node"], entry.get("reason"))

    def _graph(self, entry: Document, node: str) -> Graph:
        tensors = [self._tensor(tensor) for tensor in entry["tensors"]]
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
