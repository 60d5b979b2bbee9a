"""The modes that make only the weights smaller: float16, dynamic and int4."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from ..graph import Deferred, Graph, Op, Tensor
from ..passes import Builder, Workspace
from . import layers, rounding
from .calibration import Extremes, Inputs, calibrate, shuffled
from .coding import coded_filter
from .fidelity import Judge, worst
from .grids import real_values
from .layers import Layer
from .network import Change, Network
from .outcome import Outcome, Settings, measure, too_rough
from .scoring import Scoring, scoring
from .widening import fewest, harm

Operands: TypeAlias = list[Tensor | None]
_SMALLEST_WEIGHT = 256  # elements; below this the scales and the extra op take what is saved
_RANKING_SAMPLES = 2


class _Forms(NamedTuple):
    narrow: Operands
    wide: Operands


def quantize_weights(
    graph: Graph,
    workspace: Workspace,
    settings: Settings,
    samples: list[Inputs],
    are_real: bool,
    progress: Callable[[str], None],
) -> Outcome:
    """With several samples, 4-bit weights are fitted to some, if the others show that it helps."""
    network = Network(graph, workspace)
    forms = _all_forms(network, settings, {})
    is_fitted = settings.mode == "int4" and are_real and len(samples) > 1
    fitting, held_out = calibrate(network, samples)[:2] if is_fitted else (samples, shuffled(samples)[:16])
    scored = scoring(network, Extremes.of(network, held_out)) if samples else Scoring({}, set())
    judge = Judge(network, scored, held_out)
    for inner in (Network(subgraph, network.workspace) for subgraph in list(graph.walk())[1:]):
        _apply(inner.graph, workspace, {op: x.narrow for op, x in _all_forms(inner, settings, {}).items()})

    def score(operands: dict[Op, Operands]) -> float:
        return worst(judge.simulate(Change({}, {op: _stand_in(op, inputs) for op, inputs in operands.items()})))

    def chosen(wide: list[Op]) -> dict[Op, Operands]:
        return {op: form.narrow for op, form in forms.items()} | {op: forms[op].wide for op in wide}

    best = score(chosen([]))
    if is_fitted:
        progress("fitting weights")
        own = [op for op in forms if network.is_weighted(op) and not any(x and x.is_tied for x in op.inputs)]
        bits = {op: _bits(network, op, settings) for op in own}
        fitted = _all_forms(network, settings, layers.fitted(network, bits, {}, fitting))
        if (better := score({op: form.narrow for op, form in fitted.items()})) > best:
            forms, best = fitted, better

    wide: list[Op] = []
    harms: dict[Op, float] = {}
    if (wanted := settings.min_sqnr) is not None and best < wanted:
        progress("finding the layers to widen")
        changes = {op: Change({}, {op: _stand_in(op, form.narrow)}) for op, form in forms.items()}
        harms = harm(network, changes, scored, shuffled(fitting)[:_RANKING_SAMPLES])
        ranked = list(harms)
        wide = ranked[: fewest(lambda count: score(chosen(ranked[:count])) >= wanted, len(ranked))]

    progress("measuring")
    result, copies = graph.copy()
    ops = dict(zip(graph.ops, result.ops, strict=True))
    operands = {ops[op]: [x and copies.get(x, x) for x in inputs] for op, inputs in chosen(wide).items()}
    _apply(result, workspace, operands)
    twins = {new: old for old, new in copies.items()}
    outcome = measure(result, twins, judge) if samples else Outcome(result, [], {}, {})
    if not outcome.reaches(wanted):
        blamed = {op.origin.node: decibels for op, decibels in harms.items()}
        raise too_rough(outcome, settings, blamed, "try a wider --quantize mode")
    outcome.widened = list(dict.fromkeys(op.origin.node for op in wide))
    return outcome


def _all_forms(network: Network, settings: Settings, fitted: dict[Op, Layer]) -> dict[Op, _Forms]:
    halved: dict[Tensor, Tensor] = {}
    forms = {}
    for op in network.graph.ops:
        data = network.table[op.kind].data_inputs(op.inputs)
        large = [x for x in data if x.is_constant and x.dtype == "f32" and int(x.count) >= _SMALLEST_WEIGHT]
        large = [x for x in large if not x.packed or settings.mode == "int4"]
        if settings.mode == "float16" and large:
            halved |= {x: _halved(x) for x in large if x not in halved}
            forms[op] = _Forms([x and halved.get(x, x) for x in op.inputs], op.inputs)
        elif network.is_weighted(op) and network.operand(op, "filter") in large:
            forms[op] = _layer_forms(network, op, settings, fitted.get(op))
        elif "rows_by" in network.form(op) and large and len(large[0].shape) > 1 and not any(op.options.values()):
            forms[op] = _table_forms(op, large[0], settings)
    return forms


def _halved(tensor: Tensor) -> Tensor:
    data = tensor.data
    if np.abs(data[np.isfinite(data)]).max(initial=0) > np.finfo(np.float16).max:
        return tensor
    half = Tensor("f16", tensor.shape, Deferred(lambda: tensor.data.astype(np.float16), 1))
    return Tensor("f32", tensor.shape, Deferred(lambda: half.data.astype(np.float32), 2), packed=(half,))


def _bits(network: Network, op: Op, settings: Settings) -> int:
    filter, allowed = network.operand(op, "filter"), network.form(op).get("hybrid", {}).get("filter", [])
    return 4 if settings.mode == "int4" and 4 in allowed and filter and int(filter.shape[-1]) % 2 == 0 else 8


def _layer_forms(network: Network, op: Op, settings: Settings, fitted: Layer | None) -> _Forms:
    """Narrow is the hybrid kernel, which rounds its input on the fly. Wide is 8-bit weights in a float kernel."""
    form, bits, plain = network.form(op), _bits(network, op, settings), layers.rounded(network, op, 8)
    wide = network.with_operands(op, filter=_unpacking(plain))
    if "hybrid" not in form or form.get("unpack_first"):
        return _Forms(wide, wide)
    layer = fitted or (plain if bits == 8 else layers.rounded(network, op, bits))
    filter = coded_filter(layer, network.axis(op, "out"))
    bias = None if layer.bias is None else Tensor.of(layer.bias)
    return _Forms(network.with_operands(op, filter=filter, bias=bias), wide)


def _unpacking(layer: Layer) -> Tensor:
    shape = layer.codes.shape
    parts = layer.codes, np.broadcast_to(layer.scale, shape), np.broadcast_to(np.int8(0), shape)
    return Tensor("f32", shape, Deferred(lambda: layer.filter, 1), packed=tuple(map(Tensor.of, parts)))


def _table_forms(op: Op, table: Tensor, settings: Settings) -> _Forms:
    def operands(bits: int) -> Operands:
        rows = table.data.reshape(int(table.shape[0]), -1)
        scale = rounding.scales(rows, bits)
        codes = rounding.nearest(rows, scale, bits).astype(np.int8).reshape(table.data.shape)
        coded = coded_filter(Layer(codes, scale.reshape(-1, *[1] * (codes.ndim - 1)), None, bits), 0)
        return [coded if x is table else x for x in op.inputs]

    if not np.isfinite(table.data).all():
        return _Forms(op.inputs, op.inputs)
    wide = operands(8)
    return _Forms(operands(4) if settings.mode == "int4" and int(table.shape[-1]) % 2 == 0 else wide, wide)


def _stand_in(op: Op, inputs: Operands) -> Op:
    if inputs[0] and inputs[0].quantization:  # a table
        inputs = [Tensor.of(real_values(inputs[0], inputs[0].data)), *inputs[1:]]
    return Op(op.kind, inputs, [replace(output) for output in op.outputs], op.options, op.origin)


def _apply(graph: Graph, workspace: Workspace, operands: dict[Op, Operands]) -> None:
    builder = Builder(workspace, inputs=graph.inputs)
    for op in graph.ops:
        op.inputs, workspace.origin = operands.get(op, op.inputs), op.origin
        macro = workspace.rules.ops[op.kind].entry.get("quantized", {}).get("rows_by")
        if macro and op.inputs[0] and op.inputs[0].quantization:
            workspace.budget.renew()
            last = builder.call(macro, *op.inputs).producer
            op = Op(last.kind, last.inputs, op.outputs, last.options, last.origin)
        builder.adopt(op)
    graph.ops = builder.ops
    graph.prune()
