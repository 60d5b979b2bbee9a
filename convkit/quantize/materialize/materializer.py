"""Rebuilds a float graph on quantized tensors, with a conversion wherever an op reads a tensor in another form."""

from collections.abc import Mapping
from typing import NamedTuple

from ...builder.editor import conversion
from ...ir import Graph, Op, QParams, Tensor
from ...passes.legalize import Need
from ..network import Network


class Materialized(NamedTuple):
    graph: Graph
    counterparts: dict[Tensor, Tensor]  # for a tensor of the new graph, the float tensor that it stands for
    float_ops: dict[Op, Op]  # for an integer op, the float one
    float_fallbacks: list[tuple[str, Need]]  # the nodes with a step in float, and what the oldest runtime lacks for it


class Materializer:
    """Copies every op in float. A number format overrides `emit` for the ops that it runs on integers."""

    def __init__(self, network: Network, qparams: Mapping[Tensor, QParams]) -> None:
        self.network, self.qparams, self.workspace = network, qparams, network.workspace
        self.ops: list[Op] = []
        self.float_ops: dict[Op, Op] = {}
        self.lacks: dict[Op, Need] = {}  # by the float op that is the fallback
        self.forms: dict[Tensor, dict[QParams | None, Tensor]] = {}  # first as it was produced; None is float

    def run(self, io_type: str) -> Materialized:
        graph = self._graph(self.network.graph, io_type)
        counterparts = {next(iter(forms.values())): x for x, forms in self.forms.items()}
        # An output is rounded once more if its type is not that of its op.
        outputs = zip(graph.outputs, self.network.graph.outputs, strict=True)
        counterparts |= {new: old for new, old in outputs if not old.is_constant}
        fallbacks = [(op.origin.node, self.lacks[op]) for op in graph.all_ops() if op in self.lacks]
        return Materialized(graph, counterparts, self.float_ops, fallbacks)

    def emit(self, op: Op) -> None:
        self.add(op, [x and self.read(x, None) for x in op.inputs])

    def qparams_in(self, tensor: Tensor, dtype: str) -> QParams:
        """The parameters for a tensor that is wanted in that type."""
        return self.qparams[tensor]

    def convert(self, tensor: Tensor, result: Tensor) -> None:
        """Emits the ops that quantize, requantize or dequantize a tensor into `result`."""
        produced = next(iter(self.forms[tensor].values()))
        self.ops.append(conversion(self.workspace, self.workspace.provenance.origin, produced, result))

    def read(self, tensor: Tensor, qparams: QParams | None) -> Tensor:
        """An activation with those parameters, converted if it has no such form yet. A constant stays as it is."""
        if tensor not in self.forms:
            return tensor
        if qparams not in self.forms[tensor]:
            self.convert(tensor, result := tensor.with_qparams(qparams))
            self.forms[tensor][qparams] = result
        return self.forms[tensor][qparams]

    def read_output(self, tensor: Tensor, qparams: QParams | None) -> Tensor:
        return self.read(tensor, qparams)

    def add(self, op: Op, inputs: list[Tensor | None], result: QParams | None = None) -> Op:
        """Emits a copy of `op`, whose float results get the parameters `result`."""
        options = {name: self._graph(x) if isinstance(x, Graph) else x for name, x in op.options.items()}
        outputs = [self._define(x, result if x.dtype == "f32" else None) for x in op.outputs]
        self.ops.append(Op(op.kind, inputs, outputs, options, op.origin))
        return self.ops[-1]

    def _graph(self, source: Graph, io_type: str = "f32") -> Graph:
        """A subgraph takes and gives floats, so that its state needs no range."""

        def at_boundary(x: Tensor) -> QParams | None:
            return self.qparams_in(x, io_type) if io_type != "f32" and x in self.qparams else None

        outer, self.ops = self.ops, []
        inputs = [self._define(x, at_boundary(x)) for x in source.inputs]
        for op in source.ops:
            self.workspace.begin(op.origin)
            self.emit(op)
        outputs = [self.read_output(x, at_boundary(x)) for x in source.outputs]
        graph = Graph(inputs, outputs, self.ops, list(source.input_names), list(source.output_names))
        graph.prune()
        self.ops = outer
        return graph

    def _define(self, tensor: Tensor, qparams: QParams | None) -> Tensor:
        self.forms[tensor] = {qparams: tensor.with_qparams(qparams)}
        return self.forms[tensor][qparams]
