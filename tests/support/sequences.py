"""Made-up devices, and command sequences read as a driver would read them."""

import hashlib
import json

import numpy as np

from convkit import convert, run_program
from convkit.ir import NUMPY_TYPES
from support.models import pack


def device(folder, text, more=""):
    """A pack with the target `acme`, whose keys are the lines of `text`."""
    lines = "".join(f"    {line.strip()}\n" for line in text.strip().splitlines())
    return pack(folder, f"targets:\n  acme:\n    extends: accelerator\n    writes: [commands]\n{lines}{more}")


class Written:
    """The files of a model whose input is `x` and whose output is `y`."""

    def __init__(self, folder, proto, **options):
        self.path = folder / "m.npu.json"
        self.conversion = convert(proto, self.path, **options)
        self.document = json.loads(self.path.read_text())
        self.constants = bytearray(self.path.with_suffix(".bin").read_bytes())
        self.tensors = self.document["tensors"]
        self.commands = [command for part in self.document["partitions"] for command in part["commands"]]

    def array(self, x):
        return np.ndarray(x["shape"], NUMPY_TYPES[x["type"]], self.constants, x["offset"])

    def scales(self, x):
        scale = x["quantization"]["scale"]
        if isinstance(scale, list):
            return scale
        return np.frombuffer(self.constants, "<f4", scale["count"], scale["offset"]).tolist()

    def overwrite(self, x, array):
        self.array(x)[...] = array
        self.save()

    def save(self):
        self.document["constants"]["sha256"] = hashlib.sha256(self.constants).hexdigest()
        self.path.write_text(json.dumps(self.document))
        self.path.with_suffix(".bin").write_bytes(self.constants)

    def run(self, x):
        return run_program(self.path, {"x": x})[0]["y"]

    def run_on_reals(self, x):
        (source,), (result,) = self.conversion.inputs, self.conversion.outputs
        codes = np.rint(x / source.scale + source.zero_point).clip(-128, 127).astype(np.int8)
        return (self.run(codes).astype(float) - result.zero_point) * result.scale
