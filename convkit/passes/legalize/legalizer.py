"""Meets the runtime's limits once, for all ops: by a `legalize` rewrite, by widening a type, or by merging axes."""

import math
from collections.abc import Sequence
from typing import Any

from ...builder.inference import op_scope
from ...builder.workspace import Workspace
from ...errors import UnsupportedError
from ...ir import INTEGER_LIMITS, Graph, Op, Tensor, Undecided
from ...language import OpSpec
from ...language.evaluation.bodies import as_list, holds
from ...language.evaluation.functions import bounds_of
from ...language.specs.legality import unsupported_type, why_illegal
from ...language.specs.stages import LEGALIZE, Stage
from ..layout.axis_rules import on_new_axes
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
    """Gives other forms to the ops that the oldest runtime lacks, and returns each replaced tensor's successor.

    This follows all rewriting, so that it neither hides a pattern nor keeps a faster form from being used.
    """
    if not any(map(Runtime(workspace).lack, graph.ops)):
        return {}
    backdater = _Backdater(graph, workspace)
    backdater.sweep()
    return backdater.successors()


class Legalizer(Rewriter):
    def __init__(self, graph: Graph, workspace: Workspace, stage: Stage = LEGALIZE) -> None:
        super().__init__(graph, workspace, stage)
        self.wider = workspace.rules.target.widen

    def replacement(self, op: Op) -> list[Tensor] | None:
        spec = self.workspace.rules.ops[op.kind]
        return self.other_form(spec, op, spec.max_rank or 0) if why_illegal(spec, op) else None

    def other_form(self, spec: OpSpec, op: Op, most_axes: int | None) -> list[Tensor] | None:
        # Sizes are already being computed at run time here, and must not fold back into what they came from.
        self.builder.size_tensors.is_building = any(x and x.sizes is not None for x in (*op.inputs, *op.outputs))
        try:
            if dtype := unsupported_type(spec, op):
                general = self.retyped(spec, op, self.wider.get(dtype, []))
            else:
                general = None if most_axes is None else self.merged(spec, op, most_axes)
        except Undecided:
            general = None
        results = general or super().replacement(op)
        return results and [self.builder.local(result) for result in results]

    def emitted(self, spec: OpSpec, operands: list[Any], options: dict[str, Any]) -> list[Tensor]:
        return as_list(self.builder.emit(spec, operands, options))

    def retyped(self, spec: OpSpec, op: Op, types: Sequence[str]) -> list[Tensor] | None:
        """Runs the op in the first of the types that gives the same result."""
        data = spec.data_inputs(op.inputs)
        narrow = data[0].dtype
        for wide in types:
            tensors = [*data, *(x for x in op.outputs if x.dtype == narrow and not spec.sets_result_type)]
            if (spec.types is None or wide in spec.types) and (conversion := _exact_conversion(spec, tensors, wide)):
                operands = [
                    self.builder.call(conversion, x, wide) if x and spec.operands[name] == "T" else x
                    for name, x in spec.named(op.inputs)
                ]
                results = zip(op.outputs, self.emitted(spec, operands, op.options), strict=True)
                return [self.builder.call(conversion, new, old.dtype) for old, new in results]
        return None

    def merged(self, spec: OpSpec, op: Op, most: int, keeps_first: bool = False) -> list[Tensor] | None:
        """Runs the op on fewer axes, by joining neighbours that it treats alike."""
        rule = spec.layout
        if not rule.follows or len(op.outputs[0].shape) < max(len(x.shape) for x in op.inputs if x):
            return None
        if rule.when is not None and not holds(rule.when, op_scope(self.builder, spec, op.inputs, op.options)):
            return None
        rank, follows = len(op.outputs[0].shape), spec.followers
        arguments = dict(spec.named(op.inputs)) | op.options
        shapes = [_padded(x, rank) for name, x in spec.named(op.inputs) if x and name in follows]
        shapes += [x.shape for x in op.outputs]
        apart = {axis % rank for name in rule.axis for axis in self.builder.call("flat", arguments[name])}
        apart |= set(range(rank - rule.keeps_last, rank)) | ({0} if keeps_first else set())
        if rule.per_axis:
            apart |= {axis for axis in range(rank) if len({shape[axis] for shape in shapes}) > 1}
            for name in rule.per_axis:  # a reversed axis keeps its size too
                entries = enumerate(self.builder.values(arguments[name]))
                apart |= {a for a, entry in entries if entry not in (0, 1, [0, 0], shapes[0][a])}
        elif not rule.axis:  # of two open sizes, either may turn out to be 1 and be broadcast
            apart |= {axis for axis in range(rank) if len({shape[axis] for shape in shapes} - {1}) > 1}
        groups = _groups(shapes, apart, most)
        if groups is None:
            return None

        def reshaped(x: Tensor) -> Tensor:
            sizes = [math.prod(_padded(x, rank)[axis] for axis in group) for group in groups]
            return self.builder.tensor(self.builder.call("with_shape", x, sizes))

        results = self.emitted(spec, *on_new_axes(self.builder, op, groups, reshaped))
        return [
            self.builder.call("with_shape", new, list(old.shape)) for old, new in zip(op.outputs, results, strict=True)
        ]


class _Backdater(Legalizer):
    def __init__(self, graph: Graph, workspace: Workspace) -> None:
        super().__init__(graph, workspace)
        self.runtime = Runtime(workspace)

    def replacement(self, op: Op) -> list[Tensor] | None:
        spec = self.workspace.rules.ops[op.kind]
        if why_illegal(spec, op):  # of what a rewrite has just emitted
            return super().replacement(op)
        need = self.runtime.lack(op)
        return self.other_form(spec, op, need.max_rank) if need else None


def _exact_conversion(spec: OpSpec, tensors: list[Tensor], wide: str) -> str | None:
    """The macro that takes the tensors to `wide` and back, if the op then gives the same result."""
    low, high = INTEGER_LIMITS.get(wide, _EXACT_IN_FLOAT)
    if all(low <= bounds_of(x)[0] and bounds_of(x)[1] <= high for x in tensors):
        return "converted"
    if wide[0] != "i" or wide[1:] != tensors[0].dtype[1:]:
        return None
    # Signed and unsigned integers of one width differ only in their order.
    if "ordered" not in spec.traits:
        return "converted"
    return "order_kept" if "only_compares" in spec.traits else None


def _padded(tensor: Tensor, rank: int) -> tuple[Any, ...]:
    return (1,) * (rank - len(tensor.shape)) + tensor.shape


def _groups(shapes: list[tuple[Any, ...]], apart: set[int], most: int) -> list[list[int]] | None:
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
