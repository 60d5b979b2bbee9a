"""Goes through a partition's steps, and copies each tensor to where the next one needs it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...errors import UnsupportedError
from ...ir import PLAIN, Op, Origin, Tensor
from ...language.specs.hardware import ARENA, CONSTANTS
from .descriptors import Box, Descriptor, descriptors
from .steps import Part, Place, Schedule, Step


class Launch(NamedTuple):
    """Ops that the hardware runs as one operation."""

    ops: Sequence[Op]
    buffers: Mapping[tuple[Op, Tensor], Tensor]  # what each op reads or writes in place of a tensor, if that differs

    def tensors(self, op: Op, own: Sequence[Tensor]) -> list[Tensor]:
        return [self.buffers.get((op, x), x) for x in own]


class Transfer(NamedTuple):
    source: Tensor
    target: Tensor
    descriptors: Sequence[Descriptor]
    origin: Origin

    @property
    def keeps_bytes(self) -> bool:
        """Whether the target gets just the bytes of the source, in their order."""
        size = self.source.nbytes
        return self.target.nbytes == size and [own.length for own in self.descriptors] == [size]


class Staging:
    """`staying` has the places that are kept in a local memory, each with the last step that needs it."""

    def __init__(self, schedule: Schedule, staying: Mapping[Place, int]) -> None:
        self.schedule, self.staying = schedule, staying
        self.actions: list[Launch | Transfer] = []
        self.memory_of: dict[Tensor, str] = {}  # of each buffer that is not in the arena
        self._held: dict[Tensor, dict[Place, Tensor]] = {}  # the buffers that have each tensor's values now
        self._local: list[Place] = []
        self._last_copy = {x: i for i, step in enumerate(schedule.steps) for x in schedule.sources(step)}
        for i, step in enumerate(schedule.steps):
            self._run(step)
            self._make_room(i)

    def _run(self, step: Step) -> None:
        buffers = {place: self._fetched(place, step.origin) for place in step.reads}
        buffers |= {place: self._new(place) for place in step.writes}
        if step.part:
            self._copy_part(step.part, step.origin)
        if step.ops:
            pairs = [(op, place.tensor) for op in step.ops for place in buffers]
            places = {(op, x): self.schedule.place(op, x) for op, x in pairs}
            self.actions.append(Launch(step.ops, {key: buffers[own] for key, own in places.items() if own in buffers}))

    def _make_room(self, done: int) -> None:
        """Drops what does not stay, unless the next step reads it. A result that is needed later is stored first."""
        steps = self.schedule.steps
        upcoming = steps[done + 1].reads if done + 1 < len(steps) else ()
        for place in [x for x in self._local if self.staying.get(x, 0) <= done and x not in upcoming]:
            x, held = place.tensor, self._held[place.tensor]
            is_stored = any(own.memory == ARENA for own in held)
            if place == self.schedule.homes.get(x) and self._last_copy.get(x, 0) > done and not is_stored:
                layout = PLAIN if x in self.schedule.outputs else place.layout
                self._fetched(Place(x, ARENA, layout), steps[done].origin)
            del held[place]
            self._local.remove(place)

    def _copy_part(self, part: Part, origin: Origin) -> None:
        home = self.schedule.homes[part.whole]
        place = home if home in self.staying else home._replace(memory=ARENA)
        target = self._held.get(part.whole, {}).get(place) or self._new(place)
        seen_as = replace(target, shape=part.tensor.shape) if part.start is None else target
        self._transfer(part.tensor, target, Box.of(seen_as, part.start), origin)

    def _fetched(self, place: Place, origin: Origin) -> Tensor:
        x = place.tensor
        if buffer := self._buffers(x).get(place):
            return buffer
        buffer = place.buffer()
        self._transfer(x, buffer, Box.of(buffer), origin)
        return self._hold(place, buffer)

    def _transfer(self, x: Tensor, target: Tensor, box: Box, origin: Origin) -> None:
        """Copies `x` from the nearest buffer that has it."""
        dma, own = self.schedule.device.target.dma, self.schedule.box(x)
        assert dma is not None
        held = self._buffers(own.tensor)
        source = held[min(held, key=lambda place: (place.memory in (ARENA, CONSTANTS), place.layout != target.layout))]
        try:
            found = descriptors(own._replace(tensor=source), box, x.fixed_shape, dma.loops, dma.max_count)
        except UnsupportedError as error:
            raise UnsupportedError(f"{error}{origin.place}") from None
        self.actions.append(Transfer(source, target, found, origin))

    def _buffers(self, x: Tensor) -> dict[Place, Tensor]:
        is_given = x not in self.schedule.homes and x not in self.schedule.boxes
        return self._held.setdefault(x, {Place(x, CONSTANTS if x.is_constant else ARENA): x} if is_given else {})

    def _new(self, place: Place) -> Tensor:
        return self._hold(place, place.buffer())

    def _hold(self, place: Place, buffer: Tensor) -> Tensor:
        self._buffers(place.tensor)[place] = buffer
        if place.memory != ARENA:
            self.memory_of[buffer] = place.memory
            self._local.append(place)
        return buffer
