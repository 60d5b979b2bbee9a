"""Applies a target's `edges` rules until none fits, and then shows that no edge breaks one."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

from ..builder import Workspace
from ..builder.editor import detached_ops
from ..errors import RuleError, UnsupportedError
from ..ir import Graph, Op, Origin, Tensor, Undecided
from ..language.evaluation.bodies import evaluate, holds
from ..language.evaluation.scope import Lazy, Scope
from ..language.evaluation.values import Refusal
from ..language.specs.parsing import place_of
from ..language.specs.targets import EdgeRule
from .device import Device, Traits

_MOST_ROUNDS = 16


class _Edge(NamedTuple):
    consumer: Op | None  # None for an output of the model
    position: int
    tensor: Tensor


def repair_edges(graph: Graph, workspace: Workspace, is_final: bool) -> None:
    device = Device(workspace)
    rules = device.target.edges
    if not rules:
        return
    repairs = [rule for rule in rules if rule.insert is not None]
    checks = [rule for rule in rules if is_final and rule.insert is None]
    for _ in range(_MOST_ROUNDS):
        edges = _Edges(graph, device, is_final)
        if not sum(map(edges.repair, repairs)):
            break
    else:
        edges, checks = _Edges(graph, device, is_final), repairs + checks
    left = {
        f"  {edge.consumer.origin.node if edge.consumer else 'an output'}: {rule.name}{place_of(list(rule.when))}": None
        for rule in checks
        for edge in (_Edges(graph, device, is_final, on_cpu=True) if rule.on_cpu else edges).breaking(rule)
    }
    if left:
        raise UnsupportedError("\n".join([f"these edges break a rule of the target {device.name}:", *left]))


class _Edges:
    """The edges that the device sees. To it, what the CPU writes is an input, and what the CPU reads an output."""

    def __init__(self, graph: Graph, device: Device, is_final: bool, on_cpu: bool = False) -> None:
        self.graph, self.device, self.is_final, self.on_cpu = graph, device, is_final, on_cpu
        state = device.workspace.state
        self.variables = [graph.named_inputs[name] for name in state]
        self.updates = {graph.output_names.index(name) for name in state.values()}
        self.readers: dict[Tensor, dict[_Edge, None]] = {}
        for edge in self._into([*graph.ops, None]):
            self._connect(edge)
        self._traits: dict[Op, Traits | None] = {}
        self._outside = cache(lambda role, x: device.traits(Op(role, [x], [Tensor(x.dtype, x.shape)], {})))

    def repair(self, rule: EdgeRule) -> bool:
        """Readers of one tensor share what is inserted."""
        before, shared = dict[Op | None, list[Op]](), dict[Tensor, Tensor]()
        for edge in self.breaking(rule):
            consumer, position, x = edge
            if x not in shared or not rule.shared:
                shared[x], ops = self._inserted(rule, edge)
                before.setdefault(consumer, []).extend(ops)
                for new in self._into(ops):
                    self._connect(new)
            self._operands(consumer)[position] = shared[x]
            del self.readers[x][edge]
            self._connect(edge._replace(tensor=shared[x]))
            if consumer:
                self._traits.pop(consumer, None)
        self.graph.ops = [new for op in self.graph.ops for new in (*before.get(op, ()), op)] + before.get(None, [])
        return bool(before)

    def breaking(self, rule: EdgeRule) -> Iterator[_Edge]:
        """Each edge is judged in its turn, since mending one may settle the next."""
        builder = self.device.builder
        for edge in self._into([*self.graph.ops, None]):
            ends = edge.consumer, edge.tensor.producer
            is_seen = not any(ends) or (not edge.consumer and rule.all_outputs)
            if not is_seen and not any(map(self._on_device, ends)):
                continue
            scope = Scope(builder, self._names(edge))
            builder.budget.renew()
            try:
                if all(holds(guard, scope) for guard in rule.when):
                    yield edge
            except Refusal as refusal:
                raise RuleError(f"an edge rule of {self.device.name} fails on {edge.tensor}: {refusal}") from None

    def _inserted(self, rule: EdgeRule, edge: _Edge) -> tuple[Tensor, list[Op]]:
        x, workspace, subject = edge.tensor, self.device.workspace, f"the edge rule `{rule.name}` of {self.device.name}"
        neighbour, names = edge.consumer or x.producer, self._names(edge)
        origin = neighbour.origin if neighbour else Origin()
        try:
            result, ops = detached_ops(
                workspace, origin, x, lambda builder, blank: evaluate(rule.insert, Scope(builder, names | {"x": blank}))
            )
        except (Refusal, Undecided) as refusal:
            raise RuleError(f"{subject} fails on {x}: {refusal}") from None
        if (result.dtype, result.shape) != (x.dtype, x.shape) or not result.producer:
            raise RuleError(f"{subject} must insert an op that gives {x}, not {result}{place_of(rule.insert)}")
        return result, ops

    def _operands(self, consumer: Op | None) -> list[Any]:
        return consumer.inputs if consumer else self.graph.outputs

    def _into(self, consumers: list[Any]) -> Iterator[_Edge]:
        return (_Edge(op, i, x) for op in consumers for i, x in enumerate(self._operands(op)) if x)

    def _connect(self, edge: _Edge) -> None:
        self.readers.setdefault(edge.tensor, {})[edge] = None

    def _on_device(self, op: Op | None) -> Traits | None:
        if op and op not in self._traits:
            # Some backends take any batch, and edges must be right for those too.
            is_refused = not self.on_cpu and self.device.refusal(op, self.is_final, any_batch=True)
            self._traits[op] = None if is_refused else self.device.traits(op)
        return self._traits[op] if op else None

    def _producer(self, x: Tensor) -> Traits:
        role = "constant" if x.is_constant else "memory" if x in self.variables else "input"
        return self._on_device(x.producer) or self._outside(role, x)

    def _consumer(self, edge: _Edge) -> Traits:
        role = "memory" if edge.consumer is None and edge.position in self.updates else "output"
        return self._on_device(edge.consumer) or self._outside(role, edge.tensor)

    def _names(self, edge: _Edge) -> dict[str, Any]:
        def lazy(name: str, compute: Callable[[], Any]) -> dict[str, Lazy]:
            return {name: Lazy(lambda scope: scope.names.update({name: compute()}))}

        x, consumer = edge.tensor, self._consumer(edge)
        return {
            "x": x,
            "position": edge.position,
            "state": self.variables,
            "producer": self._producer(x),
            "consumer": consumer,
            **lazy("producers", lambda: [self._producer(operand) for operand in consumer["operands"]]),
            **lazy("consumers", lambda: [self._consumer(reader) for reader in self.readers[x]]),
        }
