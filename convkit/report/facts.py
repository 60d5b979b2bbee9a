"""Gathers all that is known of a conversion as plain data. `schemas/report.schema.json` describes it."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, TypeAlias, TypedDict

from ..api import Conversion
from ..builder import Journal
from ..ir import Graph, Op, Tensor
from ..npu.memory.arena import lifetimes
from .transposes import why_transposes_stay

Report: TypeAlias = dict[str, Any]


class OpFacts(TypedDict):
    op: str
    subgraph: int
    node: str
    rules: list[str]
    operands: list[str]
    results: list[str]
    reads: list[int]
    device: str
    cpu_reason: str | None
    transpose_reason: str | None


def report_of(conversion: Conversion, journal: Journal) -> Report:
    """The report of a conversion, from the `journal` that `convert` was given."""
    placement, validation, graph = conversion.placement, conversion.validation, journal.graph
    worst = validation.worst if validation and not (conversion.sqnr or conversion.decisions) else {}
    ops = list(_ops(journal, placement is not None))
    return {
        "version": 1,
        "file": conversion.path and str(conversion.path),
        "bytes": conversion.size,
        "min_runtime_version": conversion.min_runtime_version,
        "validated_samples": validation.samples if validation else 0,
        "inputs": [{"name": n, "type": repr(x)} for n, x in graph.named_inputs.items()],
        "outputs": [
            {"name": name, "type": repr(x), "max_error": _finite(worst[name].error) if name in worst else None}
            for name, x in graph.named_outputs.items()
        ],
        "sqnr": {name: _finite(decibels) for name, decibels in conversion.sqnr.items()},
        "decisions": {
            name: {"what": x.what, "agreed": x.agreed, "total": x.total, "text": str(x)}
            for name, x in conversion.decisions.items()
        },
        "layer_sqnr": {name: _finite(decibels) for name, decibels in conversion.layer_sqnr.items()},
        "widened": conversion.widened,
        "notes": conversion.notes,
        "ops_before": dict(Counter(journal.source_ops).most_common()),
        "ops_after": dict(Counter(op["op"] for op in ops).most_common()),
        "transposes": sum(op["transpose_reason"] is not None for op in ops),
        "placement": placement
        and {
            "npu_ops": placement.device_ops,
            "cpu_ops": len(placement.cpu_ops),
            "npu_partitions": placement.partitions,
        },
        "arena": {"bytes": placement and placement.arena, "live_bytes": _live_bytes(graph)},
        "nodes": nodes_of(journal),
        "ops": ops,
    }


def nodes_of(journal: Journal) -> list[dict[str, object]]:
    nodes: dict[str, list[dict[str, str]]] = {}
    seen = set()
    for event in journal.events:
        if event.node and (event.kind == "emitted" or event not in seen):  # a loop's body is lowered several times
            seen.add(event)
            nodes.setdefault(event.node, []).append({"kind": event.kind, "text": event.text, "rule": event.at})
    return [{"node": node, "events": events} for node, events in nodes.items()]


def _ops(journal: Journal, has_device: bool) -> Iterator[OpFacts]:
    numbers: dict[Op | None, int] = {op: i for i, op in enumerate(journal.graph.all_ops())}
    for subgraph, graph in enumerate(journal.graph.walk()):
        stays = why_transposes_stay(graph, journal.rules)
        for op in graph.ops:
            reason = journal.on_cpu.get(op)
            yield {
                "op": op.kind,
                "subgraph": subgraph,
                "node": op.origin.node,
                "rules": list(op.origin.rules),
                "operands": [_described(x) for x in op.inputs if x],
                "results": [_described(x) for x in op.outputs],
                "reads": sorted({numbers[x.producer] for x in op.inputs if x and x.producer in numbers}),
                "device": "npu" if has_device and not reason and not subgraph else "cpu",
                "cpu_reason": reason,
                "transpose_reason": stays.get(op),
            }


def _described(tensor: Tensor) -> str:
    return f"const {tensor}" if tensor.is_constant else str(tensor)


def _live_bytes(graph: Graph) -> list[int] | None:
    """What the tensors that exist during each op add up to."""
    lives = lifetimes([(op.inputs, op.outputs) for op in graph.ops], graph.inputs, graph.outputs)
    if any(tensor.has_open_size for tensor in lives):
        return None
    changes = Counter[int]()
    for tensor, (first, last) in lives.items():
        changes[first] += tensor.nbytes
        changes[last + 1] -= tensor.nbytes
    return list(accumulate(changes[step] for step in range(len(graph.ops))))


def _finite(number: float) -> float | None:
    return float(f"{number:.4g}") if math.isfinite(number) else None
