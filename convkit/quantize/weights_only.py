"""The modes that make only the weights smaller: float16, dynamic and int4."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from ..builder import Builder, Workspace
from ..builder.editor import GraphEditor
from ..fidelity import worst
from ..fidelity.inputs import with_altered_copies
from ..ir import Deferred, Graph, Op, Tensor
from ..ir.pages import release_pages
from ..passes.legalize import Need
from . import layers, rounding
from .calibration import Inputs, calibrate, kept_of, shuffled
from .coding import coded_filter, packed_filter
from .eligible import unreached
from .judge import Judge
from .layers import Layer
from .measuring import measure
from .network import Change, Network
from .outcome import Dataset, Outcome, Settings, concessions, remedies, too_rough
from .units import standardise_inputs
from .widening import fewest, harm

Operands: TypeAlias = list[Tensor | None]
_SMALLEST_WEIGHT = 256  # elements; below this the scales and the extra op take what is saved
_HALF_INFINITY = 0xF800  # its bits without the sign, which numpy compares far faster than it tests a half
_JUDGED_SAMPLES = 8


class _Forms(NamedTuple):
    narrow: Operands
    wide: Operands
    lack: Need | None = None  # what kept it from its best form


def quantize_weights(
    graph: Graph, workspace: Workspace, settings: Settings, dataset: Dataset, progress: Callable[[str], None]
) -> Outcome:
    samples = shuffled(kept_of(dataset.read()))
    standardise_inputs(Network(graph, workspace), samples if dataset.are_real else [], for_integers=False)
    network = Network(graph, workspace)
    forms = _all_forms(network, network.ops, settings, {})
    notes = list(concessions([x.lack for x in forms.values() if x.lack], "those weights have 8 bits, or fewer scales"))
    if not samples:
        return Outcome(_built(network, forms, [])[0], [], notes=notes)
    is_fitted = settings.mode == "int4" and dataset.are_real and len(samples) > 1
    if not is_fitted and not network.outermost:  # or else any sample may be the one that takes a branch
        samples = samples[:_JUDGED_SAMPLES]
    calibration = calibrate(network, samples, dataset.signal)
    judged = calibration.held_out if is_fitted else samples
    judge = Judge(network, calibration.signals, with_altered_copies(judged) if dataset.are_real else judged)
    if is_fitted:
        progress("fitting weights")
        forms = _fitted(judge, forms, settings, calibration.fitting)
    for part, op in unreached(network, calibration).items() if settings.mode != "float16" else ():
        idle = {x: _Forms(forms[x].wide, forms[x].wide) for x in part.all_ops() if x in forms}
        forms, notes = forms | idle, notes + [_unmeasured(op)] * bool(idle)
    progress("measuring")
    if not (outcome := measure(*_built(network, forms, []), judge, dataset)).reaches(settings.min_sqnr):
        progress("finding the layers to widen")
        outcome = _widened(judge, forms, outcome, settings, dataset)
    outcome.notes += notes
    return outcome


def _score(judge: Judge, forms: dict[Op, _Forms], wide: list[Op], floor: float = -math.inf) -> float:
    stand_ins = {op: _stand_in(op, inputs) for op, inputs in _chosen(forms, wide).items()}
    return worst(judge.simulate(Change({}, stand_ins), floor))


def _fitted(judge: Judge, plain: dict[Op, _Forms], settings: Settings, samples: list[Inputs]) -> dict[Op, _Forms]:
    """The forms with fitted weights, if the held-out samples gain by them."""
    network = judge.network
    own = [op for op in plain if network.is_weighted(op) and not any(x and x.is_tied for x in op.inputs)]
    bits = {op: _bits(network, op, settings) for op in own}
    fitted = _all_forms(network, network.ops, settings, layers.fitted(network, bits, {}, samples))
    best = _score(judge, fitted, [])
    return fitted if best > _score(judge, plain, [], best) else plain


def _widened(judge: Judge, forms: dict[Op, _Forms], outcome: Outcome, settings: Settings, dataset: Dataset) -> Outcome:
    """With the fewest of the most harmful layers widened that reach the least SQNR, which `outcome` falls short of."""
    network, wanted, wide = judge.network, settings.min_sqnr or 0, list[Op]()
    changes = {op: Change({}, {op: _stand_in(op, form.narrow)}) for op, form in forms.items()}
    harms = harm(judge, changes, judge.samples[: _JUDGED_SAMPLES if network.outermost else judge.enough_samples])
    ranked = list(harms)

    def is_enough(aim: float, count: int) -> bool:
        return _score(judge, forms, ranked[:count], aim) >= aim

    while not outcome.reaches(wanted):
        if len(wide) == len(ranked):
            blamed = {op.origin.node: decibels for op, decibels in harms.items()}
            raise too_rough(outcome, wanted, blamed, remedies(settings, network.workspace.rules.target, dataset))
        # The simulation has fewer samples than the file is measured on, so it has only to gain what is missing.
        count = fewest(partial(is_enough, _score(judge, forms, wide) + outcome.shortfall(wanted)), len(ranked))
        wide = ranked[: max(count or len(ranked), len(wide) * 5 // 4 + 1)]
        outcome = measure(*_built(network, forms, wide), judge, dataset)
    outcome.widened = list(dict.fromkeys(op.origin.node for op in wide))
    return outcome


def quantize_unreached(network: Network, parts: dict[Graph, Op]) -> list[str]:
    """Without ranges there are no integers, so these subgraphs get 8-bit weights in place. Gives the notes."""
    notes = dict[str, None]()
    for part, op in parts.items():
        forms = _all_forms(network, part.ops, Settings("dynamic"), {})
        _apply(part, network.workspace, {x: form.wide for x, form in forms.items()})
        notes |= {_unmeasured(op): None} if forms else {}
    return list(notes)


def quantize_filters(network: Network, ops: list[Op]) -> None:
    """Stores the weights of layers that stay in float in 8 bits, in place."""
    own = [op for op in ops if network.is_weighted(op) and network.form(op).bias]
    for op, form in _all_forms(network, own, Settings("dynamic"), {}).items():
        op.inputs = form.wide


def _unmeasured(op: Op) -> str:
    return (
        f"no sample ran a part of {op.origin.node}, so that has 8-bit weights and float activations, "
        "and the SQNR leaves it out; add samples that do"
    )


def _chosen(forms: dict[Op, _Forms], wide: list[Op]) -> dict[Op, Operands]:
    return {op: form.narrow for op, form in forms.items()} | {op: forms[op].wide for op in wide}


def _built(network: Network, forms: dict[Op, _Forms], wide: list[Op]) -> tuple[Graph, dict[Tensor, Tensor]]:
    """The quantized graph, and the float twin of each of its tensors."""
    graph, copies = network.graph.copy()
    ops = dict(zip(network.graph.all_ops(), graph.all_ops(), strict=True))
    operands = {ops[op]: [x and copies.get(x, x) for x in inputs] for op, inputs in _chosen(forms, wide).items()}
    for part in list(graph.walk()):
        _apply(part, network.workspace, operands)
    return graph, {new: old for old, new in copies.items()}


def _all_forms(network: Network, ops: list[Op], settings: Settings, fitted: dict[Op, Layer]) -> dict[Op, _Forms]:
    halved: dict[Tensor, Tensor] = {}
    forms = {}
    for op in ops:
        data = network.table[op.kind].data_inputs(op.inputs)
        large = [x for x in data if x.is_constant and int(x.count) >= _SMALLEST_WEIGHT and network.is_weight(x, op)]
        large = [x for x in large if not x.packed or settings.mode == "int4"]
        if settings.mode == "float16" and large:
            halved |= {x: _halved(x) for x in large if x not in halved}
            forms[op] = _Forms([x and halved.get(x, x) for x in op.inputs], op.inputs)
        elif network.is_weighted(op) and network.operand(op, "filter") in large:
            forms[op] = _layer_forms(network, op, settings, fitted.get(op))
        elif network.form(op).rows_by and large and len(large[0].shape) > 1 and not any(op.options.values()):
            forms[op] = _table_forms(network, op, large[0], settings)
    return forms


def _halved(tensor: Tensor) -> Tensor:
    data = tensor.data
    with np.errstate(over="ignore"):
        half = Tensor.of(data.astype(np.float16))
    overflows = np.isfinite(data[half.data.view(np.uint16) << 1 == _HALF_INFINITY]).any()
    release_pages(data)
    if overflows:
        return tensor
    return Tensor("f32", tensor.shape, Deferred(lambda: half.data.astype(np.float32), 2), packed=(half,))


def _bits(network: Network, op: Op, settings: Settings) -> int:
    filter, allowed = network.operand(op, "filter"), network.form(op).hybrid.get("filter", [])
    return 4 if settings.mode == "int4" and 4 in allowed and filter and int(filter.shape[-1]) % 2 == 0 else 8


def _layer_forms(network: Network, op: Op, settings: Settings, fitted: Layer | None) -> _Forms:
    """Narrow is the hybrid kernel, which rounds its input on the fly. Wide is 8-bit weights in a float kernel."""
    form, bits, plain = network.form(op), _bits(network, op, settings), layers.rounded(network, op, 8)
    wide = network.with_operands(op, filter=packed_filter(plain))
    if not form.hybrid or form.unpack_first:
        return _Forms(wide, wide)

    def hybrid(layer: Layer) -> tuple[Operands, Need | None]:
        bias = None if layer.bias is None else Tensor.of(layer.bias)
        operands = network.with_operands(op, filter=coded_filter(layer, network.axis(op, "out")), bias=bias)
        return operands, network.runtime.lack(_stand_in(op, operands))

    best, lack = hybrid(fitted or (plain if bits == 8 else layers.rounded(network, op, bits)))
    if lack is None:
        return _Forms(best, wide)
    others = (hybrid(layers.rounded(network, op, 8, per_channel)) for per_channel in (True, False))
    return _Forms(next((operands for operands, lacks in others if not lacks), wide), wide, lack)


def _table_forms(network: Network, op: Op, table: Tensor, settings: Settings) -> _Forms:
    def operands(bits: int, per_row: bool = True) -> Operands:
        codes, scale = rounding.nearest(table.data.reshape(int(table.shape[0]), -1), bits, per_row)
        codes = codes.reshape(table.data.shape)
        coded = coded_filter(Layer(codes, scale.reshape(-1, *[1] * (codes.ndim - 1)), None, bits), 0)
        return [coded if x is table else x for x in op.inputs]

    if not np.isfinite(table.data).all():
        return _Forms(op.inputs, op.inputs)
    wide = operands(8)
    best = operands(4) if settings.mode == "int4" and int(table.shape[-1]) % 2 == 0 else wide
    if lack := _lack_of_rows(network, op, best):
        return _Forms(operands(8, per_row=False), op.inputs, lack)
    return _Forms(best, wide)


def _lack_of_rows(network: Network, op: Op, operands: Operands) -> Need | None:
    """Of the ops that would pick rows from a coded table."""
    table, *others = operands
    builder = Builder(network.workspace)
    builder.keeps_idle_ops = builder.size_tensors.is_building = True
    builder.budget.renew()
    builder.call(str(network.form(op).rows_by), table, *(x and Tensor(x.dtype, (1,)) for x in others))
    return next(filter(None, map(network.runtime.lack, builder.ops)), None)


def _stand_in(op: Op, inputs: Operands) -> Op:
    if (table := inputs[0]) and table.quantization:
        inputs = [Tensor("f32", table.shape, Deferred(lambda: table.dequantize(table.data), 1)), *inputs[1:]]
    stand_in = Op(op.kind, inputs, [], op.options, op.origin)
    stand_in.outputs = op.outputs  # which it only looks at: as their producer, it would outlive its use
    return stand_in


def _apply(graph: Graph, workspace: Workspace, operands: dict[Op, Operands]) -> None:
    editor = GraphEditor(graph, workspace)
    for op in editor.visit():
        op.inputs = operands.get(op, op.inputs)
        macro = workspace.rules.ops[op.kind].quantized.rows_by
        if macro and op.inputs[0] and op.inputs[0].quantization:
            last = editor.builder.call(macro, *op.inputs).producer
            op = Op(last.kind, last.inputs, op.outputs, last.options, last.origin)
        editor.keep(op)
    editor.commit()
