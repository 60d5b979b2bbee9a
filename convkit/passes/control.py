"""`branch` and `loop`: lowers callables into subgraphs, and lifts what they capture into operands."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..graph import Graph, Size, Tensor, sizes
from ..language.scope import Function
from ..language.values import Invalid, Refusal

if TYPE_CHECKING:
    from .builder import Builder


class Fork(Refusal):
    """A branch's arms differ in rank or in length, so what follows has to be lowered once for each arm."""

    def __init__(self, condition: Any) -> None:
        super().__init__("its two branches give results of different ranks, types or lengths")
        self.condition = condition


def condition_key(condition: Any) -> object:
    return condition.sizes.item() if isinstance(condition, Tensor) and condition.sizes is not None else condition


def branch(builder: Builder, condition: Any, then: Function, otherwise: Function) -> Any:
    if isinstance(condition, Tensor) and condition.is_constant:
        condition = condition.data.item()
    key = condition_key(condition)
    if key in builder.assumed or not isinstance(condition, Tensor | Size):
        return (then if builder.assumed.get(key, key) else otherwise)(builder)

    arms, results, failures = {}, {}, {}
    for taken, arm in ((True, then), (False, otherwise)):
        arms[taken] = builder.nested()
        arms[taken].assumed[key] = taken
        try:
            results[taken] = arm(arms[taken])
        except Invalid as failure:
            failures[taken] = failure
    if failures:
        taken = False not in results
        if not results:
            raise failures[True]
        return _only_arm(builder, condition, taken, then if taken else otherwise, failures[not taken])

    leaves = {taken: [arms[taken].tensor(leaf) for leaf in _leaves(results[taken])] for taken in arms}
    if _outline(results[True], leaves[True]) != _outline(results[False], leaves[False]):
        raise Fork(condition)
    graphs, captured = _close([(arms[taken], [], leaves[taken], False) for taken in arms])
    outputs = builder.call("run_branch", builder.tensor(condition, "bool"), captured, *graphs)
    return _rebuilt(results[True], iter(outputs))


def _only_arm(builder: Builder, condition: Any, taken: bool, arm: Function, failure: Invalid) -> Any:
    """The source fails in the other arm. So must the converted model, which otherwise needs no branch."""
    builder.workspace.notes[f"{builder.workspace.origin.node} has a branch that cannot run: {failure}"] = None
    key = condition_key(condition)
    if isinstance(key, Size):
        builder.expect(key if taken else 1 - key)
    builder.assumed[key] = taken
    result = arm(builder)
    flag = builder.tensor(condition, "bool")
    checked = (builder.call("asserted", builder.tensor(leaf), flag, taken) for leaf in _leaves(result))
    return _rebuilt(result, checked)


def loop(builder: Builder, condition: Function, body: Function, state: list[Any]) -> list[Tensor]:
    initial = [builder.tensor(item) for item in state]
    shapes = [tensor.shape for tensor in initial]
    varying: set[tuple[int, int]] = set()
    while True:
        parameters = [Tensor(tensor.dtype, shape) for tensor, shape in zip(initial, shapes, strict=True)]
        inside = builder.nested(parameters)
        results = [inside.tensor(result) for result in body(inside, *parameters)]
        if _outline(state, results) != _outline(state, initial) or len(results) != len(initial):
            raise Refusal(f"a loop takes the state {initial}, and gives back {results}")
        changed = {
            (i, axis)
            for i, result in enumerate(results)
            for axis, size in enumerate(result.shape)
            if size != shapes[i][axis]
        }
        if changed <= varying:
            break
        varying |= changed
        shapes = [
            tuple(sizes.symbol() if (i, axis) in varying else size for axis, size in enumerate(tensor.shape))
            for i, tensor in enumerate(initial)
        ]
    tested = [Tensor(parameter.dtype, parameter.shape) for parameter in parameters]
    test = builder.nested(tested)
    verdict = test.tensor(condition(test, *tested), "bool")
    graphs, captured = _close([(test, tested, [verdict], False), (inside, parameters, results, True)])
    return list(builder.call("run_loop", [*initial, *captured], *graphs)[: len(initial)])


def _close(parts: list[tuple[Builder, list[Tensor], list[Tensor], bool]]) -> tuple[list[Graph], list[Tensor]]:
    """Gives the subgraphs of one op the same inputs: their own, then all that any of them captures."""
    graphs = [builder.graph(inputs, outputs) for builder, inputs, outputs, _ in parts]
    used = {x for graph in graphs for x in (*graph.outputs, *(x for op in graph.ops for x in op.inputs))}
    captured = list({outer: None for part in parts for outer, inner in part[0].captures.items() if inner in used})
    for graph, (builder, _, _, hands_on) in zip(graphs, parts, strict=True):
        stand_ins = [builder.capture(outer) for outer in captured]
        graph.inputs, graph.outputs = [*graph.inputs, *stand_ins], [*graph.outputs, *stand_ins * hands_on]
    return graphs, captured


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, list):
        return [leaf for item in value for leaf in _leaves(item)]
    return [] if value is None else [value]


def _rebuilt(model: Any, leaves: Any) -> Any:
    if isinstance(model, list):
        return [_rebuilt(item, leaves) for item in model]
    return None if model is None else next(leaves)


def _outline(model: Any, leaves: list[Tensor]) -> Any:
    return _rebuilt(model, iter([0] * len(_leaves(model)))), [(leaf.dtype, len(leaf.shape)) for leaf in leaves]
