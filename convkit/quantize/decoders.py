"""Quantizes the weights of a decoder, in one pass over its layers that holds one float matrix at a time."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from ..builder import Workspace
from ..builder.editor import GraphEditor
from ..execute import run_op
from ..ir import Array, Deferred, Graph, Op, Tensor
from ..ir.pages import release_pages
from .calibrate.calibration import Inputs
from .materialize.plan import QuantizationPlan
from .materialize.tflite import materialize
from .materialize.weight_formats import Operands, WeightFormat, WeightQuantizer, with_inputs
from .materialize.weights import QuantizedWeights, WeightMatrix
from .network import Network, Values
from .outcome import Settings
from .search.blocks import quantize_in_blocks
from .source_blocks import keep_source_blocks

# By mode, the format that each layer starts with, and those that it gets when it is widened.
FORMATS = {
    "float16": (WeightFormat.FLOAT16, WeightFormat.FLOAT),
    "dynamic": (WeightFormat.DYNAMIC_INT8, WeightFormat.INT8),
    "auto": (WeightFormat.DYNAMIC_INT8, WeightFormat.INT8, WeightFormat.FLOAT),
    "int4": (WeightFormat.DYNAMIC_INT4, WeightFormat.DYNAMIC_INT8, WeightFormat.INT8),
}
_WIDENED_SHARES = 1 / 16, 1 / 4, 1 / 2, 1
_MOST_SMOOTHING, _TRIED_ROWS = 16, 64


class DecoderQuantizer:
    def __init__(self, graph: Graph, workspace: Workspace, settings: Settings, samples: Sequence[Inputs]) -> None:
        """The graph's first output is the logits."""
        self.network, self.samples = Network(graph, workspace), samples
        self.quantizer, self.keeps_blocks = WeightQuantizer(self.network), settings.keeps_blocks
        self.format, *self._wider = FORMATS.get(settings.mode or "", [WeightFormat.FLOAT])
        self._output_layer = next(filter(self.network.is_weighted, reversed(graph.ops)), None)
        self.plan: dict[Op, Operands] = {}
        self.widened: dict[Op, None] = {}

    def candidates(self, progress: Callable[[str], None]) -> Iterator[Graph]:
        """The smallest graph first, and then ones with more and more of the noisiest layers widened."""
        is_fitted = self.samples and any(map(self._is_dense, self.network.graph.ops))
        fitted = self._fitted(progress) if is_fitted else {}
        for op in self.network.ops if self.format is not WeightFormat.FLOAT else ():
            if self.quantizer.takes(op, format := self._format_of(op)):
                self.plan[op] = self.quantizer.operands(op, format, fitted.pop(op, None))
        yield self._graph()
        for format in self._wider:
            progress("finding the layers to widen")
            ranked, done = self._noisiest_first(), 0
            for count in sorted({int(np.ceil(share * len(ranked))) for share in _WIDENED_SHARES} - {0}):
                for op in ranked[done:count]:
                    self.plan[op], self.widened[op] = self.quantizer.operands(op, format), None
                done = count
                yield self._graph()

    def _graph(self) -> Graph:
        graph = materialize(self.network, QuantizationPlan(operands=self.plan)).graph
        if self.keeps_blocks:
            keep_source_blocks(graph, self.network.workspace)
        return graph

    def _format_of(self, op: Op) -> WeightFormat:
        """Tables and the output layer keep 8 bits: at 4, they alone would double the error."""
        if self.format is not WeightFormat.DYNAMIC_INT4:
            return self.format
        is_inner = self.network.is_weighted(op) and op is not self._output_layer
        return self.format if is_inner else WeightFormat.DYNAMIC_INT8

    def _is_dense(self, op: Op) -> bool:
        network = self.network
        return network.is_weighted(op) and len(network.filter(op).shape) == 2 and self.quantizer.takes(op, self.format)

    def _layer_inputs(self) -> Iterator[tuple[Op, Array, Array]]:
        """Runs all samples side by side. Gives each dense layer with the rows that it reads, and its weights."""
        network = self.network
        runs: list[Values] = [dict(zip(network.graph.inputs, sample, strict=True)) for sample in self.samples]
        for op in network.graph.ops:
            constants = {x: x.data for x in op.inputs if x and x.is_constant}
            if self._is_dense(op):
                rows = [values[op.first_input].reshape(-1, int(op.first_input.shape[-1])) for values in runs]
                yield op, np.concatenate(rows), constants[network.filter(op)]
            if op is self._output_layer:
                return
            for values in runs:
                operands = [None if x is None else constants[x] if x in constants else values[x] for x in op.inputs]
                values.update(zip(op.outputs, run_op(op, operands), strict=True))
                for x in op.inputs:
                    if x in values and network.readers[x][-1] is op:
                        del values[x]
            for array in constants.values():
                release_pages(array)

    def _fitted(self, progress: Callable[[str], None]) -> dict[Op, QuantizedWeights]:
        """Smooths the input of each dense layer, and rounds its weights. With 4 bits, they make up for each other."""
        network, fitted = self.network, dict[Op, QuantizedWeights]()
        factors: dict[Tensor, Array | None] = {}
        centred = None
        layers = list(filter(self._is_dense, network.graph.ops))
        for op, rows, weights in self._layer_inputs():
            progress(f"quantizing layer {len(fitted) + 1} of {len(layers)}")
            if op is self._output_layer and network.readers[op.first_input] == [op]:
                centre = np.median(rows, 0)
                centred, rows = (op, centre, weights @ centre), rows - centre
            if (x := op.first_input) not in factors:
                filters = [network.filter(reader) for reader in network.readers[x] if reader in layers]
                factors[x] = None if any(w.is_tied for w in filters) else _smoothing(rows)
            if (factor := factors[x]) is not None:
                rows, weights = rows / factor, weights * factor
            if self._format_of(op) is WeightFormat.DYNAMIC_INT4 and self.quantizer.has_blocks(op, self.format):
                fitted[op] = quantize_in_blocks(weights, rows.T @ rows / len(rows), len(rows))
            else:
                bits = self.quantizer.bits(op, self._format_of(op))
                fitted[op] = WeightMatrix(Tensor.of(weights), 0).rounded(bits, per_channel=True)
        smoothed = {op: factor for op in layers if (factor := factors.get(op.first_input)) is not None}
        if centred:
            self._centre(*centred)
        self._smooth(smoothed)
        return fitted

    def _centre(self, layer: Op, centre: Array, shift: Array) -> None:
        """Moves the constant part of a layer's input into its bias, where it meets no rounding."""
        network = self.network
        editor, bias = GraphEditor(network.graph, network.workspace), network.operand(layer, "bias")
        for op in editor.visit():
            if op is layer:
                x = editor.builder.tensor(editor.builder.operate("-", op.first_input, Tensor.of(centre)))
                op.inputs = network.with_operands(op, x=x, bias=Tensor.of(shift + bias.data if bias else shift))
            editor.keep(op)
        editor.commit()

    def _smooth(self, factors: dict[Op, Array]) -> None:
        """Divides each layer's input channels by their factors, and multiplies its weights by them."""
        network = self.network
        editor, divided = GraphEditor(network.graph, network.workspace), dict[Tensor, Tensor]()
        for op in editor.visit():
            if op in factors:
                x, old = op.first_input, network.filter(op)
                if x not in divided:
                    divided[x] = editor.builder.call("restored", x, Tensor.of(1 / factors[op]))
                new = Tensor("f32", old.shape, Deferred(partial(_scaled, old, factors[op]), 1))
                op.inputs = network.with_operands(op, x=divided[x], filter=new)
            editor.keep(op)
        editor.commit()
        self.network = Network(network.graph, network.workspace)
        self.quantizer = WeightQuantizer(self.network)

    def _noisiest_first(self) -> list[Op]:
        """The layers, by the share of noise in their own results. Without samples, they stay in running order."""
        noise = dict.fromkeys(self.plan, 0.0)
        for op, rows, weights in self._layer_inputs() if self.samples else ():
            rows, operands = rows[:: len(rows) // _TRIED_ROWS + 1], self.plan[op]
            [want] = run_op(op, [rows, weights, *(x.data if x else None for x in op.inputs[2:])])
            [got] = run_op(with_inputs(op, operands), [rows, *(x.data if x else None for x in operands[1:])])
            signal = np.square(want - np.median(want, 0)).sum(-1) + 1e-30
            noise[op] = float(np.median(np.square(got - want).sum(-1) / signal))
        return sorted(noise, key=noise.__getitem__, reverse=True)


def _smoothing(rows: Array) -> Array | None:
    """Factors that halve, in decibels, the differences between the channels' sizes, as SmoothQuant does.

    A hybrid kernel rounds each row by its largest element, so one large channel would cost all others their bits.
    """
    sizes = np.abs(rows)
    sizes /= np.sqrt(np.vecdot(rows, rows))[:, None] + 1e-30  # a few rows, such as the first token's, are huge
    reach = np.sqrt(np.sqrt(np.square(np.square(sizes)).mean(0)))
    if not np.isfinite(reach).all() or not (usual := np.median(reach)):
        return None
    return np.asarray(np.sqrt(reach / usual).clip(1 / 2, _MOST_SMOOTHING), np.float32)


def _scaled(weights: Tensor, factor: Array) -> Array:
    return np.asarray(weights.data * factor)
