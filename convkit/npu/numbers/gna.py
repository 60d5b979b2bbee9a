"""GNA's number format: symmetric 16-bit data and weights, 32-bit sums, and fitted curves that narrow them again.

Nothing rescales a sum, so the scale of each layer's weights is whatever takes its input to the scale of its result.
"""

from collections.abc import Callable

import numpy as np

from ...builder import Workspace
from ...errors import ConvkitError, UnsupportedError, UsageError, ValidationError
from ...execute import run_op
from ...ir import INTEGER_LIMITS, NUMPY_TYPES, Array, Graph, Op, QParams, Tensor
from ...quantize.calibrate.calibration import calibrate
from ...quantize.calibrate.observer import MinMaxObserver
from ...quantize.materialize.materializer import Materializer
from ...quantize.materialize.piecewise_linear import fitted_segments
from ...quantize.network import Network
from ...quantize.outcome import Dataset, Outcome, Settings, low_sqnr_error, name_boundary_ops
from ...quantize.search.evaluator import SqnrEvaluator
from ...quantize.search.measurement import measure
from ..device import Device

# The quantized values that the largest values get. The rest of the range is for what the samples did not reach.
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
        raise ConvkitError(f"{device.name} needs real inputs for calibration: pass --data")
    progress("calibrating")
    name_boundary_ops(graph)
    for x in (x for op in graph.ops for x in op.inputs if x and x.is_constant):
        x.content = x.data  # each is read for every sample
    network = Network(graph, workspace)
    calibration = calibrate(network, dataset.read(), dataset.signal)
    evaluator, observer = SqnrEvaluator(network, calibration.signals, calibration.held_out), calibration.full_observer
    placed = [op for op in graph.ops if not device.refusal(op, is_final=False)]
    for op in placed:
        if not all(np.isfinite(x.data).all() for x in op.inputs if x and x.is_constant):
            raise UnsupportedError(
                f"{op.origin.node} has a constant that is not finite; {device.name} needs finite ones"
            )

    progress("measuring")
    outcome = measure(_GnaMaterializer(network, placed, observer).run(settings.io_type), evaluator, dataset)
    if not outcome.reaches(settings.min_sqnr):
        remedy = f"{device.name} has no higher precision, so pass more varied --data"
        raise low_sqnr_error(outcome, settings.min_sqnr or 0, {}, [remedy])
    outcome.notes += [
        f"the state `{name}` is zero in every sample, so a stream may outgrow its range; leave it out of --data"
        for name in workspace.state
        if (x := graph.named_inputs[name]).dtype == "f32" and observer.min_max(x) == (0, 0)
    ]
    return outcome


def _choose_qparams(network: Network, placed: list[Op], observer: MinMaxObserver) -> dict[Tensor, QParams]:
    """Chooses a scale for every activation that the device reads or writes."""
    graph, traits = network.graph, {op: network.table[op.kind].traits for op in placed}
    layers = {op: [x for x in op.inputs if x] for op in placed if "sums_products" in traits[op]}
    group = {x: frozenset([x]) for op in placed for x in (*network.activations(op), *op.outputs)}
    ties = [[bias, *op.outputs] for op, (_, _, bias) in layers.items()]
    ties += [[*network.activations(op), *op.outputs] for op in placed if not traits[op] & _CHANGES_SCALE]
    ties += [
        [graph.named_inputs[name], graph.named_outputs[update]] for name, update in network.workspace.state.items()
    ]
    for tied in ties:
        if len(found := {group[x] for x in tied if x in group}) > 1:
            joined = frozenset().union(*found)
            group |= dict.fromkeys(joined, joined)
    peaks = {members: np.abs(observer.min_max(*members)).max() for members in set(group.values())}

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
    raise ValidationError("found no quantization scales that suit all of the model's sums and products")


class _GnaMaterializer(Materializer):
    """Runs the ops on integers that the device takes. What runs on the CPU stays in float."""

    def __init__(self, network: Network, placed: list[Op], observer: MinMaxObserver) -> None:
        super().__init__(network, _choose_qparams(network, placed, observer))
        self.placed, self.observer = set(placed), observer

    def emit(self, op: Op) -> None:
        if op in self.placed:
            operands = [x and self.read(x, self.qparams.get(x)) for x in op.inputs]
            self.add(op, self._with_parameters(op, operands), self.qparams[op.outputs[0]])
        else:
            super().emit(op)

    def read_output(self, tensor: Tensor, qparams: QParams | None) -> Tensor:
        if tensor.producer:  # whose node the conversion is listed under
            self.workspace.begin(tensor.producer.origin)
        return self.read(tensor, qparams)

    def _with_parameters(self, op: Op, operands: list[Tensor | None]) -> list[Tensor | None]:
        traits, x = self.network.table[op.kind].traits, self.network.activations(op)[0]
        given, made = self.qparams[x].scale, self.qparams[op.outputs[0]].scale
        if "sums_products" in traits:
            wanted = [self.qparams[x], QParams("i16", made / given, 0), QParams("i32", made, 0)]
            return [
                _quantize_constant(y, qparams) if y and y.is_constant else y
                for y, qparams in zip(operands, wanted, strict=True)
            ]
        if "follows_curve" in traits:

            def curve(quantized: Array) -> Array:
                reals = (quantized * given).clip(-_LARGEST_FLOAT, _LARGEST_FLOAT).astype(np.float32)
                return run_op(op, [reals, None])[0].astype(np.float64) / made

            low, high = self.observer.min_max(x)
            segments = fitted_segments(curve, low / given, high / given)
            return [operands[0], Tensor.of(segments.view("<i4").reshape(-1, 2))]
        return operands


def _quantize_constant(x: Tensor, qparams: QParams) -> Tensor:
    """Quantizes a constant in float64, since float32 has too few digits for a 32-bit bias."""
    quantized = np.rint(x.data.astype(np.float64) / qparams.scale).clip(*INTEGER_LIMITS[qparams.dtype])
    return Tensor(
        qparams.dtype, x.shape, quantized.astype(NUMPY_TYPES[qparams.dtype]), quantization=qparams.quantization
    )
