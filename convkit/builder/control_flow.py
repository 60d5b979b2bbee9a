"""`branch` and `loop`: lowers callables into subgraphs, and lifts what they capture into operands."""

from collections.abc import Iterator
from typing import Any

from ..ir import Graph, Size, Tensor, sizes
from ..language.evaluation.scope import Function
from ..language.evaluation.values import Invalid, Refusal
from .base import AbstractBuilder


class Fork(Refusal):
    """A branch's arms differ in rank or in length, so what follows has to be lowered once for each arm."""

    def __init__(self, condition: Any) -> None:
        key = condition_key(condition)
        names = ", ".join(map(str, sizes.symbols_in([key]))) if isinstance(key, Size) else ""
        hint = f", depending on {names}; pin the sizes with --dim or --shape" if names else ""
        super().__init__(f"it can give results of different ranks, types or lengths{hint}")
        self.condition = condition


def condition_key(condition: Any) -> object:
    return condition.sizes.item() if isinstance(condition, Tensor) and condition.sizes is not None else condition


def branch(builder: AbstractBuilder, condition: Any, then: Function, otherwise: Function) -> Any:
    if isinstance(condition, Tensor) and condition.is_constant:
        condition = condition.data.item()
    key = condition_key(condition)
    if key in builder.assumed or not isinstance(condition, Tensor | Size):
        return (then if builder.assumed.get(key, key) else otherwise)(builder)

    arms, results, failures = {}, {}, {}
    for taken, arm in ((True, then), (False, otherwise)):
        arms[taken] = builder.arm()
        arms[taken].assumed[key] = taken
        try:
            results[taken] = arm(arms[taken])
        except Invalid as failure:
            failures[taken] = failure
        except Fork:
            raise Fork(condition) from None  # the inner condition exists only inside this arm
    if failures:
        taken = False not in results
        if not results:
            raise failures[True]
        return _only_arm(builder, condition, taken, then if taken else otherwise, failures[not taken])

    results = {taken: _as_tensors(arms[taken], result) for taken, result in results.items()}
    for taken in (True, False, True):
        results[taken] = _alike(arms[taken], results[taken], results[not taken])
    if _outline(results[True]) != _outline(results[False]):
        raise Fork(condition)
    leaves = {taken: _leaves(results[taken]) for taken in arms}
    graphs, captured = _close([(arms[taken], [], leaves[taken], False) for taken in arms])
    outputs = builder.call("run_branch", builder.tensor(condition, "bool"), captured, *graphs) if leaves[True] else []
    # What both arms agree on stays known.
    kept = (a if _is_same(builder, a, b) else x for a, b, x in zip(leaves[True], leaves[False], outputs, strict=True))
    return _rebuilt(results[True], kept)


def _only_arm(builder: AbstractBuilder, condition: Any, taken: bool, arm: Function, failure: Invalid) -> Any:
    """The source fails in the other arm. So must the converted model, which otherwise needs no branch."""
    builder.workspace.note(f"{builder.workspace.provenance.origin.node} has a branch that cannot run: {failure}")
    key = condition_key(condition)
    if isinstance(key, Size):
        builder.expect(key if taken else 1 - key)
    builder.assumed[key] = taken
    result = _as_tensors(builder, arm(builder))
    flag = builder.tensor(condition, "bool")
    return _rebuilt(result, (builder.call("asserted", leaf, flag, taken) for leaf in _leaves(result)))


def loop(builder: AbstractBuilder, condition: Function, body: Function, state: Any) -> Any:
    """Lowers the body again and again, until the form and the shapes of the state hold for every iteration."""
    state = _as_tensors(builder, state)
    varying: set[tuple[int, int]] = set()
    while True:
        initial = _leaves(state)
        parameters = [
            Tensor(x.dtype, tuple(sizes.symbol() if (i, axis) in varying else n for axis, n in enumerate(x.shape)))
            for i, x in enumerate(initial)
        ]
        inside = builder.nested(parameters)
        try:
            after = _as_tensors(inside, body(inside, *_arguments(state, parameters)))
        except Fork as fork:
            if at_hand(builder, condition_key(fork.condition)):
                raise
            raise Refusal("a branch in the loop gives results of different ranks or types") from None
        wider = _alike(builder, state, after)
        if _outline(wider) != _outline(state):
            state, varying = wider, set()
            continue
        after = _alike(inside, after, state)
        if _outline(after) != _outline(state):
            raise Refusal(f"a loop takes the state {state}, and gives back {after}")
        results = _leaves(after)
        changed = {
            (i, axis) for i, x in enumerate(results) for axis, n in enumerate(x.shape) if n != parameters[i].shape[axis]
        }
        if changed <= varying:
            break
        varying |= changed
    tested = [Tensor(parameter.dtype, parameter.shape) for parameter in parameters]
    test = builder.nested(tested)
    verdict = test.tensor(condition(test, *_arguments(state, tested)), "bool")
    graphs, captured = _close([(test, tested, [verdict], False), (inside, parameters, results, True)])
    final = builder.call("run_loop", [*initial, *captured], *graphs)
    kept = (
        first if result is parameter or _is_same(builder, first, result) else last
        for first, parameter, result, last in zip(initial, parameters, results, final, strict=False)
    )
    return _rebuilt(state, kept)


def _arguments(state: object, parameters: list[Tensor]) -> list[object]:
    """What a loop's functions take: the items of a list, or a record as a whole."""
    inside = _rebuilt(state, iter(parameters))
    return inside if isinstance(inside, list) else [inside]


def at_hand(builder: AbstractBuilder, size: Any) -> bool:
    """Whether this graph can compute a size, which it cannot if that belongs to a subgraph."""
    return isinstance(size, int | Size) and builder.can_compute(size)


def input_ranks(_: AbstractBuilder, graph: Any) -> list[int | None]:
    return list(graph.input_ranks)


def _close(parts: list[tuple[AbstractBuilder, list[Tensor], list[Tensor], bool]]) -> tuple[list[Graph], list[Tensor]]:
    """Gives the subgraphs of one op the same inputs: their own, then all that any of them captures."""
    graphs = [builder.graph(inputs, outputs) for builder, inputs, outputs, _ in parts]
    used = {x for graph in graphs for x in (*graph.outputs, *(x for op in graph.ops for x in op.inputs))}
    captured = list({outer: None for part in parts for outer, inner in part[0].captures.items() if inner in used})
    for graph, (builder, _, _, hands_on) in zip(graphs, parts, strict=True):
        stand_ins = [builder.capture(outer) for outer in captured]
        graph.inputs, graph.outputs = [*graph.inputs, *stand_ins], [*graph.outputs, *stand_ins * hands_on]
    return graphs, captured


def _is_same(builder: AbstractBuilder, a: Tensor, b: Tensor) -> bool:
    """Whether two tensors surely hold the same, and this graph knows what."""
    if a.sizes is None or b.sizes is None:
        return a is b and a.is_constant
    return a.sizes.tolist() == b.sizes.tolist() and all(at_hand(builder, size) for size in a.sizes.flat)


def _as_tensors(builder: AbstractBuilder, values: Any) -> Any:
    """Numbers among the results or the state become tensors. In lists and records further in they stay as they are."""
    if isinstance(values, dict):
        return type(values)(zip(values, _as_tensors(builder, list(values.values())), strict=True))
    if not isinstance(values, list):
        return _as_tensors(builder, [values])[0]
    return [x if x is None or isinstance(x, list | dict | str) else builder.tensor(x) for x in values]


def _alike(builder: AbstractBuilder, values: Any, others: Any) -> Any:
    """Lets the rules bring each list among `values` into a form that can hold its counterpart too."""
    if isinstance(values, dict) and isinstance(others, dict) and values.keys() == others.keys():
        fields = _alike(builder, list(values.values()), [others[key] for key in values])
        return type(values)(zip(values, fields, strict=True))
    if not (isinstance(values, list) and isinstance(others, list) and len(values) == len(others)):
        return values
    pairs = zip(values, others, strict=True)
    return [builder.call("alike", x, y) if isinstance(x, list) else _alike(builder, x, y) for x, y in pairs]


def _leaves(value: Any) -> list[Tensor]:
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value, key=str)]  # both sides may list their fields in another order
    if isinstance(value, list):
        return [leaf for item in value for leaf in _leaves(item)]
    return [value] if isinstance(value, Tensor) else []


def _rebuilt(model: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(model, dict):
        return type(model)(model | {key: _rebuilt(model[key], leaves) for key in sorted(model, key=str)})
    if isinstance(model, list):
        return [_rebuilt(item, leaves) for item in model]
    return next(leaves) if isinstance(model, Tensor) else model


def _outline(value: Any) -> Any:
    return _rebuilt(value, ((leaf.dtype, len(leaf.shape)) for leaf in _leaves(value)))


FUNCTIONS: dict[str, Function] = {"branch": branch, "loop": loop, "at_hand": at_hand, "input_ranks": input_ranks}
