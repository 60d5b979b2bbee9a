"""Models that came quantized: the ops between their grids become integer ops on those same grids."""

import numpy as np

from ..builder import Workspace
from ..errors import ValidationError
from ..execute import execute
from ..ir import Array, Graph, Op, QParams, Tensor
from . import layers
from .calibration import Inputs, calibrate, kept_of
from .judge import Judge
from .layers import Layer
from .measuring import measure
from .network import Change, Network
from .outcome import Dataset, Outcome, Settings, as_fed
from .plans import Plan
from .realise import Realised, realise
from .substitutes import has_kernel

_MOST_STEPS_OFF = 3
_JUDGED_SAMPLES = 4


def keep_given_grids(graph: Graph, workspace: Workspace, settings: Settings, dataset: Dataset) -> Outcome | None:
    """None if no op can run on integers, so that the exact float arithmetic is the better file."""
    network = Network(graph, workspace)
    plan, notes = _plan(network)
    if all(network.form(op).shares_scale for op in plan.widths):
        return None
    realised = realise(network, plan, settings.io_type)
    if not (samples := kept_of(dataset.read())[:_JUDGED_SAMPLES]):
        return Outcome(realised.graph, [], notes=notes, islands=realised.islands)
    _check_each_op(network, plan, realised, samples[0])
    judge = Judge(network, calibrate(network, samples, dataset.signal).signals, samples)
    outcome = measure(realised.graph, realised.twins, judge, dataset)
    outcome.notes += notes
    outcome.islands = realised.islands
    return outcome


def _marked(network: Network, op: Op) -> QParams | None:
    grid = network.marked_grid(op)
    return grid.in_type("i8") if grid and grid.dtype == "u8" else grid


def _wanted_grids(network: Network) -> dict[Tensor, QParams]:
    """The one grid that a tensor is rounded to before anything but a copy or a clamp reads it."""
    wanted: dict[Tensor, QParams] = {}
    for op in reversed(network.graph.ops):
        commutes = (network.has(op, "moves_data") and len(op.outputs) == 1) or network.is_clamp(op)
        grid = _marked(network, op) or (wanted.get(op.outputs[0]) if commutes else None)
        for tensor in network.activations(op):
            others = [_marked(network, reader) for reader in network.readers[tensor] if reader is not op]
            if grid and all(other == grid for other in others) and tensor not in network.graph.outputs:
                wanted[tensor] = grid
    return wanted


def _plan(network: Network) -> tuple[Plan, list[str]]:
    wanted = _wanted_grids(network)
    plan, notes = Plan({}, {x: wanted[x] for x in network.graph.inputs if x in wanted}, {}, {}), set[str]()
    exact: set[Tensor] = set()  # the tensors whose values are on their grids
    for op in network.graph.ops:
        if grid := _marked(network, op):
            plan.grids[op.outputs[0]] = grid
            exact.add(op.outputs[0])
            continue
        inputs, results = network.activations(op), [x for x in op.outputs if x.dtype == "f32"]
        if not inputs or not all(x in exact or (x in wanted and x.producer in plan.widths) for x in inputs):
            continue
        sources = list(dict.fromkeys(plan.grids[x] for x in inputs))
        width, filter = sources[0].dtype, network.operand(op, "filter") if network.is_weighted(op) else None
        if not has_kernel(network.table, op, width) or (filter and len(filter.packed) != 3):
            continue
        is_kept = network.form(op).shares_scale and len(sources) == 1
        if all(x in wanted for x in results):
            plan.grids.update({x: sources[0] if is_kept else wanted[x] for x in results})
            exact.update(results if is_kept else ())
        elif grid := sources[0] if is_kept and _keeps_values(network, op, sources[0]) else _scaled(network, op, plan):
            plan.grids.update(dict.fromkeys(results, grid))
            exact.update(results)
        else:
            continue
        plan.widths[op] = width
        plan.grids.update({x: g.in_type(width) for x in op.inputs if x and x is not filter and (g := _stored_grid(x))})
        if filter:
            plan.layers[op], is_as_given = _layer(network, op, filter)
            notes.update([] if is_as_given else ["weights that are not symmetric by channel were rounded again"])
    return plan, list(notes)


def _scaled(network: Network, op: Op, plan: Plan) -> QParams | None:
    """A grid that holds every result of an op with a number exactly, as there is for a product."""
    if not network.has(op, "broadcasts") or [x.count for x in op.inputs if x and x.is_constant] != [1]:
        return None
    [x] = network.activations(op)
    source = plan.grids[x]
    values = network.step(op, {x: source.fake_quantize(np.linspace(*source.range, 256, dtype=np.float32))})[0]
    if not np.isfinite(values).all():
        return None
    grid = QParams.from_range(float(values.min()), float(values.max()), source.dtype)
    return grid if np.abs(grid.fake_quantize(values) - values).max() < 0.01 * grid.scale else None


def _keeps_values(network: Network, op: Op, grid: QParams) -> bool:
    """Whether an op that keeps its operands' scale also gives only values of that grid."""
    spec = network.table[op.kind]
    constants = [x.data for x in spec.data_inputs(op.inputs) if x.is_constant]
    is_picking = bool(spec.traits & {"moves_data", "selects"})
    return is_picking and all(np.isneginf(c).all() or np.allclose(grid.fake_quantize(c), c) for c in constants)


def _stored_grid(constant: Tensor) -> QParams | None:
    if len(constant.packed) != 3 or constant.packed[0].dtype not in ("i8", "u8"):
        return None
    codes, scale, zero_point = constant.packed
    if np.ptp(scale.data) or np.ptp(zero_point.data) or not scale.data.min() > 0:
        return None
    return QParams(codes.dtype, float(scale.data.flat[0]), int(zero_point.data.flat[0]))


def _layer(network: Network, op: Op, filter: Tensor) -> tuple[Layer, bool]:
    """The layer with the source's codes in every channel where the runtime can take them, and whether that is all."""
    plain = layers.rounded(network, op, 8)
    codes, scale, zero_point = (part.data for part in filter.packed)
    codes = codes.astype(np.int32) - zero_point
    others = tuple(axis for axis, size in enumerate(plain.scale.shape) if size == 1)
    least = scale.min(others, keepdims=True)
    fits = (
        (least == scale.max(others, keepdims=True))
        & (least > 1e-30)
        & (np.abs(codes).max(others, keepdims=True) <= 127)
    )
    layer = plain._replace(codes=np.where(fits, codes, plain.codes), scale=np.where(fits, least, plain.scale))
    return layer, bool(fits.all())


def _check_each_op(network: Network, plan: Plan, realised: Realised, sample: Inputs) -> None:
    """Two quantized networks drift apart, so each integer op is compared with its float op on the same inputs."""
    inputs = as_fed(realised.graph, sample)
    values: dict[Tensor, Array] = dict(zip(realised.graph.inputs, inputs, strict=True))

    def watch(op: Op, results: list[Array]) -> list[Array]:
        values.update(zip(op.outputs, results, strict=True))
        if (source := realised.sources.get(op)) and op.outputs[0].quantization:
            pairs = zip(source.inputs, op.inputs, strict=True)
            given = {old: new.dequantize(values[new]) for old, new in pairs if old and new in values}
            change = plan.layers[source].change(network, source) if source in plan.layers else Change({}, {})
            wanted = op.outputs[0].qparams.quantize(network.step(source, given, change)[0])
            allowed = _MOST_STEPS_OFF * (1 if op.outputs[0].dtype == "i8" else 2**8)
            if (steps := np.abs(results[0].astype(np.int64) - wanted).max(initial=0)) > allowed:
                raise ValidationError(f"on integers, {op.origin.node} is {steps} steps away from the source")
        return results

    execute(realised.graph, inputs, network.table, watch)
