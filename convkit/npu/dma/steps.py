"""Lists the steps of a partition, each with the tensors that it needs in some memory and layout.

A slice or a transpose is no step: whoever reads its result gets a copy straight from the tensor that it was taken of.
A concatenation has a step for each part, as soon as that exists, so that tiles leave the local memory one by one.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import accumulate, chain
from typing import NamedTuple

from ...ir import PLAIN, Layout, Op, Origin, Tensor
from ...language.specs.hardware import ARENA, CONSTANTS
from ..device import Device
from .descriptors import Box
from .layouts import Layouts, choose_layouts


class Place(NamedTuple):
    tensor: Tensor
    memory: str
    layout: Layout = PLAIN

    @property
    def nbytes(self) -> int:
        return self.buffer().nbytes

    def buffer(self) -> Tensor:
        x = self.tensor
        if self.memory in (ARENA, CONSTANTS) and self.layout == PLAIN:
            return x
        return Tensor(
            x.dtype, x.shape, source=x.source, quantization=x.quantization, arithmetic=x.arithmetic, layout=self.layout
        )


class Part(NamedTuple):
    tensor: Tensor
    whole: Tensor
    start: tuple[int, ...] | None  # None if the whole is the same elements in another shape


class Step(NamedTuple):
    """Runs some fused ops, or copies a part into a whole, or only brings an output to the arena."""

    origin: Origin
    reads: Sequence[Place] = ()
    writes: Sequence[Place] = ()
    ops: Sequence[Op] = ()
    part: Part | None = None


class Schedule:
    """`constants` gives those that a command reads, as they are stored."""

    def __init__(
        self,
        groups: Sequence[Sequence[Op]],
        inputs: Collection[Tensor],
        outputs: Collection[Tensor],
        device: Device,
        constants: Callable[[Op], Sequence[Tensor]],
    ) -> None:
        self.device, self.outputs, self.constants = device, set(outputs), constants
        self.ops = [op for group in groups for op in group]
        self.layouts: Layouts = choose_layouts(self.ops, [*inputs, *outputs], device)
        self.boxes: dict[Tensor, Box] = {}  # for the results of slices and transposes
        self.homes: dict[Tensor, Place] = {}  # where the other results are if they stay local
        self.steps: list[Step] = []
        self._wanted = {x: layout for (op, x), layout in reversed(list(self.layouts.items())) if op}
        self._parts = self._joined_parts()
        for group in chain(*map(self._without_copies_inside, groups)):
            if device.is_copy(group[0]):
                self._copy(group[0])
            else:
                self._compute(group)

    def box(self, x: Tensor) -> Box:
        return self.boxes.get(x) or Box.of(x)

    def place(self, op: Op, x: Tensor) -> Place:
        """Where a command reads or writes a tensor."""
        if x.is_constant:
            return Place(x, self.device.target.weight_memory)
        return Place(x, self.device.target.activation_memory, self.layouts.get((op, x), PLAIN))

    def sources(self, step: Step) -> list[Tensor]:
        """The tensors from which a step may have to copy."""
        copied = [*(place.tensor for place in step.reads), *([step.part.tensor] if step.part else [])]
        return [self.box(x).tensor for x in copied]

    def _without_copies_inside(self, group: Sequence[Op]) -> Iterator[list[Op]]:
        """Cuts a group of fused ops where the DMA engine must come between two of them."""
        run = [group[0]]
        for op in group[1:]:
            before, x = run[-1], op.first_input
            if self.device.is_copy(op) or self.device.is_copy(before) or self.place(op, x) != self.place(before, x):
                yield run
                run = []
            run.append(op)
        yield run

    def _compute(self, ops: Sequence[Op]) -> None:
        writes = [self.place(op, x) for op in ops for x in op.outputs]
        reads = [self.place(op, x) for op in ops for x in op.inputs if x and not x.is_constant]
        if self.device.target.weight_memory != CONSTANTS:
            reads += [self.place(op, x) for op in ops for x in self.constants(op)]
        self.homes |= {place.tensor: place for place in writes}
        self.steps.append(Step(ops[0].origin, [x for x in dict.fromkeys(reads) if x not in writes], writes, ops))
        for place in writes:
            self._hand_on(place.tensor, ops[-1].origin)

    def _copy(self, op: Op) -> None:
        spec, result, box = self.device.table[op.kind], op.outputs[0], self.box(op.first_input)
        given = dict(spec.named(op.inputs))
        if "joins" in spec.traits:
            for x in dict.fromkeys(filter(None, op.inputs)):  # those that come from outside are still waiting
                self._join(x, op.origin)
        elif "aliases" in spec.traits:
            self._add_part(Part(op.first_input, result, None), op.origin)
        elif "crops" in spec.traits:
            begin = dict(zip(box.order, self.device.builder.values(given["begin"]), strict=True))
            self.boxes[result] = box._replace(start=tuple(at + begin[axis] for axis, at in enumerate(box.start)))
        else:
            order = self.device.builder.values(given[str(spec.layout.permutation)])
            self.boxes[result] = box._replace(order=tuple(box.order[axis] for axis in order))
        self._hand_on(result, op.origin)

    def _hand_on(self, x: Tensor, origin: Origin) -> None:
        if x in self.outputs:
            self.steps.append(Step(origin, [Place(x, ARENA)]))
        self._join(x, origin)

    def _join(self, x: Tensor, origin: Origin) -> None:
        for part in self._parts.pop(x, ()):
            self._add_part(part, origin)

    def _add_part(self, part: Part, origin: Origin) -> None:
        x, whole = part.tensor, part.whole
        if whole in self.outputs:
            self.homes[whole] = Place(whole, ARENA)
        elif whole not in self.homes:
            like = self.homes.get(self.box(x).tensor, Place(x, ARENA)).layout
            layout = PLAIN if part.start is None else self._wanted.get(whole, like)
            self.homes[whole] = Place(whole, self.device.target.activation_memory, layout)
        self.steps.append(Step(origin, part=part))

    def _joined_parts(self) -> dict[Tensor, list[Part]]:
        """Where each operand of a concatenation goes. One that is itself only joined again never exists."""
        joins = [op for op in self.ops if self.device.is_copy(op) and "joins" in self.device.table[op.kind].traits]
        uses = Counter([*self.outputs, *(x for op in self.ops for x in op.inputs)])
        inner = {x for op in joins for x in op.outputs if uses[x] == 1}
        parts: dict[Tensor, list[Part]] = {}
        for op in reversed(joins):
            result, operands = op.outputs[0], list(filter(None, op.inputs))
            axis, start = op.options["axis"] % len(result.shape), (0,) * len(result.shape)
            if result in inner and result in parts:
                [(_, result, outer)] = parts.pop(result)
                start = outer or start
            for x, at in zip(operands, accumulate((int(x.shape[axis]) for x in operands), initial=0), strict=False):
                own = (*start[:axis], start[axis] + at, *start[axis + 1 :])
                parts.setdefault(x, []).append(Part(x, result, own))
        return parts
