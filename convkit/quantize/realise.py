"""Builds the integer graph from a float one, the grid of each activation and the codes of each layer."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..graph import NUMPY_TYPES, Array, Graph, Op, Quantization, Tensor
from ..passes import Builder, Workspace
from .grids import Grid
from .layers import Layer
from .network import Network

_HUGE = 4096  # a constant beyond this is taken for a mask, and cut to what can make a difference
_MOST_OVERSHOOT = 64  # times its range; further out, a product overflows before it is clamped
_MOST_GAIN = 200  # XNNPACK refuses a requantization by 256 or more


class Plan(NamedTuple):
    widths: Mapping[Op, str]  # the ops that run on integers, and on which
    grids: Mapping[Tensor, Grid]
    layers: Mapping[Op, Layer]


class Realised(NamedTuple):
    graph: Graph
    twins: dict[Tensor, Tensor]  # for a tensor of the new graph, the float tensor that it stands for
    sources: dict[Op, Op]  # for an integer op, the float one


def realise(network: Network, plan: Plan, workspace: Workspace, io_type: str = "f32") -> Realised:
    return _Realiser(network, plan, workspace).run(io_type)


class _Realiser:
    def __init__(self, network: Network, plan: Plan, workspace: Workspace) -> None:
        self.network, self.plan, self.workspace = network, plan, workspace
        self.ops: list[Op] = []
        self.sources: dict[Op, Op] = {}
        self.copies: dict[Tensor, dict[Grid | None, Tensor]] = {}  # as it was produced first; None is float

    def run(self, io_type: str) -> Realised:
        source = self.network.graph
        inputs = []
        for tensor in source.inputs:
            grid = self._boundary_grid(tensor, io_type)
            inputs.append(self._produced(tensor, grid))
        for op in source.ops:
            self.workspace.origin = op.origin
            if self.network.marked_grid(op) and op.inputs[0]:
                grid = self.plan.grids[op.outputs[0]]
                self.copies[op.outputs[0]] = {grid: self._as(op.inputs[0], grid)}
            elif op in self.plan.widths:
                self._integer_op(op, self.plan.widths[op])
            else:
                operands = [x and (x if x.is_constant else self._as(x, None)) for x in op.inputs]
                self.ops.append(
                    Op(op.kind, operands, [self._produced(x, None) for x in op.outputs], op.options, op.origin)
                )
        outputs = [x if x.is_constant else self._as(x, self._boundary_grid(x, io_type)) for x in source.outputs]
        graph = Graph(inputs, outputs, self.ops, list(source.input_names), list(source.output_names))
        graph.prune()
        return Realised(graph, {next(iter(copies.values())): x for x, copies in self.copies.items()}, self.sources)

    def _boundary_grid(self, tensor: Tensor, io_type: str) -> Grid | None:
        if io_type == "f32" or tensor not in self.plan.grids:
            return None
        return (self._own_grid(tensor) if tensor in self.copies else self.plan.grids[tensor]).in_type(io_type)

    def _own_grid(self, tensor: Tensor) -> Grid:
        return next(iter(self.copies[tensor])) or self.plan.grids[tensor]

    def _produced(self, tensor: Tensor, grid: Grid | None) -> Tensor:
        twin = _like(tensor, grid)
        self.copies[tensor] = {grid: twin}
        return twin

    def _as(self, tensor: Tensor, grid: Grid | None) -> Tensor:
        copies = self.copies[tensor]
        if grid not in copies:
            own, made = next(iter(copies.items()))
            if own and grid and {own.dtype, grid.dtype} == {"u8", "i16"}:  # no kernel goes straight there
                made = self._as(tensor, own.in_type("i8"))
            copies[grid] = self.converted(made, _like(tensor, grid))
        return copies[grid]

    def converted(self, tensor: Tensor, result: Tensor) -> Tensor:
        scratch = Builder(self.workspace)
        arguments = (Tensor(tensor.dtype, tensor.shape), result.dtype)
        op = (
            scratch.call("requantized", *arguments) if result.quantization else scratch.call("unpacked", arguments[0])
        ).producer
        self.ops.append(Op(op.kind, [tensor], [result], op.options, op.origin))
        return result

    def _integer_op(self, op: Op, width: str) -> None:
        form, spec = self.network.form(op), self.network.table[op.kind]
        results = [x for x in op.outputs if x.dtype == "f32"]
        grids = {x: self._own_grid(x).in_type(width) for x in self.network.activations(op)}
        # The plan's 8-bit grid is cut to fit, which one derived from 16 bits is not.
        grids |= {x: self.plan.grids[x] for x in grids if self._own_grid(x).dtype != width == self.plan.grids[x].dtype}
        result = self.plan.grids[results[0]].in_type(width) if results else next(iter(grids.values()))
        if isinstance(form.get("scale"), dict):
            result = Grid(width, *form["scale"][width])
        elif form.get("scale") == "same":
            grids = dict.fromkeys(grids, result)

        operands: dict[str, Tensor | None] = {}
        if op in self.plan.layers:
            operands = self._layer(op, next(iter(grids.values())), form)
            gain = next(iter(grids.values())).scale * float(operands["filter"].quantization.scale.max())  # type: ignore[union-attr]
            result = result._replace(scale=max(result.scale, float(np.float32(gain / _MOST_GAIN))))
        inputs: list[Tensor | None] = []
        for name, x in zip(spec.operand_names(len(op.inputs)), op.inputs, strict=True):
            if name in operands or x is None:
                inputs.append(operands.get(name))
            elif x.dtype != "f32" or not x.is_constant or spec.operands[name] == "f32":
                inputs.append(x if x.is_constant else self._as(x, grids.get(x)))
            else:
                dtype = "i8" if name in form.get("narrow", ()) else width
                own = self.plan.grids.get(x) or _constant_grid(x.data, dtype, form, [result, *grids.values()])
                inputs.append(_constant(x.data, result if form.get("scale") == "same" else own))
        if limit := form.get("gain_below", {}).get(width):
            coarsest = max(float(x.quantization.scale.max()) for x in inputs if x and x.quantization)
            result = result._replace(scale=max(result.scale, float(np.float32(1.01 * coarsest / limit))))
        outputs = [self._produced(x, result if x.dtype == "f32" else None) for x in op.outputs]
        self.ops.append(Op(op.kind, inputs, outputs, op.options, op.origin))
        self.sources[self.ops[-1]] = op

    def _layer(self, op: Op, x: Grid, form: dict[str, Mapping[str, str]]) -> dict[str, Tensor | None]:
        layer, axis = self.plan.layers[op], self.network.table[op.kind].entry["facts"]["out_axis"]
        codes, scale = layer.codes, layer.scale.astype(np.float32)
        # A 16-bit layer without a bias would sum in 32 bits.
        bias = np.zeros(scale.size, np.float32) if layer.bias is None else layer.bias
        # A channel with tiny weights would need a bias beyond the accumulator, so its steps are made coarser.
        floor = (np.abs(bias) / (x.scale * 2.0 ** (30 if form["bias"][x.dtype] == "i32" else 38))).reshape(scale.shape)
        if (floor > scale).any():
            floor = floor if np.ptp(scale) or scale.size == 1 else np.full_like(floor, floor.max())
            codes, scale = (
                np.rint(codes * scale / np.maximum(scale, floor)),
                np.maximum(scale, floor).astype(np.float32),
            )
        filter = coded_filter(layer._replace(codes=codes, scale=scale), axis)
        assert filter.quantization is not None
        steps = filter.quantization.scale.astype(np.float64) * x.scale
        bias_codes = np.rint(bias / steps)
        sums = np.abs(np.moveaxis(codes, axis, 0).reshape(len(bias), -1)).sum(1, dtype=np.int64) * 2**15 + np.abs(
            bias_codes
        )
        is_narrow = "i32" in form.get("other_bias", {}).get(x.dtype, ()) and sums.max() < 2**31  # several times faster
        stored = Tensor.of(bias_codes.astype(NUMPY_TYPES["i32" if is_narrow else form["bias"][x.dtype]]))
        stored.quantization = Quantization(steps.astype(np.float32), np.zeros(steps.size, np.int64))
        return {"filter": filter, "bias": stored}


def coded_filter(layer: Layer, axis: int) -> Tensor:
    scale = layer.scale.reshape(-1).astype(np.float32)
    scale = scale if np.ptp(scale) else scale[:1]
    tensor = Tensor.of(layer.codes.astype(np.int8, copy=False))
    tensor.quantization = Quantization(scale, np.zeros(scale.size, np.int64), axis % layer.codes.ndim, layer.bits)
    return tensor


def _like(tensor: Tensor, grid: Grid | None) -> Tensor:
    dtype, quantization = (grid.dtype, grid.quantization) if grid else (tensor.dtype, None)
    return Tensor(
        dtype,
        tensor.shape,
        sizes=tensor.sizes,
        source=tensor.source,
        quantization=quantization,
        is_variable=tensor.is_variable,
    )


def _constant_grid(data: Array, dtype: str, form: Mapping[str, object], others: list[Grid]) -> Grid:
    low, high = float(np.min(data, initial=0)), float(np.max(data, initial=0))
    if max(-low, high) > _HUGE:
        spans = [grid.ends[1] - grid.ends[0] for grid in others]
        reach = sum(spans) if form.get("adds") else _MOST_OVERSHOOT * spans[0] / spans[-1]
        low, high = max(low, -reach), min(high, reach)
    return Grid.spanning(low, high, dtype)


def _constant(data: Array, grid: Grid) -> Tensor:
    tensor = Tensor.of(grid.codes(data))
    tensor.quantization = grid.quantization
    return tensor
