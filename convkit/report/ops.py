"""Describes each op of a signature as plain data, for the report's `ops`."""

from collections.abc import Iterator
from typing import TypedDict

import numpy as np

from ..builder import Record
from ..ir import Graph, Op, Tensor
from ..language import Rules
from ..npu.partition import partition
from .precision import precision_of
from .transposes import why_transposes_stay

_LONGEST_OPTION = 200  # characters


class OperandFacts(TypedDict):
    name: str
    op: int | None
    result: int | None
    input: str | None
    quantization: str | None


class ResultFacts(TypedDict):
    tensor: str | None
    outputs: list[str]
    quantization: str | None


class OpFacts(TypedDict):
    op: str
    signature: int
    subgraph: int
    node: str
    layer: str
    fused: list[str]
    rules: list[str]
    operands: list[str]
    results: list[str]
    operand_details: list[OperandFacts]
    result_details: list[ResultFacts]
    options: dict[str, str]
    calls: dict[str, int]
    reads: list[int]
    precision: str
    has_weights: bool
    widened: bool
    tile: dict[str, int | None] | None
    device: str
    partition: int | None
    cpu_reason: str | None
    transpose_reason: str | None


class SignatureOps:
    """The ops of one signature, which stand in the report's list from `first` on."""

    def __init__(self, graph: Graph, record: Record, rules: Rules, signature: int, first: int) -> None:
        self.graph, self.record, self.rules, self.signature = graph, record, rules, signature
        self.numbers = {op: i for i, op in enumerate(graph.all_ops(), first)}
        self.writers = {x: (i, place) for op, i in self.numbers.items() for place, x in enumerate(op.outputs)}
        self.subgraphs = {subgraph: i for i, subgraph in enumerate(graph.walk())}
        self.input_names = dict(zip(graph.inputs, graph.input_names, strict=True))
        self.output_names: dict[Tensor, list[str]] = {}
        for name, tensor in graph.named_outputs.items():
            self.output_names.setdefault(tensor, []).append(name)
        parts = [part for part in partition(graph, record.on_cpu) if part.is_npu] if rules.target.is_device else []
        self.partitions = {op: i for i, part in enumerate(parts) for op in part.ops}
        self.widened = set(record.widened)

    def __iter__(self) -> Iterator[OpFacts]:
        for subgraph, graph in enumerate(self.graph.walk()):
            stays = why_transposes_stay(graph, self.rules)
            yield from (self._op(op, subgraph, stays.get(op)) for op in graph.ops)

    def _op(self, op: Op, subgraph: int, transpose_reason: str | None) -> OpFacts:
        spec, origin, is_on_device = self.rules.ops[op.kind], op.origin, op in self.partitions
        operands = [(name, x) for name, x in spec.named(op.inputs) if x]
        changed = {name: text for name, x in op.options.items() if (text := _option(x, spec.options.get(name)))}
        return {
            "op": op.kind,
            "signature": self.signature,
            "subgraph": subgraph,
            "node": origin.node,
            "layer": origin.main_node,
            "fused": [node for node in dict.fromkeys([*origin.fused, origin.node]) if node != origin.main_node],
            "rules": list(origin.rules),
            "operands": [f"const {x}" if x.is_constant else str(x) for _, x in operands],
            "results": [str(x) for x in op.outputs],
            "operand_details": [self._operand(name, x) for name, x in operands],
            "result_details": [self._result(x) for x in op.outputs],
            "options": changed,
            "calls": {name: self.subgraphs[x] for name, x in op.options.items() if isinstance(x, Graph)},
            "reads": sorted({self.writers[x][0] for _, x in operands if x in self.writers}),
            "precision": precision_of(op, spec, is_on_device and self.rules.target.in_float16),
            "has_weights": "weighted" in spec.traits,
            "widened": origin.main_node in self.widened,
            "tile": origin.tile._asdict() if origin.tile else None,
            "device": "npu" if is_on_device else "cpu",
            "partition": self.partitions.get(op),
            "cpu_reason": self.record.on_cpu.get(op),
            "transpose_reason": transpose_reason,
        }

    def _operand(self, name: str, tensor: Tensor) -> OperandFacts:
        op, result = self.writers.get(tensor, (None, None))
        port = self.input_names.get(tensor)
        return {"name": name, "op": op, "result": result, "input": port, "quantization": quantization_text(tensor)}

    def _result(self, tensor: Tensor) -> ResultFacts:
        name, ports = tensor.source.name if tensor.source else None, self.output_names.get(tensor, [])
        return {"tensor": name, "outputs": ports, "quantization": quantization_text(tensor)}


def _option(value: object, default: object) -> str | None:
    """As text, unless it is the default or a subgraph."""
    if isinstance(value, Graph) or (text := _plain(value)) == _plain(default):
        return None
    return text if len(text) <= _LONGEST_OPTION else f"{text[:_LONGEST_OPTION]}..."


def _plain(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_plain, value))}]"
    return f"{value:.7g}" if isinstance(value, float | np.floating) else str(value)


def quantization_text(tensor: Tensor) -> str | None:
    if not (found := tensor.quantization):
        return None
    bits = "4 bits, " if found.bits == 4 else ""
    if found.block:
        return f"{bits}a scale for each block of {found.block}"
    if found.scale.size != 1:
        return f"{bits}a scale for each channel of axis {found.axis}"
    return f"{bits}scale {found.scale.item():.4g}, zero point {found.zero_point.item()}"
