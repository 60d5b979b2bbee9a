"""Legalizes a graph for a device: replaces refused ops by a rewrite, or by merging axes, splitting or padding."""

import contextlib
from dataclasses import replace

from ..builder import Workspace
from ..builder.inference import op_scope
from ..errors import UnsupportedError
from ..ir import Graph, Op, Tensor, Undecided
from ..language import OpSpec
from ..language.evaluation.bodies import as_list, evaluate
from ..language.evaluation.functions import bounds_of
from ..language.evaluation.patterns import Match
from ..language.specs.stages import FINISH, REFUSED
from ..passes.legalize.decompose import decompose
from ..passes.legalize.legalizer import Legalizer, legalize
from ..passes.rewrite import rewrite
from ..passes.rewrite.rewriter import Alternative, Rewriter
from .batch_axis import BatchAxis
from .device import Device
from .edges import repair_edges


def fit(graph: Graph, workspace: Workspace, has_state: bool = False) -> Workspace:
    """Takes a simplified graph to one in which every op is taken by the device, or else by the runtime.

    Returns the workspace with the `batch` that was chosen, for a target that wants it first.
    """
    device = Device(workspace)
    _Fitter(graph, device, has_state, only_decomposable=True).sweep()  # a near miss is fitted, not decomposed
    _decompose_refused(graph, device)
    if device.target.batch_first and not workspace.batch:  # subgraphs go by the main graph
        device = Device(replace(workspace, batch=_batch(graph, workspace)))
    _Fitter(graph, device, has_state).sweep()
    _decompose_refused(graph, device)
    return device.workspace


def fit_subgraphs(graph: Graph, workspace: Workspace) -> None:
    """Fits the branches and loop bodies that the device runs."""
    device = Device(workspace)
    entered = [op for op in graph.all_ops() if op.kind in device.accepted or device.target.enters_subgraphs]
    for subgraph in (subgraph for op in entered for subgraph in op.subgraphs):
        fit(subgraph, workspace)
        rewrite(subgraph, workspace, FINISH)
        repair_edges(subgraph, workspace, is_final=False)


def _decompose_refused(graph: Graph, device: Device) -> None:
    def is_due(op: Op) -> bool:
        spec = device.table[op.kind]
        is_kept = device.workspace.integers and "marks_grid" in spec.traits
        return spec.is_decomposable and not is_kept and device.refusal(op, is_final=False) is not None

    decompose(graph, device.workspace, is_due)
    legalize(graph, device.workspace)


def _batch(graph: Graph, workspace: Workspace) -> int:
    """Chooses the batch size: the first input's first axis, or 1 if that leaves fewer ops to the CPU."""

    def refused_with(batch: int) -> int:
        trial, device = graph.copy()[0], Device(replace(workspace, batch=batch, journal=None))
        _Fitter(trial, device, has_state=False).sweep()
        rewrite(trial, device.workspace, FINISH)
        return sum(device.refusal(op, is_final=False) is not None for op in trial.ops)

    first = next((int(x.shape[0]) for x in graph.inputs if len(x.shape) > 1), 1)
    if first > 1 and (refused := refused_with(first)) and refused_with(1) < refused:
        name = workspace.rules.target.name
        cause = f"some ops do not treat the first axis (size {first}) as a batch"
        workspace.note(f"{cause}, so {name} runs the model as one sample")
        return 1
    return max(first, 1)


class _Fitter(Legalizer):
    def __init__(self, graph: Graph, device: Device, has_state: bool, only_decomposable: bool = False) -> None:
        super().__init__(graph, device.workspace, REFUSED)
        self.device, self.has_state, self.only_decomposable = device, has_state, only_decomposable
        self.batch = None if only_decomposable else device.workspace.batch
        self.batch_axis = BatchAxis(self.builder, self.batch or 1)

    def replacement(self, op: Op) -> list[Tensor] | None:
        device, spec = self.device, self.device.table[op.kind]
        if self.batch and not device.missed_type(op) and (results := self.batch_axis.moved_first(op)):
            return results
        if (self.only_decomposable and not spec.is_decomposable) or not device.refusal(op, is_final=False):
            return None
        results = self._on_fewer_axes(spec, op) if self.batch else None
        results = (
            results or Rewriter.replacement(self, op) or self._by_limits(spec, op) or self._in_narrower_type(spec, op)
        )
        for old, new in zip(op.outputs, results or (), strict=False):
            # What was proved of a tensor holds for its replacement, through floats too.
            if old.bounds and not new.is_constant:
                new.bounds = max(bounds_of(new)[0], old.bounds[0]), min(bounds_of(new)[1], old.bounds[1])
        return results

    def _by_limits(self, spec: OpSpec, op: Op) -> list[Tensor] | None:
        device = self.device
        if spec.one_by_one is not None and op.kind not in device.accepted:
            return as_list(evaluate(spec.one_by_one, op_scope(self.builder, op)))
        if device.exceeded_rank(op) is not None:
            return self._on_fewer_axes(spec, op)
        if op.kind in device.accepted and op.outputs[0].sizes is None:
            with contextlib.suppress(Undecided):
                if most := device.exceeded_batch(op):
                    return self._by_batches(spec, op, most)
                if multiple := device.missed_multiple(op):
                    return self._padded(spec, op, multiple)
        return None

    def _on_fewer_axes(self, spec: OpSpec, op: Op) -> list[Tensor] | None:
        most = self.device.exceeded_rank(op)
        with contextlib.suppress(Undecided):
            if most is not None and op.outputs[0].sizes is None and not self.device.missed_type(op):
                return self.with_merged_axes(spec, op, most, keeps_first=op.outputs[0].shape[:1] == (self.batch,))
        return None

    def _in_narrower_type(self, spec: OpSpec, op: Op) -> list[Tensor] | None:
        device, data = self.device, spec.data_inputs(op.inputs)
        narrower = device.target.narrow.get(data[0].dtype) if data else None
        if not narrower or op.outputs[0].sizes is not None or "result" in spec.fields.values():
            return None  # an op that sets its result's type would only be narrowed by another such
        if op.kind not in device.accepted:
            may_help = op.kind in self.index
        elif self.batch and spec.layout.new_shape:  # moving the batch of a cast would bring it back
            may_help = device.missed_type(op) is not None
        else:
            may_help = device.refusal(op, is_final=False, any_batch=True) is not None
        return self.in_other_type(spec, op, [narrower]) if may_help else None

    def _apply(self, rule: Alternative, op: Op, match: Match) -> list[Tensor] | None:
        """Applies a rewrite, unless it emits an op that cannot be fitted and so would go to the CPU."""
        start = len(self.builder.ops)
        results = super()._apply(rule, op, match)
        kinds = {new.kind for new in self.builder.ops[start:]}
        return results if all(kind in self.device.accepted or kind in self.index for kind in kinds) else None

    def _by_batches(self, spec: OpSpec, op: Op, most: int) -> list[Tensor] | None:
        batch, rank = int(op.outputs[0].shape[0]), len(op.outputs[0].shape)
        if self.has_state or "state" in spec.operands.values():
            raise UnsupportedError(
                f"{op.origin.node}: {self.device.name} takes {op.kind} with a batch of at most {most}, and a batch of"
                f" {batch} cannot be split in a model with state; pin a smaller one with --dim or --shape"
            )
        data = [x for name, x in spec.named(op.inputs) if x and name == "x"]
        data = data if "weighted" in spec.traits else spec.data_inputs(op.inputs)
        batched = [x for x in data if len(x.shape) == rank and x.shape[0] == batch]
        parts = []
        for start in range(0, batch, most):
            size = min(most, batch - start)
            operands = [self.builder.call("batch_part", x, start, size) if x in batched else x for x in op.inputs]
            parts.append(self.emitted(spec, operands, op.options))
            if [x.shape for x in parts[-1]] != [(size, *x.shape[1:]) for x in op.outputs]:
                return None
        return [self.builder.call("batch_joined", list(column)) for column in zip(*parts, strict=True)]

    def _padded(self, spec: OpSpec, op: Op, multiple: int) -> list[Tensor] | None:
        """Pads a layer's input channels to a multiple, with zero weights for the added ones."""
        in_axis, named = spec.weight_axis("in_axis"), dict(zip(spec.operands, op.inputs, strict=False))
        x, filter = named.get("x"), named.get("filter")
        if "weighted" not in spec.traits or not x or not filter or in_axis == spec.weight_axis("out_axis"):
            return None
        if x.shape[-1] != filter.shape[in_axis]:
            return None
        for name, axis in (("x", -1), ("filter", in_axis)):
            named[name] = self.builder.call("zeros_after", named[name], axis, -x.shape[-1] % multiple)
        return self.emitted(spec, list(named.values()), op.options)
