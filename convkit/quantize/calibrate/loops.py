"""Finds what a loop accumulates, since that may outgrow any calibrated range."""

from collections.abc import Iterator
from functools import partial

from ...ir import Op, Tensor
from ...passes.dataflow import Dataflow


def state_updates(flow: Dataflow, loop: Op) -> Iterator[Op]:
    """The ops that take a loop's state to its next value past every layer. It may grow with the count of turns."""
    body = loop.subgraphs[-1]
    changing = [(old, new) for old, new in zip(body.inputs, body.outputs, strict=True) if old is not new]
    plain = [op for op in body.ops if not flow.has(op, "weighted") and not flow.is_bounded(op)]
    from_state: set[Tensor | None] = {old for old, _ in changing if old.dtype == "f32"}
    for op in plain:
        if not from_state.isdisjoint(op.inputs):
            from_state.update(x for x in op.outputs if x.dtype == "f32")
    to_state: set[Tensor | None] = {new for _, new in changing}
    for op in reversed(plain):
        if not to_state.isdisjoint(op.outputs) and not from_state.isdisjoint(op.inputs):
            to_state.update(op.inputs)
            yield op


def totals(flow: Dataflow, loop: Op) -> list[Tensor]:
    """The inputs of a loop's body that are added to or multiplied on the way to their own next value.

    A state that passes through a layer, a bounded function or a gate, as in an LSTM, is no total.
    """
    body, found = loop.subgraphs[-1], []
    beyond_one_turn = {*body.inputs, *loop.outputs}

    def carries(dtype: str, x: Tensor) -> bool:
        if x.dtype != dtype or x in beyond_one_turn:
            return False
        op = x.producer
        return op is None or not (flow.has(op, "weighted") or flow.is_bounded(op) or _is_gate(flow, op))

    for old, new in zip(body.inputs, body.outputs, strict=True):
        passes = partial(carries, old.dtype)
        changed = [x for x in flow.computed_from([old], passes) if x.producer and _can_grow(flow, x.producer)]
        if new in changed or new in flow.computed_from(changed, passes):
            found.append(old)
    return found


def _can_grow(flow: Dataflow, op: Op) -> bool:
    return flow.has(op, "adds") or flow.form(op).adds or _is_product(flow, op)


def _is_product(flow: Dataflow, op: Op) -> bool:
    return flow.has(op, "broadcasts") and flow.table[op.kind].magnitude is not None and not flow.form(op).adds


def _is_gate(flow: Dataflow, op: Op) -> bool:
    return _is_product(flow, op) and not flow.probabilities.isdisjoint(op.inputs)


def has_open_trip_count(flow: Dataflow, loop: Op) -> bool:
    """Whether the count of turns depends on the model's inputs, by their values or by their sizes."""
    sizes = [x for op in flow.ops if flow.reads_sizes(op) and op.first_input.has_open_size for x in op.outputs]
    [goes_on] = loop.subgraphs[0].outputs
    return goes_on in flow.data or goes_on in flow.computed_from(sizes)
