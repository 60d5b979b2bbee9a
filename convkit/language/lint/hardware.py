"""Checks a target's memories, DMA engine, layouts, encodings and templates."""

import re
from collections.abc import Iterator

from ...ir import Layout
from ..documents import Text
from ..specs.hardware import ARENA, CONSTANTS, Field
from ..specs.ops import OpSpec
from ..specs.parsing import Entry, one_or_many
from ..specs.targets import Target
from .linter import Linter

_PLACES = {"address", "memory", "layout", "strides"}
_OF_A_TRANSFER = {"source", "target", "length", "counts", "source_strides", "target_strides", "bytes"}
_OF_A_PARTITION = {"inputs", "outputs", "commands", "bytes", "used"}


def lint_hardware(lint: Linter, name: Text, own: Entry) -> None:
    target = lint.rules.targets[name]
    for fault in () if target.abstract else _contradictions(target):
        lint.report(name, f"`{name}` {fault}")
    for key in own.get("memories", {}):
        if key == "host" or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", key):
            lint.report(key, f"a memory cannot be called `{key}`")
    dma, stream = own.get("dma") or {}, own.get("stream", {})
    lint.expression(dma.get("cycles", 0), _OF_A_TRANSFER | {"source_memory", "target_memory"})
    _encoding(lint, dma.get("encoding"), _OF_A_TRANSFER | {"source_memory", "target_memory"})
    for part in ("header", "footer"):
        _encoding(lint, stream.get(part), _OF_A_PARTITION | _PLACES)
    for suffix in own.get("templates", {}):
        if not re.fullmatch(r"[A-Za-z0-9_-]*(\.[A-Za-z0-9_-]+)+", suffix) or suffix.lower().endswith(".j2"):
            lint.report(suffix, f"`{suffix}` is not the end of an output's name, such as `.h` or `_data.c`")
        elif suffix.lower().endswith((".tflite", ".npu.json", ".npu.bin", ".npu.stream")):
            lint.report(suffix, f"`{suffix}` is the suffix of a file that convkit writes itself")


def lint_command(lint: Linter, terms: Entry, spec: OpSpec, names: set[str]) -> None:
    """The keys that only an entry of `accepts` has."""
    if isinstance(terms.get("layouts"), dict):
        lint.among(terms["layouts"], [*spec.operands, "result"], "operand")
    for name, table in terms.get("tables", {}).items():
        lint.expression(table, names)
        if name in names:
            lint.report(name, f"{spec.name} has a `{name}` already; give the table another name")
    # An op's tables may stand in another entry, or in a target that this one extends.
    tables = {
        name for x in lint.rules.targets.values() if spec.name in x.accepts for name in x.accepts[spec.name].tables
    }
    _encoding(lint, terms.get("encoding"), names | tables | _PLACES)


def lint_layouts(lint: Linter, layouts: Text | list[Text] | dict[str, Text | list[Text]]) -> None:
    for own in layouts.values() if isinstance(layouts, dict) else [layouts]:
        for name in one_or_many(own):
            try:
                Layout.named(name)
            except ValueError as error:
                lint.report(name, str(error))


def _encoding(lint: Linter, encoding: Entry | list[Entry] | None, names: set[str]) -> None:
    for heading, value in (line for part in one_or_many(encoding) for line in part.items()):
        if Field.of(heading, value) is None:
            form = "a type of up to 64 bits and a name, as in `u8 opcode`, `i5 shift`, `f32 scale` or `u16[2] stride`"
            lint.report(heading, f"`{heading}` is not a field; write {form}")
        lint.expression(value, names)


def _contradictions(target: Target) -> Iterator[str]:
    terms = target.accepts.values()
    has_layouts = any(own.layouts for own in terms)
    of_commands = {
        "memories": target.memories,
        "dma": target.dma,
        "layouts": has_layouts,
        "tables": any(own.tables for own in terms),
        "cycles": any(own.cycles is not None for own in terms),
        "templates": target.templates,
        "stream": "stream" in target.writes,
    }
    if "commands" not in target.writes:
        yield from (f"has `{key}`, and so must write `commands`" for key, value in of_commands.items() if value)
    if not target.dma and (has_layouts or target.local_memories):
        yield "needs `dma`, which moves tensors between its memories and its layouts; `dma: {}` will do"
    if has_layouts and target.axis_order != "NHWC":
        yield "has `layouts`, and so no `axis_order`; write `layouts: NCHW` for channels-first images"
    for content in ("activations", "weights"):
        if len(names := [name for name, memory in target.memories.items() if content in memory.holds]) > 1:
            yield f"has its {content} in both {' and '.join(names)}, and commands can take them from only one"
    for name, memory in target.memories.items():
        if name not in (ARENA, CONSTANTS) and not memory.size:
            yield f"needs a `size` for its {name}"
        if name in (ARENA, CONSTANTS) and memory.holds:
            yield f"cannot say what its {name} `holds`"
        if memory.base % (alignment := memory.alignment or target.alignment):
            yield f"has its {name} at the `base` {memory.base}, which is no multiple of its `alignment`, {alignment}"
    if "stream" in target.writes and target.dma and target.dma.encoding is None:
        yield "writes a stream, and so needs an `encoding` for its `dma`"
