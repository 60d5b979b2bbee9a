"""Lets the runtime work out every shape while it allocates tensors, which is when clients size their buffers.

An op whose shape operand is not known by then is sized while it runs, and so is every op after it.
"""

from functools import partial, reduce

from ...builder.builder import Builder
from ...builder.size_tensors import SizeTensors
from ...builder.workspace import Workspace
from ...ir import Dim, Graph, Size, Tensor, Undecided, sizes


def compute_shapes_at_allocation(graph: Graph, workspace: Workspace) -> None:
    builder = Builder(workspace)
    builder.size_tensors = early = _EarlySizes(builder)
    for tensor in graph.inputs:
        early.note(tensor)
    for op in graph.ops:
        if not any(y.has_open_size for y in op.outputs):
            continue
        for position, x in enumerate(op.inputs):
            if x and x.sizes is not None and x.dtype == "i32" and all(map(early.can_compute, x.sizes.flat)):
                workspace.begin(op.origin)
                try:
                    op.inputs[position] = early.build(x.dtype, x.sizes)
                except Undecided:
                    continue
    if builder.ops:
        graph.ops[:0] = builder.ops
        graph.prune()


class _EarlySizes(SizeTensors):
    """Computes sizes by the macro `allocation_step`, which takes no negative number and none beyond 32 bits."""

    def _compute(self, size: Size, dtype: str) -> Tensor:
        if size.low < 0 or dtype != "i32":
            raise Undecided(f"{size} may be negative")
        if not (atom := size.atom):
            return self._at_least_zero(size)
        if atom.kind == "symbol":
            return super()._compute(size, dtype)
        if not all(map(sizes.fits_32_bits, atom.arguments)):
            raise Undecided(f"{size} needs 64 bits")
        a, b = sorted(atom.arguments, key=lambda x: sizes.bounds(x)[0])[:2]
        if atom.kind == "max":
            return self._step("sum", self._at_least_zero(a - b), self._at_least_zero(b))
        if atom.kind == "floordiv":
            a, b = atom.arguments
            return self._step("ceildiv", self._at_least_zero(a - b + 1), self._scalar(b, dtype))
        return reduce(partial(self._step, atom.kind), [self._scalar(x, dtype) for x in atom.arguments])

    def _at_least_zero(self, size: Dim) -> Tensor:
        if not isinstance(size, Size) or (size.atom and size.low >= 0):
            return self._scalar(sizes.maximum(size, 0), "i32")
        added, taken = list[Tensor](), list[Tensor]()
        for monomial, factor in size.terms.items():
            factors = [self._scalar(sizes.from_atom(atom), "i32") for atom in monomial]
            if abs(factor) != 1 or not monomial:
                factors.append(self._scalar(abs(factor), "i32"))
            (added if factor > 0 else taken).append(reduce(partial(self._step, "product"), factors))
        more, less = (reduce(partial(self._step, "sum"), terms, self._scalar(0, "i32")) for terms in (added, taken))
        return self._step("excess", more, less)

    def _step(self, kind: str, a: Tensor, b: Tensor) -> Tensor:
        is_zero = [x.is_constant and not x.data.any() for x in (a, b)]
        if kind in ("sum", "excess") and is_zero[1]:
            return a
        return (
            b if kind == "sum" and is_zero[0] else self.builder.tensor(self.builder.call("allocation_step", kind, a, b))
        )
