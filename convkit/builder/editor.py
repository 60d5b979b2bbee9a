"""Changes a graph that is already built. New ops get the origin of the op that they are emitted for."""

from collections.abc import Callable, Iterator

from ..ir import Graph, Op, Origin, Tensor
from .builder import Builder
from .workspace import Workspace


class GraphEditor:
    """Rebuilds a graph in running order.

    editor = GraphEditor(graph, workspace)
    for op in editor.visit():
        if is_wanted(op):
            editor.keep(op)
        else:
            editor.replace(op.outputs[0], editor.builder.call("some_macro", *op.inputs))
    editor.commit()
    """

    def __init__(self, graph: Graph, workspace: Workspace) -> None:
        self.graph, self.workspace = graph, workspace
        self.builder = Builder(workspace, inputs=graph.inputs)
        self._replacements: dict[Tensor, Tensor] = {}
        self._first_new = 0  # where the ops start that were emitted for the visited one

    def visit(self) -> Iterator[Op]:
        """Each op, reading the replacements of its operands. One that is not kept is dropped."""
        for op in self.graph.ops:
            self._rewire(op)
            self.workspace.begin(op.origin)
            self._first_new = len(self.builder.ops)
            yield op

    def keep(self, op: Op) -> None:
        self.builder.adopt(op)

    def replace(self, old: Tensor, new: Tensor) -> None:
        """Replaces a result. If `new` was just emitted, its op writes `old`, so that references to `old` stay valid."""
        producer = new.producer
        is_fresh = producer in self.builder.ops[self._first_new :] and new not in self._replacements
        if producer and is_fresh and new.sizes is None:
            old.producer, self._replacements[new] = producer, old
            producer.outputs = [old if x is new else x for x in producer.outputs]
        else:
            self.redirect(old, new)

    def redirect(self, old: Tensor, new: Tensor) -> None:
        """Makes the readers of `old` read `new`."""
        self._replacements[old] = self._replacements.get(new, new)

    def commit(self) -> None:
        for op in self.builder.ops:
            self._rewire(op)
        self.graph.ops = self.builder.ops
        self.graph.outputs = [self._replacements.get(x, x) for x in self.graph.outputs]

    def _rewire(self, op: Op) -> None:
        if self._replacements:
            op.inputs = [x and self._replacements.get(x, x) for x in op.inputs]


def detached_ops(
    workspace: Workspace, origin: Origin, x: Tensor, build: Callable[[Builder, Tensor], object]
) -> tuple[Tensor, list[Op]]:
    """The result of `build` on `x`, and its ops, for the caller to splice into a graph.

    No op is folded or left out. Results of the type of `x` get its quantization parameters.
    """
    builder, placeholder = Builder(workspace), Tensor(x.dtype, x.shape)
    builder.keeps_idle_ops = builder.size_tensors.is_building = True
    workspace.begin(origin)
    result = builder.tensor(build(builder, placeholder))
    for op in builder.ops:
        op.inputs = [x if operand is placeholder else operand for operand in op.inputs]
        for output in op.outputs:
            output.quantization = x.quantization if output.dtype == x.dtype else None
    return result, builder.ops


def macro_ops(workspace: Workspace, origin: Origin, macro: str, x: Tensor, *arguments: object) -> list[Op]:
    """The detached ops of a macro whose first argument is `x`."""
    return detached_ops(workspace, origin, x, lambda builder, operand: builder.call(macro, operand, *arguments))[1]


def conversion(workspace: Workspace, origin: Origin, x: Tensor, result: Tensor) -> Op:
    """The op that quantizes, requantizes or dequantizes `x` into `result`."""
    macro, *arguments = ("requantized", result.dtype) if result.quantization else ("unpacked",)
    like = macro_ops(workspace, origin, macro, x, *arguments)[-1]
    return Op(like.kind, [x], [result], like.options, origin)
