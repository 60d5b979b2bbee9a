"""Legalization: replaces the ops that exceed the runtime's limits, by a rewrite, a wider type or merged axes."""

import math
from collections.abc import Mapping, Sequence

from ...builder.workspace import Workspace
from ...errors import UnsupportedError
from ...ir import INTEGER_LIMITS, Graph, Op, Shape, Tensor, Undecided
from ...language import OpSpec
from ...language.evaluation.bodies import as_list
from ...language.evaluation.functions import bounds_of
from ...language.specs.legality import unsupported_type, why_illegal
from ...language.specs.stages import LEGALIZE, Stage
from ..layout.axis_rules import OpLayout
from ..layout.orders import padded
from ..rewrite.rewriter import Rewriter
from .runtime import Runtime

_EXACT_IN_FLOAT = (-(2**24), 2**24)


def legalize(graph: Graph, workspace: Workspace) -> None:
    table = workspace.rules.ops
    if any(why_illegal(table[op.kind], op) for op in graph.ops):
        Legalizer(graph, workspace).sweep()
    refused = {f"  {op.origin.node}: {reason}": None for op in graph.ops if (reason := why_illegal(table[op.kind], op))}
    if refused:
        raise UnsupportedError("\n".join(["the runtime cannot compute these nodes exactly:", *refused]))


def replace_too_new_ops(graph: Graph, workspace: Workspace) -> dict[Tensor, Tensor]:
    """Replaces the ops that the oldest supported runtime lacks. Returns the replacement of each old tensor.

    This follows all rewriting, so that it neither hides a pattern nor keeps a faster form from being used.
    """
    if not any(map(Runtime(workspace).lack, graph.ops)):
        return {}
    legalizer = _OldestRuntimeLegalizer(graph, workspace)
    legalizer.sweep()
    return legalizer.successors()


class Legalizer(Rewriter):
    def __init__(self, graph: Graph, workspace: Workspace, stage: Stage = LEGALIZE) -> None:
        super().__init__(graph, workspace, stage)
        self.wider = workspace.rules.target.widen

    def replacement(self, op: Op) -> list[Tensor] | None:
        spec = self.workspace.rules.ops[op.kind]
        return self.legal_form(spec, op, spec.max_rank or 0) if why_illegal(spec, op) else None

    def legal_form(self, spec: OpSpec, op: Op, max_rank: int | None) -> list[Tensor] | None:
        # Sizes are already being computed at run time here, and must not fold back into what they came from.
        self.builder.size_tensors.is_building = any(x and x.sizes is not None for x in (*op.inputs, *op.outputs))
        try:
            if dtype := unsupported_type(spec, op):
                general = self.in_other_type(spec, op, self.wider.get(dtype, []))
            else:
                general = None if max_rank is None else self.with_merged_axes(spec, op, max_rank)
        except Undecided:
            general = None
        results = general or super().replacement(op)
        return results and [self.builder.local(result) for result in results]

    def emitted(self, spec: OpSpec, operands: Sequence[object], options: Mapping[str, object]) -> list[Tensor]:
        return as_list(self.builder.emit(spec, operands, options))

    def in_other_type(self, spec: OpSpec, op: Op, types: Sequence[str]) -> list[Tensor] | None:
        """Runs the op in the first of the types that gives the same result."""
        data = spec.data_inputs(op.inputs)
        own = data[0].dtype
        for other in types:
            tensors = [*data, *(x for x in op.outputs if x.dtype == own and not spec.sets_result_type)]
            if (spec.types is None or other in spec.types) and (conversion := _exact_conversion(spec, tensors, other)):
                operands = [
                    self.builder.call(conversion, x, other) if x and spec.operands[name] == "T" else x
                    for name, x in spec.named(op.inputs)
                ]
                results = zip(op.outputs, self.emitted(spec, operands, op.options), strict=True)
                return [self.builder.call(conversion, new, old.dtype) for old, new in results]
        return None

    def with_merged_axes(self, spec: OpSpec, op: Op, most: int, keeps_first: bool = False) -> list[Tensor] | None:
        """Runs the op on fewer axes, by joining neighbours that it treats alike."""
        layout, rank = OpLayout(self.builder, op), len(op.outputs[0].shape)
        if not layout.rule.follows or rank < max(len(x.shape) for x in op.inputs if x) or not layout.applies():
            return None
        shapes = [*(padded(x.shape, rank) for x in layout.followers), *(x.shape for x in op.outputs)]
        groups = _groups(shapes, layout.axes_kept_apart(shapes) | ({0} if keeps_first else set()), most)
        if groups is None:
            return None

        def reshaped(x: Tensor) -> Tensor:
            return self.builder.reshape(x, [math.prod(padded(x.shape, rank)[a] for a in group) for group in groups])

        results = self.emitted(spec, *layout.on_new_axes(groups, reshaped))
        return [self.builder.reshape(new, old.shape) for old, new in zip(op.outputs, results, strict=True)]


class _OldestRuntimeLegalizer(Legalizer):
    def __init__(self, graph: Graph, workspace: Workspace) -> None:
        super().__init__(graph, workspace)
        self.runtime = Runtime(workspace)

    def replacement(self, op: Op) -> list[Tensor] | None:
        spec = self.workspace.rules.ops[op.kind]
        if why_illegal(spec, op):  # of what a rewrite has just emitted
            return super().replacement(op)
        need = self.runtime.lack(op)
        return self.legal_form(spec, op, need.max_rank) if need else None


def _exact_conversion(spec: OpSpec, tensors: list[Tensor], other: str) -> str | None:
    """The macro that takes the tensors to the other type and back, if the op then gives the same result."""
    low, high = INTEGER_LIMITS.get(other, _EXACT_IN_FLOAT)
    if all(low <= bounds_of(x)[0] and bounds_of(x)[1] <= high for x in tensors):
        return "converted"
    if other[0] != "i" or other[1:] != tensors[0].dtype[1:]:
        return None
    # Signed and unsigned integers of one width differ only in their order.
    if "ordered" not in spec.traits:
        return "converted"
    return "order_kept" if "only_compares" in spec.traits else None


def _groups(shapes: list[Shape], apart: set[int], most: int) -> list[list[int]] | None:
    """Runs of axes along which the same tensors are broadcast."""
    groups: list[list[int]] = []
    last: object = None
    excess = len(shapes[0]) - most
    for axis in range(len(shapes[0])):
        column = [shape[axis] for shape in shapes]
        kind = axis if axis in apart else tuple(size == 1 for size in column)
        is_void = axis not in apart and all(size == 1 for size in column)
        if excess > 0 and isinstance(last, tuple) and axis not in apart and (is_void or all(last) or kind == last):
            groups[-1].append(axis)
            excess, last = excess - 1, last if is_void else kind
        else:
            groups.append([axis])
            last = kind
    return groups if excess <= 0 else None
