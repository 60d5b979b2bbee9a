"""Stores the weights of an op with float activations in fewer bits."""

from collections.abc import Mapping
from enum import Enum, auto
from functools import cache
from typing import TypeAlias

import numpy as np

from ...builder import Builder, Workspace
from ...builder.editor import GraphEditor
from ...ir import Deferred, Graph, Op, Quantization, Tensor, sizes
from ...ir.pages import release_pages
from ...language.specs.legality import why_illegal
from ...passes.legalize import Need, Runtime
from ..network import Network, Perturbation
from .block_scales import BLOCK, suits_block_scales
from .weights import QuantizedWeights, WeightMatrix, round_in_blocks, round_to_nearest

Operands: TypeAlias = list[Tensor | None]
_SMALLEST_WEIGHT = 256  # elements; below this the scales and the extra op take what is saved
_SHORTEST_ROW = 5  # of a table; a row's scale and zero point take 12 bytes
_HALF_INFINITY = 0xF800  # its bits without the sign, which numpy compares far faster than it tests a half


class WeightFormat(Enum):
    FLOAT = auto()
    FLOAT16 = auto()
    INT8 = auto()  # dequantized for a float kernel
    DYNAMIC_INT8 = auto()  # for a hybrid kernel, which quantizes its input on the fly
    DYNAMIC_INT4 = auto()  # in blocks, where the kernel and the depth allow


class WeightQuantizer:
    """Gives an op's operands in any format, or in the nearest one that the oldest runtime has a kernel for."""

    def __init__(self, network: Network, requantizes: bool = False) -> None:
        """Without `requantizes`, weights that the source already stores as integers are left alone."""
        self.network, self.requantizes = network, requantizes
        self.lacks: list[Need] = []  # what kept ops from the format that was asked for
        self._as_float16 = cache(as_float16)  # ops may share a weight

    def takes(self, op: Op, format: WeightFormat) -> bool:
        """Whether the op has weights that this format makes smaller."""
        weights = self._weights(op, format)
        if not weights or format is WeightFormat.FLOAT16:
            return bool(weights)
        if self.network.is_weighted(op):
            return self.network.filter(op) in weights
        has_long_rows = int(weights[0].count) >= _SHORTEST_ROW * int(weights[0].shape[0])
        return bool(self.network.form(op).rows_by) and has_long_rows and not any(op.options.values())

    def operands(self, op: Op, format: WeightFormat, fitted: QuantizedWeights | None = None) -> Operands:
        """For an op that takes the format. Weights are rounded to nearest, unless fitted ones are given."""
        if format is WeightFormat.FLOAT:
            return op.inputs
        if format is WeightFormat.FLOAT16:
            weights = self._weights(op, format)
            return [self._as_float16(x) if x in weights else x for x in op.inputs]
        if self.network.is_weighted(op):
            return self._of_layer(op, format, fitted)
        return self._of_table(op, format, fitted)

    def has_blocks(self, op: Op, format: WeightFormat) -> bool:
        """Whether the op's weights get a scale for each block in this format."""
        if format is not WeightFormat.DYNAMIC_INT4:
            return False
        weights = self._weights(op, format)[0] if self.network.form(op).rows_by else self.network.filter(op)
        return self._takes_blocks(op, weights, BLOCK) and suits_block_scales(weights.data)

    def bits(self, layer: Op, format: WeightFormat) -> int:
        has_kernel = format is WeightFormat.DYNAMIC_INT4 and 4 in self.network.form(layer).hybrid.get("filter", [])
        return 4 if has_kernel and int(self.network.filter(layer).shape[-1]) % 2 == 0 else 8

    def _weights(self, op: Op, format: WeightFormat) -> list[Tensor]:
        constants = (x for x in self.network.table[op.kind].data_inputs(op.inputs) if x.is_constant)
        large = (x for x in constants if int(x.count) >= _SMALLEST_WEIGHT and self.network.is_weight(x, op))
        is_smaller_than_half = format is not WeightFormat.FLOAT16
        return [
            x
            for x in large
            if self.requantizes or not x.packed or (is_smaller_than_half and x.packed[0].dtype == "f16")
        ]

    def _takes_blocks(self, op: Op, weights: Tensor, block: int) -> bool:
        ops = ops_on_blocks(self.network.workspace, self.network.graph, op, weights, block)
        if lack := first_lack(self.network.runtime, ops):
            self.lacks.append(lack)
        return bool(ops) and not lack

    def _in_blocks(
        self, op: Op, weights: Tensor, format: WeightFormat, fitted: QuantizedWeights | None
    ) -> QuantizedWeights | None:
        """None if the op is to have a scale for each channel, as it does if the fitted weights have."""
        if fitted is None:
            return round_in_blocks(weights.data) if self.has_blocks(op, format) else None
        is_wanted = fitted.block and format is WeightFormat.DYNAMIC_INT4
        return fitted if is_wanted and self._takes_blocks(op, weights, fitted.block) else None

    def _of_layer(self, op: Op, format: WeightFormat, fitted: QuantizedWeights | None) -> Operands:
        network, form = self.network, self.network.form(op)
        if in_blocks := self._in_blocks(op, network.filter(op), format, fitted):
            return in_blocks.operands(network, op, in_blocks.quantized(0))
        fitted = None if fitted and fitted.block else fitted
        if format is not WeightFormat.INT8 and form.hybrid and not form.unpack_first:
            for attempt, (bits, per_channel) in enumerate([(self.bits(op, format), True), (8, True), (8, False)]):
                weights = fitted if fitted and attempt == 0 else round_to_nearest(network, op, bits, per_channel)
                operands = weights.operands(network, op, weights.quantized(network.axis(op, "out")))
                if not (lack := network.runtime.lack(with_inputs(op, operands))):
                    return operands
                if attempt == 0:
                    self.lacks.append(lack)
        weights = fitted if fitted and fitted.bits == 8 else round_to_nearest(network, op, 8)
        return (
            weights.operands(network, op, weights.packed())
            if weights is fitted
            else network.with_operands(op, filter=weights.packed())
        )

    def _of_table(self, op: Op, format: WeightFormat, fitted: QuantizedWeights | None) -> Operands:
        table = self._weights(op, format)[0]

        def operands(bits: int, per_row: bool = True) -> Operands:
            quantized = WeightMatrix(table, 0).rounded(bits, per_row).quantized(0)
            return [quantized if x is table else x for x in op.inputs]

        if in_blocks := self._in_blocks(op, table, format, fitted):
            return [in_blocks.quantized(0) if x is table else x for x in op.inputs]
        if not np.isfinite(table.data).all():
            return op.inputs
        best = operands(4 if format is WeightFormat.DYNAMIC_INT4 and int(table.shape[-1]) % 2 == 0 else 8)
        if not (lack := first_lack(self.network.runtime, _lookup_ops(self.network.workspace, op, best))):
            return best
        self.lacks.append(lack)
        return op.inputs if format is WeightFormat.INT8 else operands(8, per_row=False)


def first_lack(runtime: Runtime, ops: list[Op]) -> Need | None:
    return next(filter(None, map(runtime.lack, ops)), None)


def _lookup_ops(workspace: Workspace, op: Op, operands: Operands) -> list[Op]:
    """The ops that pick rows from a quantized table."""
    table, *others = operands
    builder = Builder(workspace)
    builder.keeps_idle_ops = builder.size_tensors.is_building = True
    builder.budget.renew()
    macro = str(workspace.rules.ops[op.kind].quantized.rows_by)
    builder.call(macro, table, *(x and Tensor(x.dtype, (1,)) for x in others))
    return builder.ops


def ops_on_blocks(workspace: Workspace, graph: Graph, op: Op, weights: Tensor, block: int) -> list[Op]:
    """The ops that would read the weights of a layer or a lookup in such blocks. Empty if no fast kernel does."""
    table, shape = workspace.rules.ops, [int(size) for size in weights.shape]
    is_lookup = table[op.kind].quantized.rows_by
    if len(shape) != 2 or shape[1] % block or (not is_lookup and _may_select_nothing(graph, op.first_input)):
        return []
    blank = Tensor.of(np.broadcast_to(np.int8(0), shape))
    blank.quantization = Quantization.in_blocks(np.broadcast_to(np.float32(1), (shape[0], shape[1] // block)), block)
    operands = [blank if x is weights else x for x in op.inputs]
    ops = _lookup_ops(workspace, op, operands) if is_lookup else [_without_activation(with_inputs(op, operands))]
    readers = [x for x in ops if blank in x.inputs]
    is_fast = all((size := table[x.kind].quantized.block_size) and block % size == 0 for x in readers)
    return readers if is_fast and not any(why_illegal(table[x.kind], x) for x in readers) else []


def _may_select_nothing(graph: Graph, x: Tensor) -> bool:
    """Whether the model itself may leave `x` empty, as a detector does. A layer with blocks fails then."""
    given = set(sizes.symbols_in(size for port in graph.inputs for size in port.shape))
    return sizes.bounds(x.count)[0] < 1 and not given.issuperset(sizes.symbols_in(x.shape))


def _without_activation(op: Op) -> Op:
    if "activation" in op.options:
        op.options = op.options | {"activation": "NONE"}
    return op


def decompose_table_lookups(graph: Graph, workspace: Workspace) -> None:
    """Replaces each op that picks float rows from a quantized table by its `rows_by` macro."""
    editor = GraphEditor(graph, workspace)
    for op in editor.visit():
        macro = workspace.rules.ops[op.kind].quantized.rows_by
        if macro and op.first_input.quantization and not op.outputs[0].quantization:
            editor.replace(op.outputs[0], editor.builder.call(macro, *op.inputs))
        else:
            editor.keep(op)
    editor.commit()


def unfuse_activations(graph: Graph, workspace: Workspace) -> None:
    """Takes the activation out of each layer with blocks, since older kernels skip it. XNNPACK fuses it again."""
    editor = GraphEditor(graph, workspace)
    for op in editor.visit():
        activation = op.options.get("activation", "NONE")
        if activation != "NONE" and any(x and x.quantization and x.quantization.block for x in op.inputs):
            sums = Tensor("f32", op.outputs[0].shape)
            editor.keep(_without_activation(op.rewired({op.outputs[0]: sums})))
            editor.replace(op.outputs[0], editor.builder.call(activation, sums))
        else:
            editor.keep(op)
    editor.commit()


def with_inputs(op: Op, inputs: Operands) -> Op:
    """The op on other operands, to inspect or simulate. It does not become the producer of its results."""
    copy = Op(op.kind, inputs, [], op.options, op.origin)
    copy.outputs = op.outputs
    return copy


def as_float16(tensor: Tensor) -> Tensor:
    data = tensor.data
    with np.errstate(over="ignore"):
        half = Tensor.of(data.astype(np.float16))
    overflows = np.isfinite(data[half.data.view(np.uint16) << 1 == _HALF_INFINITY]).any()
    release_pages(data)
    if overflows:
        return tensor
    return Tensor("f32", tensor.shape, Deferred(lambda: half.data.astype(np.float32), 2), packed=(half,))


def simulated(plan: Mapping[Op, Operands]) -> Perturbation:
    """The change to the float network that these operands make."""
    return Perturbation({}, {op: with_inputs(op, _with_float_table(*operands)) for op, operands in plan.items()})


def _with_float_table(table: Tensor | None, *others: Tensor | None) -> Operands:
    """No kernel picks float rows from a quantized table, so the simulation dequantizes all of it."""
    if table and table.quantization:
        return [Tensor("f32", table.shape, Deferred(lambda: table.dequantize(table.data), 1)), *others]
    return [table, *others]
