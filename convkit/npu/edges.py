"""Applies a target's `edges` rules until none fits, and then shows that no edge breaks one."""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from ..errors import RuleError, UnsupportedError
from ..graph import Graph, Op, Origin, Tensor, Undecided
from ..language.bodies import as_list, evaluate, holds
from ..language.scope import Scope
from ..language.values import Refusal
from ..passes import Builder
from .device import Device, Traits

_MOST_ROUNDS = 16


class _Edge(NamedTuple):
    consumer: Op | None  # None for an output of the model
    position: int
    tensor: Tensor
    names: dict[str, Any]


def repair_edges(graph: Graph, device: Device, is_final: bool) -> None:
    rules = {name: rule for name, rule in device.target.get("edges", {}).items() if rule}
    for _ in range(_MOST_ROUNDS + max((len(op.inputs) for op in graph.ops), default=0)):
        repaired = [_repair(graph, device, name, rule, is_final) for name, rule in rules.items() if "insert" in rule]
        if not any(repaired):
            break
    left = {
        f"  {edge.consumer.origin.node if edge.consumer else 'an output'}: {name}": None
        for name, rule in rules.items()
        if is_final or "insert" in rule
        for edge in _broken(graph, device, rule, is_final)
    }
    if left:
        raise UnsupportedError("\n".join([f"these edges break a rule of the target {device.name}:", *left]))


def _repair(graph: Graph, device: Device, name: str, rule: dict[str, Any], is_final: bool) -> bool:
    """Mends one operand of each op, since that may settle its others. Readers of one tensor share what is inserted."""
    mended, before = set[Op](), dict[Op | None, list[Op]]()
    shared: dict[Tensor, Tensor] = {}
    for edge in list(_broken(graph, device, rule, is_final)):
        if edge.consumer in mended:
            continue
        if edge.tensor not in shared or not rule.get("shared", True):
            shared[edge.tensor], ops = _inserted(device, name, rule, edge)
            before.setdefault(edge.consumer, []).extend(ops)
        (edge.consumer.inputs if edge.consumer else graph.outputs)[edge.position] = shared[edge.tensor]
        mended.update([edge.consumer] if edge.consumer else [])
    graph.ops = [new for op in graph.ops for new in (*before.get(op, ()), op)] + before.get(None, [])
    return bool(before)


def _inserted(device: Device, name: str, rule: dict[str, Any], edge: _Edge) -> tuple[Tensor, list[Op]]:
    x, builder = edge.tensor, Builder(device.workspace)
    neighbour = edge.consumer or x.producer
    device.workspace.origin = neighbour.origin if neighbour else Origin()
    builder.keeps_idle_ops = True
    builder.budget.renew()
    stand_in = Tensor(x.dtype, x.shape)  # a constant would be folded
    try:
        result = builder.tensor(evaluate(rule["insert"], Scope(builder, edge.names | {"x": stand_in})))
    except (Refusal, Undecided) as refusal:
        raise RuleError(f"the edge rule `{name}` of {device.name} fails on {x}: {refusal}") from None
    if (result.dtype, result.shape) != (x.dtype, x.shape) or not result.producer:
        raise RuleError(f"the edge rule `{name}` of {device.name} must insert an op that gives {x}, not {result}")
    for op in builder.ops:
        op.inputs = [x if operand is stand_in else operand for operand in op.inputs]
        for output in (output for output in op.outputs if output.dtype == x.dtype):
            output.quantization = x.quantization
    return result, builder.ops


def _broken(graph: Graph, device: Device, rule: dict[str, Any], is_final: bool) -> Iterator[_Edge]:
    builder = Builder(device.workspace)
    for edge in _edges(graph, device, is_final):
        builder.budget.renew()
        try:
            if all(holds(guard, Scope(builder, edge.names)) for guard in as_list(rule["when"])):
                yield edge
        except Refusal as refusal:
            raise RuleError(f"an edge rule of {device.name} fails on {edge.tensor}: {refusal}") from None


def _edges(graph: Graph, device: Device, is_final: bool) -> Iterator[_Edge]:
    """The edges that the device sees. To it, what the CPU writes is an input, and what the CPU reads an output."""
    placed = {op: device.traits(op) for op in graph.ops if not device.refusal(op, is_final)}
    uses: list[tuple[Op | None, int, Tensor]] = [(op, i, x) for op in graph.ops for i, x in enumerate(op.inputs) if x]
    uses += [(None, i, x) for i, x in enumerate(graph.outputs)]
    readers: dict[Tensor, list[tuple[Op | None, int]]] = {}
    for op, position, x in uses:
        readers.setdefault(x, []).append((op, position))
    state = device.workspace.state
    variables = {graph.inputs[graph.input_names.index(name)] for name in state}
    updates = {graph.output_names.index(name) for name in state.values()}

    @cache
    def end(op: Op | None, x: Tensor, outside: str) -> Traits:
        return placed[op] if op in placed else device.traits(Op(outside, [x], [Tensor(x.dtype, x.shape)], {}))

    def producer(x: Tensor) -> Traits:
        return end(x.producer, x, "constant" if x.is_constant else "memory" if x in variables else "input")

    def consumer_of(op: Op | None, position: int, x: Tensor) -> Traits:
        return end(op, x, "memory" if op is None and position in updates else "output")

    for op, position, x in uses:
        if op in placed or x.producer in placed or (op is None and x.producer is None):
            consumer = consumer_of(op, position, x)
            yield _Edge(op, position, x, {
                "x": x,
                "position": position,
                "state": list(variables),
                "producer": producer(x),
                "consumer": consumer,
                "producers": [producer(operand) for operand in consumer["operands"]],
                "consumers": [consumer_of(*reader, x) for reader in readers[x]],
            })  # fmt: skip
