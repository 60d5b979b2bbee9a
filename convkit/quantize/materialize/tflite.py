"""Builds the graph of a plan in TFLite's number format, within the limits of each integer kernel."""

from collections import ChainMap

import numpy as np

from ...builder.editor import conversion, detached_ops, macro_ops
from ...ir import Op, QParams, Tensor
from ..network import Network
from .constants import constant_qparams, quantize_constant, quantize_layer
from .lookup_tables import as_lookup
from .materializer import Materialized, Materializer
from .plan import QuantizationPlan
from .weight_formats import decompose_table_lookups, unfuse_activations

_MOST_LAYER_GAIN = 200  # XNNPACK refuses a requantization by 256 or more
_ABOVE_ZERO = 2**-12  # of a step; a smaller operand could give a result beyond what converts to int32


def materialize(network: Network, plan: QuantizationPlan, io_type: str = "f32") -> Materialized:
    materialized = _TFLiteMaterializer(network, plan).run(io_type)
    if plan.operands:
        for part in list(materialized.graph.walk()):
            decompose_table_lookups(part, network.workspace)
            unfuse_activations(part, network.workspace)
    return materialized


class _TFLiteMaterializer(Materializer):
    def __init__(self, network: Network, plan: QuantizationPlan) -> None:
        super().__init__(network, plan.qparams)
        self.plan, self.conformed = plan, network.policy.conformed

    def emit(self, op: Op) -> None:
        if self.network.fake_quant_params(op):
            qparams = self.conformed(self.qparams[op.outputs[0]])
            self.forms[op.outputs[0]] = {qparams: self.read(op.first_input, qparams)}
        elif op in self.plan.widths:
            self._integer_op(op, self.plan.widths[op])
        else:
            self.add(op, [x and self.read(x, None) for x in self.plan.operands.get(op, op.inputs)])

    def qparams_in(self, tensor: Tensor, dtype: str) -> QParams:
        """Prefers the plan's own 8-bit parameters, since those derived from 16 bits have too much headroom."""
        if dtype != "i16" and tensor in self.plan.int8_qparams:
            return self.conformed(self.plan.int8_qparams[tensor].in_type(dtype))
        planned = self.qparams.get(tensor)
        own = next(iter(self.forms.get(tensor, [])), None) or self.qparams[tensor]
        return self.conformed(planned if planned and own.dtype != dtype == planned.dtype else own.in_type(dtype))

    def convert(self, tensor: Tensor, result: Tensor) -> None:
        source, origin = next(iter(self.forms[tensor].values())), self.workspace.provenance.origin
        if {source.dtype, result.dtype} == {"u8", "i16"}:  # no kernel goes straight there
            source = self.read(tensor, (result if result.dtype == "u8" else source).qparams.in_type("i8"))
        op = conversion(self.workspace, origin, source, result)
        if not (source.quantization and result.quantization and (lack := self.network.runtime.lack(op))):
            self.ops.append(op)
        elif lookup := as_lookup(self.network, op):
            self.ops += lookup
        else:
            real = self.read(tensor, None)
            self.ops.append(conversion(self.workspace, origin, real, result))
            self.lacks[self.ops[-1]] = lack

    def _integer_op(self, op: Op, width: str) -> None:
        form, spec = self.network.form(op), self.network.table[op.kind]
        sources, result = self._op_qparams(op, width)
        if self._is_needless_clamp(op, result):
            self.forms[op.outputs[0]] = {result: self.read(next(iter(sources)), result)}
            return
        parameters: dict[str, Tensor] = {}
        if op in self.plan.weights:
            source, weights, policy = next(iter(sources.values())), self.plan.weights[op], self.network.policy
            if policy.rounding == "floor" and weights.bias is not None:  # half a step makes that round to nearest
                weights = weights._replace(bias=weights.bias + np.float32(result.scale / 2))
            parameters = quantize_layer(weights, self.network.axis(op, "out"), source, form, policy)
            result = self._raised(result, source.scale * _largest_scale(parameters["filter"]) / _MOST_LAYER_GAIN)

        def operand(name: str, x: Tensor | None) -> Tensor | None:
            if name in parameters or x is None:
                return parameters.get(name)
            if not x.is_constant or x.dtype != "f32" or spec.operands[name] == "f32":
                return self.read(x, sources.get(x))
            if form.shares_scale:
                return quantize_constant(x.data, result)
            dtype = "i8" if name in form.narrow else width
            given = self.qparams.get(x)
            if given is None and dtype == "i8" and x in self.network.runtime.centred(op):
                given = QParams.symmetric_int8(float(np.abs(x.data).max(initial=0)))
            own = given or constant_qparams(x.data, dtype, form.adds, result, [*sources.values()])
            return quantize_constant(x.data, self.conformed(own))

        inputs = list(map(operand, spec.operand_names(len(op.inputs)), op.inputs))
        for x, qparams in sources.items():
            if (
                form.fails_below_zero
                and qparams.range[0] < 0
                and not (x.producer and self.network.form(x.producer).fails_below_zero)
            ):
                [clamp] = macro_ops(self.workspace, op.origin, "without_negatives", x)
                self.ops.append(clamp.rewired({x: self.read(x, qparams), clamp.outputs[0]: x.with_qparams(qparams)}))
                inputs = [*self.ops[-1].outputs]
        if limit := form.gain_below.get(width):
            result = self._raised(result, 1.01 * _largest_scale(*inputs) / limit)
        self.add(op, inputs, result)
        if not (lack := self.network.runtime.lack(self.ops[-1])):
            self.float_ops[self.ops[-1]] = op
        elif lookup := as_lookup(self.network, self.ops.pop()):
            self.ops += lookup
        else:
            self._float_fallback(op)
            self.lacks[self.ops[-1]] = lack

    def _raised(self, qparams: QParams, least_scale: float) -> QParams:
        return self.conformed(qparams.with_min_scale(least_scale)) if qparams.scale < least_scale else qparams

    def _float_fallback(self, op: Op) -> None:
        """Emits the op in float, in place of an integer kernel. The ops around it stay quantized."""
        spec, operands = self.network.table[op.kind], op.inputs
        if weights := self.plan.weights.get(op):
            operands = weights.operands(self.network, op, weights.packed())

        def operand(name: str, x: Tensor) -> Tensor:
            real, qparams = self.read(x, None), next(iter(self.forms.get(x, ())), None)
            if qparams is None or name not in spec.singular_in:
                return real
            # Rounding can give zero or less, and where an integer kernel saturates, infinity converts to any integer.
            least = qparams.scale * _ABOVE_ZERO
            real, ops = detached_ops(self.workspace, op.origin, real, lambda new, x: new.call("kept_above", x, least))
            self.ops += ops
            return real

        self.add(op, [x and operand(name, x) for name, x in spec.named(operands)])

    def _is_needless_clamp(self, op: Op, qparams: QParams) -> bool:
        """Whether `op` is a clamp that saturation makes needless."""
        by_channel = self.network.policy.power_of_two  # only then are the layers' ceilings opened
        if not self.network.is_clamp(op, by_channel) or op.outputs[0] in self.network.results:
            return False
        [x], ends = self.network.activations(op), np.array(qparams.range, np.float32)[:, None]
        clamped = self.network.step(op, {x: ends})[0].reshape(2, -1)
        return x.shape == op.outputs[0].shape and bool((qparams.quantize(clamped) == qparams.quantize(ends)).all())

    def _op_qparams(self, op: Op, width: str) -> tuple[dict[Tensor, QParams], QParams]:
        """The parameters of the activations that the op reads, and those of its results."""
        sources = {x: self.qparams_in(x, width) for x in self.network.activations(op)}
        form = self.network.form(op)
        planned = self.qparams if width == "i16" else ChainMap(self.plan.int8_qparams, self.plan.qparams)
        results = [self.conformed(planned[x].in_type(width)) for x in op.outputs if x.dtype == "f32"]
        result = QParams(width, *form.fixed_scale[width]) if form.fixed_scale else [*results, *sources.values()][0]
        return dict.fromkeys(sources, result) if form.shares_scale else sources, result


def _largest_scale(*tensors: Tensor | None) -> float:
    return max(float(x.quantization.scale.max()) for x in tensors if x and x.quantization)
