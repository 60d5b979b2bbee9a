"""What a template can read: the command sequence as plain data, and the bytes of the other files."""

import json
import re

from ...compilation import Compilation
from ..commands.reader import scales_of
from .names import Names

_FROM_THE_MODEL = ("name", "node", "input", "output")  # keys of the sequence


def template_context(compilation: Compilation) -> dict[str, object]:
    files, names, target = compilation.files, Names(), compilation.options.target
    document, constants = json.loads(files[".npu.json"].read_bytes()), files[".npu.bin"].read_bytes()
    for x in (x for x in document["tensors"] if "offset" in x):
        x["address"] = target.memory(x["memory"]).base + x["offset"]
    for quantization in (x["quantization"] for x in document["tensors"] if "quantization" in x):
        quantization["scale"] = scales_of(quantization, constants).tolist()

    def guarded(value: object, key: str = "") -> object:
        if isinstance(value, dict):
            return {own: guarded(item, own) for own, item in value.items() if own != "means"}
        if isinstance(value, list):
            return [guarded(item) for item in value]
        # An attribute may pass on text of the model's too. The vendor's names are the pack's own.
        if isinstance(value, str) and key != "op" and (key in _FROM_THE_MODEL or not re.fullmatch(r"\w*", value, re.A)):
            return names.of(value)
        return value

    context = {key: guarded(value, key) for key, value in document.items()}
    stream = files[".npu.stream"].read_bytes() if ".npu.stream" in files else b""
    stem = Names().of(compilation.stem.removesuffix(".npu") or "model")
    return context | {"model": stem, "constant_bytes": constants, "stream_bytes": stream}
