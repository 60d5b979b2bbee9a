"""Gathers all that is known of a conversion as plain data. `schemas/report.schema.json` describes it."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any, TypeAlias

from ..builder import Event, Journal, Record
from ..conversion import Conversion
from ..ir import Graph, Tensor
from ..npu.memory.arena import lifetimes
from ..npu.summary import Usage
from ..npu.tiling.summary import Tiling
from .ops import OpFacts, SignatureOps, quantization_text

Report: TypeAlias = dict[str, Any]


def report_of(conversion: Conversion, journal: Journal) -> Report:
    """The report of a conversion, from the `journal` that `convert` was given."""
    placement, validation, target = conversion.placement, conversion.validation, journal.rules.target
    signatures, ops, nodes = list[Report](), list[OpFacts](), list[Report]()
    for record in journal.records:
        nodes += nodes_of(record.events, range(len(signatures), len(signatures) + len(record.graphs)))
        for key, graph in record.graphs.items():
            ops += SignatureOps(graph, record, journal.rules, len(signatures), len(ops))
            signatures.append(_signature(key, graph, record))
    return {
        "version": 1,
        "file": conversion.path and str(conversion.path),
        "bytes": conversion.size,
        "target": target.name,
        "device_name": target.device_name if target.is_device else None,
        "quantization": journal.mode,
        "min_runtime_version": conversion.min_runtime_version,
        "validated_samples": validation.samples if validation else 0,
        "inputs": signatures[0]["inputs"],
        "outputs": signatures[0]["outputs"],
        "signatures": signatures,
        "sqnr": _rounded(conversion.sqnr),
        "decisions": {
            name: {"what": x.what, "agreed": x.agreed, "total": x.total, "text": str(x)}
            for name, x in conversion.decisions.items()
        },
        "kl_divergence": None if conversion.kl_divergence is None else _finite(conversion.kl_divergence),
        "layer_sqnr": _rounded(conversion.layer_sqnr),
        "widened": conversion.widened,
        "notes": conversion.notes,
        "ops_before": _counted(journal.source_ops),
        "ops_after": _counted(op["op"] for op in ops),
        "ops_in_file": dict(conversion.ops.most_common()),
        "transposes": sum(op["transpose_reason"] is not None for op in ops),
        "placement": placement and _placement(ops),
        "arena": {"bytes": placement and placement.arena, "live_bytes": signatures[0]["live_bytes"]},
        "tiling": conversion.tiling and _tiling(conversion.tiling),
        "usage": placement and placement.usage and _usage(placement.usage),
        "vela": placement and placement.vela and placement.vela._asdict(),
        "nodes": nodes,
        "ops": ops,
    }


def nodes_of(events: Iterable[Event], signatures: Sequence[int] = (0,)) -> list[Report]:
    nodes: dict[str, list[dict[str, str]]] = {}
    seen = set()
    for event in events:
        if event.node and (event.kind == "emitted" or event not in seen):  # a loop's body is lowered several times
            seen.add(event)
            nodes.setdefault(event.node, []).append({"kind": event.kind, "text": event.text, "rule": event.at})
    return [{"node": node, "signatures": list(signatures), "events": own} for node, own in nodes.items()]


def _signature(key: str, graph: Graph, record: Record) -> Report:
    errors = _rounded(record.max_errors)
    return {
        "key": key or None,
        "model": record.model,
        "inputs": [_port(name, x) for name, x in graph.named_inputs.items()],
        "outputs": [_port(name, x) | {"max_error": errors.get(name)} for name, x in graph.named_outputs.items()],
        "ops_before": _counted(record.source_ops),
        "layer_sqnr": _rounded(record.layer_sqnr),
        "live_bytes": _live_bytes(graph),
    }


def _port(name: str, tensor: Tensor) -> Report:
    return {"name": name, "type": repr(tensor), "quantization": quantization_text(tensor)}


def _placement(ops: list[OpFacts]) -> Report:
    on_device = [(op["signature"], op["partition"]) for op in ops if op["device"] == "npu"]
    on_cpu = sum(op["cpu_reason"] is not None for op in ops)
    return {"npu_ops": len(on_device), "cpu_ops": on_cpu, "npu_partitions": len(set(on_device))}


def _tiling(tiling: Tiling) -> Report:
    chains = [chain._asdict() | {"shape": list(chain.shape), "grid": list(chain.grid)} for chain in tiling.chains]
    return tiling._asdict() | {"chains": chains}


def _usage(usage: Usage) -> Report:
    nodes = {node: use._asdict() for node, use in usage.nodes.items()}
    return usage._asdict() | {"memories": [memory._asdict() for memory in usage.memories], "nodes": nodes}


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


def _counted(names: Iterable[str]) -> dict[str, int]:
    return dict(Counter(names).most_common())


def _rounded(figures: Mapping[str, float]) -> dict[str, float | None]:
    return {name: _finite(figure) for name, figure in figures.items()}


def _finite(number: float) -> float | None:
    return float(f"{number:.4g}") if math.isfinite(number) else None
