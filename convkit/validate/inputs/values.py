"""Makes up the values of one input, in a named style, from what the graph does with it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from ...builder import Builder, Workspace, evaluated_for
from ...ir import INTEGER_LIMITS, NUMPY_TYPES, Array, Dim, Graph, Op, Tensor, sizes
from ...ir.sizes import Atom
from ...passes.normalization import Normalization

STYLES = ("varied", "positive", "small", "large", "ones", "zeros")
FURTHER_STYLES = ("varied", "positive", "faint")  # for a tiny model, whose few values reach few of its cases
_PROBES = ("saturating", "pixels", "thresholds", "steps")
_LARGEST_THRESHOLD = 1e9  # beyond this it tests for overflow


def with_floats(feeds: Mapping[str, Array], change: Callable[[Array], Array]) -> dict[str, Array]:
    """The same inputs, with `change` applied to those that are floats."""
    return {name: np.asarray(change(x), x.dtype) if x.dtype.kind == "f" else x for name, x in feeds.items()}


@dataclass
class _Uses:
    """How the graph uses an input: as an index below some limits, in comparisons with constants, or as a mask."""

    limits: list[Dim] = field(default_factory=list)
    compared_with: list[float] = field(default_factory=list)
    is_mask: bool = False


class ValueMaker:
    def __init__(self, graph: Graph, workspace: Workspace, knows_thresholds: bool) -> None:
        analyzed = [x for x in graph.inputs if x.dtype in INTEGER_LIMITS or x.count == 1 or knows_thresholds]
        readers: dict[Tensor | None, list[Op]] = {}
        if analyzed:
            for op in graph.ops:
                for tensor in op.inputs:
                    readers.setdefault(tensor, []).append(op)
        self._uses = {tensor: _uses_of(tensor, readers, Builder(workspace)) for tensor in analyzed}
        self._normalizations = {
            x: Normalization(graph, x, workspace.rules.ops) for x in graph.inputs if x.dtype[0] == "f"
        }

    @property
    def probes(self) -> list[str]:
        """The styles of floats at which models break."""
        if any(self._normalizations.values()):
            return [*_PROBES, "noise"]
        return list(_PROBES) if self._normalizations else []

    def array(
        self, tensor: Tensor, values: dict[Atom, int], style: str, turn: int, random: np.random.Generator
    ) -> Array:
        shape = tuple(sizes.evaluate(size, dict(values)) for size in tensor.shape)
        dtype, uses = NUMPY_TYPES[tensor.dtype], self._uses.get(tensor, _Uses())
        if style in (*_PROBES, "noise") and dtype.kind == "f":
            return np.asarray(self._probe(tensor, shape, style, random), dtype)
        style = style if style in (*STYLES, *FURTHER_STYLES) else "varied"
        if style in ("ones", "zeros"):
            return np.full(shape, style == "ones", dtype)
        if tensor.count == 1 and style == "varied" and (uses.compared_with or dtype.kind == "b"):
            first = (uses.compared_with or [1])[0]
            choices = list(dict.fromkeys([*uses.compared_with, first + 1, first - 1])) if dtype.kind != "b" else [1, 0]
            return np.asarray(np.full(shape, choices[turn % len(choices)]).astype(dtype))
        if dtype.kind == "f":
            if style in ("varied", "faint"):
                noise = np.asarray(random.standard_normal(shape, np.float32) * (0.02 if style == "faint" else 1))
                with np.errstate(over="ignore"):
                    return np.asarray(self._expected(tensor, noise), dtype)
            low, width = (1.1, 2.0) if style == "large" else (0.05, 0.9)
            return np.asarray(low + width * random.random(shape, np.float32), dtype)
        if dtype.kind == "b" or (uses.is_mask and shape and not uses.limits and dtype.itemsize > 2):
            mask = np.asarray(random.random(shape) < 0.75, dtype)
            np.atleast_1d(mask)[..., :1] = 1  # a row with nothing in it is not plausible
            return mask
        limit = min((sizes.evaluate(limit, dict(values), 2) for limit in uses.limits), default=None)
        if style == "varied" and limit:
            return np.asarray(random.integers(0, min(limit, INTEGER_LIMITS[tensor.dtype][1]), shape), dtype)
        if style == "varied" and dtype.itemsize == 1:
            return np.asarray(random.integers(*INTEGER_LIMITS[tensor.dtype], shape, endpoint=True), dtype)
        signs = random.choice([1, 1, -1], shape) if style == "varied" and dtype.kind == "i" and shape else 1
        low, high = {"small": (0, 2), "large": (1, 3)}.get(style, (1, 10))
        return np.asarray(random.integers(low, high, shape) * signs, dtype)

    def _expected(self, tensor: Tensor, normalized: Array) -> Array:
        normalization = self._normalizations[tensor]
        return normalization.undone(normalized) if normalization else normalized

    def _probe(self, tensor: Tensor, shape: tuple[int, ...], style: str, random: np.random.Generator) -> Array:
        noise = np.asarray(random.standard_normal(shape, np.float32))
        if style == "pixels":
            return random.integers(0, 256, shape)
        if style == "thresholds":
            thresholds = [x for x in self._uses[tensor].compared_with if abs(x) < _LARGEST_THRESHOLD]
            return random.choice([*thresholds * 2, -1, 0, 0.5, 1, 2, 3], shape)
        if style == "steps":  # runs of equal values, as in a mask
            return (np.arange(noise.size) * 5 // max(noise.size, 1) % 2).reshape(shape)
        return self._expected(tensor, 30 * noise) if style == "saturating" else noise


def _uses_of(start: Tensor, readers: dict[Tensor | None, list[Op]], builder: Builder) -> _Uses:
    uses, seen, pending = _Uses(), {start}, [start]
    while pending:
        tensor = pending.pop()
        for op in readers.get(tensor, ()):
            spec = builder.workspace.rules.ops[op.kind]
            if spec.index_limit is not None and op.inputs[list(spec.operands).index("indices")] is tensor:
                uses.limits.append(evaluated_for(builder, op, spec.index_limit))
            elif "compares" in spec.traits:
                uses.compared_with += [x.data.item() for x in op.inputs if x and x.is_constant and x.count == 1]
            elif not spec.reads_only_shape and not op.subgraphs:
                for output in (output for output in op.outputs if output not in seen):
                    seen.add(output)
                    if output.dtype == "bool" or (output.dtype in INTEGER_LIMITS) != (start.dtype in INTEGER_LIMITS):
                        uses.is_mask = True
                    else:
                        pending.append(output)
    return uses
