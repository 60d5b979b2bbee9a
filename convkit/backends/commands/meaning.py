"""Gives a command its operands as they are stored, and the graph of builtins that computes its results from those."""

import contextlib
from collections.abc import Container
from dataclasses import replace

from ...errors import RuleError
from ...ir import Graph, Op, Tensor
from ...npu.axis_order import CHANNELS_FIRST, transposed
from ...npu.device import Device
from ...npu.packing import packed, unpacked
from ...passes.layout import CHANNELS_LAST
from ...passes.legalize import decompose_all


def operands_and_meaning(op: Op, image: Op | None, device: Device, on_cpu: bool) -> tuple[list[Tensor], Graph]:
    """`image` is the channels-last op that a channels-first one stands for."""
    spec, logical = device.table[op.kind], image or op
    stored, packings = list(op.inputs), dict[int, str]()
    for i, (name, x) in enumerate(spec.named(logical.inputs)):
        if x and not on_cpu and name in device.accepted[op.kind].packs:
            stored[i], packings[i] = packed(logical, name, x, device), name
    bound = [x for x in stored if x] if on_cpu else device.bound(Op(op.kind, stored, [], op.options))

    def meaning(known: Container[Tensor]) -> Graph:
        """Only the `known` constants can be read while the op is decomposed, and so be folded into new ones."""
        graph = Graph([Tensor(x.dtype, x.shape, quantization=x.quantization) for x in bound])
        stand_ins, operands = dict(zip(bound, graph.inputs, strict=True)), list(logical.inputs)
        for i, x in enumerate(stored):
            if x is None or x not in stand_ins or (x in known and i not in packings):
                continue
            if i in packings:
                operands[i] = unpacked(logical, packings[i], stand_ins[x], device, graph.ops)
            elif image and len(x.shape) == 4:
                operands[i] = transposed(stand_ins[x], CHANNELS_LAST, device.workspace, op.origin, graph.ops)
            else:
                operands[i] = stand_ins[x]
        graph.outputs = [replace(x, source=None) for x in logical.outputs]
        graph.ops.append(Op(op.kind, operands, graph.outputs, op.options, op.origin))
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
            return bound, meaning(known)
    return bound, meaning(constants)
