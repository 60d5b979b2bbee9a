"""Reads from the op table how each op of a graph runs on tiles, and asks the target for the copies that this takes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...builder import Workspace
from ...builder.editor import macro_ops
from ...builder.inference import evaluated_for
from ...errors import RuleError
from ...ir import Graph, Op, Tensor, Undecided
from ...language.evaluation.values import Refusal
from ...language.specs.legality import why_illegal
from ...language.specs.parsing import Expression, place_of
from ..device import Device


class Halo(NamedTuple):
    """Element i of an axis of a result reads `window` elements of `axis`, from i // repeats * stride - before on."""

    axis: int | None  # of the operand; None if every element reads the same
    window: int
    stride: int
    before: int
    repeats: int


class TiledOp(NamedTuple):
    op: Op
    halos: Mapping[int, Sequence[Halo | None]]  # by the operand's position, for each axis of the result
    whole_axes: Sequence[int]  # of the result, which cannot be split
    takes_margins: bool  # it is a pad, and is told how much each tile lacks
    is_padded_ahead: bool  # a pad of its own stands in for its padding


class Halos:
    def __init__(self, graph: Graph, workspace: Workspace) -> None:
        self.workspace, self.table, self.device = workspace, workspace.rules.ops, Device(workspace)
        self.weights = {x for op in graph.ops for x in op.inputs if x and x.is_constant}  # also unpacked ones
        self.ops: list[Op] = []  # all but those that unpack weights
        self.obstacle: str | None = None  # a copy that tiles need, and the target refuses
        for op in graph.ops:
            if op.inputs and self.weights.issuperset(filter(None, op.inputs)) and self.has(op, "unpacks"):
                self.weights.update(op.outputs)
            else:
                self.ops.append(op)

    def has(self, op: Op, trait: str) -> bool:
        return trait in self.table[op.kind].traits

    def of(self, op: Op) -> TiledOp | None:
        """None if the op needs its tensors whole."""
        spec, result = self.table[op.kind], op.outputs[0]
        if not spec.tiling.halo or not self._is_local(op) or self.refusal(op):
            return None
        halos: dict[int, Sequence[Halo | None]] = {}
        for position, (name, x) in enumerate(spec.named(op.inputs)):
            if x and name in spec.tiling.halo:
                if (own := self._halos(op, x, spec.tiling.halo[name])) is None:
                    return None
                halos[position] = own
        cut = [x for position in halos if (x := op.inputs[position]) and x not in self.weights]
        if not cut or not all(self._can_cut(x, op) for x in (*cut, *op.outputs)):
            return None
        whole_axes = [axis for axis in range(len(result.shape)) if not all(own[axis] for own in halos.values())]
        # Ahead of a stride, a padded copy would take more memory than the row or two that it saves computing.
        is_dense = all(halo.stride == 1 for own in halos.values() for halo in own if halo)
        is_padded_ahead = bool(spec.tiling.unpadded) and is_dense and self._can_pad(cut[0], op)
        return TiledOp(op, halos, whole_axes, spec.tiling.margins is not None, is_padded_ahead)

    def multiplications(self, op: Op) -> int:
        expression = self.table[op.kind].multiplications
        count = 0 if expression is None else self._evaluated(op, expression)
        if not isinstance(count, int):
            raise RuleError(f"the `multiplications` of {op.kind} must be an integer{place_of(expression)}")
        return count

    def refusal(self, op: Op) -> str | None:
        if self.device.target.is_device:
            return self.device.refusal(op)
        return why_illegal(self.table[op.kind], op)

    def _is_local(self, op: Op) -> bool:
        """Whether a tile of the result depends on nothing but its halo."""
        result, operands = op.outputs[0], [x for x in op.inputs if x]
        # A hybrid kernel quantizes its operand by the range of all of it.
        is_hybrid = not result.quantization and any(x.quantization and x.is_constant for x in operands)
        is_regular = all(x.shape == result.shape for x in op.outputs) and all(x.count for x in (*operands, result))
        return bool(result.shape) and is_regular and not is_hybrid and not self.has(op, "random")

    def _halos(self, op: Op, x: Tensor, expression: Expression) -> list[Halo | None] | None:
        found = self._evaluated(op, expression)
        if found is None:
            return None
        is_sized = isinstance(found, list) and len(found) == len(op.outputs[0].shape)
        if not isinstance(found, list) or not is_sized or not all(item is None or _is_halo(item, x) for item in found):
            wanted = "a `halo(...)` or None for each axis of the result"
            raise RuleError(f"the halo of {op.kind} must give {wanted}, not {found}{place_of(expression)}")
        halos = [item and Halo(**item) for item in found]
        if x in self.weights and (x.packed or not x.is_constant):  # stored small, in a form that cannot be cut
            return [halo if halo and halo.axis is None else None for halo in halos]
        return halos

    def _evaluated(self, op: Op, expression: Expression) -> object:
        try:
            return evaluated_for(self.device.builder, op, expression)
        except (Refusal, Undecided) as refusal:
            raise RuleError(f"the op table fails on {op}: {refusal}{place_of(expression)}") from None

    def _can_cut(self, x: Tensor, op: Op) -> bool:
        if not x.shape:
            return True
        if x.quantization and x.quantization.scale.size > 1:
            return False
        axis = next((axis for axis, size in enumerate(x.shape) if size != 1), 0)
        cuts = [macro_ops(self.workspace, op.origin, "tile_of", x, [0] * len(x.shape), list(x.shape)) for _ in range(2)]
        first, second = (ops[-1].outputs[0] for ops in cuts)
        for copy in (*cuts[0], *macro_ops(self.workspace, op.origin, "tiles_joined", first, [second], axis)):
            if reason := self.refusal(copy):
                self.obstacle = f"tiles need a {copy.kind} of {x}, and {reason}"
                return False
        return True

    def _can_pad(self, x: Tensor, op: Op) -> bool:
        margins = [[int(0 < axis < len(x.shape) - 1)] * 2 for axis in range(len(x.shape))]
        return not any(map(self.refusal, macro_ops(self.workspace, op.origin, "tile_padded", x, margins)))


def _is_halo(item: object, x: Tensor) -> bool:
    if not isinstance(item, dict) or set(item) != set(Halo._fields):
        return False
    axis, window, stride, before, repeats = Halo(**item)
    are_counts = all(isinstance(n, int) for n in (window, stride, before, repeats))
    return are_counts and min(window, stride, repeats, before + 1) > 0 and axis in (None, *range(len(x.shape)))
