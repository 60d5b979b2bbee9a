"""Keeps an empty batch away from the kernels that go wrong on it.

XNNPACK's image ops report any height and width then, and the transpose of older runtimes aborts.
"""

import math
from collections.abc import Iterable
from dataclasses import replace

from ...builder.editor import GraphEditor
from ...builder.workspace import Workspace
from ...ir import Dim, Graph, Op, Size, Tensor, sizes
from ...language import OpSpec


def guard_empty_batches(graph: Graph, workspace: Workspace) -> None:
    table = workspace.rules.ops
    ops = [op for op in graph.ops if op.outputs and _may_have_no_batch(op.outputs[0])]
    given = set(sizes.symbols_in(size for x in graph.inputs for size in x.shape))
    # Only where the model itself selects the batch, as of detections: the copies would slow every open batch.
    transposes = {
        op
        for op in ops
        if table[op.kind].layout.permutation and not given.issuperset(sizes.symbols_in(op.outputs[0].shape[:1]))
    }
    images = {op for op in ops if table[op.kind].layout.is_fixed}
    if (images or transposes) and "with_image_shape" in workspace.rules.macros:
        _Guard(graph, workspace).run(images, transposes)


def _may_have_no_batch(x: Tensor) -> bool:
    return len(x.shape) > 2 and isinstance(x.shape[0], Size) and x.shape[0].low <= 0


class _Guard:
    """Inserts the ops that keep an empty batch safe.

    With a fixed height and width, a constant reshape after each op restores the shape. With open ones that reshape
    would split XNNPACK's partition, so the batch is padded with a blank image, which is sliced off again later.
    """

    def __init__(self, graph: Graph, workspace: Workspace) -> None:
        self.graph, self.workspace = graph, workspace
        self.editor = GraphEditor(graph, workspace)
        self.builder = self.editor.builder
        self.padded: dict[Tensor, Tensor] = {}
        self.missing: set[Tensor] = set()  # those of which only the padded form has been computed

    def run(self, images: set[Op], transposes: set[Op]) -> None:
        table = self.workspace.rules.ops
        readers = (op for op in self.graph.ops if not _sets_shape(op, table[op.kind]))
        read_by_shape = {*self.graph.outputs, *(x for op in readers for x in op.inputs)}
        for op in self.editor.visit():
            is_at_risk, result = op in images, op.outputs[0]
            is_reshaped = is_at_risk and result not in read_by_shape and type(result.shape[-1]) is int
            has_open_image = is_at_risk and Size in map(type, result.shape[1:])
            needs_blank = op in transposes or (has_open_image and not is_reshaped)
            if (needs_blank or not self.missing.isdisjoint(op.inputs)) and _keeps_batch(op):
                self._run_padded(op)
                continue
            self._restore(op.inputs)
            if is_reshaped or (is_at_risk and not has_open_image):
                inner = replace(result, source=None)
                self.editor.keep(op.rewired({result: inner}))
                if has_open_image:  # its readers take any shape
                    result.shape, result.source = (math.prod(result.shape[:-1]), result.shape[-1]), None
                self._emit_into(result, "with_image_shape", inner, list(result.shape[1:]))
            else:
                self.editor.keep(op)
        self._restore(self.graph.outputs)
        self.editor.commit()

    def _run_padded(self, op: Op) -> None:
        batch = op.outputs[0].shape[0]
        for x in (x for x in op.inputs if x and x.shape[:1] == (batch,) and x not in self.padded):
            self.padded[x] = self._padded_like(x)
            self._emit_into(self.padded[x], "with_blank_image", x)
        self.padded |= {x: self._padded_like(x) for x in op.outputs}
        self.missing.update(op.outputs)
        self.editor.keep(op.rewired(self.padded))

    def _padded_like(self, x: Tensor) -> Tensor:
        return replace(x, shape=(sizes.maximum(x.shape[0], 1), *x.shape[1:]), source=None)

    def _restore(self, tensors: Iterable[Tensor | None]) -> None:
        for x in (x for x in tensors if x and x in self.missing):
            self.missing.remove(x)
            self._emit_into(x, "without_blank_image", self.padded[x], x.shape[0])

    def _emit_into(self, result: Tensor, macro: str, x: Tensor, *arguments: object) -> None:
        """Has the macro's last op write `result`."""
        start = len(self.builder.ops)
        self.builder.keeps_idle_ops = macro == "with_image_shape"
        self.builder.call(macro, x, *arguments)
        *others, last = self.builder.ops[start:]
        for tensor in (y for op in others for y in op.outputs if y.dtype == x.dtype and y.sizes is None):
            tensor.quantization = x.quantization
        self.builder.ops.pop()
        self.editor.keep(last.rewired({last.outputs[0]: result}))


def _sets_shape(op: Op, spec: OpSpec) -> bool:
    """Whether it is told every size of its result, and so takes no notice of its operand's."""
    target = dict(spec.named(op.inputs)).get(spec.layout.new_shape or "")
    return target is not None and target.sizes is not None and -1 not in target.sizes.tolist()


def _keeps_batch(op: Op) -> bool:
    """Whether the op takes and gives real numbers with the batch on the first axis, and knows of it in no other way."""
    batch = op.outputs[0].shape[0] if op.outputs[0].shape else 1
    symbols = set(sizes.symbols_in([batch]))
    others: list[Dim] = []
    for x in filter(None, (*op.inputs, *op.outputs)):
        has_batch = x.shape[:1] == (batch,) and (x.dtype == "f32" or x.quantization is not None)
        if not has_batch and x in op.outputs:
            return False
        others += [*(x.shape[1:] if has_batch else x.shape), *(() if x.sizes is None else x.sizes.flat)]
    is_alike = all(x is None or x.shape[:1] == (batch,) or not x.has_open_size for x in op.inputs)
    return bool(symbols) and is_alike and not op.subgraphs and symbols.isdisjoint(sizes.symbols_in(others))
