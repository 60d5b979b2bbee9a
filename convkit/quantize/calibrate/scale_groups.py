"""Finds the activations that must, or had better, share a scale and a zero point."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from ...ir import Op, Tensor
from ..network import Network
from .observer import MinMaxObserver

_MOST_WHOLE = 256
_BYTE_SCALES = {"i8": (1.0, -128), "i16": (2.0**-7, 0)}  # which hold 0 to 255 exactly
_NEAR = 2  # a tensor gives up this factor of its resolution to save a requantization


@dataclass(eq=False)
class ScaleGroup:
    members: list[Tensor]
    fixed: Mapping[str, tuple[float, int]] | None = None  # scale and zero point by type, if the runtime sets them
    constants: list[Tensor] = field(default_factory=list)  # tables that members are picked from, whatever the sample
    entries: list[Tensor] = field(default_factory=list)  # the members that are rounded, and not just copied
    without_bias: list[Tensor] = field(default_factory=list)  # the entries from integer ops other than layers
    is_whole: bool = False  # it holds a few whole numbers, which must stay exact: 1 - mask has to give 0
    is_delicate: bool = False  # its smallest values count as much as its largest, so it can spare no steps
    ceiling: float = math.inf  # its range ends there at the latest, so that saturation does the work of a clamp

    @property
    def has_free_range(self) -> bool:
        """Whether its range may be clipped or stretched."""
        return not (self.fixed or self.constants or self.is_whole)


def scale_groups(
    network: Network, ops: Collection[Op], observer: MinMaxObserver, byte_inputs: Collection[str] = ()
) -> list[ScaleGroup]:
    """The groups of the float tensors that `ops` read and write. The inputs that are named hold 0 to 255."""
    group_of: dict[Tensor, ScaleGroup] = {}
    pixels = [network.graph.named_inputs[name] for name in byte_inputs]

    def join(kept: ScaleGroup, gone: ScaleGroup) -> None:
        if kept is not gone:
            kept.members += gone.members
            kept.constants += gone.constants
            kept.fixed = kept.fixed or gone.fixed
            group_of.update(dict.fromkeys(gone.members, kept))

    ordered = [op for op in network.ops if op in ops]
    for op in ordered:
        inputs, outputs = network.activations(op), [x for x in op.outputs if x.dtype == "f32"]
        for tensor in (*inputs, *outputs):
            group_of.setdefault(tensor, ScaleGroup([tensor], _BYTE_SCALES if tensor in pixels else None))
        form = network.form(op)
        if form.fixed_scale:
            group_of[outputs[0]].fixed = form.fixed_scale
        if not form.shares_scale or not outputs:
            continue
        if not inputs:
            group_of[outputs[0]].constants += network.table[op.kind].data_inputs(op.inputs)
        for output in outputs[1:]:
            join(group_of[outputs[0]], group_of[output])
        low, high = observer.min_max(*outputs)
        for tensor in inputs:
            own_low, own_high = observer.min_max(*group_of[tensor].members)
            is_near = _NEAR * (own_high - own_low) >= high - low
            is_private = len(network.readers[tensor]) == 1 == len(group_of[tensor].members)
            is_alone = len(network.table[op.kind].data_inputs(op.inputs)) == 1
            # A range that the runtime dictates may not reach what other operands bring.
            is_free = not group_of[tensor].fixed or (len(inputs) == 1 and own_low <= low and high <= own_high)
            if is_alone or (is_free and (len(inputs) == 1 or is_near or is_private)):
                join(group_of[tensor], group_of[outputs[0]])
    found, computing = list(dict.fromkeys(group_of.values())), {op for op in ordered if not network.is_weighted(op)}
    for group in found:
        low, high = observer.min_max(*group.members)
        is_free = not group.fixed and not group.constants
        group.is_whole = is_free and 0 < high - low < _MOST_WHOLE and observer.fractional.isdisjoint(group.members)
        group.entries = [tensor for tensor in group.members if not _is_copied(network, tensor, group_of, ops)]
        group.without_bias = [x for x in group.entries if x.producer and x.producer in computing]
    return found


def _is_copied(network: Network, tensor: Tensor, group_of: dict[Tensor, ScaleGroup], ops: Collection[Op]) -> bool:
    op = tensor.producer
    if op is None or op not in ops or not network.has(op, "moves_data"):
        return False
    return all(group_of.get(x) is group_of[tensor] for x in network.table[op.kind].data_inputs(op.inputs))
