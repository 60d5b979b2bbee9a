"""Writes a .tflite as a C++ header for TFLite Micro: the bytes, an op resolver and the size of the arena."""

import re
from collections.abc import Iterable
from pathlib import Path

from ...description import Description
from ...errors import RuleError
from ...ir import Graph
from ..templates.names import string_literal
from ..tflite.metadata import model_size

_ROW = 24  # bytes on a line
_HEADER = """\
// Written by convkit.
#pragma once

#include <cstddef>

#include "tensorflow/lite/micro/micro_mutable_op_resolver.h"

namespace {space} {{

// The interpreter needs at most this, with the reference kernels, in an arena that is aligned to 16 bytes.
inline constexpr size_t kArenaSize = {arena};
inline constexpr const char* kInputNames[] = {{{inputs}nullptr}};
inline constexpr const char* kOutputNames[] = {{{outputs}nullptr}};
{classes}
using OpResolver = tflite::MicroMutableOpResolver<{count}>;

inline TfLiteStatus RegisterOps(OpResolver& resolver) {{
{calls}  return kTfLiteOk;
}}

alignas(16) inline constexpr unsigned char kModel[] = {{
"""
_CLASSES = "inline constexpr const char* kOutput{index}Classes[] = {{{names}nullptr}};\n"


def write_micro_source(
    model: Path, header: Path, name: str, graph: Graph, ops: Iterable[str], arena: int, description: Description
) -> None:
    """Writes the header. `ops` are named as in the resolver's methods, or else as in the schema.

    Micro reads no associated files, so those are left out, and the labels become arrays.
    """
    left = model_size(model) if description.has_files else model.stat().st_size
    methods = sorted({op.title().replace("_", "") if op.isupper() else op for op in ops})
    for method in (method for method in methods if not re.fullmatch(r"\w+", method, re.ASCII)):
        raise RuleError(f"`{method}` is not a name in TFLite Micro's resolver")
    with model.open("rb") as content, header.open("w", encoding="ascii", newline="\n") as text:
        text.write(
            _HEADER.format(
                space="_".join(["model", *re.findall("[A-Za-z0-9]+", name)]),
                arena=arena,
                inputs=_literals(graph.input_names),
                outputs=_literals(graph.output_names),
                classes="".join(
                    _CLASSES.format(index=index, names=_literals(description.labels[port]))
                    for index, port in enumerate(graph.output_names)
                    if port in description.labels
                ),
                count=max(len(methods), 1),
                calls="".join(f"  TF_LITE_ENSURE_STATUS(resolver.Add{method}());\n" for method in methods),
            )
        )
        while row := content.read(min(_ROW, left)):
            left -= len(row)
            text.write(f"0x{row.hex(',').replace(',', ',0x')},\n")
        text.write("};\n\n}  // namespace\n")


def _literals(texts: Iterable[str]) -> str:
    return "".join(f"{string_literal(text)}, " for text in texts)
