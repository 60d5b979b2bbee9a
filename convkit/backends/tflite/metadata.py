"""Writes TFLite metadata, by version 1.0.0 of its schema: a flatbuffer in the model, and a zip archive after it."""

import json
import zipfile
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeAlias

import flatbuffers
import numpy as np

from ...description import Description, ImageInput
from ...errors import ModelError
from ...ir import Array, Graph, Tensor
from ...samples.pictures import Pixels, channel_axis
from .reader import metadata_entry

_ENTRY, _IDENTIFIER = "TFLITE_METADATA", b"M001"
_OWN_ENTRY = "convkit"  # what was put around the source, for `verify`
_PROPERTIES = "metadata.json"
# Each table's fields in the order of their slots, as far as they are used. A union takes two.
_FIELDS = {
    "ModelMetadata": "name description version subgraph_metadata author license associated_files min_parser_version",
    "SubGraphMetadata": "name description input_tensor_metadata output_tensor_metadata",
    "TensorMetadata": "name description dimension_names content process_units stats associated_files",
    "Content": "content_properties_type content_properties",
    "FeatureProperties": "",
    "ImageProperties": "color_space",
    "ProcessUnit": "options_type options",
    "NormalizationOptions": "mean std",
    "Stats": "max min",
    "AssociatedFile": "name description type",
}
_FEATURE_PROPERTIES, _IMAGE_PROPERTIES = 1, 2
_NORMALIZATION_OPTIONS = 1
_UNKNOWN, _RGB, _GRAYSCALE = 0, 1, 2
_DESCRIPTIONS, _AXIS_LABELS, _VALUE_LABELS = 1, 2, 3

_Value: TypeAlias = "int | str | Array | _Table | list[_Table]"  # every plain number here is a byte


class _Table(NamedTuple):
    kind: str
    fields: dict[str, _Value]


def _table(kind: str, **fields: _Value) -> _Table:
    return _Table(kind, fields)


class Metadata:
    """The metadata of a file, whose graphs are those of its signatures."""

    def __init__(self, description: Description, graphs: Sequence[Graph]) -> None:
        self._description, self._graphs = description, graphs

    def entries(self) -> dict[str, bytes]:
        """For the model's own list of metadata."""
        description = self._description
        if not description:
            return {}
        builder = flatbuffers.Builder()
        builder.Finish(_encoded(builder, self._model()), _IDENTIFIER)
        entries = {_ENTRY: bytes(builder.Output())}
        if description.images or description.softmax:
            first = next(iter(description.images.values()), None)
            added = {"pixels": bool(first and first.takes_pixels), "softmax": list(description.softmax)}
            entries[_OWN_ENTRY] = json.dumps(added | (first.pixels._asdict() if first else {})).encode()
        return entries

    def append_files(self, model: BinaryIO) -> None:
        """Clients map the files in place, so they are not compressed."""
        files = {name: "".join(f"{x}\n" for x in labels) for labels, name in self._label_files.items()}
        if properties := self._description.properties:
            files = {_PROPERTIES: json.dumps(properties, ensure_ascii=False, indent=1), **files}
        if files:
            model.seek(0, 2)
            with zipfile.ZipFile(model, "w") as archive:
                for name, text in files.items():
                    member = zipfile.ZipInfo(name)  # which has a fixed date
                    member.create_system, member.external_attr = 3, 0o100644 << 16  # the same bytes on Windows
                    archive.writestr(member, text.encode(errors="replace"))

    @cached_property
    def _label_files(self) -> dict[tuple[str, ...], str]:
        lists = dict.fromkeys(map(tuple, self._description.labels.values()))
        return {labels: f"labels_{i}.txt" if i else "labels.txt" for i, labels in enumerate(lists)}

    def _model(self) -> _Table:
        description = self._description
        ported = {name for graph in self._graphs for name in graph.output_names}
        loose = dict.fromkeys(tuple(x) for name, x in description.labels.items() if name not in ported)
        files = [self._label_file(labels, _DESCRIPTIONS) for labels in loose]
        if description.properties:
            purpose = "The metadata_props of the ONNX model."
            files.insert(0, _table("AssociatedFile", name=_PROPERTIES, description=purpose, type=_DESCRIPTIONS))
        return _table(
            "ModelMetadata",
            **description.about,
            subgraph_metadata=list(map(self._subgraph, self._graphs)),
            associated_files=files,
            min_parser_version="1.0.0",
        )

    def _subgraph(self, graph: Graph) -> _Table:
        return _table(
            "SubGraphMetadata",
            input_tensor_metadata=[self._input(*port) for port in zip(graph.input_names, graph.inputs, strict=True)],
            output_tensor_metadata=[self._output(*x) for x in zip(graph.output_names, graph.outputs, strict=True)],
        )

    def _input(self, name: str, tensor: Tensor) -> _Table:
        if (image := self._description.images.get(name)) is None:
            return self._tensor(name, "")
        is_last = channel_axis(tensor.shape) == len(tensor.shape) - 1
        channels, colours = _colours(image)
        mean, std = (np.zeros(1), np.ones(1)) if image.takes_pixels else image.pixels.in_bytes(image.channels)
        normalization = _table("NormalizationOptions", mean=mean, std=std)
        values = "from 0 to 255" if image.takes_pixels else "normalised"
        return self._tensor(
            name,
            f"{channels} pixels, {values}, with the channels {'last' if is_last else 'first'}.",
            content=_content(_IMAGE_PROPERTIES, _table("ImageProperties", color_space=colours)),
            process_units=[_table("ProcessUnit", options_type=_NORMALIZATION_OPTIONS, options=normalization)],
            stats=_table("Stats", max=(255 - mean) / std, min=(0 - mean) / std),
        )

    def _output(self, name: str, tensor: Tensor) -> _Table:
        has_indices = tensor.dtype[0] != "f" and not tensor.quantization
        labels, fields, purpose = self._description.labels.get(name), dict[str, _Value](), ""
        if labels:
            kind = _VALUE_LABELS if has_indices else _AXIS_LABELS
            fields["associated_files"] = [self._label_file(tuple(labels), kind)]
            purpose = "The index of a class." if has_indices else "A score for each class."
        if name in self._description.softmax:
            fields["stats"] = _table("Stats", max=np.ones(1), min=np.zeros(1))
            purpose = "The probability of each class."
        return self._tensor(name, purpose, **fields)

    def _tensor(self, name: str, purpose: str, **fields: _Value) -> _Table:
        text = " ".join(filter(None, [self._description.ports.get(name), purpose]))
        fields.setdefault("content", _content(_FEATURE_PROPERTIES, _table("FeatureProperties")))
        return _table("TensorMetadata", name=name, description=text, **fields)

    def _label_file(self, labels: tuple[str, ...], kind: int) -> _Table:
        return _table("AssociatedFile", name=self._label_files[labels], description="The classes' names.", type=kind)


def _colours(image: ImageInput) -> tuple[str, int]:
    """The schema has no name for BGR, and a client must not take that for RGB."""
    if image.channels == 1:
        return "Grey", _GRAYSCALE
    name = ("BGR" if image.pixels.bgr and not image.takes_pixels else "RGB") + "A" * (image.channels == 4)
    return name, _RGB if name == "RGB" else _UNKNOWN


def _content(kind: int, properties: _Table) -> _Table:
    return _table("Content", content_properties_type=kind, content_properties=properties)


def _encoded(builder: flatbuffers.Builder, value: _Value) -> int:
    """The offset of a string, a vector or a table. A number stands for itself."""
    if isinstance(value, int):
        return value
    if isinstance(value, str):
        return int(builder.CreateString(value, errors="replace"))
    if isinstance(value, np.ndarray):
        return int(builder.CreateNumpyVector(value.astype("<f4")))
    if isinstance(value, list):
        items = [_encoded(builder, item) for item in value]
        builder.StartVector(4, len(items), 4)
        for item in reversed(items):
            builder.PrependUOffsetTRelative(item)
        return int(builder.EndVector())
    slots = _FIELDS[value.kind].split()
    present = {name: x for name, x in value.fields.items() if isinstance(x, np.ndarray) or x}
    parts = {name: _encoded(builder, x) for name, x in present.items()}
    builder.StartObject(len(slots))
    for name, part in parts.items():
        prepend = builder.PrependUint8Slot if isinstance(present[name], int) else builder.PrependUOffsetTRelativeSlot
        prepend(slots.index(name), part, 0)
    return int(builder.EndObject())


class Recorded(NamedTuple):
    """The flags that a file was converted with, as far as they change what it takes and gives."""

    pixels: Pixels | None = None
    takes_pixels: bool = False
    softmax: bool | Sequence[str] = ()


def recorded(path: Path) -> Recorded:
    """Nothing is recorded in another tool's file, or in a command sequence."""
    try:
        content = metadata_entry(path, _OWN_ENTRY)
    except ModelError:  # whoever runs the file says what is wrong with it
        return Recorded()
    try:
        own = json.loads(content or "{}")
        mean, std = ([float(x) for x in own.get(key, ())] for key in ("mean", "std"))
        pixels = Pixels.checked(mean, std, bool(own.get("bgr")))
        return Recorded(pixels, bool(own.get("pixels")), list(map(str, own.get("softmax", ()))))
    except (ValueError, TypeError, AttributeError):
        raise ModelError(f"{path} is damaged: its `{_OWN_ENTRY}` metadata cannot be read") from None


def model_size(path: Path) -> int:
    """The bytes of a file that convkit wrote with labels or properties, without the archive of those."""
    with zipfile.ZipFile(path) as archive:
        return archive.infolist()[0].header_offset
