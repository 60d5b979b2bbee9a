"""Gives a command the graph of builtins that computes its results from its operands, as those are stored."""

import contextlib
from collections.abc import Container
from dataclasses import replace

from ...errors import RuleError
from ...ir import Graph, Op, Tensor
from ...npu.axis_order import CHANNELS_FIRST, transposed
from ...npu.device import Device
from ...npu.packing import unpacked
from ...passes.layout import CHANNELS_LAST
from ...passes.legalize import decompose_all
from .operands import Operands


def meaning_of(op: Op, operands: Operands, image: Op | None, device: Device) -> Graph:
    """`image` is the channels-last op that a channels-first one stands for."""
    spec, logical = device.table[op.kind], image or op
    stored, packings, _, bound = operands

    def meaning(known: Container[Tensor]) -> Graph:
        """Only the `known` constants can be read while the op is decomposed, and so be folded into new ones."""
        graph = Graph([Tensor(x.dtype, x.shape, quantization=x.quantization) for x in bound])
        stand_ins, inputs = dict(zip(bound, graph.inputs, strict=True)), list(logical.inputs)
        for i, x in enumerate(stored):
            if x is None or x not in stand_ins or (x in known and i not in packings):
                continue
            if i in packings:
                inputs[i] = unpacked(logical, packings[i], stand_ins[x], device, graph.ops)
            elif image and len(x.shape) == 4:
                inputs[i] = transposed(stand_ins[x], CHANNELS_LAST, device.workspace, op.origin, graph.ops)
            else:
                inputs[i] = stand_ins[x]
        graph.outputs = [replace(x, source=None) for x in logical.outputs]
        graph.ops.append(Op(op.kind, inputs, graph.outputs, op.options, op.origin))
        if image:
            graph.outputs = [
                transposed(x, CHANNELS_FIRST, device.workspace, op.origin, graph.ops) for x in graph.outputs
            ]
        decompose_all(graph, device.workspace)
        graph.ops = [step.rewired(stand_ins) for step in graph.ops]
        return graph

    # What an op means may read the values of its constants. It gets no more of them than it needs.
    constants = [x for x in bound if x.is_constant and spec.is_decomposable]
    indices = [x for x in constants if x.dtype != "f32" and not x.quantization]
    for known in (indices, [*indices, *(x for x in constants if x.count == 1)]):
        with contextlib.suppress(RuleError):
            return meaning(known)
    return meaning(constants)
