"""Imports a QDQ or QOperator model: the ops between its fake-quant ops become integer ops, with its own scales."""

import numpy as np

from ..builder import Workspace
from ..errors import ValidationError
from ..execute import execute
from ..ir import Array, Graph, Op, QParams, Tensor
from .calibrate.calibration import Inputs, calibrate, keep_samples
from .kernels import has_kernel
from .materialize.materializer import Materialized
from .materialize.plan import QuantizationPlan
from .materialize.tflite import materialize
from .materialize.weights import QuantizedWeights, round_to_nearest
from .network import Network
from .outcome import Dataset, Outcome, Settings, as_fed
from .search.evaluator import SqnrEvaluator
from .search.measurement import measure

_MOST_STEPS_OFF = 3
_SCORED_SAMPLES = 4


def import_qdq(graph: Graph, workspace: Workspace, settings: Settings, dataset: Dataset) -> Outcome | None:
    """Returns None if no op can run on integers, so that the exact float arithmetic is the better file."""
    network = Network(graph, workspace)
    plan, notes = _plan(network)
    if all(network.form(op).shares_scale for op in plan.widths):
        return None
    materialized = materialize(network, plan, settings.io_type)
    if not (samples := keep_samples(dataset.read())[:_SCORED_SAMPLES]):
        return Outcome(materialized.graph, notes=notes, float_fallbacks=materialized.float_fallbacks)
    _check_each_op(network, plan, materialized, samples[0])
    evaluator = SqnrEvaluator(network, calibrate(network, samples, dataset.signal).signals, samples)
    outcome = measure(materialized, evaluator, dataset)
    outcome.notes += notes
    return outcome


def _signed_qparams(network: Network, op: Op) -> QParams | None:
    qparams = network.fake_quant_params(op)
    return qparams.in_type("i8") if qparams and qparams.dtype == "u8" else qparams


def _downstream_qparams(network: Network) -> dict[Tensor, QParams]:
    """The parameters that a tensor is quantized with before anything but a copy or a clamp reads it."""
    wanted: dict[Tensor, QParams] = {}
    for op in reversed(network.graph.ops):
        commutes = (network.has(op, "moves_data") and len(op.outputs) == 1) or network.is_clamp(op)
        qparams = _signed_qparams(network, op) or (wanted.get(op.outputs[0]) if commutes else None)
        for tensor in network.activations(op):
            others = [_signed_qparams(network, reader) for reader in network.readers[tensor] if reader is not op]
            if qparams and all(other == qparams for other in others) and tensor not in network.graph.outputs:
                wanted[tensor] = qparams
    return wanted


def _plan(network: Network) -> tuple[QuantizationPlan, list[str]]:
    wanted = _downstream_qparams(network)
    plan, notes = QuantizationPlan(qparams={x: wanted[x] for x in network.graph.inputs if x in wanted}), set[str]()
    exact: set[Tensor] = set()  # the tensors whose values their parameters represent exactly
    for op in network.graph.ops:
        if qparams := _signed_qparams(network, op):
            plan.qparams[op.outputs[0]] = qparams
            exact.add(op.outputs[0])
            continue
        inputs, results = network.activations(op), [x for x in op.outputs if x.dtype == "f32"]
        if not inputs or not all(x in exact or (x in wanted and x.producer in plan.widths) for x in inputs):
            continue
        sources = list(dict.fromkeys(plan.qparams[x] for x in inputs))
        width, filter = sources[0].dtype, network.operand(op, "filter") if network.is_weighted(op) else None
        if not has_kernel(network.table, op, width) or (filter and len(filter.packed) != 3):
            continue
        is_kept = network.form(op).shares_scale and len(sources) == 1
        if all(x in wanted for x in results):
            plan.qparams.update({x: sources[0] if is_kept else wanted[x] for x in results})
            exact.update(results if is_kept else ())
        elif (
            qparams := sources[0]
            if is_kept and _keeps_values(network, op, sources[0])
            else _exact_qparams(network, op, plan)
        ):
            plan.qparams.update(dict.fromkeys(results, qparams))
            exact.update(results)
        else:
            continue
        plan.widths[op] = width
        plan.qparams.update(
            {x: g.in_type(width) for x in op.inputs if x and x is not filter and (g := _stored_qparams(x))}
        )
        if filter:
            plan.weights[op], is_as_given = _imported_weights(network, op, filter)
            if not is_as_given:
                notes.add("weights that are not symmetric per channel were requantized")
    return plan, list(notes)


def _exact_qparams(network: Network, op: Op, plan: QuantizationPlan) -> QParams | None:
    """Parameters that represent every result of an op with a scalar exactly, as there are for a product."""
    if not network.has(op, "broadcasts") or [x.count for x in op.inputs if x and x.is_constant] != [1]:
        return None
    [x] = network.activations(op)
    source = plan.qparams[x]
    values = network.step(op, {x: source.fake_quantize(np.linspace(*source.range, 256, dtype=np.float32))})[0]
    if not np.isfinite(values).all():
        return None
    qparams = QParams.from_range(float(values.min()), float(values.max()), source.dtype)
    return qparams if np.abs(qparams.fake_quantize(values) - values).max() < 0.01 * qparams.scale else None


def _keeps_values(network: Network, op: Op, qparams: QParams) -> bool:
    """Whether an op that keeps its operands' scale also gives only values that the scale represents."""
    spec = network.table[op.kind]
    constants = [x.data for x in spec.data_inputs(op.inputs) if x.is_constant]
    is_picking = bool(spec.traits & {"moves_data", "selects"})
    return is_picking and all(np.isneginf(c).all() or np.allclose(qparams.fake_quantize(c), c) for c in constants)


def _stored_qparams(constant: Tensor) -> QParams | None:
    if len(constant.packed) != 3 or constant.packed[0].dtype not in ("i8", "u8"):
        return None
    values, scale, zero_point = constant.packed
    if np.ptp(scale.data) or np.ptp(zero_point.data) or not scale.data.min() > 0:
        return None
    return QParams(values.dtype, float(scale.data.flat[0]), int(zero_point.data.flat[0]))


def _imported_weights(network: Network, op: Op, filter: Tensor) -> tuple[QuantizedWeights, bool]:
    """The source's quantized weights in each channel where the runtime takes them, and whether that is all."""
    plain = round_to_nearest(network, op, 8)
    values, scale, zero_point = (part.data for part in filter.packed)
    values = values.astype(np.int32) - zero_point
    others = tuple(axis for axis, size in enumerate(plain.scale.shape) if size == 1)
    least = scale.min(others, keepdims=True)
    fits = (
        (least == scale.max(others, keepdims=True))
        & (least > 1e-30)
        & (np.abs(values).max(others, keepdims=True) <= 127)
    )
    if not network.takes_channel_scales(op) and (np.ptp(least) or not fits.all()):
        return plain, False
    layer = plain._replace(values=np.where(fits, values, plain.values), scale=np.where(fits, least, plain.scale))
    return layer, bool(fits.all())


def _check_each_op(network: Network, plan: QuantizationPlan, materialized: Materialized, sample: Inputs) -> None:
    """Two quantized networks drift apart, so each integer op is compared with its float op on the same inputs."""
    inputs = as_fed(materialized.graph, sample)
    values: dict[Tensor, Array] = dict(zip(materialized.graph.inputs, inputs, strict=True))

    def watch(op: Op, results: list[Array]) -> list[Array]:
        values.update(zip(op.outputs, results, strict=True))
        if (source := materialized.float_ops.get(op)) and op.outputs[0].quantization:
            pairs = zip(source.inputs, op.inputs, strict=True)
            given = {old: new.dequantize(values[new]) for old, new in pairs if old and new in values}
            reference = plan.weights[source].replacement(network, source) if source in plan.weights else source
            wanted = op.outputs[0].qparams.quantize(network.step(reference, given)[0])
            allowed = _MOST_STEPS_OFF * (1 if op.outputs[0].dtype == "i8" else 2**8)
            if (steps := np.abs(results[0].astype(np.int64) - wanted).max(initial=0)) > allowed:
                raise ValidationError(f"on integers, {op.origin.node} is {steps} quantization steps off the source")
        return results

    execute(materialized.graph, inputs, network.table, watch)
