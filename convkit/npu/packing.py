"""Stores a constant as a target's `packs` says. That comes after quantization, so each channel keeps its own scale."""

import numpy as np

from ..builder import Builder
from ..builder.editor import detached_ops, macro_ops
from ..builder.inference import scope_of
from ..errors import ExecutionError, RuleError
from ..execute import execute
from ..ir import Array, Graph, Op, Tensor, Undecided
from ..language.evaluation.bodies import evaluate
from ..language.evaluation.values import Refusal
from ..language.specs.parsing import place_of
from ..passes.legalize import decompose_all
from .device import Device


def packed(op: Op, name: str, x: Tensor, device: Device) -> Tensor:
    """The operand `x` of that name as the device stores it, once it is shown that `unpack` restores it."""

    def run(step: str, array: Array) -> Array:
        try:
            return execute(_graph(op, name, step, Tensor.of(array), device), [array], None)[0]
        except ExecutionError as error:
            raise _fault(op, name, step, device, f"fails: {error}") from None

    stored = run("pack", x.data)
    restored = run("unpack", stored)
    if restored.dtype != x.data.dtype or not np.array_equal(restored, x.data, equal_nan=True):
        raise _fault(op, name, "unpack", device, "does not give back what was packed")
    return Tensor.of(stored)


def unpacked(op: Op, name: str, stored: Tensor, device: Device, ops: list[Op]) -> Tensor:
    """Appends the ops that restore the operand to `ops`, and returns it."""
    graph, original = _graph(op, name, "unpack", stored, device), _operand(op, name, device)
    stand_ins = {graph.inputs[0]: stored}
    ops += [step.rewired(stand_ins) for step in graph.ops]
    # The steps so far work on plain integers. This one gives them their scales back.
    codes = stand_ins.get(graph.outputs[0], graph.outputs[0])
    ops += macro_ops(device.workspace, op.origin, "with_shape", codes, list(original.shape))
    ops[-1].outputs[0].quantization = original.quantization
    return ops[-1].outputs[0]


def _operand(op: Op, name: str, device: Device) -> Tensor:
    return next(x for own, x in device.table[op.kind].named(op.inputs) if x and own == name)


def _graph(op: Op, name: str, step: str, like: Tensor, device: Device) -> Graph:
    """The graph of `pack` or `unpack`, on a tensor like the given one."""
    original, given = _operand(op, name, device), Tensor(like.dtype, like.shape)

    def build(builder: Builder, blank: Tensor) -> object:
        names = {name: blank} if step == "pack" else {name: Tensor(original.dtype, original.shape), "packed": blank}
        scope = scope_of(builder, op)
        scope.names.update(device.common_names(op) | names)
        return evaluate(device.accepted[op.kind].packs[name][step], scope)

    try:
        result, ops = detached_ops(device.workspace, op.origin, given, build)
    except (Refusal, Undecided) as refusal:
        raise _fault(op, name, step, device, f"fails: {refusal}") from None
    graph = Graph([given], [result], ops)
    graph.prune()
    read = [result, *(x for own in graph.ops for x in own.inputs if x)]
    made = {given, *(x for own in graph.ops for x in own.outputs)}
    if not all(x in made or x.is_constant for x in read):
        source = f"`{name}`" if step == "pack" else "`packed`"
        raise _fault(op, name, step, device, f"may read the values of {source} only")
    decompose_all(graph, device.workspace)
    return graph


def _fault(op: Op, name: str, step: str, device: Device, what: str) -> RuleError:
    place = place_of(device.accepted[op.kind].packs[name][step])
    return RuleError(f"in {device.name}, `{step}` of the {name} of {op.kind} of {op.origin.node} {what}{place}")
