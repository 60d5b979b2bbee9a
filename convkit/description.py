"""What a converted file tells an app about itself."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx

from .samples.pictures import Pixels

# The metadata_props that have a field of their own in TFLite metadata.
_ABOUT = {
    "name": ("name", "model_name"),
    "description": ("description",),
    "version": ("version", "model_version"),
    "author": ("author", "model_author"),
    "license": ("license", "licence", "model_license"),
}


class ImageInput(NamedTuple):
    channels: int
    pixels: Pixels  # what the source model takes
    takes_pixels: bool  # whether the file takes bytes, and normalises them itself


@dataclass(frozen=True)
class Description:
    """It is false if there is nothing to tell."""

    about: Mapping[str, str] = field(default_factory=dict)  # by the keys of `_ABOUT`
    properties: Mapping[str, str] = field(default_factory=dict)
    ports: Mapping[str, str] = field(default_factory=dict)  # the source's words on its inputs and outputs
    images: Mapping[str, ImageInput] = field(default_factory=dict)
    labels: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by output, or by "" if no output has them
    softmax: Sequence[str] = ()  # the outputs that got one

    @classmethod
    def of(cls, model: onnx.ModelProto) -> "Description":
        """What the source says of itself."""
        properties = {_text(x.key): _text(x.value) for x in model.metadata_props}
        given = {key.lower(): value for key, value in properties.items()}
        about = {"description": _text(model.doc_string), "version": str(model.model_version or "")}
        about |= {key: given[name] for key, names in _ABOUT.items() for name in names if name in given}
        ports = {x.name: _text(x.doc_string) for x in (*model.graph.input, *model.graph.output) if x.doc_string}
        return cls({key: text for key, text in about.items() if text}, properties, ports)

    def __bool__(self) -> bool:
        return bool(self.about or self.has_files or self.ports or self.images or self.softmax)

    @property
    def has_files(self) -> bool:
        return bool(self.properties or self.labels)

    @property
    def pixel_inputs(self) -> list[str]:
        return [name for name, image in self.images.items() if image.takes_pixels]

    def __or__(self, other: "Description") -> "Description":
        """That of a file with the signatures of both."""
        return Description(
            {**other.about, **self.about},
            {**other.properties, **self.properties},
            {**other.ports, **self.ports},
            {**other.images, **self.images},
            {**other.labels, **self.labels},
            list(dict.fromkeys([*self.softmax, *other.softmax])),
        )


def _text(value: str | bytes) -> str:
    """Protobuf hands over bytes where it cannot decode them."""
    return value.decode(errors="replace") if isinstance(value, bytes) else value
