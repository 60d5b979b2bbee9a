"""Writes C++ for the TIM-VX API, from the command sequence."""

import json
from collections.abc import Mapping

from ...compilation import Backend, Compilation
from ...options import Options


class TimVxBackend(Backend):
    suffixes = (".timvx.cc",)

    @classmethod
    def chosen(cls, options: Options, flags: Mapping[str, object]) -> Backend | None:
        return cls() if "timvx-source" in options.target.writes else None

    def write(self, compilation: Compilation) -> None:
        from .source import timvx_source

        listing, constants = (compilation.files[suffix].read_bytes() for suffix in (".npu.json", ".npu.bin"))
        source = timvx_source(json.loads(listing), constants)
        compilation.files[".timvx.cc"].write_text(source, encoding="ascii", newline="\n")
