"""Builds the integer graph from a float one, the grid of each activation and the codes of each layer."""

from collections import ChainMap
from typing import NamedTuple

import numpy as np

from ..builder import Builder
from ..builder.editor import conversion, detached_ops
from ..ir import Graph, Op, QParams, Tensor
from ..passes.legalize import Need
from .coding import coded_constant, coded_layer, constant_grid, packed_filter
from .lookups import as_lookup
from .network import Network
from .plans import Plan

_MOST_LAYER_GAIN = 200  # XNNPACK refuses a requantization by 256 or more
_ABOVE_ZERO = 2**-12  # of a step; a smaller operand could give a result beyond what converts to int32


class Realised(NamedTuple):
    graph: Graph
    twins: dict[Tensor, Tensor]  # for a tensor of the new graph, the float tensor that it stands for
    sources: dict[Op, Op]  # for an integer op, the float one
    islands: list[tuple[str, Need]]  # the nodes with a step in float, and what the oldest runtime lacks for it


def realise(network: Network, plan: Plan, io_type: str = "f32") -> Realised:
    return _Realiser(network, plan).run(io_type)


class _Realiser:
    def __init__(self, network: Network, plan: Plan) -> None:
        self.network, self.plan, self.workspace = network, plan, network.workspace
        self.ops: list[Op] = []
        self.sources: dict[Op, Op] = {}
        self.lacks: dict[Op, Need] = {}  # by the op that stands in
        self.copies: dict[Tensor, dict[QParams | None, Tensor]] = {}  # as it was produced first; None is float

    def run(self, io_type: str) -> Realised:
        graph = self._graph(self.network.graph, io_type)
        twins = {next(iter(copies.values())): x for x, copies in self.copies.items()}
        # An output is rounded once more if its type is not that of its op.
        twins |= {
            new: old for new, old in zip(graph.outputs, self.network.graph.outputs, strict=True) if not old.is_constant
        }
        islands = [(op.origin.node, self.lacks[op]) for op in graph.all_ops() if op in self.lacks]
        return Realised(graph, twins, self.sources, islands)

    def _graph(self, source: Graph, io_type: str = "f32") -> Graph:
        """A subgraph takes and gives floats, so that its state needs no range."""
        outer, self.ops = self.ops, []
        inputs = [self._produced(x, self._boundary_grid(x, io_type)) for x in source.inputs]
        for op in source.ops:
            options = {name: self._graph(x) if isinstance(x, Graph) else x for name, x in op.options.items()}
            self.workspace.begin(op.origin)
            if self.network.marked_grid(op) and op.inputs[0]:
                grid = self.plan.grids[op.outputs[0]]
                self.copies[op.outputs[0]] = {grid: self._as(op.inputs[0], grid)}
            elif op in self.plan.widths:
                self._integer_op(op, self.plan.widths[op])
            else:
                self._add(op, [x and self._as(x, None) for x in op.inputs], None)
                self.ops[-1].options = options
        outputs = [self._as(x, self._boundary_grid(x, io_type)) for x in source.outputs]
        graph = Graph(inputs, outputs, self.ops, list(source.input_names), list(source.output_names))
        graph.prune()
        self.ops = outer
        return graph

    def _boundary_grid(self, tensor: Tensor, io_type: str) -> QParams | None:
        if io_type == "f32" or tensor not in self.plan.grids:
            return None
        return self._grid_in(tensor, io_type)

    def _grid_in(self, tensor: Tensor, dtype: str) -> QParams:
        """The plan's 8-bit grid is cut to fit, which one derived from 16 bits is not."""
        if dtype != "i16" and tensor in self.plan.narrow:
            return self.plan.narrow[tensor].in_type(dtype)
        planned = self.plan.grids.get(tensor)
        own = next(iter(self.copies.get(tensor, [])), None) or self.plan.grids[tensor]
        return planned if planned and own.dtype != dtype == planned.dtype else own.in_type(dtype)

    def _produced(self, tensor: Tensor, grid: QParams | None) -> Tensor:
        twin = _like(tensor, grid)
        self.copies[tensor] = {grid: twin}
        return twin

    def _as(self, tensor: Tensor, grid: QParams | None) -> Tensor:
        """The tensor on that grid, by a conversion if there is none yet."""
        if tensor.is_constant:
            return tensor
        copies = self.copies[tensor]
        if grid not in copies:
            own, made = next(iter(copies.items()))
            if own and grid and {own.dtype, grid.dtype} == {"u8", "i16"}:  # no kernel goes straight there
                made = self._as(tensor, (grid if grid.dtype == "u8" else own).in_type("i8"))
            op = conversion(self.workspace, self.workspace.provenance.origin, made, _like(tensor, grid))
            copies[grid], lack = op.outputs[0], self.network.runtime.lack(op) if own and grid else None
            ops = as_lookup(self.network, op) if lack else [op]
            if lack and not ops:
                ops = [conversion(self.workspace, op.origin, self._as(tensor, None), copies[grid])]
                self.lacks[ops[0]] = lack
            self.ops += ops or []
        return copies[grid]

    def _add(self, op: Op, inputs: list[Tensor | None], result: QParams | None) -> None:
        outputs = [self._produced(x, result if x.dtype == "f32" else None) for x in op.outputs]
        self.ops.append(Op(op.kind, inputs, outputs, op.options, op.origin))

    def _integer_op(self, op: Op, width: str) -> None:
        form, spec = self.network.form(op), self.network.table[op.kind]
        grids, result = self._grids(op, width)
        if self._is_idle(op, result):
            self.copies[op.outputs[0]] = {result: self._as(next(iter(grids)), result)}
            return
        coded: dict[str, Tensor] = {}
        if op in self.plan.layers:
            source = next(iter(grids.values()))
            coded = coded_layer(self.plan.layers[op], self.network.axis(op, "out"), source, form)
            result = result.with_min_scale(source.scale * _coarsest(coded["filter"]) / _MOST_LAYER_GAIN)

        def operand(name: str, x: Tensor | None) -> Tensor | None:
            if name in coded or x is None:
                return coded.get(name)
            if not x.is_constant or x.dtype != "f32" or spec.operands[name] == "f32":
                return self._as(x, grids.get(x))
            if form.shares_scale:
                return coded_constant(x.data, result)
            dtype = "i8" if name in form.narrow else width
            given = self.plan.grids.get(x)
            if given is None and dtype == "i8" and x in self.network.runtime.centred(op):
                given = QParams.symmetric_int8(float(np.abs(x.data).max(initial=0)))
            return coded_constant(x.data, given or constant_grid(x.data, dtype, form.adds, result, [*grids.values()]))

        inputs = list(map(operand, spec.operand_names(len(op.inputs)), op.inputs))
        for x, grid in grids.items() if form.fails_below_zero else ():
            if grid.range[0] < 0 and not (x.producer and self.network.form(x.producer).fails_below_zero):
                clamp = Builder(self.workspace).call("without_negatives", Tensor("f32", x.shape)).producer
                self.ops.append(Op(clamp.kind, inputs, [clamped := _like(x, grid)], clamp.options, op.origin))
                inputs = [clamped]
        if limit := form.gain_below.get(width):
            result = result.with_min_scale(1.01 * _coarsest(*inputs) / limit)
        self._add(op, inputs, result)
        if not (lack := self.network.runtime.lack(self.ops[-1])):
            self.sources[self.ops[-1]] = op
        elif lookup := as_lookup(self.network, self.ops.pop()):
            self.ops += lookup
        else:
            self._island(op)
            self.lacks[self.ops[-1]] = lack

    def _island(self, op: Op) -> None:
        """The op in float, in place of an integer kernel. The ops around it keep their grids."""
        spec, operands = self.network.table[op.kind], op.inputs
        if layer := self.plan.layers.get(op):
            bias = None if layer.bias is None else Tensor.of(layer.bias)
            operands = self.network.with_operands(op, filter=packed_filter(layer), bias=bias)

        def operand(name: str, x: Tensor) -> Tensor:
            real, grid = self._as(x, None), next(iter(self.copies.get(x, ())), None)
            if grid is None or name not in spec.singular_in:
                return real
            # Rounding can give zero or less, and where an integer kernel saturates, infinity converts to any code.
            least = grid.scale * _ABOVE_ZERO
            real, ops = detached_ops(self.workspace, op.origin, real, lambda new, x: new.call("kept_above", x, least))
            self.ops += ops
            return real

        self._add(op, [x and operand(name, x) for name, x in spec.named(operands)], None)

    def _is_idle(self, op: Op, grid: QParams) -> bool:
        """Whether `op` is a clamp that the grid's own ends make needless."""
        if not self.network.is_clamp(op) or op.outputs[0] in self.network.results:
            return False
        [x], ends = self.network.activations(op), np.array(grid.range, np.float32)
        clamped = self.network.step(op, {x: ends})[0].ravel()
        return x.shape == op.outputs[0].shape and np.array_equal(grid.quantize(clamped), grid.quantize(ends))

    def _grids(self, op: Op, width: str) -> tuple[dict[Tensor, QParams], QParams]:
        """Those on which the op takes its activations, and that of its results."""
        grids = {x: self._grid_in(x, width) for x in self.network.activations(op)}
        form = self.network.form(op)
        planned = self.plan.grids if width == "i16" else ChainMap(self.plan.narrow, self.plan.grids)
        results = [planned[x].in_type(width) for x in op.outputs if x.dtype == "f32"]
        result = QParams(width, *form.fixed_scale[width]) if form.fixed_scale else [*results, *grids.values()][0]
        return dict.fromkeys(grids, result) if form.shares_scale else grids, result


def _coarsest(*tensors: Tensor | None) -> float:
    return max(float(x.quantization.scale.max()) for x in tensors if x and x.quantization)


def _like(tensor: Tensor, grid: QParams | None) -> Tensor:
    dtype, quantization = (grid.dtype, grid.quantization) if grid else (tensor.dtype, None)
    return Tensor(
        dtype,
        tensor.shape,
        sizes=tensor.sizes,
        source=tensor.source,
        quantization=quantization,
        is_variable=tensor.is_variable,
    )
