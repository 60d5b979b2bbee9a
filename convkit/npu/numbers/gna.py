"""GNA's number format: symmetric 16-bit data and weights, 32-bit sums, and fitted curves that narrow them again.

Nothing rescales a sum, so the scale of each layer's weights is whatever takes its input to the scale of its result.
"""

from collections.abc import Callable

import numpy as np

from ...builder import Workspace
from ...builder.editor import conversion
from ...errors import ConvkitError, UnsupportedError, UsageError, ValidationError
from ...execute import run_op
from ...ir import INTEGER_LIMITS, NUMPY_TYPES, Array, Graph, Op, QParams, Tensor
from ...quantize import Dataset, Outcome, Settings
from ...quantize.calibration import calibrate
from ...quantize.curves import fitted_segments
from ...quantize.extremes import Extremes
from ...quantize.judge import Judge
from ...quantize.measuring import measure
from ...quantize.network import Network
from ...quantize.outcome import too_rough
from ..device import Device

# The codes that the largest values get. The rest of the range is for what the samples did not reach.
_DATA, _WEIGHTS, _SUMS = 2**14, 2**15 - 2, 2**29
_MOST_RESCALINGS = 32
_LARGEST_FLOAT = float(np.finfo(np.float32).max)
_CHANGES_SCALE = {"sums_products", "follows_curve"}


def quantize(
    graph: Graph,
    workspace: Workspace,
    settings: Settings,
    dataset: Dataset,
    progress: Callable[[str], None],
) -> Outcome:
    device = Device(workspace)
    if settings.integers != "i16" or settings.io_type not in ("f32", "i16"):
        raise UsageError(f"{device.name} has 16-bit numbers of its own: it takes no --quantize, and no 8-bit --io-type")
    if not dataset.are_real:
        raise ConvkitError(f"{device.name} measures its ranges on real inputs: pass --data")
    progress("calibrating")
    for x in (x for op in graph.ops for x in op.inputs if x and x.is_constant):
        x.content = x.data  # each is read for every sample
    network = Network(graph, workspace)
    calibration = calibrate(network, dataset.read(), dataset.signal)
    judge, everything = Judge(network, calibration.signals, calibration.held_out), calibration.all_extremes
    placed = [op for op in graph.ops if not device.refusal(op, is_final=False)]
    for op in placed:
        if not all(np.isfinite(x.data).all() for x in op.inputs if x and x.is_constant):
            raise UnsupportedError(f"{op.origin.node} has a constant that is not finite; {device.name} has none")

    progress("measuring")
    coder = _Coder(network, workspace, everything, _grids(network, placed, everything, workspace))
    outcome = measure(coder.graph(set(placed), settings.io_type), coder.twins, judge, dataset)
    if not outcome.reaches(settings.min_sqnr):
        remedy = f"{device.name} has nothing wider, so give more varied --data"
        raise too_rough(outcome, settings.min_sqnr or 0, {}, [remedy])
    outcome.notes += [
        f"the state `{name}` is zero in every sample, so a stream may outgrow its range; leave it out of --data"
        for name in workspace.state
        if (x := graph.named_inputs[name]).dtype == "f32" and everything.span(x) == (0, 0)
    ]
    return outcome


def _grids(network: Network, placed: list[Op], extremes: Extremes, workspace: Workspace) -> dict[Tensor, QParams]:
    """Of every computed tensor that the device reads or writes."""
    graph, traits = network.graph, {op: network.table[op.kind].traits for op in placed}
    layers = {op: [x for x in op.inputs if x] for op in placed if "sums_products" in traits[op]}
    group = {x: frozenset([x]) for op in placed for x in (*network.activations(op), *op.outputs)}
    ties = [[bias, *op.outputs] for op, (_, _, bias) in layers.items()]
    ties += [[*network.activations(op), *op.outputs] for op in placed if not traits[op] & _CHANGES_SCALE]
    ties += [[graph.named_inputs[name], graph.named_outputs[update]] for name, update in workspace.state.items()]
    for tied in ties:
        if len(found := {group[x] for x in tied if x in group}) > 1:
            joined = frozenset().union(*found)
            group |= dict.fromkeys(joined, joined)
    peaks = {members: np.abs(extremes.span(*members)).max() for members in set(group.values())}

    def peak(x: Tensor) -> float:
        return float(np.abs(x.data).max() if x.is_constant else peaks[group[x]])

    step = {members: (peak(x) or 1) / _DATA for x, members in group.items()}
    sums = {group[op.outputs[0]] for op in layers}
    for _ in range(_MOST_RESCALINGS):
        step |= dict.fromkeys(sums, 1e-30)
        for op, (x, filter, bias) in layers.items():
            finest = step[group[x]] * peak(filter) / _WEIGHTS if filter.is_constant else 0
            own = group[op.outputs[0]]
            step[own] = max(step[own], finest, peak(op.outputs[0]) / _SUMS, peak(bias) / _SUMS)
        # A product has no weights to adapt. If its sum needs coarser steps, its factors must take them.
        is_settled = True
        for op, (x, filter, _) in layers.items():
            if not filter.is_constant:
                shortfall = step[group[op.outputs[0]]] / (step[group[x]] * step[group[filter]])
                if shortfall > 1:
                    is_settled = False
                    step |= {group[y]: step[group[y]] * 1.05 * shortfall**0.5 for y in (x, filter)}
                step[group[op.outputs[0]]] = step[group[x]] * step[group[filter]]
        if is_settled:
            return {x: QParams("i32" if own in sums else "i16", step[own], 0) for x, own in group.items()}
    raise ValidationError("no scales were found on which the model's sums and products agree")


class _Coder:
    """Builds the integer graph. What runs on the CPU stays in float, with conversions where data crosses."""

    def __init__(
        self, network: Network, workspace: Workspace, extremes: Extremes, grids: dict[Tensor, QParams]
    ) -> None:
        self.network, self.workspace, self.extremes, self.grids = network, workspace, extremes, grids
        self.ops: list[Op] = []
        self.twins: dict[Tensor, Tensor] = {}
        self._forms: dict[tuple[Tensor, bool], Tensor] = {}  # by whether it holds codes

    def graph(self, placed: set[Op], io_type: str) -> Graph:
        source, is_coded = self.network.graph, io_type != "f32"
        inputs = [self._new(x, is_coded) for x in source.inputs]
        for op in source.ops:
            operands = [x and self._as(x, op in placed, op) for x in op.inputs]
            if op in placed:
                operands = self._with_parameters(op, operands)
            self.ops.append(
                Op(op.kind, operands, [self._new(x, op in placed) for x in op.outputs], op.options, op.origin)
            )
        same = dict(zip(source.inputs, inputs, strict=True))
        outputs = [self._as(x, is_coded, x.producer) if x.producer else same.get(x, x) for x in source.outputs]
        return Graph(inputs, outputs, self.ops, source.input_names, source.output_names)

    def _new(self, x: Tensor, is_coded: bool) -> Tensor:
        grid = self.grids.get(x) if is_coded else None
        new = Tensor(grid.dtype if grid else x.dtype, x.shape, source=x.source, is_variable=x.is_variable)
        new.quantization = grid.quantization if grid else None
        self._forms[x, grid is not None], self.twins[new] = new, x
        return new

    def _as(self, x: Tensor, is_coded: bool, neighbour: Op) -> Tensor:
        is_coded = is_coded and x in self.grids
        if not x.is_constant and (x, is_coded) not in self._forms:
            other = self._forms[x, not is_coded]
            self.ops.append(conversion(self.workspace, neighbour.origin, other, self._new(x, is_coded)))
        return self._forms.get((x, is_coded), x)

    def _with_parameters(self, op: Op, operands: list[Tensor | None]) -> list[Tensor | None]:
        traits, x = self.network.table[op.kind].traits, self.network.activations(op)[0]
        given, made = self.grids[x].scale, self.grids[op.outputs[0]].scale
        if "sums_products" in traits:
            grids = [self.grids[x], QParams("i16", made / given, 0), QParams("i32", made, 0)]
            return [_stored(y, grid) if y and y.is_constant else y for y, grid in zip(operands, grids, strict=True)]
        if "follows_curve" in traits:

            def curve(codes: Array) -> Array:
                reals = (codes * given).clip(-_LARGEST_FLOAT, _LARGEST_FLOAT).astype(np.float32)
                return run_op(op, [reals, None])[0].astype(np.float64) / made

            low, high = self.extremes.span(x)
            return [
                operands[0],
                Tensor.of(fitted_segments(curve, low / given, high / given).view("<i4").reshape(-1, 2)),
            ]
        return operands


def _stored(x: Tensor, grid: QParams) -> Tensor:
    codes = np.rint(x.data.astype(np.float64) / grid.scale).clip(*INTEGER_LIMITS[grid.dtype])
    return Tensor(grid.dtype, x.shape, codes.astype(NUMPY_TYPES[grid.dtype]), quantization=grid.quantization)
