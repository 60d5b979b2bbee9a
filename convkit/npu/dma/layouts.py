"""Chooses among the layouts that each command takes, so that few bytes are converted."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from ...errors import RuleError
from ...ir import PLAIN, Layout, Op, Tensor
from ...language.specs.targets import ALL_IMAGES
from ..device import Device

Port: TypeAlias = tuple[Op | None, Tensor]  # where a command reads or writes an image; with no op, the host does
Layouts: TypeAlias = Mapping[Port, Layout]


@dataclass(eq=False)
class _Region:
    """Ports that get the same layout."""

    choices: list[Layout]  # best first
    ports: list[Port] = field(default_factory=list)


def choose_layouts(ops: Iterable[Op], crossing: Iterable[Tensor], device: Device) -> Layouts:
    """`crossing` has the tensors that enter or leave the ops' partition, which are plain there.

    Neighbours that leave a choice, such as pools and activations, form a region. That gets the layout with the fewest
    bytes to convert at its border. A DMA converts as it copies, so the ops that it runs take no side.
    """
    regions: dict[Port, _Region] = {(None, x): _Region([PLAIN], [(None, x)]) for x in crossing}
    for op in ops:
        for region in () if device.is_copy(op) else _regions_of(op, device):
            regions |= dict.fromkeys(region.ports, region)
    ports_of: dict[Tensor, list[Port]] = {}
    for port in regions:
        ports_of.setdefault(port[1], []).append(port)
    for user, x in list(regions):
        if user and (writer := regions.get((x.producer, x))) and writer is not (reader := regions[user, x]):
            shared = [layout for layout in writer.choices if layout in reader.choices]
            if len(shared) > 1:
                writer.choices, writer.ports = shared, writer.ports + reader.ports
                regions |= dict.fromkeys(reader.ports, writer)

    def converted(region: _Region, layout: Layout) -> int:
        tensors = {x for _, x in region.ports}
        return sum(x.nbytes for x in tensors if any(layout not in regions[port].choices for port in ports_of[x]))

    for region in dict.fromkeys(regions.values()):
        region.choices = [min(region.choices, key=lambda layout: converted(region, layout))]
    return {port: region.choices[0] for port, region in regions.items()}


def _regions_of(op: Op, device: Device) -> list[_Region]:
    """One for each image of the op, or one for all if they must agree."""
    declared, choices = device.accepted[op.kind].layouts, dict[Tensor, list[Layout]]()
    for name, x in [*device.table[op.kind].named(op.inputs), *(("result", x) for x in op.outputs)]:
        if x and not x.is_constant and len(x.shape) == 4:
            own = [*map(Layout.named, declared.get(name, declared.get(ALL_IMAGES, ())))] or [PLAIN]
            choices[x] = [layout for layout in choices.get(x, own) if layout in own]
            if not choices[x]:
                fault = f"{op.kind} reads one tensor twice, and {device.name} has no layout for both operands"
                raise RuleError(fault + op.origin.place)
    if ALL_IMAGES in declared and choices:
        return [_Region(next(iter(choices.values())), [(op, x) for x in choices])]
    return [_Region(own, [(op, x)]) for x, own in choices.items()]
